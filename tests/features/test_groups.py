import gymnasium as gym
import numpy as np
import pytest

from sverl_gym.errors import InputError
from sverl_gym.features import find_features, find_layout


def cartpole(features=None):
    env = gym.make("CartPole-v1")
    return find_features(env, find_layout(env), features)


@pytest.mark.parametrize("members", [[2, 3], slice(2, None), range(2, 4), np.array([-1, 2]), ["pole_angle", 3]])
def test_columns_outside_the_groups_keep_their_features(members):
    features = cartpole({"pole": members})
    assert features.names == ("pole", "cart_position", "cart_velocity")
    assert features.expand(np.array([[True, False, True]])).tolist() == [[False, True, True, True]]
    np.testing.assert_array_equal(features.values(np.array([[1, 2, 3, 4]])), [[np.nan, 1, 2]])


def test_a_list_renames():
    features = cartpole(["x", "v", "a", "w"])
    assert features.names == features.column_names == ("x", "v", "a", "w")
    assert features.coalition(["a", 0]).tolist() == [False, True, False, True]
    assert features.coalition("v").tolist() == [True, False, True, True]
    assert features.coalition([]).all()


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ({"a": [0, 1], "b": [1]}, "overlap.*cart_velocity.*'a' and 'b'"),
        ({"a": [0, 0]}, "twice"),
        ({"a": [4]}, "out of range"),
        ({"a": slice(0, 9)}, "out of range"),
        ({"a": []}, "empty"),
        ({"a": [True, False]}, "name or its index"),
        ({"a": ["pole_angel"]}, "Did you mean 'pole_angle'"),
        ({"pole_angle": [0]}, "Two features would be called 'pole_angle'"),
        (["a", "b", "a", "c"], "Two features"),
        (["a", "b"], "2 names.*4 features"),
        ([[0, 1], [2, 3]], "list of names"),
        ("keys", "needs a Dict"),
        ("rows", "needs a table"),
        ("patches", '"keys" or "rows"'),
    ],
)
def test_bad_groupings_are_refused(features, message):
    with pytest.raises(InputError, match=message):
        cartpole(features)


@pytest.mark.parametrize(("hidden", "message"), [("cart_pos", "mean 'cart_position'"), ([7], "out of range")])
def test_unknown_hidden_features_are_refused(hidden, message):
    with pytest.raises(InputError, match=message):
        cartpole().coalition(hidden)
