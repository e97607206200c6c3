"""The baseline that ignores what is observed."""

from dataclasses import dataclass

import numpy as np

from sverl_gym.conditionals.storage import Stored


@dataclass(frozen=True, eq=False)
class Marginal(Stored, tag="Marginal"):
    """Takes the hidden features from a random one of `states` `(N, D)`, so it makes states that never occur."""

    states: np.ndarray

    def sample(self, rows: np.ndarray, observed: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        picks = (rng.random((len(rows),)) * len(self.states)).astype(np.intp)
        return np.where(observed, rows, self.states[picks].astype(rows.dtype, copy=False))
