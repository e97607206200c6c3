import pickle

import gymnasium as gym
import numpy as np
import pytest

from sverl_agents import ConsistentAgent, OptimalAgent, QLearningAgent
from sverl_envs import Gridworld, Mastermind
from sverl_gym.errors import EndlessError


def test_the_optimal_agent_is_uniform_over_ties_and_off_its_table():
    agent = pickle.loads(pickle.dumps(OptimalAgent(Gridworld(".G S."))))
    start_and_goal = np.array([[0, 0], [1, 1]])
    assert agent.action_probs(start_and_goal).tolist() == [[0.5, 0.5, 0, 0], [0.25] * 4]
    assert agent.value(start_and_goal).tolist() == [8, 0]
    assert agent.q_values(start_and_goal)[0].tolist() == [8, 8, 7, 7]


def test_the_optimal_agent_solves_the_slippery_lake():
    assert OptimalAgent("FrozenLake-v1").value(np.array([0])) == pytest.approx([14 / 17], abs=1e-10)


def test_a_start_without_a_way_to_the_goal_needs_a_discount():
    with pytest.raises(EndlessError, match="gamma"):
        OptimalAgent(Gridworld("S#G"))


def test_q_learning_finds_the_optimal_values_and_leaves_the_env_alone():
    env = gym.make("sverl/GridworldC-v0")
    learned, states = QLearningAgent(env, 0.9, steps=5000), np.array([[0, 0], [1, 0], [1, 1], [1, 2], [0, 2]])
    assert not hasattr(env.unwrapped, "state")
    assert learned.value(states) == pytest.approx(OptimalAgent(env, 0.9).value(states), abs=1e-3)
    assert learned.action_probs(states).argmax(1).tolist() == [1, 0, 0, 3, 0]


def test_q_learning_keeps_to_legal_moves():
    board = np.array([[0, 0, 0, 0, 2, 0, 0, 0, 0]])
    agent = QLearningAgent("sverl/TicTacToe-v0", steps=1000)
    assert agent.action_probs(board)[0, 4] == 0


def test_the_consistent_agent_guesses_a_code_that_fits():
    env = Mastermind(2, 2, 2)
    boards = np.array([[0, 1, 1, 1, -1, -1, -1, -1], [2, 1, 1, 0, -1, -1, -1, -1]])
    assert ConsistentAgent(env, uniform=True).action_probs(boards).tolist() == [[0, 0.5, 0.5, 0], [0.25] * 4]
    assert ConsistentAgent(env).action_probs(boards)[0].tolist() == [0, 0, 1, 0]
