"""The rollout engine's overhead, the gain from a second core, and the time to start."""

import subprocess
import sys
import time
from typing import Any
from unittest import mock

import joblib
import numpy as np
from joblib.externals.loky import get_reusable_executor

import sverl_gym as sv
from benchmarks.harness import Settings, shared_agents, timed
from sverl_agents import cartpole_ppo
from sverl_gym.simulator.vec_envs import plain_env

# Budgets in env steps.
SMALL_JOB = {"ppo-LunarLander-v3": 500_000, "trpo-Hopper-v5": 250_000}
LONG_JOB = 900_000


def run(settings: Settings) -> None:
    cases = [(name, budget // (4 if settings.quick else 1)) for name, budget in SMALL_JOB.items()]
    cases = cases if settings.quick else [(name, None) for name in SMALL_JOB] + cases
    found = joblib.Parallel(2)(joblib.delayed(_overhead)(settings, *case) for case in cases)
    rows = [row for row in found if row]
    header = ["Agent", "Budget", "Env steps", "Seconds in all", "Inside the env's step", "Ratio"]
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


def _overhead(settings: Settings, name: str, budget: int | None) -> tuple | None:
    if not (pretrained := next(shared_agents(settings, name), None)):
        return None
    n_states = 16_000 if settings.quick else None
    explainer = sv.Explainer(pretrained.agent, pretrained.env, seed=0, n_jobs=1, n_states=n_states, progress=False)
    kind, inside = type(plain_env(pretrained.env).unwrapped), 0.0
    step = kind.step

    def timed_step(self: Any, action: Any) -> Any:
        nonlocal inside
        began = time.perf_counter()
        outcome = step(self, action)
        inside += time.perf_counter() - began
        return outcome

    explainer.fitted  # noqa: B018 - fitting is timed elsewhere
    with mock.patch.object(kind, "step", timed_step):
        result, seconds = timed(explainer.explain, budget=budget)
    return name, budget or "default", result.cost["env_steps"], seconds, inside, seconds / inside


def _speed_up(agent: Any, env: Any, state: Any, options: dict, seeds: int) -> tuple[float, float, float]:
    seconds = np.zeros(2)
    for seed in range(seeds):
        get_reusable_executor().shutdown()
        runs = [timed(sv.explain, agent, env, state, seed=seed, n_jobs=n, progress=False, **options) for n in (1, 2)]
        if not np.array_equal(runs[0][0].values, runs[1][0].values):
            raise RuntimeError("The numbers depend on n_jobs.")
        seconds += [took / seeds for _, took in runs]
    return float(seconds[0]), float(seconds[1]), float(seconds[0] / seconds[1])
