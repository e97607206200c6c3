"""Plain games, as `shapley_values` receives them."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sverl_gym.errors import InputError, TooLargeError
from sverl_gym.shapley import ESTIMATORS, active, estimate_function
from tests.shapley.toy_games import network, stacked, truth

SAMPLERS = ("permutation", "template", "regression", "kernel")


class Counting:
    def __init__(self, game, noise=0.0, seed=0):
        self.game, self.noise, self.rng, self.calls = game, noise, np.random.default_rng(seed), 0

    def __call__(self, coalitions):
        self.calls += len(coalitions)
        values = self.game(coalitions)
        return values + self.noise * self.rng.normal(size=values.shape)


def voting(coalitions):
    return 100 * (coalitions @ [49, 17, 17, 17] > 50)


def squared_error(game, n, seeds=3, **options):
    exact = truth(game, n)[:n]
    return np.mean([(estimate_function(game, n, seed=seed, **options).values - exact) ** 2 for seed in range(seeds)])


@pytest.mark.parametrize("budget", [None, 16, 17, 18, 1000])
def test_the_voting_game_is_enumerated(budget):
    found = estimate_function(voting, 4, budget=budget, seed=0)
    np.testing.assert_allclose(found.values[:, 0], [50, 50 / 3, 50 / 3, 50 / 3], rtol=1e-12)
    assert found.estimator == "enumerate" and found.converged and not found.stderr.any()


@settings(derandomize=True, deadline=None, max_examples=120)
@given(st.integers(0, 14), st.integers(1, 300), st.sampled_from(ESTIMATORS), st.sampled_from([0, 0.2]))
def test_budgets_are_kept_and_values_sum_to_the_gain(n, budget, estimator, noise):
    game = Counting(network(n, 2), noise)
    try:
        found = estimate_function(game, n, budget=budget, estimator=estimator, seed=1)
    except InputError as refusal:
        assert game.calls <= budget < int(re.search(r"budget=(\d+)", str(refusal))[1])
        return
    assert found.evaluations == found.cost == game.calls <= budget
    np.testing.assert_allclose(found.values.sum(axis=0), found.full - found.base, atol=1e-11)
    np.testing.assert_allclose(
        found.deviations[:, :n].sum(axis=1), np.diff(found.deviations[:, n:], axis=1)[:, 0], atol=1e-11
    )
    assert np.isfinite(found.stderr).all()


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("noise", [0, 0.2])
def test_a_refusal_names_a_budget_that_does(estimator, noise):
    with pytest.raises(InputError, match="too small") as refusal:
        estimate_function(Counting(network(8), noise), 8, budget=12, estimator=estimator, seed=0)
    budget = int(re.search(r"budget=(\d+)", str(refusal.value))[1])
    assert estimate_function(Counting(network(8), noise), 8, budget=budget, estimator=estimator, seed=0).cost <= budget


@pytest.mark.parametrize("estimator", SAMPLERS)
def test_pairwise_games_come_out_exact(estimator):
    pairs = np.random.default_rng(0).normal(size=(30, 30))
    found = estimate_function(lambda c: 7 + np.sum(c @ pairs * c, axis=1), 30, budget=500, estimator=estimator, seed=0)
    np.testing.assert_allclose(found.values[:, 0], (pairs + pairs.T).sum(axis=0) / 2, atol=1e-8)
    assert found.stderr.max() < 1e-8


@pytest.mark.parametrize("estimator", SAMPLERS)
@pytest.mark.parametrize("noise", [0, 0.3])
def test_intervals_cover_the_truth(estimator, noise):
    covered = []
    for seed in range(40):
        game = network(11, 2, seed)
        found = estimate_function(Counting(game, noise, seed), 11, budget=200, estimator=estimator, seed=seed)
        covered.append(np.abs(found.values - truth(game, 11)[:11]) <= 1.96 * found.stderr)
    assert 0.9 <= np.mean(covered) <= 0.98


def test_errors_stay_honest_on_a_large_sample():
    weights = np.linspace(0.1, 1, 16)

    def game(coalitions):
        return np.tanh((coalitions - 0.5) @ weights)

    found = estimate_function(game, 16, budget=30_000, estimator="regression", seed=0)
    assert 0.5 < np.linalg.norm(found.values - truth(game, 16)[:16]) / np.linalg.norm(found.stderr) < 1.5


def test_each_estimator_beats_the_one_before():
    errors = [
        [squared_error(network(12, seed=game), 12, 1, budget=400, estimator=name) for game in range(8)]
        for name in ("permutation", "regression", "auto")
    ]
    permutation, regression, auto = np.exp(np.log(errors).mean(axis=1))
    assert permutation > 2 * regression > 3 * auto


def test_the_kernel_keeps_improving_past_its_last_point(monkeypatch):
    monkeypatch.setattr(active, "MOST_POINTS", 256)
    game = network(15)
    small, large = (squared_error(game, 15, budget=budget, estimator="kernel") for budget in (200, 6400))
    assert large < small / 16


@pytest.mark.parametrize("noise", [0, 0.5])
def test_without_a_budget_it_stops_at_the_tolerance(noise):
    game = Counting(lambda c: c[:, :3].all(axis=1) * 6.0 + c[:, 3], noise)
    found = estimate_function(game, 24, tolerance=0.03, seed=0)
    assert found.converged and 0 < found.stderr.max() <= 0.03 * found.values.max() and game.calls < 50_000
    assert (np.abs(found.values[:, 0] - ([2, 2, 2, 1] + [0] * 20)) < 4 * found.stderr[:, 0]).all()


def test_a_noisy_game_is_not_taken_for_exact():
    found = estimate_function(Counting(voting, 5.0), 4, budget=4000, seed=0)
    numbers, errors = stacked(found)
    assert (errors > 0).all() and (np.abs(numbers - truth(voting, 4)) < 4 * errors).all()


@pytest.mark.parametrize("estimator", SAMPLERS)
def test_a_constant_game_has_no_values_and_no_error(estimator):
    found = estimate_function(lambda c: np.full(len(c), 0.1), 20, budget=300, estimator=estimator, seed=0)
    assert not found.values.any() and not found.stderr.any() and found.base == 0.1


@pytest.mark.parametrize("estimator", SAMPLERS)
def test_the_seed_fixes_the_numbers(estimator):
    first, again, other = (
        estimate_function(network(12), 12, budget=200, estimator=estimator, seed=seed).values for seed in (1, 1, 2)
    )
    assert np.array_equal(first, again) and not np.array_equal(first, other)


def test_a_game_may_overwrite_its_input():
    def careless(coalitions):
        values = voting(coalitions)
        coalitions[:] = False
        return values

    options = {"budget": 200, "estimator": "permutation", "seed": 0}
    assert np.array_equal(
        estimate_function(careless, 4, **options).values, estimate_function(voting, 4, **options).values
    )


@pytest.mark.parametrize(
    ("game", "message"),
    [
        (lambda c: 1.0, "returned shape"),
        (lambda c: np.zeros(len(c) + 1), "returned shape"),
        (lambda c: np.zeros((len(c), 2, 2)), "returned shape"),
        (lambda c: None, "real numbers"),
        (lambda c: ["a"] * len(c), "real numbers"),
        (lambda c: [row[row] for row in c], "array of numbers"),
        (lambda c: np.where(c.any(axis=1), 1, np.nan), r"NaN or infinity for the coalition of players \[\]"),
        (lambda c: np.zeros((len(c), len(c))), "keep the number fixed"),
        ("game", "must be a function"),
    ],
)
def test_bad_games_are_refused(game, message):
    with pytest.raises(InputError, match=message):
        estimate_function(game, 3, seed=0)


@pytest.mark.parametrize(
    "option",
    [{"budget": 0}, {"budget": np.inf}, {"budget": "9"}, {"tolerance": -1}, {"estimator": "best"}, {"n_players": 2.5}],
)
def test_bad_options_are_refused_before_any_evaluation(option):
    game = Counting(voting)
    with pytest.raises(InputError, match=next(iter(option))):
        estimate_function(game, **{"n_players": 4, "seed": 0, **option})
    assert game.calls == 0


def test_sizes_past_the_limits_are_refused():
    with pytest.raises(TooLargeError, match="enumerated"):
        estimate_function(network(40), 40, estimator="enumerate", seed=0)
    with pytest.raises(TooLargeError, match="limit"):
        estimate_function(voting, 5000, seed=0)
