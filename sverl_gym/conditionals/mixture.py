"""The mixture conditional: one fit gives `p(s' | s_C)` in closed form for every coalition."""

from collections import defaultdict
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np

from sverl_gym.conditionals.coding import Coding, Kinds, pick
from sverl_gym.conditionals.gaussians import Components, invert, n_products, products, quadratic_form, relative_odds
from sverl_gym.conditionals.interface import Visits, thin
from sverl_gym.conditionals.mask_table import MaskTable
from sverl_gym.conditionals.storage import Stored

STATES_FOR_EM = 8000

_MOST_STATISTICS = 2**24
_CHUNK_NUMBERS = 2**19


@dataclass(frozen=True, eq=False)
class Block:
    """Columns that are independent of all others, as places among the scores and the categories."""

    real: np.ndarray
    categorical: np.ndarray
    n_components: int = 1

    def take(self, scores: np.ndarray, categories: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """This block's part of the coded states, and no more states than EM can hold in memory."""
        width = n_products(len(self.real)) + len(self.categorical) * categories.shape[2] + 64
        # States close in time are nearly alike, so a sample of many episodes tells EM almost as much as all of them.
        wanted = len(scores) if self.n_components == 1 else max(STATES_FOR_EM, len(scores) // 4)
        kept = thin(np.arange(len(scores)), min(wanted, _MOST_STATISTICS // width))[:, None]
        return scores[kept, self.real], categories[kept, self.categorical]


@dataclass(frozen=True)
class Structure:
    """The choices that all replicates of a mixture share."""

    kinds: Kinds
    normal_scores: bool
    blocks: list[Block]

    @property
    def is_gaussian(self) -> bool:
        return all(block.n_components == 1 for block in self.blocks)


@dataclass(frozen=True, eq=False)
class Mixture(Stored, tag="Mixture"):
    """A product of independent blocks of columns, each a mixture of Gaussians."""

    coding: Coding
    stacks: list[Stack]

    @classmethod
    def fit(cls, structure: Structure, visits: Visits, seed: int) -> Mixture:
        rng = np.random.default_rng(seed)
        coding = Coding.fit(structure.kinds, visits.rows, structure.normal_scores)
        coded = coding.encode(visits.rows)
        alike = defaultdict(list)
        for block in structure.blocks:
            alike[len(block.real), len(block.categorical), block.n_components].append(block)
        return cls(coding, [Stack.fit(blocks, *coded, rng) for blocks in alike.values()])

    def sample(self, rows: np.ndarray, observed: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        coding = self.coding
        scores, categories = coding.encode(rows, observed)
        seen = observed[:, coding.real]
        picks = np.empty(categories.shape[:2], np.intp)
        for stack in self.stacks:
            real, categorical = stack.real, stack.categorical
            scores[:, real], picks[:, categorical] = stack.draw(
                scores[:, real], seen[:, real], categories[:, categorical], rng
            )
        return coding.fill(rows, observed, scores, picks)


@dataclass(frozen=True, eq=False)
class Stack(Stored, tag="Stack"):
    """`B` blocks of one shape, sampled together. `real` is `(B, d)` and `categorical` is `(B, c)`."""

    real: np.ndarray
    categorical: np.ndarray
    components: Components

    @classmethod
    def fit(cls, blocks: list[Block], scores: np.ndarray, categories: np.ndarray, rng: np.random.Generator) -> Stack:
        fits = [Components.fit(*block.take(scores, categories), block.n_components, rng) for block in blocks]
        stacked = Components(*(np.stack([getattr(fit, field.name) for fit in fits]) for field in fields(Components)))
        return cls(np.stack([b.real for b in blocks]), np.stack([b.categorical for b in blocks]), stacked)

    def draw(
        self, scores: np.ndarray, seen: np.ndarray, categories: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Scores `(m, B, d)` and levels `(m, B, c)`, given the `seen` scores and the `categories` `(m, B, c, L)`."""
        noise = rng.standard_normal(scores.shape, np.float32)
        luck = rng.random((*scores.shape[:2], 1 + categories.shape[2]))
        drawn, picks = np.empty_like(noise), np.empty(categories.shape[:3], np.intp)
        for start in range(0, len(scores), self._chunk):
            part = slice(start, start + self._chunk)
            drawn[part], picks[part] = self._draw(scores[part], seen[part], categories[part], noise[part], luck[part])
        return drawn, picks

    def _draw(
        self, scores: np.ndarray, seen: np.ndarray, categories: np.ndarray, noise: np.ndarray, luck: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        blocks = np.arange(scores.shape[1])
        places = self._places(seen)
        forms, gains = self._table.arrays
        chosen = self._choose(forms, places, scores, categories, luck[..., 0])
        # Matheron's rule: draw from the whole component, then regress away the gap to what was observed. Unlike a
        # factor of each conditional covariance, it gives different coalitions nearly the same draw from the same noise.
        means, factors = self._generators
        free = means[blocks, chosen] + np.einsum("mbij,mbj->mbi", factors[blocks, chosen], noise)
        drawn = free + np.einsum("mbij,mbj->mbi", gains[places, chosen], scores - free)
        if not self.categorical.size:
            return drawn, np.empty(categories.shape[:3], np.intp)
        return drawn, pick(self.components.chances[blocks, chosen].transpose(3, 0, 1, 2), luck[..., 1:])

    def _choose(
        self, forms: np.ndarray, places: np.ndarray, scores: np.ndarray, categories: np.ndarray, luck: np.ndarray
    ) -> np.ndarray:
        """A component `(m, B)` for each row and block, by its weight times its density at what is observed."""
        if forms.shape[2] == 1:
            return np.zeros_like(places)
        terms = np.ascontiguousarray(products(scores.reshape(places.size, -1)).T)
        logits = (terms[:, None] @ forms.take(places.ravel(), axis=0)).reshape(*places.shape, -1)
        if self.categorical.size:
            logits += (categories.reshape(*places.shape, -1).swapaxes(0, 1) @ self._log_chances).swapaxes(0, 1)
        odds = relative_odds(np.ascontiguousarray(logits.reshape(places.size, -1).T))
        return pick(odds, luck.ravel()).reshape(places.shape)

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

    def _condition(self, blocks: np.ndarray, seen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each mask: the log density of the observed scores `(F, K)`, and the regression on them `(K, d, d)`."""
        model = self.components
        both = (seen[:, :, None] & seen[:, None, :])[:, None]
        covariances = model.covariances[blocks]
        precisions, log_determinants = invert(np.where(both, covariances, np.eye(seen.shape[1])))
        precisions *= both
        forms = quadratic_form(model.log_weights[blocks], model.means[blocks], precisions, log_determinants)
        return forms.swapaxes(1, 2), covariances @ precisions

    @cached_property
    def _table(self) -> MaskTable:
        _, count, width = self.components.means.shape
        return MaskTable([(n_products(width), count), (count, width, width)])

    @cached_property
    def _chunk(self) -> int:
        """How many rows to draw at once, for their matrices to stay in the processor's cache."""
        per_row = self.components.log_weights.size * n_products(self.real.shape[1]) + self.components.chances[:, 0].size
        return max(_CHUNK_NUMBERS // per_row, 1)

    @cached_property
    def _generators(self) -> tuple[np.ndarray, np.ndarray]:
        model = self.components
        return model.means.astype(np.float32), np.linalg.cholesky(model.covariances).astype(np.float32)

    @cached_property
    def _log_chances(self) -> np.ndarray:
        return np.ascontiguousarray(self.components.log_chances().swapaxes(1, 2), np.float32)
