"""Vector envs, and simulators of which few can exist, against closed forms."""

import sqlite3

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TimeLimit
from gymnasium.wrappers.vector import TransformReward

import sverl_gym as sv
from tests.toys import Balancer, Signals, SignReader, assert_near

QUICK = {"seed": 0, "n_jobs": 1, "progress": False, "n_states": 1600}


class BatchedSignals(gym.vector.VectorEnv):
    """`Signals(width=2)` for many lanes at once. Each step may also end a lane's episode, one time in five."""

    def __init__(self, lanes, mode):
        self.num_envs, self.metadata = lanes, {"autoreset_mode": mode}
        self.single_observation_space, self.single_action_space = Signals(2).observation_space, gym.spaces.Discrete(2)
        self.observation_space = gym.vector.utils.batch_space(self.single_observation_space, lanes)
        self.action_space = gym.vector.utils.batch_space(self.single_action_space, lanes)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if options:
            self.over[options["reset_mask"]] = False
            return self.seen.copy(), {}
        self.over = np.zeros(self.num_envs, bool)
        return self.deal(), {}

    def deal(self):
        self.seen = self.np_random.standard_normal((self.num_envs, 2)).astype("f")
        return self.seen.copy()

    def step(self, actions):
        mode = self.metadata["autoreset_mode"]
        assert not (mode is AutoresetMode.DISABLED and self.over.any())
        playing = ~self.over | (mode is AutoresetMode.SAME_STEP)
        rewards = playing * (actions == (self.seen[:, 0] > 0)) * 1.0
        self.over = playing & (self.np_random.random(self.num_envs) < 0.2)
        return self.deal(), rewards, self.over.copy(), np.zeros(self.num_envs, bool), {}


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_natively_batched_env_in_each_autoreset_mode(mode):
    explainer = sv.Explainer(SignReader(), BatchedSignals(48, mode), **QUICK)
    for start in ("initial", "occupancy"):
        assert_near(explainer.explain(start=start, budget=10_000), [2.5, 0], full=5)
    assert_near(explainer.explain([1, 0], kind="policy").for_action(), [0.5, 0])


def limited(steps=5):
    return TimeLimit(Signals(steps=np.inf), steps)


@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
@pytest.mark.parametrize("wrapped", [False, True])
def test_sync_and_async_envs_restart_their_time_limits_and_keep_their_wrappers(kind, wrapped):
    vector = kind([limited] * 2, autoreset_mode=AutoresetMode.DISABLED)
    env = TransformReward(vector, lambda rewards: 2 * rewards) if wrapped else vector
    try:
        env.reset(seed=0)
        assert_near(
            sv.explain(SignReader(), env, budget=4000, **QUICK), [2.5 * (1 + wrapped), 0, 0], full=5 * (1 + wrapped)
        )
        assert not env.step(np.zeros(2, int))[3].any()
    finally:
        env.close()


def test_a_vector_env_of_unlike_envs_is_explained_as_a_whole():
    env = SyncVectorEnv([lambda: limited(2), lambda: limited(8)])
    evaluation = sv.Explainer(SignReader(), env, **QUICK).evaluate(budget=4000)
    assert evaluation.mean == pytest.approx(5, abs=0.2)


def test_gymnasiums_vector_cartpole_agrees_with_single_ones():
    envs = gym.make("CartPole-v1", max_episode_steps=60), gym.make_vec("CartPole-v1", 128, max_episode_steps=60)
    one, other = (sv.explain(Balancer(), env, conditional="marginal", budget=80_000, **QUICK) for env in envs)
    assert one.feature_names == other.feature_names and one.full_value == other.full_value == 60
    assert np.all(np.abs(one.values - other.values) < 4.5 * np.hypot(one.stderr, other.stderr))


class Licensed(Signals):
    """It holds a connection, and counts how many of its kind are open."""

    open, most = 0, 0

    def __init__(self):
        super().__init__()
        self.connection = sqlite3.connect(":memory:")
        Licensed.open += 1
        Licensed.most = max(Licensed.most, Licensed.open)

    def step(self, action):
        self.connection.execute("select 1")
        return super().step(action)

    def close(self):
        self.connection.close()
        Licensed.open -= 1


@pytest.mark.parametrize("max_envs", [1, 3, None])
def test_no_more_than_max_envs_are_open_and_all_are_closed(max_envs):
    Licensed.open = Licensed.most = 0
    explainer = sv.Explainer(SignReader(), Licensed, max_envs=max_envs, **QUICK | {"n_states": 800})
    assert_near(explainer.explain(budget=4000), [1.5, 0, 0], full=3)
    assert Licensed.open == 0
    evaluation = explainer.evaluate("obs_0", budget=2000)
    assert abs(evaluation.mean - 2.5) < 4.5 * evaluation.stderr
    assert_near(explainer.explain([1, 0, 0], kind="policy").for_action(), [0.5, 0, 0])
    assert Licensed.open == 0 and Licensed.most <= (max_envs or 600)
