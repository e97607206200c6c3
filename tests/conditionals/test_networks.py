import numpy as np
import pytest
import torch

from sverl_gym.conditionals import Fitted, Surrogate, fit_surrogates, learning, replicates
from sverl_gym.errors import InputError
from sverl_gym.workers import Workers


def forked(rng, count):
    """A bounded real, its noisy square, whether it is positive, and a constant."""
    x = rng.uniform(-1, 1, count)
    return np.float32([x, x**2 + 0.05 * rng.standard_normal(count), x > 0, 0 * x + 3]).T


@pytest.fixture(autouse=True)
def short_training(monkeypatch):
    monkeypatch.setattr(learning, "_MOST_ROUNDS", 6)
    monkeypatch.setattr(replicates, "_NETWORK_REPLICATES", 1)


@pytest.fixture
def states(source):
    return source(forked, low=[-1, -9, 0, 0], high=[1, 9, 1, 9])


def surrogate(states, targets, **options):
    visits = states.collect(1, 8000)
    return fit_surrogates(visits, targets, states.columns, states.owner, seed=0, workers=Workers(1), **options)[0]


def test_the_vae_learns_two_modes_and_leaves_torchs_generator_alone(fit, states, draws):
    before = torch.get_rng_state()
    fitted = Fitted.from_arrays(fit("vae", states, n_states=8000).to_arrays())
    assert torch.equal(torch.get_rng_state(), before)
    x, square, positive, constant = draws(fitted.replicates, [0, 0.64, 0, 0], [0, 1, 0, 0], 2000).T
    assert np.mean(np.abs(np.abs(x) - 0.8) < 0.15) > 0.9
    assert np.mean(positive == (x > 0)) > 0.95
    assert positive.mean() == pytest.approx(0.5, abs=0.1)
    assert (np.abs(x).max() <= 1, set(square), set(constant)) == (True, {np.float32(0.64)}, {3})
    x = draws(fitted.alternatives, [0, 0.64, 0, 0], [0, 1, 0, 0], 2000)[:, 0]
    assert np.mean(np.abs(np.abs(x) - 0.8) < 0.15) > 0.9


def test_the_surrogate_learns_conditional_probabilities(states):
    model = surrogate(states, lambda rows: np.eye(2)[(rows[:, 0] > 0.5).astype(int)], probabilities=True)
    model = Surrogate.from_arrays(model.to_arrays())
    observed = np.vstack([np.eye(3, 4), np.zeros(4)]) > 0
    expected = model.expect(np.tile(np.float32([0.8, 0.64, 1, 3]), (4, 1)), observed)
    np.testing.assert_allclose(expected[:, 1], [1, 0.5, 0.5, 0.25], atol=0.05)
    np.testing.assert_allclose(expected.sum(axis=1), 1)


def test_the_surrogate_leaves_out_missing_targets_even_when_gradients_are_off(states):
    def targets(rows):
        return np.stack([100 * rows[:, 0], np.where(rows[:, 0] > 0, rows[:, 0], np.nan)], axis=1)

    with torch.no_grad():
        model = surrogate(states, targets, probabilities=False)
    expected = model.expect(np.float32([[0, 0.64, 0, 0], [0, 0, 1, 0]]), np.eye(4)[1:3] > 0)
    np.testing.assert_allclose(expected / [100, 1], [[0, 0.8], [0.5, 0.5]], atol=0.07)


def test_a_device_that_is_not_there_is_refused(fit, states):
    with pytest.raises(InputError, match="device='cuda:99'"):
        fit("vae", states, device="cuda:99")
