"""Shapley values from a table of every coalition's value. Row index = bit mask; bit i = feature i observed."""

from functools import cache
from math import comb

import numpy as np

from sverl_gym.errors import InputError, TooLargeError

MOST_ENUMERATED_PLAYERS = 24
_MOST_KEPT = 16


def all_coalitions(n: int) -> np.ndarray:
    """Every coalition of `n` players, Booleans `(2**n, n)`."""
    if n > MOST_ENUMERATED_PLAYERS:
        raise TooLargeError(
            f"{n} features have 2**{n} coalitions, and at most {MOST_ENUMERATED_PLAYERS} features can be enumerated. "
            "Group the features, or use estimator='auto'."
        )
    masks = np.arange(2**n, dtype="<u4").view(np.uint8).reshape(-1, 4)
    return np.unpackbits(masks, axis=1, count=n, bitorder="little").view(bool)


def exact_values(table: np.ndarray) -> np.ndarray:
    """Shapley values `(n, k)` of a table `(2**n, k)` (Eq. 1). A feature that changes nothing gets exactly zero."""
    n = len(table).bit_length() - 1
    if table.ndim != 2 or len(table) != 2**n:
        raise InputError(f"A table of coalitions must have shape (2**n, n_outputs); got {table.shape}.")
    weights = (_kept_weights if n <= _MOST_KEPT else _coalition_weights)(n - 1)
    return np.array([weights @ _gains(table, player) for player in range(n)]).reshape(n, table.shape[1])


def _gains(table: np.ndarray, player: int) -> np.ndarray:
    """The table, over the other players, of what `player` adds to each coalition."""
    halves = table.reshape(-1, 2, 2**player, table.shape[1])
    return np.subtract(halves[:, 1], halves[:, 0], dtype=float).reshape(-1, table.shape[1])


def _coalition_weights(n: int) -> np.ndarray:
    """The chance of each coalition of `n` players when a size is drawn uniformly, then a coalition of that size."""
    sizes = np.zeros(1, np.uint8)
    for _ in range(n):
        sizes = np.concatenate([sizes, sizes + 1])
    return np.array([1 / ((n + 1) * comb(n, size)) for size in range(n + 1)] or [0.0])[sizes]


_kept_weights = cache(_coalition_weights)


def exact_interactions(table: np.ndarray) -> np.ndarray:
    """Shapley interaction indices `(n, n, k)`: each feature's Shapley value in the game of what another adds."""
    n = len(table).bit_length() - 1
    interactions = np.zeros((n, n, table.shape[1]))
    for player in range(n):
        interactions[player, np.arange(n) != player] = exact_values(_gains(table, player))
    return (interactions + interactions.swapaxes(0, 1)) / 2
