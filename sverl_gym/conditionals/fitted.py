"""The outcome of fitting: independent replicates of one conditional, and the evidence for choosing it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sverl_gym.arrays import thin
from sverl_gym.conditionals.alternatives import alternative
from sverl_gym.conditionals.empirical import Empirical
from sverl_gym.conditionals.interface import Conditional, Visits
from sverl_gym.conditionals.retracing import retracing
from sverl_gym.conditionals.sharpened import Sharpened
from sverl_gym.conditionals.storage import Stored
from sverl_gym.workers import one_thread

_REFERENCE_STATES = 4096
_COMPARED_COLUMNS = 256
_INSIDE = 0.99


@dataclass(frozen=True, eq=False)
class Fitted(Stored, tag="Fitted"):
    """Replicates that differ as a new seed would make them differ, so that their spread gives a standard error."""

    name: str
    scores: dict[str, float]
    """The held-out error of each candidate that was tried, as a share of the policy's variance."""
    reason: str
    visits: list[Visits]
    """The states that each replicate was fitted on."""
    replicates: list[Conditional]
    cost: float
    """Rough microseconds per draw."""
    retraces: bool = False
    """Whether the nearest states did clearly better on held-out ones than the mixture."""

    @property
    def for_episodes(self) -> list[Conditional]:
        """The replicates in the form that hides features at every step of an episode."""
        return (retracing(self.replicates, self.visits) if self.retraces else []) or self.replicates

    @cached_property
    def alternatives(self) -> list[Conditional]:
        """A second sampler for each replicate. Results move between the two by about the model's own error.

        They take the same random numbers as the replicates. Counting, the marginal and a user's own model have none.
        """
        with one_thread():
            pairs = enumerate(zip(self.replicates, self.visits, strict=True))
            found = [alternative(model, visits, place) for place, (model, visits) in pairs]
        return [model for model in found if model is not None]

    @property
    def sharpened(self) -> list[Conditional]:
        """The replicates in a sharper form, if they have one. Its noise shows only between separate sets of states."""
        if self.visits[0].rows is self.visits[-1].rows:
            return []
        found = list(filter(None, map(Sharpened.of, self.replicates, self.visits, strict=True)))
        return [*found] if len(found) == len(self.replicates) else []

    def outside(self, rows: np.ndarray) -> np.ndarray:
        """For each row, whether it lies outside the states that the conditional was fitted on.

        A counted state is outside if it was never visited. Any other is outside if it is farther from the visited
        states than 99% of the states of held-out episodes are.
        """
        if self.name == "empirical":
            return self._counted.unmatched(rows, np.ones(rows.shape, bool))
        return self._support.outside(rows)

    @cached_property
    def _counted(self) -> Empirical:
        return Empirical.fit(self.visits[0].rows[:0], Visits.pool(self.visits), 0)

    @cached_property
    def _support(self) -> _Support:
        return _Support(Visits.pool(self.visits))


class _Support:
    def __init__(self, visits: Visits) -> None:
        varying = np.flatnonzero(np.ptp(visits.rows, axis=0))
        self._columns = thin(varying, _COMPARED_COLUMNS) if len(varying) else np.arange(1)
        parts = Visits(visits.rows[:, self._columns], visits.episodes).split()
        reference, held_out = (thin(part.rows, _REFERENCE_STATES) for part in parts)
        self._centre, spread = reference.mean(axis=0, dtype=float), reference.std(axis=0, dtype=float)
        self._scale = np.where(spread > 0, spread, 1)
        self._reference = (reference - self._centre) / self._scale
        self._limit = np.quantile(self._distances(held_out), _INSIDE) + 1e-9

    def outside(self, rows: np.ndarray) -> np.ndarray:
        return self._distances(rows[:, self._columns]) > self._limit

    def _distances(self, rows: np.ndarray) -> np.ndarray:
        return nearest_distances((rows - self._centre) / self._scale, self._reference)


def nearest_distances(points: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """The squared distance from each point to the nearest of `reference`."""
    halves, parts = np.square(reference).sum(axis=1) / 2, np.array_split(points, len(points) // 128 + 1)
    closeness = np.concatenate([(part @ reference.T - halves).max(axis=1) for part in parts])
    return np.square(points).sum(axis=1) - 2 * closeness
