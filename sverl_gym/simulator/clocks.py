"""Time limits: finding the counters behind them, and restarting those at the explained state."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import TimeLimit

from sverl_gym.features.layout import Layout
from sverl_gym.simulator.probing import Probe, side_by_side
from sverl_gym.simulator.stack import is_stock, layers

Reach = Callable[[Probe, int], gym.Env]
"""Gives a new env that has played a probe's first steps."""

_LONGEST_LIMIT = 10**8


@dataclass(frozen=True)
class Counter:
    """An attribute of one layer that holds `first + stride * steps`."""

    owner: str
    attribute: str
    first: float
    stride: float

    def set(self, env: gym.Env, steps: int) -> None:
        for layer in layers(env):
            if self.owner in (kind.__name__ for kind in type(layer).__mro__):
                setattr(layer, self.attribute, self.first + self.stride * steps)


@dataclass(frozen=True)
class Clocks:
    limit: int | None
    """The most steps that an episode takes, if anything limits it."""
    counters: tuple[Counter, ...]
    """The counters to restart: none, where time is part of the observation."""
    shown: bool

    def restart(self, env: gym.Env) -> None:
        for counter in self.counters:
            counter.set(env, 0)


def declared_limit(env: gym.Env) -> int | None:
    return min((layer._max_episode_steps for layer in layers(env) if isinstance(layer, TimeLimit)), default=None)


def find_clocks(probes: Sequence[Probe], reach: Reach, layout: Layout) -> Clocks:
    """Gymnasium's TimeLimit, and any counter that is shown to end episodes and to do nothing else."""
    longest = max(probes, key=lambda probe: len(probe.actions))
    env = reach(longest, 0)
    limits, counters = [declared_limit(env)], [Counter("TimeLimit", "_elapsed_steps", 0, 1)]
    for counter in () if is_stock(env) else counters_of(longest, reach):
        if counter.owner != "TimeLimit" and (limit := _limit_kept_by(counter, longest, reach)):
            limits.append(limit)
            if _only_keeps_time(counter, longest, reach, layout):
                counters.append(counter)
    shown = _shows_time(probes)
    return Clocks(min(filter(None, limits), default=None), () if shown else tuple(counters), shown)


def counters_of(probe: Probe, reach: Reach) -> Iterator[Counter]:
    """The numeric attributes that move by the same amount at each of the probe's first steps."""
    env = reach(probe, 0)
    history = [_numbers(env)]
    for action in probe.actions[:8]:
        env.step(action)
        history.append(_numbers(env))
    for key, first in history[0].items():
        strides = np.diff([numbers.get(key, np.nan) for numbers in history])
        if len(strides) and strides[0] and np.allclose(strides, strides[0]):
            yield Counter(*key, first, history[1][key] - first)


def _numbers(env: gym.Env) -> dict[tuple[str, str], float]:
    return {
        (type(layer).__name__, name): value
        for layer in layers(env)
        for name, value in vars(layer).items()
        if isinstance(value, int | float | np.integer) and not isinstance(value, bool)
    }


def _limit_kept_by(counter: Counter, probe: Probe, reach: Reach) -> int | None:
    def ends_after(steps: int) -> bool:
        env = reach(probe, 0)
        counter.set(env, steps)
        return any(env.step(probe.actions[0])[2:4])

    try:
        beyond = next((steps for steps in (10**2, 10**3, 10**4, _LONGEST_LIMIT) if ends_after(steps)), None)
        return beyond and bisect.bisect_left(range(beyond), True, key=ends_after) + 1
    except Exception:  # the env indexes something by this counter, so it is no mere clock
        return None


def _only_keeps_time(counter: Counter, probe: Probe, reach: Reach, layout: Layout) -> bool:
    middle = max(1, len(probe.actions) // 2)
    running, restarted = reach(probe, middle), reach(probe, middle)
    counter.set(restarted, 0)
    one, other = side_by_side([running, restarted], probe.actions[middle:], layout)
    return bool(np.array_equal(one, other))


def _shows_time(probes: Sequence[Probe]) -> bool:
    """Whether some column is the same linear function of the step in every episode, whatever the actions."""
    steps = np.concatenate([np.arange(len(probe.rows)) for probe in probes])
    rows = np.concatenate([probe.rows for probe in probes]).astype(float)
    if steps.max() < 2:
        return False
    slope, intercept = np.linalg.lstsq(np.stack([steps, np.ones(len(steps))], axis=1), rows, rcond=None)[0]
    misfit = np.abs(rows - np.outer(steps, slope) - intercept).max(axis=0)
    return bool(((np.ptp(rows, axis=0) > 0) & (misfit < 1e-2 * np.abs(slope))).any())
