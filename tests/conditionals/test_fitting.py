import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sverl_gym.conditionals import Fitted, Visits, check_choice
from sverl_gym.errors import InputError, TooLargeError

SPACE = {
    "low": [0, -np.inf, 0, -5, 0, 0],
    "high": [1, np.inf, 1, 5, 9, 99],
    "discrete": np.arange(6) >= 4,
}


def mixed(rng, count):
    """A bounded real, a real, a flag, a constant, a category, and a count."""
    x = rng.random(count)
    parts = x, x**2 + 0.1 * rng.standard_normal(count), x > 0.7, 0 * x + 2.5, 3 * (x // 0.34), rng.binomial(99, x)
    return np.float32(parts).T


def dice(rng, count):
    return rng.integers(3, size=(count, 2)).astype(np.float32)


def logged(source, rows):
    return replace(source, collect=None, logged=Visits(rows, np.zeros(len(rows), int)))


class Means:
    def fit(self, rows):
        self.mean = rows.mean(axis=0)

    def sample(self, rows, observed, rng):
        return np.where(observed, rows, self.mean)


@pytest.fixture(scope="module", params=["mixture", "neighbours", "marginal"])
def fitted(request, fit, source):
    return fit(request.param, source(mixed, **SPACE), n_states=8000)


@settings(derandomize=True, deadline=None, max_examples=15)
@given(seed=st.integers(0, 2**31), count=st.integers(1, 200), stretch=st.sampled_from([1, 3, 1e6]))
def test_draws_keep_what_is_observed_ignore_what_is_hidden_and_stay_in_the_space(fitted, seed, count, stretch):
    rng = np.random.default_rng(seed)
    rows, observed = mixed(rng, count) * np.float32(stretch), rng.random((count, 6)) < 0.5
    drawn = fitted.replicates[0].sample(rows, observed, np.random.default_rng(seed))
    assert drawn.dtype == rows.dtype
    np.testing.assert_array_equal(drawn[observed], rows[observed])
    other_truth = np.where(observed, rows, np.float32(7))
    np.testing.assert_array_equal(
        fitted.replicates[0].sample(other_truth, observed, np.random.default_rng(seed)), drawn
    )
    assert (((drawn >= SPACE["low"]) & (drawn <= SPACE["high"])) | observed).all()
    for column, values in {2: [0, 1], 3: [2.5], 4: [0, 3, 6], 5: range(100)}.items():
        assert np.isin(drawn[~observed[:, column], column], values).all()


def test_a_saved_conditional_loads_without_pickle_and_draws_the_same(fitted, draws, tmp_path):
    np.savez(tmp_path / "fitted.npz", **fitted.to_arrays())
    with np.load(tmp_path / "fitted.npz", allow_pickle=False) as arrays:
        loaded = Fitted.from_arrays(arrays)
    question = [0.3, 0, 0, 0, 0, 0], [1, 0, 0, 0, 0, 0], 5
    np.testing.assert_array_equal(draws(loaded.replicates, *question), draws(fitted.replicates, *question))
    assert (loaded.name, loaded.scores, loaded.reason) == (fitted.name, fitted.scores, fitted.reason)


def test_a_damaged_save_is_refused(fitted):
    with pytest.raises(InputError, match="damaged"):
        Fitted.from_arrays({"tree": fitted.to_arrays()["tree"]})


def test_outside_flags_impossible_states_and_few_real_ones(fitted):
    rows = mixed(np.random.default_rng(99), 500)
    assert fitted.outside(rows).mean() < 0.04
    rows[:, 0] = (rows[:, 0] + 0.5) % 1
    assert fitted.outside(rows).all()


def test_sampling_a_mixture_loads_no_heavy_library(fit, source, tmp_path):
    (tmp_path / "model").write_bytes(pickle.dumps(fit("mixture", source(mixed, **SPACE), n_states=4000).replicates[0]))
    code = (
        "import pickle, sys, numpy as np; model = pickle.load(open(sys.argv[1], 'rb'));"
        "model.sample(np.ones((2, 6)), np.eye(2, 6) > 0, np.random.default_rng(0));"
        "print(*{'torch', 'scipy', 'sklearn'} & set(sys.modules), end='')"
    )
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path / "model"]) == b""


def test_auto_counts_states_that_recur(fit, source):
    fitted = fit("auto", source(dice))
    assert (fitted.name, len(fitted.replicates)) == ("empirical", 16)
    assert fitted.outside(np.float32([[0, 2], [0, 3]])).tolist() == [False, True]


def test_auto_does_not_count_states_too_sparse_to_match(fit, source):
    def noisy_copies(rng, count):
        return np.float32(
            np.where(rng.random((count, 24)) < 0.5, rng.integers(4, size=(count, 1)), rng.integers(4, size=(count, 24)))
        )

    fitted = fit("auto", source(noisy_copies, discrete=True), n_states=16_000)
    assert fitted.name == "mixture"
    assert fitted.scores["empirical"] > 1.5 * fitted.scores["mixture"]


def test_auto_does_not_count_a_repeated_path_through_a_continuous_space(fit, source):
    def path(rng, count):
        return np.float32(np.sin(np.arange(count)[:, None] % 10 / [1.5, 3.5]))

    explored = np.random.default_rng(0).uniform(-1, 1, (500, 2)).astype(np.float32)
    fitted = fit("auto", source(path, explored=lambda: explored))
    assert fitted.name == "mixture"
    drawn = fitted.replicates[0].sample(explored, np.tile([True, False], (500, 1)), np.random.default_rng(0))
    # Off the path, the second column is that of the point whose first column is nearest.
    points = path(None, 10)
    nearest = points[np.abs(explored[:, :1] - points[:, 0]).argmin(axis=1)]
    np.testing.assert_allclose(drawn[:, 1], nearest[:, 1], atol=1e-3)


def test_the_number_of_states_follows_the_episodes_up_to_the_cap(fit, source):
    def count(most, **options):
        visits = fit("auto", source(dice, most_states=most), **options).visits
        return sum(map(len, visits)), sum(part.n_episodes for part in visits)

    assert count(10**7)[1] == 16_000
    assert count(80_000)[0] == 80_000
    assert count(160_000, n_states=3200)[0] == 3200


@pytest.mark.parametrize(("choice", "draw"), [("auto", mixed), ("auto", dice), ("neighbours", mixed)])
def test_choosing_evaluates_the_policy_on_at_most_half_as_many_states_as_were_visited(fit, source, choice, draw):
    evaluated = []

    def outputs(rows):
        evaluated.append(len(rows))
        return rows[:, :2]

    fitted = fit(choice, source(draw, outputs=outputs, most_states=48_000))
    assert 0 < sum(evaluated) <= sum(map(len, fitted.visits)) / 2


def test_alternatives_pair_with_the_replicates_and_survive_saving(fitted, draws):
    if fitted.name == "marginal":
        assert fitted.alternatives == []
        return
    question = [0.3, 0, 0, 0, 0, 0], [1, 0, 0, 0, 0, 0], 100
    drawn, usual = draws(fitted.alternatives, *question), draws(fitted.replicates, *question)
    np.testing.assert_array_equal(draws(Fitted.from_arrays(fitted.to_arrays()).alternatives, *question), drawn)
    assert drawn.shape == usual.shape
    assert (drawn != usual).any()
    assert (drawn[:, 0] == np.float32(0.3)).all()
    assert drawn[:, 1].mean() == pytest.approx(0.09, abs=0.03)


def test_counting_and_a_users_conditional_have_no_alternatives(fit, source):
    assert fit("auto", source(dice)).alternatives == fit(Means(), source(dice)).alternatives == []


def test_a_slow_env_gets_fewer_replicates(fit, source):
    assert len(fit("auto", source(dice, most_states=2000)).replicates) == 8


def test_the_same_seed_gives_the_same_fit_and_another_seed_does_not(fit, source, draws):
    states = logged(source(mixed, **SPACE), mixed(np.random.default_rng(0), 300))
    first, again, other = (
        draws(fit("auto", states, seed=s).replicates, [0.5] * 6, [1] + [0] * 5, 5) for s in (0, 0, 1)
    )
    np.testing.assert_array_equal(first, again)
    assert (first != other).any()


def test_logged_states_need_one_replicate_where_the_seed_changes_nothing(fit, source):
    assert len(fit("auto", logged(source(dice), dice(np.random.default_rng(0), 200))).replicates) == 1


@pytest.mark.parametrize("choice", ["auto", "mixture", "neighbours", "marginal"])
@pytest.mark.parametrize("count", [1, 2, 11])
def test_a_handful_of_logged_states_is_enough(fit, source, draws, choice, count):
    rows = mixed(np.random.default_rng(0), count)
    fitted = fit(choice, logged(source(mixed, **SPACE), rows))
    drawn = draws(fitted.replicates, rows[0], [0] * 6, 2000)
    np.testing.assert_allclose(drawn.mean(axis=0), rows.mean(axis=0), rtol=0.1, atol=0.05)
    assert fitted.outside(rows + 50).all()
    if fitted.name in ("mixture", "neighbours"):
        assert np.isfinite(draws(fitted.alternatives, rows[0], [1, 0, 0, 0, 1, 0], 5)).all()


def test_a_column_that_is_never_observed_is_drawn_with_its_state(fit, source, draws):
    def with_mask(rng, count):
        rows = dice(rng, count)
        return np.hstack([rows, rows[:, 1:] > 0], dtype=np.float32)

    drawn = draws(fit("auto", source(with_mask, owner=np.array([0, 1, -1]))).replicates, [1, 1, 1], [1, 0, 0], 20)
    np.testing.assert_array_equal(drawn[:, 2], drawn[:, 1] > 0)


def test_images_are_completed_from_frames_that_look_alike(fit, source):
    def bars(rng, count):
        """A bright row across a dark 32 by 32 picture."""
        bright = np.arange(32) // 4 == rng.integers(8, size=(count, 1))
        return (200 * bright.repeat(32, axis=1) + rng.integers(20, size=(count, 1024))).astype(np.uint8)

    strips = np.tile(np.arange(32) // 8, 32)
    options = {"owner": strips, "discrete": True, "pixel": True, "most_states": 2000}
    fitted = fit("auto", source(bars, outputs=lambda rows: rows[:, 31::128] / 200, low=0, high=255, **options))
    rows = bars(np.random.default_rng(99), 50)
    drawn = fitted.replicates[0].sample(rows, np.tile(strips == 0, (50, 1)), np.random.default_rng(0))
    assert (fitted.name, drawn.dtype) == ("neighbours", np.uint8)
    assert ((drawn > 100) == (rows > 100)).all(axis=1).mean() > 0.9
    assert (drawn != rows).any()


def test_a_users_conditional_is_copied_and_fitted_for_each_replicate(fit, source, draws):
    own = Means()
    fitted = fit(own, source(dice), n_states=1600)
    assert not hasattr(own, "mean")
    expected = [part.rows[:, 1].mean() for part in fitted.visits]
    np.testing.assert_allclose(draws(fitted.replicates, [0, 0], [1, 0], 1)[:, 1], expected, rtol=1e-6)
    with pytest.raises(InputError, match="cannot be saved"):
        fitted.to_arrays()


@pytest.mark.parametrize(
    ("result", "message"),
    [(lambda r: r + 1, "changed an observed"), (lambda r: r[0], "shape"), (lambda r: r * np.nan, "NaN")],
)
def test_a_users_broken_conditional_is_caught(fit, source, result, message):
    class Broken(Means):
        def sample(self, rows, observed, rng):
            return result(rows)

    with pytest.raises(InputError, match=message):
        fit(Broken(), source(dice))


@pytest.mark.parametrize("choice", ["gaussian", None, Means, len])
def test_an_unknown_choice_is_refused(choice):
    with pytest.raises(InputError, match="'mixture'"):
        check_choice(choice)


def test_counting_continuous_states_is_refused(fit, source):
    with pytest.raises(InputError, match="continuous"):
        fit("empirical", source(mixed, **SPACE))


@pytest.mark.parametrize("choice", ["mixture", "vae", "surrogate"])
def test_modelling_a_very_wide_observation_is_refused_before_collecting(fit, source, choice):
    wide = replace(source(lambda rng, count: rng.random((count, 2000))), collect=pytest.fail)
    with pytest.raises(TooLargeError, match="2,000"):
        fit(choice, wide)
