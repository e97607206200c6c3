"""Episodes, by the agent or at random, against which every way of restoring an env is proved."""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

from sverl_gym.errors import InputError
from sverl_gym.features.layout import Layout
from sverl_gym.simulator.stack import env_name, legal_actions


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

    @property
    def stations(self) -> list[int]:
        """An early, a middle and a late step."""
        return sorted({-(-len(self.actions) * eighths // 8) for eighths in (1, 4, 7)})


type Player = Callable[[np.ndarray, np.ndarray | None], Any]
"""From a row and its action mask to an action. One player plays one episode."""


def random_player(space: gym.Space, seed: int) -> Player:
    space = copy.deepcopy(space)
    space.seed(seed)
    masked = isinstance(space, gym.spaces.Discrete)
    return lambda row, legal: space.sample(legal.astype(np.int8)) if masked and legal is not None else space.sample()


def probe(env: gym.Env, observation: Any, layout: Layout, seed: int, most_steps: int, player: Player) -> Probe:
    """Play an env that has just been reset with `seed`."""
    rows = [_read(env, layout, observation)]
    actions: list[Any] = []
    for _ in range(most_steps):
        action = player(rows[-1], legal_actions(env))
        observation, _, terminated, truncated, _ = env.step(copy.deepcopy(action))
        if terminated or truncated:
            return Probe(seed, actions, np.array(rows), [action])
        actions.append(action)
        rows.append(_read(env, layout, observation))
    return Probe(seed, actions, np.array(rows), [])


def side_by_side(envs: Sequence[gym.Env], actions: Iterable[Any], layout: Layout) -> np.ndarray:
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
    if not np.isfinite(row).all():
        raise InputError(f"{env_name(env)} returned an observation that holds NaN or infinity. They must be finite.")
    return row
