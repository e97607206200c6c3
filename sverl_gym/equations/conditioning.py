"""Means over the states that agree with the explained one (Equations 6 to 9, 11 and 14)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from sverl_gym.equations.renewal import expectation

_MOST_TABLE_CELLS = 2**25
_CELLS_PER_BATCH = 2**21


def restrict_to_legal(probs: np.ndarray, legal: np.ndarray | None) -> np.ndarray:
    """Remove illegal actions from `(..., A)` and renormalise. Uniform over the legal ones if nothing is left."""
    if legal is None:
        return probs
    kept = probs * legal
    total = kept.sum(-1, keepdims=True)
    if not total.all():
        kept = np.where(total > 0, kept, legal)
        total = kept.sum(-1, keepdims=True)
    return kept / np.where(total > 0, total, 1)


def agreement(rows: np.ndarray, row: np.ndarray, owner: np.ndarray) -> np.ndarray:
    """`(N, n)`: whether each of `rows` equals `row` in all the columns of a feature. `owner` maps column to feature."""
    order = np.argsort(owner, kind="stable")
    first_columns = np.searchsorted(owner[order], np.arange(owner.max() + 1))
    equal = (rows == row)[:, order]
    return equal if len(first_columns) == len(owner) else np.logical_and.reduceat(equal, first_columns, axis=1)


@dataclass(frozen=True)
class Candidates:
    """States that could stand behind a partial observation of the explained state."""

    agree: np.ndarray
    """`(N, n)`: the features in which each state equals the explained one."""
    outputs: np.ndarray
    """`(N, k)`. A NaN spoils only the means that it is part of."""
    weights: np.ndarray
    """`(N,)`, or `(N, k)` to weigh the states differently for each output. They need not sum to one."""

    def sums(self, coalitions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Weighted outputs `(m, k)` and weights `(m, 1 or k)`, summed over the states that agree on each coalition."""
        count, n = self.agree.shape
        width = self._terms.shape[1]
        # Matrix products do about ten operations in the time of one step of the superset sums.
        if 2**n * width <= _MOST_TABLE_CELLS and 10 * n * 2**n * width < len(coalitions) * count * (n + width):
            totals = self._superset_sums.take(_bit_masks(coalitions), axis=0)
        else:
            differ = (~self.agree).T.astype(np.float32)
            batches = np.array_split(coalitions, 1 + len(coalitions) * count // _CELLS_PER_BATCH)
            fits = (batch.astype(np.float32) @ differ == 0 for batch in batches)
            totals = np.concatenate([expectation(fit.astype(float), self._terms) for fit in fits])
        return totals[:, : self.outputs.shape[1]], totals[:, self.outputs.shape[1] :]

    @cached_property
    def _terms(self) -> np.ndarray:
        weights = np.asarray(self.weights if self.weights.ndim == 2 else self.weights[:, None], float)
        return np.hstack([weights * self.outputs, weights])

    @cached_property
    def _superset_sums(self) -> np.ndarray:
        """A state counts for every subset of the features that it agrees on, which gives all coalitions at once."""
        n, width = self.agree.shape[1], self._terms.shape[1]
        cells = _bit_masks(self.agree)[:, None] * width + np.arange(width)
        table = np.bincount(cells.ravel(), self._terms.ravel(), 2**n * width)
        for feature in range(n):
            halves = table.reshape(-1, 2, 2**feature * width)
            halves[:, 0] += halves[:, 1]
        return table.reshape(2**n, width)


def conditional_means(
    visited: Candidates, fallback: Callable[[], Candidates] | None = None
) -> Callable[[np.ndarray], np.ndarray]:
    """The game from coalitions `(m, n)` to the mean output `(m, k)` of the visited states that agree (Equation 14).

    Where no visited state with any weight agrees, the states of `fallback` are used. It is called at most once, and
    only then. Where none of those agrees either, the mean is 0.
    """
    others = fallback and cache(fallback)

    def means(coalitions: np.ndarray) -> np.ndarray:
        totals, weights = visited.sums(coalitions)
        result = totals / np.where(weights > 0, weights, 1)
        if others and not weights.all():
            unmatched = ~weights.all(axis=1)
            substitute = conditional_means(others())(coalitions[unmatched])
            result[unmatched] = np.where(weights[unmatched] > 0, result[unmatched], substitute)
        return result

    return means


def _bit_masks(flags: np.ndarray) -> np.ndarray:
    return (flags @ 2.0 ** np.arange(flags.shape[1])).astype(np.int64)
