"""Conditioning mixtures of Gaussians on any subset of their columns, in closed form."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cache, cached_property
from itertools import pairwise
from typing import ClassVar
from weakref import WeakSet

import numpy as np

from sverl_gym.conditionals.coding import pick
from sverl_gym.conditionals.gaussians import Components, invert, n_products, products, quadratic_form
from sverl_gym.conditionals.storage import Stored

_LEAST_SPREAD = 1e-14
_OUT_OF_RANGE = 2.5
_NOISE_ROWS = 2**16
_TIED = 1e-5
_CHUNK_NUMBERS = 2**17
_MOST_BYTES_EACH = 2**27
_MOST_BYTES_IN_ALL = 2**28


@dataclass(frozen=True, eq=False)
class Stack(Stored, tag="Stack"):
    """`B` blocks of one shape, sampled together. `real` is `(B, d)` and `categorical` is `(B, c)`."""

    real: np.ndarray
    categorical: np.ndarray
    components: Components
    mixing: np.ndarray | None = None
    """`(B, d, d)`, from the whitened coordinates in which the components lie to the scores. None is the identity."""
    ranges: np.ndarray | None = None
    """`(2, B, K, d)`: the lowest and highest scores of each component's own states. None is no limit."""

    @classmethod
    def of(cls, real: list[np.ndarray], categorical: list[np.ndarray], fits: list[Whitened]) -> Stack:
        parts = (np.stack([getattr(fit.components, field.name) for fit in fits]) for field in fields(Components))
        mixing = np.stack([fit.mixing for fit in fits])
        ranges = None if fits[0].ranges is None else np.stack([fit.ranges for fit in fits], axis=1)
        return cls(np.stack(real), np.stack(categorical), Components(*parts), mixing, ranges)

    @property
    def n_components(self) -> int:
        return self.components.log_weights.shape[1]

    def draw(
        self, scores: np.ndarray, seen: np.ndarray, categories: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Scores `(m, B, d)` and levels `(m, B, c)`, given the `seen` scores and the `categories` `(m, B, c, L)`.

        The third result `(m, B)` is the squared Mahalanobis distance of the seen scores from the component drawn.
        """
        noise = rng.standard_normal(scores.shape)
        uniforms = rng.random((*scores.shape[:2], 1 + categories.shape[2]))
        arrays = scores, seen, categories, noise, uniforms
        starts = range(0, max(len(scores), 1), self._chunk)
        parts = [self._draw(*(array[start : start + self._chunk] for array in arrays)) for start in starts]
        drawn, picks, distances = parts[0] if len(parts) == 1 else map(np.concatenate, zip(*parts, strict=True))
        return drawn, picks, distances

    def _draw(
        self, scores: np.ndarray, seen: np.ndarray, categories: np.ndarray, noise: np.ndarray, uniforms: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        blocks, model = np.arange(scores.shape[1]), self.components
        places = self._places(seen)
        readers, _, precisions = self._table.arrays
        known = _apply(readers[places], scores)
        chosen = np.zeros_like(places)
        if self.n_components > 1 and places.size:
            chosen = self._choose(places, known, np.where(seen, scores, np.nan), categories, uniforms[..., 0])
        # Matheron's rule: draw from the whole component, then regress away the gap to what was observed. Unlike a
        # factor of each conditional covariance, it gives different coalitions nearly the same draw from the same noise.
        means, precision = model.means[blocks, chosen], precisions[places, chosen]
        free = means + _apply(self._factors[blocks, chosen], noise)
        drawn = free + _apply(model.covariances[blocks, chosen], _apply(precision, known - free))
        gaps = known - means
        distances = np.vecdot(gaps, _apply(precision, gaps))
        picks = np.empty(categories.shape[:3], np.intp)
        if self.categorical.size:
            picks = pick(model.chances[blocks, chosen].transpose(3, 0, 1, 2), uniforms[..., 1:])
        return (drawn.swapaxes(0, 1) @ self._mixing.mT).swapaxes(0, 1), picks, distances

    def _choose(
        self,
        places: np.ndarray,
        known: np.ndarray,
        scores: np.ndarray,
        categories: np.ndarray,
        uniforms: np.ndarray,
    ) -> np.ndarray:
        """A component `(m, B)` by its weight times its density at what is observed. Hidden `scores` are NaN.

        It takes the largest logit under Gumbel noise, so coalitions that share the noise often share the component.
        """
        order = places.argsort(axis=None, kind="stable")
        rows, blocks = np.divmod(order, places.shape[1])
        ordered, terms, forms = places.take(order), products(known[rows, blocks]), self._table.arrays[1]
        logits = np.empty((places.size, self.n_components))
        edges = [0, *((ordered[1:] != ordered[:-1]).nonzero()[0] + 1).tolist(), places.size]
        for start, end in pairwise(edges):
            terms[start:end].dot(forms[ordered[start]], logits[start:end])
        if self.categorical.size:
            logits += (categories.reshape(*places.shape, -1).swapaxes(0, 1) @ self._log_chances)[blocks, rows]
        logits += _gumbels(self.n_components)[(uniforms[rows, blocks] * _NOISE_ROWS).astype(np.intp)]
        chosen = np.empty_like(places)
        chosen[rows, blocks] = self._best_in_range(logits, scores[rows, blocks].astype(np.float32), blocks)
        return chosen

    def _best_in_range(self, logits: np.ndarray, scores: np.ndarray, blocks: np.ndarray) -> np.ndarray:
        """The largest of each row of `logits`, less a penalty where a component's range excludes the `scores`.

        That keeps a Gaussian's tail from reaching across a hard edge, such as a wall or a gap between modes.
        """
        best = logits.argmax(axis=1)
        if self.ranges is None:
            return best
        low, high = self.ranges[:, blocks, best]
        (rows,) = ((scores < low) | (scores > high)).any(axis=1).nonzero()
        if len(rows):
            low, high = self._ranges_by_column if len(self.real) == 1 else self._ranges_by_column[:, :, blocks[rows]]
            values = np.ascontiguousarray(scores[rows].T)[..., None]
            best[rows] = (logits[rows] - _OUT_OF_RANGE * ((values < low) | (values > high)).any(axis=0)).argmax(axis=1)
        return best

    def _places(self, seen: np.ndarray) -> np.ndarray:
        """Where the table holds the matrices for each row's mask in each block, `(m, B)`."""
        count, n_blocks, width = seen.shape
        keys = np.empty((count, n_blocks, width + 2), np.uint8)
        keys[..., :2] = np.arange(n_blocks, dtype=np.uint16)[:, None].view(np.uint8)
        keys[..., 2:] = seen
        places = self._table.find(
            keys.view(f"V{width + 2}").ravel().tolist(),
            lambda new: self._condition(new % n_blocks, seen[new // n_blocks, new % n_blocks]),
        )
        return places.reshape(count, n_blocks)

    def _condition(self, blocks: np.ndarray, seen: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each mask, the matrices of the subspace of whitened coordinates that its scores reveal.

        They are the map `(d, d)` from scores to that subspace, and on it each component's log density `(F, K)` and
        precision `(K, d, d)`. QR finds the subspace without squaring, so nearly equal columns keep their difference.
        """
        model, identity = self.components, np.eye(seen.shape[1])
        seen_first = identity[np.argsort(~seen, axis=1, kind="stable")]
        axes, triangles = np.linalg.qr((seen_first @ self._mixing[blocks]).mT)
        leading = np.arange(seen.shape[1]) < seen.sum(axis=1, keepdims=True)
        axes = axes * leading[:, None]
        readers = axes @ np.linalg.inv(np.where(leading[:, None], triangles, identity)).mT @ seen_first
        onto = (axes @ axes.mT)[:, None]
        precisions, log_determinants = invert(onto @ model.covariances[blocks] @ onto + (identity - onto))
        precisions -= identity - onto
        forms = quadratic_form(model.log_weights[blocks], model.means[blocks], precisions, log_determinants)
        return readers, forms.mT, precisions

    @cached_property
    def _table(self) -> _MaskTable:
        _, count, width = self.components.means.shape
        return _MaskTable([(width, width), (n_products(width), count), (count, width, width)])

    @cached_property
    def _chunk(self) -> int:
        """How many rows to draw at once, for their matrices to stay in the processor's cache."""
        model = self.components
        per_row = model.log_weights.size + model.covariances[:, 0].size + model.chances[:, 0].size
        return max(_CHUNK_NUMBERS // per_row, 1)

    @cached_property
    def _mixing(self) -> np.ndarray:
        count, width = self.real.shape
        return np.tile(np.eye(width), (count, 1, 1)) if self.mixing is None else self.mixing

    @cached_property
    def _ranges_by_column(self) -> np.ndarray:
        return np.ascontiguousarray(np.moveaxis(self.ranges, -1, 1))

    @cached_property
    def _factors(self) -> np.ndarray:
        return np.linalg.cholesky(self.components.covariances)

    @cached_property
    def _log_chances(self) -> np.ndarray:
        return np.ascontiguousarray(self.components.log_chances().mT)


@dataclass(frozen=True)
class Whitened:
    """One block's components, fitted where its scores are uncorrelated, so that no direction is too thin to see."""

    mixing: np.ndarray
    components: Components
    ranges: np.ndarray | None

    @classmethod
    def fit(cls, scores: np.ndarray, categories: np.ndarray, count: int, rng: np.random.Generator) -> Whitened:
        _, lengths, axes = np.linalg.svd(np.linalg.qr(scores, mode="r"))
        spreads = np.maximum(np.pad(lengths, (0, len(axes) - len(lengths))) / np.sqrt(len(scores)), _LEAST_SPREAD)
        white = scores @ (axes.T / spreads)
        components = Components.fit(white, categories, count, rng)
        ranges = None if count == 1 else _ranges(scores, components.assign(white, categories), count)
        return cls(axes.T * spreads, components, ranges)

    def log_density(self, scores: np.ndarray, categories: np.ndarray) -> np.ndarray:
        """`(N,)`, up to a constant that all fits on the same states share."""
        return self.components.log_density(np.linalg.solve(self.mixing, scores.T).T, categories)


def _ranges(scores: np.ndarray, owners: np.ndarray, count: int) -> np.ndarray:
    """`(2, K, d)`: the range of each component's own scores, widened by the mean gap between them."""
    ranges = np.zeros((2, count, scores.shape[1]), np.float32)
    present, starts, sizes = np.unique(np.sort(owners), return_index=True, return_counts=True)
    low, high = (extreme.reduceat(scores[owners.argsort()], starts) for extreme in (np.minimum, np.maximum))
    gaps = (high - low) / np.maximum(sizes - 1, 1)[:, None] + np.where(high - low < _TIED, _TIED, 0)
    ranges[:, present] = low - gaps, high + gaps
    return ranges


@cache
def _gumbels(count: int) -> np.ndarray:
    """Rows of `count` Gumbel numbers, as windows on one sequence. Looking a row up is far cheaper than drawing it."""
    return np.lib.stride_tricks.sliding_window_view(np.random.default_rng(0).gumbel(size=_NOISE_ROWS + count), count)


def _apply(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return np.einsum("mbij,mbj->mbi", matrices, vectors)


class _MaskTable:
    """A bounded memory of what `compute` gave for recent keys, as rollouts ask for the same masks at every step."""

    _all: ClassVar[WeakSet[_MaskTable]] = WeakSet()

    def __init__(self, shapes: list[tuple[int, ...]]) -> None:
        self._shapes = shapes
        self._row_bytes = 200 + 8 * sum(int(np.prod(shape)) for shape in shapes)
        self._clear()
        self._all.add(self)

    def find(self, keys: list[bytes], compute: Callable[[np.ndarray], tuple[np.ndarray, ...]]) -> np.ndarray:
        """Each key's row in `arrays`. `compute` is given the places in `keys` of those that are new."""
        try:
            return np.fromiter(map(self._rows.__getitem__, keys), np.intp, len(keys))
        except KeyError:
            self._make_room(len(keys))
        new = {key: place for place, key in enumerate(keys) if key not in self._rows}
        start = len(self._rows)
        for array, values in zip(self.arrays, compute(np.array(list(new.values()))), strict=True):
            array[start : start + len(new)] = values
        self._rows.update(zip(new, range(start, start + len(new)), strict=True))
        return self.find(keys, compute)

    def _make_room(self, count: int) -> None:
        if sum(len(table._rows) * table._row_bytes for table in self._all) > _MOST_BYTES_IN_ALL:
            for table in set(self._all) - {self}:
                table._clear()
        if len(self._rows) + count > len(self.arrays[0]):
            self._clear(max(_MOST_BYTES_EACH // self._row_bytes, count))

    def _clear(self, capacity: int = 0) -> None:
        self._rows: dict[bytes, int] = {}
        # Pages of an empty array take no memory until they are written.
        self.arrays = [np.empty((capacity, *shape)) for shape in self._shapes]
