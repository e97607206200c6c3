"""Short episodes of random actions, against which every way of restoring an env is proved."""

from __future__ import annotations

import copy
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from sverl_gym.errors import InputError
from sverl_gym.features.layout import Layout
from sverl_gym.randomness import global_state, set_global_state
from sverl_gym.simulator.stack import env_name, mask_method


@dataclass(frozen=True)
class Probe:
    """An episode's beginning: `rows[t]` is the observation before `actions[t]`. No action ends the episode."""

    seed: int
    actions: list[Any]
    rows: np.ndarray
    ending: list[Any]
    """The action that ended the episode after those, if one did."""

    def script(self, step: int = 0) -> list[Any]:
        """Every action from `step` on."""
        return self.actions[step:] + self.ending


def probe(env: gym.Env, observation: Any, layout: Layout, seed: int, most_steps: int) -> Probe:
    """Play random legal actions in an env that has just been reset with `seed`."""
    space = copy.deepcopy(env.action_space)
    space.seed(seed)
    legal = mask_method(env) if isinstance(space, gym.spaces.Discrete) else None
    rows, actions = [_read(env, layout, observation)], []
    for _ in range(most_steps):
        action = space.sample(np.asarray(legal(), np.int8)) if legal else space.sample()
        observation, _, terminated, truncated, _ = env.step(copy.deepcopy(action))
        if terminated or truncated:
            return Probe(seed, actions, np.array(rows), [action])
        actions.append(action)
        rows.append(_read(env, layout, observation))
    return Probe(seed, actions, np.array(rows), [])


def side_by_side(envs: Sequence[gym.Env], actions: Sequence[Any], layout: Layout) -> np.ndarray:
    """Step the envs in turn until one ends. Gives `(envs, steps, n_columns + 2)`: row, reward, and whether it ended."""
    steps = []
    for action in actions:
        outcomes = []
        for env in envs:
            observation, reward, terminated, truncated, _ = env.step(copy.deepcopy(action))
            outcomes.append([*layout.encode(observation).tolist(), float(reward), terminated or truncated])
        steps.append(outcomes)
        if any(outcome[-1] for outcome in outcomes):
            break
    return np.array(steps, dtype=float).reshape(len(steps), len(envs), layout.n_columns + 2).swapaxes(0, 1)


def step_alike(first: gym.Env, second: gym.Env, actions: Sequence[Any], layout: Layout, slack: float = 0.0) -> bool:
    one, other = side_by_side([first, second], actions, layout)
    return bool(np.allclose(one, other, rtol=slack, atol=slack, equal_nan=True))


def _read(env: gym.Env, layout: Layout, observation: Any) -> np.ndarray:
    try:
        (row,) = layout.encode_many([observation])
    except (ValueError, TypeError, KeyError, IndexError) as error:
        raise InputError(
            f"{env_name(env)} returned the observation {observation!r:.200}, which does not fit its observation "
            f"space {layout.space}. Correct the space, or the wrapper that changes observations."
        ) from error
    return row


class OwnGenerators(gym.Wrapper):
    """Gives an env that draws from `np.random` or `random` a private copy of both, to be copied and seeded with it."""

    def __init__(self, env: gym.Env, seed: int) -> None:
        super().__init__(env)
        self.numpy = np.random.RandomState(np.random.MT19937([seed, 0, 1]))
        self.python = random.Random(seed)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        return self._privately(self.env.reset, seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        return self._privately(self.env.step, action)

    def _privately(self, call: Any, *args: Any, **kwargs: Any) -> Any:
        shared = global_state()
        set_global_state(global_state(self.python, self.numpy))
        try:
            return call(*args, **kwargs)
        finally:
            set_global_state(global_state(), self.python, self.numpy)
            set_global_state(shared)
