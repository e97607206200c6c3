"""From an observation to a simulator state that provably shows it, and back."""

import copy
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import FrameStackObservation, NormalizeObservation, TimeLimit

from sverl_gym.features.layout import Layout
from sverl_gym.features.tracing import layers
from sverl_gym.simulator.clocks import Clocks, Reach, step_counters
from sverl_gym.simulator.freezing import Frozen, freeze
from sverl_gym.simulator.generators import OwnGenerators, reseed
from sverl_gym.simulator.probing import Probe, step_alike
from sverl_gym.simulator.stack import is_left_out, package
from sverl_gym.simulator.units import SensorUnits
from sverl_gym.simulator.vec_envs import FrozenNormalize, StackFrames

_STEPS_COMPARED = 16
_OBSERVERS = ("_get_obs", "_get_ob", "_get_observation", "get_obs", "_observation", "_observe", "_obs", "gen_obs")
_STATELESS = (TimeLimit, FrozenNormalize, NormalizeObservation, OwnGenerators, gym.RewardWrapper)

_FROM_ANGLES: dict[str, Callable[[np.ndarray], list]] = {
    "PendulumEnv": lambda seen: [np.arctan2(seen[1], seen[0]), seen[2]],
    "AcrobotEnv": lambda seen: [np.arctan2(seen[1], seen[0]), np.arctan2(seen[3], seen[2]), seen[4], seen[5]],
}


@dataclass(frozen=True)
class Placement:
    """Sets an env from an observation: by the env's own `start_from`, or through the attribute that holds its state."""

    layout: Layout
    units: SensorUnits
    after_reset: Frozen
    attribute: str | None
    hidden_state: bool

    def open(self, row: np.ndarray, seed: int) -> gym.Env:
        """A new env in a state that shows `row`."""
        env = self.after_reset.thaw(seed)
        self.place(env, row)
        return env

    def place(self, env: gym.Env, row: np.ndarray) -> None:
        """Put an env that has been reset into a state that shows `row`."""
        base: Any = env.unwrapped
        sensed = self.units(row)
        if self.attribute is None:
            base.start_from(self.layout.decode(sensed))
        elif type(base).__name__ in _FROM_ANGLES:
            base.state = np.array(_FROM_ANGLES[type(base).__name__](sensed))
        else:
            old, new = getattr(base, self.attribute), self.layout.decode(sensed)
            kind = np.float64 if package(base) == "gymnasium" else getattr(old, "dtype", None)
            setattr(base, self.attribute, np.array(new, kind) if isinstance(old, np.ndarray) else _like(old, new))


def _like(old: Any, new: Any) -> Any:
    return type(old)(np.asarray(new).tolist()) if isinstance(old, list | tuple) else new


def find_placement(probes: Sequence[Probe], reach: Reach, layout: Layout, clocks: Clocks) -> Placement | None:
    """A way to set the env from an observation, if one gives the same future as the state that showed it."""
    env = reach(probes[0], 0)
    base, units, after_reset = env.unwrapped, SensorUnits(env, layout), freeze(env, ours=True)
    # Whether Taxi's passenger will turn fickle is drawn at the reset, and shows too seldom for a probe to be sure.
    if clocks.runs_on or after_reset is None or getattr(base, "fickle_passenger", False):
        return None
    if callable(getattr(base, "start_from", None)):
        placement = Placement(layout, units, after_reset, None, getattr(base, "hidden_state", False) is True)
    elif (
        attribute := "state" if type(base).__name__ in _FROM_ANGLES else _state_attribute(probes, reach, layout, units)
    ):
        placement = Placement(layout, units, after_reset, attribute, False)
    else:
        return None
    if placement.hidden_state:  # no side-by-side proof is possible, so the wrappers must be known to keep out of it
        return placement if all(isinstance(layer, _STATELESS) for layer in layers(env)[:-1]) else None
    if _keeps_other_state(placement.attribute, probes, reach):
        return None
    trials = [(probe, step) for probe in probes[:4] for step in probe.stations]
    return placement if all(_proves(placement, *trial, reach, clocks) for trial in trials) else None


def _proves(placement: Placement, probe: Probe, step: int, reach: Reach, clocks: Clocks) -> bool:
    real, placed = reach(probe, step), reach(Probe(probe.seed + 1000, [], probe.rows, []), 0)
    try:
        placement.place(placed, probe.rows[step])
        for env in (real, placed):
            clocks.restart(env)
            reseed(env, probe.seed)
        # Observations are often rounded to float32, and an unstable env magnifies that.
        return step_alike(real, placed, probe.script(step)[:_STEPS_COMPARED], placement.layout, slack=1e-3)
    except Exception:  # a wrapper changed the observation into something that the env cannot take
        return False


def _state_attribute(probes: Sequence[Probe], reach: Reach, layout: Layout, units: SensorUnits) -> str | None:
    """The attribute that equals the observation."""
    found: set[str] | None = None
    for probe in probes[:4]:
        base, sensed = reach(probe, len(probe.actions)).unwrapped, units(probe.rows[-1])
        names = {name for name, value in vars(base).items() if _reads_as(value, sensed, layout)}
        found = names if found is None else found & names
    return min(found) if found else None


def _reads_as(value: Any, row: np.ndarray, layout: Layout) -> bool:
    if not isinstance(value, int | np.integer | np.ndarray | list | tuple | dict):
        return False
    try:
        rows = layout.encode_many([value])
    except ValueError, TypeError, KeyError, IndexError:
        return False
    return bool(np.allclose(rows[0], row, rtol=1e-4, atol=1e-5))


def _keeps_other_state(attribute: str | None, probes: Sequence[Probe], reach: Reach) -> bool:
    """Whether anything but the attribute and step counters varies, in a wrapper or in an env that is not known."""
    *wrappers, base = layers(reach(probes[0], 0))
    depths = [depth for depth, layer in enumerate(wrappers) if not isinstance(layer, _STATELESS)]
    if attribute and package(base) != "gymnasium":
        depths.append(len(wrappers))
    if not depths:
        return False
    stacks = [layers(reach(probe, step)) for probe in probes for step in {0, *probe.stations[1:2], len(probe.actions)}]
    counters = {counter.attribute for counter in step_counters(probes, reach)}
    harmless = {attribute, "_np_random_seed", "lastaction", "last_u", *counters}
    for depth in depths:
        states = [{n: _fingerprint(x) for n, x in vars(stack[depth]).items() if n not in harmless} for stack in stacks]
        if any(state != states[0] for state in states):
            return True
    return False


def _fingerprint(value: Any) -> Any:
    if isinstance(value, gym.Env | gym.Space) or package(value) == "random" or "numpy.random" in type(value).__module__:
        return None
    try:
        return pickle.dumps(value)
    except TypeError, AttributeError, pickle.PicklingError:
        return None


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
