from itertools import combinations, permutations
from math import factorial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sverl_gym.errors import InputError, TooLargeError
from sverl_gym.shapley import all_coalitions, exact_values
from sverl_gym.shapley.exact import exact_interactions

tables = st.builds(
    lambda n, seed: np.random.default_rng(seed).normal(size=(2**n, 2)), st.integers(1, 5), st.integers(0, 999)
)


def test_a_coalitions_row_is_its_bit_mask():
    assert (all_coalitions(10) @ 2 ** np.arange(10)).tolist() == list(range(1024))
    assert all_coalitions(0).shape == (1, 0)


@settings(derandomize=True, deadline=None, max_examples=20)
@given(tables)
def test_values_are_the_mean_gain_over_all_orders(table):
    n = len(table).bit_length() - 1
    total = np.zeros((n, 2))
    for order in permutations(range(n)):
        total[list(order)] += np.diff(table[np.cumsum([0, *(2**player for player in order)])], axis=0)
    np.testing.assert_allclose(exact_values(table), total / factorial(n), atol=1e-12)


@settings(derandomize=True, deadline=None, max_examples=20)
@given(tables)
def test_interactions_follow_their_definition(table):
    n = len(table).bit_length() - 1
    expected = np.zeros((n, n, 2))
    for i, j in combinations(range(n), 2):
        for mask in (mask for mask in range(2**n) if not mask & (2**i + 2**j)):
            weight = factorial(mask.bit_count()) * factorial(n - 2 - mask.bit_count()) / factorial(n - 1)
            joint = table[mask + 2**i + 2**j] - table[mask + 2**i] - table[mask + 2**j] + table[mask]
            expected[[i, j], [j, i]] += weight * joint
    np.testing.assert_allclose(exact_interactions(table), expected, atol=1e-12)


def test_a_null_player_gets_exactly_zero():
    table = np.tile(np.random.default_rng(0).normal(size=(8, 1)), (2, 1))
    assert exact_values(table)[3, 0] == 0


def test_bad_sizes_are_refused():
    with pytest.raises(TooLargeError, match="25 features"):
        all_coalitions(25)
    with pytest.raises(InputError, match=r"\(6, 1\)"):
        exact_values(np.zeros((6, 1)))
