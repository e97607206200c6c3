"""Gymnasium's classic control tasks, stepped many at a time in plain NumPy, for the brute-force references."""

from collections.abc import Callable
from dataclasses import dataclass

import gymnasium as gym
import numpy as np

type Step = tuple[np.ndarray, np.ndarray, np.ndarray]
"""The next states `(m, d)`, the rewards `(m,)`, and whether each episode terminated."""


@dataclass(frozen=True)
class Task:
    """Episodes start uniformly between `low` and `high`, and take at most `limit` steps."""

    low: tuple[float, ...]
    high: tuple[float, ...]
    limit: int
    step: Callable[[np.ndarray, np.ndarray], Step]
    show: Callable[[np.ndarray], np.ndarray] = np.asarray

    def start(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.uniform(self.low, self.high, (count, len(self.low)))

    def observe(self, states: np.ndarray) -> np.ndarray:
        return self.show(states).astype(np.float32)


def _wrap(angle: np.ndarray) -> np.ndarray:
    return (angle + np.pi) % (2 * np.pi) - np.pi


def _cart_pole(states: np.ndarray, actions: np.ndarray) -> Step:
    _, speed, angle, spin = states.T
    push = (20.0 * actions - 10 + 0.05 * spin**2 * np.sin(angle)) / 1.1
    turn = (9.8 * np.sin(angle) - np.cos(angle) * push) / (0.5 * (4 / 3 - np.cos(angle) ** 2 / 11))
    after = states + 0.02 * np.column_stack([speed, push - turn * np.cos(angle) / 22, spin, turn])
    return after, np.ones(len(states)), (np.abs(after[:, 0]) > 2.4) | (np.abs(after[:, 2]) > np.radians(12))


def _pendulum(states: np.ndarray, actions: np.ndarray) -> Step:
    (angle, spin), torque = states.T, np.clip(actions[:, 0], -2, 2)
    cost = _wrap(angle) ** 2 + 0.1 * spin**2 + 0.001 * torque**2
    spin = np.clip(spin + 0.05 * (15 * np.sin(angle) + 3 * torque), -8, 8)
    return np.column_stack([angle + 0.05 * spin, spin]), -cost, np.zeros(len(states), bool)


def _acrobot(states: np.ndarray, actions: np.ndarray) -> Step:
    def slope(point: np.ndarray) -> np.ndarray:
        upper, lower, upper_spin, lower_spin = point
        inertia, coupling, bend = 3.5 + np.cos(lower), 1.25 + np.cos(lower) / 2, np.sin(lower) / 2
        weight = 4.9 * np.sin(upper + lower)
        load = 14.7 * np.sin(upper) + weight - bend * lower_spin * (lower_spin + 2 * upper_spin)
        drive = actions - 1 + coupling / inertia * load - bend * upper_spin**2 - weight
        lower_turn = drive / (1.25 - coupling**2 / inertia)
        return np.array([upper_spin, lower_spin, -(coupling * lower_turn + load) / inertia, lower_turn])

    first = slope(states.T)
    second = slope(states.T + 0.1 * first)
    third = slope(states.T + 0.1 * second)
    after = states + (first + 2 * second + 2 * third + slope(states.T + 0.2 * third)).T / 30
    fastest = np.pi * np.array([4, 9])
    after = np.hstack([_wrap(after[:, :2]), np.clip(after[:, 2:], -fastest, fastest)])
    over = -np.cos(after[:, 0]) - np.cos(after[:, 0] + after[:, 1]) > 1
    return after, over - 1.0, over


def _roll(states: np.ndarray, push: np.ndarray) -> np.ndarray:
    speed = np.clip(states[:, 1] + push - 0.0025 * np.cos(3 * states[:, 0]), -0.07, 0.07)
    place = np.clip(states[:, 0] + speed, -1.2, 0.6)
    return np.column_stack([place, np.where((place == -1.2) & (speed < 0), 0, speed)])


def _mountain_car(states: np.ndarray, actions: np.ndarray) -> Step:
    after = _roll(states, 0.001 * (actions - 1))
    return after, -np.ones(len(states)), (after[:, 0] >= 0.5) & (after[:, 1] >= 0)


def _mountain_car_continuous(states: np.ndarray, actions: np.ndarray) -> Step:
    after = _roll(states, 0.0015 * np.clip(actions[:, 0], -1, 1))
    over = (after[:, 0] >= 0.45) & (after[:, 1] >= 0)
    return after, 100 * over - 0.1 * actions[:, 0] ** 2, over


def _show_angles(states: np.ndarray) -> np.ndarray:
    """The cosine and sine of each angle, and then their speeds."""
    angles, spins = np.split(states, 2, axis=1)
    return np.hstack([np.stack([np.cos(angles), np.sin(angles)], axis=2).reshape(len(states), -1), spins])


TASKS = {
    "CartPole-v1": Task((-0.05,) * 4, (0.05,) * 4, 500, _cart_pole),
    "Pendulum-v1": Task((-np.pi, -1), (np.pi, 1), 200, _pendulum, _show_angles),
    "Acrobot-v1": Task((-0.1,) * 4, (0.1,) * 4, 500, _acrobot, _show_angles),
    "MountainCar-v0": Task((-0.6, 0), (-0.4, 0), 200, _mountain_car),
    "MountainCarContinuous-v0": Task((-0.6, 0), (-0.4, 0), 999, _mountain_car_continuous),
}


def check_against_gymnasium(env_id: str, act: Callable[[np.ndarray], np.ndarray], episodes: int = 3) -> None:
    """Raise AssertionError unless each step of `act`, a policy on batches, goes as it does in Gymnasium's env."""
    task, env = TASKS[env_id], gym.make(env_id)
    np.testing.assert_equal(task.limit, env.spec.max_episode_steps)
    for seed in range(episodes):
        observation, over = env.reset(seed=seed)[0], False
        np.testing.assert_array_equal(np.clip(env.unwrapped.state, task.low, task.high), env.unwrapped.state)
        while not over:
            actions = act(observation[None])
            after, rewards, ended = task.step(np.array([env.unwrapped.state], float), actions)
            observation, reward, terminated, truncated, _ = env.step(actions[0])
            ours = [*task.observe(after)[0], rewards[0], ended[0]]
            np.testing.assert_allclose(ours, [*observation, reward, terminated], atol=1e-5)
            over = terminated or truncated
