"""The layers of a wrapped env, and what is known about Gymnasium's and SB3's own."""

from __future__ import annotations

from collections.abc import Callable

import gymnasium as gym
import numpy as np
from gymnasium import wrappers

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


def layers(env: gym.Env) -> list[gym.Env]:
    """The wrappers from the outermost in, then the env itself."""
    found = [env]
    while isinstance(found[-1], gym.Wrapper):
        found.append(found[-1].env)
    return found


def package(value: object) -> str:
    """The top-level package that defines the value's class."""
    return getattr(type(value), "__module__", "").partition(".")[0]


def is_left_out(layer: gym.Env) -> bool:
    """Whether copies do without this wrapper: it only logs, draws or checks, or it rescales rewards for training."""
    if type(layer).__name__ in _WATCHERS.get(package(layer), ()):
        return True
    return isinstance(layer, gym.RewardWrapper) and any(isinstance(x, wrappers.NormalizeReward) for x in layers(layer))


def is_stock(env: gym.Env) -> bool:
    """Whether every layer is a known one, which neither edits its model nor draws from its spaces."""
    return all(package(layer) in _WATCHERS for layer in layers(env))


def is_mujoco(env: gym.Env) -> bool:
    return package(getattr(env.unwrapped, "model", None)) == "mujoco"


def mask_method(env: gym.Env) -> Callable[[], np.ndarray] | None:
    """The outermost `action_masks`, if the env has one."""
    return next((layer.action_masks for layer in layers(env) if hasattr(layer, "action_masks")), None)


def env_name(env: gym.Env) -> str:
    base = env.unwrapped
    return base.spec.id if base.spec else type(base).__name__
