"""Whatever the caller passes as an env, as one plain `gym.Env`. SB3's VecEnv wrappers become Gymnasium wrappers."""

import copy
import gc
import pickle
import sys
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from sverl_gym.errors import InputError, RestoreError
from sverl_gym.pickling import dumps
from sverl_gym.simulator.freezing import freeze_for_reset

_PASSIVE = ("VecMonitor", "VecCheckNan", "VecVideoRecorder")


def plain_env(env: Any) -> gym.Env:
    """A `gym.Env` as it is, or a view of a VecEnv's first env as it stands now. The view must not be stepped."""
    if isinstance(env, gym.Env):
        return env
    vec = sys.modules.get("stable_baselines3.common.vec_env")
    if vec is None or not isinstance(env, vec.VecEnv):
        hint = " For a Gymnasium vector env, pass one of its envs." if isinstance(env, gym.vector.VectorEnv) else ""
        raise InputError(
            f"env is a {type(env).__name__}. Pass a gymnasium.Env, its id, a function that makes one, or the SB3 "
            f"VecEnv that the agent was trained on. The order of the arguments is agent, env.{hint}"
        )
    if isinstance(env, vec.DummyVecEnv):
        return env.envs[0]
    if isinstance(env, vec.SubprocVecEnv):
        return _fetch(env)
    if isinstance(env, vec.VecNormalize):
        return FrozenNormalize(plain_env(env.venv), env)
    if isinstance(env, vec.VecFrameStack):
        return StackFrames(plain_env(env.venv), env)
    if isinstance(env, vec.VecTransposeImage):
        return plain_env(env.venv) if env.skip else TransposeImage(plain_env(env.venv), env)
    if isinstance(env, vec.VecExtractDictObs):
        key = env.key
        return gym.wrappers.TransformObservation(plain_env(env.venv), lambda seen: seen[key], env.observation_space)
    if type(env).__name__ in _PASSIVE:
        return plain_env(env.venv)
    raise InputError(
        f"The VecEnv stack holds a {type(env).__name__}, whose effect on one env is unknown. Pass a gymnasium.Env "
        "with a wrapper that does the same. VecNormalize, VecFrameStack, VecTransposeImage and VecMonitor are known."
    )


def _by_key(function: Callable[[Any, Any], Any], observation: Any, settings: Any) -> Any:
    """Apply `function` to the observation or, where settings is a dict, to the parts that it names."""
    if not isinstance(settings, dict):
        return function(observation, settings)
    return {key: function(part, settings[key]) if key in settings else part for key, part in observation.items()}


def _respace(space: Any, settings: Any, function: Callable[[Any, Any], gym.Space]) -> gym.Space:
    changed = _by_key(function, space, settings)
    return gym.spaces.Dict(list(changed.items())) if isinstance(changed, dict) else changed


class FrozenNormalize(gym.ObservationWrapper):
    """What VecNormalize does to observations, with its statistics held still. Rewards stay raw."""

    def __init__(self, env: gym.Env, source: Any) -> None:
        super().__init__(env)
        self.clip = source.clip_obs
        self.reward_scale = float(np.sqrt(source.ret_rms.var + source.epsilon))
        """What rewards were divided by in training, if they were normalised at all."""
        self.normalizes_rewards: bool = source.norm_reward
        self.moments = None
        if source.norm_obs:
            self.moments = _by_key(
                lambda rms, _: (rms.mean.copy(), np.sqrt(rms.var + source.epsilon)), source.obs_rms, source.obs_rms
            )
            self.observation_space = _respace(env.observation_space, self.moments, self._normalized_space)

    def observation(self, observation: Any) -> Any:
        return observation if self.moments is None else _by_key(self._normalize, observation, self.moments)

    def _normalized_space(self, space: gym.spaces.Box, moments: tuple[np.ndarray, np.ndarray]) -> gym.spaces.Box:
        """VecNormalize goes on stating the raw bounds, which its observations do not keep to."""
        return gym.spaces.Box(self._normalize(space.low, moments), self._normalize(space.high, moments))

    def _normalize(self, part: Any, moments: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        return np.minimum(np.maximum((part - moments[0]) / moments[1], -self.clip), self.clip).astype(np.float32)


class TransposeImage(gym.ObservationWrapper):
    """What VecTransposeImage does: channels come first."""

    def __init__(self, env: gym.Env, source: Any) -> None:
        super().__init__(env)
        self.observation_space = source.observation_space
        nested = isinstance(self.observation_space, gym.spaces.Dict)
        self.axes = dict.fromkeys(source.image_space_keys, (2, 0, 1)) if nested else (2, 0, 1)

    def observation(self, observation: Any) -> Any:
        return _by_key(np.transpose, observation, self.axes)


class StackFrames(gym.Wrapper):
    """What VecFrameStack does: the last frames are joined along one axis, with zeros before the episode's start."""

    def __init__(self, env: gym.Env, source: Any) -> None:
        super().__init__(env)
        stacker = source.stacked_obs
        parts = getattr(stacker, "sub_stacked_observations", stacker)
        self.stack_size: int = stacker.n_stack
        self.stack_axis = _by_key(lambda part, _: part.repeat_axis, parts, parts)
        self.frames = _by_key(lambda part, _: part.stacked_obs[0].copy(), parts, parts)
        self.observation_space = _respace(env.observation_space, self.stack_axis, self._stacked_space)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self.frames = _by_key(lambda part, _: np.zeros_like(part), self.frames, self.frames)
        return self._push(observation), info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._push(observation), reward, terminated, truncated, info

    def ending_with(self, observation: Any) -> Any:
        """The present stack, with `observation` in the place of its newest frame."""
        return self._joined(observation, shift=False)

    def _stacked_space(self, space: Any, axis: int) -> gym.spaces.Box:
        """VecFrameStack states bounds in another order than its frames, and forgets the zeros."""
        older = [[np.minimum(space.low, 0)], [np.maximum(space.high, 0)]]
        low, high = (
            np.concatenate(padded * (self.stack_size - 1) + [newest], axis)
            for padded, newest in zip(older, (space.low, space.high), strict=True)
        )
        return gym.spaces.Box(low, high, dtype=space.dtype)

    def _push(self, observation: Any) -> Any:
        self.frames = self._joined(observation, shift=True)
        return copy.deepcopy(self.frames)

    def _joined(self, observation: Any, shift: bool) -> Any:
        if not isinstance(self.frames, dict):
            return _join(self.frames, observation, self.stack_axis, shift)
        return {key: _join(old, observation[key], self.stack_axis[key], shift) for key, old in self.frames.items()}


def _join(frames: np.ndarray, frame: Any, axis: int, shift: bool) -> np.ndarray:
    width = np.shape(frame)[axis]
    span = slice(width, None) if shift else slice(-width)
    kept = frames[span] if axis == 0 else frames[..., span]
    return np.concatenate([kept, frame], axis=axis, dtype=frames.dtype, casting="unsafe")


def _fetch(source: Any) -> gym.Env:
    """A copy of a SubprocVecEnv's first env. `get_attr` would pickle it, which loses state or kills the process."""
    source.set_attr(_Courier.NAME, _Courier(), indices=0)
    reply = pickle.loads(source.env_method(_Courier.NAME, indices=0)[0])
    if isinstance(reply, RestoreError):
        raise reply
    return reply.thaw()


class _Courier:
    """Planted on an env in another process: finds the env that holds it, leaves it as it was, and sends it back."""

    NAME = "sverl_courier"

    def __call__(self) -> bytes:
        envs = (value for value in gc.get_objects() if issubclass(type(value), gym.Env))
        env = next(env for env in envs if vars(env).get(self.NAME) is self)
        delattr(env, self.NAME)
        try:
            return dumps(freeze_for_reset(env))
        except RestoreError as error:
            return dumps(error)
