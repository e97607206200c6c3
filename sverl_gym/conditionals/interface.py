"""What a conditional is, and what fitting one needs."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np

from sverl_gym.conditionals.storage import Stored
from sverl_gym.errors import InputError
from sverl_gym.features.layout import Columns
from sverl_gym.randomness import private_globals


class Conditional(Protocol):
    """Draws from `p(s' | s_C)`: states that the agent visits and that agree with the observed features."""

    def sample(self, rows: np.ndarray, observed: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """A copy of `rows` `(m, D)` with a fresh draw wherever `observed` `(m, D)` is False.

        Hidden entries of `rows` hold the true values, so a conditional must not read them.
        """


@runtime_checkable
class Trainable(Conditional, Protocol):
    """A user's own conditional. It is copied and fitted once for each replicate."""

    def fit(self, rows: np.ndarray) -> object:
        """Learn from visited states `(N, D)`."""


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


@dataclass(frozen=True, eq=False)
class Visits(Stored, tag="Visits"):
    """States `(N, D)` in the order in which they were visited, and the episode `(N,)` that each belongs to."""

    rows: np.ndarray
    episodes: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def n_episodes(self) -> int:
        return len(self._lengths())

    @classmethod
    def pool(cls, parts: Sequence[Visits]) -> Visits:
        """Several sets as one, with their episodes kept apart. A set that several replicates share counts once."""
        parts = list({id(part.rows): part for part in parts}.values())
        lengths = np.concatenate([part._lengths() for part in parts])
        return cls(np.concatenate([part.rows for part in parts]), np.repeat(np.arange(len(lengths)), lengths))

    def folds(self, count: int) -> np.ndarray:
        """A number below `count` for each state, such that neighbours in time share theirs.

        Folds are runs of whole episodes. With too few episodes for that, they are equal stretches of time.
        """
        lengths = self._lengths()
        if len(lengths) < count:
            return np.arange(len(self)) * count // len(self)
        return np.repeat(np.arange(len(lengths)) * count // len(lengths), lengths)

    def split(self) -> tuple[Visits, Visits]:
        """About four fifths to fit on, and the rest to hold out. A handful of states has to serve as both."""
        if len(self) < 10:
            return self, self
        held = self.folds(int(np.clip(self.n_episodes, 5, 20))) % 5 == 2
        return Visits(self.rows[~held], self.episodes[~held]), Visits(self.rows[held], self.episodes[held])

    def _lengths(self) -> np.ndarray:
        return np.diff(np.flatnonzero(np.diff(self.episodes)) + 1, prepend=0, append=len(self))


@dataclass
class Source:
    """Where visited states come from, and the policy by which a conditional is scored."""

    columns: Columns
    owner: np.ndarray
    """The feature that each column belongs to, or -1 for a column that is never observed."""
    outputs: Callable[[np.ndarray], np.ndarray]
    """The policy, from rows `(m, D)` to `(m, k)`."""
    collect: Callable[[int, int], list[Visits]] | None
    """Independent sets of visited states, given how many sets and how many states in each."""
    most_states: int
    """The cap on all the sets together."""
    logged: Visits | None = None
    """The user's own states, which take the place of collecting."""
    explored: Callable[[], np.ndarray] | None = None
    """Distinct states that a random policy reached."""


def random_masks(owner: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """The observed columns `(count, D)` of coalitions drawn as Shapley values weigh them: each size equally often."""
    n_features = owner.max() + 1
    places = rng.random((count, n_features)).argsort(axis=1)
    coalitions = places < rng.integers(n_features, size=(count, 1))
    return coalitions[:, owner] & (owner >= 0)
