"""Weighted regression on complementary pairs, pooled over groups, with a delete-one-group jackknife."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from sverl_gym.shapley.design import Batch, Summary, bounded_zeros, count_groups
from sverl_gym.shapley.strata import Strata

KEPT_PAIRS, KEPT_NUMBERS = 4096, 2**20


def linear_columns(coalitions: np.ndarray) -> np.ndarray:
    """The `n` centred indicators, then odd powers of the size, which soak up variance and carry no credit."""
    n = coalitions.shape[1]
    share = np.count_nonzero(coalitions, axis=1)[:, None] / n
    powers = np.arange(1, min(n - 1, 6), 2)
    return np.concatenate([2 * (coalitions - share), (2 * share - 1) ** powers], axis=1)


@dataclass(frozen=True)
class _Pairs:
    coalitions: np.ndarray
    strata: np.ndarray
    weights: np.ndarray
    values: np.ndarray
    costs: np.ndarray


class Regression:
    """Each stream plays a coalition and its complement, whose difference is free of the stream's own level."""

    name = "regression"
    unit_rows = 2

    def __init__(self, n: int, n_replicates: int, affordable_rows: int) -> None:
        self.n, self.strata, self.relative_cost = n, Strata(n), 1.0
        self.groups = count_groups(n_replicates, (affordable_rows // 2 - 1.5 * n) // 3)
        self.fewest = 3 * self.groups + int(1.5 * n)
        self.pilot = max(16 * self.groups, 4 * n)
        self._kept: list[_Pairs] = []
        self._pairs, self._cost = 0, 0.0

    def draw(self, units: int, rng: np.random.Generator) -> Batch:
        coalitions, strata, weights = self.strata.draw(units, rng, first=not self._pairs)
        return Batch(np.concatenate([coalitions, ~coalitions]), np.tile(np.arange(units), 2), (strata, weights))

    def absorb(self, group: int, batch: Batch, values: np.ndarray, costs: np.ndarray) -> None:
        strata, weights = batch.draws
        count, k = len(strata), values.shape[1]
        pairs = _Pairs(
            batch.coalitions[:count], strata, weights, values.reshape(2, count, k), costs.reshape(2, -1).sum(0)
        )
        columns = linear_columns(pairs.coalitions)
        if not self._pairs:
            d = columns.shape[1]
            self._gram, self._moments = np.zeros((self.groups, 2, d, d)), bounded_zeros(self.groups, 2, d, k)
            self._end_weights, self._end_sums = np.zeros((self.groups, 2, 1, 1)), np.zeros((self.groups, 2, 2, k))
        if self._pairs < max(min(KEPT_PAIRS, KEPT_NUMBERS // k), self.pilot):
            self._kept.append(pairs)
        odd = pairs.values[0] - pairs.values[1]
        for half in range(2):
            part = slice(half, None, 2)
            ends = weights[part] * (strata[part] == 0)
            weighted = columns[part].T * (weights[part] - ends)
            self._gram[group, half] += weighted @ columns[part]
            self._moments[group, half] += weighted @ odd[part]
            self._end_weights[group, half] += ends.sum()
            self._end_sums[group, half] += ends @ pairs.values[:, part]
        self._pairs += count
        self._cost += costs.sum()

    def review(self) -> Summary:
        n, groups = self.n, self.groups
        gram = self._gram.sum(axis=(0, 1))
        gram[:n, :n] += np.trace(gram) / n**2
        gram += 1e-12 * np.trace(gram) * np.eye(len(gram))
        fit = np.linalg.solve(gram, self._moments.sum(axis=(0, 1)))
        without = np.linalg.inv(gram - self._gram.sum(axis=1))[:, None, :n]
        influence = without @ (self._moments - self._gram @ fit) * ((groups - 1) / groups)
        influence *= np.sqrt(1 - min(n / self._pairs, 0.7))
        ends = self._end_sums.sum(axis=(0, 1)) / self._end_weights.sum()
        end_influence = (self._end_sums - self._end_weights * ends) / self._end_weights.sum()
        strata = np.concatenate([pairs.strata for pairs in self._kept])
        values = np.concatenate([pairs.values for pairs in self._kept], axis=1)
        columns = linear_columns(np.concatenate([pairs.coalitions for pairs in self._kept]))
        squares = ((values[0] - values[1] - columns @ fit) ** 2).sum(axis=1)
        squares[strata == 0] = ((values[:, strata == 0] - ends[:, None]) ** 2).sum(axis=(0, 2))
        cost = self.strata.allocate(strata, squares, np.concatenate([pairs.costs for pairs in self._kept]))
        self.relative_cost = float(self.strata.shares @ cost) * self._pairs / max(self._cost, 1.0)
        return Summary.from_halves(with_ends(fit[:n], ends), with_ends(influence, end_influence))


def with_ends(values: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Shift values `(..., n, k)` to sum to the difference of `ends` `(..., 2, k)`, and append those."""
    gap = np.diff(ends, axis=-2) - values.sum(axis=-2, keepdims=True)
    return np.concatenate([values + gap / values.shape[-2], ends], axis=-2)
