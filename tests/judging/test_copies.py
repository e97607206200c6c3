"""Envs that are hard to copy, and originals that must stay untouched."""

import os

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.box2d.lunar_lander import LunarLander
from gymnasium.envs.mujoco.inverted_pendulum_v5 import InvertedPendulumEnv
from gymnasium.wrappers import TimeLimit
from sb3_contrib.common.wrappers import TimeFeatureWrapper
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import sverl_gym as sv
from tests.toys import Signals, assert_near, plain_return, sign

QUIET = {"seed": 0, "n_jobs": 1, "progress": False}
QUICK = QUIET | {"n_states": 1600}


class KeptViews(InvertedPendulumEnv):
    def __init__(self):
        super().__init__()
        self.positions, self.speeds = self.data.qpos, self.data.qvel[:]

    def _get_obs(self):
        return np.r_[self.positions, self.speeds]


def test_views_into_mujoco_stay_views():
    def agent(seen):
        return np.clip([seen @ [0.3, 5, 0.5, 0.7]], -3, 3)

    report = sv.check(agent, TimeLimit(KeptViews(), 60), **QUIET)
    assert (report.mean_return, report.restore) == (plain_return(agent, TimeLimit(KeptViews(), 60), 2), "copy")


def test_a_box2d_world_keeps_its_gravity():
    def light():
        env = gym.make("BipedalWalker-v3", max_episode_steps=60)
        env.unwrapped.world.gravity = (0, -0.5)
        return env

    def limp(seen):
        return np.zeros(4, "f")

    assert sv.check(limp, light(), **QUIET).mean_return == pytest.approx(plain_return(limp, light(), 8), abs=1)


def test_a_subclass_of_a_box2d_env_is_built_with_its_own_arguments():
    class Moon(LunarLander):
        def __init__(self):
            super().__init__(gravity=-1.6)

    report = sv.check(lambda seen: 0, TimeLimit(Moon(), 30), **QUIET)
    assert abs(report.mean_return - plain_return(lambda seen: 0, TimeLimit(Moon(), 30), 100)) < 5 * report.return_stderr


def test_a_space_written_onto_monitor_survives():
    stack = make_vec_env("CartPole-v1", wrapper_class=TimeFeatureWrapper)
    masked = sv.Explainer(lambda seen: 0, stack, conditional="marginal", **QUICK).masked_env("pole_angle")
    assert masked.reset(seed=0)[0].shape == masked.observation_space.shape == (5,)


def test_a_vec_env_wrapper_that_we_misread_is_caught():
    class Doubled(VecNormalize):
        def normalize_obs(self, observation):
            return 2 * super().normalize_obs(observation)

    with pytest.raises(sv.RestoreError, match=r"obs_0 was .* at step 0, where the plain loop had"):
        sv.check(sign, Doubled(DummyVecEnv([Signals]), training=False), **QUIET)


def test_the_callers_env_agent_and_log_are_untouched(tmp_path):
    class Logged(Signals):
        def step(self, action):
            print(action, file=self.log, flush=True)
            return super().step(action)

    calls, env = [], Logged()
    with open(tmp_path / "log", "w") as env.log:
        env.reset(seed=1)
        before = env.state.copy(), env.np_random.bit_generator.state
        sv.check(lambda seen: calls.append(seen) or 0, env, **QUIET)
    assert (calls, env.t, (tmp_path / "log").read_text()) == ([], 0, "")
    assert np.array_equal(env.state, before[0]) and env.np_random.bit_generator.state == before[1]


def test_without_fork_the_report_says_what_the_judge_was(monkeypatch):
    monkeypatch.delattr(os, "fork")
    assert "copies, as the originals cannot be forked" in sv.check(sign, Signals(), **QUIET).findings["Plain loop"]
    assert "a new env from the function" in sv.check(sign, Signals, **QUIET).findings["Plain loop"]


def test_an_env_that_draws_from_its_unseeded_space():
    class Sampled(Signals):
        def noise(self, size):
            return self.observation_space.sample()

    assert_near(sv.explain(sign, Sampled(), start="initial", budget=6000, **QUICK), [2.5, 0, 0], full=5)


def test_an_env_whose_copies_come_apart_is_built_anew():
    class Aliased(Signals):
        def __init__(self):
            super().__init__()
            self.buffer = bytearray(12)
            self.written, self.read = np.frombuffer(self.buffer, "f"), np.frombuffer(self.buffer, "f")

        def noise(self, size):
            self.written[:] = super().noise(size)
            return self.read

    assert_near(sv.explain(sign, Aliased(), start="initial", budget=6000, **QUICK), [2.5, 0, 0], full=5)
