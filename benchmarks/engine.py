"""The gain from a second core on short jobs, and the time to start."""

import subprocess
import sys
from typing import Any

import numpy as np
from joblib.externals.loky import get_reusable_executor

import sverl_gym as sv
from benchmarks.harness import Settings, timed
from sverl_agents import cartpole_ppo


def run(settings: Settings) -> None:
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
    rows = [(name, *_speed_up(*job, seeds=1 if settings.quick else 2)) for name, job in jobs.items()]
    settings.table("A whole call, workers started afresh", ["Job", "Seconds, n_jobs=1", "n_jobs=2", "Ratio"], rows)

    commands = {"import sverl_gym": ["-c", "import sverl_gym"], "sverl --help": ["-m", "sverl_gym", "--help"]}
    rows = [
        (name, float(np.median([timed(subprocess.check_output, [sys.executable, *line])[1] for _ in range(5)])))
        for name, line in commands.items()
    ]
    settings.table("Starting, the interpreter included", ["Command", "Seconds"], rows)


def _speed_up(agent: Any, env: Any, state: Any, options: dict, seeds: int) -> tuple[float, float, float]:
    seconds = np.zeros(2)
    for seed in range(seeds):
        get_reusable_executor().shutdown()
        runs = [timed(sv.explain, agent, env, state, seed=seed, n_jobs=n, progress=False, **options) for n in (1, 2)]
        if not np.array_equal(runs[0][0].values, runs[1][0].values):
            raise RuntimeError("The numbers depend on n_jobs.")
        seconds += [took / seeds for _, took in runs]
    return float(seconds[0]), float(seconds[1]), float(seconds[0] / seconds[1])
