"""Seeds that do not depend on scheduling, common random numbers, and a guard on the global generators."""

import random
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from sverl_gym.errors import InputError

# The legacy generator is the global one that users' envs and agents draw from, so it is the one to guard.
_NUMPY_GLOBAL = np.random.mtrand._rand
_GUMBEL_ROWS = 2**18
_in_use: list[Any] = []
_spares: list[Any] = []


def resolve_seed(seed: int | None) -> int:
    """The caller's seed, or a fresh one that can be recorded."""
    if seed is None:
        return int(np.random.default_rng().integers(2**31))
    if isinstance(seed, bool) or not isinstance(seed, int | np.integer) or seed < 0:
        raise InputError(f"seed must be a whole number from 0 up, or None for a fresh one; got {seed!r}.")
    return int(seed)


def derive_seed(seed: int, *labels: int | str) -> int:
    """A seed for one named part of a job, independent of every other part's."""
    key = tuple(zlib.crc32(label.encode()) if isinstance(label, str) else int(label) for label in labels)
    return int(np.random.SeedSequence(seed, spawn_key=key).generate_state(1, np.uint64)[0] >> np.uint64(1))


class SharedGenerator(np.random.Generator):
    """A generator that gives rows of the same stream the same numbers.

    `random` and `standard_normal` share their draws when the first axis of `size` runs over the rows. Two
    coalitions that are evaluated on one stream then differ by what they observe, not by luck.
    """

    def __init__(self, bit_generator: np.random.BitGenerator, streams: np.ndarray) -> None:
        super().__init__(bit_generator)
        self.streams = streams
        self._count = int(streams.max(initial=-1)) + 1

    def select(self, rows: np.ndarray) -> SharedGenerator:
        """The same source of numbers, for some of the rows."""
        return SharedGenerator(self.bit_generator, self.streams[rows])

    def apart(self, rows: np.ndarray) -> SharedGenerator:
        """`select`, for rows whose streams no other rows share, which then need no numbers drawn for those."""
        return SharedGenerator(self.bit_generator, self.streams[rows] - self.streams[rows].min())

    def random(self, size: Any = None, dtype: Any = np.float64) -> Any:
        return self._shared(super().random, size, dtype)

    def standard_normal(self, size: Any = None, dtype: Any = np.float64) -> Any:
        return self._shared(super().standard_normal, size, dtype)

    def _shared(self, draw: Any, size: Any, dtype: Any) -> Any:
        shape = tuple(size) if isinstance(size, (tuple, list)) else (size,)
        if shape[:1] != (len(self.streams),):
            return draw(size, dtype)
        return draw((self._count, *shape[1:]), dtype).take(self.streams, axis=0)


def gumbel_rows(uniforms: np.ndarray, count: int) -> np.ndarray:
    """A row of `count` Gumbel numbers for each uniform number. Looking one up is far cheaper than drawing it.

    The largest of logits plus such a row is a fair draw, and similar logits with the same row often give the same one.
    """
    return _gumbel_windows(count)[(uniforms * _GUMBEL_ROWS).astype(np.intp)]


@lru_cache(maxsize=64)
def _gumbel_windows(count: int) -> np.ndarray:
    numbers = np.random.default_rng(0).gumbel(size=_GUMBEL_ROWS + count).astype(np.float32)
    return np.lib.stride_tricks.sliding_window_view(numbers, count)


def global_state() -> tuple[Any, Any]:
    """The state of Python's and NumPy's global generators, in a form that compares with `==`."""
    name, keys, *rest = _NUMPY_GLOBAL.get_state()
    return random.getstate(), (name, np.asarray(keys).tobytes(), *rest)


def set_global_state(state: tuple[Any, Any]) -> None:
    """Undo `global_state`."""
    name, keys, *rest = state[1]
    random.setstate(state[0])
    legacy: Any = (name, np.frombuffer(keys, np.uint32).tolist(), *rest)
    _NUMPY_GLOBAL.set_state(legacy)


@contextmanager
def private_globals(seed: int) -> Iterator[None]:
    """Seed Python's, NumPy's and torch's global generators for a block, and put them back after it."""
    torch = sys.modules.get("torch")
    # Each GPU has a generator too, from the time that CUDA is first used.
    generators = [torch.default_generator, *torch.cuda.default_generators] if torch else []
    python, torch_states, outer = random.getstate(), [one.get_state() for one in generators], get_bit_generator()
    # Swapping NumPy's bit generator is quick, but drops a cached normal draw, which the caller's own may hold.
    numpy = None if any(outer is one for one in _in_use) else _NUMPY_GLOBAL.get_state(legacy=False)
    _in_use.append(own := _spares.pop() if _spares else np.random.MT19937(0))
    set_bit_generator(own)
    random.seed(seed)
    _NUMPY_GLOBAL.seed(seed % 2**32)
    for generator in generators:
        generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(python)
        set_bit_generator(outer)
        _in_use.remove(own)
        _spares.append(own)
        if numpy:
            _NUMPY_GLOBAL.set_state(numpy)
        for generator, state in zip(generators, torch_states, strict=True):
            generator.set_state(state)
