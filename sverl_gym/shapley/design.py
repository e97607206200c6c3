"""What all sampling designs share: their interface, and errors from independent groups."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from sverl_gym.errors import TooLargeError
from sverl_gym.shapley.estimates import standard_error

GROUPS = 16
FEWEST_GROUPS = 4
BUCKETS = 64
MOST_NUMBERS = 2**27


@dataclass(frozen=True)
class Batch:
    """Rows for one request, what the design must remember of drawing them, and a seed if not a fresh one."""

    coalitions: np.ndarray
    streams: np.ndarray
    draws: Any = None
    seed: int | None = None


@dataclass(frozen=True)
class Summary:
    """The estimate `(r, k)` so far, with its `deviations` `(g, r, k)`.

    `sampling` `(r, k)` is the standard error within groups. It leaves out the differences between replicates.
    """

    point: np.ndarray
    deviations: np.ndarray
    sampling: np.ndarray

    @property
    def variance(self) -> float:
        """The sampling variance, summed over the Shapley values."""
        return float(np.sum(self.sampling[:-2] ** 2))

    @classmethod
    def of(cls, point: np.ndarray, deviations: np.ndarray) -> Summary:
        """An estimate whose error is all from sampling."""
        return cls(point, deviations, standard_error(deviations))

    @classmethod
    def from_rows(cls, point: np.ndarray, solver: np.ndarray, residuals: np.ndarray, freedom: int) -> Summary:
        """Shapley values with exact ends, which row j moved by `solver[:, j]` times `residuals[j]`, independently."""
        buckets = min(len(residuals), BUCKETS)
        # Arbitrary signs keep rows that lean the same way from adding up within a bucket.
        residuals = residuals * np.random.default_rng(0).choice([-1, 1], (len(residuals), 1))
        deviations = np.zeros((buckets, *point.shape))
        for bucket in range(buckets):
            deviations[bucket, :-2] = solver[:, bucket::buckets] @ residuals[bucket::buckets]
        return cls.of(point, deviations * student_factor(min(freedom, buckets - 1)))

    @classmethod
    def from_halves(cls, point: np.ndarray, influence: np.ndarray) -> Summary:
        """From `influence` `(groups, 2, r, k)`: how far each half of each independent group moved the estimate."""
        groups = len(influence)
        deviations = influence.sum(axis=1)
        deviations -= deviations.mean(axis=0)
        deviations *= np.sqrt(groups / (groups - 1)) * student_factor(groups - 1)
        return cls(point, deviations, standard_error(influence[:, 0] - influence[:, 1]) * student_factor(groups))


class Design(Protocol):
    """A way to choose coalitions, in units of `unit_rows` rows, and to turn their values into an estimate.

    Attributes:
        groups: how many requests share a round. Group g plays replicate g, or all play the only one.
        fewest: the fewest units that give an estimate and its error.
        stride: a round's units are a multiple of this.
        pilot: the units of a first round, if the budget allows.
        largest: the most units that one request may hold.
        relative_cost: what a unit drawn now should cost, as a multiple of the mean so far.
    """

    name: str
    unit_rows: int
    groups: int
    fewest: int
    stride: int
    pilot: int
    relative_cost: float

    @property
    def largest(self) -> float: ...

    def draw(self, units: int, rng: np.random.Generator) -> Batch: ...

    def absorb(self, group: int, batch: Batch, values: np.ndarray, costs: np.ndarray) -> None: ...

    def review(self) -> Summary:
        """Sum up the rounds so far, and adapt later draws to them."""


def with_ends(values: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Shift values `(..., n, k)` to sum to the difference of `ends` `(..., 2, k)`, and append those."""
    gap = np.diff(ends, axis=-2) - values.sum(axis=-2, keepdims=True)
    return np.concatenate([values + gap / values.shape[-2], ends], axis=-2)


def count_groups(n_replicates: int, affordable: float) -> int:
    """A group per replicate, or `GROUPS` on a lone replicate; fewer where the budget affords fewer."""
    most = n_replicates if n_replicates > 1 else GROUPS
    return int(min(most, max(affordable, FEWEST_GROUPS)))


def student_factor(freedom: int) -> float:
    """The spread of Student's t. With it, error over standard error has variance one, even from few groups."""
    freedom = max(freedom, 3)
    return float(np.sqrt(freedom / (freedom - 2)))


def bounded_zeros(*shape: int) -> np.ndarray:
    """Zeros whose last axis runs over the outputs, refused past `MOST_NUMBERS` entries."""
    if np.prod(shape, dtype=float) > MOST_NUMBERS:
        raise TooLargeError(
            f"{shape[-1]:,} outputs need a table of shape {shape}, and the limit is {MOST_NUMBERS:,} numbers. "
            "Explain fewer states or outputs in one call, or group the features."
        )
    return np.zeros(shape)
