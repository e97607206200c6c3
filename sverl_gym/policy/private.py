"""A private copy of a user's agent, whose random generators can be seeded without touching the user's."""

import io
import pickle
import random
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import numpy as np
from gymnasium import spaces

from sverl_gym.errors import InputError
from sverl_gym.pickling import Pickler
from sverl_gym.randomness import private_globals

# What training leaves on an agent: large, often impossible to pickle, and of no use for acting.
_BAGGAGE = {
    "stable_baselines3.common.buffers.BaseBuffer",
    "stable_baselines3.common.logger.Logger",
    "torch.optim.optimizer.Optimizer",
}
_SB3_MODEL = "stable_baselines3.common.base_class.BaseAlgorithm"


class PrivateAgent:
    """Holds `agent`: a copy of the user's, or the user's own if that cannot be pickled."""

    def __init__(self, agent: Any) -> None:
        self.agent = agent
        self.generators: list[Any] = []
        self.packed: bytes | None = None
        with suppress(Exception):  # pickling runs the user's code, which can raise anything
            file = io.BytesIO()
            pickler = _Pickler(file)
            pickler.dump(_by_value(agent))
            pickler.dump(list(pickler.generators))  # one memo serves both, so these come back as the copy's own
            self.__setstate__(file.getvalue())

    def __getstate__(self) -> bytes:
        """The bytes of the first copy: a copy of a VecNormalize, for one, cannot be pickled again."""
        if self.packed is None:
            raise InputError("The agent cannot be pickled, so it cannot be sent to workers. Pass n_jobs=1.")
        return self.packed

    def __setstate__(self, packed: bytes) -> None:
        unpickler = pickle.Unpickler(io.BytesIO(packed))
        self.agent, self.generators, self.packed = unpickler.load(), unpickler.load(), packed
        if hasattr(self.agent, "named_parameters"):
            self.agent.eval()

    @property
    def is_copy(self) -> bool:
        return self.packed is not None

    @contextmanager
    def seeded(self, seed: int) -> Iterator[Any]:
        """The agent, with its own generators and the global ones seeded, and without torch's gradients."""
        for index, generator in enumerate(self.generators):
            _reseed(generator, seed + index + 1)
        torch = sys.modules.get("torch")
        with private_globals(seed), torch.no_grad() if torch else nullcontext():
            yield self.agent


class _Pickler(Pickler):
    """Leaves training's baggage behind, and lists the random generators that it meets."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.generators: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        lineage = {f"{cls.__module__}.{cls.__qualname__}" for cls in type(value).__mro__}
        if lineage & _BAGGAGE:
            return type(None), ()
        if _SB3_MODEL in lineage:
            return object.__new__, (type(value),), vars(value) | {"env": value.get_vec_normalize_env()}
        if isinstance(value, np.random.Generator | np.random.RandomState | random.Random | spaces.Space) or (
            "torch._C.Generator" in lineage
        ):
            self.generators.append(value)
        return super().reducer_override(value)


def _by_value(agent: Any) -> Any:
    """A function that cloudpickle cannot find by name, so that it copies the globals which the function uses."""
    if not isinstance(agent, types.FunctionType):
        return agent
    twin: Callable[..., Any] = types.FunctionType(
        agent.__code__, agent.__globals__, agent.__name__, agent.__defaults__, agent.__closure__
    )
    twin.__kwdefaults__ = agent.__kwdefaults__
    vars(twin).update(vars(agent))
    return twin


def _reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif hasattr(generator, "manual_seed"):
        generator.manual_seed(seed)
    elif not isinstance(generator, random.SystemRandom):
        generator.seed(seed % 2**32)
