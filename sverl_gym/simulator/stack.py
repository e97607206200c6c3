"""The layers of a wrapped env, and what is known about Gymnasium's and SB3's own."""

import math
import reprlib
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import wrappers

from sverl_gym.errors import InputError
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


def keeps_statistics(layer: gym.Env) -> bool:
    """Whether the wrapper sums up episodes, which a wrapper outside it may read."""
    return type(layer).__name__ in ("Monitor", "RecordEpisodeStatistics") and package(layer) in _WATCHERS


def raw_rewards(env: gym.Env) -> gym.Env:
    """Switch off, in an env that is ours to change, the wrappers that draw, record or rescale rewards."""
    for layer in reversed(layers(env)):
        if isinstance(layer, gym.Wrapper) and is_left_out(layer) and not keeps_statistics(layer):
            vars(layer).update(step=layer.env.step, reset=layer.env.reset)
        elif hasattr(layer, "results_writer"):
            vars(layer).update(results_writer=None, allow_early_resets=True)
    if env.unwrapped.render_mode == "human":
        env.unwrapped.render_mode = None
    return env


def time_limits(env: gym.Env) -> list[Any]:
    return [layer for layer in layers(env) if isinstance(layer, wrappers.TimeLimit)]


def renew_world(base: Any) -> None:
    """BipedalWalker keeps its physics world across resets, and a used world steps differently from a new one."""
    if any(kind.__name__ == "BipedalWalker" for kind in type(base).__mro__) and getattr(base, "terrain", None):
        base._destroy()
        if not base.world.bodyCount:
            settings, base.world = world_settings(base.world), type(base.world)()
            for name, value in settings.items():
                setattr(base.world, name, value)


def world_settings(world: Any) -> dict[str, Any]:
    """What users set on a Box2D world."""
    others = ("warmStarting", "continuousPhysics", "subStepping", "autoClearForces")
    return {"gravity": tuple(world.gravity)} | {name: getattr(world, name) for name in others}


def gymnasium_name(base: gym.Env) -> str:
    """The class name of one of Gymnasium's own envs, and nothing for any other."""
    return type(base).__name__ if package(base) == "gymnasium" else ""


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
    return tuple(
        type(layer).__name__ for layer in layers(env) if not is_left_out(layer) and type(layer) is not gym.Wrapper
    )


def env_name(env: gym.Env) -> str:
    base: Any = env.unwrapped
    return base.spec.id if base.spec else base.name if package(base) == "sverl_gym" else type(base).__name__


def read_reward(env: gym.Env, reward: Any) -> float:
    """A reward as one finite number."""
    try:
        number = float(np.asarray(reward).item())
    except TypeError, ValueError:
        raise InputError(
            f"{env_name(env)} returned the reward {reprlib.repr(reward)}, and a return needs one number a step. "
            "Combine its parts, as in gymnasium.wrappers.TransformReward(env, lambda parts: weights @ parts)."
        ) from None
    if not math.isfinite(number):
        raise InputError(f"{env_name(env)} returned a reward of NaN or infinity. Rewards must be finite.")
    return number
