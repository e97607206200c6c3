"""Finding out how a state can be reached again, and what becomes of the time limit there.

Everything here is tried on copies that the plain loop has already borne out.
"""

import pickle
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import NormalizeObservation, TimeLimit

from sverl_gym.features.tracing import layers
from sverl_gym.judging.plain_loop import Episode
from sverl_gym.judging.routes import alone, follow
from sverl_gym.simulator import Copies
from sverl_gym.simulator.freezing import FrozenEnv, fingerprints, freeze
from sverl_gym.simulator.generators import OwnGenerators, generators, reseed
from sverl_gym.simulator.placing import FROM_ANGLES, Placement, shows
from sverl_gym.simulator.stack import gymnasium_name, is_stock, time_limits
from sverl_gym.simulator.units import SensorUnits
from sverl_gym.simulator.vec_envs import FrozenNormalize

_STEPS_COMPARED = 16
_STEPS_PAST_THE_LIMIT = 2000
_STATELESS = (TimeLimit, FrozenNormalize, NormalizeObservation, OwnGenerators)

type Key = tuple[int, str]
"""An attribute, by the depth of its layer and its name."""


@dataclass(frozen=True)
class Checkpoint:
    """A state in the middle of an episode, with the actions that followed it."""

    frozen: FrozenEnv | None
    step: int
    row: np.ndarray
    script: Sequence[Any]
    prints: dict[Key, int | None]


class Survey:
    """Plays the recorded actions in our copies, and notes what the envs hold on the way."""

    def __init__(self, copies: Copies, episodes: Sequence[Episode], repeatable: bool) -> None:
        self.copies, self.repeatable = copies, repeatable
        self.checkpoints: list[Checkpoint] = []
        self.numbers: list[list[dict[Key, Any]]] = []
        """By episode and step, the attributes that are single numbers."""
        self.rows: list[np.ndarray] = []
        self.counts_decisions, self.drew, self.outruns_data = True, False, False
        self.copyable = bool(copies.blueprint and copies.blueprint.whole and copies.most_lanes > 1)
        for index, episode in enumerate(episodes):
            self._walk(episode, index)
            copies.close()
        self.copyable = self.copyable and all(point.frozen for point in self.checkpoints)

    def _walk(self, episode: Episode, index: int) -> None:
        copies = self.copies
        env, observation = copies.begin(episode.seed)
        self.stock, limits = is_stock(env), time_limits(env)
        self.limit = min((limit._max_episode_steps for limit in limits), default=None)
        rows, numbers = [copies.layout.encode(observation)], []
        stops = {0, *(len(episode) * eighths // 8 for eighths in (1, 4, 7))} if self.copyable else set()
        fleet, before = alone(copies, env, rows[0]), pickle.dumps(generators(env))
        for step, action in enumerate(episode.actions):
            numbers.append(_numbers(env) if not self.stock or step < 3 else {})
            self.counts_decisions &= all(limit._elapsed_steps == step for limit in limits)
            if step in stops:
                frozen = freeze(env, ours=True)
                frozen = frozen and frozen.sharing(copies.blueprint or frozen)
                prints = fingerprints(env, wrappers_only=self.stock)
                self.checkpoints.append(Checkpoint(frozen, step, rows[-1], episode.actions[step:], prints))
                if frozen and index < 4 and step == len(episode) // (8 if self.stock else 2):
                    self.copyable &= self._copies_faithfully(episode, step, frozen, prints)
            row, _, ended = fleet.step(np.array([action]))
            if ended[0]:
                break
            rows.append(row[0])
        self.counts_decisions &= len(numbers) <= (self.limit or np.inf)
        self.drew |= pickle.dumps(generators(env)) != before
        self.numbers.append(numbers)
        self.rows.append(np.array(rows[: len(numbers)]))
        if not self.stock and index < 4 and any(limit._elapsed_steps >= limit._max_episode_steps for limit in limits):
            self._play_on(env, episode.actions, _STEPS_PAST_THE_LIMIT if index == 0 else len(episode))

    def _copies_faithfully(self, episode: Episode, step: int, frozen: FrozenEnv, prints: dict[Key, int | None]) -> bool:
        """A copy holds what the original holds and, stepped in turn with another original, does what that does."""
        copies, script = self.copies, episode.actions[step:][: 4 * _STEPS_COMPARED if self.stock else None]
        try:
            twin = frozen.thaw()
            if not self.repeatable:
                return fingerprints(twin, wrappers_only=self.stock) == prints
            env, observation = copies.begin(episode.seed)
            row = copies.layout.encode(observation)
            original = alone(copies, env, row)
            if any(outcome[-1] for outcome in follow(original, episode.actions[:step])):
                return True
            pairs = zip(follow(original, script), follow(alone(copies, twin, row), script), strict=True)
            return all(np.array_equal(*pair) for pair in pairs)
        except Exception:  # the copy came out broken
            return False

    def _play_on(self, env: gym.Env, actions: Sequence[Any], steps: int) -> None:
        """An env that reads a series may have nothing left to read beyond its time limit."""
        try:
            for step in range(steps):
                for limit in time_limits(env):
                    limit._elapsed_steps = 0
                if any(env.step(np.copy(actions[step % len(actions)])[()])[2:4]):
                    return
        except LookupError, StopIteration:
            self.outruns_data = True
        except Exception:  # it rejected an action, which says nothing about time
            return

    @property
    def resets_differ(self) -> bool:
        firsts = [point.prints for point in self.checkpoints if point.step == 0]
        alike = all(np.array_equal(rows[0], self.rows[0][0]) for rows in self.rows)
        return not (alike and firsts and all(prints == firsts[0] for prints in firsts))

    @property
    def shows_time(self) -> bool:
        """Whether some column is the same linear function of the step in every episode, whatever the actions."""
        steps, rows = (
            np.concatenate([np.arange(len(part)) for part in self.rows]),
            np.concatenate(self.rows).astype(float),
        )
        if steps.max() < 2:
            return False
        slope, intercept = np.linalg.lstsq(np.stack([steps, np.ones(len(steps))], axis=1), rows, rcond=None)[0]
        misfit = np.abs(rows - np.outer(steps, slope) - intercept).max(axis=0)
        return bool(((np.ptp(rows, axis=0) > 0) & (misfit < 1e-2 * np.abs(slope))).any())

    @property
    def counters(self) -> list[Key]:
        """The attributes, TimeLimit's aside, that start at one value and go up or down evenly with each step."""
        longest = max(self.numbers, key=len)
        if self.stock or len(longest) < 2:
            return []
        strides = {key: longest[1].get(key, first) - first for key, first in longest[0].items()}
        return [
            key
            for key, stride in strides.items()
            if stride
            and all(
                abs(numbers.get(key, np.nan) - longest[0][key] - stride * step) <= 1e-6 * abs(stride) * step
                for episode in self.numbers
                for step, numbers in enumerate(episode)
            )
        ]

    @property
    def rebuilds_observations(self) -> bool:
        points = [point for point in self.checkpoints[1::3] if point.frozen][:4] or self.checkpoints[:1]
        return self.copyable and all(shows(_thawed(point), point.row, self.copies.layout) for point in points)

    def placement(self) -> Placement | None:
        """A way to set the env from an observation, if nothing else in the env varies and the future is the same."""
        if not self.copyable or self.copies.cycle:
            return None
        layout, first = self.copies.layout, self.checkpoints[0]
        *wrappers, base = layers(env := _thawed(first))
        assert first.frozen
        # Whether Taxi's passenger will turn fickle is drawn at the reset, and shows too seldom to be sure of seeing.
        if gymnasium_name(base) and getattr(base, "fickle_passenger", False):
            return None
        placement = Placement(layout, SensorUnits(env, layout), first.frozen, None)
        if callable(getattr(base, "start_from", None)):
            placement = replace(placement, hidden_state=getattr(base, "hidden_state", False) is True)
        elif attribute := "state" if gymnasium_name(base) in FROM_ANGLES else self._state_attribute(placement):
            placement = replace(placement, attribute=attribute)
            placement = placement if self.stock else replace(placement, clipped_at=self._clipped_at(placement))
        else:
            return None
        if placement.hidden_state:  # no side-by-side test is possible, so the wrappers must be known to keep out of it
            return placement if all(isinstance(layer, (*_STATELESS, gym.RewardWrapper)) for layer in wrappers) else None
        doubted = {depth for depth, layer in enumerate(wrappers) if not isinstance(layer, _STATELESS)}
        doubted |= {len(wrappers)} if placement.attribute and not gymnasium_name(base) else set()
        counters = [key for key in self.counters if key[0] in doubted]
        if any(key[0] in doubted for key in self._varying() - {(len(wrappers), placement.attribute), *counters}):
            return None
        placement = replace(placement, counters=tuple(name for _, name in counters))
        if not self.repeatable:
            return None if counters else placement
        points = [point for point in self.checkpoints if placement.knows(point.row)][:24]
        proved = all(self._same_future(placement, point, counters) for point in points)
        return placement if proved and points else None

    def _varying(self) -> set[Key]:
        varying: set[Key] = set()
        for states in (
            [point.prints for point in self.checkpoints],
            [one for episode in self.numbers for one in episode],
        ):
            for state in states if not self.stock or states[0] is self.checkpoints[0].prints else ():
                varying |= {key for key, _ in state.items() ^ states[0].items()}
        return varying

    def _clipped_at(self, placement: Placement) -> np.ndarray | None:
        """The space's bounds, unless a state put beyond them is shown as it is."""
        columns, point = self.copies.layout.columns, self.checkpoints[0]
        bounds = np.where(columns.discrete, np.nan, [columns.low, columns.high])
        bounds[np.abs(bounds) > 1e30] = np.nan
        for bound, outwards in zip(bounds, (-1, 1), strict=True):
            beyond = np.where(np.isnan(bound), point.row, bound + outwards * (1 + np.abs(bound)))
            with suppress(Exception):  # the env may not expect such a state
                env = placement.open(beyond, 0)
                shown = self.copies.layout.encode(env.step(np.copy(point.script[0])[()])[0])
                if self._reads_as(getattr(env.unwrapped, placement.attribute or ""), placement.units(shown)):
                    continue
            return bounds.astype(point.row.dtype if point.row.dtype.kind == "f" else float)
        return None

    def _state_attribute(self, placement: Placement) -> str | None:
        """The attribute that equals the observation at every checkpoint."""
        found: set[str] | None = None
        for point in (point for point in self.checkpoints if placement.knows(point.row)):
            state, sensed = vars(_thawed(point).unwrapped), placement.units(point.row)
            found = {name for name in (state if found is None else found) if self._reads_as(state.get(name), sensed)}
            if not found:
                break
        return min(found) if found else None

    def _reads_as(self, value: Any, row: np.ndarray) -> bool:
        if not isinstance(value, int | float | np.number | np.ndarray | list | tuple | dict):
            return False
        try:
            (encoded,) = self.copies.layout.encode_many([value])
        except ValueError, TypeError, KeyError, IndexError:
            return False
        return bool(np.allclose(encoded, row, rtol=1e-4, atol=1e-5))

    def _same_future(self, placement: Placement, point: Checkpoint, counters: list[Key]) -> bool:
        def future(env: gym.Env, steps: int | None) -> np.ndarray:
            reseed(env, 0)
            for limit in time_limits(env):
                limit._elapsed_steps = 0
            outcomes = list(follow(alone(self.copies, env, point.row), point.script[:steps]))
            return np.concatenate(outcomes)

        def alike(env: gym.Env, steps: int | None, slack: float) -> bool:
            real, other = future(_thawed(point), steps), future(env, steps)
            # Only the last step may differ, in that a counter ends the episode there.
            size = len(real) - bool(counters)
            return len(other) >= size and np.allclose(real[:size], other[:size], rtol=slack, atol=slack)

        try:
            rewound = _thawed(point)
            for depth, name in counters:
                setattr(layers(rewound)[depth], name, self.numbers[0][0][depth, name])
            # Observations are often rounded to float32, and an unstable env magnifies that.
            return alike(placement.open(point.row, 0), _STEPS_COMPARED, 1e-3) and (
                not counters or alike(rewound, None, 0)
            )
        except Exception:  # a wrapper changed the observation into something that the env cannot take
            return False


def _thawed(point: Checkpoint) -> gym.Env:
    assert point.frozen
    return point.frozen.thaw()


def _numbers(env: gym.Env) -> dict[Key, Any]:
    return {
        (depth, name): float(value)
        for depth, layer in enumerate(layers(env))
        if not isinstance(layer, _STATELESS)
        for name, value in vars(layer).items()
        if isinstance(value, int | float | np.number | np.bool_) and name != "_np_random_seed" and value == value
    }
