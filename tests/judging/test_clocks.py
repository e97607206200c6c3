"""Time limits, and the counts of steps that envs keep themselves."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import TimeLimit

import sverl_gym as sv
from tests.toys import Signals, assert_near, sign

QUIET = {"seed": 0, "n_jobs": 1, "progress": False}
QUICK = QUIET | {"n_states": 1600}


def test_a_counter_that_sets_the_reward_is_never_rewound():
    class RushHour(Signals):
        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, 10 * reward * (7 <= self.t <= 10), *rest

    env = TimeLimit(RushHour(steps=np.inf), 20)
    left = np.mean([10 * sum(7 <= step + 1 <= 10 for step in range(first, first + 20)) for first in range(20)])
    assert_near(sv.explain(sign, env, budget=30_000, **QUICK), [left / 2, 0, 0], full=left)
    with pytest.raises(sv.RestoreError, match="Recorder"):
        sv.explain(sign, env, [1, 0, 0], **QUICK)


def test_a_time_limit_under_action_repeat_counts_the_steps_that_it_sees():
    class Thrice(gym.Wrapper):
        def step(self, action):
            steps = [self.env.step(action) for _ in range(3)]
            return steps[-1][0], 3.0, *steps[-1][2:]

    env = Thrice(TimeLimit(Signals(steps=np.inf), 12))
    assert sv.explain(sign, env, budget=3000, **QUICK).full_value == 12


def test_a_restarted_time_limit_does_not_run_off_the_end_of_a_series():
    class Prices(Signals):
        series = np.random.default_rng(0).standard_normal((5000, 3))

        def reset(self, *, seed=None, options=None):
            gym.Env.reset(self, seed=seed)
            self.first = len(self.series) - 11 if self.np_random.random() < 0.02 else 0
            return super().reset()

        def noise(self, size):
            return self.series[self.first + self.t]

    assert 5 < sv.explain(sign, TimeLimit(Prices(steps=np.inf), 10), budget=20_000, **QUICK).full_value <= 10


def test_steps_that_a_reset_takes_count_against_a_whole_episode():
    class WarmUp(gym.Wrapper):
        def reset(self, **options):
            self.env.reset(**options)
            return [self.env.step(0)[0] for _ in range(3)][-1], {}

    assert sv.Explainer(sign, WarmUp(TimeLimit(Signals(steps=np.inf), 10)), **QUICK).evaluate(budget=1000).mean == 7
