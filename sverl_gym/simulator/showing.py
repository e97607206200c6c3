"""Any kind of env, with its observations passed through a function that takes one or a batch."""

import sys
from collections.abc import Callable
from typing import Any

import gymnasium as gym

from sverl_gym.errors import InputError


def showing(env: Any, function: Callable[[Any], Any]) -> Any:
    if isinstance(env, gym.Env):
        return gym.wrappers.TransformObservation(env, function, env.observation_space)
    if isinstance(env, gym.vector.VectorEnv):
        return gym.wrappers.vector.TransformObservation(env, function)
    vec_envs = sys.modules.get("stable_baselines3.common.vec_env")
    if not (vec_envs and isinstance(env, vec_envs.VecEnv)):
        raise InputError(f"wrap takes a Gymnasium env or vector env, or an SB3 VecEnv; got {type(env).__name__}.")

    class VecShowing(vec_envs.VecEnvWrapper):  # type: ignore[name-defined]
        def reset(self) -> Any:
            return function(self.venv.reset())

        def step_wait(self) -> tuple:
            observations, rewards, dones, infos = self.venv.step_wait()
            for info in infos:
                if "terminal_observation" in info:
                    info["terminal_observation"] = function(info["terminal_observation"])
            return function(observations), rewards, dones, infos

    return VecShowing(env)
