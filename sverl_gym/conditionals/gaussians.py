"""Mixtures of Gaussians with categorical columns beside them: fitting by EM, and densities."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from sverl_gym.conditionals.storage import Stored

_LEAST_VARIANCE = 1e-8
_LEAST_CHANCE = 1e-6
_BLUR = 0.1
_MOST_ROUNDS = 10
_SETTLED = 1e-3
_CHUNK_NUMBERS = 2**16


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
        """`count` components for `scores` `(N, d)`, which should be of unit size, and `categories` `(N, c, L)`."""
        if count == 1:
            centre = scores.mean(axis=0)
            covariance = (scores - centre).T @ (scores - centre) / len(scores) + _LEAST_VARIANCE * np.eye(len(centre))
            return cls(np.zeros(1), centre[None], covariance[None], categories.mean(axis=0, dtype=float)[None])
        statistics = _statistics(scores, categories)
        clusters = _seed_clusters(np.hstack([scores, categories.reshape(len(scores), -1)]), count, rng)
        sums = np.column_stack([np.bincount(clusters, column, count) for column in statistics.T])
        before = -np.inf
        for _ in range(_MOST_ROUNDS):
            sums, densities = cls._from_sums(sums, scores.shape[1], categories.shape[1:])._expect(statistics)
            if abs(densities.mean() - before) < _SETTLED:
                break
            before = densities.mean()
        return cls._from_sums(sums, scores.shape[1], categories.shape[1:])

    def log_density(self, scores: np.ndarray, categories: np.ndarray) -> np.ndarray:
        """`(N,)`, up to a constant that depends only on `d`."""
        return self._expect(_statistics(scores, categories))[1]

    def assign(self, scores: np.ndarray, categories: np.ndarray) -> np.ndarray:
        """The most likely component `(N,)` of each state."""
        coefficients, statistics = self._coefficients(), _statistics(scores, categories)
        return np.concatenate([(part @ coefficients.T).argmax(axis=1) for part in self._chunks(statistics)])

    def log_chances(self) -> np.ndarray:
        """`(K, c * L)`, with a floor so that no observation rules out every component."""
        return np.log(np.maximum(self.chances, _LEAST_CHANCE)).reshape(*self.log_weights.shape, -1)

    def _expect(self, statistics: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The sums `(K, F)` of each component's share of the statistics `(N, F)`, and the log densities `(N,)`."""
        coefficients = self._coefficients()
        sums, densities = np.zeros_like(coefficients), []
        for part in self._chunks(statistics):
            logits = coefficients @ part.T
            top, odds = logits.max(axis=0), relative_odds(logits)
            totals = odds.sum(axis=0)
            sums += odds.astype(float) @ (part / totals[:, None])
            densities.append(top + np.log(totals))
        return sums, np.concatenate(densities)

    def _coefficients(self) -> np.ndarray:
        gaussian = quadratic_form(self.log_weights, self.means, *invert(self.covariances))
        return np.hstack([gaussian, self.log_chances()])

    def _chunks(self, statistics: np.ndarray) -> list[np.ndarray]:
        return np.array_split(statistics, len(statistics) * len(self.means) // _CHUNK_NUMBERS + 1)

    @classmethod
    def _from_sums(cls, sums: np.ndarray, width: int, categories: tuple[int, ...]) -> Components:
        first, second = _pairs(width)
        counts = np.maximum(sums[:, 0], 1e-30)
        averages = sums / counts[:, None]
        moments = np.empty((len(sums), width + 1, width + 1))
        moments[:, first, second] = moments[:, second, first] = averages[:, : len(first)]
        means = moments[:, 0, 1:]
        covariances = moments[:, 1:, 1:] - means[:, :, None] * means[:, None, :]
        # A component with few states looks thinner than it is. It is blurred in proportion to its own size, since any
        # fixed amount would swamp the fine structure where states crowd together.
        sizes = np.trace(covariances, axis1=1, axis2=2) / max(width, 1)
        blur = _LEAST_VARIANCE + _BLUR * sizes * np.minimum(width / counts, 1) ** 2
        chances = averages[:, len(first) :].reshape(len(sums), *categories)
        return cls(np.log(counts / counts.sum()), means, covariances + blur[:, None, None] * np.eye(width), chances)


def n_products(width: int) -> int:
    """The length `F` of `products` for `width` scores."""
    return (width + 1) * (width + 2) // 2


def products(scores: np.ndarray) -> np.ndarray:
    """One, the scores `(N, d)`, and their products in pairs: `(N, F)`. A Gaussian's log density is linear in these."""
    first, second = _pairs(scores.shape[1])
    padded = np.empty((len(scores), scores.shape[1] + 1))
    padded[:, 0], padded[:, 1:] = 1, scores
    return padded.take(first, axis=1) * padded.take(second, axis=1)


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
    return np.hstack([products(scores), categories.reshape(len(scores), -1)])


def relative_odds(logits: np.ndarray) -> np.ndarray:
    """Weights whose largest is one, from `logits` `(K, N)`. The floor avoids slow subnormal numbers."""
    odds = np.subtract(logits, logits.max(axis=0), out=np.empty(logits.shape, np.float32))
    return np.exp(np.maximum(odds, np.float32(-40), out=odds), out=odds)


def _seed_clusters(points: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """For each point, the nearest of `count` centres that are spread out as in k-means++."""
    points = np.ascontiguousarray(points.T, np.float32)
    nearest, distances = np.zeros(points.shape[1], np.intp), np.full(points.shape[1], 1e30)
    for cluster in range(count):
        totals = distances.cumsum()
        centre = points[:, totals.searchsorted(rng.random() * totals[-1]), None]
        fresh = np.square(points - centre).sum(axis=0)
        nearest[fresh < distances] = cluster
        distances = np.minimum(distances, fresh)
    return nearest
