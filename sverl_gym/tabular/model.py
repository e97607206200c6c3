"""A transition model as a table that grows: states get a number when first met, and actions are expanded on demand."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sverl_gym.errors import ModelError, TooLargeError
from sverl_gym.features.layout import row_bytes
from sverl_gym.tabular.rules import Rules

ENDED = -1
"""The next state of an outcome that terminates the episode."""

_OUTCOME = np.dtype([("probability", float), ("state", np.int64), ("reward", float)])
_MOST_CELLS = 40_000_000
_MOST_OUTCOMES = 8_000_000


def too_large(size: str, *ways_out: str) -> TooLargeError:
    """A refusal that states the job's size and what to do instead."""
    return TooLargeError(
        f"Too large to solve exactly: {size}. Use " + ", or ".join(["method='sampled'", *ways_out]) + "."
    )


class Growing:
    """An array that is cheap to add rows to."""

    def __init__(self, dtype: Any, *row_shape: int) -> None:
        self._buffer = np.zeros((0, *row_shape), dtype)
        self.data = self._buffer

    def extend(self, rows: np.ndarray) -> None:
        used, size = len(self.data), len(self.data) + len(rows)
        if size > len(self._buffer):
            self._buffer = np.zeros((2 * size, *self._buffer.shape[1:]), self._buffer.dtype)
            self._buffer[:used] = self.data
        self._buffer[used:size] = rows
        self.data = self._buffer[:size]


class Model:
    """The non-terminal states met so far, by number, with the outcomes of the actions tried in them."""

    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self.hidden_state = rules.hidden_state
        self.n_actions = rules.n_actions
        self._observations: list[Any] = []
        self._by_inner_row: dict[bytes, int] = {}
        self._by_row: dict[bytes, int] = {}
        self._rows = Growing(rules.layout.dtype, rules.layout.n_columns)
        self._masks = Growing(bool, self.n_actions)
        # Where the outcomes of each state and action start, and how many there are: none until it is expanded.
        self._spans = Growing(np.int32, self.n_actions, 2)
        self._outcomes = Growing(_OUTCOME)

        starts = [start for start in rules.initial_states() if start[0] != 0]
        probs = _normalised(np.array([start[0] for start in starts], float), np.array([len(starts)]))
        self.starts, repeats = np.unique(self._number([start[1] for start in starts]), return_inverse=True)
        self.start_probs = np.bincount(repeats, probs)

    def __len__(self) -> int:
        return len(self._observations)

    @property
    def rows(self) -> np.ndarray:
        """`(len(self), D)`: what the agent sees in each state."""
        return self._rows.data

    @property
    def masks(self) -> np.ndarray:
        """`(len(self), A)`: the legal actions of each state."""
        return self._masks.data

    def env_masks(self, states: np.ndarray) -> np.ndarray | None:
        """What `action_masks` gives in these states, or None if the env has no such method."""
        return self.masks[states] if self.rules.has_masks else None

    def find(self, row: np.ndarray) -> int | None:
        """The number of the state that shows this row, if it has been met."""
        return self._by_row.get(row_keys(row[None].astype(self.rows.dtype))[0])

    def describe(self, state: int) -> str:
        return str(tuple(int(x) if x % 1 == 0 else x for x in self.rows[state].tolist()))

    def outcomes(self, states: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The outcomes of distinct pairs of state and action, one pair after another, and how many each pair has.

        Outcomes are records of `probability`, next `state` (or `ENDED`) and `reward`.
        """
        if (new := self._spans.data[states, actions, 1] == 0).any():
            self._expand(states[new], actions[new])
        first, counts = self._spans.data[states, actions].T
        places = np.repeat(first - (counts.cumsum() - counts), counts) + np.arange(counts.sum())
        return self._outcomes.data.take(places), counts

    def _expand(self, states: np.ndarray, actions: np.ndarray) -> None:
        listed: list[tuple[float, Any, float, bool]] = []
        ends = [0]
        for state, action in zip(states.tolist(), actions.tolist(), strict=True):
            listed += [outcome for outcome in self.rules.transitions(self._observations[state], action) if outcome[0]]
            ends.append(len(listed))
            if len(self._outcomes.data) + len(listed) > _MOST_OUTCOMES:
                raise too_large(f"it needs over {_MOST_OUTCOMES:,} of the model's transitions")
        counts = np.diff(ends)
        outcomes = np.empty(len(listed), _OUTCOME)
        outcomes["probability"] = _normalised(np.array([outcome[0] for outcome in listed], float), counts)
        outcomes["reward"] = [outcome[2] for outcome in listed]
        if not np.isfinite(outcomes["reward"]).all():
            raise ModelError("The model gives a reward that is NaN or infinite.")
        outcomes["state"] = ENDED
        ongoing = [place for place, outcome in enumerate(listed) if not outcome[3]]
        if ongoing:
            outcomes["state"][ongoing] = self._number([listed[place][1] for place in ongoing])
        first = len(self._outcomes.data) + np.array(ends[:-1])
        self._outcomes.extend(outcomes)
        self._spans.data[states, actions] = np.column_stack([first, counts])

    def _number(self, observations: Sequence[Any]) -> list[int]:
        inner_rows = self.rules.inner_layout.encode_many(observations)
        keys = row_keys(inner_rows)
        if new := {key: place for place, key in enumerate(keys) if key not in self._by_inner_row}:
            self._add(list(new), inner_rows[list(new.values())])
        return [self._by_inner_row[key] for key in keys]

    def _add(self, inner_keys: list[bytes], inner_rows: np.ndarray) -> None:
        numbers = range(len(self), len(self) + len(inner_rows))
        if numbers.stop * max(self.n_actions, self.rows.shape[1]) > _MOST_CELLS:
            raise too_large(
                f"it needs over {len(self):,} states of {self.rows.shape[1]:,} numbers and {self.n_actions:,} "
                f"actions each, and the table holds {_MOST_CELLS:,} cells"
            )
        rows = self.rules.shown(inner_rows)
        by_row = dict(zip(row_keys(rows), numbers, strict=True))
        if len(by_row) < len(rows) or not self._by_row.keys().isdisjoint(by_row):
            raise ModelError("An observation wrapper shows two of the model's states as the same observation.")
        observations = self.rules.inner_layout.decode_each(inner_rows)
        self._masks.extend(self.rules.legal(observations))
        self._rows.extend(rows)
        self._spans.extend(np.zeros((len(rows), self.n_actions, 2), np.int32))
        self._observations += observations
        self._by_row.update(by_row)
        self._by_inner_row.update(zip(inner_keys, numbers, strict=True))


def _normalised(probs: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Runs of probabilities, each made to sum to one, which it must already do but for rounding."""
    run = np.repeat(np.arange(len(counts)), counts)
    totals = np.bincount(run, probs, len(counts))
    if not ((probs > 0).all() and (np.abs(totals - 1) < 1e-6).all()):
        worst = totals[np.argmax(np.abs(totals - 1))]
        raise ModelError(f"The model's probabilities must not be negative and must sum to 1; some sum to {worst:g}.")
    return probs / totals[run]


def row_keys(rows: np.ndarray) -> list[bytes]:
    """Equal rows get equal keys."""
    return row_bytes(rows).tolist()
