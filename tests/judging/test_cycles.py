"""Envs whose episodes depend on earlier ones."""

import sqlite3
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest

import sverl_gym as sv
from tests.toys import Signals, assert_near, sign

QUIET = {"seed": 0, "n_jobs": 1, "progress": False}
QUICK = QUIET | {"n_states": 1600}


class Calendar(Signals):
    """The first reading pays in January and February, and the second in the rest of the year."""

    day = -1

    def reset(self, *, seed=None, options=None):
        self.day = (self.day + 1) % 365
        return super().reset(seed=seed)

    def step(self, action):
        paying = int(self.day >= 59)
        right = action[paying] == (self.state[paying] > 0)
        return *super().step(0)[:1], float(right), False, self.t >= self.steps, {}


def test_episodes_are_drawn_from_the_whole_of_a_cycle():
    env = Calendar(width=2, steps=4)
    env.action_space = gym.spaces.MultiDiscrete([2, 2])
    result = sv.explain(lambda seen: (seen > 0).astype(int), env, start="initial", budget=20_000, **QUICK)
    assert_near(result, [2 * 59 / 365, 2 * 306 / 365], full=4)
    assert result.stderr.max() < 0.06 and "cycle of 365" in result.notes[0]


def test_a_cycle_that_a_seed_rewinds_is_followed_as_evaluate_policy_follows_it():
    class Rewound(Signals):
        def reset(self, *, seed=None, options=None):
            self.day = 0 if seed is not None else (self.day + 1) % 10
            return super().reset(seed=seed)

        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, reward * self.day, *rest

    for env, options in ((Rewound(), {}), (Rewound, {"max_envs": 1})):
        evaluation = sv.Explainer(sign, env, conditional="marginal", **QUICK, **options).evaluate(budget=3000)
        assert abs(evaluation.mean - 5 * 4.5) < 4.5 * evaluation.stderr < 6


@pytest.mark.parametrize("holds", [None, "connection"])
def test_a_pointer_that_moves_with_the_steps_is_followed_in_an_env_that_never_repeats(holds):
    class Feed(Signals):
        """It reads on through a series, whose second half pays three times as much. Episodes differ in length."""

        def __init__(self):
            super().__init__(2)
            self.feed = SimpleNamespace(pointer=0)

        def noise(self, size):
            return np.random.default_rng().standard_normal(size)

        def step(self, action):
            observation, reward, *_ = super().step(action)
            self.feed.pointer = (self.feed.pointer + 1) % 200
            return (
                observation,
                reward * (3 if self.feed.pointer >= 100 else 1),
                False,
                self.t >= 3 + (observation[1] > 0),
                {},
            )

    def make():
        env = Feed()
        env.held = holds and sqlite3.connect(":memory:")
        return env

    # An episode lasts 3 steps or, half of the time, 4. Each pays 2 on average.
    found = sv.Explainer(sign, make, **QUIET | {"n_states": 1000}).evaluate(budget=3000, tolerance=0)
    assert found.mean == pytest.approx(7, abs=0.5)
