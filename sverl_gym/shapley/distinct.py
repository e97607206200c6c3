"""Paired regression for a game without noise, where no coalition is worth evaluating twice."""

from math import comb, inf

import numpy as np

from sverl_gym.shapley.blocks import random_places
from sverl_gym.shapley.design import Batch, Summary, with_ends
from sverl_gym.shapley.regression import linear_columns, regularise_gram
from sverl_gym.shapley.strata import coalitions_of_size, pair_counts, share_pairs, size_masses

SPARE_PAIRS = 8


def draw_unseen(n: int, counts: np.ndarray, seen: set[bytes], rng: np.random.Generator, paired: bool) -> np.ndarray:
    """`counts[size]` random coalitions of each size, not in `seen`. It gains them and, if paired, complements."""
    drawn: list[np.ndarray] = []
    for size in np.flatnonzero(counts).tolist():
        enough = len(drawn) + counts[size]
        while len(drawn) < enough:
            if comb(n, size) <= 4 * counts[size] + 64:
                options = rng.permutation(coalitions_of_size(n, size))
            else:
                options = random_places(2 * counts[size] + 16, n, rng) < size
            for option, complement in zip(options, ~options, strict=True):
                if len(drawn) < enough and option.tobytes() not in seen:
                    drawn.append(option)
                    seen.update((option.tobytes(), complement.tobytes()) if paired else (option.tobytes(),))
    return np.array(drawn, bool).reshape(len(drawn), n)


class DistinctRegression:
    """Pairs without replacement, spread over the sizes; a size with few pairs is listed in full (the border trick)."""

    name = "regression"
    unit_rows, groups, stride, largest, relative_cost = 2, 1, 1, inf, 1.0

    def __init__(self, n: int) -> None:
        self.n, self.fewest, self.pilot = n, min(n + SPARE_PAIRS, 2 ** (n - 1)), max(4 * n, 256)
        self._counts = np.zeros(n // 2 + 1, int)
        self._seen: set[bytes] = set()
        self._coalitions: list[np.ndarray] = []
        self._values: list[np.ndarray] = []

    @property
    def pairs(self) -> int:
        return int(self._counts.sum())

    def draw(self, units: int, rng: np.random.Generator) -> Batch:
        before, self._counts = self._counts, share_pairs(self.n, self.pairs + units)
        coalitions = draw_unseen(self.n, self._counts - before, self._seen, rng, paired=True)
        return Batch(np.concatenate([coalitions, ~coalitions]), np.zeros(2 * units, int))

    def absorb(self, group: int, batch: Batch, values: np.ndarray, costs: np.ndarray) -> None:
        self._coalitions.append(batch.coalitions[: len(values) // 2])
        self._values.append(values.reshape(2, -1, values.shape[1]))

    def review(self) -> Summary:
        coalitions, values = np.concatenate(self._coalitions), np.concatenate(self._values, axis=1)
        ends, odd, sizes = values[:, 0], values[0, 1:] - values[1, 1:], coalitions[1:].sum(axis=1)
        columns = linear_columns(coalitions[1:])
        weighted = columns.T * (size_masses(self.n)[sizes] / self._counts[sizes])
        solver = np.linalg.solve(regularise_gram(weighted @ columns, self.n), weighted)
        fit = solver @ odd
        leverage = np.minimum(np.einsum("pd,dp->p", columns, solver), 1 - 1e-6)
        unsampled = 1 - self._counts[sizes] / pair_counts(self.n)[sizes]
        residuals = (odd - columns @ fit) * np.sqrt(unsampled / (1 - leverage))[:, None]
        return Summary.from_rows(with_ends(fit[: self.n], ends), solver[: self.n], residuals, len(odd) - len(fit))
