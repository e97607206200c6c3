"""A well-spread set of coalitions with precomputed weights, played on each stream under a random relabelling.

A permutation is the simplest such template, but its coalitions are nearly alike, so it magnifies whatever is not
pairwise in the game. Here the weights are those of least expected error under a smooth prior, among all that are
exact for pairwise games and unbiased for every game.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from sverl_gym.shapley.blocks import random_places
from sverl_gym.shapley.strata import coalitions_of_size, pair_counts, share_pairs

ROUGHNESS, NUGGET = 2.0, 0.05
CANDIDATES = 16


@dataclass(frozen=True)
class Template:
    """Coalitions `(pairs, n)`, the empty one first, and `weights` `(n, pairs)` on v(S) - v(complement)."""

    coalitions: np.ndarray
    weights: np.ndarray
    name: str = "template"

    @property
    def rows(self) -> int:
        return 2 * len(self.coalitions)

    def draw(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        places = random_places(count, self.coalitions.shape[1], rng)
        first = self.coalitions.T[places].swapaxes(1, 2)
        return np.concatenate([first, ~first], axis=1), places

    def estimates(self, draws: np.ndarray, values: np.ndarray) -> np.ndarray:
        pairs = len(self.coalitions)
        relabelled = self.weights @ (values[:, :pairs] - values[:, pairs:])
        return np.concatenate([relabelled[np.arange(len(draws))[:, None], draws], values[:, [0, pairs]]], axis=1)


def fewest_pairs(n: int) -> int:
    """The smallest template that is well conditioned."""
    return min(3 * n // 2 + 1, 2 ** (n - 1))


@lru_cache(maxsize=8)
def make_template(n: int, pairs: int) -> Template:
    """A template of `pairs` pairs, or of all that there are. It depends on its arguments alone."""
    sizes = np.arange(1, n // 2 + 1)
    sides = np.where(2 * sizes == n, 1, 2)
    counts = share_pairs(n, pairs)[1:]
    coalitions = _spread(n, counts)
    share = coalitions.mean(axis=1)
    centred, by_size = 2 * (coalitions[1:] - share[1:, None]), np.eye(len(sizes)).repeat(counts, axis=0)
    # The fit is to what is left after giving every feature an equal part of v(all) - v(none).
    remainder = np.column_stack([2 * share[1:] - 1, np.eye(counts.sum())])
    signs = 2.0 * coalitions - 1
    prior = np.sinh(ROUGHNESS * signs @ signs.T / n) / np.sinh(ROUGHNESS) + NUGGET * np.eye(len(signs))
    precision = np.linalg.inv(remainder @ prior @ remainder.T)
    projected = centred.T @ precision
    linear = np.linalg.pinv(projected @ centred, 1e-9, hermitian=True) @ projected
    residual = precision - projected.T @ linear
    # Under relabelling, weights are unbiased if each size's total on its own members is that of Eq. 1.
    system = by_size.T @ (centred @ centred.T * residual) @ by_size
    missing = sides - np.einsum("pi,ip->p", centred, linear) @ by_size
    multipliers = np.linalg.solve(system + 1e-12 * np.eye(len(sizes)), missing)
    weights = (linear + centred.T * (by_size @ multipliers) @ residual) @ remainder
    return Template(coalitions, weights - weights.mean(axis=0) - np.eye(1, len(signs)) / n)


def _spread(n: int, counts: np.ndarray) -> np.ndarray:
    """The empty coalition, then `counts` of each size from 1, each the least like the others among a few candidates."""
    rng, signs, filled = np.random.default_rng(0), np.full((counts.sum() + 1, n), -1.0), 1
    for size, (count, most) in enumerate(zip(counts, pair_counts(n)[1:], strict=True), start=1):
        if count == most:
            signs[filled : filled + count] = 2.0 * coalitions_of_size(n, size)[:count] - 1
        else:
            candidates = 2.0 * (random_places(count * CANDIDATES, n, rng) < size) - 1
            for place, options in enumerate(np.split(candidates, count), start=filled):
                likeness = np.sinh(ROUGHNESS / n * options @ signs[:place].T) ** 2
                signs[place] = options[likeness.sum(axis=1).argmin()]
        filled += count
    return signs > 0
