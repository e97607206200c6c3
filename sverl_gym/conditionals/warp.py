"""Monotone maps from real columns to scores of about unit size, and back."""

from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist

import numpy as np

from sverl_gym.conditionals.storage import Stored

REACH = 12.0
"""Scores stop at this size."""

_KNOTS = 25
_TAIL_KNOTS = 18
_FLAT = 0.4
_TAIL_POWERS = (0.1, 5.0)
_STATES_BEYOND_LAST_KNOT = 4


@dataclass(frozen=True, eq=False)
class Warp(Stored, tag="Warp"):
    """Piecewise-linear maps, one per column, through the knots `values` and `scores`, both `(R, Q)`."""

    values: np.ndarray
    scores: np.ndarray

    @classmethod
    def standard(cls, data: np.ndarray) -> Warp:
        """Subtract the mean and divide by the spread."""
        centre = data.mean(axis=0)
        spread = np.maximum(data.std(axis=0), np.abs(data - centre).max(axis=0) * 1.5 / REACH)
        scores = np.tile([-REACH, REACH], (len(centre), 1))
        return cls(centre[:, None] + np.maximum(spread, _least_spread(centre))[:, None] * scores, scores)

    @classmethod
    def normal(cls, data: np.ndarray) -> Warp:
        """Normal scores, which make each column Gaussian and so undo any monotone distortion of a sensor."""
        normal = NormalDist()
        edge = -normal.inv_cdf(min(_STATES_BEYOND_LAST_KNOT / len(data), 0.2))
        grid = np.linspace(-edge, edge, _KNOTS)
        values = np.quantile(data, [normal.cdf(score) for score in grid], axis=0).T
        tied = values[:, :, None] == values[:, None, :]
        scores = tied @ grid / tied.sum(axis=2)
        beyond = np.linspace(0, REACH - edge, _TAIL_KNOTS + 1)[1:]
        least = np.maximum(data.std(axis=0) / 1000, _least_spread(values[:, _KNOTS // 2]))
        below, above = -_tail(-values[:, ::-1], grid, beyond, least), _tail(values, grid, beyond, least)
        outer = np.broadcast_to(edge + beyond, above.shape)
        return cls(np.hstack([below[:, ::-1], values, above]), np.hstack([-outer[:, ::-1], scores, outer]))

    def closed_tails(self) -> tuple[np.ndarray, np.ndarray]:
        """For each column, whether its lower and its upper tail flatten out, as they do near a limit."""
        if self.values.shape[1] == 2:
            return np.zeros(len(self.values), bool), np.zeros(len(self.values), bool)
        steps = np.diff(self.values)
        return steps[:, 0] < _FLAT * steps[:, _TAIL_KNOTS - 1], steps[:, -1] < _FLAT * steps[:, -_TAIL_KNOTS]

    def forward(self, data: np.ndarray) -> np.ndarray:
        return self._forward(data)

    def backward(self, scores: np.ndarray) -> np.ndarray:
        return self._backward(scores)

    @cached_property
    def _forward(self) -> _Interpolation:
        return _Interpolation(self.values, self.scores)

    @cached_property
    def _backward(self) -> _Interpolation:
        return _Interpolation(self.scores, self.values)


def _least_spread(centre: np.ndarray) -> np.ndarray:
    return 1e-9 * np.abs(centre) + 1e-30


def _tail(values: np.ndarray, grid: np.ndarray, beyond: np.ndarray, least: np.ndarray) -> np.ndarray:
    """Knots past the last one, on the power of the score that the two outermost stretches of the data suggest."""
    stretch = _KNOTS // 6
    marks = grid[-1 - 2 * stretch :: stretch]
    inner, outer = np.maximum(np.diff(values[:, -1 - 2 * stretch :: stretch]).T, least)
    power = np.clip(1 + np.log(outer / inner) / np.log(marks[1:].sum() / marks[:2].sum()), *_TAIL_POWERS)[:, None]
    rise = (grid[-1] + beyond) ** power - grid[-1] ** power
    return values[:, -1:] + outer[:, None] * rise / (marks[2] ** power - marks[1] ** power)


class _Interpolation:
    """Lays the columns' knots end to end, so that one call of `np.interp` serves them all."""

    def __init__(self, inputs: np.ndarray, outputs: np.ndarray) -> None:
        self._low, self._high = inputs[:, 0], inputs[:, -1]
        self._straight = inputs.shape[1] == 2
        if self._straight:
            self._slope = (outputs[:, 1] - outputs[:, 0]) / (self._high - self._low)
            self._offset = outputs[:, 0]
        else:
            self._slope = 1 / (self._high - self._low)
            self._offset = 2.0 * np.arange(len(inputs))
        self._knots = self._line(inputs.T).T.ravel(), outputs.ravel()

    def __call__(self, data: np.ndarray) -> np.ndarray:
        line = self._line(np.minimum(np.maximum(data, self._low), self._high))
        return line if self._straight or not line.size else np.interp(line.T, *self._knots).T

    def _line(self, data: np.ndarray) -> np.ndarray:
        return (data - self._low) * self._slope + self._offset
