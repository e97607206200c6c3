import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from hypothesis import given, settings
from hypothesis import strategies as st

from sverl_gym.errors import InputError
from sverl_gym.features import Layout, find_features, find_layout, read_state, read_states

LEAVES = st.sampled_from(
    [
        spaces.Box(-1, 1, (3,)),
        spaces.Box(-np.inf, np.inf, (2, 2), np.float64),
        spaces.Box(0, 255, (2,), np.uint8),
        spaces.Box(-3, 3, (1,), np.int64),
        spaces.Discrete(4, start=-2),
        spaces.MultiDiscrete([2, 5], start=[1, -1]),
        spaces.MultiBinary(3),
    ]
)
SPACES = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from("abc"), inner, min_size=1).map(spaces.Dict)
    ),
    max_leaves=5,
)


def plain(value):
    if isinstance(value, dict):
        return {key: plain(part) for key, part in value.items()}
    return tuple(map(plain, value)) if isinstance(value, tuple) else np.asarray(value).tolist()


@given(SPACES, st.integers(1, 6))
@settings(derandomize=True, deadline=None, max_examples=80)
def test_every_way_of_passing_observations_gives_the_rows_that_decode_to_them(space, count):
    env = gym.Env()
    env.observation_space = space
    space.seed(0)
    observations = [space.sample() for _ in range(count)]
    layout = find_layout(env)
    features = find_features(env, layout)
    rows = layout.encode_many(observations)

    assert data_equivalence([plain(o) for o in layout.decode_each(rows)], [plain(o) for o in observations])
    np.testing.assert_array_equal(read_states(layout, features, observations), rows)
    np.testing.assert_array_equal(read_state(layout, plain(observations[0])), rows[0])
    assert len(set(features.names)) == len(features) == layout.n_columns
    assert all(space.contains(o) for o in layout.decode_each(layout.random_rows(5, np.random.default_rng(0))))


def test_taxis_columns_are_its_own_decoding():
    env = gym.make("Taxi-v4")
    rows = find_layout(env).encode_many(range(500))
    assert rows.tolist() == [list(env.unwrapped.decode(state)) for state in range(500)]


def test_a_lake_that_is_not_square_is_split_by_its_own_width():
    env = gym.make("FrozenLake-v1", desc=["SFF", "FFG"])
    assert find_layout(env).encode(4).tolist() == [1, 1]


def test_renumbered_states_are_not_split():
    env = gym.make("FrozenLake-v1")
    env = gym.wrappers.TransformObservation(env, lambda state: 15 - state, env.observation_space)
    assert find_features(env, find_layout(env)).names == ("obs",)


def test_a_wrapper_that_needs_the_real_taxi_leaves_its_parts():
    class Shaped(gym.Wrapper):
        def reset(self, **options):
            state, info = self.env.reset(**options)
            self.first_row = next(iter(self.unwrapped.decode(state)))
            return state, info

    assert find_layout(Shaped(gym.make("Taxi-v4"))).n_columns == 4


def test_text_is_refused_with_the_way_out():
    with pytest.raises(InputError, match=r"'mission'.*FilterObservation"):
        Layout(spaces.Dict({"mission": spaces.Text(5), "x": spaces.Discrete(2)}))
