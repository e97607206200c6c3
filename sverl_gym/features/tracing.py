"""Finding out what a wrapper does to observations and actions, by running a copy of it over a stand-in env."""

import copy
import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from sverl_gym.features.layout import Layout
from sverl_gym.randomness import private_globals

_STEPS_COMPARED = 40
_USUAL_LAGS = 8
_BYSTANDERS = {
    "ActionMasker",
    "Autoreset",
    "HumanRendering",
    "Monitor",
    "NormalizeReward",
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordEpisodeStatistics",
    "RecordVideo",
    "Recorder",
    "RenderCollection",
    "TimeLimit",
}
_COLUMN_BY_COLUMN = {
    "DtypeObservation",
    "FrozenNormalize",
    "MaskFeatures",
    "NormalizeObservation",
    "RescaleObservation",
}
_ACTION_BY_ACTION = {"ClipAction", "RescaleAction", "StickyAction"}


def layers(env: Any) -> list[Any]:
    """The env and all that it wraps, outermost first."""
    return [env, *layers(env.env)] if isinstance(env, gym.Wrapper) else [env]


def library_name(wrapper: gym.Wrapper) -> str:
    """The wrapper's class name if it comes from a library whose wrappers are known here, else nothing."""
    package = type(wrapper).__module__.partition(".")[0]
    return type(wrapper).__name__ if package in ("gymnasium", "stable_baselines3", "sb3_contrib", "sverl_gym") else ""


def keeps_columns(wrapper: gym.Wrapper) -> bool:
    """Whether the wrapper is known, without running it, to leave every column in its place and with its meaning."""
    if library_name(wrapper) in _BYSTANDERS | _COLUMN_BY_COLUMN:
        return True
    # Whatever rearranges observations must do so to the first one too.
    return type(wrapper).reset is gym.Wrapper.reset and wrapper.observation_space == wrapper.env.observation_space


def keeps_actions(wrapper: gym.Wrapper, inner: Layout | None) -> bool:
    """Whether an action means the same on both sides of the wrapper, whose env's observations `inner` describes."""
    if library_name(wrapper) in _BYSTANDERS | _COLUMN_BY_COLUMN | _ACTION_BY_ACTION:
        return True
    if wrapper.action_space != wrapper.env.action_space:
        return False
    if type(wrapper).step in (gym.Wrapper.step, gym.ObservationWrapper.step, gym.RewardWrapper.step):
        return True
    if inner is None:
        return False
    stand_in = _StandIn(wrapper.env, inner, _STEPS_COMPARED)
    return _play(wrapper, stand_in) is not None and stand_in.obeyed


def trace_columns(wrapper: gym.Wrapper, inner: Layout, outer: Layout) -> np.ndarray | None:
    """For each column that the wrapper puts out, the inner column that it repeats, now or some steps later, or -1.

    None if the wrapper does not work without its real env.
    """
    lags = max(_USUAL_LAGS, int(getattr(wrapper, "stack_size", 0)))
    stand_in = _StandIn(wrapper.env, inner, _STEPS_COMPARED + lags)
    if (observations := _play(wrapper, stand_in)) is None:
        return None
    try:
        seen = outer.encode_many(observations[-_STEPS_COMPARED:])
    except ValueError, TypeError, KeyError:
        return None
    sources = np.full(outer.n_columns, -1)
    if inner.n_columns == 1 and outer.n_columns > 1 and _is_one_hot(seen):
        return np.zeros_like(sources)
    prints, firsts = np.unique(_fingerprints(seen), return_index=True)  # a second copy of a column is a new feature
    for lag in reversed(range(lags)):
        shown = _fingerprints(stand_in.rows[: len(stand_in.rows) - lag][-_STEPS_COMPARED:])
        known, columns, counts = np.unique(shown, return_index=True, return_counts=True)
        _, here, there = np.intersect1d(prints, known[counts == 1], assume_unique=True, return_indices=True)
        sources[firsts[here]] = columns[counts == 1][there]
    return sources


class _StandIn(gym.Env):
    """An endless env with another's spaces, which shows random rows and notes whether it gets the expected actions."""

    def __init__(self, env: gym.Env, layout: Layout, n_steps: int) -> None:
        self.observation_space, self.action_space = env.observation_space, copy.deepcopy(env.action_space)
        self.action_space.seed(0)
        self.spec, self.real = env.spec, env.unwrapped
        self.actions = [self.action_space.sample() for _ in range(n_steps - 1)]
        self.rows = layout.random_rows(n_steps, np.random.default_rng(0))
        self.observations = layout.decode_each(self.rows)
        self.time = 0
        self.obeyed = True

    def __getattr__(self, name: str) -> Any:
        """Wrappers that shape rewards read the env's settings and state, so they get copies of those."""
        value = getattr(vars(self).get("real"), name)
        if not isinstance(value, int | float | str | tuple | list | np.ndarray | np.generic):
            raise AttributeError(name)
        return copy.deepcopy(value)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        return self.observations[0], defaultdict(float)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        self.obeyed &= np.array_equal(action, self.actions[self.time - 1])
        return self.observations[self.time], 0.0, False, False, defaultdict(float)

    def schedule(self) -> Iterator[Any]:
        """The actions to send in. Each moves the clock on by one, however often a wrapper repeats it."""
        for action in self.actions:
            self.time += 1
            yield copy.copy(action)


def _play(wrapper: gym.Wrapper, stand_in: _StandIn) -> list[Any] | None:
    """The observations of a copy of the wrapper around the stand-in, or None if it needs the real env."""
    try:
        with private_globals(0), warnings.catch_warnings(action="ignore"):
            double = copy.deepcopy(wrapper, {id(layer): stand_in for layer in layers(wrapper.env)})
            double.reset(seed=0)
            return [copy.deepcopy(double.step(action)[0]) for action in stand_in.schedule()]
    except Exception:  # this runs the user's code, which can raise anything
        return None


def _fingerprints(rows: np.ndarray) -> np.ndarray:
    """One number per column, equal for columns that are equal in single precision."""
    weights = np.random.default_rng(0).integers(2**63, size=len(rows), dtype=np.uint64)
    return weights @ rows.astype(np.float32).view(np.uint32)


def _is_one_hot(rows: np.ndarray) -> bool:
    return bool(np.isin(rows, (0, 1)).all() and (rows.sum(axis=1) == 1).all())
