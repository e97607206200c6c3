"""Envs and agents as users write them, on which nothing in the library was tuned."""

import time
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit
from stable_baselines3 import PPO


class Tank(gym.Env):
    """Keep a leaking tank half full, beside `spare` gauges that drift on their own."""

    action_space = spaces.Discrete(2)

    def __init__(self, spare: int = 3) -> None:
        self.observation_space = spaces.Box(-np.inf, np.inf, (2 + spare,), np.float32)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.gauges = self.np_random.normal(size=self.observation_space.shape)
        return self.gauges.astype(np.float32), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        level = self.gauges[0] + 0.3 * (action - 0.5) - 0.1 * self.gauges[1]
        self.gauges = 0.95 * self.gauges + 0.3 * self.np_random.normal(size=self.gauges.shape)
        self.gauges[0] = level
        return self.gauges.astype(np.float32), -abs(float(level)), False, False, {}


def valve(gauges: np.ndarray) -> int:
    return int(gauges[0] < 0.3 * gauges[1])


def slow_valve(gauges: np.ndarray) -> int:
    time.sleep(0.001)
    return valve(gauges)


class Catch(gym.Env):
    """Move a paddle under a falling ball, in a picture of 40 by 40."""

    observation_space, action_space = spaces.Box(0, 255, (1, 40, 40), np.uint8), spaces.Discrete(3)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.row, (self.column, self.paddle) = 0, self.np_random.integers(10, size=2)
        return self._picture(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.row, self.paddle = self.row + 1, min(max(self.paddle + action - 1, 0), 9)
        return self._picture(), float(self.row == 9 and self.column == self.paddle), self.row == 9, False, {}

    def _picture(self) -> np.ndarray:
        cells = np.zeros((1, 10, 10), np.uint8)
        cells[0, self.row, self.column], cells[0, 9, self.paddle] = 255, 128
        return cells.repeat(4, axis=1).repeat(4, axis=2)


def catcher(picture: np.ndarray) -> int:
    return int(np.sign((picture[0, :36].max(axis=0).argmax() - picture[0, 39].argmax()) // 4)) + 1


class Courier(gym.Env):
    """Steer to a goal against a wind, with the readings in a `Dict`."""

    observation_space = spaces.Dict(
        place=spaces.Box(-9, 9, (2,)), goal=spaces.Box(-9, 9, (2,)), wind=spaces.Discrete(3)
    )
    action_space = spaces.Box(-1, 1, (2,))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        (self.place, self.goal), self.wind = self.np_random.uniform(-2, 2, (2, 2)), int(self.np_random.integers(3))
        return self._readings(), {}

    def step(self, action: np.ndarray) -> tuple[dict, float, bool, bool, dict]:
        self.place = np.clip(self.place + 0.2 * action + 0.03 * (self.wind - 1), -9, 9)
        return self._readings(), -float(np.linalg.norm(self.goal - self.place)), False, False, {}

    def _readings(self) -> dict:
        return {"place": self.place.astype("f"), "goal": self.goal.astype("f"), "wind": self.wind}


def _courier() -> tuple[Any, gym.Env]:
    env = TimeLimit(Courier(), 40)
    return PPO("MultiInputPolicy", env, n_steps=1024, learning_rate=1e-3, seed=0).learn(4096), env


PAIRS: dict[str, Callable[[], tuple[Any, gym.Env]]] = {
    "1,000-step episodes": lambda: (valve, TimeLimit(Tank(), 1000)),
    "200 features": lambda: (valve, TimeLimit(Tank(198), 50)),
    "Pixels": lambda: (catcher, Catch()),
    "A `Dict`, with PPO": _courier,
    "A 1 ms agent": lambda: (slow_valve, TimeLimit(Tank(), 50)),
}
