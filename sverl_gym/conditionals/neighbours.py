"""A conditional for images and very wide vectors: copy the hidden features from a visited state that looks alike."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
lazy from scipy.sparse import csr_array

from sverl_gym.arrays import thin
from sverl_gym.conditionals.gaussians import relative_odds
from sverl_gym.conditionals.interface import Visits
from sverl_gym.conditionals.storage import Stored
from sverl_gym.randomness import gumbel_rows

_MOST_STATES = 4096
_STATES_FOR_SUMMARY = 256
_NUMBERS_PER_FEATURE = 4
_CHUNK_NUMBERS = 2**19


@dataclass(frozen=True, eq=False)
class Summary(Stored, tag="Summary"):
    """A few numbers for each feature of a state: its leading principal components, on a common scale.

    They come from a sparse projection, whose entry at (`columns`, `places`) is `loadings`.
    """

    columns: np.ndarray
    places: np.ndarray
    loadings: np.ndarray
    mask_columns: np.ndarray = field(metadata={"stored_as": "witness"})
    """For each number of the summary, one column of its feature, to read the mask from."""

    @classmethod
    def fit(cls, owner: np.ndarray, pixel: np.ndarray, rows: np.ndarray) -> Summary:
        spread = thin(rows, max(16 * _CHUNK_NUMBERS // rows.shape[1], _STATES_FOR_SUMMARY)).std(axis=0, dtype=float)
        sizes = np.bincount(owner + 1)[owner + 1]
        if pixel.any():  # Pixels share a scale, or faint ones would count as much as the objects in the picture.
            spread[pixel] = np.sqrt(np.mean(spread[pixel] ** 2))
        scale = np.divide(1, spread * np.sqrt(sizes), out=np.zeros_like(spread), where=spread > 0)
        sample = thin(rows, _STATES_FOR_SUMMARY)
        columns, loadings = [], []
        for feature in range(owner.max() + 1):
            own = np.flatnonzero(owner == feature)
            axes = _principal_axes(sample[:, own] * scale[own])
            for axis in axes[: max(np.count_nonzero(axes.any(axis=1)), 1)]:
                columns.append(own)
                loadings.append(axis * scale[own])
        places = np.repeat(np.arange(len(columns)), [len(own) for own in columns])
        entries = np.concatenate(columns, dtype=np.int32), places.astype(np.int32), np.concatenate(loadings)
        return cls(*entries, np.array([own[0] for own in columns]))

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        step = max(_CHUNK_NUMBERS // rows.shape[1], 1)
        width = self._projection.shape[1]
        return np.vstack([(self._projection @ rows[at : at + step, :width].T).T for at in range(0, len(rows), step)])

    @cached_property
    def _projection(self) -> Any:
        return csr_array((self.loadings, (self.places, self.columns)))


@dataclass(frozen=True, eq=False)
class Neighbours(Stored, tag="Neighbours"):
    """Weighs `states` by a Gaussian kernel of their distance on the observed features, and draws one."""

    states: np.ndarray
    summary: Summary
    bandwidth: float

    @classmethod
    def fit(cls, owner: np.ndarray, pixel: np.ndarray, bandwidth: float, visits: Visits, seed: int) -> Neighbours:
        states = thin(visits.rows, _MOST_STATES)
        return cls(states, Summary.fit(owner, pixel, states), bandwidth)

    def sample(self, rows: np.ndarray, observed: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        uniforms = rng.random((len(rows),))
        drawn = rows.copy()
        step = max(_CHUNK_NUMBERS // max(self.states.shape), 1)
        for start in range(0, len(rows), step):
            part = slice(start, start + step)
            logits = self._logits(rows[part], observed[part])
            logits += gumbel_rows(uniforms[part], len(self.states))
            np.copyto(drawn[part], self.states[logits.argmax(axis=1)], where=~observed[part], casting="unsafe")
        return drawn

    def means(self, outputs: np.ndarray, rows: np.ndarray, observed: np.ndarray) -> np.ndarray:
        """What `sample` would give on average for a function that has these `outputs` at the states."""
        weights = relative_odds(self._logits(rows, observed).T).T
        return weights @ outputs / weights.sum(axis=1, keepdims=True)

    def _logits(self, rows: np.ndarray, observed: np.ndarray) -> np.ndarray:
        centre, terms = self._terms
        seen, fresh = observed[:, self.summary.mask_columns], np.ones(len(rows), bool)
        # Several draws for one state and mask come one after another.
        fresh[1:] = (seen[1:] != seen[:-1]).any(axis=1) | (rows[1:] != rows[:-1]).any(axis=1)
        if not fresh.all():
            return self._logits(rows[fresh], observed[fresh])[fresh.cumsum() - 1]
        return np.hstack([np.where(seen, self.summary(rows) - centre, 0), seen], dtype=np.float32) @ terms

    @cached_property
    def _terms(self) -> tuple[np.ndarray, np.ndarray]:
        """The log kernel is linear in the query's summary and its mask, apart from a term that all states share."""
        summaries = self.summary(self.states)
        centre = summaries.mean(axis=0)
        summaries -= centre
        return centre, np.ascontiguousarray(np.hstack([summaries, -(summaries**2) / 2]).T / self.bandwidth**2, "f")


def _principal_axes(data: np.ndarray) -> np.ndarray:
    """The leading principal axes, as rows, by a few rounds of subspace iteration. A narrow feature keeps all it has.

    An axis that noise alone could give is zeroed, as it would favour the states whose noise happens to be alike.
    """
    if data.shape[1] <= _NUMBERS_PER_FEATURE:
        return np.eye(data.shape[1])
    data = data - data.mean(axis=0)
    axes = np.random.default_rng(0).standard_normal((data.shape[1], _NUMBERS_PER_FEATURE))
    for _ in range(3):
        axes = np.linalg.qr(data.T @ (data @ axes))[0]
    _, lengths, turn = np.linalg.svd(data @ axes, full_matrices=False)
    count, width = data.shape
    noise = (np.square(data).sum() - np.square(lengths).sum()) / (width - _NUMBERS_PER_FEATURE)
    # The Marchenko-Pastur edge, with a margin. It tells only where most axes are left to measure the noise by.
    edge = 1.2 * noise * (1 + np.sqrt(width / count)) ** 2 * (width >= 8 * _NUMBERS_PER_FEATURE)
    return turn @ axes.T * (np.square(lengths) > edge)[:, None]
