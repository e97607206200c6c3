"""One job of `releases`, run by whichever checkout is first on the path. It uses only what every release has."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.evaluation import evaluate_policy

import sverl_envs  # noqa: F401 - registers the ids
import sverl_gym as sv
from benchmarks.harness import Settings, shared_agents, timed
from sverl_agents import ConsistentAgent, OptimalAgent

QUIET: dict[str, Any] = {"seed": 0, "progress": False}


def cartpole(settings: Settings) -> dict[str, Any]:
    (one,) = shared_agents(settings, "ppo-CartPole")
    ours = np.mean([timed(sv.explain, one.agent, one.env, seed=seed, progress=False)[1] for seed in range(3)])
    return {"seconds": ours, "figure": ours / timed(evaluate_policy, one.agent, one.env, 100, warn=False)[1]}


def overall(settings: Settings, name: str) -> dict[str, Any]:
    (one,) = shared_agents(settings, name)
    result, seconds = timed(sv.explain, one.agent, one.env, **QUIET)
    errors = {"stderr": result.stderr.tolist(), "error": getattr(result, "error", result.stderr).tolist()}
    return {"seconds": seconds, "figure": seconds, "values": result.values.tolist(), **errors}


def at_a_state(settings: Settings, name: str) -> dict[str, Any]:
    (one,) = shared_agents(settings, name)
    explainer = sv.Explainer(one.agent, one.env, **QUIET)
    state = explainer.record(0)[100]
    seconds = [timed(getattr, explainer, "fitted")[1]]
    seconds += [timed(explainer.explain, state, kind=kind)[1] for kind in ("policy", "performance")]
    return {"seconds": sum(seconds), "figure": ", ".join(f"{part:.1f}" for part in seconds)}


def episode(settings: Settings) -> dict[str, Any]:
    (one,) = shared_agents(settings, "ppo-LunarLander-v3")
    explainer = sv.Explainer(one.agent, one.env, **QUIET)
    states = next(states for seed in range(1000) if len(states := explainer.record(seed)) == 1000)
    explainer.fitted  # noqa: B018 - fitting is timed elsewhere
    result, seconds = timed(explainer.explain_many, states, kind="policy")
    return {"seconds": seconds, "figure": f"{seconds:.1f}, with a mean stderr of {result.stderr.mean():.3f}"}


def taxi(settings: Settings) -> dict[str, Any]:
    agent = OptimalAgent(env := gym.make("Taxi-v4"), 0.99)
    _, _, passenger, destination = np.unravel_index(np.arange(500), (5, 5, 5, 4))
    states = np.flatnonzero(passenger != destination)
    seconds = min(timed(sv.Explainer(agent, env, **QUIET).explain_many, states)[1] for _ in range(5))
    return {"seconds": seconds, "figure": seconds}


def overhead(settings: Settings) -> dict[str, Any]:
    (one,) = shared_agents(settings, "ppo-LunarLander-v3")
    explainer, kind, inside = sv.Explainer(one.agent, one.env, n_jobs=1, **QUIET), type(one.env.unwrapped), 0.0
    step = kind.step

    def timed_step(self: Any, action: Any) -> Any:
        nonlocal inside
        began = time.perf_counter()
        outcome = step(self, action)
        inside += time.perf_counter() - began
        return outcome

    explainer.fitted  # noqa: B018 - fitting is timed elsewhere
    kind.step = timed_step
    _, seconds = timed(explainer.explain, budget=500_000)
    return {"seconds": seconds, "figure": seconds / inside}


def mastermind(settings: Settings) -> dict[str, Any]:
    agent = ConsistentAgent(env := gym.make("sverl/Mastermind-v0"))
    states = np.unique([s.observation for seed in range(30) for s in sv.Explainer(agent, env).record(seed)], axis=0)
    explainers = (sv.Explainer(agent, env, method="sampled", seed=seed, progress=False) for seed in range(3))
    seconds = np.mean([timed(explainer.explain_many, states)[1] for explainer in explainers])
    return {"seconds": seconds, "figure": seconds}


def second_core(settings: Settings) -> dict[str, Any]:
    (one,) = shared_agents(settings, "ppo-LunarLander-v3")
    runs = [timed(sv.explain, one.agent, one.env, budget=900_000, n_jobs=n, **QUIET) for n in (1, 2)]
    if not np.array_equal(runs[0][0].values, runs[1][0].values):
        raise RuntimeError("The numbers depend on n_jobs.")
    return {"seconds": runs[1][1], "figure": runs[0][1] / runs[1][1]}


if __name__ == "__main__":
    agents, job, *arguments = sys.argv[1:]
    print(json.dumps(globals()[job](Settings(False, Path(agents), Path()), *arguments)))
