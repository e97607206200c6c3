"""The random generators of a copied env: finding them, restarting them, and standing in for the global ones."""

import copy
import hashlib
import random
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from sverl_gym.features.tracing import layers
from sverl_gym.simulator.stack import is_stock, package

GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


def reseed(env: gym.Env, seed: int) -> None:
    """Restart the env's generators in place, so that whatever else holds one follows."""
    spaces = [] if is_stock(env) else [env.action_space.np_random, env.observation_space.np_random]
    for index, generator in enumerate(generators(env) + spaces):
        fresh = seeded(generator, seed, index)
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = fresh.bit_generator.state
        elif isinstance(generator, np.random.RandomState):
            generator.set_state(fresh.get_state())
        else:
            generator.setstate(fresh.getstate())


def generators(env: gym.Env) -> list[Any]:
    """The distinct generators that the layers hold, themselves or in a helper object."""
    return list({id(found): found for layer in layers(env) for found in _generators_in(layer, depth=2)}.values())


def _generators_in(holder: object, depth: int) -> Iterator[Any]:
    for value in getattr(holder, "__dict__", {}).values():
        if isinstance(value, GENERATORS):
            yield value
        elif depth > 1 and not isinstance(value, gym.Env | gym.Space | type) and package(value) != "builtins":
            yield from _generators_in(value, depth - 1)


def seeded(generator: Any, seed: int | None, index: int) -> Any:
    """A generator of the same kind, started from the seed, or without one, carrying on from the same state."""
    if isinstance(generator, np.random.Generator):
        kind: Any = type(generator.bit_generator)
        source = kind(_Hashed(seed or 0, index))
        if seed is None:
            source.state = generator.bit_generator.state
        return np.random.Generator(source)
    if seed is None:
        return copy.deepcopy(generator)
    if isinstance(generator, np.random.RandomState):
        return np.random.RandomState(np.random.MT19937([seed, index + 1]))
    return random.Random(seed * 1009 + index)


class _Hashed(np.random.bit_generator.ISeedSequence):
    """Seeds a generator from a hash. A SeedSequence would take as long as the rest of a copy."""

    def __init__(self, seed: int, index: int) -> None:
        self.key = f"{seed} {index}".encode()

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> np.ndarray:
        return np.frombuffer(hashlib.shake_128(self.key).digest(n_words * np.dtype(dtype).itemsize), dtype).copy()


class OwnGenerators(gym.Wrapper):
    """Swaps in private generators for `np.random` and `random` around each call, to be copied and seeded with the env.

    Python's cannot be swapped, only overwritten, which is slow. So that is done only for an env that uses it.
    """

    def __init__(self, env: gym.Env, seed: int, python: bool) -> None:
        super().__init__(env)
        self.numpy = np.random.Generator(np.random.MT19937([seed, 0, 1]))
        self.python = random.Random(seed) if python else None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        return self._privately(self.env.reset, seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        return self._privately(self.env.step, action)

    def _privately(self, call: Any, *args: Any, **kwargs: Any) -> Any:
        shared = get_bit_generator()
        set_bit_generator(self.numpy.bit_generator)
        self._exchange_python()
        try:
            return call(*args, **kwargs)
        finally:
            set_bit_generator(shared)
            self._exchange_python()

    def _exchange_python(self) -> None:
        if self.python:
            shared = random.getstate()
            random.setstate(self.python.getstate())
            self.python.setstate(shared)
