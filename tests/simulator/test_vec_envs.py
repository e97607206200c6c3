import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common import vec_env
from stable_baselines3.common.envs import FakeImageEnv, SimpleMultiObsEnv

import sverl_gym as sv
from sverl_gym.features import Layout
from sverl_gym.simulator.freezing import freeze
from sverl_gym.simulator.units import SensorUnits
from sverl_gym.simulator.vec_envs import plain_env
from tests.simulator.test_restoring import restored


def dummy(make):
    return vec_env.DummyVecEnv([make, make])


def pendulum():
    return dummy(lambda: gym.make("Pendulum-v1"))


STACKS = {
    "normalize": lambda: vec_env.VecNormalize(vec_env.VecMonitor(pendulum())),
    "stack of normalized": lambda: vec_env.VecFrameStack(vec_env.VecNormalize(pendulum()), 3),
    "normalized stack": lambda: vec_env.VecNormalize(vec_env.VecFrameStack(pendulum(), 3)),
    "images": lambda: vec_env.VecTransposeImage(vec_env.VecFrameStack(dummy(lambda: FakeImageEnv(3, 36, 40)), 2)),
    "dict": lambda: vec_env.VecFrameStack(vec_env.VecNormalize(dummy(SimpleMultiObsEnv), norm_obs_keys=["vec"]), 2),
}


def warm_up(stack):
    stack.seed(0)
    stack.action_space.seed(0)
    stack.reset()
    for _ in range(2):
        advance(stack)
    if normalizer := vec_env.unwrap_vec_normalize(stack):
        normalizer.training = False
    return advance(stack)[0]


def advance(stack):
    actions = np.array([stack.action_space.sample() for _ in range(stack.num_envs)])
    batch = stack.step(actions)[0]
    return {key: part[0] for key, part in batch.items()} if isinstance(batch, dict) else batch[0], actions[0]


@pytest.mark.parametrize("name", STACKS)
def test_a_vec_env_stack_and_its_plain_form_show_the_same(name):
    stack = STACKS[name]()
    warm_up(stack)
    twin = freeze(plain_env(stack)).thaw()
    layout = Layout(twin.observation_space)
    for _ in range(3):
        expected, action = advance(stack)
        row = layout.encode(twin.step(action)[0])
        np.testing.assert_allclose(row, layout.encode(expected), rtol=1e-6)
        assert np.all((layout.columns.low <= row) & (row <= layout.columns.high))


def test_states_are_shown_in_the_sensors_units():
    stack = STACKS["stack of normalized"]()
    observation, plain = warm_up(stack), plain_env(stack)
    sensed = SensorUnits(plain, Layout(plain.observation_space))(observation)
    np.testing.assert_allclose(sensed[-3:], stack.venv.get_original_obs()[0], atol=1e-5)


def test_a_recorder_inside_a_stack_finds_the_outer_observation():
    stack = vec_env.VecFrameStack(dummy(lambda: sv.Recorder(gym.make("LunarLander-v3"))), 2)
    observation = warm_up(stack)
    expected = stack.step(np.zeros(2, int))[0][0]
    twin, _ = restored(stack, observation)
    assert np.array_equal(twin.step(0)[0], expected)


def test_a_subprocess_env_is_fetched_with_its_state_and_left_running():
    stack = vec_env.SubprocVecEnv([lambda: gym.make("Hopper-v5")], start_method="fork")
    try:
        twin, _ = restored(stack, warm_up(stack))
        expected, action = advance(stack)
        assert np.array_equal(twin.step(action)[0], expected)
        assert not stack.has_attr("sverl_courier")
    finally:
        stack.close()


def test_an_unknown_vec_wrapper_is_refused():
    class Doubling(vec_env.VecCheckNan):
        pass

    with pytest.raises(sv.InputError, match="Doubling"):
        plain_env(Doubling(pendulum()))
