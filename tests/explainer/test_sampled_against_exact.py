"""Sampled mode estimates the number that exact mode solves for, in every kind and scope."""

import functools

import gymnasium as gym
import numpy as np
import pytest

import sverl_gym as sv
from sverl_agents import OptimalAgent
from tests.toys import assert_near

DOMAINS = {
    "gridworld": (lambda: gym.make("sverl/GridworldC-v0"), [1, 2], 16_000),
    "taxi": (lambda: gym.make("Taxi-v4", max_episode_steps=30), (0, 3, 4, 3), 112_000),
    "lake": (lambda: gym.make("FrozenLake-v1", max_episode_steps=40), 4, 32_000),
    "tic-tac-toe": (lambda: gym.make("sverl/TicTacToe-v0"), [0, 0, 0, 0, 1, 0, 2, 0, 2], 64_000),
}
QUESTIONS = {
    "local": (True, {}),
    "two steps": (True, {"scope": 2}),
    "global at a state": (True, {"scope": "global"}),
    "global": (False, {}),
    "global from the start": (False, {"start": "initial"}),
    "mean local": (False, {"scope": "local", "start": "initial"}),
    "policy": (True, {"kind": "policy"}),
    "value": (True, {"kind": "value"}),
    "q": (True, {"kind": "q"}),
}


class WithoutCritic:
    def __init__(self, agent):
        self.action_probs = agent.action_probs


@functools.cache
def explainers(domain, critic=True):
    make, _, n_states = DOMAINS[domain]
    agent = OptimalAgent(make(), gamma=0.99)
    agent = agent if critic else WithoutCritic(agent)
    options = {"seed": 0, "n_jobs": 1, "progress": False}
    return (
        sv.Explainer(agent, make(), method="exact", **options),
        sv.Explainer(agent, make(), method="sampled", n_states=n_states, **options),
    )


def compare(exact, sampled):
    assert (exact.method, sampled.method) == ("exact", "sampled")
    size = max(np.abs(exact.values).max(), np.abs(exact.full_value).max(), 1)
    assert sampled.stderr.max() < 0.1 * size
    # An outcome that is too rare to have been seen leaves no trace in the errors, so allow for a small one.
    assert_near(sampled, exact.values, exact.base_value, exact.full_value, slack=0.002 * size)


@pytest.mark.parametrize("question", QUESTIONS)
@pytest.mark.parametrize("domain", DOMAINS)
def test_sampled_agrees_with_exact(domain, question):
    at_state, options = QUESTIONS[question]
    state = DOMAINS[domain][1] if at_state else None
    budget = {"tic-tac-toe": 3_000, "taxi": 60_000, "lake": 50_000}.get(domain, 20_000)
    budget *= 2 if (domain, question) == ("taxi", "mean local") else 1  # its starts differ most
    limit = {} if "kind" in options else {"budget": budget}
    exact, sampled = explainers(domain)
    compare(exact.explain(state, **options), sampled.explain(state, **options, **limit))


@pytest.mark.parametrize("kind", ["value", "q"])
def test_regressed_returns_agree_with_the_true_value(kind):
    exact, sampled = (explainer.explain(4, kind=kind) for explainer in explainers("lake", critic=False))
    assert "Monte Carlo" in sampled.settings["value_source"]
    compare(exact, sampled)


def test_a_discount_and_a_horizon_count_the_same_in_both_modes():
    env = gym.make("FrozenLake-v1")
    agent = OptimalAgent(env, gamma=0.99)
    exact, sampled = (
        sv.explain(agent, env, 14, method=method, gamma=0.9, horizon=7, seed=0, n_states=16_000, budget=50_000)
        for method in ("exact", "sampled")
    )
    compare(exact, sampled)


def test_local_performance_on_minesweeper():
    env = gym.make("sverl/Minesweeper-v0", height=3, width=3, mines=1)
    agent = OptimalAgent(env)
    exact = sv.Explainer(agent, env, method="exact")
    state = max((s.observation for seed in range(20) for s in exact.record(seed)), key=lambda board: (board >= 0).sum())
    compare(
        exact.explain(state),
        sv.explain(agent, env, state, method="sampled", seed=0, n_states=32_000, budget=10_000, n_jobs=1),
    )


def test_a_model_that_disagrees_with_the_env_is_passed_over():
    env = gym.make("Taxi-v4", fickle_passenger=True)
    agent = OptimalAgent(gym.make("Taxi-v4"))
    with pytest.raises(sv.ModelError):
        sv.explain(agent, env, 73, method="exact")
    result = sv.explain(agent, env, 73, kind="policy", n_states=2_000, seed=0)
    assert result.method == "sampled"
    assert result.diagnostics["method_reason"]


@pytest.mark.parametrize("method", ["exact", "sampled"])
def test_an_endless_return_names_the_coalition_and_the_cure(method):
    env = gym.make("sverl/GridworldB-v0")
    # At (0, 2), which it never visits, the agent walks into the wall for ever.
    table = lambda cell: 3 if tuple(cell) == (0, 2) else 1 if tuple(cell) == (0, 0) else 0  # noqa: E731
    options = {
        "method": method,
        "n_states": 500,
        "seed": 0,
        "n_jobs": 1,
        "budget": None if method == "exact" else 10**6,
    }
    with pytest.raises(sv.EndlessError, match=r"coalition.*gamma"):
        sv.explain(table, env, [0, 2], **options)
    assert sv.explain(table, env, [0, 2], horizon=10, **options).full_value == pytest.approx(-10)
