"""An env's action space, and the outputs by which a policy in it is described."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sverl_gym.errors import InputError, TooLargeError
from sverl_gym.features import catalogue, tracing
from sverl_gym.features.labels import layout_if_any

MOST_ACTIONS = 8192


@dataclass(frozen=True, eq=False)
class Actions:
    """An action space with names: one per action of a Discrete, and one per dimension of any other space."""

    space: Any
    names: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.space, spaces.Discrete | spaces.Box | spaces.MultiDiscrete | spaces.MultiBinary):
            raise InputError(
                f"The env's action space is {self.space}. Discrete, Box, MultiDiscrete and MultiBinary are supported: "
                "convert it with a gymnasium.ActionWrapper."
            )
        if self.n_outputs > MOST_ACTIONS:
            raise TooLargeError(
                f"The env has {self.n_outputs:,} actions, and the limit is {MOST_ACTIONS:,}. If an action is made of "
                "several choices, state it as a MultiDiscrete, which counts only the choices of each part."
            )

    def from_zero(self) -> Actions:
        """The same choices, counted from 0."""
        if not np.any(self.start):
            return self
        return Actions(spaces.Discrete(self.space.n) if self.discrete else spaces.MultiDiscrete(self.space.nvec))

    @cached_property
    def discrete(self) -> bool:
        return isinstance(self.space, spaces.Discrete)

    @cached_property
    def continuous(self) -> bool:
        return isinstance(self.space, spaces.Box)

    @cached_property
    def binary(self) -> bool:
        return isinstance(self.space, spaces.MultiBinary)

    @cached_property
    def size(self) -> int:
        """How many numbers make one action."""
        return math.prod(self.space.shape)

    @cached_property
    def start(self) -> Any:
        """The first action of a Discrete, or of each dimension of a MultiDiscrete (flattened); otherwise 0."""
        if isinstance(self.space, spaces.MultiDiscrete):
            return self.space.start.ravel()
        return int(getattr(self.space, "start", 0))

    @cached_property
    def counts(self) -> tuple[int, ...]:
        """How many choices each dimension offers; empty for a Box."""
        if self.continuous or self.binary:
            return (2,) * self.size if self.binary else ()
        return (int(self.space.n),) if self.discrete else tuple(self.space.nvec.ravel().tolist())

    @cached_property
    def n_outputs(self) -> int:
        """One output per choice; for a Box or a MultiBinary, one per dimension."""
        return self.size if self.continuous or self.binary else sum(self.counts)

    @cached_property
    def output_names(self) -> tuple[str, ...]:
        if self.discrete:
            return self.names or tuple(f"action_{self.start + index}" for index in range(self.n_outputs))
        names = self.names or tuple(f"action_{index}" for index in range(self.size))
        if self.continuous or self.binary:
            return names
        dimensions = zip(names, self.start, self.counts, strict=True)
        return tuple(f"{name}={first + choice}" for name, first, count in dimensions for choice in range(count))


def find_actions(env: gym.Env) -> Actions:
    """The env's actions, by their real names unless a wrapper may have changed what they mean."""
    unnamed = Actions(env.action_space)
    count = unnamed.n_outputs if unnamed.discrete else unnamed.size
    for layer in tracing.layers(env):
        names = getattr(layer, "action_names", None)
        if names is None and not isinstance(layer, gym.Wrapper):
            names = catalogue.action_names(layer)
        if names is not None and len(set(names)) == len(names) == count:
            return Actions(env.action_space, tuple(map(str, names)))
        if isinstance(layer, gym.Wrapper) and not tracing.keeps_actions(layer, layout_if_any(layer.env)):
            break
    return unnamed
