import copy
import random
import sqlite3
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.monitor import Monitor

import sverl_gym as sv
from sverl_gym.explainer.locating import Locator
from sverl_gym.features.tracing import layers
from sverl_gym.simulator import Start
from sverl_gym.simulator.freezing import freeze
from tests.toys import Signals

FAMILIES = {
    "CartPole-v1": {},
    "Pendulum-v1": {},
    "Acrobot-v1": {},
    "MountainCarContinuous-v0": {},
    "FrozenLake8x8-v1": {},
    "Taxi-v4": {"is_rainy": True},
    "LunarLander-v3": {"enable_wind": True},
    "BipedalWalker-v3": {},
    "HalfCheetah-v5": {},
    "Ant-v5": {},
}


def problem_of(env):
    space = copy.deepcopy(env.action_space)
    space.seed(0)
    action = space.sample()
    problem = sv.Explainer(lambda observation: action, env, seed=0, n_jobs=1)._problem
    problem.examine()
    return problem


def located(env, state):
    problem = problem_of(env)
    locator = Locator(problem)
    (start,) = locator.starts(locator.read(state)).starts
    return problem.world.copies, start


def restored(env, state):
    copies, start = located(env, state)
    return copies.restore(start, 0)[0], copies.layout


def play(env, steps, seed):
    env.action_space.seed(seed)
    observation, _ = env.reset(seed=seed)
    for _ in range(steps):
        observation, _, terminated, truncated, _ = env.step(env.action_space.sample())
        if terminated or truncated:
            observation, _ = env.reset()
    return observation


def assert_same_future(env, twin, layout, slack=0.0):
    twin.np_random.bit_generator.state = env.np_random.bit_generator.state
    for _ in range(15):
        action = env.action_space.sample()
        steps = [one.step(copy.deepcopy(action)) for one in (env, twin)]
        ours, theirs = ([*layout.encode(step[0]), step[1], step[2]] for step in steps)
        np.testing.assert_allclose(theirs, ours, rtol=0, atol=slack)
        if any(steps[0][2:4]):
            break


@pytest.mark.parametrize("name", FAMILIES)
def test_a_snapshot_continues_exactly_like_the_original(name):
    env = sv.Recorder(gym.make(name, **FAMILIES[name]))
    play(env, 30, seed=1)  # a used instance
    observation = play(env, 12, seed=2)
    assert_same_future(env, *restored(env, sv.snapshot(env, observation)))


@pytest.mark.parametrize("name", ["LunarLander-v3", "HalfCheetah-v5"])
def test_a_recorded_observation_is_found_after_the_env_has_moved_on(name):
    env, witness = sv.Recorder(gym.make(name)), gym.make(name)
    observation = play(env, 12, seed=2)
    play(witness, 12, seed=2)
    play(env, 5, seed=3)
    assert_same_future(witness, *restored(env, observation))


def test_an_unseeded_reset_is_replayed():
    env = sv.Recorder(gym.make("LunarLander-v3"))
    env.reset()
    observation = env.step(2)[0]
    assert_same_future(env, *restored(env, observation))


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0", "Taxi-v4"])
def test_classic_control_and_tables_are_set_from_the_observation(name):
    env = gym.make(name)
    observation = play(env, 5, seed=4)
    assert_same_future(env, *restored(gym.make(name), observation), slack=1e-4)


def test_the_live_state_is_used_only_while_it_shows_the_observation():
    env = gym.make("Hopper-v5")
    env.unwrapped.model.opt.gravity[2] = -5
    observation = play(env, 3, seed=0)
    assert_same_future(env, *restored(env, observation))
    with pytest.raises(sv.RestoreError, match="Recorder"):
        restored(env, observation)


def test_box2d_without_a_recorder_is_refused():
    env = gym.make("LunarLander-v3")
    observation = play(env, 5, seed=0)
    for attempt in (lambda: restored(env, observation), lambda: sv.snapshot(env, observation)):
        with pytest.raises(sv.RestoreError, match="Recorder"):
            attempt()


def test_box2d_keeps_settings_edited_after_construction():
    env = sv.Recorder(gym.make("LunarLander-v3"))
    env.unwrapped.gravity = -3.0
    observation = play(env, 5, seed=0)
    assert_same_future(env, *restored(env, observation))


@pytest.mark.parametrize("name", ["CartPole-v1", "LunarLander-v3"])
def test_an_env_that_draws_in_a_window_is_restored_without_one(name, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    env = sv.Recorder(gym.make(name, render_mode="human"))
    env.unwrapped.metadata = {**env.unwrapped.metadata, "render_fps": 10_000}
    observation = play(env, 90, seed=0)
    twin, layout = restored(env, sv.snapshot(env, observation))
    assert twin.render_mode is None
    assert_same_future(env, twin, layout)
    assert twin.unwrapped.screen is None


WRAPPERS = {
    "stack": lambda env: wrappers.FrameStackObservation(env, 3),
    "delay": lambda env: wrappers.DelayObservation(env, 2),
    "sticky": lambda env: wrappers.StickyAction(env, 0.5),
    "time": lambda env: wrappers.TimeAwareObservation(env),
    "closure": lambda env: wrappers.TransformReward(env, lambda reward: reward + env.unwrapped.state[0]),
    "statistics": wrappers.RecordEpisodeStatistics,
}


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(sorted(WRAPPERS)), unique=True, max_size=3), st.integers(0, 6))
def test_any_stack_of_wrappers_is_restored(names, steps):
    env = gym.make("CartPole-v1")
    for name in sorted(names, key=lambda name: name != "time"):
        env = WRAPPERS[name](env)
    observation = play(env, steps, seed=5)
    assert_same_future(env, *restored(env, sv.snapshot(env, observation)))


def test_a_wrapper_with_a_memory_rules_out_setting_the_state():
    assert problem_of(wrappers.StickyAction(gym.make("CartPole-v1"), 0.1)).world.copies.placement is None


def test_copies_write_no_logs(tmp_path):
    env = Monitor(gym.make("CartPole-v1"), str(tmp_path / "log"))
    before = (tmp_path / "log.monitor.csv").read_text()
    assert sv.check(lambda observation: 0, env).mean_return > 5
    assert (tmp_path / "log.monitor.csv").read_text() == before
    env.close()


class OwnGenerator(Signals):
    def __init__(self):
        super().__init__(steps=50)
        self.rng = np.random.RandomState(3)

    def noise(self, size):
        return self.rng.standard_normal(size)


class GlobalGenerator(Signals):
    def noise(self, size):
        return np.random.standard_normal(size) + random.random()  # noqa: NPY002


@pytest.mark.parametrize("make", [Signals, OwnGenerator, GlobalGenerator, lambda: gym.make("LunarLander-v3")])
def test_each_rollout_has_its_own_repeatable_randomness(make):
    env = sv.Recorder(make())
    copies, start = located(env, play(env, 2, seed=0))
    first, again, other = (copies.restore(start, seed)[0].step(1)[0] for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


class Connected(Signals):
    def __init__(self):
        super().__init__()
        self.connection = sqlite3.connect(":memory:")

    def close(self):
        self.connection.close()


def test_an_env_that_cannot_be_copied_needs_a_factory():
    with closing(Connected()) as env, pytest.raises(sv.RestoreError, match="function that makes the env"):
        sv.check(lambda observation: 0, env)
    assert sv.check(lambda observation: 0, Connected).restore == "replay"


class Forgetful(Signals):
    def __getstate__(self):
        return {**vars(self), "t": 0}


def test_a_copy_that_silently_loses_state_is_not_trusted():
    env = Forgetful()
    with pytest.raises(sv.RestoreError, match="does not behave like the original"):
        restored(env, sv.snapshot(env, play(env, 2, seed=0)))


class Prices(Signals):
    def __init__(self, writes):
        super().__init__()
        self.history, self.writes = np.zeros(100_000), writes

    def step(self, action):
        if self.writes:
            self.history[self.t] = action
        return super().step(action)


@pytest.mark.parametrize("writes", [False, True])
def test_large_arrays_are_shared_only_if_they_are_never_written(writes):
    env = Prices(writes)
    simulator = problem_of(env).world.copies
    assert np.shares_memory(simulator.new().history, simulator.new().history) != writes
    assert not np.shares_memory(simulator.new().history, env.history)


class Levels(Signals):
    episode = 0

    def reset(self, *, seed=None, options=None):
        self.episode += 1
        return super().reset(seed=seed)

    def noise(self, size):
        return np.full(size, float(self.episode % 3))


def test_an_env_that_goes_through_its_levels_in_turn_shows_them_all():
    rows = problem_of(Levels()).occupancy.at_least(1000).rows
    assert np.bincount(rows[:, 0].astype(int)) / len(rows) == pytest.approx([1 / 3] * 3, abs=0.1)


def steps_left(env, played, action):
    """The steps that a return counts from a snapshot."""
    env = wrappers.TransformReward(env, lambda reward: 1.0)
    state = sv.snapshot(env, play(env, played, seed=0))
    result = sv.explain(lambda seen: action, env, state, scope=2, n_states=800, budget=20_000, seed=0, n_jobs=1)
    return result.full_value, " ".join(result.notes)


def test_a_time_limit_restarts_at_the_explained_state_and_no_other_clock_does():
    assert steps_left(wrappers.TimeLimit(Signals(steps=10**9), 30), 12, 0)[0] == 30
    left, notes = steps_left(Signals(steps=30), 12, 0)
    assert left == 18 and "own count of steps (t) runs on" in notes


def test_the_clock_runs_on_where_the_agent_can_see_it():
    left, notes = steps_left(wrappers.TimeAwareObservation(gym.make("Pendulum-v1")), 150, np.zeros(1, "f"))
    assert left == 50 and "part of the observation" in notes


def test_normalisers_stop_learning_and_rewards_are_raw():
    env = wrappers.NormalizeObservation(gym.make("Pendulum-v1"))
    env = wrappers.ClipReward(wrappers.NormalizeReward(env), -0.01, 0.01)
    twin, _ = restored(env, sv.snapshot(env, play(env, 20, seed=0)))
    (normaliser,) = (layer for layer in layers(twin) if isinstance(layer, wrappers.NormalizeObservation))
    mean, raw = normaliser.obs_rms.mean.copy(), freeze(env.unwrapped).thaw()
    assert twin.step(np.zeros(1))[1] == raw.step(np.zeros(1))[1]
    assert np.array_equal(normaliser.obs_rms.mean, mean)


def test_the_vector_cartpole_is_used_only_for_the_real_one():
    plain, heavy = gym.make("CartPole-v1"), gym.make("CartPole-v1")
    heavy.unwrapped.gravity = 20.0
    for env, native in [(plain, True), (heavy, True), (WRAPPERS["closure"](plain), False)]:
        simulator = problem_of(env).world.copies
        env.reset(seed=3)
        with simulator.open([Start()], [3]) as fleet:
            assert (type(fleet).__name__ == "CartPoleFleet") == native
            for action in (0, 1, 1, 0):
                np.testing.assert_allclose(fleet.step(np.array([action]))[0][0], env.step(action)[0], rtol=1e-6)
