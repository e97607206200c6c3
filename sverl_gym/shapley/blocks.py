"""Designs in which each stream plays a whole block of coalitions and gives an unbiased estimate of its own."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import ceil, inf
from typing import Protocol

import numpy as np

from sverl_gym.shapley.design import GROUPS, Batch, Summary, bounded_zeros, count_groups, student_factor


class Block(Protocol):
    """A random set of `rows` coalitions, and the estimate that its values give."""

    @property
    def name(self) -> str: ...
    @property
    def rows(self) -> int: ...

    def draw(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Coalitions `(count, rows, n)`, and the draws behind them."""

    def estimates(self, draws: np.ndarray, values: np.ndarray) -> np.ndarray:
        """An estimate `(count, r, k)` for each block, from values `(count, rows, k)`."""


@dataclass(frozen=True)
class Listed:
    """The same coalitions on every stream. `reduce` is linear, from a table `(rows, k)` to `(r, k)`."""

    coalitions: np.ndarray
    reduce: Callable[[np.ndarray], np.ndarray]
    name: str = "enumerate"

    @property
    def rows(self) -> int:
        return len(self.coalitions)

    def draw(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        return np.tile(self.coalitions, (count, 1, 1)), np.empty(0)

    def estimates(self, draws: np.ndarray, values: np.ndarray) -> np.ndarray:
        count, rows, k = values.shape
        return self.reduce(values.swapaxes(0, 1).reshape(rows, -1)).reshape(-1, count, k).swapaxes(0, 1)


@dataclass(frozen=True)
class Permutations:
    """Add the features one by one in a random order and in its reverse. Exact for pairwise games."""

    n: int
    name: str = "permutation"

    @property
    def rows(self) -> int:
        return 2 * self.n

    def draw(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        places = random_places(count, self.n, rng)
        first = places[:, None, :] < np.arange(self.n, dtype=places.dtype)[:, None]
        return np.concatenate([first, ~first], axis=1), places

    def estimates(self, draws: np.ndarray, values: np.ndarray) -> np.ndarray:
        odd = values[:, : self.n] - values[:, self.n :]
        gains = np.diff(odd, axis=1, append=-odd[:, :1]) / 2
        return np.concatenate([gains[np.arange(len(draws))[:, None], draws], values[:, [0, self.n]]], axis=1)


def random_places(count: int, n: int, rng: np.random.Generator) -> np.ndarray:
    """Each feature's place in `count` random orders, `(count, n)`."""
    return rng.permuted(np.tile(np.arange(n, dtype=np.min_scalar_type(n)), (count, 1)), axis=1)


class Blocks:
    """The mean over independent streams of a block's estimate."""

    stride, largest, relative_cost = 1, inf, 1.0

    def __init__(self, block: Block, n_replicates: int, affordable_rows: int) -> None:
        self.block, self.name, self.unit_rows = block, block.name, block.rows
        self.groups = self.fewest = count_groups(n_replicates, affordable_rows // block.rows)
        self.pilot = self.groups * (4 if block.rows <= 64 else 2)
        self._sums = _HalfSums(self.groups)

    def draw(self, units: int, rng: np.random.Generator) -> Batch:
        return _draw_blocks(self.block, np.arange(units), rng)

    def absorb(self, group: int, batch: Batch, values: np.ndarray, costs: np.ndarray) -> None:
        self._sums.add(group, self.block, batch, values)

    def review(self) -> Summary:
        return Summary.from_halves(*self._sums.mean_and_influence())


class Cycles:
    """Blocks on a game with a finite set of streams, such as the rows of a background.

    A round plays every stream equally often, so the spread between streams drops out of the error. Each turn of a
    stream has two blocks, and their difference measures the error that is left.
    """

    largest, relative_cost = inf, 1.0

    def __init__(self, block: Block, n_streams: int, seed: int) -> None:
        self.block, self.name, self.unit_rows, self._seed = block, block.name, 2 * block.rows, seed
        self.groups = GROUPS
        self.stride = n_streams
        self.fewest = self.pilot = self.turns(n_streams)
        self._sums, self._turns = _HalfSums(self.groups), 0

    @staticmethod
    def turns(n_streams: int) -> int:
        """The fewest turns that make whole cycles and reach every group."""
        return n_streams * ceil(GROUPS / n_streams)

    def draw(self, units: int, rng: np.random.Generator) -> Batch:
        streams = np.arange(self._turns, self._turns + units).repeat(2) % self.stride
        self._turns += units
        return replace(_draw_blocks(self.block, streams, rng), seed=self._seed)

    def absorb(self, group: int, batch: Batch, values: np.ndarray, costs: np.ndarray) -> None:
        self._sums.add(group, self.block, batch, values)

    def review(self) -> Summary:
        mean, influence = self._sums.mean_and_influence()
        return Summary.of(mean, (influence[:, 0] - influence[:, 1]) * student_factor(self.groups))


def _draw_blocks(block: Block, streams: np.ndarray, rng: np.random.Generator) -> Batch:
    coalitions, draws = block.draw(len(streams), rng)
    return Batch(coalitions.reshape(len(streams) * block.rows, coalitions.shape[-1]), streams.repeat(block.rows), draws)


class _HalfSums:
    """Running sums of blocks' estimates, which go in turn to the two halves of their group."""

    def __init__(self, groups: int) -> None:
        self._counts = np.zeros((groups, 2), int)

    def add(self, group: int, block: Block, batch: Batch, values: np.ndarray) -> None:
        estimates = block.estimates(batch.draws, values.reshape(-1, block.rows, values.shape[1]))
        if not self._counts.any():
            # Sums are kept about the first estimate, so that a value that never varies has exactly no error.
            self._origin = estimates[0].copy()
            self._sums = bounded_zeros(*self._counts.shape, *self._origin.shape)
        played = self._counts[group].sum()
        for half in range(2):
            part = estimates[(played + half) % 2 :: 2]
            self._sums[group, half] += (part - self._origin).sum(axis=0)
            self._counts[group, half] += len(part)

    def mean_and_influence(self) -> tuple[np.ndarray, np.ndarray]:
        blocks = self._counts.sum()
        mean = self._sums.sum(axis=(0, 1)) / blocks
        return self._origin + mean, (self._sums - self._counts[..., None, None] * mean) / blocks
