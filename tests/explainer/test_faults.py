"""Bad input gets a clear error before the long work."""

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import sverl_gym as sv
from tests.toys import Balancer, Signals, SignReader

UPRIGHT = [0.0, 0.0, 0.01, 0.0]


@pytest.fixture
def no_long_work(monkeypatch):
    monkeypatch.setattr("sverl_gym.explainer.fitting.fit_conditional", lambda *_, **__: pytest.fail("began to fit"))


@pytest.mark.parametrize(
    ("state", "options", "message"),
    [
        ([0.0, 0.0], {}, "shape"),
        ([0.0, np.nan, 0.0, 0.0], {}, "NaN"),
        ([0.0, 0.0, 0.5, 0.0], {}, "terminal"),
        ([0.0, 0.0, 0.5, 0.0], {"kind": "policy"}, "terminal"),
        ((np.zeros(4), {}), {}, "info"),
        (UPRIGHT, {"kind": "behaviour"}, "kind must be one of"),
        (UPRIGHT, {"scope": 0}, "scope"),
        (UPRIGHT, {"scope": "everywhere"}, "scope"),
        (UPRIGHT, {"start": "initial"}, "Leave out"),
        (UPRIGHT, {"budget": -5}, "budget"),
        (UPRIGHT, {"tolerance": "tight"}, "tolerance"),
        (UPRIGHT, {"gamma": 1.5}, "gamma"),
        (UPRIGHT, {"horizon": 2.5}, "horizon"),
        (UPRIGHT, {"seed": -1}, "seed"),
        (UPRIGHT, {"n_jobs": 0}, "n_jobs"),
        (UPRIGHT, {"conditional": "gauss"}, "conditional"),
        (UPRIGHT, {"estimater": "auto"}, "Did you mean 'estimator'"),
        (UPRIGHT, {"features": {"a": [0, 1], "b": [1, 2]}}, "'a'"),
        (UPRIGHT, {"n_states": 10**9}, "limit"),
        (UPRIGHT, {"method": "exact"}, "no transition model"),
    ],
)
def test_bad_arguments(state, options, message, no_long_work):
    with pytest.raises(sv.SverlError, match=message):
        sv.explain(Balancer(), "CartPole-v1", state, **options)


def test_a_misspelt_option_is_a_type_error_everywhere():
    with pytest.raises(TypeError):
        sv.explain(Balancer(), "CartPole-v1", budgte=5)
    with pytest.raises(TypeError):
        sv.Explainer(Balancer(), "CartPole-v1").explain(knid="policy")


@pytest.mark.parametrize(("env", "message"), [("CartPol-v1", "CartPole"), (Balancer(), "order of the arguments")])
def test_something_that_is_no_env(env, message):
    with pytest.raises(sv.InputError, match=message):
        sv.explain(Balancer(), env)


def test_unknown_hidden_features(no_long_work):
    explainer = sv.Explainer(Balancer(), "CartPole-v1")
    for call in (explainer.evaluate, explainer.masked_env):
        with pytest.raises(sv.InputError, match="pole_angle"):
            call(["pole_angel"])


def test_the_last_recorded_state_is_terminal(no_long_work):
    env = sv.Recorder(gym.make("LunarLander-v3"))
    (observation, _), over = env.reset(seed=0), False
    while not over:
        observation, _, over, _, _ = env.step(0)
    with pytest.raises(sv.InputError, match="terminal"):
        sv.explain(lambda seen: 0, env, observation)


def test_nan_rewards(no_long_work):
    with pytest.raises(sv.InputError, match="reward of NaN"):
        sv.explain(SignReader(), gym.wrappers.TransformReward(Signals(), lambda reward: np.nan))


def test_nan_actions(no_long_work):
    with pytest.raises(sv.InputError, match="NaN"):
        sv.explain(lambda seen: [np.nan], "Pendulum-v1")


def test_episodes_that_never_end(no_long_work, monkeypatch):
    monkeypatch.setattr("sverl_gym.judging.plain_loop.LONGEST_EPISODE", 2000)
    with pytest.raises(sv.EndlessError, match="TimeLimit"):
        sv.explain(lambda seen: 0, Signals(steps=np.inf), progress=False)


def test_a_budget_too_small_names_one_that_would_do():
    explainer = sv.Explainer(SignReader(), Signals(), n_states=1_000, seed=0)
    for scope in ("local", "global"):
        with pytest.raises(sv.InputError, match=r"budget=\d+") as caught:
            explainer.explain([1, 1, 1], scope=scope, budget=7)
        enough = int(str(caught.value).split("budget=")[1].split()[0].strip(".,"))
        assert explainer.explain([1, 1, 1], scope=scope, budget=enough).cost["env_steps"] <= enough


def test_an_agent_trained_under_vecnormalize_must_arrive_with_it():
    env = VecNormalize(DummyVecEnv([lambda: gym.make("Pendulum-v1")]))
    agent = PPO("MlpPolicy", env, n_steps=64, n_epochs=1, seed=0).learn(64)
    with pytest.raises(sv.InputError, match="VecNormalize"):
        sv.check(agent, "Pendulum-v1")
    state = env.reset()
    result = sv.explain(agent, env, state, kind="value", n_states=1_000, budget=500, seed=0)
    critic = agent.policy.predict_values(agent.policy.obs_to_tensor(state)[0]).item()
    assert result.full_value == pytest.approx(critic * np.sqrt(env.ret_rms.var), rel=1e-4)
    np.testing.assert_allclose(result.feature_values, env.get_original_obs()[0], atol=1e-5)


def test_a_state_may_be_typed_in_any_way():
    explainer = sv.Explainer(SignReader(), Signals(), n_states=1_000, seed=0)
    forms = ([0.1, 0.2, 0.3], (0.1, 0.2, 0.3), np.array([0.1, 0.2, 0.3]), np.float32([[0.1, 0.2, 0.3]]))
    assert len({explainer.explain(state, budget=1e3).values.tobytes() for state in forms}) == 1
