"""The mixture conditional: Gaussians where the data reach, and the nearest visited state beyond them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from sverl_gym.arrays import thin
from sverl_gym.conditionals.coding import Coding
from sverl_gym.conditionals.gaussians import n_products
from sverl_gym.conditionals.interface import Visits
from sverl_gym.conditionals.nearest import Nearest
from sverl_gym.conditionals.stack import Stack, Whitened
from sverl_gym.conditionals.storage import Stored
from sverl_gym.conditionals.warp import REACH

STATES_FOR_EM = 12_000

_MOST_STATISTICS = 2**23
_COVERING_STATES = 2048
_MARGIN = 8.0
"""How far a squared Mahalanobis distance may exceed its mean on the data, for up to `_FEW_COLUMNS` seen columns."""
_FEW_COLUMNS = 3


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
        wanted = min(max(STATES_FOR_EM, len(scores) // 4), _MOST_STATISTICS // width)
        kept = thin(np.arange(len(scores)), len(scores) if self.n_components == 1 else wanted)[:, None]
        return scores[kept, self.real], categories[kept, self.categorical]


@dataclass(frozen=True)
class Structure:
    """The choices that all replicates of a mixture share."""

    coding: Coding
    blocks: list[Block]

    @property
    def is_gaussian(self) -> bool:
        return all(block.n_components == 1 for block in self.blocks)


@dataclass(frozen=True, eq=False)
class Mixture(Stored, tag="Mixture"):
    """A product of independent blocks of columns, each a mixture of Gaussians."""

    coding: Coding
    stacks: list[Stack]
    nearest: list[list[Nearest]] = field(default_factory=list)
    """For each block of each stack, the states to fall back on. Without them, the Gaussians extrapolate."""

    @classmethod
    def fit(cls, structure: Structure, visits: Visits, seed: int) -> Mixture:
        return cls.fit_blocks(structure.coding, structure.blocks, visits.rows, seed)

    @classmethod
    def fit_blocks(cls, coding: Coding, blocks: list[Block], rows: np.ndarray, seed: int) -> Mixture:
        rng = np.random.default_rng(seed)
        coded = coding.encode_smoothly(rows, rng)
        alike = defaultdict(list)
        for block in blocks:
            alike[len(block.real), len(block.categorical), block.n_components].append(block)
        stacks, nearest = [], []
        for group in alike.values():
            fits = [Whitened.fit(*block.take(*coded), block.n_components, rng) for block in group]
            stacks.append(Stack.of([block.real for block in group], [block.categorical for block in group], fits))
            nearest.append([_fit_nearest(coding, block, rows, rng) for block in group])
        return cls(coding, stacks, nearest)

    @classmethod
    def join(cls, replicates: Sequence[Mixture]) -> Mixture | None:
        """One mixture whose `sample` takes each row's replicate. None if they differ in coding, as in older files."""
        first = replicates[0]
        if not first.nearest or not all(one.coding.equals(first.coding) for one in replicates):
            return None
        stacks = [Stack.join(same) for same in zip(*(one.stacks for one in replicates), strict=True)]
        by_stack = zip(*(one.nearest for one in replicates), strict=True)
        return cls(first.coding, stacks, [[Nearest.join(one) for one in zip(*same, strict=True)] for same in by_stack])

    @property
    def blocks(self) -> list[Block]:
        return [
            Block(real, categorical, stack.n_components)
            for stack in self.stacks
            for real, categorical in zip(stack.real, stack.categorical, strict=True)
        ]

    @property
    def curved_blocks(self) -> list[Nearest]:
        """The states to fall back on, for each block of several columns that one Gaussian does not fit."""
        groups = zip(self.stacks, self.nearest, strict=False)
        return [one for stack, group in groups for one in group if stack.n_components > 1 and len(one.columns) > 1]

    @property
    def widest(self) -> int:
        """The most real columns in a block."""
        return max(stack.real.shape[1] for stack in self.stacks)

    def sample(
        self, rows: np.ndarray, observed: np.ndarray, rng: np.random.Generator, replicates: np.ndarray | None = None
    ) -> np.ndarray:
        coding, replicates = self.coding, np.zeros(len(rows), np.intp) if replicates is None else replicates
        scores, categories = coding.encode(rows, observed)
        picks, beyond = np.empty(categories.shape[:2], np.intp), []
        for stack in self.stacks:
            real, categorical, seen = stack.real, stack.categorical, observed.take(coding.real[stack.real], 1)
            scores[:, real], picks[:, categorical], distances = stack.draw(
                scores.take(real, 1), seen, categories.take(categorical, 1), replicates, rng
            )
            beyond.append(distances > _reach(seen.shape[2], stack.n_components).take(np.add.reduce(seen, axis=2)))
        drawn = coding.fill(rows, observed, scores, picks)
        for blocks, far in zip(self.nearest, beyond, strict=False):
            for place in set(far.nonzero()[1].tolist()):
                self._fall_back(blocks[place], far[:, place].nonzero()[0], drawn, observed, replicates)
        return drawn

    def _fall_back(
        self, nearest: Nearest, which: np.ndarray, drawn: np.ndarray, observed: np.ndarray, replicates: np.ndarray
    ) -> None:
        """Overwrite the hidden entries of one block in some rows of `drawn`."""
        rows, seen, columns, real = drawn.take(which, 0), observed.take(which, 0), nearest.columns, self.coding.real
        values = rows.astype(float)
        values[:, columns] = nearest.complete(rows.take(columns, 1), seen.take(columns, 1), replicates[which])
        values[:, real] = self.coding.confine(values.take(real, 1))
        drawn[which] = np.where(seen, rows, values)


def _fit_nearest(coding: Coding, block: Block, rows: np.ndarray, rng: np.random.Generator) -> Nearest:
    columns = np.concatenate([coding.real[block.real], coding.categorical[block.categorical]])
    # A lone column tells about no other, so it never falls back.
    return Nearest.fit(columns, len(block.real), rows if len(columns) > 1 else rows[:1], _COVERING_STATES, rng)


@cache
def _reach(width: int, n_components: int) -> np.ndarray:
    """By the number of columns seen, the squared distance from a component at which the data end.

    Gaussian data go on into their tails.
    """
    n_seen = np.arange(width + 1)
    if n_components == 1:
        return n_seen + REACH**2
    return n_seen + _MARGIN * np.sqrt(np.maximum(n_seen / _FEW_COLUMNS, 1))
