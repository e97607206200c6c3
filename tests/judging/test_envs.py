"""Envs as users write them. Each right value comes from a plain loop or a closed form."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import TimeLimit
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import sverl_gym as sv
from tests.toys import Balancer, Signals, SignReader, assert_near, plain_return, sign

QUIET = {"seed": 0, "n_jobs": 1, "progress": False}
QUICK = QUIET | {"n_states": 1600}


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
