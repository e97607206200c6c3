"""The brute force that the default is held to."""

import gymnasium as gym
import numpy as np
import pytest

from benchmarks.brute_force import coalition_returns, shapley_values
from benchmarks.classic_control import TASKS, Task, check_against_gymnasium


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("env_id", TASKS)
def test_the_dynamics_are_gymnasiums(env_id):
    space = gym.make(env_id).action_space
    space.seed(0)
    check_against_gymnasium(env_id, lambda observations: np.array([space.sample()]), episodes=1)


def test_it_finds_values_that_are_known():
    # The agent copies x, at a squared cost, and sees x beside 2 * x and noise. Blind, it loses twice the variance of x.
    def step(states, actions):
        return states, -np.square(actions - states[:, 0]), np.ones(len(states), bool)

    task = Task((-1, -1), (1, 1), 1, step, lambda states: states[:, [0, 0, 1]] * [1, 2, 1])
    returns = coalition_returns(task, lambda observations: observations[:, 0], 20_000, 20_000, seed=0)
    np.testing.assert_allclose(shapley_values(returns), [1 / 3, 1 / 3, 0], atol=0.015)
