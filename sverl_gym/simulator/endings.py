"""Recognising a terminal state from its observation, in the envs where that can be done without stepping."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from sverl_gym.features.tracing import layers
from sverl_gym.simulator.stack import gymnasium_name
from sverl_gym.simulator.vec_envs import FrozenNormalize


def _at_goal(base: Any, seen: Any) -> bool:
    return seen[0] >= base.goal_position and seen[1] >= base.goal_velocity


def _ends_in_table(base: Any, seen: Any) -> bool:
    return any(done and after == seen for row in base.P.values() for arm in row.values() for _, after, _, done in arm)


_TESTS: dict[str, Callable[[Any, Any], bool]] = {
    "CartPoleEnv": lambda base, seen: abs(seen[0]) > base.x_threshold or abs(seen[2]) > base.theta_threshold_radians,
    "MountainCarEnv": _at_goal,
    "Continuous_MountainCarEnv": _at_goal,
    "AcrobotEnv": lambda _, seen: -seen[0] - (seen[0] * seen[2] - seen[1] * seen[3]) > 1,
    "BlackjackEnv": lambda _, seen: seen[0] > 21,
    "FrozenLakeEnv": _ends_in_table,
    "CliffWalkingEnv": _ends_in_table,
    "TaxiEnv": _ends_in_table,
}


def is_terminal_observation(env: gym.Env, sensed: Any) -> bool:
    """Whether an observation, in the sensors' units, is known to come only at the end of an episode."""
    *wrappers, base = layers(env)
    if gymnasium_name(base) not in _TESTS:
        return False
    for wrapper in wrappers:
        normalizes = isinstance(wrapper, FrozenNormalize | gym.wrappers.NormalizeObservation)
        same = (
            wrapper.observation_space is base.observation_space or wrapper.observation_space == base.observation_space
        )
        changes = isinstance(wrapper, gym.ObservationWrapper) or not same
        if changes and not (normalizes and np.shape(sensed) == base.observation_space.shape):
            return False
    return bool(_TESTS[type(base).__name__](base, sensed))


def has_terminated(env: gym.Env) -> bool:
    """Whether a restored env is known to stand at the end of an episode."""
    base: Any = env.unwrapped
    if not any(kind.__module__.startswith("gymnasium.envs.") for kind in type(base).__mro__):
        return False
    fallen = getattr(base, "_terminate_when_unhealthy", False) and not base.is_healthy
    return bool(fallen or getattr(base, "game_over", False) is True)
