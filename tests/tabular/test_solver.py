"""Published figures are from Beechey, Smith and Şimşek (2023), who estimated them by Monte Carlo."""

import gymnasium as gym
import numpy as np
import pytest

import sverl_envs
from sverl_agents import ConsistentAgent, OptimalAgent
from sverl_gym.errors import EndlessError, InputError, TooLargeError
from sverl_gym.shapley import all_coalitions, exact_values
from sverl_gym.tabular.counting import count_coalitions
from tests.tabular.solving import WithoutCritic, explain, solver_for


def optimal(env_id, agent_gamma=1.0, **options):
    env = gym.make(env_id)
    return solver_for(OptimalAgent(env, agent_gamma), env, **options)


def mastermind(length, guesses, colours, **options):
    env = sverl_envs.Mastermind(length, guesses, colours)
    return solver_for(ConsistentAgent(env, **options), env)


def test_gridworld_b_by_hand():
    solver = optimal("sverl/GridworldB-v0")
    rows, weights, _ = solver.occupancy()
    sevenths = dict(zip(map(tuple, rows), weights * 7, strict=True))
    assert sevenths == pytest.approx({(0, 0): 1, (1, 0): 2, (1, 1): 2, (1, 2): 2})
    assert explain(solver, [0, 0]).values[:, 0] == pytest.approx([4, 2])
    assert explain(solver, [1, 0]).values[:, 0] == pytest.approx([1 / 3, -1 / 6])
    assert explain(solver).values[:, 0] == pytest.approx([6 / 7, 5 / 14])
    assert solver.explain(None, "performance", "global", "initial")[0].full == pytest.approx(6.5)
    assert solver.action_values(np.array([[0, 0], [0, 0]])).tolist() == [[5, 6, 5, 5]] * 2


def test_taxi_to_all_digits():
    solver = optimal("Taxi-v4", 0.99)
    assert explain(solver, [0, 3, 3, 1]).values[:, 0] == pytest.approx([0.5097, 2.4028, 3.7370, -0.8573], abs=5e-5)
    assert explain(solver, [0, 3, 4, 3]).values[:, 0] == pytest.approx([0.0933, 2.3805, 1.3807, 1.9377], abs=5e-5)


def test_tic_tac_toe_policy_as_published():
    values = explain(optimal("sverl/TicTacToe-v0"), [0, 0, 0, 0, 1, 0, 2, 0, 2], "policy").values
    assert values[6] == pytest.approx([-0.063, -0.0753, -0.0313, 0.0041, 0, -0.1169, 0, 0.2824, 0], abs=0.002)


def test_the_critic_is_used_in_reward_units_and_the_true_value_without_one():
    env = gym.make("sverl/GridworldA-v0")
    agent = OptimalAgent(env, 0.5)
    critic, true = solver_for(agent, env, critic_scale=2), solver_for(WithoutCritic(agent), env)
    assert explain(critic, [0, 0], "value").full == [2 * (-1 + 0.5 * 9)]
    assert explain(true, [0, 0], "value").full == [8]
    assert explain(true, [0, 0], "q").values[:, 0].tolist() == [0, -0.5]
    assert "critic" in critic.value_source("q") and "true" in true.value_source("q")


def test_a_group_is_one_player():
    solver = optimal("Taxi-v4", 0.99, features={"taxi": [0, 1], "job": [2, 3]})
    table = optimal("Taxi-v4", 0.99).game(None, "performance", "global", "initial")(all_coalitions(2).repeat(2, 1))
    assert explain(solver, start="initial").values == pytest.approx(exact_values(table))


@pytest.mark.parametrize("kind", ["performance", "policy", "value"])
def test_counting_matches_enumeration_at_15_features(kind):
    solver = mastermind(3, 3, 3)
    rows = solver.occupancy()[0]
    counted = count_coalitions(rows == rows[-1], solver.game(rows[-1], kind, "local", "occupancy"), 27)
    enumerated = explain(solver, rows[-1], kind)
    assert enumerated.estimator == "enumerate" and np.abs(enumerated.values).max() > 0.01
    np.testing.assert_allclose(counted.values, enumerated.values, atol=1e-12)


@pytest.mark.parametrize("kind", ["performance", "policy", "value"])
def test_36_features_agree_with_sampled_orders(kind):
    solver = mastermind(4, 6, 3)
    row = solver.occupancy()[0][40]
    estimate, game = explain(solver, row, kind), solver.game(row, kind, "local", "occupancy")
    ranks = np.random.default_rng(0).random((1000, 36)).argsort(1)
    gains = np.array([np.diff(game(rank < np.arange(37)[:, None]), axis=0)[rank] for rank in ranks])
    assert estimate.values.sum(0) == pytest.approx(estimate.full - estimate.base, abs=1e-12)
    assert ((gains.mean(0) - estimate.values) ** 2).sum() < 4 * gains.var(0).sum() / len(gains)


@pytest.mark.parametrize("state", [[1, 3], [0, 1], [0.5, 0]])
def test_a_goal_a_block_or_no_square_is_refused(state):
    with pytest.raises(InputError, match="terminal, or no play can reach it"):
        explain(optimal("sverl/GridworldB-v0"), state)


def test_a_divergent_return_names_the_coalition_and_the_cure():
    with pytest.raises(EndlessError, match=r"observes .*\(and hides .*gamma below 1, or a horizon"):
        explain(solver_for(OptimalAgent("Taxi-v4", 0.99), gym.make("Taxi-v4").unwrapped))
    # Wherever the agent goes by itself it walks north. Blind in the side pocket, it walks into the wall.
    env = sverl_envs.Gridworld("#G .. #S")
    with pytest.raises(EndlessError, match="observes no feature"):
        explain(solver_for(OptimalAgent(env), env), [0, 1])
    assert explain(solver_for(OptimalAgent(env), env, gamma=0.9), [0, 1]).base == pytest.approx([-10])
    assert explain(solver_for(OptimalAgent(env), env, horizon=7), [0, 1]).base == [-7]


@pytest.mark.parametrize("scope", ["local", "global"])
def test_an_endless_loop_without_reward_is_worth_nothing(scope):
    env = gym.make("FrozenLake-v1", desc=["FS", "HG"], is_slippery=False).unwrapped
    env.P[0][1] = [(1.0, 0, 0, False)]
    estimate = explain(solver_for(OptimalAgent(env, 0.9), env), [0, 0], scope=scope)
    assert (estimate.base, estimate.full) == ([0], [1])


def test_an_agent_that_never_finishes_has_no_occupancy():
    with pytest.raises(EndlessError, match="time limit"):
        solver_for(lambda observation: 2, sverl_envs.Gridworld()).occupancy()


@pytest.mark.parametrize("chance", [1e-18, 1e-11])
def test_a_loop_that_is_all_but_closed_is_endless(chance):
    class Pacing:
        def action_probs(self, observations):
            return np.where(observations[:, :1] == 0, [0, 1, 0, 0], [0, chance, 0, 1 - chance])

    with pytest.raises(EndlessError):
        solver_for(Pacing(), sverl_envs.Gridworld("SSG")).occupancy()


def test_jobs_that_are_too_large_are_refused_with_the_way_out():
    solver, blank = mastermind(4, 6, 3), np.full(36, -1)
    unvisited = np.array([0, 1, 1, 1, 1, 0, *blank[6:]])
    for ask in [
        lambda: explain(solver),
        lambda: explain(solver, unvisited),
        lambda: explain(mastermind(4, 6, 3, uniform=True), blank),
    ]:
        with pytest.raises(TooLargeError, match=r"\d.*method='sampled'"):
            ask()
