"""What an env's step costs, in a way that gives the same answer on every run.

Default budgets follow from this cost, and the same seed must give the same numbers, so it cannot come from a clock.
It comes from counting the lines of Python that a step runs, with an allowance for the two common physics engines.
The one exception is a step that spends milliseconds outside Python, which would otherwise be given days of work.
"""

import math
import sys
import time
from collections.abc import Callable
from typing import Any

import gymnasium as gym

from sverl_gym.simulator.stack import is_mujoco, is_stock, package

_MICROSECONDS_PER_LINE = 0.12


def python_microseconds(function: Callable[[], object]) -> float:
    """Call the function, and price the lines that it runs."""
    count = 0

    def trace(frame: Any, event: str, argument: Any) -> Any:
        nonlocal count
        count += 1
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(previous)
    return count * _MICROSECONDS_PER_LINE


def nominal_microseconds(env: gym.Env, calls: list[Callable[[], object]]) -> float:
    """The rough cost of one of `calls`, which step or reset `env` and are made in order."""
    prices, seconds = [], []
    for call in calls:
        began = time.perf_counter()
        prices.append(python_microseconds(call))
        seconds.append(time.perf_counter() - began)
    nominal = 1 + sorted(prices)[(len(prices) - 1) // 2] + _physics(env)
    measured = 1e6 * min(seconds)
    if not is_stock(env) and measured > max(700, 50 * nominal):
        # Nearly all the time goes outside Python. Only the order of magnitude is kept, which a rerun will repeat.
        return 2000 * 10.0 ** math.floor(math.log10(measured / 700))
    return nominal


def _physics(env: gym.Env) -> float:
    base: Any = env.unwrapped
    if is_mujoco(env):
        evaluations = 4 if base.model.opt.integrator == 1 else 1  # Runge-Kutta
        return 0.4 * getattr(base, "frame_skip", 1) * evaluations * base.model.nv
    if package(getattr(base, "world", None)) == "Box2D":
        return 1.5 * base.world.jointCount**3
    return 0.0
