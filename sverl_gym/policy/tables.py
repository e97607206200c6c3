"""Agents that are tables: an action, or probabilities, for each observation."""

import math
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from sverl_gym.errors import InputError
from sverl_gym.features import Actions, Layout, as_array, read_state
from sverl_gym.policy.answers import read_actions, read_probabilities
from sverl_gym.policy.distributions import Choices, Chosen


class Table:
    """Looks rows up in a dict keyed by observation, or in an array with one axis for each part of the observation."""

    def __init__(self, table: Any, layout: Layout, actions: Actions) -> None:
        self.layout, self.actions = layout, actions
        self.places: dict[bytes, int] | None = None
        self.default_place = -1
        self.entries = self._from_dict(table) if isinstance(table, Mapping) else self._from_array(table)
        self.holds_actions = self.entries.shape[1] == actions.size and not actions.binary
        # Tables often hold zeros or NaN for states that never need an action, such as terminal ones.
        self.filled = ~np.isnan(self.entries).all(axis=1)
        if not self.holds_actions and not actions.binary:
            self.filled &= self.entries.any(axis=1)
        if not self.filled.any():
            raise InputError("The agent's table holds nothing but zeros or NaN.")
        self._read(self.entries[self.filled])

    def __call__(self, rows: np.ndarray, *_: Any) -> tuple[Chosen | Choices, None]:
        if self.places is None:
            places = np.ravel_multi_index(tuple((rows - self.layout.columns.low).astype(int).T), self._sizes())
        else:
            places = np.array([self.places.get(key, self.default_place) for key in self._keys(rows)])
        if (missing := (places < 0) | ~self.filled[places]).any():
            raise InputError(
                f"The agent's table has no entry for the observation {self.layout.decode(rows[missing.argmax()])!r}. "
                "With features hidden the agent can reach states that it otherwise avoids, so cover them all."
            )
        return self._read(self.entries[places]), None

    def _read(self, entries: np.ndarray) -> Chosen | Choices:
        if self.holds_actions or self.actions.continuous:
            return read_actions(self.actions, entries, len(entries))
        return read_probabilities(self.actions, entries, len(entries))

    def _sizes(self) -> tuple[int, ...]:
        return tuple((self.layout.columns.high - self.layout.columns.low + 1).astype(int).tolist())

    def _keys(self, rows: np.ndarray) -> list[bytes]:
        return [row.tobytes() for row in rows.astype(self.layout.dtype) + 0]  # adding 0 turns -0.0 into 0.0

    def _from_array(self, table: Any) -> np.ndarray:
        if not self.layout.columns.discrete.all():
            raise InputError(
                f"The agent is an array, which can only be indexed by whole numbers, and the env shows "
                f"{self.layout.space}. Pass a function from an observation to an action instead."
            )
        array, sizes = _numbers(table), self._sizes()
        count = math.prod(sizes)
        fits = array.shape[: len(sizes)] == sizes or array.shape[:1] == (count,)
        if not fits or array.size // count not in (self.actions.size, self.actions.n_outputs):
            shape = (count,) if self.layout.leaves[0].factors else sizes
            raise InputError(
                f"The agent's table has shape {array.shape}. This env needs {shape + self.actions.space.shape} for "
                f"actions, or {(*shape, self.actions.n_outputs)} for probabilities."
            )
        return array.reshape(count, -1)

    def _unflattened(self, key: Any) -> Any:
        """A board is usually made hashable by flattening it into a tuple."""
        shape = self.layout.space.shape or ()
        return np.reshape(key, shape) if len(shape) > 1 and np.shape(key) == (self.layout.n_columns,) else key

    def _from_dict(self, table: Mapping) -> np.ndarray:
        try:
            rows = np.stack([read_state(self.layout, self._unflattened(key)) for key in table])
        except ValueError as error:
            raise InputError(f"The agent is a dict, so it needs observations of this env as keys. {error}") from None
        self.places = {key: place for place, key in enumerate(self._keys(rows))}
        values = list(table.values())
        if default := getattr(table, "default_factory", None):
            self.default_place = len(values)
            values.append(default())
        entries = [_numbers(value).ravel() for value in values]
        if len({len(entry) for entry in entries}) > 1:
            raise InputError(
                "The agent's table mixes entries of different lengths. Use actions or probabilities alone."
            )
        return np.stack(entries)


def _numbers(value: Any) -> np.ndarray:
    try:
        return as_array(value).astype(float)
    except ValueError, TypeError:
        raise InputError(f"The agent's table must hold actions or probabilities; got {reprlib.repr(value)}.") from None
