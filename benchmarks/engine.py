"""The rollout engine's overhead, the gain from a second core, and the time to start."""

from __future__ import annotations

import subprocess
import sys
import time
from typing import Any
from unittest import mock

import numpy as np
from joblib.externals.loky import get_reusable_executor

import sverl_gym as sv
from benchmarks.harness import Settings, shared_agents, timed
from sverl_agents import cartpole_ppo
from sverl_gym.simulator.vec_envs import plain_env

# Budgets in env steps.
OVERHEAD = {"ppo-LunarLander-v3": 600_000, "trpo-Hopper-v5": 250_000}
LONG_JOB = 900_000


def run(settings: Settings) -> None:
    share = 0.15 if settings.quick else 1
    rows = []
    for pretrained in shared_agents(settings, *OVERHEAD):
        explainer = sv.Explainer(
            pretrained.agent, pretrained.env, seed=0, n_jobs=1, n_states=64_000 * share, progress=False
        )
        rows.append((pretrained.name, *_overhead(explainer, pretrained.env, OVERHEAD[pretrained.name] * share)))
    header = ["Agent", "Env steps", "Seconds in all", "Inside the env's step", "Ratio"]
    settings.table("Global SVERL-P on one core, after fitting", header, rows)

    agent = cartpole_ppo()
    jobs = {
        "CartPole, policy, 4,000 states": (
            agent,
            "CartPole-v1",
            [0, 0, 0.05, 0],
            {"kind": "policy", "n_states": 4_000},
        ),
        "CartPole, local": (agent, "CartPole-v1", [0, 0, 0.05, 0], {}),
        "CartPole, global": (agent, "CartPole-v1", None, {}),
    }
    for pretrained in () if settings.quick else shared_agents(settings, "ppo-LunarLander-v3"):
        jobs["LunarLander, global"] = (pretrained.agent, pretrained.env, None, {"budget": LONG_JOB})
    rows = [(name, *_speed_up(*job, seeds=1 if settings.quick else 2)) for name, job in jobs.items()]
    settings.table("A whole call, workers started afresh", ["Job", "Seconds, n_jobs=1", "n_jobs=2", "Ratio"], rows)

    commands = {"import sverl_gym": ["-c", "import sverl_gym"], "sverl --help": ["-m", "sverl_gym", "--help"]}
    rows = [
        (name, float(np.median([timed(subprocess.check_output, [sys.executable, *line])[1] for _ in range(5)])))
        for name, line in commands.items()
    ]
    settings.table("Starting, the interpreter included", ["Command", "Seconds"], rows)


def _overhead(explainer: sv.Explainer, env: Any, budget: float) -> tuple[int, float, float, float]:
    kind, inside = type(plain_env(env).unwrapped), 0.0
    step = kind.step

    def timed_step(self: Any, action: Any) -> Any:
        nonlocal inside
        began = time.perf_counter()
        outcome = step(self, action)
        inside += time.perf_counter() - began
        return outcome

    explainer.fitted  # noqa: B018 - fitting is timed elsewhere
    with mock.patch.object(kind, "step", timed_step):
        result, seconds = timed(explainer.explain, budget=int(budget))
    return result.cost["env_steps"], seconds, inside, seconds / inside


def _speed_up(agent: Any, env: Any, state: Any, options: dict, seeds: int) -> tuple[float, float, float]:
    seconds = np.zeros(2)
    for seed in range(seeds):
        get_reusable_executor().shutdown()
        runs = [timed(sv.explain, agent, env, state, seed=seed, n_jobs=n, progress=False, **options) for n in (1, 2)]
        if not np.array_equal(runs[0][0].values, runs[1][0].values):
            raise RuntimeError("The numbers depend on n_jobs.")
        seconds += [took / seeds for _, took in runs]
    return float(seconds[0]), float(seconds[1]), float(seconds[0] / seconds[1])
