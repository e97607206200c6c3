"""The sampling law over complementary pairs of coalitions, and how it follows variance and cost."""

from __future__ import annotations

from itertools import combinations
from math import comb

import numpy as np

MOST_LISTED = 128
PRIOR_PAIRS = 4
DEFENSIVE_SHARE = 0.3
LEAST_ENDS, MOST_ENDS = 0.05, 0.4


def coalitions_of_size(n: int, size: int) -> np.ndarray:
    """All of them, `(comb(n, size), n)`; those that hold feature 0 come first."""
    members = np.array(list(combinations(range(n), size)), int).reshape(comb(n, size), size)
    coalitions = np.zeros((len(members), n), bool)
    np.put_along_axis(coalitions, members, True, axis=1)
    return coalitions


class Strata:
    """Pairs, named by their smaller coalition, in strata. Stratum 0 is the ends: none and all.

    A size with few pairs is listed, a stratum for each pair (the border trick). Any other size is one stratum.

    Attributes:
        mass: each stratum's weight in the Shapley values: `phi = (v(all) - v(none)) / n + sum of mass * mean of
            (v(S) - v(complement)) * (S - size / n)`.
        shares: each stratum's share of the draws. At first every size gets the same, as leverage scores suggest.
    """

    def __init__(self, n: int) -> None:
        self.n = n
        members, mass, shares = [np.zeros((1, n), bool)], [1.0], [0.0]
        listed = [True]
        for size in range(1, n // 2 + 1):
            sides = 1 if 2 * size == n else 2
            pairs = comb(n, size) * sides // 2
            count = pairs if pairs <= MOST_LISTED else 1
            members.append(coalitions_of_size(n, size)[:count] if count == pairs else np.arange(n)[None] < size)
            listed += [count == pairs] * count
            mass += [sides * n / (2 * size * (n - size) * count)] * count
            shares += [sides / ((n - 1) * count)] * count
        self._members, self._listed, self.mass = np.concatenate(members), np.array(listed), np.array(mass)
        self._leverage = np.array(shares)
        self.shares = _with_ends(self._leverage, max(1 / (n + 1), 0.1))

    def draw(self, pairs: int, rng: np.random.Generator, first: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A systematic sample: coalitions, their strata and importance weights. A `first` draw includes the ends."""
        shares = _with_ends(self.shares, max(self.shares[0], 1 / pairs)) if first else self.shares
        strata = np.cumsum(shares)[:-1].searchsorted((rng.random() + np.arange(pairs)) / pairs, side="right")
        coalitions, free = self._members[strata], ~self._listed[strata]
        coalitions[free] = rng.permuted(coalitions[free], axis=1)
        return coalitions, strata, (self.mass / shares)[strata]

    def allocate(self, strata: np.ndarray, squares: np.ndarray, costs: np.ndarray) -> np.ndarray:
        """Neyman allocation from past pairs' squared residuals and costs. Returns each stratum's cost.

        It minimises the mean variance of the values plus that of the ends. Some draws stay evenly spread, since a
        stratum may have shown no variance by luck.
        """
        sizes = self._members.sum(axis=1)
        variance, cost = self._smooth(strata, squares, sizes), self._smooth(strata, costs, sizes)
        reach = np.where(sizes, np.sqrt(sizes * (self.n - sizes)) / self.n, 1.0)
        neyman = self.mass * reach * np.sqrt(variance / np.maximum(cost, 1e-9))
        if neyman[1:].any():
            inner = (1 - DEFENSIVE_SHARE) * _with_ends(neyman, 0) + DEFENSIVE_SHARE * self._leverage
            self.shares = _with_ends(inner, np.clip(neyman[0] / neyman.sum(), LEAST_ENDS, MOST_ENDS))
        return cost

    def _smooth(self, strata: np.ndarray, amounts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Each stratum's mean amount, shrunk towards its size's, which is shrunk towards the mean of all."""

        def shrunk(labels: np.ndarray, length: int, prior: np.ndarray) -> np.ndarray:
            sums, counts = np.bincount(labels, amounts, length), np.bincount(labels, minlength=length)
            return (sums + PRIOR_PAIRS * prior) / (counts + PRIOR_PAIRS)

        by_size = shrunk(sizes[strata], sizes.max() + 1, amounts[strata > 0].mean())
        return shrunk(strata, len(sizes), by_size[sizes])


def _with_ends(shares: np.ndarray, ends: float) -> np.ndarray:
    return np.concatenate([[ends], (1 - ends) * shares[1:] / shares[1:].sum()])
