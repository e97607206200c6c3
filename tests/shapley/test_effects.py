import numpy as np
import pytest

from sverl_gym.errors import InputError
from sverl_gym.shapley import all_coalitions, as_replicated, estimate_effects, estimate_means
from sverl_gym.shapley.exact import exact_interactions
from tests.shapley.toy_games import Fits, Marginal, Rollouts, network

OPTIONS = {"hard_budget": True, "tolerance": None, "scale": None}


def test_redundant_and_complementary_pairs():
    game = as_replicated(lambda c: 2 * (c[:, 0] | c[:, 1]) + 5 * (c[:, 2] & c[:, 3]), 4)
    effects = estimate_effects(game, budget=16, seed=0, **OPTIONS)
    assert effects.loss_alone[:, 0].tolist() == [0, 0, 5, 5] and effects.gain_alone[:, 0].tolist() == [2, 2, 0, 0]
    expected = [[0, -2, 0, 0], [-2, 0, 0, 0], [0, 0, 0, 5], [0, 0, 5, 0]]
    np.testing.assert_allclose(effects.interactions[..., 0], expected, atol=1e-12)
    assert not effects.interactions_stderr.any() and effects.cost == 16


@pytest.mark.parametrize("n", [3, 7, 8])
def test_sampled_interactions_are_unbiased_and_covered(n):
    exact, pairs = exact_interactions(Marginal(n).mean(all_coalitions(n))), ~np.eye(n, dtype=bool)
    found = [estimate_effects(Marginal(n), budget=40 * 2**n // 3, seed=s, **OPTIONS) for s in range(60)]
    errors = np.array([(one.interactions - exact)[pairs] for one in found])
    assert 0.9 <= np.mean(np.abs(errors) <= [1.96 * one.interactions_stderr[pairs] for one in found]) <= 0.98
    assert (np.abs(errors.mean(axis=0)) < 4.5 * errors.std(axis=0) / np.sqrt(60)).all()


def test_sampled_interactions_converge():
    game = network(9)
    effects = estimate_effects(as_replicated(game, 9, True), budget=4e5, seed=0, **OPTIONS)
    exact = exact_interactions(game(all_coalitions(9)))
    assert np.linalg.norm(effects.interactions - exact) < 0.06 * np.linalg.norm(exact)


def test_means_share_their_streams():
    game, coalitions = Rollouts(4, fit_error=0, start_spread=1000), np.tri(5, 4, -1, dtype=bool)
    means = estimate_means(game, coalitions, budget=3e5, seed=0, **OPTIONS)
    assert (np.abs(means.mean[:, 0] - game.mean(coalitions)) < 4 * means.stderr[:, 0]).all()
    assert np.linalg.norm(means.deviations[:, -1] - means.deviations[:, 0]) < means.stderr.min() / 10
    assert means.cost == game.spent <= 3e5


def test_means_without_noise_take_one_pass():
    game, coalitions = Fits(3), all_coalitions(3)[:1]
    means = estimate_means(game, coalitions, budget=1e6, seed=0, **OPTIONS)
    np.testing.assert_allclose(means.mean, game.mean(coalitions) + game.errors[:, 0].mean(axis=0))
    assert means.cost == 16 and means.stderr.all()


def test_means_refuse_coalitions_of_the_wrong_shape():
    with pytest.raises(InputError, match=r"shape \(c, 3\)"):
        estimate_means(Fits(3), np.ones((2, 4), bool), budget=100, seed=0, **OPTIONS)
