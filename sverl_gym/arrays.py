"""Working on part of an array at a time."""

from collections.abc import Callable

import numpy as np


def in_chunks(function: Callable[..., tuple], size: int, rows: np.ndarray, *others: np.ndarray | None) -> tuple:
    """`function(rows, *others)`, computed `size` rows at a time. It returns a tuple of arrays or Nones."""
    if len(rows) <= size:
        return function(rows, *others)
    pieces = [
        function(*(None if array is None else array[start : start + size] for array in (rows, *others)))
        for start in range(0, len(rows), size)
    ]
    return tuple(None if parts[0] is None else np.concatenate(parts) for parts in zip(*pieces, strict=True))


def thin(rows: np.ndarray, most: int) -> np.ndarray:
    """At most `most` of the rows, in order. The choice is fixed but irregular, as a stride could match a gait."""
    if len(rows) <= most:
        return rows
    return rows[np.sort(np.random.default_rng(0).choice(len(rows), most, replace=False))]


def equal_runs(labels: np.ndarray, longest: int) -> list[slice]:
    """The stretches over which `labels` stay the same, cut to at most `longest` entries."""
    changes = labels[1:] != labels[:-1]
    changes[longest - 1 :: longest] = True
    edges = (changes.nonzero()[0] + 1).tolist()
    return list(map(slice, [0, *edges], [*edges, len(labels)], strict=True))
