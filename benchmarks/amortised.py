"""Amortised explainers on one core: against exact values on Mastermind, and against direct ones on real agents."""

import time
from typing import Any

import gymnasium as gym
import numpy as np
import torch

import sverl_envs  # noqa: F401 - registers the ids
import sverl_gym as sv
from benchmarks.harness import Settings, shared_agents, timed
from sverl_agents import ConsistentAgent

ONE_CORE: dict[str, Any] = {"n_jobs": 1, "progress": False}
SECONDS, STATES, EVALUATIONS_EACH = 120, 200, 500


def run(settings: Settings) -> None:
    torch.set_num_threads(1)
    sv.Explainer(ConsistentAgent(env := gym.make("sverl/Mastermind-v0")), env).amortise()  # the imports
    rows = [
        (f"Mastermind-{length}{guesses}{colours}", kind, *_mastermind(length, guesses, colours, kind))
        for length, guesses, colours in ((2, 2, 2), (4, 4, 3))[: 1 if settings.quick else 2]
        for kind in ("policy", "performance")
    ]
    header = ["Domain", "Kind", "States", "Seconds", "Mean squared error", "Relative error"]
    settings.table("Amortised against exact values", header, rows)

    names = ["ppo-LunarLander-v3", "sac-HalfCheetah"][: 1 if settings.quick else 2]
    rows = [(one.name, *_real(one.agent, one.env, settings)) for one in shared_agents(settings, *names)]
    header = ["Agent", "Seconds", "fast.error", "Real error", "Direct stderr", "µs a state", "µs for one"]
    settings.table("Amortised policy values against direct ones", header, rows)


def _mastermind(length: int, guesses: int, colours: int, kind: Any) -> tuple:
    """Errors are plain means over the distinct states of 2,000 episodes, as FastSVERL takes them."""
    env = gym.make("sverl/Mastermind-v0", length=length, guesses=guesses, colours=colours)
    agent = ConsistentAgent(env)
    fast, seconds = timed(lambda: sv.Explainer(agent, env, seed=0, **ONE_CORE).amortise(kind, max_seconds=SECONDS))
    exact = sv.Explainer(agent, env, method="exact")
    states = np.unique([state.observation for seed in range(2000) for state in exact.record(seed)], axis=0)
    truth = exact.explain_many(states, kind=kind).values
    squares = np.square(fast(states) - truth)
    return len(states), seconds, float(squares.mean()), float(np.sqrt(squares.sum() / np.square(truth).sum()))


def _real(agent: Any, env: Any, settings: Settings) -> tuple:
    """The real error is against an explainer with another seed, on other episodes, net of its standard errors."""
    limit = 30 if settings.quick else SECONDS
    fast, seconds = timed(lambda: sv.Explainer(agent, env, seed=0, **ONE_CORE).amortise(max_seconds=limit))
    fast.save(settings.out / f"amortised-{len(fast.feature_names)}.json")
    other = sv.Explainer(agent, env, seed=1, **ONE_CORE)
    seen = np.array([state.observation for seed in range(500, 512) for state in other.record(seed)])
    states = np.random.default_rng(0).permutation(seen)[:STATES]
    direct = other.explain_many(states, kind="policy", budget=EVALUATIONS_EACH * states.shape[1], tolerance=0)
    noise = np.square(direct.stderr).sum()
    size, missed = np.square(direct.values).sum() - noise, np.square(fast(states) - direct.values).sum() - noise
    batch = np.resize(seen, (10_000, seen.shape[1]))
    times = (_microseconds(fast, part) - _microseconds(fast.ask, part) for part in (batch, batch[:1]))
    return seconds, fast.error, float(np.sqrt(max(missed, 0) / size)), float(np.sqrt(noise / size)), *times


def _microseconds(function: Any, states: np.ndarray) -> float:
    """For each state, by the median of several calls."""
    seconds = []
    for _ in range(5 if len(states) > 1 else 500):
        began = time.perf_counter()
        function(states)
        seconds.append(time.perf_counter() - began)
    return 1e6 * float(np.median(seconds)) / len(states)
