import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.evaluation import evaluate_policy

import sverl_agents
import sverl_gym as sv
from tests.toys import Signals, SignReader

QUICK = {"seed": 0, "n_jobs": 1, "progress": False}


def test_evaluate_and_the_masked_env_agree_under_evaluate_policy():
    agent = sverl_agents.cartpole_ppo()
    explainer = sv.Explainer(agent, gym.make("CartPole-v1", max_episode_steps=100), n_states=16_000, **QUICK)
    hidden = ["pole_angle", "pole_angular_velocity"]
    measured = explainer.evaluate(hidden, tolerance=0.03)
    returns, _ = evaluate_policy(agent, explainer.masked_env(hidden), 40, return_episode_rewards=True, warn=False)
    assert measured.mean < 90
    assert abs(measured.mean - np.mean(returns)) < 4 * np.hypot(measured.stderr, np.std(returns) / np.sqrt(40))
    whole = explainer.evaluate(budget=50_000)
    assert (whole.mean, whole.stderr) == (100, 0)


@pytest.mark.parametrize("width", [3, 7])
def test_twin_sensors_are_not_both_dropped(width):
    explainer = sv.Explainer(SignReader(), Signals(width, copies=1), n_states=8_000, **QUICK)
    selection = explainer.select_features(keep=0.9, episodes=32)
    assert selection.kept in {explainer.feature_names[:1], explainer.feature_names[1:2]}
    assert selection.mean >= selection.target
    assert [len(point.kept) for point in selection.curve] == list(range(width + 1))


def test_exact_selection_and_evaluation():
    env = gym.make("sverl/GridworldB-v0")
    explainer = sv.Explainer(sverl_agents.OptimalAgent(env), env, gamma=0.5)
    assert (explainer.evaluate().mean, explainer.evaluate().method) == (pytest.approx(6.5), "exact")
    assert explainer.select_features(keep=1).kept == ("x",)
    masked = explainer.masked_env("y")
    observation, info = masked.reset(seed=0)
    assert observation[0] == info["true_observation"][0]


@pytest.mark.parametrize("source", ["agent", "states"])
def test_the_wrapper_redraws_hidden_features_and_leaves_the_rest(source):
    given = {"agent": SignReader(), "n_states": 2_000} if source == "agent" else {"states": Signals().noise((2_000, 3))}
    env = sv.MaskFeatures(Signals(steps=300), [0], **given, **QUICK)

    def episode():
        env.reset(seed=1)
        return np.array([(seen, info["true_observation"]) for seen, *_, info in (env.step(0) for _ in range(300))])

    shown, true = episode().swapaxes(0, 1)
    assert np.array_equal(shown[:, 1:], true[:, 1:])
    assert abs(np.corrcoef(shown[:, 0], true[:, 0])[0, 1]) < 0.25
    assert shown[:, 0].std() == pytest.approx(1, abs=0.2)
    assert np.array_equal(episode()[:, 0], shown)
