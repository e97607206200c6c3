import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sverl_gym.conditionals import Empirical
from sverl_gym.conditionals.empirical import distinct
from sverl_gym.errors import TooLargeError


class EvenLuck:
    """Evenly spaced numbers in place of random ones, so that frequencies are exact to one draw."""

    def random(self, size):
        return (np.arange(size[0]) + 0.5) / size[0]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(0, 2**31), st.integers(1, 5), st.integers(1, 60))
def test_draws_follow_the_weights_of_the_states_that_agree(seed, width, count):
    rng = np.random.default_rng(seed)
    states = distinct(rng.integers(-1, 2, (count, width)).astype(np.float32))[0]
    weights, row, observed = rng.random(len(states)), states[rng.integers(len(states))], rng.random(width) < 0.4
    drawn = Empirical(states, weights, states[:0]).sample(
        np.tile(row, (999, 1)), np.tile(observed, (999, 1)), EvenLuck()
    )
    expected = weights * ((states == row) | ~observed).all(axis=1)
    np.testing.assert_allclose(
        (drawn[:, None] == states).all(axis=2).mean(axis=0), expected / expected.sum(), atol=2e-3
    )


def test_without_a_match_it_takes_explored_states_evenly_and_then_the_true_state():
    model = Empirical(np.float32([[0, 0], [1, 5]]), np.array([1.0, 0.0]), np.float32([[0, 3], [1, 1], [1, 2]]))
    rows, observed = np.float32([[0, 9], [1, 9], [1, 9], [2, 9]]), np.tile([True, False], (4, 1))
    assert model.sample(rows, observed, EvenLuck()).tolist() == [[0, 0], [1, 1], [1, 2], [2, 9]]
    assert model.unmatched(rows, observed).tolist() == [False, True, True, True]


def test_a_state_of_tiny_weight_is_still_found():
    model = Empirical(np.float32([[0, 0], [0, 1], [1, 2]]), np.array([0.5, 0.5, 1e-30]), np.empty((0, 2)))
    rows = np.float32([[0, 7]] * 50 + [[1, 7]])
    assert model.sample(rows, np.tile([True, False], (51, 1)), np.random.default_rng(0))[-1].tolist() == [1, 2]


def test_negative_zero_is_zero():
    assert distinct(np.float32([[0.0, 1], [-0.0, 1]]))[1].tolist() == [2]


def test_an_index_past_the_limit_is_refused():
    states = np.arange(30_000, dtype=np.float32)[:, None]
    with pytest.raises(TooLargeError, match="30,000 distinct states"):
        Empirical(states, np.ones(30_000), states[:0]).unmatched(states[:1], np.ones((1, 1), bool))
