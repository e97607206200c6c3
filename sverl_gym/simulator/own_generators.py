"""Control over an env that draws from the global generators."""

from __future__ import annotations

import random
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator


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
