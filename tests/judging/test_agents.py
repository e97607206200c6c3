"""Agents as users write them. Each right value comes from a plain loop or a closed form."""

import os

import gymnasium as gym
import joblib
import numpy as np
import pytest
import threadpoolctl
from gymnasium.wrappers import TimeLimit
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import sverl_gym as sv
from sverl_agents import cartpole_ppo
from sverl_gym.workers import Workers, one_thread
from tests.toys import Signals, plain_return

QUICK = {"seed": 0, "n_jobs": 1, "progress": False, "n_states": 1600}


class Room(gym.Env):
    """Switching the heater costs 1, so a thermostat that forgets whether it is on pays dearly."""

    observation_space, action_space = gym.spaces.Box(0, 50, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.degrees, self.heating = 18.25, 0
        return np.float32([self.degrees]), {}

    def step(self, action):
        switched, self.heating = action != self.heating, action
        self.degrees += 0.5 if action else -0.5
        return np.float32([self.degrees]), -float(switched), False, False, {}


class Thermostat:
    def __init__(self):
        self.on = 0

    def __call__(self, seen):
        self.on = int(seen[0] < 19 or (self.on and seen[0] < 21))
        return self.on


class LoggingThermostat(Thermostat):
    def __init__(self):
        super().__init__()
        self.log = open(os.devnull, "w")  # noqa: SIM115

    def __del__(self):
        self.log.close()


class RecurrentThermostat:
    def predict(self, seen, state=None, episode_start=None, deterministic=True):
        on = int(np.ravel(seen)[0] < 19 or (bool(state) and np.ravel(seen)[0] < 21))
        return on, on


def closure():
    memory = Thermostat()
    return lambda seen: memory(seen)


@pytest.mark.parametrize("make", [Thermostat, LoggingThermostat, RecurrentThermostat, closure])
def test_each_rollout_has_its_own_copy_of_an_agent_with_a_memory(make):
    env = TimeLimit(Room(), 40)
    assert sv.Explainer(make(), env, **QUICK).evaluate().mean == plain_return(Thermostat(), env, 1) == -8


@pytest.mark.parametrize("step", [3, 8])
def test_a_recorded_state_carries_the_agents_memory(step):
    env, agent = sv.Recorder(TimeLimit(Room(), 40)), Thermostat()
    plain_return(agent, env, 1)
    result = sv.explain(agent, env, env.snapshots()[step], kind="policy", **QUICK)
    assert 19 < result.feature_values[0] < 21 and result.action == (step == 3)


def test_an_agent_that_has_lost_the_memory_it_began_with_is_refused():
    class Integrator:
        total = 0.0

        def __call__(self, seen):
            self.total += float(seen[1])
            return np.float32([np.tanh(self.total)])

    env, agent = sv.Recorder(gym.make("Pendulum-v1", max_episode_steps=20)), Integrator()
    plain_return(agent, env, 1)
    with pytest.raises(sv.RestoreError, match=r"reset\(\)"):
        sv.explain(agent, env, env.snapshots()[5], kind="policy", **QUICK)
    Integrator.reset = lambda self: vars(self).clear()
    result = sv.explain(agent, env, env.snapshots()[5], kind="policy", **QUICK)
    assert result.full_value == pytest.approx(env.tapes[0].actions[5])


class Shared:
    on = 0

    def __call__(self, seen):
        Shared.on = int(seen[0] < 20.5 and (seen[0] < 18 or Shared.on)) if seen[0] != 18.25 else 1
        Shared.calls = getattr(Shared, "calls", 0) + 1
        return Shared.on if Shared.calls % 7 else 0


def test_a_memory_that_copies_would_share_is_refused():
    with pytest.raises(sv.InputError, match="class attribute"):
        sv.check(Shared(), TimeLimit(Room(), 40), **QUICK)


def test_a_predict_that_misreads_batches_is_asked_one_at_a_time():
    class Centred:
        def predict(self, seen):
            return (seen[..., 0] > seen[..., 1].mean()).astype(int), None

    # The larger of two independent normal readings is positive three times in four.
    result = sv.Explainer(Centred(), Signals(), **QUICK).evaluate()
    assert abs(result.mean - 3.75) <= 4.5 * result.stderr < 0.3


def test_sb3s_action_reaches_the_env_without_the_spaces_start():
    env = gym.wrappers.TransformAction(
        gym.make("CartPole-v1", max_episode_steps=50), lambda a: a % 2, gym.spaces.Discrete(2, start=1)
    )
    agent = cartpole_ppo()
    agent.action_space = agent.policy.action_space = env.action_space
    assert sv.check(agent, env, **QUICK).mean_return == evaluate_policy(agent, env, 2, warn=False)[0] == 50


def test_a_trained_agent_behind_a_new_normaliser_is_refused():
    def stack():
        return VecNormalize(DummyVecEnv([lambda: gym.make("Pendulum-v1")]))

    agent = PPO("MlpPolicy", stack(), n_steps=64, n_epochs=1, seed=0).learn(64)
    with pytest.raises(sv.InputError, match="has seen 0 states"):
        sv.check(agent, stack())


def test_joblibs_own_setting_is_followed():
    with joblib.parallel_config(n_jobs=3):
        assert (Workers().n_jobs, Workers(2).n_jobs) == (3, 2)
    assert Workers().n_jobs == -1


def test_scikit_learn_keeps_to_one_thread():
    import sklearn.ensemble  # noqa: F401

    with threadpoolctl.threadpool_limits(2), one_thread():
        assert {pool["num_threads"] for pool in threadpoolctl.threadpool_info()} == {1}
