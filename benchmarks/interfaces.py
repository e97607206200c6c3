"""Each question through each interface, on the envs and agents of `untuned`, at default sizes within a time limit."""

import subprocess
import sys
from collections.abc import Callable
from typing import Any

import gymnasium as gym

import sverl_gym as sv
from benchmarks.harness import Settings, timed
from benchmarks.untuned import PAIRS

OPTIONS: dict[str, Any] = {"seed": 0, "progress": False, "max_seconds": 20}
COURIER = "Courier-v0"

gym.register(COURIER, "benchmarks.untuned:Courier", max_episode_steps=40)


def run(settings: Settings) -> None:
    pairs = {name: make() for name, make in list(PAIRS.items())[2 if settings.quick else 0 :]}
    rows = [(name, *_questions(*pair)) for name, pair in pairs.items()]
    header = ["Problem", "`explain`, policy", "Fitting", "Policy", "Local", "Overall", "Episode", "`evaluate`"]
    settings.table("Seconds for each question, with max_seconds=20", header, rows)
    _same_question(settings, *pairs["A `Dict`, with PPO"])


def _questions(agent: Any, env: gym.Env) -> list[float | str]:
    explainer = sv.Explainer(agent, env, **OPTIONS)
    state = explainer.record(0)[5]
    return [
        _seconds(sv.explain, agent, env, state, kind="policy", **OPTIONS),
        _seconds(getattr, explainer, "fitted"),
        _seconds(explainer.explain, state, kind="policy"),
        _seconds(explainer.explain, state),
        _seconds(explainer.explain),
        _seconds(explainer.explain_episode, seed=1),
        _seconds(explainer.evaluate, explainer.feature_names[:1]),
    ]


def _seconds(call: Callable[..., Any], *args: Any, **kwargs: Any) -> float | str:
    try:
        return timed(call, *args, **kwargs)[1]
    except sv.TooLargeError:
        return "no answer"


def _same_question(settings: Settings, agent: Any, env: gym.Env) -> None:
    sizes: dict[str, Any] = {"n_states": 32_000, "budget": 100_000, "seed": 0}
    agent.save(path := settings.out / "courier.zip")
    command = [sys.executable, "-m", "sverl_gym", "explain", str(path), "--env", COURIER, "--import", __name__]
    flags = [f"--{name.replace('_', '-')}={size}" for name, size in sizes.items()]
    loading = [sys.executable, "-c", f"from stable_baselines3 import PPO; PPO.load({str(path)!r})"]
    training = timed(agent.learn, 1024)[1]
    rows = [
        ("`explain`", timed(sv.explain, agent, env, progress=False, **sizes)[1]),
        ("`sverl explain`, starting included", timed(subprocess.check_output, [*command, *flags, "--no-progress"])[1]),
        ("A script that only loads the agent", timed(subprocess.check_call, loading)[1]),
        ("One checkpoint, on one core", timed(agent.learn, 1024, sv.ExplainCallback(1024, **sizes))[1] - training),
    ]
    settings.table("One overall question on the `Dict` env", ["Interface", "Seconds"], rows)
