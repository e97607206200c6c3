"""The file that `VecNormalize.save` writes."""

from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
lazy from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sverl_gym.errors import InputError
from sverl_gym.loading.pickles import Unpickler, as_space

_OPTIONS = ("norm_obs", "clip_obs", "clip_reward", "gamma", "epsilon", "norm_obs_keys")
_PRIOR_COUNT = 1e-4
"""SB3's running moments start as this many observations of mean 0 and variance 1."""
_FEWEST_OBSERVATIONS = 100


class Statistics:
    """The settings and the moments of a saved `VecNormalize`."""

    def __init__(self, file: Path) -> None:
        try:
            with file.open("rb") as stream:
                saved = Unpickler(stream).load()
        except Exception as error:  # unpickling can raise anything
            raise InputError(f"{file} is not a file that VecNormalize.save wrote ({error}).") from error
        if not isinstance(saved, VecNormalize):
            raise InputError(f"{file} holds a {type(saved).__name__}. Pass the file that VecNormalize.save wrote.")
        self._file, self._state = file, vars(saved)

    def around(self, env: VecEnv) -> VecNormalize:
        """The env under these statistics, frozen. Rewards stay raw, so that what it pays is the agent's return."""
        space = as_space(self._state["observation_space"])
        if _shapes(space) != _shapes(env.observation_space):
            raise InputError(
                f"{self._file} holds statistics for observations {space}, and the env shows {env.observation_space}. "
                "Check the env's id and arguments."
            )
        options = {key: self._state[key] for key in _OPTIONS if key in self._state}
        wrapper = VecNormalize(env, training=False, norm_reward=False, **options)
        vars(wrapper).update({key: self._state[key] for key in ("obs_rms", "ret_rms") if key in self._state})
        return wrapper

    def constants(self) -> np.ndarray | None:
        """Each reading's one value in all of training, or NaN where it varied. None if the moments cannot tell."""
        moments: Any = self._state.get("obs_rms")
        if np.ndim(getattr(moments, "mean", 0)) != 1 or moments.count < _FEWEST_OBSERVATIONS:
            return None
        only_the_prior = moments.var * moments.count < 2 * _PRIOR_COUNT * (1 + moments.mean**2)
        # ARS adds the prior again at each merge of its workers' moments, which leaves a mean of zero exact.
        always_zero = (moments.mean == 0) & (moments.var < 1e-6)
        return np.where(only_the_prior | always_zero, moments.mean, np.nan)


def _shapes(space: spaces.Space) -> Any:
    return {key: _shapes(part) for key, part in space.items()} if isinstance(space, spaces.Dict) else space.shape
