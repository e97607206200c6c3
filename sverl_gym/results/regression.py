"""A fitted function from vectors to vectors, as plain arrays that can be saved."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from sverl_gym.conditionals.network import Network
from sverl_gym.results.frozen import Frozen
from sverl_gym.results.storage import PACKED

_ROWS_IN_CACHE = 512


@dataclass(frozen=True, eq=False)
class Regression(Frozen):
    """`mean + spread * network((inputs - centre) / scale)`. An input that never varied has an infinite scale."""

    centre: np.ndarray = field(metadata=PACKED)
    scale: np.ndarray = field(metadata=PACKED)
    layers: tuple[np.ndarray, ...] = field(metadata=PACKED)
    mean: np.ndarray = field(metadata=PACKED)
    spread: np.ndarray = field(metadata=PACKED)

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        outputs = np.empty((len(inputs), len(self.mean)))
        for first in range(0, len(inputs), _ROWS_IN_CACHE):
            part = slice(first, first + _ROWS_IN_CACHE)
            outputs[part] = self.network(self.standardised(inputs[part])) * self.spread + self.mean
        return outputs

    def standardised(self, inputs: np.ndarray) -> np.ndarray:
        return ((inputs - self.centre) / self.scale).astype(np.float32)

    @cached_property
    def network(self) -> Network:
        return Network(list[Any](self.layers))
