"""The simulator of a Gymnasium vector env, which is stepped as a batch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from sverl_gym.features.layout import Layout
from sverl_gym.simulator.copies import Copies
from sverl_gym.simulator.fleet import EnvFleet, Fleet, Start, Step
from sverl_gym.simulator.lanes import FirstLane


@dataclass(frozen=True)
class Batches:
    """`copies` makes whole vector envs of `width` lanes. New episodes fill them, and any other start gets its own."""

    copies: Copies
    width: int
    masks: bool = True

    @property
    def most_lanes(self) -> int:
        return self.width * max(min(512 // self.width, self.copies.most_lanes), 1)

    @property
    def long_lived(self) -> bool:
        return self.copies.long_lived

    @contextmanager
    def open(self, starts: Sequence[Start], seeds: Sequence[int]) -> Iterator[Fleet]:
        if any(start.row is not None for start in starts):
            with self.copies.open(starts, seeds) as fleet:
                yield fleet
            return
        # Lanes of one stream have one seed, and may fall into two vector envs, which must not then be alike.
        own = [(seed + 7919 * first) % 2**31 for first, seed in enumerate(seeds) if first % self.width == 0]
        with self.copies.open([Start()] * len(own), own) as fleet:
            assert isinstance(fleet, EnvFleet)
            yield _BatchFleet([env.unwrapped for env in fleet.envs], len(starts), self.width, self.copies.layout)

    def close(self) -> None:
        self.copies.close()


class _BatchFleet:
    """A lane that has ended goes on being stepped with the others, and is ignored."""

    def __init__(self, vectors: Sequence[Any], count: int, width: int, layout: Layout) -> None:
        self._vectors: Sequence[FirstLane] = vectors
        self._width, self._layout, self._places = width, layout, np.arange(count)
        self.rows, self.forgiving = np.concatenate([layout.encode_batch(one.batch) for one in vectors])[:count], False

    def step(self, actions: np.ndarray) -> Step:
        outcomes = []
        for vector, lanes, mine in self._parts(self._places):
            every = np.repeat(actions[mine][:1], self._width, axis=0)
            every[lanes] = actions[mine]
            rewards, ended = vector.step_all(every)
            outcomes.append((self._layout.encode_batch(vector.batch)[lanes], rewards[lanes], ended[lanes]))
        rows, rewards, ended = (np.concatenate(part) for part in zip(*outcomes, strict=True))
        return rows, rewards, ended

    def legal(self) -> None:
        return None

    def keep(self, running: np.ndarray) -> None:
        self._places = self._places[running]

    def restart_time_limits(self, lanes: np.ndarray) -> None:
        for vector, own, _ in self._parts(self._places[lanes]):
            vector.restart_time_limits(own)

    def _parts(self, places: np.ndarray) -> Iterator[tuple[FirstLane, np.ndarray, slice]]:
        """Each vector env that holds any of the sorted `places`, its lanes among them, and where those stand."""
        edges = places.searchsorted(np.arange(len(self._vectors) + 1) * self._width).tolist()
        for index, vector in enumerate(self._vectors):
            if (mine := slice(edges[index], edges[index + 1])).start < mine.stop:
                yield vector, places[mine] - index * self._width, mine
