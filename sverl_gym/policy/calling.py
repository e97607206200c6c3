"""Calling a user's agent on one observation at a time, as their own loop does, and private copies of it."""

import copy
import inspect
import reprlib
import sys
import types
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from gymnasium import spaces

from sverl_gym.copying import Frozen, Part, Writer, is_generator, restart, seeded
from sverl_gym.errors import InputError, SverlError
from sverl_gym.randomness import private_globals

# What training leaves on an agent: large, often impossible to pickle, and of no use for acting.
_BAGGAGE = {
    "stable_baselines3.common.buffers.BaseBuffer",
    "stable_baselines3.common.logger.Logger",
    "torch.optim.optimizer.Optimizer",
}
_SB3_MODEL = "stable_baselines3.common.base_class.BaseAlgorithm"


@dataclass
class Caller:
    """An agent in one episode, with the recurrent state that its `predict` last handed back."""

    agent: Any
    deterministic: bool
    batch_of_one: bool = False
    """Whether `predict` takes nothing but batches."""
    state: Any = None
    first: bool = True

    def begin(self) -> None:
        """Start an episode. An agent with a method `reset()` is told so."""
        self.state, self.first = None, True
        reset = getattr(self.agent, "reset", None)
        if callable(reset) and _takes_nothing(reset):
            reset()

    def __call__(self, observation: Any, legal: np.ndarray | None) -> Any:
        """The agent's action or, if it has `action_probs`, its probabilities."""
        agent = self.agent
        if hasattr(agent, "action_probs"):
            return copy.copy(agent.action_probs(_as_batch(observation))[0])
        if not hasattr(agent, "predict"):
            return copy.copy(agent(observation))
        options = predict_options(agent, self.deterministic, legal, self.state, np.array([self.first]))
        answer = agent.predict(_as_batch(observation) if self.batch_of_one else observation, **options)
        action, self.state = split_state(answer)
        self.first = False
        return copy.copy(action[0] if self.batch_of_one else action)


def predict_options(
    agent: Any, deterministic: bool, legal: np.ndarray | None, state: Any = None, first: np.ndarray | None = None
) -> dict[str, Any]:
    """Those of SB3's keywords that the agent's `predict` takes."""
    accepted, takes_any = _keywords(getattr(agent.predict, "__func__", agent.predict))
    options: dict[str, Any] = {"deterministic": deterministic} if takes_any or "deterministic" in accepted else {}
    offered = {"action_masks": legal, "state": state, "episode_start": first}
    return options | {name: value for name, value in offered.items() if value is not None and name in accepted}


@lru_cache
def _keywords(function: Any) -> tuple[frozenset[str], bool]:
    """The names of a function's parameters, and whether it takes any others."""
    parameters = inspect.signature(function).parameters
    return frozenset(parameters), any(one.kind is one.VAR_KEYWORD for one in parameters.values())


def split_state(answer: Any) -> tuple[Any, Any]:
    """What `predict` returned, as the action and the recurrent state, if there is one."""
    if not isinstance(answer, tuple) or len(answer) != 2:
        return answer, None
    return answer[0], None if hasattr(answer[1], "__len__") and not len(answer[1]) else answer[1]


def _takes_nothing(method: Any) -> bool:
    try:
        inspect.signature(method).bind()
    except TypeError, ValueError:
        return False
    return True


def _as_batch(observation: Any) -> Any:
    if isinstance(observation, dict):
        return {key: _as_batch(part) for key, part in observation.items()}
    return tuple(map(_as_batch, observation)) if isinstance(observation, tuple) else np.array(observation)[None]


@contextmanager
def blaming_the_agent(space: spaces.Space, example: Any) -> Iterator[None]:
    """Turn whatever the agent raises into an error that says what it was given. `example()` is an observation."""
    try:
        yield
    except SverlError:
        raise
    except Exception as error:
        raise InputError(
            f"The agent raised {type(error).__name__}: {error}. It was given observations of {space}, such as "
            f"{reprlib.repr(example())}. Check that it belongs to this env."
        ) from error


@contextmanager
def acting(seed: int) -> Iterator[None]:
    """A block in which the global generators are seeded, and torch keeps no gradients."""
    torch = sys.modules.get("torch")
    with private_globals(seed), torch.no_grad() if torch else nullcontext():
        yield


def freeze_agent(agent: Any) -> Frozen:
    return _AgentWriter().write(_by_value(agent))


class PrivateAgent:
    """Holds `agent`: a copy of the user's, or the user's own if that cannot be pickled."""

    def __init__(self, agent: Any) -> None:
        self.agent, self._generators = agent, list[Any]()
        self.frozen: Frozen | None = None
        with suppress(Exception):  # pickling runs the user's code, which can raise anything
            self.__setstate__(freeze_agent(agent))

    def __getstate__(self) -> Frozen:
        """The agent as it was first copied: a copy of a VecNormalize, for one, cannot be pickled again."""
        if self.frozen is None:
            raise InputError("The agent cannot be pickled, so it cannot be sent to workers. Pass n_jobs=1.")
        return self.frozen

    def __setstate__(self, frozen: Frozen) -> None:
        made: dict[int, Any] = {}
        self.agent, self.frozen = evaluating(frozen.thaw(None, made)), frozen
        self._generators = [part for part in made.values() if is_generator(part) or isinstance(part, spaces.Space)]

    @contextmanager
    def seeded(self, seed: int) -> Iterator[Any]:
        """The agent, with its own generators and the global ones seeded."""
        for index, generator in enumerate(self._generators):
            if isinstance(generator, spaces.Dict | spaces.Tuple):
                generator.seed((seed + index) % 2**31)
            else:
                restart(getattr(generator, "np_random", generator), seed, index)
        with acting(seed):
            yield self.agent


def evaluating(agent: Any) -> Any:
    """An agent that is ours to change, with dropout and the like switched off."""
    return agent.eval() if hasattr(agent, "named_parameters") else agent


class _AgentWriter(Writer):
    """Leaves training's baggage behind."""

    def part(self, value: Any) -> Part | None:
        if isinstance(value, spaces.Space) and value._np_random is None:
            return _space_with_a_generator, copy.deepcopy(value)
        return super().part(value)

    def reducer_override(self, value: Any) -> Any:
        lineage = {f"{cls.__module__}.{cls.__qualname__}" for cls in type(value).__mro__}
        if lineage & _BAGGAGE:
            return type(None), ()
        if _SB3_MODEL in lineage:
            return object.__new__, (type(value),), vars(value) | {"env": value.get_vec_normalize_env()}
        return super().reducer_override(value)


def _space_with_a_generator(space: spaces.Space, seed: int | None, index: int) -> spaces.Space:
    own = copy.deepcopy(space)
    own.seed(int(seeded(np.random.default_rng(0), seed or 0, index).integers(2**31)))
    return own


def _by_value(agent: Any) -> Any:
    """A function that cloudpickle cannot find by name, so that it copies the globals which the function uses."""
    if not isinstance(agent, types.FunctionType):
        return agent
    twin = types.FunctionType(agent.__code__, agent.__globals__, agent.__name__, agent.__defaults__, agent.__closure__)
    twin.__kwdefaults__ = agent.__kwdefaults__
    vars(twin).update(vars(agent))
    return twin
