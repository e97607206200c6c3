"""Weighted regression on complementary pairs, pooled over groups, with a delete-one-group jackknife."""

from dataclasses import dataclass
from math import inf

import numpy as np

from sverl_gym.shapley.design import Batch, Summary, bounded_zeros, count_groups, with_ends
from sverl_gym.shapley.strata import Strata

KEPT_PAIRS, KEPT_NUMBERS = 4096, 2**20


def linear_columns(coalitions: np.ndarray) -> np.ndarray:
    """The `n` centred indicators, then odd powers of the size, which soak up variance and carry no credit."""
    n = coalitions.shape[1]
    share = np.count_nonzero(coalitions, axis=1)[:, None] / n
    powers = np.arange(1, min(n - 1, 6), 2)
    return np.concatenate([2 * (coalitions - share), (2 * share - 1) ** powers], axis=1)


def regularise_gram(gram: np.ndarray, n: int) -> np.ndarray:
    """A Gram matrix made invertible. The centred indicators sum to zero, so their coefficients are made to as well."""
    gram = gram + 1e-14 * np.trace(gram) * np.eye(len(gram))
    gram[:n, :n] += np.trace(gram) / n**2
    return gram


@dataclass(frozen=True)
class _Pairs:
    """One request's pairs: the smaller coalitions, and `values` `(2, pairs, k)` of those and their complements."""

    group: int
    coalitions: np.ndarray
    strata: np.ndarray
    weights: np.ndarray
    values: np.ndarray
    costs: np.ndarray


class _Sums:
    """Sufficient statistics of the regression and of the ends, for each half of each group."""

    def __init__(self, n: int, groups: int, k: int) -> None:
        self.n, d = n, linear_columns(np.zeros((0, n), bool)).shape[1]
        self.gram, self.moments = np.zeros((groups, 2, d, d)), bounded_zeros(groups, 2, d, k)
        self.end_weights, self.end_sums = np.zeros((groups, 2, 1, 1)), np.zeros((groups, 2, 2, k))

    def add(self, pairs: _Pairs, origin: np.ndarray) -> None:
        for half in range(2):
            cell, part = (pairs.group, half), slice(half, None, 2)
            columns, values = linear_columns(pairs.coalitions[part]), pairs.values[:, part]
            is_end = pairs.strata[part] == 0
            weighted = columns.T * (pairs.weights[part] * ~is_end)
            self.gram[cell] += weighted @ columns
            self.moments[cell] += weighted @ (values[0] - values[1])
            self.end_weights[cell] += pairs.weights[part][is_end].sum()
            self.end_sums[cell] += pairs.weights[part][is_end] @ (values[:, is_end] - origin[:, None])

    def ends(self) -> tuple[np.ndarray, np.ndarray]:
        """The ends' mean distance from the origin, and each half's influence on it."""
        mean = self.end_sums.sum(axis=(0, 1)) / self.end_weights.sum()
        return mean, (self.end_sums - self.end_weights * mean) / self.end_weights.sum()

    def solve(self, pairs: int) -> tuple[np.ndarray, np.ndarray]:
        """The coefficients, and each half's influence on the centred Shapley values."""
        groups, grams = len(self.gram), self.gram.sum(axis=1)
        gram = regularise_gram(grams.sum(axis=0), self.n)
        fit = np.linalg.solve(gram, self.moments.sum(axis=(0, 1)))
        influence = np.linalg.inv(gram - grams)[:, None, : self.n] @ (self.moments - self.gram @ fit)
        # A jackknife overstates the variance by the share of the data that the fit uses up.
        used = min(np.trace(np.linalg.solve(gram, grams.sum(axis=0))) / pairs, 0.7)
        return fit, influence * (np.sqrt(1 - used) * (groups - 1) / groups)


class Regression:
    """Each stream plays a coalition and its complement, whose difference is free of the stream's own level.

    Later rounds draw more where earlier ones found much variance for little cost, and importance weights undo that.
    Only the first `KEPT_PAIRS` are stored. They steer the draws.
    """

    name = "regression"
    unit_rows, stride, largest = 2, 1, inf

    def __init__(self, n: int, n_replicates: int, affordable_rows: int) -> None:
        self.n = n
        self.groups = count_groups(n_replicates, (affordable_rows // 2 - 1.5 * n) // 3)
        self.fewest, self.pilot = 2 * self.groups + int(1.5 * n), max(16 * self.groups, 4 * n)
        self.relative_cost, self._strata = 1.0, Strata(n)
        self._kept: list[_Pairs] = []
        self._pairs, self._cost = 0, 0.0

    def draw(self, units: int, rng: np.random.Generator) -> Batch:
        coalitions, strata, weights = self._strata.draw(units, rng, first=not self._pairs)
        return Batch(np.concatenate([coalitions, ~coalitions]), np.tile(np.arange(units), 2), (strata, weights))

    def absorb(self, group: int, batch: Batch, values: np.ndarray, costs: np.ndarray) -> None:
        (strata, weights), count, k = batch.draws, len(values) // 2, values.shape[1]
        values, costs = values.reshape(2, count, k), costs.reshape(2, count).sum(axis=0)
        pairs = _Pairs(group, batch.coalitions[:count], strata, weights, values, costs)
        if not self._pairs:
            # The ends are summed about their first values, so that one that never varies has exactly no error.
            self._sums, self._origin = _Sums(self.n, self.groups, k), values[:, 0].copy()
        if self._pairs < max(min(KEPT_PAIRS, KEPT_NUMBERS // k), self.pilot):
            self._kept.append(pairs)
        self._sums.add(pairs, self._origin)
        self._pairs += count
        self._cost += costs.sum()

    def review(self) -> Summary:
        fit, influence = self._sums.solve(self._pairs)
        shift, end_influence = self._sums.ends()
        ends = self._origin + shift
        self._steer(fit, ends)
        return Summary.from_halves(with_ends(fit[: self.n], ends), with_ends(influence, end_influence))

    def _steer(self, fit: np.ndarray, ends: np.ndarray) -> None:
        coalitions, strata, costs = (
            np.concatenate([getattr(pairs, field) for pairs in self._kept])
            for field in ("coalitions", "strata", "costs")
        )
        values = np.concatenate([pairs.values for pairs in self._kept], axis=1)
        squares = np.sum((values[0] - values[1] - linear_columns(coalitions) @ fit) ** 2, axis=1)
        squares[strata == 0] = np.sum((values[:, strata == 0] - ends[:, None]) ** 2, axis=(0, 2))
        self.relative_cost = self._strata.allocate(strata, squares, costs) * self._pairs / max(self._cost, 1.0)
