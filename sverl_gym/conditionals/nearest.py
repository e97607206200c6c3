"""Beyond the data, the conditional is the visited state that is nearest on the observed columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sverl_gym.arrays import equal_runs
from sverl_gym.conditionals.storage import Stored

_ROUNDS = 16
_CHUNK_NUMBERS = 2**17
_THIN_VARIANCE = 1e-3
_LONGEST_CORRECTION = 4


@dataclass(frozen=True, eq=False)
class Nearest(Stored, tag="Nearest"):
    """`states` `(N, d)` hold the `columns` `(d,)` of some visited states, and `spread` is each column's unit."""

    columns: np.ndarray
    n_real: int
    """The first so many columns are real, and the rest are categories."""
    states: np.ndarray
    spread: np.ndarray
    n_replicates: int = 1
    """The states are those of so many replicates, one after another."""

    @classmethod
    def fit(cls, columns: np.ndarray, n_real: int, rows: np.ndarray, most: int, rng: np.random.Generator) -> Nearest:
        """Keep the `most` rows that best cover the rest. The rare and the extreme ones are then all there."""
        states = rows[:, columns]
        spread = states.std(axis=0, dtype=float)
        spread[spread == 0] = 1
        kept = _cover((states - states.mean(axis=0, dtype=float)) / spread, most, rng)
        return cls(columns, n_real, states[kept], spread)

    @classmethod
    def join(cls, replicates: Sequence[Nearest]) -> Nearest:
        first, most = replicates[0], max(len(one.states) for one in replicates)
        states = np.vstack([np.resize(one.states, (most, len(first.columns))) for one in replicates])
        spread = np.mean([one.spread for one in replicates], axis=0)
        return cls(first.columns, first.n_real, states, spread, len(replicates))

    def closest(self, values: np.ndarray, weights: np.ndarray, replicates: np.ndarray) -> np.ndarray:
        """For each of `values` `(m, d)`, the nearest state of its replicate, with each entry's square weighted."""
        centre, terms = self._terms
        queries = np.concatenate([weights * (values - centre) / self.spread, weights], axis=1, dtype=np.float32)
        places, each = np.empty(len(values), np.intp), terms.shape[2]
        for run in equal_runs(replicates, max(_CHUNK_NUMBERS // each, 1)):
            (queries[run] @ terms[replicates[run.start]]).argmax(axis=1, out=places[run])
        return self.states.take(places + each * replicates, axis=0)

    def complete(self, values: np.ndarray, seen: np.ndarray, replicates: np.ndarray) -> np.ndarray:
        """The states that are nearest on the `seen` entries, moved so that linear identities hold."""
        states = self.closest(values, seen, replicates)
        if not self.has_identities:
            return states
        gaps = np.where(seen, (values - states.astype(float)) / self.spread, 0)
        return states + self.spread * self._corrections(gaps, seen)

    @property
    def has_identities(self) -> bool:
        return len(self._identities[0]) > 0

    @property
    def can_be_copied(self) -> bool:
        """Copying would break a linear identity, and among the many states that share a category it would find few."""
        return self.n_real == len(self.columns) and not self.has_identities

    def _corrections(self, gaps: np.ndarray, seen: np.ndarray) -> np.ndarray:
        """The shortest moves of the hidden entries that keep linear identities true when the seen ones move by `gaps`.

        An agent that acts on the difference of two nearly equal columns would otherwise be shown nonsense.
        """
        variances, axes = self._identities
        hidden = axes * (~seen & (np.arange(seen.shape[1]) < self.n_real))[:, None]
        forces = np.linalg.solve(hidden @ hidden.mT + np.diag(variances + 1e-12), (gaps @ axes.T)[..., None])
        moves = -(forces * hidden).sum(axis=1)
        # Where the seen entries themselves break an identity, no sensible move mends it.
        sensible = np.linalg.norm(moves, axis=1) <= _LONGEST_CORRECTION * np.linalg.norm(gaps, axis=1)
        return moves * sensible[:, None]

    @cached_property
    def _terms(self) -> tuple[np.ndarray, np.ndarray]:
        """Closeness is linear in the query and its mask, apart from a term that all states share."""
        centre = self.states.mean(axis=0, dtype=float)
        points = (self.states - centre) / self.spread
        terms = np.hstack([points, -(points**2) / 2]).reshape(self.n_replicates, -1, 2 * len(centre))
        return centre, np.ascontiguousarray(terms.mT, np.float32)

    @cached_property
    def _identities(self) -> tuple[np.ndarray, np.ndarray]:
        """The variances `(t,)` and directions `(t, d)` along which the states hardly vary."""
        _, lengths, axes = np.linalg.svd((self.states - self._terms[0]) / self.spread, full_matrices=False)
        variances = lengths**2 / len(self.states)
        thin = variances < _THIN_VARIANCE
        return variances[thin], axes[thin]


def _chunks(queries: np.ndarray, terms: np.ndarray) -> list[np.ndarray]:
    step = max(_CHUNK_NUMBERS // terms.shape[1], 1)
    return [queries[start : start + step] for start in range(0, len(queries), step)]


def _cover(points: np.ndarray, most: int, rng: np.random.Generator) -> np.ndarray:
    """Indices of `most` points, drawn in rounds, each round favouring those far from all that were drawn before."""
    if len(points) <= most:
        return np.arange(len(points))
    squares = np.square(points).sum(axis=1).astype(np.float32)
    padded = np.hstack([points, np.ones((len(points), 1))], dtype=np.float32)
    distances, kept = np.full(len(points), 1e12), np.zeros(len(points), bool)
    count = max(most // _ROUNDS, 1)
    for _ in range(most // count):
        keys = np.where(kept, np.inf, rng.exponential(size=len(points)) / (distances**2 + 1e-20))
        fresh = np.argpartition(keys, count)[:count]
        terms = np.hstack([2 * padded[fresh, :-1], -squares[fresh, None]])
        closeness = np.concatenate([(terms @ part.T).max(axis=0) for part in _chunks(padded, terms.T)])
        distances, kept[fresh] = np.minimum(distances, np.maximum(squares - closeness, 0)), True
    return np.flatnonzero(kept)
