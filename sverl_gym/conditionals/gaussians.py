"""Mixtures of Gaussians with categorical columns beside them: fitting by EM, and densities."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from sverl_gym.conditionals.storage import Stored

_LEAST_VARIANCE = 1e-4
_LEAST_CHANCE = 1e-6
_PRIOR_STATES = 0.05
_BROAD_WEIGHT = 1e-3
_MOST_ROUNDS = 50
_SETTLED = 1e-3


@dataclass(frozen=True, eq=False)
class Components(Stored, tag="Components"):
    """`K` components over `d` scores and `c` categories of `L` levels. Any leading axes run over several mixtures.

    Within a component the scores are jointly Gaussian, and each category is independent of everything else.
    """

    log_weights: np.ndarray
    """`(K,)`"""
    means: np.ndarray
    """`(K, d)`"""
    covariances: np.ndarray
    """`(K, d, d)`"""
    chances: np.ndarray
    """`(K, c, L)`"""

    @classmethod
    def fit(cls, scores: np.ndarray, categories: np.ndarray, count: int, rng: np.random.Generator) -> Components:
        """`count` components for `scores` `(N, d)` and `categories` `(N, c, L)`.

        Of several, the last is the single Gaussian of all the data at a small weight. It takes over far from the
        data, where the nearest narrow component would extrapolate wildly.
        """
        statistics = _statistics(scores, categories)
        overall = statistics.mean(axis=1, dtype=float)[None]
        shape = scores.shape[1], categories.shape[1:]
        if count == 1:
            return cls._from_sums(overall, *shape)
        shares = _seed_clusters(np.hstack([scores, categories.reshape(len(scores), -1)]), count - 1, rng)
        before = -np.inf
        for _ in range(_MOST_ROUNDS):
            sums = shares[: count - 1] @ statistics.T + _PRIOR_STATES * overall
            fitted = cls._from_sums(np.vstack([sums, _BROAD_WEIGHT * len(scores) * overall]), *shape)
            shares, densities = _normalise(fitted._coefficients() @ statistics)
            if densities.mean() - before < _SETTLED:
                break
            before = densities.mean()
        return fitted

    def log_density(self, scores: np.ndarray, categories: np.ndarray) -> np.ndarray:
        """`(N,)`, up to a constant that depends only on `d`."""
        return _normalise(self._coefficients() @ _statistics(scores, categories))[1]

    def log_chances(self) -> np.ndarray:
        """`(K, c * L)`, with a floor so that no observation rules out every component."""
        return np.log(np.maximum(self.chances, _LEAST_CHANCE)).reshape(*self.log_weights.shape, -1)

    def _coefficients(self) -> np.ndarray:
        gaussian = quadratic_form(self.log_weights, self.means, *invert(self.covariances))
        return np.hstack([gaussian, self.log_chances()]).astype(np.float32)

    @classmethod
    def _from_sums(cls, sums: np.ndarray, width: int, categories: tuple[int, ...]) -> Components:
        first, second = _pairs(width)
        averages = sums / sums[:, :1]
        moments = np.empty((len(sums), width + 1, width + 1))
        moments[:, first, second] = moments[:, second, first] = averages[:, : len(first)]
        means, squares = moments[:, 0, 1:], moments[:, 1:, 1:]
        # The floor grows with the squares, to stay above what summing them in single precision loses.
        floor = np.eye(width) * (_LEAST_VARIANCE + 1e-5 * squares)
        covariances = squares - means[:, :, None] * means[:, None, :] + floor
        chances = averages[:, len(first) :].reshape(len(sums), *categories)
        return cls(np.log(sums[:, 0] / sums[:, 0].sum()), means, covariances, chances)


def n_products(width: int) -> int:
    """The length `F` of `products` for `width` scores."""
    return (width + 1) * (width + 2) // 2


def products(scores: np.ndarray) -> np.ndarray:
    """One, the scores `(N, d)`, and their products in pairs: `(F, N)`. A Gaussian's log density is linear in these."""
    first, second = _pairs(scores.shape[1])
    padded = np.ones((scores.shape[1] + 1, len(scores)), np.float32)
    padded[1:] = scores.T
    result = padded[first]
    result *= padded[second]
    return result


def invert(covariances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The precisions `(..., d, d)` and log determinants `(...)` of covariances."""
    return np.linalg.inv(covariances), np.linalg.slogdet(covariances)[1]


def quadratic_form(
    log_weights: np.ndarray, means: np.ndarray, precisions: np.ndarray, log_determinants: np.ndarray
) -> np.ndarray:
    """Coefficients `(..., F)` of `products` that give each component's log weight plus log density."""
    first, second = np.triu_indices(means.shape[-1])
    linear = (precisions @ means[..., None])[..., 0]
    constant = log_weights - (log_determinants + (linear * means).sum(axis=-1)) / 2
    quadratic = precisions[..., first, second] * np.where(first == second, -0.5, -1)
    return np.concatenate([constant[..., None], linear, quadratic], axis=-1)


@cache
def _pairs(width: int) -> tuple[np.ndarray, ...]:
    return np.triu_indices(width + 1)


def _statistics(scores: np.ndarray, categories: np.ndarray) -> np.ndarray:
    return np.vstack([products(scores), categories.reshape(len(scores), -1).T])


def relative_odds(logits: np.ndarray) -> np.ndarray:
    """Turn `logits` `(K, N)`, in place, into weights whose largest is one. The floor avoids slow subnormal numbers."""
    logits -= logits.max(axis=0)
    return np.exp(np.maximum(logits, np.float32(-40), out=logits), out=logits)


def _normalise(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each component's share `(K, N)` of each state, and the states' log densities `(N,)`."""
    top = logits.max(axis=0)
    shares = relative_odds(logits)
    totals = shares.sum(axis=0)
    shares /= totals
    return shares, top + np.log(totals)


def _seed_clusters(points: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """One-hot `(count, N)` membership of the nearest of `count` centres, spread out as in k-means++."""
    points = np.ascontiguousarray(points.T)
    nearest, distances = np.zeros(points.shape[1], np.intp), np.full(points.shape[1], 1e30)
    for cluster in range(count):
        totals = distances.cumsum()
        centre = points[:, totals.searchsorted(rng.random() * totals[-1]), None]
        fresh = np.square(points - centre).sum(axis=0)
        nearest[fresh < distances] = cluster
        distances = np.minimum(distances, fresh)
    return (nearest == np.arange(count)[:, None]).astype(np.float32)
