"""SB3's standard fully connected networks in plain NumPy, which is quicker on small batches and needs no torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from sverl_gym.policy.policy import MaybeArray

type Layer = Callable[[np.ndarray], np.ndarray]
"""Maps `(m, inputs)` to `(m, outputs)` in float32, and leaves its input as it is."""

_ACTIVATIONS_IN_CACHE = 2**16


@dataclass(frozen=True)
class Dense:
    """A linear layer, and an activation that works in place."""

    weight: np.ndarray
    bias: np.ndarray
    activation: Callable[[np.ndarray], object] | None = None

    def __call__(self, x: np.ndarray) -> np.ndarray:
        y = x @ self.weight
        y += self.bias
        if self.activation:
            self.activation(y)
        return y


def tanh(x: np.ndarray) -> None:
    np.tanh(x, out=x)


def relu(x: np.ndarray) -> None:
    np.maximum(x, 0, out=x)


def clip(low: float, high: float, x: np.ndarray) -> None:
    x.clip(low, high, out=x)


def leaky_relu(slope: float, x: np.ndarray) -> None:
    np.maximum(x, slope * x, out=x)


def elu(alpha: float, x: np.ndarray) -> None:
    x[:] = np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0)))


@dataclass(frozen=True)
class Inputs:
    """SB3's preprocessing: columns in the network's order, with whole numbers one-hot."""

    columns: np.ndarray
    """The column that each input of the network reads."""
    matches: np.ndarray
    """The value for which a one-hot input is 1; NaN for an input that takes the column as it is."""
    factors: tuple[int, ...]

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        if self.factors:
            rows = np.ravel_multi_index(tuple(rows.T.astype(int)), self.factors)[:, None]
        picked = rows[:, self.columns].astype(np.float32, copy=False)
        return np.where(np.isnan(self.matches), picked, picked == self.matches)


@dataclass(frozen=True)
class FixedSpread:
    std: np.ndarray

    def __call__(self, latent: np.ndarray) -> np.ndarray:
        return np.broadcast_to(self.std, (len(latent), len(self.std)))


@dataclass(frozen=True)
class LearnedSpread:
    log_std: Dense

    def __call__(self, latent: np.ndarray) -> np.ndarray:
        return np.exp(self.log_std(latent))


@dataclass(frozen=True)
class StateDependentSpread:
    """gSDE: the spread of the action when its noise matrix is drawn afresh."""

    variance: Dense

    def __call__(self, latent: np.ndarray) -> np.ndarray:
        return np.sqrt(self.variance(np.square(latent)))


@dataclass
class NumpyHeads:
    inputs: Layer | None
    body: Sequence[Dense]
    scores: Dense
    spread: Layer | None
    critics: Sequence[Sequence[Dense]]

    def __post_init__(self) -> None:
        widest = max(max(layer.weight.shape) for layer in (*self.body, self.scores))
        self.chunk_size = max(512, _ACTIVATIONS_IN_CACHE // widest)

    def actor(self, rows: np.ndarray, memory: MaybeArray) -> tuple[np.ndarray, MaybeArray, None]:
        latent = _through(self.body, self._features(rows))
        return self.scores(latent), self.spread(latent) if self.spread else None, None

    def critic(self, rows: np.ndarray, memory: MaybeArray, scaled_actions: MaybeArray) -> tuple[np.ndarray]:
        x = self._features(rows)
        if scaled_actions is not None:
            x = np.concatenate([x, scaled_actions], axis=1)
        return (np.concatenate([_through(layers, x) for layers in self.critics], axis=1),)

    def _features(self, rows: np.ndarray) -> np.ndarray:
        return self.inputs(rows) if self.inputs else rows.astype(np.float32, copy=False)


def _through(layers: Sequence[Dense], x: np.ndarray) -> np.ndarray:
    for layer in layers:
        x = layer(x)
    return x
