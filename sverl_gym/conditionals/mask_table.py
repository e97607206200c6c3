"""The matrices that conditioning on a mask takes, kept for the next time that it comes."""

from collections.abc import Callable
from typing import ClassVar
from weakref import WeakSet

import numpy as np

_MOST_BYTES_EACH = 2**27
_MOST_BYTES_IN_ALL = 2**28


class MaskTable:
    """A bounded memory of what `compute` gave for recent keys, as rollouts ask for the same masks at every step."""

    _all: ClassVar[WeakSet[MaskTable]] = WeakSet()

    def __init__(self, shapes: list[tuple[int, ...]]) -> None:
        self._shapes = shapes
        self._row_bytes = 200 + 8 * sum(int(np.prod(shape)) for shape in shapes)
        self._clear()
        self._all.add(self)

    def find(self, keys: list[bytes], compute: Callable[[np.ndarray], tuple[np.ndarray, ...]]) -> np.ndarray:
        """Each key's row in `arrays`. `compute` is given the places in `keys` of those that are new."""
        try:
            return np.fromiter(map(self._rows.__getitem__, keys), np.intp, len(keys))
        except KeyError:
            self._make_room(len(keys))
        new = {key: place for place, key in enumerate(keys) if key not in self._rows}
        start = len(self._rows)
        for array, values in zip(self.arrays, compute(np.array(list(new.values()))), strict=True):
            array[start : start + len(new)] = values
        self._rows.update(zip(new, range(start, start + len(new)), strict=True))
        return self.find(keys, compute)

    def _make_room(self, count: int) -> None:
        if sum(len(table._rows) * table._row_bytes for table in self._all) > _MOST_BYTES_IN_ALL:
            for table in set(self._all) - {self}:
                table._clear()
        if len(self._rows) + count > len(self.arrays[0]):
            self._clear(max(_MOST_BYTES_EACH // self._row_bytes, count))

    def _clear(self, capacity: int = 0) -> None:
        self._rows: dict[bytes, int] = {}
        # Pages of an empty array take no memory until they are written.
        self.arrays = [np.empty((capacity, *shape)) for shape in self._shapes]
