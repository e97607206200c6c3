"""Unpickling what older releases of gym, Gymnasium and NumPy wrote."""

import pickle
import warnings
from typing import Any

import numpy as np
from gymnasium import spaces

from sverl_gym.errors import InputError


class Relic:
    """Stands in for a pickled space or random generator, whose class may be gone or may have changed since."""

    def __init__(self, *_: Any) -> None:
        self.state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.".startswith(("gym.", "gymnasium.spaces.", "gymnasium.utils.seeding.", "numpy.random.")):
            return type(name, (Relic,), {})
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return super().find_class(module, name)


def as_space(relic: Relic) -> spaces.Space:
    state = relic.state
    match type(relic).__name__:
        case "Box":
            return spaces.Box(state["low"], state["high"], dtype=np.dtype(state["dtype"]).type)
        case "Discrete":
            return spaces.Discrete(state["n"], start=state.get("start", 0))
        case "MultiDiscrete":
            return spaces.MultiDiscrete(state["nvec"], start=state.get("start"))
        case "MultiBinary":
            return spaces.MultiBinary(state["n"])
        case "Dict":
            return spaces.Dict([(key, as_space(part)) for key, part in state["spaces"].items()])
    raise InputError(f"The file holds a {type(relic).__name__} space, which Stable-Baselines3 does not support.")
