"""Rows as a fitted model sees them: constants set aside, categories one-hot, and real columns as scores."""

from dataclasses import dataclass, replace

import numpy as np

from sverl_gym.conditionals.storage import Stored
from sverl_gym.conditionals.warp import Warp
from sverl_gym.errors import TooLargeError
from sverl_gym.features.layout import Columns

MOST_MODELLED_COLUMNS = 1024
"""The widest observation that is coded. Wider ones are left to the neighbours."""

_MOST_CATEGORIES = 16
_REPEATS_OF_A_CATEGORY = 10
_LONG_ROW = 160
_ROUNDING = (1e-14, 0.1)


@dataclass(frozen=True)
class Kinds:
    """How each column is modelled. A column in neither `real` nor `categorical` (both indices) is constant."""

    columns: Columns
    real: np.ndarray
    categorical: np.ndarray
    whole: np.ndarray
    """True `(D,)` for columns that hold whole numbers only."""

    @classmethod
    def find(cls, columns: Columns, rows: np.ndarray) -> Kinds:
        """Judge by the data as well as the space, since a float Box can hold flags."""
        counts = 1 + np.count_nonzero(np.diff(np.sort(rows.T, axis=1), axis=1), axis=1)
        whole = columns.discrete | ((rows == np.rint(rows)).all(axis=0) & (counts > 1))
        few = (counts <= _MOST_CATEGORIES) & (whole | (counts * _REPEATS_OF_A_CATEGORY <= len(rows)))
        return cls(columns, np.flatnonzero((counts > 1) & ~few), np.flatnonzero((counts > 1) & few), whole)

    def with_real(self, columns: list[int]) -> Kinds:
        """These kinds, with some categorical columns taken as real."""
        moved = np.array(columns, np.intp)
        return replace(self, real=np.union1d(self.real, moved), categorical=np.setdiff1d(self.categorical, moved))


@dataclass(frozen=True, eq=False)
class Coding(Stored, tag="Coding"):
    """Translates between rows `(m, D)` and a model's `R` scores and `C` categories of up to `L` levels."""

    constants: np.ndarray
    real: np.ndarray
    warp: Warp
    low: np.ndarray
    high: np.ndarray
    rounded: np.ndarray
    categorical: np.ndarray
    levels: np.ndarray
    """The values `(C, L)` of each categorical column, padded with NaN."""

    @classmethod
    def fit(cls, kinds: Kinds, rows: np.ndarray, normal_scores: bool = False) -> Coding:
        real = kinds.real
        warp = (Warp.normal if normal_scores and len(real) else Warp.standard)(rows[:, real].astype(float))
        seen = [np.unique(rows[:, column]) for column in kinds.categorical]
        levels = np.full((len(seen), max(map(len, seen), default=1)), np.nan)
        for padded, values in zip(levels, seen, strict=True):
            padded[: len(values)] = values
        low, high = _limits(rows[:, real], kinds.columns.low[real], kinds.columns.high[real], warp)
        rounded = np.flatnonzero(kinds.whole[real])
        return cls(rows[0].copy(), real, warp, low, high, rounded, kinds.categorical, levels)

    def encode(self, rows: np.ndarray, observed: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Scores `(m, R)` and one-hot categories `(m, C, L)`, zero where hidden or of a level never seen."""
        scores = self.warp.forward(rows.take(self.real, 1))
        categories = rows.take(self.categorical, 1)[..., None] == self.levels
        if observed is not None:
            scores = np.where(observed.take(self.real, 1), scores, 0)
            categories &= observed.take(self.categorical, 1)[..., None]
        return scores, categories.astype(np.float32)

    def encode_smoothly(self, rows: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """`encode`, with noise as large as the values' own rounding, so that no density is fitted to that rounding."""
        values = rows[:, self.real].astype(float)
        values[:, self.rounded] += rng.uniform(-0.45, 0.45, (len(rows), len(self.rounded)))
        scores, spread = self.warp.forward(values), values.std(axis=0)
        precision = np.finfo(rows.dtype if rows.dtype.kind == "f" else float).eps
        sizes = 1 + np.divide(np.abs(values.mean(axis=0)), spread, out=np.zeros_like(spread), where=spread > 0)
        scores += np.clip(precision * sizes, *_ROUNDING) * rng.standard_normal(scores.shape)
        return scores, (rows[:, self.categorical, None] == self.levels).astype(np.float32)

    def fill(self, rows: np.ndarray, observed: np.ndarray, scores: np.ndarray, picks: np.ndarray) -> np.ndarray:
        """`rows` with hidden entries taken from `scores` `(m, R)` and the levels `picks` `(m, C)`, inside the space."""
        drawn = np.empty_like(rows)
        drawn[:] = self.constants
        drawn[:, self.real] = self.confine(self.warp.backward(scores))
        if len(self.categorical):
            drawn[:, self.categorical] = self.levels[np.arange(len(self.levels)), picks]
        return np.where(observed, rows, drawn)

    def confine(self, values: np.ndarray) -> np.ndarray:
        """The nearest values `(m, R)` that the real columns can take."""
        if len(self.rounded):
            values[:, self.rounded] = np.rint(values[:, self.rounded])
        return np.minimum(np.maximum(values, self.low), self.high)


def _limits(data: np.ndarray, low: np.ndarray, high: np.ndarray, warp: Warp) -> tuple[np.ndarray, np.ndarray]:
    """How far draws may go: to the space's bounds, or to the data's where the env itself strays outside its space.

    They also stop with the data in a tail that is closing in on a limit, as a positive reading does on zero. Past such
    a limit an agent may give nonsense.
    """
    least, most = data.min(axis=0), data.max(axis=0)
    closed_below, closed_above = warp.closed_tails()
    return np.where(closed_below, least, np.minimum(low, least)), np.where(closed_above, most, np.maximum(high, most))


def check_width(name: str, n_columns: int) -> None:
    """Refuse an observation too wide for the named model to code."""
    if n_columns > MOST_MODELLED_COLUMNS:
        raise TooLargeError(
            f"conditional={name!r} takes {MOST_MODELLED_COLUMNS:,} columns, and this observation has {n_columns:,}. "
            "Use conditional='auto'."
        )


def pick(weights: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
    """Indices along the first axis of `weights`, drawn in proportion by inverting their distribution at `uniforms`."""
    if uniforms.size < _LONG_ROW and len(weights) > 2:
        totals = weights.cumsum(axis=0)
    else:  # The same sums, several times as fast: cumsum adds one number at a time.
        totals = weights.copy()
        for index in range(1, len(totals)):
            totals[index] += totals[index - 1]
    return (totals[:-1] < (1 - uniforms).astype(totals.dtype) * totals[-1]).sum(axis=0, dtype=np.int16)
