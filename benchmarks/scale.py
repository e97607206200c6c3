"""Time and memory at ten times the usual budget, states and features. Each case runs in a process of its own."""

import multiprocessing
import re
from pathlib import Path
from typing import Any

import gymnasium as gym

import sverl_gym as sv
from benchmarks.harness import Settings, timed
from sverl_envs.linear_control import LinearAgent

USUAL = {"n_features": 8, "n_states": 32_000, "budget": 100_000, "kind": "performance"}
CASES: dict[str, dict[str, Any]] = {
    "Global SVERL-P": {},
    "Global, 10x the env steps": {"budget": 1_000_000},
    "Global, 10x the states": {"n_states": 320_000},
    "Global, 10x the features": {"n_features": 80},
    "Policy": {"kind": "policy", "budget": 1_000_000},
    "Policy, 10x the evaluations": {"kind": "policy", "budget": 10_000_000},
}


def run(settings: Settings) -> None:
    rows = []
    for name, changes in CASES.items():
        case = USUAL | changes
        if settings.quick:
            case |= {"n_states": case["n_states"] // 8, "budget": case["budget"] // 8}
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            rows.append((name, case["n_features"], case["n_states"], case["budget"], *pool.apply(_measure, (), case)))
    header = ["Job", "Features", "States", "Budget", "Fitting, s", "Explaining, s", "Peak memory, MB"]
    settings.table("Linear control at scale, one core", header, rows)


def _measure(n_features: int, n_states: int, budget: int, kind: str) -> tuple[float, float, int | str]:
    env = gym.make("sverl/LinearControl-v0", n_features=n_features)
    explainer = sv.Explainer(LinearAgent(n_features), env, n_states=n_states, seed=0, n_jobs=1, progress=False)
    _, fitting = timed(getattr, explainer, "fitted")
    state = env.reset(seed=0)[0] if kind == "policy" else None
    _, explaining = timed(explainer.explain, state, kind=kind, budget=budget, tolerance=0)
    # getrusage would count the parent's memory at the time of the fork.
    status = Path("/proc/self/status")
    peak = int(re.findall(r"VmHWM:\s*(\d+)", status.read_text())[0]) // 1024 if status.exists() else "Linux only"
    return fitting, explaining, peak
