"""Drawing from the visited states as they are: those that agree exactly (Eq. 14), or any at all as a baseline."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sverl_gym.conditionals.interface import Visits
from sverl_gym.conditionals.storage import Stored
from sverl_gym.errors import TooLargeError
from sverl_gym.features.layout import row_bytes

MOST_INDEX_BYTES = 2**26
_CHUNK_BYTES = 2**20
_MOST_JOINED_STATES = 8192
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1)


@dataclass(frozen=True, eq=False)
class Empirical(Stored, tag="Empirical"):
    """Draws one of the distinct `states` `(S, D)` that agree with the observed features, by `weights` `(S,)`.

    If none agrees, it draws uniformly among the `explored` states `(E, D)` that do. If none of those agrees either,
    the true state is the only one known to agree, and it is returned as it is.
    """

    states: np.ndarray
    weights: np.ndarray
    explored: np.ndarray

    @classmethod
    def fit(cls, explored: np.ndarray, visits: Visits, seed: int) -> Empirical:
        states, counts = distinct(visits.rows)
        return cls(states, counts / len(visits), explored)

    @classmethod
    def join(cls, replicates: Sequence[Empirical]) -> Empirical | None:
        """One table whose `sample` takes each row's replicate, as a last column. None if that would be slower."""
        if sum(len(one.states) for one in replicates) > _MOST_JOINED_STATES:
            return None
        states = [np.pad(one.states, [(0, 0), (0, 1)], constant_values=place) for place, one in enumerate(replicates)]
        return cls(np.vstack(states), np.concatenate([one.weights for one in replicates]), replicates[0].explored)

    def sample(
        self, rows: np.ndarray, observed: np.ndarray, rng: np.random.Generator, replicates: np.ndarray | None = None
    ) -> np.ndarray:
        uniforms, asked, known = rng.random((len(rows),)), rows, observed
        if replicates is not None:
            asked, known = np.column_stack([rows, replicates]), np.column_stack([observed, replicates >= 0])
        picks = self._visited.pick(asked, known, uniforms)
        drawn = self._visited.states[picks, : rows.shape[1]].astype(rows.dtype, copy=False)
        if len(left := np.flatnonzero(picks < 0)):
            drawn[left] = rows[left]
            if len(self.explored):
                picks = self._explored.pick(rows[left], observed[left], uniforms[left])
                drawn[left[picks >= 0]] = self.explored[picks[picks >= 0]]
        return drawn

    def unmatched(self, rows: np.ndarray, observed: np.ndarray) -> np.ndarray:
        """For each row, whether no visited state agrees with its observed entries."""
        return self._visited.pick(rows, observed, np.zeros(len(rows))) < 0

    @cached_property
    def _visited(self) -> _Index:
        return _Index(self.states[self.weights > 0], self.weights[self.weights > 0])

    @cached_property
    def _explored(self) -> _Index:
        return _Index(self.explored, np.ones(len(self.explored)))


@dataclass(frozen=True, eq=False)
class Marginal(Stored, tag="Marginal"):
    """Takes the hidden features from a random one of `states` `(N, D)`, so it makes states that never occur."""

    states: np.ndarray

    def sample(self, rows: np.ndarray, observed: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        picks = (rng.random((len(rows),)) * len(self.states)).astype(np.intp)
        return np.where(observed, rows, self.states[picks].astype(rows.dtype, copy=False))


def distinct(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows and how often each occurs. Comparing them as bytes is ten times as fast as `axis=0`."""
    _, first, counts = np.unique(row_bytes(rows), return_index=True, return_counts=True)
    return rows[first] + 0, counts


def index_bytes(states: np.ndarray) -> int:
    """The memory that searching these distinct states takes: a bit for each state and each value of each column."""
    return sum(len(np.unique(column)) for column in states.T) * len(states) // 8


class _Index:
    """For each value of each column, the set of states that have it, as bits. Agreeing is then an intersection."""

    def __init__(self, states: np.ndarray, weights: np.ndarray) -> None:
        if (size := index_bytes(states)) > MOST_INDEX_BYTES:
            raise TooLargeError(
                f"Counting {len(states):,} distinct states needs an index of {size >> 20:,} MB, and the limit is "
                f"{MOST_INDEX_BYTES >> 20} MB. Lower n_states, or use conditional='mixture'."
            )
        self.states = states
        values = [np.unique(column) for column in states.T]
        # Complex numbers sort by their real part first, so one search finds a (column, value) pair.
        self._keys = np.concatenate(
            [column + 1j * seen.astype(float) for column, seen in enumerate(values)] + [[np.inf]]
        )
        sets = [np.packbits(seen[:, None] == column, axis=1) for seen, column in zip(values, states.T, strict=True)]
        nobody, everybody = np.packbits(np.repeat([[False], [True]], len(states), axis=1), axis=1)
        self._sets = np.vstack([*sets, nobody, everybody])
        self._weights = np.pad(weights / weights.sum(), (0, -len(states) % 8)).reshape(-1, 8)
        self._byte_weights = self._weights @ _BITS.T

    def pick(self, rows: np.ndarray, observed: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
        """For each row, the agreeing state at the quantile `uniforms` of their weights, or -1 if there is none."""
        picks = np.empty(len(rows), np.intp)
        step = max(_CHUNK_BYTES // self._sets.shape[1] // 4, 1)
        for start in range(0, len(rows), step):
            part = slice(start, start + step)
            picks[part] = self._choose(self._agreeing(rows[part], observed[part]), uniforms[part])
        return picks

    def _agreeing(self, rows: np.ndarray, observed: np.ndarray) -> np.ndarray:
        keys = np.arange(rows.shape[1]) + 1j * np.where(observed, rows, 0).astype(float)
        places = self._keys.searchsorted(keys)
        places = np.where(observed, np.where(self._keys[places] == keys, places, -2), -1)
        agreeing = self._sets[places[:, 0]]
        for column in np.flatnonzero(observed[:, 1:].any(axis=0)) + 1:
            agreeing &= self._sets[places[:, column]]
        return agreeing

    def _choose(self, sets: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
        """Invert the distribution in two steps: first to a byte of the set, then to a bit of that byte."""
        width = sets.shape[1]
        filled = np.flatnonzero(sets != 0)
        places, contents = filled % width, sets.ravel()[filled]
        totals = np.concatenate([[0], self._byte_weights[places, contents].cumsum()])
        edges = filled.searchsorted(np.arange(len(sets) + 1) * width)
        found = edges[1:] > edges[:-1]
        first, end = edges[:-1][found], edges[1:][found]
        targets = totals[first] + uniforms[found] * (totals[end] - totals[first])
        byte = np.minimum(totals.searchsorted(targets, "right"), end) - 1
        within = (self._weights[places[byte]] * _BITS[contents[byte]]).cumsum(axis=1)
        rest = np.minimum(targets - totals[byte], np.nextafter(within[:, -1], 0))
        picks = np.full(len(sets), -1)
        picks[found] = 8 * places[byte] + (within > rest[:, None]).argmax(axis=1)
        return picks
