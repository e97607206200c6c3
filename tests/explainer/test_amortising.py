import copy
import itertools
import time
from types import SimpleNamespace
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import PPO, SAC

import sverl_gym as sv
from sverl_agents import ConsistentAgent
from sverl_envs import drawn_maze
from sverl_gym.explainer import training
from tests.toys import Signals, SignReader

QUICK = {"seed": 0, "n_jobs": 1, "progress": False, "n_states": 8_000}
WEIGHTS = np.array([1.0, -2.0, 0.5, 3.0])


class Dials(Signals):
    """Independent standard normals, so a linear agent's values are its weights times the readings."""

    def __init__(self):
        super().__init__(width=4, constants=1)
        self.action_space = gym.spaces.Box(-100, 100, (1,))

    def step(self, action):
        return super().step(0)


class Linear:
    def __init__(self, weights=WEIGHTS):
        self.weights = weights

    def predict(self, observations):
        return observations @ self.weights[:, None], None


def dials(count):
    return np.hstack([np.random.default_rng(1).standard_normal((count, 3)), np.full((count, 1), 7)], dtype=np.float32)


def relative(values, truth):
    return np.linalg.norm(values - truth) / np.linalg.norm(truth)


@pytest.fixture(scope="module")
def fast():
    return sv.Explainer(Linear(), Dials(), **QUICK).amortise(budget=32_768, tolerance=0)


def test_it_learns_a_closed_form_and_knows_its_error(fast):
    states = dials(500)
    values, truth = fast(states), (states * WEIGHTS * [1, 1, 1, 0])[..., None]
    assert values.shape == (500, 4, 1) and not values[:, 3].any()
    assert relative(values, truth) < 0.2 and 0.5 < fast.error / relative(values, truth) < 2
    assert np.ptp(values.sum(axis=1) - Linear().predict(states)[0]) < 1e-4


def test_one_state_carries_the_error_and_a_strange_one_is_flagged(fast):
    state = dials(1)[0]
    result = fast.explain(state)
    np.testing.assert_allclose(result.values, fast(state), atol=1e-6)
    assert result.values.sum() == pytest.approx((result.full_value - result.base_value).item())
    assert (result.method, result.notes) == ("amortised", ()) and result.stderr[:3].all()
    assert f"{fast.error:.3g}" in repr(result)
    assert fast.outside([[0, 0, 0, 7], [9, 0, 0, 7], [0, 0, 0, 8]]).tolist() == [False, True, True]
    assert "unlike" in fast.explain([9, 0, 0, 7]).notes[0]


def test_it_saves_and_refuses_another_agent(fast, tmp_path):
    fast.save(path := tmp_path / "fast.json")
    np.testing.assert_array_equal(sv.Amortised.load(path, Linear())(dials(5)), fast(dials(5)))
    with pytest.raises(sv.InputError, match="another agent"):
        sv.Amortised.load(path, Linear(2 * WEIGHTS))
    with pytest.raises(sv.InputError, match="shape"):
        fast(np.zeros((2, 5), np.float32))


def test_the_torch_module_the_map_and_the_report(fast, tmp_path):
    module, states = copy.deepcopy(fast.to_torch()), torch.tensor(dials(5))
    np.testing.assert_allclose(module(states), fast(dials(5)), atol=1e-4)
    exported = torch.export.export(module, (states, own := torch.tensor(Linear().predict(dials(5))[0])))
    np.testing.assert_allclose(exported.module()(states, own), fast(dials(5)), atol=1e-4)
    means = sv.plots.figure(fast, feature="obs_1", x="obs_1", y="obs_0").axes[0].collections[0].get_array()
    assert means[:, :8].mean() > 2 and means[:, -8:].mean() < -2
    assert "relative error" in sv.report(tmp_path / "page.html", fast).read_text()


@pytest.mark.parametrize("kind", ["policy", "performance", "value", "q"])
def test_exact_games_are_learned_by_heart(kind, tmp_path):
    env = gym.make("sverl/Mastermind-v0", length=2, guesses=3, colours=3)
    explainer = sv.Explainer(agent := ConsistentAgent(env), env, seed=0)
    explainer.amortise(kind).save(path := tmp_path / "fast.json")
    fast, states = sv.Amortised.load(path, agent), [s.observation for seed in range(9) for s in explainer.record(seed)]
    np.testing.assert_allclose(fast(states), explainer.explain_many(states, kind=kind).values, atol=1e-4)
    assert fast.error < 1e-4 and not fast.outside(states).any()


@pytest.mark.parametrize(("scope", "truth"), [("local", 0.5), (2, 1.0)])
def test_performance_from_rollouts(scope, truth):
    fast = sv.Explainer(SignReader(), Signals(2, steps=2), **QUICK).amortise("performance", scope=scope, budget=9000)
    values = fast(dials(200)[:, :2]).mean(axis=0)
    # Half of the states have only one step left.
    assert values == pytest.approx([(truth + 0.5) / 2, 0], abs=0.08)


def test_images():
    env = gym.make("sverl/DrawnMaze-v0")
    fast = sv.Explainer(drawn_maze.MazeAgent(), env, **QUICK).amortise(budget=40_000)
    pictures = np.array([env.reset(seed=seed)[0] for seed in range(8)])
    assert relative(fast(pictures), drawn_maze.policy_values(pictures)) < 2 * fast.error < 2
    np.testing.assert_allclose(fast.to_torch()(torch.tensor(pictures)), fast(pictures), atol=1e-3)


@pytest.mark.parametrize(("algorithm", "env", "kind"), [(PPO, "CartPole-v1", "value"), (SAC, "Pendulum-v1", "policy")])
def test_an_sb3_agent_goes_into_the_graph(algorithm, env, kind):
    agent = algorithm("MlpPolicy", env, seed=0, policy_kwargs={"net_arch": [8]})
    explainer = sv.Explainer(agent, env, conditional="marginal", **QUICK | {"n_states": 2000})
    fast, states = explainer.amortise(kind, budget=1), np.array([s.observation for s in explainer.record(0)[:6]])
    exported = torch.export.export(fast.to_torch(), (torch.tensor(states[:3]),)).module()
    np.testing.assert_allclose(exported(torch.tensor(states[3:])), fast(states[3:]), atol=1e-4)


def test_what_cannot_be_amortised():
    with pytest.raises(sv.InputError, match="scope='local'"):
        sv.Explainer(SignReader(), Signals(), **QUICK).amortise("performance", scope="global")


def test_the_budget_that_a_time_limit_picks_repeats_the_network(monkeypatch):
    explainer, clock = sv.Explainer(Linear(), Dials(), **QUICK), itertools.count(step=0.002)
    explainer.fitted  # noqa: B018
    with monkeypatch.context() as patch:
        patch.setattr(time, "perf_counter", lambda: next(clock))
        hurried = explainer.amortise(max_seconds=6, tolerance=0)
    assert "max_seconds" in hurried.notes[0] and hurried.cost["seconds"] < 6 and hurried.cost["states"] > 4096
    again = explainer.amortise(budget=hurried.settings["budget"], tolerance=0)
    np.testing.assert_array_equal(again(dials(9)), hurried(dials(9)))


def test_training_that_runs_late_is_shortened_and_not_lost():
    inputs = dials(1000)
    targets = inputs @ WEIGHTS[:, None]
    blank = training.untrained(inputs, targets, targets.std(axis=0), 8, 1, seed=0)
    clock = itertools.count(step=0.01)
    with mock.patch.object(training, "time", SimpleNamespace(perf_counter=lambda: next(clock))):
        model, hurried = training.train(blank, inputs, targets, 5000, 0, "cpu", seconds=4)
    assert hurried and next(clock) < 4.1 and relative(model(inputs) - 21, targets - 21) < 0.2
