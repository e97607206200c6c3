"""The sampling law over complementary pairs of coalitions, and how it follows variance and cost."""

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


def pair_counts(n: int) -> np.ndarray:
    """How many complementary pairs have a smaller coalition of each size from 0, as floats."""
    return np.array([comb(n, size) / (2 if 2 * size == n else 1) for size in range(n // 2 + 1)])


def size_masses(n: int) -> np.ndarray:
    """The weight of each size of pair in the Shapley values (Eq. 1), from size 0.

    `phi = (v(all) - v(none)) / n + the sum over sizes of mass * mean of (v(S) - v(complement)) * (S - size / n)`.
    """
    return np.array([1, *(n / (size * (n - size)) / (2 if 2 * size == n else 1) for size in range(1, n // 2 + 1))])


def share_pairs(n: int, total: int) -> np.ndarray:
    """How many of `total` distinct pairs each size should have if all vary alike. A larger total only adds pairs."""
    sizes = np.arange(n // 2 + 1)
    return fill_evenly(total, size_masses(n) * np.sqrt(np.maximum(sizes * (n - sizes), 1)), pair_counts(n))


def fill_evenly(total: int, shares: np.ndarray, room: np.ndarray) -> np.ndarray:
    """Whole counts that follow `shares` and sum to `total`, within `room`. Each gets one before any gets two."""
    turns = [np.arange(min(most, total)) / share for share, most in zip(shares, room, strict=True)]
    owners = np.repeat(np.arange(len(turns)), [len(turn) for turn in turns])
    return np.bincount(owners[np.argsort(np.concatenate(turns), kind="stable")[:total]], minlength=len(turns))


class Strata:
    """Pairs, named by their smaller coalition, in strata. Stratum 0 is the ends: none and all.

    A size with few pairs is listed, a stratum for each pair (the border trick). Any other size is one stratum.

    Attributes:
        shares: each stratum's share of the draws. At first every size gets the same, as leverage scores suggest.
    """

    def __init__(self, n: int) -> None:
        pairs = pair_counts(n)
        listed, counts = pairs <= MOST_LISTED, np.where(pairs <= MOST_LISTED, pairs, 1).astype(int)
        members = [
            coalitions_of_size(n, size)[:count] if listed[size] else np.arange(n)[None] < size
            for size, count in enumerate(counts)
        ]
        self._members, self._listed = np.concatenate(members), listed.repeat(counts)
        self._sizes, self._mass = self._members.sum(axis=1), (size_masses(n) / counts).repeat(counts)
        self._reach = np.where(self._sizes, np.sqrt(self._sizes * (n - self._sizes)) / n, 1.0)
        self._leverage = _giving_ends(self._mass * self._reach**2, 0)
        self.shares = _giving_ends(self._leverage, max(1 / (n + 1), 0.1))

    def draw(self, pairs: int, rng: np.random.Generator, first: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A systematic sample: coalitions, their strata and importance weights. A `first` draw includes the ends."""
        shares = _giving_ends(self.shares, max(self.shares[0], 1 / pairs)) if first else self.shares
        strata = np.cumsum(shares)[:-1].searchsorted((rng.random() + np.arange(pairs)) / pairs, side="right")
        coalitions, free = self._members[strata], ~self._listed[strata]
        coalitions[free] = rng.permuted(coalitions[free], axis=1)
        return coalitions, strata, (self._mass / shares)[strata]

    def allocate(self, strata: np.ndarray, squares: np.ndarray, costs: np.ndarray) -> float:
        """Neyman allocation from past pairs' squared residuals and costs. Returns a pair's cost from now on.

        It minimises the mean variance of the values plus that of the ends. Some draws stay evenly spread, since a
        stratum may have shown no variance by luck.
        """
        variance, cost = self._smooth(strata, squares), self._smooth(strata, costs)
        neyman = self._mass * self._reach * np.sqrt(variance / np.maximum(cost, 1e-9))
        if neyman[1:].any():
            inner = (1 - DEFENSIVE_SHARE) * _giving_ends(neyman, 0) + DEFENSIVE_SHARE * self._leverage
            self.shares = _giving_ends(inner, np.clip(neyman[0] / neyman.sum(), LEAST_ENDS, MOST_ENDS))
        return float(self.shares @ cost)

    def _smooth(self, strata: np.ndarray, amounts: np.ndarray) -> np.ndarray:
        """Each stratum's mean amount, shrunk towards its size's, which is shrunk towards the mean of all."""

        def shrunk(labels: np.ndarray, length: int, prior: np.ndarray) -> np.ndarray:
            sums, counts = np.bincount(labels, amounts, length), np.bincount(labels, minlength=length)
            return (sums + PRIOR_PAIRS * prior) / (counts + PRIOR_PAIRS)

        by_size = shrunk(self._sizes[strata], self._sizes[-1] + 1, amounts[strata > 0].mean())
        return shrunk(strata, len(self._sizes), by_size[self._sizes])


def _giving_ends(shares: np.ndarray, ends: float) -> np.ndarray:
    return np.concatenate([[ends], (1 - ends) * shares[1:] / shares[1:].sum()])
