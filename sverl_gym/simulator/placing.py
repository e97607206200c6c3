"""From an observation to a simulator state that shows it, and back."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import FrameStackObservation

from sverl_gym.features.layout import Layout
from sverl_gym.features.tracing import layers
from sverl_gym.simulator.freezing import FrozenEnv
from sverl_gym.simulator.stack import gymnasium_name, is_left_out
from sverl_gym.simulator.units import SensorUnits
from sverl_gym.simulator.vec_envs import StackFrames

_OBSERVERS = ("_get_obs", "_get_ob", "_get_observation", "get_obs", "_observation", "_observe", "_obs", "gen_obs")
FROM_ANGLES: dict[str, Callable[[np.ndarray], list]] = {
    "PendulumEnv": lambda seen: [np.arctan2(seen[1], seen[0]), seen[2]],
    "AcrobotEnv": lambda seen: [np.arctan2(seen[1], seen[0]), np.arctan2(seen[3], seen[2]), seen[4], seen[5]],
}


@dataclass(frozen=True)
class Placement:
    """Sets an env from an observation: by the env's own `start_from`, or through the attribute that holds its state."""

    layout: Layout
    units: SensorUnits
    after_reset: FrozenEnv
    attribute: str | None
    hidden_state: bool = False
    counters: tuple[str, ...] = ()
    """The env's own counts of steps. They only end episodes, and stand where a reset leaves them."""
    clipped_at: np.ndarray | None = None
    """`(2, n_columns)`: the readings at which the env may cut its observation off, or NaN."""

    def knows(self, rows: np.ndarray) -> bool:
        """False if a reading may have been clipped, and so does not tell the state."""
        on_a_bound = self.clipped_at is not None and (rows[..., None, :] == self.clipped_at).any()
        return not on_a_bound and bool((np.abs(rows) < np.float32(self.units.clip)).all())

    def open(self, row: np.ndarray, seed: int) -> gym.Env:
        """A new env in a state that shows `row`."""
        env = self.after_reset.thaw(seed)
        base, sensed = env.unwrapped, self.units(row)
        if self.attribute is None:
            base.start_from(self.layout.decode(sensed))
        elif name := gymnasium_name(base) in FROM_ANGLES and gymnasium_name(base):
            base.state = np.array(FROM_ANGLES[name](sensed))
        else:
            old, new = getattr(base, self.attribute), self.layout.decode(sensed)
            if not isinstance(old, np.ndarray):
                new = type(old)(np.asarray(new).tolist()) if isinstance(old, list | tuple) else new
                setattr(base, self.attribute, new)
            elif gymnasium_name(base) or not old.flags.writeable:
                setattr(base, self.attribute, np.array(new, np.float64 if gymnasium_name(base) else old.dtype))
            else:
                old[...] = np.reshape(new, old.shape)  # in place, for the sake of its views
        return env


def shows(env: gym.Env, row: np.ndarray, layout: Layout) -> bool:
    """Whether the observation rebuilt from the env's present state is `row`. Asking may disturb the env."""
    try:
        return bool(np.allclose(layout.encode(_shown_by(env)), row, rtol=2e-7, atol=1e-12))
    except Exception:  # the observation is made in a way that cannot be followed from outside
        return False


def _shown_by(env: gym.Env) -> Any:
    stack = [layer for layer in layers(env) if not is_left_out(layer)]
    base: Any = stack[-1]
    observer = next((getattr(base, name) for name in _OBSERVERS if callable(getattr(base, name, None))), None)
    observation = observer() if observer else base.state
    for layer in reversed(stack[:-1]):
        if isinstance(layer, gym.ObservationWrapper):
            observation = layer.observation(copy.deepcopy(observation))
        elif isinstance(layer, FrameStackObservation):
            frames = [*list(layer.obs_queue)[:-1], observation]
            space = layer.env.observation_space
            out: Any = gym.vector.utils.create_empty_array(space, layer.stack_size)
            observation = gym.vector.utils.concatenate(space, frames, out)
        elif isinstance(layer, StackFrames):
            observation = layer.ending_with(observation)
    return observation
