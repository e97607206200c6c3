"""A user's own conditional, held to the same promises as ours."""

import copy
from dataclasses import dataclass

import numpy as np

from sverl_gym.conditionals.interface import Trainable, Visits
from sverl_gym.errors import InputError
from sverl_gym.randomness import private_globals


@dataclass(frozen=True)
class Custom:
    """A fitted copy of the user's `model`, whose draws are checked."""

    model: Trainable

    @classmethod
    def fit(cls, model: Trainable, visits: Visits, seed: int) -> Custom:
        model = copy.deepcopy(model)
        with private_globals(seed):
            model.fit(visits.rows.copy())
        return cls(model)

    def sample(self, rows: np.ndarray, observed: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        drawn = np.asarray(self.model.sample(rows.copy(), observed.copy(), rng))
        method = f"{type(self.model).__name__}.sample"
        if drawn.shape != rows.shape:
            raise InputError(f"{method} returned shape {drawn.shape}. It must return whole rows, {rows.shape}.")
        if not np.isfinite(drawn).all():
            raise InputError(f"{method} returned NaN or infinity. It must fill in every hidden entry with a number.")
        drawn = drawn.astype(rows.dtype, copy=False)
        if ((drawn != rows) & observed).any():
            raise InputError(f"{method} changed an observed entry. Return np.where(observed, rows, your_draw).")
        return drawn
