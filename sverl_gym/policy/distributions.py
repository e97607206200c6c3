"""What a policy may do at each of `m` rows: its expected outputs, and draws of the action that the env receives."""

from dataclasses import dataclass
from functools import cache
from itertools import accumulate, pairwise
from typing import Protocol

import numpy as np
lazy from scipy.special import erf, ndtr

from sverl_gym.equations import restrict_to_legal
from sverl_gym.features import Actions


class Distribution(Protocol):
    def outputs(self) -> np.ndarray:
        """Probabilities, or for a Box the expected action: `(m, n_outputs)`."""

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        """Actions `(m, size)`, in the env's units."""


@dataclass
class Chosen:
    """One certain action per row: `(m, size)`, in the env's units."""

    actions: Actions
    chosen: np.ndarray

    def outputs(self) -> np.ndarray:
        return self.chosen.astype(float) if self.actions.continuous else self.as_choices().outputs()

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        return self.chosen

    def as_choices(self) -> Choices:
        probs = np.zeros((len(self.chosen), sum(self.actions.counts)))
        offsets = [block.start for block in blocks(self.actions.counts)]
        probs[np.arange(len(probs))[:, None], self.chosen.astype(int) - self.actions.start + offsets] = 1
        return Choices(self.actions, probs)


@dataclass
class Choices:
    """Independent choices in each dimension, with their probabilities side by side: `(m, sum of counts)`."""

    actions: Actions
    probs: np.ndarray

    def outputs(self) -> np.ndarray:
        return self.probs[:, 1::2] if self.actions.binary else self.probs

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        drawn = [sample_choices(self.probs[:, block], rng) for block in blocks(self.actions.counts)]
        return np.stack(drawn, axis=1) + self.actions.start

    def restricted(self, legal: np.ndarray) -> Choices:
        parts = [restrict_to_legal(self.probs[:, block], legal[:, block]) for block in blocks(self.actions.counts)]
        return Choices(self.actions, np.concatenate(parts, axis=1))


@dataclass
class Gaussian:
    """A normal draw (or just its mean, without `std`), which is then clipped or stretched to the Box.

    With `scaled`, -1 and 1 stand for the Box's bounds. With `tanh`, the draw is squashed first.
    """

    actions: Actions
    mean: np.ndarray
    std: np.ndarray | None
    tanh: bool
    scaled: bool

    def outputs(self) -> np.ndarray:
        if self.std is None:
            return self._received(self.mean).astype(float)
        mean, std = self.mean.astype(float), self.std.astype(float)
        if self.tanh:
            return self._in_bounds(_expected_tanh(mean, std))
        if self.scaled:
            return self._in_bounds(_expected_clip(mean, std, -1.0, 1.0))
        return self._in_bounds(_expected_clip(mean, std, *self._bounds()))

    def sample(self, rng: np.random.Generator) -> np.ndarray:
        if self.std is None:
            return self._received(self.mean)
        return self._received(self.mean + self.std * rng.standard_normal(self.mean.shape))

    def _received(self, draws: np.ndarray) -> np.ndarray:
        return self._in_bounds(np.tanh(draws) if self.tanh else draws)

    def _in_bounds(self, values: np.ndarray) -> np.ndarray:
        low, high = self._bounds()
        if self.scaled:
            values = low + 0.5 * (values + 1.0) * (high - low)
        return np.minimum(np.maximum(values, low), high)

    def _bounds(self) -> tuple[np.ndarray, np.ndarray]:
        return self.actions.space.low.ravel(), self.actions.space.high.ravel()


def sample_choices(probs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """One index per row of `probs` `(m, A)`, by inverting its distribution function at `rng.random((m,))`."""
    cumulative = probs.cumsum(axis=1, dtype=float)
    level = rng.random((len(probs),)) * cumulative[:, -1]
    return (cumulative > level[:, None]).argmax(axis=1)


def greedy(actions: Actions, scores: np.ndarray) -> Chosen:
    """The choice with the highest score in each dimension; the first of equals, as in SB3."""
    if actions.discrete:
        return Chosen(actions, scores.argmax(axis=1)[:, None] + actions.start)
    best = [scores[:, block].argmax(axis=1) for block in blocks(actions.counts)]
    return Chosen(actions, np.stack(best, axis=1) + actions.start)


def softmax(actions: Actions, logits: np.ndarray) -> Choices:
    """The choices that have these log-odds in each dimension."""
    probs = np.array(logits.T, dtype=float, order="C")  # NumPy reduces along a short last axis slowly
    for block in blocks(actions.counts):
        part = probs[block]
        part -= part.max(axis=0)
        np.exp(part, out=part)
        part /= part.sum(axis=0)
    return Choices(actions, probs.T)


@cache
def blocks(counts: tuple[int, ...]) -> tuple[slice, ...]:
    """Where each dimension's choices lie, when all are side by side."""
    return tuple(slice(*ends) for ends in pairwise(accumulate(counts, initial=0)))


def _expected_clip(mean: np.ndarray, std: np.ndarray, low: np.ndarray | float, high: np.ndarray | float) -> np.ndarray:
    def expected_excess(gap: np.ndarray) -> np.ndarray:
        z = gap / np.maximum(std, 1e-30)
        return gap * ndtr(z) + std * np.exp(-0.5 * z**2) / np.sqrt(2 * np.pi)

    return mean + expected_excess(low - mean) - expected_excess(mean - high)


def _expected_tanh(mean: np.ndarray, std: np.ndarray) -> np.ndarray:
    """Tanh is a mixture of error functions, each with a closed-form mean. Unlike quadrature this suits any `std`."""
    spread = 2 * std**2
    return np.sum([weight * erf(mean / np.sqrt(width**2 + spread)) for width, weight in _tanh_mixture()], axis=0)


@cache
def _tanh_mixture() -> list[tuple[float, float]]:
    """Widths and weights for which the sum of `weight * erf(x / width)` is within 1e-5 of `tanh(x)` everywhere."""
    x, widths = np.linspace(0, 12, 600), np.geomspace(0.6, 2.4, 6)
    weights = np.linalg.lstsq(erf(x[:, None] / widths), np.tanh(x), rcond=None)[0]
    return list(zip(widths.tolist(), weights.tolist(), strict=True))
