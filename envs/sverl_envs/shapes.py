"""Continuous problems with several modes and sharp policy boundaries, whose Shapley values are known exactly.

Each step shows a fresh point of a shape, and pays 1 for naming the point's label. Density and labels are constant on
the cells of a fine grid, so every conditional is a sum over cells.
"""

from functools import cache
from typing import Any

import gymnasium as gym
import numpy as np

from sverl_gym.shapley import all_coalitions, exact_values

SHAPES = ("islands", "ring", "checkers")
TIME_LIMIT = 10

_CELLS = 24
_FEATURES = 4
_LABELS = 3


@cache
def _grid(shape: str) -> tuple[np.ndarray, np.ndarray]:
    """The probability and the label of each cell of the cube from -1 to 1."""
    if shape not in SHAPES:
        raise ValueError(f"shape must be one of {', '.join(SHAPES)}; got {shape!r}.")
    w, x, y, z = points = (np.indices((_CELLS,) * _FEATURES) + 0.5) * 2 / _CELLS - 1
    if shape == "islands":
        # Six solid balls, which slanted boundaries cut through.
        centres = np.random.default_rng(0).uniform(-0.65, 0.65, (6, _FEATURES, 1, 1, 1, 1))
        density = np.tensordot(np.arange(2, 8), np.square(points - centres).sum(axis=1) < 0.1, 1)
        labels = np.argmax([w + x / 2, y - x, z / 2 - w], axis=0)
    elif shape == "ring":
        # A thin loop that winds through all four features, labelled by sectors.
        gaps = (np.hypot(w, x) - 0.75) / 0.12, (y - 2 * w * x) / 0.2, (z - w) / 0.6
        density = np.exp(-np.square(gaps).sum(axis=0))
        labels = (np.arctan2(x, w) * 3 // np.pi + (z > 0.5)).astype(int) % _LABELS
    else:
        # Any two of the first three features are independent, and yet they fix the sign of the third.
        density = w * x * y > 0
        labels = (w > 0) * (1 + (z > 1 / 3))
    return density / np.sum(density), labels


@cache
def _cumulative(shape: str) -> np.ndarray:
    return _grid(shape)[0].cumsum()


def _cells(observations: Any) -> tuple[np.ndarray, ...]:
    return tuple(np.clip((np.asarray(observations, float).T + 1) * (_CELLS / 2), 0, _CELLS - 1).astype(int))


class Shapes(gym.Env):
    """Name the label of each point, where the points come from "islands", a "ring" or "checkers"."""

    def __init__(self, shape: str = "ring") -> None:
        _grid(shape)
        self.shape = shape
        self.feature_names = list("wxyz")
        self.observation_space = gym.spaces.Box(-1, 1, (_FEATURES,), np.float32)
        self.action_space = gym.spaces.Discrete(_LABELS)
        self._label = 0

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        return self._draw(), {}

    def start_from(self, observation: np.ndarray) -> None:
        self._label = _grid(self.shape)[1][_cells(observation)]

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        reward = float(action == self._label)
        return self._draw(), reward, False, False, {}

    def _draw(self) -> np.ndarray:
        luck, *offsets = self.np_random.random(1 + _FEATURES).tolist()
        totals = _cumulative(self.shape)
        cell = int(totals.searchsorted(luck * totals[-1], "right"))
        self._label = _grid(self.shape)[1].item(cell)
        places = [cell // _CELLS**power % _CELLS for power in reversed(range(_FEATURES))]
        return (np.add(places, offsets) * (2 / _CELLS) - 1).astype(np.float32)


class ShapesAgent:
    """Always names the right label."""

    def __init__(self, shape: str = "ring") -> None:
        self.shape = shape

    def action_probs(self, observations: np.ndarray) -> np.ndarray:
        return np.eye(_LABELS)[_grid(self.shape)[1][_cells(observations)]]


def policy_values(shape: str, observations: np.ndarray) -> np.ndarray:
    """Shapley values `(m, n_features, n_actions)` of the action probabilities at observations `(m, 4)` (Eq. 9)."""
    whole = (*(_CELLS,) * _FEATURES, _LABELS)
    table = np.stack([np.broadcast_to(policy, whole)[_cells(observations)] for policy, _ in _masked_policies(shape)])
    return exact_values(table.reshape(len(table), -1)).reshape(_FEATURES, -1, _LABELS).swapaxes(0, 1)


def global_values(shape: str) -> np.ndarray:
    """Global SVERL-P `(n_features,)` (Eq. 13): a step pays when a drawn point has the true point's label."""
    table = [[TIME_LIMIT * (policy * joint).sum()] for policy, joint in _masked_policies(shape)]
    return exact_values(np.array(table))[:, 0]


def _masked_policies(shape: str) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each coalition, the labels' probabilities given its features' cells, and jointly with those cells."""
    density, labels = _grid(shape)
    joint = density[..., None] * np.eye(_LABELS)[labels]
    sums = (joint.sum(axis=tuple(np.flatnonzero(~seen)), keepdims=True) for seen in all_coalitions(_FEATURES))
    return [(part / np.maximum(part.sum(axis=-1, keepdims=True), 1e-300), part) for part in sums]
