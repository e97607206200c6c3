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
from sverl_gym.features.tracing import layers
from sverl_gym.pickling import dumps
from sverl_gym.simulator.freezing import freeze_for_reset
from sverl_gym.simulator.lanes import single_env
from sverl_gym.simulator.stack import raw_rewards

_PASSIVE = ("VecMonitor", "VecCheckNan", "VecVideoRecorder")


def plain_env(env: Any) -> gym.Env:
    """A `gym.Env` as it is, or a view of a VecEnv's first env as it stands now. The view must not be stepped."""
    if isinstance(env, gym.Env):
        return env
    if isinstance(env, gym.vector.VectorEnv):
        return single_env(env, _members(env.unwrapped))
    vec = sys.modules.get("stable_baselines3.common.vec_env")
    if vec is None or not isinstance(env, vec.VecEnv):
        raise InputError(
            f"env is a {type(env).__name__}. Pass a gymnasium.Env, its id, a function that makes one, a vector "
            "env, or the SB3 VecEnv that the agent was trained on. The order of the arguments is agent, env."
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


def as_it_plays(env: Any) -> gym.Env:
    """An env that is ours to change, with raw rewards and still statistics. A VecEnv keeps its own wrappers."""
    if isinstance(env, gym.vector.VectorEnv):
        env = plain_env(env)
    plain = raw_rewards(env) if isinstance(env, gym.Env) else _FirstEnv(env)
    for layer in layers(plain):
        if isinstance(layer, gym.wrappers.NormalizeObservation):
            layer.update_running_mean = False
    return plain


class _FirstEnv(gym.Wrapper):
    """The first env of an SB3 VecEnv, seen through the VecEnv's wrappers. The other envs stand still."""

    def __init__(self, stack: Any) -> None:
        vec, outer, inner = sys.modules["stable_baselines3.common.vec_env"], None, stack
        while isinstance(inner, vec.VecEnvWrapper):
            if isinstance(inner, vec.VecNormalize):
                inner.training = inner.norm_reward = False
            if type(inner).__name__ in _PASSIVE:
                vars(inner).update(
                    reset=lambda venv=inner: venv.venv.reset(), step_wait=lambda venv=inner: venv.venv.step_wait()
                )
            outer, inner = inner, inner.venv
        super().__init__(raw_rewards(plain_env(inner)))
        self._held = _NoAutoreset(self.env)
        single = vec.DummyVecEnv([lambda: self._held, *(lambda: _Idle(self.env) for _ in range(inner.num_envs - 1))])
        single.num_envs, self._stack, self._count = 1, stack if outer else single, inner.num_envs
        if outer:
            outer.venv = single

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._held.last = None
        self._stack.seed(seed)
        return self._first(self._stack.reset()), {}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observations, rewards, dones, _ = self._stack.step(np.array([action] * self._count))
        return self._first(observations), rewards[0], bool(dones[0]), False, {}

    def _first(self, batch: Any) -> Any:
        return {key: part[0] for key, part in batch.items()} if isinstance(batch, dict) else batch[0]


class _NoAutoreset(gym.Wrapper):
    """Ignores the reset that a VecEnv makes at the end of an episode, so that there is one reset for each."""

    last: Any = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self.last = self.last or self.env.reset(seed=seed, options=options)
        return self.last


class _Idle(gym.Env):
    def __init__(self, like: gym.Env) -> None:
        self.observation_space, self.action_space, self.render_mode = (
            like.observation_space,
            like.action_space,
            like.render_mode,
        )


def _by_key(function: Callable[[Any, Any], Any], observation: Any, settings: Any) -> Any:
    """Apply `function` to the observation or, where settings is a dict, to the parts that it names."""
    if not isinstance(settings, dict):
        return function(observation, settings)
    return {key: function(part, settings[key]) if key in settings else part for key, part in observation.items()}


def _respace(space: Any, settings: Any, function: Callable[[Any, Any], gym.Space]) -> gym.Space:
    changed = _by_key(function, space, settings)
    return gym.spaces.Dict(list(changed.items())) if isinstance(changed, dict) else changed


def states_seen(statistics: Any) -> float:
    """How many states a running mean has seen. Statistics that were set by hand count as complete."""
    by_hand = statistics.count < 1 and (np.any(statistics.mean != 0) or np.any(statistics.var != 1))
    return np.inf if by_hand else float(statistics.count)


class FrozenNormalize(gym.ObservationWrapper):
    """What VecNormalize does to observations, with its statistics held still. Rewards stay raw."""

    def __init__(self, env: gym.Env, source: Any) -> None:
        super().__init__(env)
        self.clip = source.clip_obs
        self.reward_scale = float(np.sqrt(source.ret_rms.var + source.epsilon))
        """What rewards were divided by in training, if they were normalised at all."""
        self.normalizes_rewards: bool = source.norm_reward
        self.moments, self.states_seen = None, np.inf
        if source.norm_obs:
            self.moments = _by_key(
                lambda rms, _: (rms.mean.copy(), np.sqrt(rms.var + source.epsilon)), source.obs_rms, source.obs_rms
            )
            self.observation_space = _respace(env.observation_space, self.moments, self._normalized_space)
            space: Any = env.observation_space
            self._dtypes = (
                {key: space[key].dtype for key in self.moments} if isinstance(self.moments, dict) else space.dtype
            )
            statistics = source.obs_rms.values() if isinstance(source.obs_rms, dict) else [source.obs_rms]
            self.states_seen = min(map(states_seen, statistics))

    def observation(self, observation: Any) -> Any:
        if self.moments is None:
            return observation
        # The VecEnv beneath keeps observations in buffers of the space's type.
        return _by_key(self._normalize, _by_key(np.asarray, observation, self._dtypes), self.moments)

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
    return _delivered(source.env_method(_Courier.NAME, indices=0)[0])


def _members(vector: gym.vector.VectorEnv) -> list[gym.Env] | None:
    """The envs of a sync vector env, or copies of those of an async one."""
    if isinstance(vector, gym.vector.AsyncVectorEnv):
        vector.set_attr(_Courier.NAME, _Courier())
        return list(map(_delivered, vector.call(_Courier.NAME)))
    return list(vector.envs) if isinstance(vector, gym.vector.SyncVectorEnv) else None


def _delivered(reply: bytes) -> gym.Env:
    if isinstance(frozen := pickle.loads(reply), RestoreError):
        raise frozen
    return frozen.thaw()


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
