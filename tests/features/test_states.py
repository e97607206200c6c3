import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium import spaces

from sverl_gym.errors import InputError
from sverl_gym.features import find_features, find_layout, read_state, read_states

NAMES = ["cart_position", "cart_velocity", "pole_angle", "pole_angular_velocity"]
LOG = np.arange(24, dtype=np.float32).reshape(6, 4) / 7
STATE = LOG[5]  # outside CartPole's bounds, as real observations sometimes are


def features_of(env, features=None):
    env = gym.make(env) if isinstance(env, str) else env
    return find_features(env, find_layout(env), features)


def one(env, state):
    features = features_of(env)
    return read_state(features.layout, state, features)


def many(env, states, features=None):
    features = features_of(env, features)
    return read_states(features.layout, features, states)


@pytest.mark.parametrize(
    "state",
    [
        STATE.tolist(),
        tuple(STATE),
        STATE.astype(float),
        STATE[None],
        torch.tensor(STATE, requires_grad=True),
        pd.DataFrame(LOG, columns=NAMES)[NAMES[::-1]].iloc[5],
    ],
)
def test_forms_of_one_state(state):
    row = one("CartPole-v1", state)
    assert row.dtype == np.float32 and row.tolist() == STATE.tolist()


@pytest.mark.parametrize("state", [328, np.int64(328), np.array([328]), 328.0, (3, 1, 2, 0), [[3, 1, 2, 0]]])
def test_taxi_takes_its_integer_or_its_parts(state):
    assert one("Taxi-v4", state).tolist() == [3, 1, 2, 0]


@pytest.mark.parametrize(
    ("env", "state", "message"),
    [
        ("CartPole-v1", [0, 0, 0], r"shape \(3,\)"),
        ("CartPole-v1", LOG, "explain_many"),
        ("CartPole-v1", [0, np.nan, 0, 0], "NaN at position 1"),
        ("CartPole-v1", [0, 1e300, 0, 0], "outside"),
        ("CartPole-v1", [0, None, 0, 0], "not a regular array"),
        ("CartPole-v1", "upright", "not a regular array"),
        ("CartPole-v1", (STATE, {}), r"\(observation, info\) pair"),
        ("CartPole-v1", (STATE, 1.0, False, False, {}), "whole step"),
        ("CartPole-v1", (STATE[None], [1.0], [False], [{}]), "whole step"),
        ("Taxi-v4", (328, {"prob": 1.0}), "pair"),
        ("Taxi-v4", 500, "outside"),
        ("Taxi-v4", -1, "outside"),
        ("Taxi-v4", 2.9, "whole numbers"),
        ("Taxi-v4", (3, 1, 2, 4), "outside"),
        ("Blackjack-v1", ((14, 10, 0), {}), "pair"),
        ("Blackjack-v1", (14, 10), "tuple of 3"),
        ("Blackjack-v1", (14, 11, 0), "outside"),
    ],
)
def test_what_cannot_be_a_state_is_refused(env, state, message):
    with pytest.raises(InputError, match=message):
        one(env, state)


@pytest.mark.parametrize(
    "states",
    [
        list(LOG),
        torch.tensor(LOG),
        list(torch.tensor(LOG)),
        LOG.reshape(2, 3, 4).swapaxes(0, 1),
        pd.DataFrame(LOG),
        pd.DataFrame(LOG, columns=[*"0123"]),
        pd.DataFrame(LOG, columns=[f" {name.replace('_', ' ').title()}" for name in NAMES]).iloc[:, ::-1],
        pd.DataFrame(LOG, columns=NAMES).assign(note="text")[["note", *NAMES[::-1]]],
    ],
)
def test_forms_of_many_states(states):
    np.testing.assert_array_equal(many("CartPole-v1", states), LOG)


def test_a_frame_is_matched_by_the_users_names_and_through_groups():
    np.testing.assert_array_equal(many("CartPole-v1", pd.DataFrame(LOG, columns=[*"dcba"]), [*"abcd"]), LOG[:, ::-1])
    frame = pd.DataFrame(LOG, columns=NAMES)[NAMES[::-1]]
    np.testing.assert_array_equal(many("CartPole-v1", frame, {"pole": [2, 3]}), LOG)


@pytest.mark.parametrize(
    ("states", "message"),
    [
        ([], "empty"),
        (STATE, "put it in a list"),
        (LOG[:, :3], r"\(n_states, 4\)"),
        ("log.csv", "must be a list"),
        ([(STATE, {})] * 3, "pair"),
        (np.where(LOG[2, 1] == LOG, np.nan, LOG), "NaN at position 1 of state 2"),
        (pd.DataFrame(LOG[:, :3], columns=NAMES[:3]), "lacks.*pole_angular_velocity.*there are 3"),
        (pd.DataFrame(LOG, columns=["Pole angle", "a", "b", "c"]), "nothing shows"),
        (pd.DataFrame(LOG, columns=["theta", "omega", "x", "v"]), r"nothing shows.*to_numpy\(\)"),
        (pd.DataFrame(LOG, columns=["s0", "s1", "s2", "s3"]), "names of their own"),
        (pd.DataFrame(LOG, columns=NAMES).rename(columns=str.upper).assign(Pole_angle=0), "more than one"),
        (pd.DataFrame(LOG, columns=["a", "b", "c", "reward"]), "'reward' does not look like"),
        (pd.DataFrame(LOG)[[1, 0, 2, 3]], "out of order"),
        (pd.DataFrame(LOG, columns=NAMES).assign(pole_angle="high"), "must hold numbers"),
    ],
)
def test_what_cannot_be_a_log_is_refused(states, message):
    with pytest.raises(InputError, match=message):
        many("CartPole-v1", states)


def test_numbered_columns_fit_features_without_names_only_in_order():
    env = gym.Env()
    env.observation_space = spaces.Box(0, 9, (4,))
    for labels in ("s0 s1 s2 s3", "x[1] x[2] x[3] x[4]"):
        np.testing.assert_array_equal(many(env, pd.DataFrame(LOG, columns=labels.split())), LOG)
    for labels in ("s1 s0 s2 s3", "s0 s1 s2 s4", "x0 x1 v2 v3", "a b c d", "action0 action1 action2 action3"):
        with pytest.raises(InputError, match="not read by position"):
            many(env, pd.DataFrame(LOG, columns=labels.split()))


def test_names_that_differ_only_in_case_are_not_confused():
    frame = pd.DataFrame(LOG, columns=[*"xXvw"])
    np.testing.assert_array_equal(many("CartPole-v1", frame, [*"XxVw"]), LOG[:, [1, 0, 2, 3]])
    with pytest.raises(InputError, match=r"lacks the columns \['X'\]"):
        many("CartPole-v1", frame.drop(columns="X"), [*"XxVw"])


def test_logs_of_nested_and_packed_observations():
    hands = [[14, 10, 0], [20, 3, 1]]
    for states in (hands, np.array(hands), tuple(np.array(hands).T), pd.DataFrame(hands)):
        assert many("Blackjack-v1", states).tolist() == hands
    for states in ([328, 0], [(3, 1, 2, 0), (0, 0, 0, 0)], pd.DataFrame({"state": [328, 0]})):
        assert many("Taxi-v4", states).tolist() == [[3, 1, 2, 0], [0, 0, 0, 0]]
    env = gym.Env()
    env.observation_space = spaces.Dict({"a": spaces.Discrete(3), "b": spaces.Box(0, 9, (2,))})
    for states in ({"b": [[3, 4], [5, 6]], "a": [1, 2]}, [{"a": 1, "b": [3, 4]}, {"a": 2, "b": [5, 6], "c": "x"}]):
        assert many(env, states).tolist() == [[1, 3, 4], [2, 5, 6]]
    with pytest.raises(InputError, match="1 of a, 2 of b"):
        many(env, {"a": [1], "b": [[3, 4], [5, 6]]})
