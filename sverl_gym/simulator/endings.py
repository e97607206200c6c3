"""Recognising a terminal state from its observation, in the envs where that can be done without stepping."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym

from sverl_gym.features.tracing import layers
from sverl_gym.simulator.stack import gymnasium_name
from sverl_gym.simulator.vec_envs import FrozenNormalize


def _at_goal(base: Any, seen: Any) -> bool:
    return seen[0] >= base.goal_position and seen[1] >= base.goal_velocity


_TESTS: dict[str, Callable[[Any, Any], bool]] = {
    "CartPoleEnv": lambda base, seen: abs(seen[0]) > base.x_threshold or abs(seen[2]) > base.theta_threshold_radians,
    "MountainCarEnv": _at_goal,
    "Continuous_MountainCarEnv": _at_goal,
    "AcrobotEnv": lambda _, seen: -seen[0] - (seen[0] * seen[2] - seen[1] * seen[3]) > 1,
    "BlackjackEnv": lambda _, seen: seen[0] > 21,
}
_TABLES = ("FrozenLakeEnv", "CliffWalkingEnv", "TaxiEnv")


def terminal_test(env: gym.Env) -> Callable[[Any], bool]:
    """Tells whether an observation, in the sensors' units, is known to come only at the end of an episode."""
    *wrappers, base = layers(env)
    name = gymnasium_name(base)
    if name not in (*_TESTS, *_TABLES) or any(_changes(wrapper, base.observation_space) for wrapper in wrappers):
        return lambda seen: False
    if name in _TESTS:
        return lambda seen: bool(_TESTS[name](base, seen))
    ends = {after for row in base.P.values() for arm in row.values() for _, after, _, done in arm if done}
    return lambda seen: int(seen) in ends


def _changes(wrapper: gym.Env, space: gym.Space) -> bool:
    """A normaliser does not count, as the sensors' units undo it."""
    if isinstance(wrapper, FrozenNormalize | gym.wrappers.NormalizeObservation):
        return wrapper.observation_space.shape != space.shape
    same = wrapper.observation_space is space or wrapper.observation_space == space
    return isinstance(wrapper, gym.ObservationWrapper) or not same


def has_terminated(env: gym.Env) -> bool:
    """Whether a restored env is known to stand at the end of an episode."""
    base: Any = env.unwrapped
    if not any(kind.__module__.startswith("gymnasium.envs.") for kind in type(base).__mro__):
        return False
    fallen = getattr(base, "_terminate_when_unhealthy", False) and not base.is_healthy
    return bool(fallen or getattr(base, "game_over", False) is True)
