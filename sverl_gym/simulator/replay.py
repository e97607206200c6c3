"""Reaching a state again by repeating the reset and the actions that led to it."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np

from sverl_gym.randomness import set_global_state
from sverl_gym.simulator.freezing import Frozen


@dataclass(frozen=True)
class Replay:
    seed: int | None
    options: dict[str, Any] | None
    actions: Sequence[Any] | np.ndarray
    before: Frozen | None = None
    """The env before a recorded reset. None stands for the simulator's own episode of that seed."""
    draws: Mapping[int, Any] = field(default_factory=dict)
    """The state of the global generators before each observation for which the env drew from them."""

    def reset(self, env: gym.Env) -> Any:
        self._rewind(0)
        return env.reset(seed=self.seed, options=copy.deepcopy(self.options))[0]

    def act(self, env: gym.Env, observation: Any) -> Any:
        """Take the actions in an env that shows `observation`, and give the last observation."""
        for step, action in enumerate(copy.deepcopy(self.actions), start=1):
            self._rewind(step)
            observation = env.step(action)[0]
        return observation

    def _rewind(self, step: int) -> None:
        if step in self.draws:
            set_global_state(self.draws[step])
