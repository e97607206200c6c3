"""Envs as users write them. Each right value comes from a plain loop or a closed form."""

import os
import sqlite3
from types import SimpleNamespace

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
from tests.toys import Balancer, Signals, SignReader, assert_near, plain_return, sign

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


class Shop(gym.Env):
    """Any order costs a fee of 5."""

    observation_space, action_space = gym.spaces.Box(0, 99, (1,)), gym.spaces.Box(0, 50, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stock = 10.0
        return np.float32([self.stock]), {}

    def step(self, action):
        self.stock += action[0] - 2
        return np.float32([self.stock]), 2 - 5.0 * (action[0] > 0), False, False, {}


def test_an_order_of_zero_stays_zero():
    def agent(seen):
        return [20.0 if seen[0] < 3 else 0.0]

    assert sv.Explainer(agent, TimeLimit(Shop(), 12), **QUICK).evaluate().mean == plain_return(
        agent, TimeLimit(Shop(), 12), 1
    )


@pytest.mark.parametrize(("dtype", "offset"), [(np.int32, 0), (np.float32, 1.7e9)])
def test_readings_are_not_cast_to_the_spaces_type(dtype, offset):
    env = gym.wrappers.TransformObservation(
        Signals(), lambda seen: seen.astype(float) + offset, gym.spaces.Box(-2e9, 2e9, (3,), dtype)
    )
    result = sv.explain(lambda seen: int(seen[0] > offset), env, start="initial", budget=6000, **QUICK)
    assert_near(result, [2.5, 0, 0], full=5)


def test_a_clipped_reading_does_not_place_the_env():
    stack = VecNormalize(DummyVecEnv([lambda: gym.make("CartPole-v1")]), training=False)
    stack.obs_rms.var[:] = 0.01
    with pytest.raises(sv.RestoreError, match="does not determine the state"):
        sv.explain(Balancer(), stack, stack.normalize_obs(np.float32([2.3, 0, 0, 0])), **QUICK)

    class Gauge(Signals):
        def _draw(self):
            self.state = 0.99 * getattr(self, "state", 0) * (self.t > 0) + self.noise(3).astype("f") / 99
            return self.state.clip(-1, 1)

    env = Gauge()
    env.observation_space = gym.spaces.Box(-1, 1, (3,))
    explainer = sv.Explainer(sign, env, **QUICK)
    assert explainer.explain([0.5, 0, 0], budget=2000).full_value == 5
    with pytest.raises(sv.RestoreError, match="does not determine the state"):
        explainer.explain([1, 0, 0])


@pytest.mark.parametrize("name", ["CartPoleEnv", "PendulumEnv", "TaxiEnv"])
def test_a_class_named_like_one_of_gymnasiums_gets_none_of_its_rules(name):
    result = sv.explain(sign, type(name, (Signals,), {})(), [30, 1, 1], budget=2000, **QUICK)
    assert_near(result, [0.5, 0, 0], full=5)


class Cards(gym.Env):
    """One of three prizes is off limits, which the observation does not show. Taking it is an error."""

    observation_space, action_space = gym.spaces.Box(0, 1, (3,)), gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.prizes, self.legal = self.np_random.random(3).astype("f"), np.arange(3) != self.np_random.integers(3)
        return self.prizes.copy(), {}

    def action_masks(self):
        return self.legal

    def step(self, action):
        if not self.legal[action]:
            raise ValueError("illegal move")
        return self.prizes.copy(), float(self.prizes[action]), True, False, {}


class Greedy:
    def predict(self, seen, action_masks):
        return np.where(action_masks, seen, -1).argmax(axis=-1), None


def test_a_bare_state_whose_mask_is_unknown_is_refused_and_a_recorded_one_has_its_own():
    env = sv.Recorder(Cards())
    explainer = sv.Explainer(Greedy(), env, **QUICK)
    with pytest.raises(sv.RestoreError, match="which actions are legal"):
        explainer.explain([0.1, 0.2, 0.3], kind="policy")
    for seed in range(3):
        result = explainer.explain(env.reset(seed=seed)[0], kind="policy", budget=2000)
        assert result.full_value[~env.unwrapped.legal].sum() == 0
        assert result.action == Greedy().predict(env.unwrapped.prizes, env.unwrapped.legal)[0]
    assert explainer.explain(budget=4000).diagnostics["outside_share"] < 0.1


def test_random_probes_may_be_rejected():
    class Unannounced(Signals):
        def step(self, action):
            if action != (self.state[0] > 0):
                raise ValueError("illegal move")
            return super().step(action)

        def noise(self, size):
            return self.np_random.integers(2, size=size) - 0.5

    assert_near(
        sv.explain(sign, Unannounced(), [0.5] * 3, kind="policy", **QUICK).for_action(), [0.5, 0, 0], slack=0.02
    )


def test_masks_that_the_agent_ignores_and_the_env_does_not_enforce_are_left_out():
    env = Signals()
    env.action_masks = lambda: [True, False]
    assert sv.Explainer(sign, env, **QUICK).evaluate(budget=1000).mean == 5


class RareCrash(Signals):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, -100.0 * (not reward and self.np_random.random() < self.chance), *rest


def test_seeing_no_difference_in_a_random_env_is_no_reason_to_stop():
    env = RareCrash(steps=1)
    env.chance = 0.002
    result = sv.explain(sign, env, [1, 0, 0], budget=12_000, **QUICK)
    assert_near(result, [0.1, 0, 0])
    env.chance = 1e-9
    result = sv.explain(sign, env, [1, 0, 0], budget=4000, **QUICK)
    assert result.cost["env_steps"] > 3000 and not result.diagnostics["converged"]
    assert "unknown" in str(result) and "rarer than 1 in" in " ".join(str(result).split())


def test_the_text_names_constant_features_and_the_whole_episodes_return():
    text = " ".join(str(sv.explain(SignReader(), Signals(constants=1), budget=2000, **QUICK)).split())
    assert "Constant: obs_2: given 0" in text and "typical moment of an episode. A whole episode earns 5" in text


def test_a_saved_explainer_is_refused_on_an_env_that_differs_late(tmp_path):
    class Converging(Signals):
        def noise(self, size):
            return super().noise(size)[[0, 0, 2] if self.t >= self.joined else [0, 1, 2]]

    one, other = Converging(steps=30), Converging(steps=30)
    one.joined, other.joined = 99, 12
    sv.Explainer(sign, one, **QUICK).save(tmp_path / "fit")
    sv.Explainer.load(tmp_path / "fit", sign, one)
    with pytest.raises(sv.InputError, match="another env"):
        sv.Explainer.load(tmp_path / "fit", sign, other)


def unmakeable():
    raise AssertionError


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (gym.wrappers.TransformReward(Signals(), lambda reward: np.array([reward, 1])), "one number a step"),
        (unmakeable, "an assert in unmakeable, line"),
        (Signals(width=2000), "2,000 features"),
        (gym.wrappers.TransformAction(Signals(), int, gym.spaces.Discrete(100_000)), "100,000 actions"),
    ],
)
def test_what_cannot_be_explained_is_named(env, message):
    with pytest.raises(sv.SverlError, match=message):
        sv.explain(sign, env, **QUIET)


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


def test_steps_that_a_reset_takes_count_against_a_whole_episode():
    class WarmUp(gym.Wrapper):
        def reset(self, **options):
            self.env.reset(**options)
            return [self.env.step(0)[0] for _ in range(3)][-1], {}

    assert sv.Explainer(sign, WarmUp(TimeLimit(Signals(steps=np.inf), 10)), **QUICK).evaluate(budget=1000).mean == 7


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
