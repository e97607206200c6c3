"""What users wait for, side by side with the checkout of an earlier release that `--against` names."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Settings

JOBS = {
    "CartPole overall, over `evaluate_policy` for 100 episodes": ["cartpole"],
    "Mastermind-222, local at three states, sampled, s": ["mastermind"],
    "LunarLander overall, s": ["overall", "ppo-LunarLander-v3"],
    "Hopper overall, s": ["overall", "trpo-Hopper"],
    "HalfCheetah overall, s": ["overall", "sac-HalfCheetah"],
    "LunarLander: fitting, policy and local at step 100, s": ["at_a_state", "ppo-LunarLander-v3"],
    "LunarLander, policy at each of 1,000 steps, after fitting, s": ["episode"],
    "Exact local values at 400 Taxi states, s": ["taxi"],
    "Time over the env's own step, LunarLander, 500,000 steps": ["overhead"],
    "`n_jobs=2` over `n_jobs=1`, LunarLander, 900,000 steps": ["second_core"],
}


def run(settings: Settings) -> None:
    if settings.agents is None:
        print("This benchmark needs --agents.")
        return
    rows, widths = [], []
    for name, job in list(JOBS.items())[: 2 if settings.quick else None]:
        now = _measure(Path(__file__).parents[1], settings.agents, job)
        then = _measure(settings.against, settings.agents, job) if settings.against else {}
        rows.append((name, then.get("figure", ""), now["figure"], then.get("seconds", ""), now["seconds"]))
        if "values" in then:
            widths.append((job[1], *_errors(then, now)))
    settings.table("Against the earlier release", ["Job", "Then", "Now", "Seconds then", "Seconds now"], rows)
    header = [
        "Agent",
        "stderr then",
        "Its values' distance from today's, net of noise",
        "Both together",
        "stderr now",
        "Both errors now",
    ]
    settings.table("Errors as a share of the values, by their norms, %", header, widths)


def _measure(checkout: Path, agents: Path, job: list[str]) -> dict[str, Any]:
    path = os.pathsep.join(str(checkout.resolve() / part) for part in ("", "envs", "agents"))
    command = [sys.executable, "-P", str(Path(__file__).with_name("release_jobs.py")), str(agents.resolve()), *job]
    printed = subprocess.check_output(command, env={**os.environ, "PYTHONPATH": path}, text=True)
    return json.loads(printed.splitlines()[-1])


def _errors(then: dict[str, Any], now: dict[str, Any]) -> list[float]:
    norm = np.linalg.norm
    apart = norm(np.subtract(then["values"], now["values"])) ** 2 - norm(then["stderr"]) ** 2 - norm(now["stderr"]) ** 2
    earlier = norm(then["stderr"]), np.sqrt(max(apart, 0))
    sizes = (*earlier, np.hypot(*earlier), norm(now["stderr"]), norm(now["error"]))
    return [float(100 * size / norm(now["values"])) for size in sizes]
