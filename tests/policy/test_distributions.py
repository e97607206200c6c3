import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from sverl_gym.features import Actions
from sverl_gym.policy import sample_choices
from sverl_gym.policy.distributions import Gaussian
from sverl_gym.randomness import SharedGenerator


@pytest.mark.parametrize(("tanh", "scaled"), [(False, False), (False, True), (True, True)])
@given(mean=st.floats(-8, 8), log_std=st.floats(-20, 2))
@settings(derandomize=True, deadline=None, max_examples=60)
def test_the_expected_action_is_the_integral_of_the_received_one(tanh, scaled, mean, log_std):
    z = np.linspace(-8, 8, 40_001)
    draws = mean + np.exp(log_std) * z
    draws = np.tanh(draws) if tanh else draws
    received = (1 + 2 * draws if scaled else draws).clip(-1, 3)
    gaussian = Gaussian(Actions(spaces.Box(-1, 3, (1,))), np.array([[mean]]), np.exp([[log_std]]), tanh, scaled)
    assert gaussian.outputs()[0, 0] == pytest.approx(np.average(received, weights=np.exp(-(z**2) / 2)), abs=2e-5)


def test_choices_follow_their_probabilities_and_impossible_ones_never_come():
    counts = np.bincount(sample_choices(np.tile([0, 0.2, 0, 0.8, 0], (20_000, 1)), np.random.default_rng(0)))
    assert counts[0] == counts[2] == 0 and len(counts) == 4
    assert counts[1] / 20_000 == pytest.approx(0.2, abs=0.012)


def test_rows_of_one_stream_share_their_draw():
    rng = SharedGenerator(np.random.PCG64(0), np.tile(np.arange(50), 2))
    first, second = sample_choices(np.full((100, 4), 0.25), rng).reshape(2, 50)
    assert (first == second).all() and len(set(first)) == 4
