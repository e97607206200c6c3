"""The wrappers that an RL Zoo folder lists. Only a subclass of `gym.Wrapper` is ever called."""

import copy
import importlib
import re
from collections.abc import Sequence
from typing import Any

import gymnasium as gym

from sverl_gym.errors import InputError
from sverl_gym.features.tracing import layers
from sverl_gym.loading.folders import WrapperCall
from sverl_gym.loading.registry import described

# Patterns of names in older folders, and where those wrappers are now. They apply in order.
_MOVED = {
    r"^utils\.wrappers\.": "rl_zoo3.wrappers.",
    r"^rl_zoo3\.wrappers\.(?=TimeFeatureWrapper$)": "sb3_contrib.common.wrappers.",
    r"^gym_minigrid\.": "minigrid.",
    r"^gym(nasium)?\.wrappers\.(\w+\.)?": "gymnasium.wrappers.",
    r"(?<=^gymnasium\.wrappers\.)GrayScaleObservation$": "GrayscaleObservation",
    r"(?<=^gymnasium\.wrappers\.)FrameStack$": "FrameStackObservation",
}
_WITHOUT_EFFECT = ("VecMonitor", "VecCheckNan", "VecTransposeImage")
"""These watch an env, or do what a model's `predict` does anyway."""
_OWN_STACK = "build the env yourself and pass it, as a VecEnv, to sv.load(path, env)"


def wrapped(env: gym.Env, calls: Sequence[WrapperCall], may_have_them: bool) -> gym.Env:
    """The env under these wrappers, innermost first. An env that the user chose may have some of them already."""
    present = {type(layer).__name__ for layer in layers(env)} - {"TimeLimit"} if may_have_them else set()
    calls = [(name, arguments) for name, arguments in calls if _current(name).rpartition(".")[2] not in present]
    if calls and may_have_them:
        # Some wrappers overwrite the space of the env beneath them, which must not be the caller's.
        env = gym.wrappers.OrderEnforcing(env)
        env.observation_space = copy.deepcopy(env.observation_space)
    for name, arguments in calls:
        wrapper = _wrapper_class(name)
        if wrapper is gym.wrappers.FrameStackObservation:
            arguments = {key.replace("num_stack", "stack_size"): value for key, value in arguments.items()}
        try:
            env = wrapper(env, **arguments)
        except Exception as error:  # the wrapper's constructor can raise anything
            given = f" with the arguments {arguments}" if arguments else ""
            raise InputError(f"The folder's wrapper {name} could not be made{given}: {described(error)}") from error
    return env


def frame_stacks(calls: Sequence[WrapperCall]) -> list[dict[str, Any]]:
    """The arguments of each `VecFrameStack` among a folder's `VecEnv` wrappers."""
    for name, _ in calls:
        if name.rpartition(".")[2] not in ("VecFrameStack", *_WITHOUT_EFFECT):
            raise InputError(
                f"The folder lists the VecEnv wrapper {name}, which is not known here. Instead, {_OWN_STACK}."
            )
    return [arguments for name, arguments in calls if name.endswith("VecFrameStack")]


def _current(name: str) -> str:
    for old, new in _MOVED.items():
        name = re.sub(old, new, name)
    return name


def _wrapper_class(name: str) -> type[gym.Wrapper]:
    # In an old folder, utils.wrappers is the zoo's own. In a new one, it can be the user's.
    failure: Exception | None = None
    for dotted in dict.fromkeys([name, _current(name)] if name.startswith("utils.") else [_current(name)]):
        module, _, attribute = dotted.rpartition(".")
        try:
            found = getattr(importlib.import_module(module), attribute)
        except (ImportError, AttributeError, ValueError, TypeError) as error:
            failure = error
            continue
        if isinstance(found, type) and issubclass(found, gym.Wrapper):
            return found
        raise InputError(
            f"The folder lists {name} as a wrapper. It is not a subclass of gymnasium.Wrapper, so it was not called. "
            f"If it is right, {_OWN_STACK}."
        )
    raise InputError(
        f"The folder's wrapper {name} cannot be imported ({failure}). Install the package {dotted.partition('.')[0]}. "
        "If the module is your own, put it on Python's path: on the command line, with --import."
    ) from failure
