import itertools
import pickle
from collections import Counter

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from sverl_envs import Gridworld, Mastermind, Minesweeper, TicTacToe, random_layout
from sverl_gym.errors import InputError

NAMES = ["GridworldA", "GridworldB", "GridworldC", "GridworldD", "TicTacToe", "Minesweeper", "Mastermind"]
BOARD = [0, 0, 1, -1, 0, 1, 2, -1, 0, 1, -1, -1, 0, 1, 1, 1]


@pytest.mark.parametrize("name", NAMES)
def test_gymnasium_accepts_it_and_it_names_its_features(name):
    env = gym.make(f"sverl/{name}-v0").unwrapped
    check_env(env)
    assert len(set(env.feature_names)) == env.observation_space.shape[0]
    assert len(set(env.action_names)) == env.action_space.n
    assert len(pickle.dumps(env)) < 3000


@pytest.mark.parametrize("name", ["GridworldB", "TicTacToe", "Minesweeper", "Mastermind"])
def test_sb3_trains_on_it(name):
    from sb3_contrib import MaskablePPO
    from stable_baselines3 import PPO

    env = gym.make(f"sverl/{name}-v0")
    algorithm = MaskablePPO if hasattr(env.unwrapped, "action_masks") else PPO
    assert algorithm("MlpPolicy", env, n_steps=16, batch_size=16, n_epochs=1).learn(16).num_timesteps == 16


def test_gridworld_moves_and_renders_with_y_upward():
    env = Gridworld("G# .. #. S.", render_mode="ansi")
    env.reset(seed=0)
    steps = [env.step(action) for action in (0, 1, 0, 0, 3)]
    assert [step[0].tolist() for step in steps] == [[0, 0], [1, 0], [1, 1], [1, 2], [0, 2]]
    assert env.render() == "G #\nA .\n# .\n. ."
    assert env.step(0)[1:3] == (9, True)


def test_a_random_layout_has_its_blocks_and_one_goal():
    layout = random_layout(7, 5, 9, seed=1)
    assert (layout.count("#"), layout.count("G")) == (9, 1)
    assert Gridworld(layout).observation_space.nvec.tolist() == [7, 5]


def test_the_opponent_blocks_and_a_taken_cell_loses():
    env = TicTacToe()
    assert env.transitions((1, 0, 0, 0, 2, 0, 0, 0, 0), 1) == [(1, (1, 1, 2, 0, 2, 0, 0, 0, 0), 0, False)]
    assert env.transitions((1, 0, 0, 0, 2, 0, 0, 0, 0), 4)[0][2:] == (-1, True)


def test_mines_are_drawn_evenly_among_the_layouts_that_fit():
    env = Minesweeper(2, 5, 2)
    env.reset(seed=0)
    layouts = Counter()
    for _ in range(1500):
        env.start_from([1, -1, -1, -1, -1, -1, -1, -1, -1, -1])
        layouts[env.layout] += 1
    assert set(layouts) == {1 << a | 1 << b for a, b in itertools.product([1, 5, 6], [2, 3, 4, 7, 8, 9])}
    assert max(layouts.values()) < 2 * min(layouts.values())
    assert sorted(p for p, *_ in Minesweeper().transitions(BOARD, 3)) == [0.5, 0.5]


def test_a_large_minesweeper_board_can_be_played_and_restarted():
    env = Minesweeper(9, 9, 10)
    env.reset(seed=3)
    board = env.step(next(cell for cell in range(81) if not env.layout >> cell & 1))[0]
    env.start_from(board)
    assert env.layout.bit_count() == 10
    while cells := [cell for cell in np.flatnonzero(env.action_masks()).tolist() if not env.layout >> cell & 1]:
        after, reward, terminated, _, _ = env.step(cells[0])
    assert (reward, terminated) == (0, True)
    assert (after[board >= 0] == board[board >= 0]).all()


def test_mastermind_clues_and_rewards():
    env = Mastermind(4, 3, 3)
    env.reset(seed=0)
    env.code = env.action_names.index("1-2-2-3")
    assert env.code == 0 + 1 * 3 + 1 * 9 + 2 * 27
    board, reward, terminated, _, _ = env.step(env.action_names.index("2-2-1-1"))
    assert (board[:7].tolist(), reward, terminated) == ([2, 2, 2, 1, 1, 1, -1], -1, False)
    assert env.step(env.code)[1:3] == (2, True)


@pytest.mark.parametrize(
    ("env", "observation"),
    [
        (Gridworld(), [1, 3]),
        (Gridworld(), [0, 1]),
        (TicTacToe(), [2, 2, 2, 1, 1, 0, 0, 0, 0]),
        (Minesweeper(), [2, 0] + [-1] * 14),
        (Mastermind(), [0, 1, 1, 2, -1, -1, -1, -1]),
        (Mastermind(), [0, 1]),
    ],
)
def test_a_terminal_or_impossible_start_is_refused(env, observation):
    env.reset(seed=0)
    with pytest.raises(InputError, match="terminal or impossible"):
        env.start_from(observation)


@pytest.mark.parametrize(
    "make", [lambda: Gridworld("SG S"), lambda: Gridworld("S."), lambda: Minesweeper(2, 2, 4), lambda: Mastermind(0)]
)
def test_bad_settings_are_refused(make):
    with pytest.raises(InputError):
        make()
