"""A small neural network that runs on NumPy arrays or torch tensors, so that only training needs torch."""

from dataclasses import dataclass
from itertools import batched, pairwise
from typing import Any

import numpy as np

from sverl_gym.conditionals.coding import Coding
from sverl_gym.conditionals.storage import Stored


@dataclass(frozen=True, eq=False)
class Network(Stored, tag="Network"):
    """Hidden ReLU layers, beside a linear path from input to output that carries on sensibly off the data."""

    parameters: list[Any]
    """The linear path's weights, and then each layer's weights and biases."""

    @classmethod
    def random(cls, inputs: int, width: int, outputs: int, rng: np.random.Generator, depth: int = 2) -> Network:
        parameters: list[np.ndarray] = [np.zeros((inputs, outputs))]
        for (before, after), gain in zip(
            pairwise((inputs, *[width] * depth, outputs)), (*[1] * depth, 0.1), strict=True
        ):
            parameters += [rng.standard_normal((before, after)) * gain / np.sqrt(before + 1), np.zeros(after)]
        return cls([parameter.astype(np.float32) for parameter in parameters])

    def __call__(self, inputs: Any) -> Any:
        direct, *_, last, last_bias = self.parameters
        return self.hidden(inputs) @ last + last_bias + inputs @ direct

    def hidden(self, inputs: Any) -> Any:
        """The last hidden layer."""
        for weights, bias in batched(self.parameters[1:-2], 2, strict=True):
            inputs = inputs @ weights
            inputs += bias
            inputs = np.maximum(inputs, 0, out=inputs) if isinstance(inputs, np.ndarray) else inputs.relu_()
        return inputs


def masked_inputs(coding: Coding, rows: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """What a network sees of a masked state: the observed entries, zero for the hidden ones, and the mask itself."""
    scores, categories = coding.encode(rows, observed)
    return np.hstack([scores, categories.reshape(len(rows), -1), observed[:, coding.real]], dtype=np.float32)
