import itertools

import numpy as np
import pytest

from sverl_gym.equations import (
    Candidates,
    Excursions,
    agreement,
    conditional_means,
    local_returns,
    require_finite,
    restrict_to_legal,
)
from sverl_gym.errors import EndlessError


def test_illegal_actions_are_removed_and_the_rest_renormalised():
    probs = np.array([[0.5, 0.375, 0.125], [1.0, 0.0, 0.0]])
    assert restrict_to_legal(probs, np.array([False, True, True])).tolist() == [[0, 0.75, 0.25], [0, 0.5, 0.5]]


def test_a_group_agrees_only_if_all_its_columns_do():
    rows = np.array([[1, 2, 3, 9], [1, 0, 3, 9], [1, 2, 0, 9]])
    agree = agreement(rows, np.array([1, 2, 3, 0]), np.array([1, 0, 1, -1]))
    assert agree.tolist() == [[True, True], [False, True], [True, False]]


@pytest.mark.parametrize("count", [3, 400])  # few states are tested one by one, many go through superset sums
def test_means_weigh_each_output_and_fall_back_where_nothing_agrees(count):
    rng = np.random.default_rng(count)
    visited = Candidates(rng.random((count, 5)) < 0.25, rng.random((count, 2)), rng.integers(3, size=(count, 2)))
    others = Candidates(np.ones((2, 5), bool), np.array([[5.0, 6], [7, 8]]), np.ones(2))
    coalitions = np.array(list(itertools.product([False, True], repeat=5)))
    means = conditional_means(visited, lambda: others)(coalitions)
    for coalition, mean in zip(coalitions, means, strict=True):
        for output, fallback in enumerate([6, 7]):
            weights = visited.weights[:, output] * visited.agree[:, coalition].all(1)
            truth = np.average(visited.outputs[:, output], weights=weights) if weights.any() else fallback
            assert mean[output] == pytest.approx(truth)
    assert (means > 1).any()


STAY_OR_FINISH = Excursions(rewards=np.array([[-1.0], [9.0]]), returns=np.array([[1.0], [0.0]]))


@pytest.mark.parametrize(("gamma", "horizon", "truth"), [(1, None, 8), (1, 1, 4), (1, 3, 7), (0.5, None, 16 / 3)])
def test_a_wall_is_bumped_again_on_every_visit(gamma, horizon, truth):
    assert local_returns(np.array([[0.5, 0.5]]), STAY_OR_FINISH, gamma, horizon) == pytest.approx([truth])


def test_an_endless_loop_is_an_error_only_if_it_pays():
    stay = np.array([[1.0, 0.0]])
    free = Excursions(np.array([[0.0], [9.0]]), STAY_OR_FINISH.returns)
    assert local_returns(stay, free, 1, None) == [0]
    with pytest.raises(EndlessError, match=r"observes y \(and hides x\).*gamma.*horizon"):
        require_finite(local_returns(stay, STAY_OR_FINISH, 1, None), np.array([[False, True]]), ["x", "y"])


def test_rewards_that_cancel_around_an_endless_loop_have_no_sum():
    loop = Excursions(np.array([[1.0, -1.0]]), np.array([[0.0, 1.0]]))
    assert np.isnan(local_returns(np.ones((1, 1)), loop, 1, None)).all()
