"""Any object as bytes, from which independent copies can be made, each with random numbers of its own.

`copy.deepcopy` will not do. It cuts array views loose, leaves closures reading the original, fails on a lock or a log
file, and gives every copy the same random numbers.
"""

import _csv
import copy
import csv
import functools
import hashlib
import io
import os
import pickle
import random
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from sverl_gym.pickling import Pickler

LARGE_ARRAY_BYTES = 1 << 18
_LOCKS = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}

type Part = tuple[Callable[[Any, int | None, int], Any] | None, Any]
"""A value kept beside the bytes, and how a copy gets its own from a seed and an index. With None, copies share it."""


@dataclass(frozen=True, eq=False)
class Frozen:
    data: bytes
    parts: tuple[Part, ...]
    arrays: tuple[bytes, ...]
    """The contents of large arrays."""
    share_arrays: bool = False
    """Whether copies read large arrays in place. Writing to one then raises, so it cannot go unnoticed."""

    @property
    def nbytes(self) -> int:
        """Roughly what one copy takes."""
        return len(self.data) + (0 if self.share_arrays else sum(map(len, self.arrays)))

    def thaw(self, seed: int | None = None, made: dict[int, Any] | None = None) -> Any:
        """A new copy. With a seed, each generator in it starts afresh; without, each carries on where it was.

        `made` receives the parts that the copy has to itself.
        """
        own = {} if made is None else made

        def part(index: int) -> Any:
            make, value = self.parts[index]
            if make is None:
                return value
            if index not in own:
                own[index] = make(value, seed, index)
            return own[index]

        buffers = self.arrays if self.share_arrays else map(bytearray, self.arrays)
        reader = _Reader(io.BytesIO(self.data), buffers=buffers)
        reader.persistent_load = part  # type: ignore[method-assign]
        return reader.load()

    def sharing(self, other: Frozen) -> Self:
        """The same object, holding `other`'s large arrays where they are equal to its own."""
        arrays = tuple(next((old for old in other.arrays if old == new), new) for new in self.arrays)
        return replace(self, arrays=arrays, share_arrays=other.share_arrays)


class _Reader(pickle.Unpickler):
    """A subclass only so that an instance can be given its own `persistent_load`."""


class Writer(Pickler):
    """Writes one object. Views stay views, locks are made anew, and what a copy writes to a file goes nowhere."""

    def __init__(self) -> None:
        self.file = io.BytesIO()
        self.parts: list[Part] = []
        self.arrays: list[bytes] = []
        self._places: dict[int, tuple[int, Any]] = {}
        self._owners: set[int] = set()
        super().__init__(self.file, protocol=5, buffer_callback=functools.partial(_keep_in_band, self.arrays))

    def write(self, value: Any) -> Frozen:
        self.dump(value)
        return Frozen(self.file.getvalue(), tuple(self.parts), tuple(self.arrays))

    def part(self, value: Any) -> Part | None:
        """How to keep a value out of the bytes, if at all."""
        if is_generator(value):
            return seeded, seeded(value, None, 0)
        return (None, value) if isinstance(value, type) else None

    def persistent_id(self, value: Any) -> int | None:
        if value is None or type(value) in (str, int, float, bool, tuple, list):
            return None
        if id(value) not in self._places:
            if (part := self.part(value)) is None:
                return None
            self._places[id(value)] = len(self.parts), value
            self.parts.append(part)
        return self._places[id(value)][0]

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray:
            return self.reduce_array(value)
        if type(value) in _LOCKS:
            return _new_lock, (_LOCKS[type(value)] is threading.RLock,)
        if isinstance(value, _csv.Writer):
            return csv.writer, (_sink("w"),)
        if _is_log(value):
            return _sink, ("w" if isinstance(value, io.TextIOBase) else "wb",)
        return super().reducer_override(value)

    def reduce_array(self, array: np.ndarray) -> Any:
        owner = array.base
        if type(owner) is not np.ndarray or not owner.flags.forc or owner.dtype.hasobject or not array.size:
            self._owners.add(id(array))
        # A large array that the object does not hold itself is a module's data, which a slice need not bring along.
        elif owner.nbytes < LARGE_ARRAY_BYTES or owner.nbytes == array.nbytes or id(owner) in self._owners:
            self._owners.add(id(owner))
            return view_of, (owner, *placing(array, owner))
        return NotImplemented


def address(array: np.ndarray) -> int:
    return int(array.__array_interface__["data"][0])


def placing(view: np.ndarray, owner: np.ndarray) -> tuple:
    """The arguments of `view_of` after the first."""
    return address(view) - address(owner), view.shape, view.strides, view.dtype


def view_of(owner: np.ndarray, offset: int, shape: tuple, strides: tuple, dtype: np.dtype) -> np.ndarray:
    return np.ndarray(shape, dtype, owner, offset, strides)


def _keep_in_band(arrays: list[bytes], buffer: pickle.PickleBuffer) -> bool:
    if buffer.raw().nbytes < LARGE_ARRAY_BYTES:
        return True
    arrays.append(bytes(buffer.raw()))
    return False


def _new_lock(reentrant: bool) -> Any:
    return threading.RLock() if reentrant else threading.Lock()


def _is_log(value: Any) -> bool:
    if not isinstance(value, io.TextIOWrapper | io.BufferedWriter) or value is sys.stdout or value is sys.stderr:
        return False
    # A pipe or socket has a number for a name. It leads to another program, which a copy cannot do without.
    return value.closed or (isinstance(getattr(value, "name", None), str | os.PathLike) and not value.readable())


def _sink(mode: str) -> Any:
    return _TextSink() if mode == "w" else _ByteSink()


class _TextSink(io.StringIO):
    def write(self, text: str) -> int:
        return len(text)


class _ByteSink(io.BytesIO):
    def write(self, data: Any) -> int:
        return len(data)


def is_generator(value: Any) -> bool:
    if isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
        return not isinstance(value, random.SystemRandom)
    return type(value).__name__ == "Generator" and type(value).__module__.startswith("torch")


def seeded(generator: Any, seed: int | None, index: int) -> Any:
    """A generator of the same kind, started from the seed, or without one, carrying on from the same state."""
    if isinstance(generator, np.random.Generator):
        source = type(generator.bit_generator)(_Hashed(seed or 0, index))
        if seed is None:
            source.state = generator.bit_generator.state
        return np.random.Generator(source)
    if seed is None:
        return copy.deepcopy(generator)
    if isinstance(generator, np.random.RandomState):
        return np.random.RandomState(np.random.MT19937([seed, index + 1]))
    if isinstance(generator, random.Random):
        return random.Random(seed * 1009 + index)
    return type(generator)(generator.device).manual_seed((seed * 1009 + index) % 2**63)


def restart(generator: Any, seed: int, index: int) -> None:
    """Seed a generator in place, so that whatever else holds it follows."""
    fresh = seeded(generator, seed, index)
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = fresh.bit_generator.state
    elif isinstance(generator, random.Random):
        generator.setstate(fresh.getstate())
    else:
        generator.set_state(fresh.get_state())


class _Hashed(np.random.bit_generator.ISeedSequence):
    """Seeds a generator from a hash. A SeedSequence would take as long as the rest of a copy."""

    def __init__(self, seed: int, index: int) -> None:
        self.key = f"{seed} {index}".encode()

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> np.ndarray:
        return np.frombuffer(hashlib.shake_128(self.key).digest(n_words * np.dtype(dtype).itemsize), dtype).copy()
