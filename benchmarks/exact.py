"""Exact mode: the paper's figures, Taxi, Minesweeper, Mastermind, and how soon a job that is too large is refused."""

import contextlib
import io
import resource
import sys
from typing import Any

import gymnasium as gym
import numpy as np

import sverl_envs  # noqa: F401 (registers the domains)
import sverl_gym as sv
from benchmarks.harness import Settings, timed
from sverl_agents import ConsistentAgent, OptimalAgent
from sverl_gym.cli import paper

Row = tuple[str, float, str]


def run(settings: Settings) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        _, seconds = timed(paper.run, settings.out / "paper")
    rows = [("All the paper's figures, from nothing", seconds, "60"), *_taxi()]
    rows += _minesweeper(5 if settings.quick else 50)
    rows += _mastermind(2 if settings.quick else 20)
    rows += _refusals()
    settings.table("Exact mode", ["Job", "Seconds", "Target"], rows)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    settings.table("Memory of exact mode", ["Job", "Peak, GB", "Target"], [("This whole process", peak / 1e9, "2")])


def _exact(agent: Any, env: gym.Env) -> sv.Explainer:
    return sv.Explainer(agent, env, method="exact", seed=0, progress=False)


def _play(agent: Any, env: gym.Env, episodes: int) -> list[np.ndarray]:
    """The distinct states of some episodes."""
    rng, states = np.random.default_rng(0), {}
    for seed in range(episodes):
        (observation, _), done = env.reset(seed=seed), False
        while not done:
            states[observation.tobytes()] = observation
            probs = agent.action_probs(observation[None])[0]
            observation, _, done, _, _ = env.step(rng.choice(len(probs), p=probs))
    return list(states.values())


def _taxi() -> list[Row]:
    env = gym.make("Taxi-v4")
    agent = OptimalAgent(env, 0.99)
    _, _, passenger, destination = np.unravel_index(np.arange(500), (5, 5, 5, 4))
    states = np.flatnonzero(passenger != destination)
    _, local = timed(lambda: _exact(agent, env).explain_many(states, kind="performance"))
    _, overall = timed(lambda: _exact(agent, env).explain())
    return [
        (f"Taxi, local SVERL-P at all {len(states)} states, model check included", local, "1"),
        ("Taxi, global SVERL-P, model check included", overall, ""),
    ]


def _minesweeper(episodes: int) -> list[Row]:
    env = gym.make("sverl/Minesweeper-v0")
    agent, training = timed(OptimalAgent, env)
    explainer, states = _exact(agent, env), _play(agent, env, episodes)
    _, solving = timed(explainer.explain, states[-1])
    seconds, again = ([timed(explainer.explain, state)[1] for state in states[:-1]] for _ in range(2))
    return [
        ("Minesweeper, value iteration for the agent", training, ""),
        ("Minesweeper, model check, occupancy and a first state", solving, ""),
        (f"Minesweeper, local SVERL-P: median of {len(seconds)} more states", float(np.median(seconds)), "0.1"),
        ("Minesweeper: the slowest of them, which first expands more of the model", max(seconds), ""),
        ("Minesweeper: the slowest of them once that is done", max(again), "0.1"),
    ]


def _mastermind(episodes: int) -> list[Row]:
    rows = []
    for guesses in (4, 5, 6):
        env = gym.make("sverl/Mastermind-v0", length=4, guesses=guesses, colours=3)
        agent = ConsistentAgent(env)
        explainer, states = _exact(agent, env), _play(agent, env, episodes)
        kinds = ("performance", "policy", "value")
        slowest = max(timed(explainer.explain, state, kind=kind)[1] for state in states for kind in kinds)
        job = f"Mastermind, {6 * guesses} features: slowest of {len(states)} states and 3 kinds, set-up included"
        rows.append((job, slowest, "1"))
    return rows


def _refusals() -> list[Row]:
    mastermind = gym.make("sverl/Mastermind-v0", length=4, guesses=6, colours=3)
    small, large = (gym.make("sverl/Minesweeper-v0", height=n, width=n, mines=m) for n, m in [(4, 2), (9, 10)])
    jobs = {
        "global SVERL-P on Minesweeper": (_first_unopened, small, None),
        "Minesweeper 9x9": (_first_unopened, large, large.reset(seed=0)[0]),
        "a stochastic agent on Mastermind, 36 features": (
            ConsistentAgent(mastermind, uniform=True),
            mastermind,
            mastermind.reset(seed=0)[0],
        ),
    }
    return [(f"Refusing {name}", timed(_be_refused, *job)[1], "") for name, job in jobs.items()]


def _first_unopened(board: np.ndarray) -> int:
    return int(board.argmin())


def _be_refused(agent: Any, env: gym.Env, state: Any) -> None:
    with contextlib.suppress(sv.SverlError):
        _exact(agent, env).explain(state)
        raise RuntimeError("A job that is too large was not refused.")
