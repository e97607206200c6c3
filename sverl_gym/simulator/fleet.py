"""Many envs stepped in lockstep."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control.cartpole import CartPoleEnv, CartPoleVectorEnv
from gymnasium.wrappers import TimeLimit

from sverl_gym.features.layout import Layout
from sverl_gym.features.tracing import layers
from sverl_gym.simulator.stack import mask_method

type Step = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]
"""Rows, rewards, terminated and truncated, one of each for every env that is still running."""


class Fleet:
    """Steps each env in turn."""

    def __init__(self, envs: Sequence[gym.Env], layout: Layout) -> None:
        self.layout = layout
        self.steps = [env.step for env in envs]
        self.masks = [method for env in envs if (method := mask_method(env))]

    def step(self, actions: np.ndarray) -> Step:
        outcomes = [step(action) for step, action in zip(self.steps, actions, strict=True)]
        observations, rewards, terminated, truncated, _ = zip(*outcomes, strict=True)
        return self.layout.encode_many(observations), _flat(rewards, float), _flat(terminated), _flat(truncated)

    def legal(self) -> np.ndarray | None:
        return np.array([np.ravel(mask()) for mask in self.masks], dtype=bool) if self.masks else None

    def keep(self, running: np.ndarray) -> None:
        """Drop the envs that are not marked as running."""
        flags = running.tolist()
        self.steps = [step for step, flag in zip(self.steps, flags, strict=True) if flag]
        self.masks = [mask for mask, flag in zip(self.masks, flags, strict=False) if flag]


def _flat(values: tuple, dtype: type = bool) -> np.ndarray:
    try:
        return np.array(values, dtype).reshape(len(values))
    except ValueError:  # some envs give an array of one element on some steps, and a number on others
        return np.array([np.asarray(value).item() for value in values], dtype)


class CartPoleFleet(Fleet):
    """Gymnasium's vector CartPole, which is a hundred times cheaper, in the place of plain CartPoles."""

    def __init__(self, envs: Sequence[gym.Env], layout: Layout) -> None:
        super().__init__([], layout)
        limited: Sequence[Any] = envs
        vector: Any = CartPoleVectorEnv(max_episode_steps=limited[0]._max_episode_steps)
        settings = vars(envs[0].unwrapped).items()
        vars(vector).update({name: x for name, x in settings if isinstance(x, int | float | str)})
        vector.action_space = _Anything()
        vector.state = np.array([env.unwrapped.state for env in limited], dtype=float).T
        vector.steps = np.array([env._elapsed_steps for env in limited])
        vector.prev_done = np.zeros(len(envs), bool)
        vector.np_random = np.random.default_rng(0)
        self.vector = vector

    @staticmethod
    def suits(env: gym.Env) -> bool:
        return [type(layer) for layer in layers(env)] == [TimeLimit, CartPoleEnv] and "step" not in vars(env.unwrapped)

    def step(self, actions: np.ndarray) -> Step:
        rows, rewards, terminated, truncated, _ = self.vector.step(actions)
        return rows, rewards.astype(float), terminated, truncated

    def keep(self, running: np.ndarray) -> None:
        vector = self.vector
        vector.state, vector.steps = vector.state[:, running], vector.steps[running]
        vector.prev_done = vector.prev_done[running]


class _Anything:
    """Stands in for the vector env's action space, whose size is fixed while a fleet shrinks."""

    def contains(self, action: Any) -> bool:
        return True
