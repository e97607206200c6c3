"""Time limits: finding the counters behind them, and restarting those at the explained state."""

import bisect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import TimeLimit

from sverl_gym.features.layout import Layout
from sverl_gym.features.tracing import layers
from sverl_gym.simulator.probing import Probe, side_by_side
from sverl_gym.simulator.stack import is_stock

type Reach = Callable[[Probe, int], gym.Env]
"""Gives a new env that has played a probe's first steps."""

LONGEST_EPISODE = 10_000
"""Without a time limit, an episode that takes more steps than this is taken never to end."""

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
    declared: int | None = None
    """The limit of Gymnasium's TimeLimit."""
    limit: int | None = None
    """The most steps in an episode, by that wrapper or by a counter of the env's own."""
    counters: tuple[Counter, ...] = ()
    """The counters to restart."""
    runs_on: str | None = None
    """Why none is restarted, if so."""

    def restart(self, env: gym.Env) -> None:
        for counter in self.counters:
            counter.set(env, 0)

    @property
    def rule(self) -> str:
        if self.runs_on:
            return f"{self.runs_on}, so a return counts only the steps that are left in the episode."
        return f"The time limit of {self.limit} steps restarts at the explained state."

    def longest(self, horizon: int | None) -> int | None:
        """The most steps that count in a return."""
        return shortest(horizon, self.limit)

    @property
    def patience(self) -> int:
        """How long to wait for an episode to end. An env's own limit is left for the env to impose."""
        return self.declared or max(self.limit or 0, LONGEST_EPISODE)


def shortest(*limits: int | None) -> int | None:
    return min(filter(None, limits), default=None)


def find_clocks(probes: Sequence[Probe], reach: Reach, layout: Layout) -> Clocks:
    """Gymnasium's TimeLimit, and any counter of steps that is shown to end episodes and to do nothing else."""
    longest = max(probes, key=lambda probe: len(probe.actions))
    env = reach(longest, 0)
    declared = limit = shortest(*(layer._max_episode_steps for layer in layers(env) if isinstance(layer, TimeLimit)))
    counters = [Counter("TimeLimit", "_elapsed_steps", 0, 1)]
    for counter in () if is_stock(env) else step_counters(probes, reach):
        if counter.owner != "TimeLimit" and (own := _limit_kept_by(counter, longest, reach)):
            limit = shortest(limit, own)
            if all(_only_keeps_time(counter, longest, step, reach, layout) for step in longest.stations):
                counters.append(counter)
    if _shows_time(probes):
        return Clocks(declared, limit, (), "Time is part of the observation")
    if limit and not is_stock(env) and _reads_a_series(probes, longest, reach):
        return Clocks(declared, limit, (), "The env reads a series that has an end")
    return Clocks(declared, limit, tuple(counters))


def step_counters(probes: Sequence[Probe], reach: Reach) -> Iterator[Counter]:
    """The numeric attributes that are one linear function of the step, in every probe."""
    longest = max(probes, key=lambda probe: len(probe.actions))
    if not longest.actions:
        return
    first, second = (_numbers(reach(longest, step)) for step in (0, 1))
    seen = [
        (step, _numbers(reach(probe, step)))
        for probe in probes
        for step in {0, *probe.stations[1:2], len(probe.actions)}
    ]
    for key, start in first.items():
        stride = second.get(key, start) - start
        if stride and all(np.isclose(numbers.get(key, np.nan), start + stride * step) for step, numbers in seen):
            yield Counter(*key, start, stride)


def _numbers(env: gym.Env) -> dict[tuple[str, str], Any]:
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


def _reads_a_series(probes: Sequence[Probe], longest: Probe, reach: Reach) -> bool:
    """Whether the env indexes data by something that advances each step. A longer episode could run off the end."""
    if not longest.actions:
        return False
    first, second = (_numbers(reach(longest, step)) for step in (0, 1))
    ends = [(_numbers(reach(p, 0)), _numbers(reach(p, len(p.actions))), len(p.actions)) for p in probes]
    for key, start in first.items():
        stride = second.get(key, start) - start
        if stride and all(end.get(key) == begin.get(key, np.nan) + stride * steps for begin, end, steps in ends):
            env = reach(longest, 0)
            Counter(*key, start, stride).set(env, _LONGEST_LIMIT)
            try:
                env.step(longest.actions[0])
            except LookupError, ValueError:
                return True
    return False


def _only_keeps_time(counter: Counter, probe: Probe, step: int, reach: Reach, layout: Layout) -> bool:
    running, restarted = reach(probe, step), reach(probe, step)
    counter.set(restarted, 0)
    one, other = side_by_side([running, restarted], probe.actions[step:], layout)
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
