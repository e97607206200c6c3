"""Any kind of env, with its observations passed through a function that takes one or a batch."""

import sys
from collections.abc import Callable
from typing import Any

import gymnasium as gym

from sverl_gym.errors import InputError
from sverl_gym.simulator.units import is_normalized
from sverl_gym.simulator.vec_envs import plain_env


def showing(env: Any, function: Callable[[Any], Any], normalized: bool) -> Any:
    """`normalized` says that the function takes normalised observations."""
    if isinstance(env, gym.Env):
        _require(is_normalized(env) or not normalized)
        return gym.wrappers.TransformObservation(env, function, env.observation_space)
    if isinstance(env, gym.vector.VectorEnv):
        return gym.wrappers.vector.TransformObservation(env, function)
    vec_envs = sys.modules.get("stable_baselines3.common.vec_env")
    if not (vec_envs and isinstance(env, vec_envs.VecEnv)):
        raise InputError(f"wrap takes a Gymnasium env or vector env, or an SB3 VecEnv; got {type(env).__name__}.")
    _require(vec_envs.unwrap_vec_normalize(env) is not None or not normalized or is_normalized(plain_env(env)))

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


def _require(units_agree: bool) -> None:
    if not units_agree:
        raise InputError(
            "The filler works on normalised observations, as the agent does, and this env has no normaliser. Wrap "
            "outside it, as in filler.wrap(VecNormalize.load(...))."
        )
