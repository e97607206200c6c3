import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.envs.toy_text import FrozenLakeEnv, TaxiEnv

import sverl_envs
from sverl_agents import OptimalAgent
from sverl_gym.errors import ModelError
from tests.tabular.solving import explain, model_of, solver_for


class Sticky(gym.Wrapper):
    last = 0

    def step(self, action):
        self.last = self.last if self.np_random.random() < 0.02 else action
        return self.env.step(self.last)


class Rerolled(gym.Wrapper):
    """Prefers starts in the top rows. Every start that it gives is one that the model allows."""

    def reset(self, *, seed=None, options=None):
        observation, info = self.env.reset(seed=seed)
        return (observation, info) if observation < 300 else self.env.reset()


class Impatient(gym.Wrapper):
    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.env.reset(seed=seed)

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.steps += 1
        return observation, reward, terminated, truncated or self.steps == 40, info


class EndsOnPenalty(gym.Wrapper):
    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated or reward == -100, truncated, info


class NoCentre(gym.Wrapper):
    def action_masks(self):
        return self.env.unwrapped.action_masks() & (np.arange(9) != 4)


class SecretlyFickle(TaxiEnv):
    def step(self, a):
        self.fickle_passenger = True
        try:
            return super().step(a)
        finally:
            self.fickle_passenger = False

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        self.fickle_step = self.np_random.random() < 0.3
        return result


class LessSlippery(FrozenLakeEnv):
    def step(self, a):
        if self.np_random.random() > 0.1:
            return super().step(a)
        _, self.s, reward, terminated = self.P[self.s][a][1]
        return self.s, reward, terminated, False, {}


def richer_goal(env_id, goal):
    return wrappers.TransformReward(gym.make(env_id), lambda reward: reward + (reward == goal))


WRONG = {
    "fickle": lambda: gym.make("Taxi-v4", fickle_passenger=True),
    "subclass with hidden state": SecretlyFickle,
    "subclass with other odds": LessSlippery,
    "taxi's goal": lambda: richer_goal("Taxi-v4", 20),
    "far slippery goal": lambda: richer_goal("FrozenLake8x8-v1", 1),
    "mastermind's goal": lambda: wrappers.ClipReward(gym.make("sverl/Mastermind-v0", length=4, guesses=6), -1, 1),
    "sticky": lambda: Sticky(gym.make("FrozenLake-v1")),
    "remapped": lambda: wrappers.TransformAction(gym.make("FrozenLake-v1"), lambda a: (a + 1) % 4, None),
    "merged observations": lambda: wrappers.TransformObservation(gym.make("FrozenLake-v1"), lambda s: s // 2, None),
    "stacked": lambda: wrappers.FrameStackObservation(gym.make("sverl/GridworldB-v0"), 2),
    "delayed": lambda: wrappers.DelayObservation(gym.make("sverl/GridworldB-v0"), 1),
    "timed": lambda: wrappers.TimeAwareObservation(gym.make("FrozenLake-v1")),
    "starts": lambda: Rerolled(gym.make("Taxi-v4")),
    "truncation": lambda: Impatient(gym.make("FrozenLake-v1")),
    "termination": lambda: EndsOnPenalty(gym.make("CliffWalking-v1")),
    "masks": lambda: NoCentre(gym.make("sverl/TicTacToe-v0")),
    "no model": lambda: gym.make("Blackjack-v1"),
    "huge": lambda: gym.make("sverl/Minesweeper-v0", height=9, width=9, mines=10),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_model_that_the_env_does_not_follow_is_refused(name):
    with pytest.raises(ModelError) as error:
        model_of(WRONG[name]())
    assert "raised" not in str(error.value)


RIGHT = {
    "rainy": (lambda: gym.make("Taxi-v4", is_rainy=True), 400),
    "cliff": (lambda: gym.make("CliffWalkingSlippery-v1"), 37),
    "lake": (lambda: gym.make("FrozenLake8x8-v1"), 53),
    "tic-tac-toe": (lambda: gym.make("sverl/TicTacToe-v0"), 1500),
    "mastermind": (lambda: gym.make("sverl/Mastermind-v0"), 9),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_model_passes_the_long_check_which_expands_all_of_it(name):
    make, n_states = RIGHT[name]
    assert len(model_of(gym.Wrapper(make()))) == n_states


@pytest.mark.parametrize("env", [sverl_envs.Minesweeper(2, 4, 2), sverl_envs.Mastermind(3, 3, 2)])
def test_simulators_with_hidden_state_follow_their_models(env):
    assert model_of(gym.Wrapper(env)).hidden_state


def test_one_hot_observations_keep_exact_mode():
    plain = gym.make("FrozenLake-v1")
    one_hot = wrappers.FlattenObservation(gym.make("FrozenLake-v1"))
    whole = explain(solver_for(OptimalAgent(plain, 0.99), plain), [2, 1])
    cells = explain(solver_for(OptimalAgent(one_hot, 0.99), one_hot), np.eye(16)[9])
    assert [*cells.base, *cells.full] == pytest.approx([*whole.base, *whole.full])
    assert whole.full > whole.base


class MaskedTaxi(gym.Wrapper):
    def action_masks(self):
        return self.unwrapped.action_mask(self.unwrapped.s)


def test_a_table_takes_its_masks_from_a_wrapper():
    model = model_of(MaskedTaxi(gym.make("Taxi-v4")))
    assert model.masks[model.find(np.array([0, 0, 0, 1]))].tolist() == [1, 0, 1, 0, 1, 0]


def test_probabilities_that_do_not_sum_to_one_are_refused():
    env = FrozenLakeEnv()
    env.P[0] = {action: outcomes[:2] for action, outcomes in env.P[0].items()}
    with pytest.raises(ModelError, match=r"sum to 0\.66"):
        model_of(env)
