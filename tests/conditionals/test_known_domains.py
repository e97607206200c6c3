"""The closed forms are checked against plain simulation that shares no code with them."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from sverl_envs import drawn_maze, linear_values, shapes
from sverl_envs.linear_control import EFFORT, LinearAgent, Sensors, whole_plant
from sverl_gym.shapley import all_coalitions, exact_values


def visit(env, act, episodes):
    states, returns = [], np.zeros(episodes)
    for episode in range(episodes):
        observation, truncated = env.reset(seed=episode)[0], False
        while not truncated:
            states.append(observation)
            observation, reward, _, truncated, _ = env.step(act(observation))
            returns[episode] += reward
    return np.array(states), returns


def blind_returns(start, seen, blind, gamma, steps, rng):
    """Returns when hidden coordinates are drawn from the textbook Gaussian conditional."""
    plant, x, total = whole_plant(4), start, 0
    covariance, hidden = plant.stationary, ~seen
    slope = covariance[np.ix_(hidden, seen)] @ np.linalg.inv(covariance[np.ix_(seen, seen)])
    factor = np.linalg.cholesky(covariance[np.ix_(hidden, hidden)] - slope @ covariance[np.ix_(seen, hidden)])
    for step in range(steps):
        believed, luck = x.copy(), rng.standard_normal((2, *x.shape))
        if step < blind:
            believed[:, hidden] = x[:, seen] @ slope.T + luck[0][:, hidden] @ factor.T
        u = -believed @ plant.gain.T
        total -= gamma**step * ((x**2).sum(axis=1) + EFFORT * (u**2).sum(axis=1))
        x = x @ plant.dynamics.T + u @ plant.control.T + luck[1] @ plant.noise.T
    return total


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("LinearControl", {"n_features": 8, "warped": True}),
        ("DrawnMaze", {}),
        *(("Shapes", {"shape": s}) for s in shapes.SHAPES),
    ],
)
def test_envs_keep_gymnasiums_contract(name, arguments):
    check_env(gym.make(f"sverl/{name}-v0", **arguments).unwrapped, skip_render_check=True)


def test_linear_control_stays_in_its_stationary_gaussian_behind_the_warp():
    agent, plant = LinearAgent(8, warped=True), whole_plant(8)
    env = gym.make("sverl/LinearControl-v0", n_features=8, warped=True)
    states, returns = visit(env, lambda observation: agent.predict(observation)[0], 500)
    covariance = np.cov(Sensors(8, True).invert(states).T)
    assert np.linalg.norm(covariance - plant.stationary) < 0.08 * np.linalg.norm(plant.stationary)
    expected = -20 * np.trace((np.eye(8) + EFFORT * plant.gain.T @ plant.gain) @ plant.stationary)
    assert abs(returns.mean() - expected) < 4 * returns.std() / np.sqrt(len(returns))


def test_linear_control_starts_from_an_observation():
    env, x = gym.make("sverl/LinearControl-v0", warped=True), np.array([1.0, -2.0, 0.5, 0.0])
    env.reset(seed=0)
    env.unwrapped.start_from(Sensors(4, True).read(x))
    assert env.step(np.zeros(2, np.float32))[1] == pytest.approx(-5.25)


@pytest.mark.parametrize(("scope", "blind", "at_state"), [("global", 6, False), ("local", 1, True), (3, 3, True)])
def test_linear_performance_values_match_simulation(scope, blind, at_state):
    count, x = 10_000, np.array([1.0, -0.5, 0.8, 0.3])
    start = np.random.default_rng(0).multivariate_normal(np.zeros(4), whole_plant(4).stationary, count)
    start = np.tile(x, (count, 1)) if at_state else start
    table = [blind_returns(start, seen, blind, 0.9, 6, np.random.default_rng(1)) for seen in all_coalitions(4)]
    samples = exact_values(np.array(table))
    observation = Sensors(4, True).read(x) if at_state else None
    values = linear_values.performance_values(4, observation, warped=True, scope=scope, gamma=0.9, horizon=6)
    assert (np.abs(samples.mean(axis=1) - values) < 4 * samples.std(axis=1) / np.sqrt(count)).all()


def test_linear_policy_values_by_blocks_match_the_whole_game():
    plant, x = whole_plant(8), np.linspace(-1, 1, 8)
    covariance = plant.stationary
    table = [
        -plant.gain @ covariance[:, seen] @ np.linalg.solve(covariance[np.ix_(seen, seen)], x[seen])
        for seen in all_coalitions(8)
    ]
    values = linear_values.policy_values(Sensors(8, True).read(x), warped=True)
    np.testing.assert_allclose(values, exact_values(np.array(table)), atol=1e-5)


def test_linear_control_has_values_at_64_features_and_refuses_part_of_a_block():
    values = linear_values.performance_values(64)
    assert values.shape == (64,)
    np.testing.assert_allclose(values[:8], linear_values.performance_values(8))
    with pytest.raises(ValueError, match="multiple of 4"):
        gym.make("sverl/LinearControl-v0", n_features=6)


def test_checkers_values_match_a_calculation_by_hand():
    # The label is 0 for w < 0, and otherwise 1 or 2 in the ratio 2 to 1 by z.
    # A draw has the right label with chance 7/18 blind, 14/18 given w, 9/18 given z, and 1 given both.
    # The product of w, x and y is positive, so x and y together give w away.
    table = []
    for seen_w, seen_x, seen_y, seen_z in all_coalitions(4):
        table.append([[7, 9], [14, 18]][int(seen_w or (seen_x and seen_y))][int(seen_z)] / 18)
    np.testing.assert_allclose(shapes.global_values("checkers"), 10 * exact_values(np.array(table)[:, None])[:, 0])


@pytest.mark.parametrize("shape", shapes.SHAPES)
def test_shapes_policy_values_share_out_the_gap_to_the_mean_action(shape):
    agent = shapes.ShapesAgent(shape)
    env = gym.make("sverl/Shapes-v0", shape=shape)
    states, returns = visit(env, lambda observation: agent.action_probs(observation[None]).argmax(), 400)
    assert (returns == shapes.TIME_LIMIT).all()
    probabilities = agent.action_probs(states)
    totals = shapes.policy_values(shape, states[:5]).sum(axis=1)
    np.testing.assert_allclose(totals, probabilities[:5] - probabilities.mean(axis=0), atol=0.03)


def test_maze_values_match_play_with_everything_and_with_nothing_seen():
    agent, env, rng = drawn_maze.MazeAgent(), gym.make("sverl/DrawnMaze-v0"), np.random.default_rng(0)
    pictures, lengths, blind = [], [], []
    for seed in range(500):
        picture, ended, steps = env.reset(seed=seed)[0], False, 0
        while not ended:
            pictures.append(picture)
            picture, _, ended, _, _ = env.step(agent.action_probs(picture).argmax())
            steps += 1
        lengths += range(steps, 0, -1)
    probabilities = agent.action_probs(np.array(pictures))
    for picture in pictures:
        env.reset()
        env.unwrapped.start_from(picture)
        actions = enumerate(rng.choice(4, drawn_maze.TIME_LIMIT, p=probabilities.mean(axis=0)), start=1)
        blind.append(next((steps for steps, action in actions if env.step(action)[2]), drawn_maze.TIME_LIMIT))
    gains = np.subtract(blind, lengths)
    assert abs(drawn_maze.global_values().sum() - gains.mean()) < 4 * gains.std() / np.sqrt(500)
    totals = drawn_maze.policy_values(np.array(pictures[:5])).sum(axis=1)
    np.testing.assert_allclose(totals, probabilities[:5] - probabilities.mean(axis=0), atol=0.04)
