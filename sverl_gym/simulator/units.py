"""Normalising wrappers: holding their statistics still, and seeing through them."""

import math

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import NormalizeObservation, NormalizeReward

from sverl_gym.features.layout import Layout
from sverl_gym.features.tracing import layers
from sverl_gym.simulator.vec_envs import FrozenNormalize, StackFrames, states_seen


def hold_statistics(env: gym.Env) -> None:
    """Stop Gymnasium's observation normaliser from learning."""
    for layer in layers(env):
        if isinstance(layer, NormalizeObservation):
            layer.update_running_mean = False


def is_normalized(env: gym.Env) -> bool:
    return any(isinstance(layer, FrozenNormalize | NormalizeObservation) for layer in layers(env))


def fewest_states_seen(env: gym.Env) -> float:
    """How many states the env's normalisers have taken their statistics from."""
    counts = [layer.states_seen for layer in layers(env) if isinstance(layer, FrozenNormalize)]
    counts += [states_seen(layer.obs_rms) for layer in layers(env) if isinstance(layer, NormalizeObservation)]
    return min(counts, default=math.inf)


def reward_scales(env: gym.Env) -> tuple[float, ...]:
    """What a critic trained on this env may need multiplying by to give reward units, the likelier first.

    There are two answers for a VecNormalize whose `norm_reward` is off, as users turn it off to evaluate.
    """
    for layer in layers(env):
        if isinstance(layer, FrozenNormalize):
            return (layer.reward_scale,) if layer.normalizes_rewards else (1.0, layer.reward_scale)
        if isinstance(layer, NormalizeReward):
            return (math.sqrt(layer.return_rms.var + layer.epsilon),)
    return (1.0,)


class SensorUnits:
    """Turns rows as the agent sees them back into the sensors' units, where a normaliser changed them."""

    def __init__(self, env: gym.Env, layout: Layout) -> None:
        self.offset, self.scale = np.zeros(layout.n_columns), np.ones(layout.n_columns)
        stack = layers(env)
        self.clip = min(
            (x.clip for x in stack if isinstance(x, FrozenNormalize) and x.moments is not None), default=math.inf
        )
        """A reading of this size was cut off, so the sensor's own is unknown."""
        for depth, layer in enumerate(stack):
            if isinstance(layer, FrozenNormalize | NormalizeObservation):
                moments = _spread_outwards(_moments(layer), stack[:depth], layout)
                if moments is not None:
                    self.offset, self.scale = self.offset * moments[1] + moments[0], self.scale * moments[1]
        self._shifts = bool(self.offset.any())

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        return in_sensor_units(rows, self.scale, self.offset) if self._shifts else rows * self.scale


def in_sensor_units(rows: np.ndarray, scale: np.ndarray, offset: np.ndarray) -> np.ndarray:
    sensed = rows * scale + offset
    return np.where(np.abs(sensed) < 2e-7 * np.abs(offset), 0, sensed)  # all that is left is rounding


def _moments(layer: FrozenNormalize | NormalizeObservation) -> list:
    """The means and the standard deviations, each shaped as the layer's observation."""
    if isinstance(layer, NormalizeObservation):
        return [layer.obs_rms.mean, np.sqrt(layer.obs_rms.var + layer.epsilon)]
    space = layer.observation_space
    if isinstance(space, gym.spaces.Dict):
        known = layer.moments or {}
        return [{k: known[k][i] if k in known else np.full(s.shape, i) for k, s in space.items()} for i in (0, 1)]
    return [np.full(space.shape or (), i) if layer.moments is None else layer.moments[i] for i in (0, 1)]


def _spread_outwards(moments: list, outer: list[gym.Env], layout: Layout) -> np.ndarray | None:
    """The moments by column of the outermost observation, or None if a wrapper changed its size in an unknown way."""
    for layer in reversed(outer):
        if isinstance(layer, StackFrames):
            moments = [_repeat(moment, layer.stack_size, layer.stack_axis) for moment in moments]
        elif isinstance(layer, gym.wrappers.FrameStackObservation):
            moments = [np.stack([moment] * layer.stack_size) for moment in moments]
    flat = [np.hstack([np.ravel(x) for x in m.values()]) if isinstance(m, dict) else np.ravel(m) for m in moments]
    return np.array(flat, dtype=float) if len(flat[0]) == layout.n_columns else None


def _repeat(moment: np.ndarray | dict, times: int, axis: int | dict) -> np.ndarray | dict:
    if isinstance(moment, dict) and isinstance(axis, dict):
        return {key: _repeat(part, times, axis[key]) for key, part in moment.items()}
    return np.concatenate([moment] * times, axis=axis)
