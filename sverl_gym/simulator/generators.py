"""The random generators of a copied env: finding them, restarting them, and standing in for the global ones."""

import gc
import pickle
import random
import types
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from sverl_gym.copying import is_generator, restart
from sverl_gym.simulator.stack import is_stock, package

_ATOMS = (int, float, str, bytes, bool, type(None), np.ndarray, np.generic)
_NOT_ITS_OWN = (type, types.ModuleType, types.CodeType, gym.envs.registration.EnvSpec, gym.Space)
_LONGEST_SEARCHED = 1000


def reseed(env: gym.Env, seed: int) -> None:
    """Restart the env's generators in place, so that whatever else holds one follows."""
    spaces = [] if is_stock(env) else [env.action_space.np_random, env.observation_space.np_random]
    for index, generator in enumerate(generators(env) + spaces):
        restart(generator, seed, index)


def generators(env: gym.Env) -> list[Any]:
    """The distinct generators that the layers hold, themselves or through any helper, container or closure."""
    if is_stock(env) and not isinstance(env, OwnGenerators):
        return [env.np_random]
    found, seen, waiting = [], {id(np.random.mtrand._rand), id(random._inst)}, list[Any]([env])
    for value in waiting:
        if isinstance(value, _ATOMS + _NOT_ITS_OWN) or id(value) in seen or package(value) in ("logging", "pandas"):
            continue
        seen.add(id(value))
        if is_generator(value):
            found.append(value)
        elif isinstance(value, types.FunctionType):
            waiting += [*(value.__closure__ or ()), *(value.__defaults__ or ())]
        elif not (type(value) in (list, tuple, dict) and len(value) > _LONGEST_SEARCHED):
            # Named attributes come in a fixed order, so that every copy gives each generator the same place.
            named = getattr(value, "__dict__", None)
            waiting += list(named.values()) if isinstance(named, dict) and named else gc.get_referents(value)
    return found


class OwnGenerators(gym.Wrapper):
    """Swaps in private generators for `np.random` and `random` around each call, to be copied and seeded with the env.

    Python's cannot be swapped, only overwritten, which is slow. So that is done only for an env that uses it.
    """

    def __init__(self, env: gym.Env, seed: int, python: bool) -> None:
        super().__init__(env)
        self._seed = seed
        self.numpy = np.random.Generator(np.random.MT19937([seed, 0, 1]))
        self.python = random.Random(seed) if python else None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        return self._privately(self.env.reset, seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        return self._privately(self.env.step, action)

    def drawn_from(self) -> np.ndarray:
        """Whether the env has used Python's generator, and NumPy's."""
        unused = OwnGenerators(self.env, self._seed, python=self.python is not None)
        python = self.python and unused.python and self.python.getstate() != unused.python.getstate()
        return np.array(
            [
                bool(python),
                pickle.dumps(self.numpy.bit_generator.state) != pickle.dumps(unused.numpy.bit_generator.state),
            ]
        )

    def _privately(self, call: Any, *args: Any, **kwargs: Any) -> Any:
        shared, python = get_bit_generator(), self.python and random.getstate()
        set_bit_generator(self.numpy.bit_generator)
        if self.python:
            random.setstate(self.python.getstate())
        try:
            return call(*args, **kwargs)
        finally:
            set_bit_generator(shared)
            if self.python and python:
                self.python.setstate(random.getstate())
                random.setstate(python)
