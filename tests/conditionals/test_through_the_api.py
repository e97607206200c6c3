import runpy
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import sverl_gym as sv
from sverl_envs import drawn_maze, linear_values
from sverl_envs.linear_control import LinearAgent

QUIET = {"seed": 0, "n_jobs": 1, "progress": False}


def test_a_two_faced_agent_fools_the_marginal_conditional_and_not_the_default():
    credit = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "off_the_data.py"))["credit"]
    fooled, default = credit("marginal"), credit("auto")
    assert fooled["has_landline"] > 2 * fooled["group"]
    assert default.pop("group") == pytest.approx(0.5, abs=0.03)
    assert max(map(abs, default.values())) < 0.02


@pytest.mark.parametrize(("conditional", "expected"), [("auto", [0.6, 0.4]), ("marginal", [1, 0])])
def test_an_unused_feature_earns_credit_for_what_it_tells(conditional, expected):
    class TwoSensors(gym.Env):
        observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
        action_space = gym.spaces.Box(-10, 10, (1,), np.float32)

    states = np.random.default_rng(0).multivariate_normal([0, 0], [[1, 0.8], [0.8, 1]], 10_000)
    result = sv.explain(
        lambda s: s[:1], TwoSensors(), [1, 1], kind="policy", states=states, conditional=conditional, **QUIET
    )
    np.testing.assert_allclose(result.values[:, 0], expected, atol=0.05)


def test_a_third_of_the_default_states_come_within_five_percent_on_warped_linear_control():
    env = gym.make("sverl/LinearControl-v0", n_features=8, warped=True)
    state = env.reset(seed=0)[0]
    values = sv.explain(LinearAgent(8, warped=True), env, state, kind="policy", n_states=64_000, **QUIET).values
    truth = linear_values.policy_values(state, warped=True)
    assert np.linalg.norm(values - truth) < 0.05 * np.linalg.norm(truth)


def test_half_of_the_default_states_come_within_ten_percent_on_the_drawn_maze():
    env = gym.make("sverl/DrawnMaze-v0")
    picture = env.reset(seed=0)[0]
    values = sv.explain(drawn_maze.MazeAgent(), env, picture, kind="policy", n_states=16_000, **QUIET).values
    truth = drawn_maze.policy_values(picture[None])[0]
    assert np.linalg.norm(values - truth) < 0.1 * np.linalg.norm(truth)
