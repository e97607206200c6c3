"""The layers of a wrapped env, and what is known about Gymnasium's and SB3's own."""

from collections.abc import Callable

import gymnasium as gym
import numpy as np
from gymnasium import wrappers

from sverl_gym.features.tracing import layers

_WATCHERS = {
    "gymnasium": {
        "Autoreset",
        "HumanRendering",
        "NormalizeReward",
        "OrderEnforcing",
        "PassiveEnvChecker",
        "RecordEpisodeStatistics",
        "RecordVideo",
        "RenderCollection",
    },
    "stable_baselines3": {"Monitor"},
    "sverl_gym": {"Recorder"},
}


def package(value: object) -> str:
    """The top-level package that defines the value's class."""
    return getattr(type(value), "__module__", "").partition(".")[0]


def is_left_out(layer: gym.Env) -> bool:
    """Whether copies do without this wrapper: it only logs, draws or checks, or it rescales rewards for training."""
    if type(layer).__name__ in _WATCHERS.get(package(layer), ()):
        return True
    return isinstance(layer, gym.RewardWrapper) and any(isinstance(x, wrappers.NormalizeReward) for x in layers(layer))


def is_stock(env: gym.Env) -> bool:
    """Whether the stack runs only known code, which never edits its model or draws from spaces or global generators."""
    *outer, base = layers(env)
    functions = [layer.func for layer in outer if hasattr(layer, "func")]
    known_functions = all(str(getattr(function, "__module__", "")).startswith("gymnasium.") for function in functions)
    return package(base) == "gymnasium" and known_functions and all(package(layer) in _WATCHERS for layer in outer)


def is_mujoco(env: gym.Env) -> bool:
    return package(getattr(env.unwrapped, "model", None)) == "mujoco"


def mask_method(env: gym.Env) -> Callable[[], np.ndarray] | None:
    """The outermost `action_masks`, if the env has one."""
    return next((layer.action_masks for layer in layers(env) if hasattr(layer, "action_masks")), None)


def legal_actions(env: gym.Env) -> np.ndarray | None:
    """The env's present action mask, flat, if it has one."""
    masks = mask_method(env)
    return np.array(masks(), bool).ravel() if masks else None


def kept_layers(env: gym.Env) -> tuple[str, ...]:
    """The names of the classes that a copy of the stack consists of."""
    return tuple(type(layer).__name__ for layer in layers(env) if not is_left_out(layer))


def env_name(env: gym.Env) -> str:
    base = env.unwrapped
    return base.spec.id if base.spec else type(base).__name__
