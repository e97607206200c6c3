"""The matrices that conditioning on a mask takes, kept for the next time that it comes."""

from collections.abc import Callable
from itertools import repeat
from typing import Any, ClassVar
from weakref import WeakSet

import numpy as np

from sverl_gym.features.layout import row_bytes

_MOST_BYTES_EACH = 2**27
_MOST_BYTES_IN_ALL = 2**28
_MOST_LISTED_KEYS = 2**18


class MaskTable:
    """A bounded memory of what `compute` gave for recent masks, as rollouts ask for the same ones at every step."""

    _all: ClassVar[WeakSet[MaskTable]] = WeakSet()
    arrays: list[np.ndarray]
    _count: int

    def __init__(self, n_blocks: int, width: int, shapes: list[tuple[int, ...]]) -> None:
        self._shapes, self._n_keys = shapes, n_blocks << width
        self._bits = 2.0 ** np.arange(width, dtype=np.float32) if self._n_keys <= _MOST_LISTED_KEYS else None
        self._row_bytes = 200 + 8 * sum(int(np.prod(shape)) for shape in shapes)
        self._clear()
        self._all.add(self)

    def find(
        self, blocks: np.ndarray, seen: np.ndarray, compute: Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, ...]]
    ) -> np.ndarray:
        """The row in `arrays` for each block `(m,)` with its mask `(m, d)`. `compute` is given those that are new."""
        keys = self._keys(blocks, seen)
        if (rows := self._look_up(keys)).min(initial=0) >= 0:
            return rows
        self._make_room(len(keys))
        missing = np.flatnonzero(self._look_up(keys) < 0)
        new = missing[np.unique(keys[missing], return_index=True)[1]]
        rows, self._count = np.arange(self._count, self._count + len(new)), self._count + len(new)
        for array, values in zip(self.arrays, compute(blocks[new], seen[new]), strict=True):
            array[rows] = values
        for key, row in zip(keys[new].tolist(), rows.tolist(), strict=True):
            self._rows[key] = row
        return self._look_up(keys)

    def _keys(self, blocks: np.ndarray, seen: np.ndarray) -> np.ndarray:
        """Numbers where there are few enough to list, which is far quicker to search, and otherwise bytes."""
        if self._bits is not None:
            return (blocks << len(self._bits)) + (seen @ self._bits).astype(np.intp)
        return row_bytes(np.hstack([blocks.astype(np.uint32)[:, None].view(np.uint8), seen.view(np.uint8)]))

    def _look_up(self, keys: np.ndarray) -> np.ndarray:
        if isinstance(self._rows, np.ndarray):
            return self._rows.take(keys)
        return np.fromiter(map(self._rows.get, keys.tolist(), repeat(-1), strict=False), np.intp, len(keys))

    def _make_room(self, count: int) -> None:
        if sum(table._count * table._row_bytes for table in self._all) > _MOST_BYTES_IN_ALL:
            for table in set(self._all) - {self}:
                table._clear()
        if self._count + count > len(self.arrays[0]):
            self._clear(max(_MOST_BYTES_EACH // self._row_bytes, count))

    def _clear(self, capacity: int = 0) -> None:
        self._rows: Any = {} if self._bits is None else np.full(self._n_keys, -1, np.int32)
        self._count = 0
        # Pages of an empty array take no memory until they are written.
        self.arrays = [np.empty((capacity, *shape)) for shape in self._shapes]
