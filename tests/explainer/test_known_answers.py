"""Sampled answers that are known by construction."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sverl_gym as sv
from tests.toys import Balancer, Signals, SignReader, assert_near

QUICK = {"seed": 0, "n_jobs": 1, "progress": False, "n_states": 8_000}
STATE = [1.0, -0.5, 7.0]
# Signals counts its own five steps, so from a typical moment of an episode three are left.


@pytest.fixture(scope="module")
def explainer():
    return sv.Explainer(SignReader(), Signals(constants=1), **QUICK)


@pytest.mark.parametrize(("scope", "blind_steps"), [("local", 1), (1, 1), (3, 3), ("global", 5)])
def test_each_blind_step_costs_half_a_point(explainer, scope, blind_steps):
    result = explainer.explain(STATE, scope=scope, budget=20_000)
    assert_near(result, [blind_steps / 2, 0, 0], base=5 - blind_steps / 2, full=5)
    assert result.stderr.max() < 0.1
    assert result.values[2] == result.stderr[2] == 0


@pytest.mark.parametrize("estimator", ["auto", "enumerate", "permutation", "regression"])
def test_every_estimator_finds_the_overall_values(explainer, estimator):
    assert_near(explainer.explain(estimator=estimator, budget=10_000), [1.5, 0, 0], base=1.5, full=3)


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.integers(1_500, 8_000), st.sampled_from(["local", "global", 2]), st.booleans())
def test_the_budget_is_kept(explainer, budget, scope, effects):
    assert 0 < explainer.explain(STATE, scope=scope, budget=budget, effects=effects).cost["env_steps"] <= budget


def test_replayed_steps_count_against_the_budget():
    steps = []

    class Counted(gym.Wrapper):
        def step(self, action):
            steps.append(action)
            return super().step(action)

    env = sv.Recorder(Counted(gym.make("LunarLander-v3", max_episode_steps=40)))
    env.reset(seed=0)
    observation = [env.step(0)[0] for _ in range(20)][-1]
    explainer = sv.Explainer(lambda seen: int(seen[3] < -0.5) * 2, env, **QUICK | {"n_states": 1_000})
    explainer.explain(observation, scope=2, budget=6_000)
    steps.clear()
    cost = explainer.explain(observation, budget=8_000).cost["env_steps"]
    assert cost <= 8_000
    assert len(steps) == cost + 20  # one more replay checks the recording before any rollout


def test_many_states_at_once(explainer):
    result = explainer.explain_many([STATE, [-1, 0, 7]], kind="policy")
    assert result.values.shape == (2, 3, 2)
    assert_near(result[0], [[-0.5, 0.5], [0, 0], [0, 0]])
    assert_near(result[1], [[0.5, -0.5], [0, 0], [0, 0]])
    assert list(result.action) == [1, 0]


def test_an_agent_without_a_critic_is_valued_by_its_returns():
    explainer = sv.Explainer(
        SignReader(), gym.wrappers.TimeLimit(Signals(steps=np.inf, constants=1), 5), **QUICK | {"n_states": 4000}
    )
    value = explainer.explain(STATE, kind="value")
    assert_near(value, [0, 0, 0], base=5, full=5, slack=1e-6)
    assert_near(explainer.explain(STATE, kind="q"), [[-0.5, 0.5], [0, 0], [0, 0]], full=[4, 5], slack=0.03)


def test_twin_sensors_share_the_credit_and_stand_in_for_each_other():
    result = sv.explain(SignReader(), Signals(copies=1), effects=True, budget=40_000, **QUICK)
    assert_near(result, [0.75, 0.75, 0], slack=0.036)
    assert result.effects.loss_alone == pytest.approx([0, 0, 0], abs=0.15)
    assert result.effects.gain_alone == pytest.approx([1.5, 1.5, 0], abs=0.18)
    assert result.pairs()[0].relation == "redundant"


def test_a_group_is_one_player():
    result = sv.explain(
        SignReader(), Signals(copies=1), features={"twins": [0, 1], "other": [2]}, budget=15_000, **QUICK
    )
    assert result.feature_names == ("twins", "other")
    assert_near(result, [1.5, 0])


def test_the_surrogate_serves_performance_and_policy():
    explainer = sv.Explainer(SignReader(), Signals(width=2), conditional="surrogate", **QUICK | {"n_states": 3_000})
    assert explainer.explain([1, 0], kind="policy").values[:, 1] == pytest.approx([0.5, 0], abs=0.05)
    assert explainer.explain(budget=10_000).values == pytest.approx([1.5, 0], abs=0.15)


class Untouchable(Signals):
    def reset(self, **_):
        raise AssertionError("the env was used")

    step = reset


def test_logged_states_need_no_simulator():
    states = pd.DataFrame({"b": [5.0, 6, 7, 8], "a": [1.0, 1, 1, -1]})
    options = {"states": states, "features": ["a", "b"], "conditional": "marginal"}
    result = sv.explain(SignReader(), Untouchable(width=2), [2, 0], kind="policy", **options)
    np.testing.assert_allclose(result.values, [[-0.25, 0.25], [0, 0]], atol=1e-12)
    assert not result.stderr.any()
    with pytest.raises(sv.InputError, match="no critic"):
        sv.explain(SignReader(), Untouchable(width=2), [2, 0], kind="value", **options)


def test_cartpole_needs_its_pole():
    result = sv.explain(Balancer(), "CartPole-v1", seed=0, n_jobs=1, n_states=32_000, tolerance=0.05)
    assert set(np.argsort(result.values)[-2:]) == {2, 3}
    assert result.full_value == 500
    assert result.diagnostics["outside_share"] > 0


def test_an_observation_is_valued_over_its_hidden_states_and_a_snapshot_is_not():
    env = gym.make("Blackjack-v1")
    explainer = sv.Explainer(lambda hand: int(hand[0] < 17), env, **QUICK | {"n_states": 32_000})
    result = explainer.explain((18, 10, 0), budget=8_000)
    assert abs(result.full_value + 0.24) < 4.5 * result.full_stderr + 0.01  # the known value of sticking on 18
    assert result.full_stderr < 0.05
    env.reset(seed=0)
    env.unwrapped.player, env.unwrapped.dealer = [10, 8], [10, 7]
    assert explainer.explain(sv.snapshot(env, (18, 10, 0)), budget=1_000).full_value == 1


class Tent(gym.Env):
    """Chaotic: the smallest change of action changes every later reward."""

    observation_space, action_space = gym.spaces.Box(0, 1, (2,), np.float64), gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.random(2)
        return self.state.copy(), {}

    def step(self, action):
        self.state = (3.7 * self.state + action[0]) % 1
        return self.state.copy(), self.state[0], False, False, {}


def test_chaos_is_not_credit():
    explainer = sv.Explainer(lambda seen: 0.1 * seen[:1], gym.wrappers.TimeLimit(Tent(), 50), **QUICK)
    first, second = (explainer.explain([0.3 + nudge, 0.6], budget=30_000) for nudge in (0, 1e-6))
    assert first.full_stderr > 0.05
    assert np.all(np.abs(first.values - second.values) < 4.5 * np.hypot(first.stderr, second.stderr))
    assert abs(first.full_value - second.full_value) < 4.5 * np.hypot(first.full_stderr, second.full_stderr)


def test_an_action_outside_the_box_reaches_the_env_as_it_is():
    env = gym.wrappers.TimeLimit(Tent(), 2)
    result = sv.explain(lambda seen: [1.25], env, [0.0, 0.0], budget=1_000, **QUICK | {"n_states": 500})
    assert result.full_value == pytest.approx(0.25 + (3.7 * 0.25 + 1.25) % 1, abs=1e-3)
