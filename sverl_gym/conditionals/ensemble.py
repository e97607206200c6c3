"""The replicates of a conditional, asked together, so that rollouts of several replicates can share one fleet."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from sverl_gym.randomness import SharedGenerator


@dataclass(frozen=True, eq=False)
class Ensemble:
    """Replicates of a conditional or of a surrogate. Replicate numbers past the last one wrap around."""

    models: Sequence[Any]

    def __reduce__(self) -> tuple:
        return Ensemble, (self.models,)

    def __len__(self) -> int:
        return len(self.models)

    def __getitem__(self, replicate: int) -> Any:
        return self.models[replicate % len(self)]

    def assign(self, replicates: np.ndarray) -> Assigned:
        return Assigned(self, replicates % len(self))

    @cached_property
    def joined(self) -> Any:
        """One model that draws for all the replicates at the fixed cost of a single call, or None."""
        return self.models[0].join(self.models) if hasattr(self.models[0], "join") else None


@dataclass(frozen=True)
class Assigned:
    """A conditional for a batch in which each row has its own replicate."""

    ensemble: Ensemble
    replicates: np.ndarray

    @classmethod
    def one(cls, model: Any, count: int) -> Assigned:
        return cls(Ensemble([model]), np.zeros(count, np.intp))

    def __getitem__(self, rows: np.ndarray) -> Assigned:
        return Assigned(self.ensemble, self.replicates[rows])

    @property
    def gives_means(self) -> bool:
        """Whether the models are surrogates, which have `expect` in place of `sample`."""
        return hasattr(self.ensemble[0], "expect")

    def sample(self, rows: np.ndarray, observed: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if len(self.ensemble) == 1:
            return self.ensemble[0].sample(rows, observed, rng)
        if joined := self.ensemble.joined:
            return joined.sample(rows, observed, rng, self.replicates)
        drawn = np.empty_like(rows)
        for model, own in self._parts():
            numbers = rng.apart(own) if isinstance(rng, SharedGenerator) else rng
            drawn[own] = model.sample(rows[own], observed[own], numbers)
        return drawn

    def expect(self, rows: np.ndarray, observed: np.ndarray) -> np.ndarray:
        means = np.concatenate([model.expect(rows[own], observed[own]) for model, own in self._parts()])
        return means[self.replicates.argsort(kind="stable").argsort()]

    def _parts(self) -> Iterator[tuple[Any, np.ndarray]]:
        for replicate in np.flatnonzero(np.bincount(self.replicates)).tolist():
            yield self.ensemble[replicate], np.flatnonzero(self.replicates == replicate)
