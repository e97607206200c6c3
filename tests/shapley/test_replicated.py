"""Replicated games: rollouts, cheap draws, and fits without noise."""

import re
import tracemalloc
from functools import cache

import numpy as np
import pytest

from sverl_gym.errors import InputError
from sverl_gym.shapley import estimate
from tests.shapley.toy_games import Fits, Marginal, Recording, Rollouts, stacked, truth


def run(game, **options):
    return estimate(game, **{"hard_budget": True, "tolerance": None, "scale": None, "seed": 0, **options})


def errors_over_seeds(new_game, seeds, **options):
    """Errors and standard errors, each `(seeds, n + 2, k)`."""
    exact = truth(new_game(0).mean, new_game(0).n_players)
    numbers, stderr = zip(*(stacked(run(new_game(seed), seed=seed, **options)) for seed in range(seeds)), strict=True)
    return np.array(numbers) - exact, np.array(stderr)


CASES = {
    "rollouts": (lambda seed: Rollouts(6, seed=seed), {"budget": 1e5, "estimator": "regression"}),
    "rollouts, auto": (lambda seed: Rollouts(6, seed=seed), {"budget": 1e5, "hard_budget": False}),
    "rollouts, permutations": (lambda seed: Rollouts(6, seed=seed), {"budget": 4e5, "estimator": "permutation"}),
    "rollouts, enumerated": (lambda seed: Rollouts(3, seed=seed), {"budget": 4e5, "estimator": "enumerate"}),
    "few rows a replicate": (
        lambda seed: Rollouts(14, seed=seed),
        {"budget": 2e4, "hard_budget": False, "estimator": "regression"},
    ),
    "too small for all replicates": (lambda seed: Rollouts(4, seed=seed), {"budget": 15_000}),
    "six replicates": (lambda seed: Rollouts(6, 6, seed), {"budget": 2e5, "estimator": "regression"}),
    "one replicate, stopping": (
        lambda seed: Rollouts(6, 1, seed, fit_error=0),
        {"budget": 1e7, "tolerance": 0.05, "estimator": "regression"},
    ),
    "draws, stopping": (lambda seed: Marginal(7), {"budget": 1e6, "tolerance": 0.05}),
    "draws, small budget": (lambda seed: Marginal(7), {"budget": 200}),
    "whole cycles": (lambda seed: Marginal(7, finite=True), {"budget": 4000}),
    "fits, enumerated": (lambda seed: Fits(5, seed=seed), {"budget": 512}),
    "fits, sampled": (lambda seed: Fits(10, seed=seed), {"budget": 4000}),
}


@cache
def errors_of(case):
    return errors_over_seeds(CASES[case][0], 80, **CASES[case][1])


@pytest.mark.parametrize("case", CASES)
def test_estimates_are_unbiased_and_intervals_cover(case):
    errors, stderr = errors_of(case)
    assert 0.9 <= np.mean(np.abs(errors[:, :-2]) <= 1.96 * stderr[:, :-2]) <= 0.98
    assert (np.abs(errors.mean(axis=0)) <= 4 * errors.std(axis=0) / np.sqrt(80) + 1e-12).all()


def test_the_intervals_of_the_ends_cover():
    """The two ends share their streams, so one case has too few independent trials to judge by."""
    errors, stderr = np.hstack([np.array(errors_of(case))[:, :, -2:].reshape(2, -1) for case in CASES])
    uncertain = np.abs(errors) > 1e-12
    assert 0.9 <= np.mean(np.abs(errors[uncertain]) <= 1.96 * stderr[uncertain]) <= 0.98


@pytest.mark.parametrize("estimator", ["permutation", "template", "regression"])
def test_error_falls_as_one_over_root_cost(estimator):
    small, large = (
        np.mean(errors_over_seeds(lambda _: Rollouts(5, fit_error=0), 12, budget=budget, estimator=estimator)[0] ** 2)
        for budget in (1e5, 1e7)
    )
    assert large < small / 50


def test_auto_beats_permutations_on_rollouts():
    auto, permutation = (
        errors_over_seeds(lambda _: Rollouts(8, fit_error=0), 10, budget=3e5, estimator=name)[0][:, :-2]
        for name in ("auto", "permutation")
    )
    assert np.mean(auto**2) < np.mean(permutation**2) / 2


def test_whole_cycles_remove_the_spread_between_streams():
    cycled, free = (
        errors_over_seeds(lambda _, finite=finite: Marginal(9, finite=finite), 8, budget=9000)[0]
        for finite in (True, False)
    )
    assert np.mean(cycled**2) < np.mean(free**2) / 10
    assert np.abs(cycled[:, -2:]).max() < 1e-12


@pytest.mark.parametrize("typical_cost", [10.0, 100.0, 200.0])
@pytest.mark.parametrize("budget", [2e4, 1e5, 5e5])
def test_a_hard_budget_is_kept_and_mostly_used_in_few_rounds(budget, typical_cost):
    game = Rollouts(6)
    game.typical_cost, game.max_cost = typical_cost - 1, 200.0
    found = run(game, budget=budget, estimator="regression")
    assert 0.75 * budget < found.cost == game.spent <= budget
    assert found.evaluations == game.rows and game.rounds <= 5


def test_a_round_that_is_cut_short_is_discarded():
    class Stalls(Rollouts):
        def evaluate(self, request, rng):
            values, costs = super().evaluate(request, rng)
            stalled = self.rounds == 2
            return values + 1e6 * stalled * request.coalitions[:, :1], costs * (
                1e6 if stalled and not request.replicate else 1
            )

    game = Stalls(4)
    numbers, stderr = stacked(run(game, budget=1e6, estimator="regression"))
    assert game.rounds > 2 and game.spent <= 1e6
    assert (np.abs(numbers - truth(game.mean, 4)) < 4 * stderr).all() and stderr.max() < 20


@pytest.mark.parametrize("typical_cost", [15.0, 100.0])
def test_too_small_a_hard_budget_names_one_that_does(typical_cost):
    game = Rollouts(6)
    game.typical_cost, game.max_cost = typical_cost, 200.0
    with pytest.raises(InputError, match="too small") as refusal:
        run(game, budget=1500)
    assert game.spent <= 1500
    budget = int(re.search(r"budget=(\d+)", str(refusal.value))[1])
    assert run(game, budget=budget).cost <= budget


def test_a_pilot_that_outruns_the_budget_is_refused():
    game = Rollouts(6)
    game.typical_cost = 1.0
    with pytest.raises(InputError, match=r"rollouts to end.*budget=\d{5}"):
        run(game, budget=3000)
    assert 0 < game.spent <= 3000


def test_a_tight_budget_is_tried_before_it_is_refused():
    game = Rollouts(4)
    game.typical_cost, game.max_cost = 400.0, 500.0
    assert run(game, budget=4000).cost == game.spent <= 4000


def test_rows_go_where_the_variance_is():
    class OneWildPair(Recording):
        wild = 0

        def evaluate(self, request, rng):
            wild = request.coalitions @ 2 ** np.arange(5) == 3
            self.wild += wild.sum()
            return (np.where(wild, 30, 0.1) * rng.normal(size=len(wild)))[:, None], np.ones(len(wild))

    game = OneWildPair(5, 16)
    run(game, budget=8000, estimator="regression")
    assert game.wild > 3 * 8000 / 32


def test_it_stops_at_the_tolerance():
    game = Rollouts(6, fit_error=0)
    found = run(game, budget=1e8, tolerance=0.03)
    target = 0.03 * np.abs(found.values).max()
    assert found.converged and target / 2.5 < stacked(found)[1].max() <= target


def test_it_gives_up_when_the_replicates_disagree():
    found = run(Rollouts(4, fit_error=2.0), budget=1e9, tolerance=0.005, estimator="regression")
    worst = found.stderr.argmax()
    assert not found.converged and found.cost < 1e8
    assert found.sampling_stderr[worst] < found.stderr[worst] / 2


@pytest.mark.parametrize("estimator", ["permutation", "regression"])
def test_a_pilot_without_variance_is_not_trusted(estimator):
    class RareFailure(Recording):
        def evaluate(self, request, rng):
            fails = (rng.random(request.streams.max() + 1) < 0.01)[request.streams] & ~request.coalitions[:, 0]
            return 100.0 * ~fails[:, None], np.ones(len(fails))

    options = {"budget": 1e5, "tolerance": 0.02, "estimator": estimator}
    found = [run(RareFailure(3, 16), seed=seed, **options) for seed in range(30)]
    assert np.mean([abs(one.values[0, 0] - 1) <= 1.96 * one.stderr[0, 0] for one in found]) >= 0.85


def test_fits_that_fit_the_budget_are_enumerated():
    game = Fits(6)
    found = run(game, budget=16 * 64)
    np.testing.assert_allclose(found.values, truth(game.mean, 6)[:6] + game.errors[:, 1:].mean(axis=0), atol=1e-12)
    assert found.estimator == "enumerate" and game.rows == 16 * 64 and not found.sampling_stderr.any()


@pytest.mark.parametrize("n", [0, 1, 2])
def test_tiny_games(n):
    game = Rollouts(n, fit_error=0) if n else Marginal(0)
    numbers, stderr = stacked(run(game, budget=2e4))
    assert (np.abs(numbers - truth(game.mean, n)) <= 4 * stderr + 1e-12).all()


@pytest.mark.parametrize("estimator", ["auto", "regression"])
def test_memory_stays_flat(estimator):
    peaks = []
    for budget in (30_000, 120_000):
        game = Marginal(6, k=1000)
        tracemalloc.start()
        run(game, budget=budget, estimator=estimator)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert game.largest * 1000 <= 2**19
    assert peaks[1] < 1.3 * peaks[0]
