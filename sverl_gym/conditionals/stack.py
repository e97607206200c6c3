"""Conditioning mixtures of Gaussians on any subset of their columns, in closed form."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np

from sverl_gym.arrays import equal_runs, in_chunks
from sverl_gym.conditionals.coding import pick
from sverl_gym.conditionals.gaussians import Components, invert, n_products, products, quadratic_form
from sverl_gym.conditionals.mask_table import MaskTable
from sverl_gym.conditionals.storage import Stored
from sverl_gym.randomness import gumbel_rows

_LEAST_SPREAD = 1e-14
_OUT_OF_RANGE = 2.5
_TIED = 1e-5
_CHUNK_NUMBERS = 2**17
_ROWS_WORTH_SORTING = 256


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

    @classmethod
    def join(cls, replicates: Sequence[Stack]) -> Stack:
        """The blocks of replicate r take the places from `r * B` on, in everything but `real` and `categorical`."""
        first = replicates[0]
        parts = ([getattr(one.components, field.name) for one in replicates] for field in fields(Components))
        ranges = None if first.ranges is None else np.concatenate([one.ranges for one in replicates], axis=1)
        mixing = np.concatenate([one.mixing for one in replicates])
        return cls(first.real, first.categorical, Components(*map(np.concatenate, parts)), mixing, ranges)

    @property
    def n_components(self) -> int:
        return self.components.log_weights.shape[1]

    def draw(
        self,
        scores: np.ndarray,
        seen: np.ndarray,
        categories: np.ndarray,
        replicates: np.ndarray,
        rng: np.random.Generator,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Scores `(m, B, d)` and levels `(m, B, c)`, given the `seen` scores and the `categories` `(m, B, c, L)`.

        The third result `(m, B)` is the squared Mahalanobis distance of the seen scores from the component drawn.
        """
        shape, noise = scores.shape[:2], rng.standard_normal(scores.shape)
        uniforms = rng.random((*shape, 1 + categories.shape[2]))
        blocks = replicates[:, None] * shape[1] + np.arange(shape[1])
        flat = [one.reshape(blocks.size, *one.shape[2:]) for one in (blocks, scores, seen, categories, noise, uniforms)]
        drawn, picks, distances = in_chunks(self._draw, self._chunk, *flat)
        return drawn.reshape(scores.shape), picks.reshape(categories.shape[:3]), distances.reshape(shape)

    def _draw(
        self,
        blocks: np.ndarray,
        scores: np.ndarray,
        seen: np.ndarray,
        categories: np.ndarray,
        noise: np.ndarray,
        uniforms: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """`draw`, with a row for each block of each state."""
        places, count = self._table.find(blocks, seen, self._condition), self.n_components
        readers, _, precisions = self._table.arrays
        known = _apply(readers.take(places, axis=0), scores)
        chosen = np.zeros(len(places), np.intp)
        if count > 1 and len(places):
            order = places.argsort(kind="stable") if len(places) > _ROWS_WORTH_SORTING else slice(None)
            logits = self._logits(places[order], known[order], categories[order], uniforms[order, 0])
            chosen[order] = self._best_in_range(logits, np.where(seen, scores, np.nan)[order], blocks[order])
        components = blocks * count + chosen
        means, covariances, factors, chances = [table.take(components, axis=0) for table in self._flat]
        precision = precisions.reshape(len(precisions) * count, *precisions.shape[2:]).take(places * count + chosen, 0)
        # Matheron's rule: draw from the whole component, then regress away the gap to what was observed. Unlike a
        # factor of each conditional covariance, it gives different coalitions nearly the same draw from the same noise.
        free, gaps = means + _apply(factors, noise), known - means
        drawn = free + _apply(covariances, _apply(precision, known - free))
        picks = pick(chances.transpose(2, 0, 1), uniforms[:, 1:]) if self.categorical.size else uniforms[:, 1:]
        return _apply(self._mixing.take(blocks, axis=0), drawn), picks, np.vecdot(gaps, _apply(precision, gaps))

    def _logits(
        self, places: np.ndarray, known: np.ndarray, categories: np.ndarray, uniforms: np.ndarray
    ) -> np.ndarray:
        """Each component's log weight and log density at what is observed, with Gumbel noise."""
        terms, forms = products(known), self._table.arrays[1]
        if self.categorical.size:
            terms = np.concatenate([terms, categories.reshape(len(terms), -1)], axis=1)
        logits = np.empty((len(places), self.n_components))
        for run in equal_runs(places, len(places)):
            terms[run].dot(forms[places[run.start]], logits[run])
        logits += gumbel_rows(uniforms, self.n_components)
        return logits

    def _best_in_range(self, logits: np.ndarray, scores: np.ndarray, blocks: np.ndarray) -> np.ndarray:
        """The largest of each row of `logits`, less a penalty where a component's range excludes the `scores`.

        That keeps a Gaussian's tail from reaching across a hard edge, such as a wall or a gap between modes.
        """
        best = logits.argmax(axis=1)
        if self.ranges is None:
            return best
        scores = scores.astype(np.float32)
        low, high = self.ranges[:, blocks, best]
        (rows,) = ((scores < low) | (scores > high)).any(axis=1).nonzero()
        if len(rows):
            low, high = self._ranges_by_column.take(blocks[rows] if self.ranges.shape[1] > 1 else [0], axis=2)
            values = np.ascontiguousarray(scores[rows].T)[..., None]
            best[rows] = (logits[rows] - _OUT_OF_RANGE * ((values < low) | (values > high)).any(axis=0)).argmax(axis=1)
        return best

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
        return readers, np.concatenate([forms, self._log_chances[blocks]], axis=2).mT, precisions

    @cached_property
    def _table(self) -> MaskTable:
        n_blocks, count, width = self.components.means.shape
        terms = n_products(width) + self._log_chances.shape[2]
        return MaskTable(n_blocks, width, [(width, width), (terms, count), (count, width, width)])

    @cached_property
    def _chunk(self) -> int:
        """How many rows to draw at once, for their matrices to stay in the processor's cache."""
        return max(_CHUNK_NUMBERS // (self.n_components + sum(table[0].size for table in self._flat[1::2])), 1)

    @cached_property
    def _mixing(self) -> np.ndarray:
        count, width = self.real.shape
        return np.tile(np.eye(width), (count, 1, 1)) if self.mixing is None else self.mixing

    @cached_property
    def _ranges_by_column(self) -> np.ndarray:
        return np.ascontiguousarray(np.moveaxis(self.ranges, -1, 1))

    @cached_property
    def _flat(self) -> list[np.ndarray]:
        """The means, covariances, their factors and the chances, with a row for each component of each block."""
        model = self.components
        tables = (model.means, model.covariances, np.linalg.cholesky(model.covariances), model.chances)
        return [table.reshape(model.log_weights.size, *table.shape[2:]) for table in tables]

    @cached_property
    def _log_chances(self) -> np.ndarray:
        return self.components.log_chances()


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


def _apply(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return np.einsum("mij,mj->mi", matrices, vectors)
