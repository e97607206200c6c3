import numpy as np
import pytest

from sverl_gym.conditionals import Ensemble, Fitted

WAVES = np.array([1, 7, 19, 43, 101])
SEEN = np.array([True, True, True, True, False])


def coil(rng, count):
    """One long, thin curve through five columns."""
    return np.float32(np.sin(2 * np.pi * rng.random((count, 1)) * WAVES + np.arange(5)))


def clouds(rng, count):
    return np.float32(rng.standard_normal((count, 5)) + 3 * rng.choice([-1, 1], (count, 1)))


@pytest.fixture(scope="module")
def fitted(fit, source):
    return fit("auto", source(coil), n_states=64_000)


def test_on_a_thin_path_episodes_are_filled_in_from_the_path(fitted):
    rng = np.random.default_rng(99)
    rows = coil(rng, 800)

    def error(models):
        drawn = Ensemble(models).assign(np.arange(800) // 50).sample(rows * SEEN, np.tile(SEEN, (800, 1)), rng)
        np.testing.assert_array_equal(drawn[:, SEEN], rows[:, SEEN])
        return np.median(np.abs(drawn - rows)[:, -1])

    # 4,000 states lie 1/4,000 apart along the curve, over which the last column moves by 0.16 at most.
    assert error(fitted.for_episodes) < 0.08 < error(fitted.replicates)
    assert Fitted.from_arrays(fitted.to_arrays()).retraces


def test_states_that_tie_are_not_always_the_same_one(fit, source, draws):
    def walled(rng, count):
        rows = coil(rng, count)
        rows[:, :2] = np.minimum(rows[:, :2], 0)
        return rows

    fitted = fit("auto", source(walled), n_states=64_000)
    assert fitted.retraces
    assert len(np.unique(draws(fitted.for_episodes[:1], np.zeros(5), [1, 1, 0, 0, 0])[:, -1])) > 100


def test_gaussians_that_fit_are_kept(fit, source):
    fitted = fit("auto", source(clouds), n_states=64_000)
    assert fitted.for_episodes is fitted.replicates
