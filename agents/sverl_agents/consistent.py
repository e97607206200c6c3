"""A Mastermind agent for boards that are too large to solve."""

from typing import Any

import gymnasium as gym
import numpy as np

from sverl_envs import Mastermind
from sverl_gym.errors import InputError


class ConsistentAgent:
    """Guesses a code that fits all the clues so far. On an impossible board every guess is equally likely.

    By default it takes the middle one of those codes, in the order of the actions, and so visits at most as many
    boards as there are codes. With `uniform` it takes any of them, and visits far more.
    """

    def __init__(self, env: gym.Env, *, uniform: bool = False) -> None:
        game = getattr(env, "unwrapped", env)
        if not isinstance(game, Mastermind):
            raise InputError(f"ConsistentAgent plays a Mastermind env; got {env!r}.")
        self._game, self._uniform = Mastermind(game.length, game.guesses, game.colours), uniform

    def action_probs(self, observations: Any) -> np.ndarray:
        """`(m, A)` for a batch of boards."""
        probs = np.zeros((len(observations), self._game.colours**self._game.length))
        for row, board in zip(probs, np.asarray(observations, np.int64).tolist(), strict=True):
            codes = self._game.fitting_codes(tuple(board))
            if not codes:
                row[:] = 1 / len(row)
            elif self._uniform:
                row[codes] = 1 / len(codes)
            else:
                row[codes[len(codes) // 2]] = 1
        return probs
