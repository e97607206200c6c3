"""Envs that look simpler in their first steps than they are. Each once gave a plausible wrong number."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import TimeLimit, TransformObservation
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import sverl_gym as sv
from tests.toys import Signals, SignReader

QUICK = {"seed": 0, "n_jobs": 1, "progress": False, "n_states": 1_000}


class Walk(gym.Env):
    """Action 1 moves one cell on. `state` is the observation: the cell, and a column for subclasses to use."""

    observation_space, action_space = gym.spaces.Box(0, 1000, (2,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.zeros(2, np.float32)
        self.begin()
        return self.state.copy(), {}

    def step(self, action):
        self.state[0] += action
        reward, terminated, truncated = self.outcome(self.state[0])
        return self.state.copy(), float(reward), terminated, truncated, {}


class Hunger(Walk):
    def begin(self):
        self.hunger = 0

    def outcome(self, cell):
        fed = cell > 0 and cell % 15 == 0
        self.hunger = 0 if fed else self.hunger + 1
        return fed, self.hunger >= 30, False


class Key(Walk):
    def begin(self):
        self.has_key = False

    def outcome(self, cell):
        self.has_key |= bool(cell == 25)
        return 10 * (cell == 30 and self.has_key), cell == 30, False


class Night(Walk):
    def begin(self):
        self.t = 0

    def outcome(self, cell):
        self.t += 1
        self.state[1] = self.t >= 50
        return 10 if self.t >= 50 else 1, False, self.t >= 100


class Timed(Walk):
    def begin(self):
        pass

    def outcome(self, cell):
        self.state[1] += 1
        return 1, False, False


def forward(observation):
    return 1


def full_value(env, step, bare, **options):
    env = sv.Recorder(env)
    env.reset(seed=0)
    observation = [env.step(1)[0] for _ in range(step)][-1]
    return sv.explain(
        forward, env, observation if bare else sv.snapshot(env, observation), **QUICK, **options
    ).full_value


def test_a_counter_that_the_game_resets_is_no_time_limit():
    assert sv.Explainer(forward, TimeLimit(Hunger(), 150), **QUICK).evaluate().mean == 10


def test_state_that_appears_late_rules_out_setting_the_env_from_its_observation():
    assert full_value(TimeLimit(Key(), 60), 27, bare=True) == 10


def test_a_clock_that_the_world_depends_on_is_not_rewound():
    assert full_value(Night(), 60, bare=False, horizon=10) == 100


def test_a_visible_clock_runs_on_from_a_bare_observation():
    assert full_value(TimeLimit(Timed(), 100), 90, bare=True) == 10


def test_whole_number_actions_get_no_jitter():
    class Orders(Signals):
        def step(self, action):
            observation, _, *rest = super().step(0)
            return observation, float(action[0]), *rest

    env = Orders()
    env.action_space = gym.spaces.Box(0, 10, (1,), np.int64)
    assert sv.Explainer(lambda seen: [3], env, **QUICK).evaluate(budget=2000).mean == 15


def test_a_scaled_discrete_observation_is_valued_over_its_hidden_states():
    env = TransformObservation(gym.make("Blackjack-v1"), lambda hand: np.float32(hand) / 32, gym.spaces.Box(0, 1, (3,)))
    env.reset(seed=0)
    env.unwrapped.player, env.unwrapped.dealer = [10, 8], [10, 7]
    result = sv.explain(lambda seen: int(seen[0] < 17 / 32), env, np.float32([18, 10, 0]) / 32, budget=2_000, **QUICK)
    assert abs(result.full_value + 0.24) < 4.5 * result.full_stderr + 0.01


def test_an_attribute_that_shares_a_name_with_the_model_protocol_is_not_mistaken_for_it():
    env = Key()
    env.hidden_state = np.ones(3)
    assert full_value(TimeLimit(env, 60), 27, bare=True) == 10


def test_a_recording_from_inside_a_normaliser_is_explained_as_the_agent_saw_it():
    recorder = sv.Recorder(Signals())
    stack = VecNormalize(DummyVecEnv([lambda: recorder]), training=False)
    stack.obs_rms.mean[:] = [-0.01, 5, 5]
    first = stack.reset()[0]
    stack.step(np.zeros(1, int))
    explainer = sv.Explainer(SignReader(), stack, **QUICK)
    inside, outside = (explainer.explain(state, kind="policy") for state in (recorder.snapshots()[0], first))
    assert np.array_equal(inside.values, outside.values)
    bare = Signals()
    with pytest.raises(sv.InputError, match="without FrozenNormalize"):
        explainer.explain(sv.snapshot(bare, bare.reset(seed=0)[0]))


def test_a_space_that_the_class_holds_is_not_disturbed():
    Walk.action_space.seed(0)
    before = Walk.action_space.np_random.bit_generator.state
    sv.Explainer(forward, TimeLimit(Key(), 60), **QUICK).evaluate()
    assert Walk.action_space.np_random.bit_generator.state == before


def test_a_pygame_env_keeps_its_sprites_and_canvas():
    pygame = pytest.importorskip("pygame")

    class Sprite(gym.Env):
        observation_space, action_space = gym.spaces.Box(0, 255, (16, 16, 3), np.uint8), gym.spaces.Discrete(2)

        def __init__(self):
            self.canvas, self.body = pygame.Surface((16, 16)), pygame.Rect(0, 0, 4, 4)

        def reset(self, *, seed=None, options=None):
            self.body.x = 0
            return self.step(0)[0], {}

        def step(self, action):
            self.body.x += int(action)
            self.canvas.fill("black")
            self.canvas.fill("white", self.body)
            return pygame.surfarray.array3d(self.canvas), 1.0, self.body.x >= 6, False, {}

    assert sv.check(forward, TimeLimit(Sprite(), 20)).mean_return == 6


class Series(Walk):
    data = np.random.default_rng(0).random(100)

    def begin(self):
        self.t, self.day = 0, int(self.np_random.integers(70))

    def outcome(self, cell):
        self.t, self.day = self.t + 1, self.day + 1
        self.state[:] = self.data[self.day]
        return 1, False, self.t >= 30


def test_an_episode_that_reads_a_series_is_not_run_off_its_end():
    assert full_value(Series(), 25, bare=False) == 5
    overall = sv.explain(forward, Series(), budget=5_000, **QUICK)
    assert abs(overall.full_value - 15.5) <= 4.5 * overall.full_stderr
    assert "runs on" in overall.notes[0]


def test_a_recording_inside_a_normaliser_is_repeated_although_the_env_draws_globally():
    class Global(Signals):
        def noise(self, size):
            return np.random.standard_normal(size)  # noqa: NPY002

    stack = VecNormalize(DummyVecEnv([lambda: sv.Recorder(Global())]), training=False)
    stack.reset()
    state = stack.step(np.zeros(1, int))[0]
    stack.step(np.zeros(1, int))
    assert sv.explain(SignReader(), stack, state, budget=2_000, **QUICK).diagnostics["restore"] == "copy"


def test_a_recording_behind_a_wrapper_that_changes_actions_is_refused():
    env = gym.wrappers.TransformAction(sv.Recorder(TimeLimit(Key(), 60)), lambda action: 1 - action, None)
    env.reset(seed=0)
    env.step(0)
    with pytest.raises(sv.RestoreError, match="outermost"):
        sv.Explainer(lambda seen: 0, env, **QUICK).explain_episode()
