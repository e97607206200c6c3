"""What an estimator may ask of a game. True means observed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from sverl_gym.errors import InputError

type Game = Callable[[np.ndarray], np.ndarray]
"""Maps coalitions, Booleans `(m, n)`, to values `(m,)` or `(m, k)`."""


@dataclass(frozen=True)
class Request:
    """One batch of work for one replicate.

    Attributes:
        coalitions: `(m, n)` Booleans; rows may repeat.
        streams: `(m,)` whole numbers from 0 up. Rows of one stream share their random numbers.
        seed: fresh for each request.
        allowance: the most that the batch may cost; infinite when the budget is soft.
    """

    replicate: int
    coalitions: np.ndarray
    streams: np.ndarray
    seed: int
    allowance: float


@dataclass(frozen=True)
class Outcome:
    """The answer to a request: `values` `(m, k)`, or None if the allowance ran out, and each row's cost `(m,)`."""

    values: np.ndarray | None
    costs: np.ndarray


class ReplicatedGame(Protocol):
    """Independent versions of one game, each with its own visited states and fit.

    Attributes:
        noisy: False if a replicate always gives a coalition the same value.
        typical_cost: a guess at a row's cost, to plan the first round.
        max_cost: a bound on a row's cost, which may be infinite. It equals `typical_cost` if the cost is fixed.

    A game whose only randomness is a choice among equally likely cases, such as background rows, may also have an
    attribute `n_streams`, their number. Streams 0 to `n_streams - 1` of any one seed must then cover them all.

    One with a true attribute `rollouts` has rows that may cost less than `max_cost`, even if that is typical. It
    may pool the allowances of requests, for about `pooled_rows` rows at a time.

    One with a true attribute `rare_events` may hide an outcome that has not been seen yet. Values that show no error
    at all are then no reason to stop.
    """

    @property
    def n_players(self) -> int: ...
    @property
    def n_replicates(self) -> int: ...
    @property
    def noisy(self) -> bool: ...
    @property
    def typical_cost(self) -> float: ...
    @property
    def max_cost(self) -> float: ...

    def play(self, requests: Sequence[Request], planned: float = 0) -> list[Outcome]:
        """`planned` is what the estimator expects to spend from now on, these requests included."""


@dataclass(frozen=True)
class _Function:
    game: Game
    n_players: int
    noisy: bool
    n_replicates: int = 1
    typical_cost: float = 1.0
    max_cost: float = 1.0

    def play(self, requests: Sequence[Request], planned: float = 0) -> list[Outcome]:
        # Copies both ways, since a game may overwrite its input or reuse the array that it returns.
        tables = (read_values(self.game(request.coalitions.copy()), request.coalitions).copy() for request in requests)
        return [Outcome(table, np.ones(len(table))) for table in tables]


def has_fixed_cost(game: ReplicatedGame) -> bool:
    return game.typical_cost >= game.max_cost and not getattr(game, "rollouts", False)


def as_replicated(game: Game, n_players: int, noisy: bool = False) -> ReplicatedGame:
    """A plain game as a single replicate whose rows cost one evaluation each."""
    return _Function(game, n_players, noisy)


def read_values(values: object, coalitions: np.ndarray, n_outputs: int | None = None) -> np.ndarray:
    """A game's answer for `coalitions` as finite floats `(m, k)`, or an `InputError` that says what is wrong."""
    m = len(coalitions)
    try:
        array = np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"The game must return an array of numbers, one row per coalition: {error}") from error
    if array.dtype.kind not in "biuf":
        raise InputError(f"The game must return real numbers; got {type(values).__name__} of dtype {array.dtype}.")
    if array.ndim not in (1, 2) or len(array) != m or not array.size:
        raise InputError(
            f"The game was given {m} coalitions and returned shape {array.shape}; it must return ({m},) or "
            f"({m}, n_outputs). It receives many coalitions at once, one per row."
        )
    array = array.reshape(m, -1).astype(float, copy=False)
    if n_outputs not in (None, array.shape[1]):
        raise InputError(f"The game returned {n_outputs} outputs and then {array.shape[1]}; keep the number fixed.")
    if not np.isfinite(array).all():
        row = np.isfinite(array).all(axis=1).argmin()
        raise InputError(
            f"The game returned NaN or infinity for the coalition of players {np.flatnonzero(coalitions[row]).tolist()}"
            ". It must give every coalition a finite value, the empty one included."
        )
    return array
