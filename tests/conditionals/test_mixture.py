import pickle

import numpy as np
import pytest

from sverl_gym.conditionals import mask_table
from sverl_gym.randomness import SharedGenerator

COVARIANCE = np.array([[1, 0.8, 0.3], [0.8, 1, 0.5], [0.3, 0.5, 1]])


def gaussian(rng, count):
    return rng.multivariate_normal(np.zeros(3), COVARIANCE, count).astype(np.float32)


def parabola(rng, count):
    x = rng.uniform(-1, 1, count)
    return np.float32([x, x**2 + 0.02 * rng.standard_normal(count)]).T


def blocks(fitted):
    """The columns that the mixture models together."""
    model = fitted.replicates[0]
    return sorted(
        sorted([*model.coding.real[real].tolist(), *model.coding.categorical[categorical].tolist()])
        for stack in model.stacks
        for real, categorical in zip(stack.real, stack.categorical, strict=True)
    )


@pytest.fixture(scope="module")
def curved(fit, source):
    return fit("mixture", source(parabola))


@pytest.mark.parametrize(("warp", "unwarp"), [(np.float32, np.float32), (np.exp, np.log), (lambda x: x**3, np.cbrt)])
def test_it_recovers_a_gaussian_conditional_behind_any_monotone_warp(fit, source, draws, warp, unwarp):
    fitted = fit("mixture", source(lambda rng, count: warp(gaussian(rng, count))))
    drawn = unwarp(draws(fitted.replicates, warp(np.float32([1.5, 9, 9])), [1, 0, 0], 2000))[:, 1:]
    slope = COVARIANCE[0, 1:]
    np.testing.assert_allclose(drawn.mean(axis=0), 1.5 * slope, atol=0.04)
    np.testing.assert_allclose(np.cov(drawn.T), COVARIANCE[1:, 1:] - np.outer(slope, slope), atol=0.04)


def test_it_finds_both_modes_and_nothing_between(curved, draws):
    x = draws(curved.replicates, [0, 0.49], [0, 1])[:, 0]
    assert np.mean(np.abs(np.abs(x) - 0.7) < 0.06) > 0.98
    assert np.mean(x > 0) == pytest.approx(0.5, abs=0.05)


def test_flags_and_real_columns_tell_about_each_other(fit, source, draws):
    def flagged(rng, count):
        flag = rng.random(count) < 0.3
        return np.float32([flag, 2 * flag + rng.standard_normal(count)]).T

    replicates = fit("mixture", source(flagged)).replicates
    assert draws(replicates, [0, 1.0], [0, 1])[:, 0].mean() == pytest.approx(0.3, abs=0.03)  # Midway: the prior.
    assert draws(replicates, [1, 0.0], [1, 0])[:, 1].mean() == pytest.approx(2.0, abs=0.06)


def test_slowly_drifting_noise_is_exactly_independent(fit, source):
    def drifting(rng, count):
        # Each episode has its own levels, which a test that took states as independent would find correlated.
        levels = np.hstack([parabola(rng, count // 200), rng.standard_normal((count // 200, 2))]).repeat(200, axis=0)
        return (levels + 0.01 * rng.standard_normal(levels.shape)).astype(np.float32)

    assert blocks(fit("mixture", source(drifting, length=200))) == [[0, 1], [2], [3]]


def test_a_dependence_that_no_pair_shows_is_kept(fit, source, draws):
    def parity(rng, count):
        a, b = rng.choice([-1, 1], (2, count))
        return np.float32([a, b, a * b] + 0.1 * rng.standard_normal((3, count))).T

    assert np.mean(draws(fit("mixture", source(parity)).replicates, [1, -1, 0], [1, 1, 0])[:, 2] < 0) > 0.99


def test_many_blocks_are_each_conditioned_on_their_own_columns(fit, source, draws):
    signs = np.array([1, -1, -1, 1, -1, 1])

    def pairs(rng, count):
        x = rng.standard_normal((count, 6))
        return np.hstack([x, 0.8 * signs * x + 0.6 * rng.standard_normal(x.shape)], dtype=np.float32)

    fitted = fit("mixture", source(pairs))
    assert blocks(fitted) == [[index, index + 6] for index in range(6)]
    means = draws(fitted.replicates, np.ones(12), [1] * 5 + [0] * 7).mean(axis=0)
    np.testing.assert_allclose(means[6:], [*0.8 * signs[:5], 0], atol=0.05)


def test_far_from_the_data_draws_stay_of_the_datas_size(curved, draws):
    assert np.abs(draws(curved.replicates, [1e6, 0], [1, 0])[:, 1]).mean() < 1


def test_beyond_the_data_draws_come_from_the_nearest_states(curved, draws):
    assert draws(curved.replicates, [1.5, 0], [1, 0])[:, 1].mean() == pytest.approx(1, abs=0.05)
    assert np.abs(draws(curved.replicates, [0, 3], [0, 1])[:, 0]).min() > 0.95


@pytest.mark.parametrize("spread", [1, 1e-3, 1e-9])
@pytest.mark.parametrize("level", ["standard_normal", "random", "lognormal"])
def test_nearly_equal_columns_keep_their_difference(fit, source, level, spread):
    def prices(rng, count):
        first = 100 * getattr(rng, level)(size=count)
        return np.column_stack([first, first + spread * rng.standard_normal(count)])

    fitted = fit("auto", source(prices, outputs=lambda rows: np.diff(rows) / spread, most_states=8000), n_states=8000)
    rng = np.random.default_rng(99)
    rows, observed = prices(rng, 2000), np.eye(3, 2, dtype=bool)[np.arange(2000) % 3]
    gaps = np.diff(np.vstack([model.sample(rows, observed, rng) for model in fitted.replicates])) / spread
    assert np.mean(gaps**2) == pytest.approx(1, abs=0.2)


def test_a_spike_and_its_rare_transients_both_stay_on_the_circle(fit, source):
    def swings(rng, count):
        angle = np.where(rng.random(count) < 0.1, rng.uniform(-np.pi, np.pi, count), rng.normal(0.1, 0.002, count))
        return np.float32([np.cos(angle), np.sin(angle)]).T

    model, rng = (
        fit("auto", source(swings, most_states=128_000), n_states=128_000).replicates[0],
        np.random.default_rng(1),
    )
    rows = swings(rng, 5000)
    drawn = model.sample(rows, np.tile([True, False], (5000, 1)), rng)
    spike = np.abs(rows[:, 1] - 0.1) < 0.004
    assert np.median(np.abs(drawn - rows)[spike, 1]) < 0.001
    assert np.quantile(np.abs(np.hypot(*drawn[~spike].T) - 1), 0.95) < 0.01


def test_draws_keep_to_their_side_of_a_hard_edge(fit, source, draws):
    def steps(rng, count):
        x = rng.uniform(-1, 1, count)
        return np.float32([x, np.sign(x) * rng.uniform(1, 2, count)]).T

    assert np.mean(draws(fit("auto", source(steps)).replicates, [0.02, 0], [1, 0])[:, 1] > 0) > 0.95


def test_draws_do_not_depend_on_what_is_cached(curved, monkeypatch):
    rows, observed = parabola(np.random.default_rng(0), 300), np.random.default_rng(1).random((300, 2)) < 0.5
    expected = curved.replicates[0].sample(rows, observed, np.random.default_rng(2))
    monkeypatch.setattr(mask_table, "_MOST_BYTES_EACH", 1)
    monkeypatch.setattr(mask_table, "_MOST_BYTES_IN_ALL", 1)
    fresh = pickle.loads(pickle.dumps(curved.replicates[0]))
    for start in range(5):
        fresh.sample(rows[start : start + 1], observed[start : start + 1], np.random.default_rng(0))
    np.testing.assert_array_equal(fresh.sample(rows, observed, np.random.default_rng(2)), expected)


def test_seeing_an_independent_column_changes_no_draw_on_a_shared_stream(fit, source):
    model = fit("mixture", source(lambda rng, n: np.hstack([parabola(rng, n), gaussian(rng, n)[:, :1]]))).replicates[0]
    rng = SharedGenerator(np.random.PCG64(0), np.tile(np.arange(100), 2))
    drawn = model.sample(np.full((200, 3), 0.5, np.float32), np.repeat([[0, 1, 0], [0, 1, 1]], 100, axis=0) > 0, rng)
    np.testing.assert_array_equal(drawn[:100, 0], drawn[100:, 0])
    assert drawn[:100, 0].std() > 0.5
