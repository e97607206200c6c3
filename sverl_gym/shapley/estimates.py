"""What the estimators return. Every array has a last axis of `k` outputs."""

from dataclasses import dataclass
from typing import Any

import numpy as np


def standard_error(deviations: np.ndarray) -> np.ndarray:
    """The root of the sum of squares over the first axis."""
    return np.sqrt(np.einsum("g...,g...->...", deviations, deviations))


def mean_and_error(samples: np.ndarray) -> tuple[Any, Any]:
    """Over the first axis. A lone sample comes from play that leaves nothing to chance."""
    spread = samples.std(axis=0, ddof=1) if len(samples) > 1 else 0 * samples[0]
    return samples.mean(axis=0), spread / np.sqrt(len(samples))


def shows_no_error(errors: np.ndarray, values: np.ndarray) -> bool:
    """Whether standard errors are no more than the rounding of `values`."""
    return bool(np.max(errors, initial=0) <= 1e-9 * np.abs(values).max(initial=0))


def tells_nothing(values: np.ndarray, errors: np.ndarray) -> bool:
    """Whether the values have errors, and none stands out from its own."""
    return not shows_no_error(errors, values) and bool((np.abs(values) <= 3 * errors).all())


@dataclass(frozen=True)
class Estimate:
    """Shapley values `(n, k)` with v(none) and v(all), each `(k,)`.

    Attributes:
        deviations: `(g, n + 2, k)`, whose last two rows belong to `base` and `full`. The standard error of any
            linear combination is the root sum of squares of that combination over the first axis. Exact: `g = 0`.
        sampling_stderr: `(n, k)`, the part of `stderr` that a larger budget would reduce.
        converged: whether the errors are within the tolerance.
    """

    values: np.ndarray
    base: np.ndarray
    full: np.ndarray
    deviations: np.ndarray
    sampling_stderr: np.ndarray
    estimator: str
    evaluations: int
    cost: float
    converged: bool

    @classmethod
    def exact(
        cls, values: np.ndarray, base: np.ndarray, full: np.ndarray, estimator: str = "enumerate", evaluations: int = 0
    ) -> Estimate:
        """An estimate without error."""
        n, k = values.shape
        deviations = np.zeros((0, n + 2, k))
        return cls(values, base, full, deviations, np.zeros((n, k)), estimator, evaluations, float(evaluations), True)

    @property
    def stderr(self) -> np.ndarray:
        return standard_error(self.deviations[:, :-2])

    @property
    def base_stderr(self) -> np.ndarray:
        return standard_error(self.deviations[:, -2])

    @property
    def full_stderr(self) -> np.ndarray:
        return standard_error(self.deviations[:, -1])


@dataclass(frozen=True)
class Means:
    """The values `(c, k)` of chosen coalitions, with `deviations` `(g, c, k)` as in `Estimate`."""

    mean: np.ndarray
    deviations: np.ndarray
    cost: float = 0.0

    @classmethod
    def of(cls, samples: np.ndarray) -> Means:
        """From independent samples `(g, c, k)`."""
        count, mean = len(samples), samples.mean(axis=0)
        return cls(mean, (samples - mean) / np.sqrt(max(count * (count - 1), 1)))

    @property
    def stderr(self) -> np.ndarray:
        return standard_error(self.deviations)


@dataclass(frozen=True)
class Effects:
    """What each feature does alone and in pairs.

    Attributes:
        loss_alone: `(n, k)`, v(all) minus v(all but the feature).
        gain_alone: `(n, k)`, v(the feature) minus v(none).
        interactions: `(n, n, k)`, the Shapley interaction index, symmetric with a zero diagonal. Positive means
            complementary and negative redundant.
    """

    loss_alone: np.ndarray
    loss_alone_stderr: np.ndarray
    gain_alone: np.ndarray
    gain_alone_stderr: np.ndarray
    interactions: np.ndarray
    interactions_stderr: np.ndarray
    cost: float
