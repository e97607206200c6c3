"""Visited states, collected by running the agent."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np

from sverl_gym.conditionals import Visits
from sverl_gym.conditionals.empirical import distinct
from sverl_gym.errors import EndlessError, InputError
from sverl_gym.randomness import SharedGenerator, derive_seed, private_globals
from sverl_gym.rollouts.acting import Jitter, View, random_actions
from sverl_gym.rollouts.engine import lockstep
from sverl_gym.rollouts.masking import with_masks
from sverl_gym.rollouts.world import World
from sverl_gym.run import current_run
from sverl_gym.simulator import Start
from sverl_gym.workers import Broadcast, Workers

MOST_BYTES = 2**31
"""The most memory that visited states may take."""

_COLLECTING_WORK = 3e6
_MOST_EPISODES = 100_000
_PILOT_STATES, _VECTOR_STATES = 2000, 2**15
_DEFAULT_BYTES = 2**28
_LONGEST_RANDOM_EPISODE = 300


@dataclass(frozen=True)
class Episodes:
    """Whole episodes, end to end. The first four arrays have a row per decision, and the rest one per episode."""

    rows: np.ndarray
    legal: np.ndarray
    """`(N, A)`, or `(N, 0)` for an env without action masks."""
    actions: np.ndarray
    rewards: np.ndarray
    seeds: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of_states(cls, rows: np.ndarray, legal: np.ndarray | None) -> Episodes:
        """Logged states, each as an episode of its own, about which nothing else is known."""
        nothing = np.zeros(len(rows), np.int64)
        return cls(rows, _masks(View(rows, legal)), nothing, nothing, nothing, nothing + 1)

    @classmethod
    def join(cls, parts: Sequence[Episodes]) -> Episodes:
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))

    def select(self, chosen: np.ndarray) -> Episodes:
        """The episodes that `chosen` marks."""
        steps = np.repeat(chosen, self.lengths)
        arrays = [getattr(self, field.name) for field in fields(self)]
        return Episodes(*(array[steps] for array in arrays[:4]), *(array[chosen] for array in arrays[4:]))

    @cached_property
    def firsts(self) -> np.ndarray:
        """The index of each episode's first decision."""
        return self.lengths.cumsum() - self.lengths

    @cached_property
    def episode_of(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    @cached_property
    def step_of(self) -> np.ndarray:
        return np.arange(len(self.rows)) - self.firsts[self.episode_of]

    @property
    def masks(self) -> np.ndarray | None:
        return self.legal if self.legal.shape[1] else None

    @property
    def returns(self) -> np.ndarray:
        return np.add.reduceat(self.rewards, self.firsts)

    @property
    def nbytes(self) -> int:
        return sum(getattr(self, field.name).nbytes for field in fields(self))

    def visits(self) -> Visits:
        return Visits(with_masks(self.rows, self.masks), self.episode_of)


class Occupancy:
    """An endless, seeded sequence of episodes, played as far as it is asked for.

    Batches have fixed sizes, so what an episode holds does not depend on what was asked for before.
    """

    def __init__(
        self, world: Broadcast, workers: Workers, seed: int, step_seconds: float, at_random: bool = False
    ) -> None:
        self._shared, self._workers, self._seed, self._at_random = world, workers, seed, at_random
        self._world: World = world.value
        self._batches: list[Episodes] = []
        self.step_seconds = step_seconds
        """The time of a step, with the agent's decision. It decides where tasks run, and whether there is time."""

    @property
    def pilot(self) -> Episodes:
        """A few episodes, which tell how long episodes are."""
        if not self._batches:
            self._extend(1)
        return self._batches[0]

    @property
    def collected(self) -> int:
        return sum(len(batch.rows) for batch in self._batches)

    @property
    def mean_length(self) -> float:
        return float(self.pilot.lengths.mean())

    @property
    def most_states(self) -> int:
        """How many states to collect at most, unless the caller asks for more."""
        layout = self._world.features.layout
        affordable = min(self._world.steps(_COLLECTING_WORK), _MOST_EPISODES * self._world.profile.episode_length)
        return int(min(affordable, _DEFAULT_BYTES // (layout.n_columns * layout.dtype.itemsize)))

    def groups(self, count: int, states: int) -> list[Episodes]:
        """`count` independent sets of episodes, which hold `states` states each on average, or a few more."""
        least = count * (states - 1) + 1  # so that asking for as many as were found finds the same ones
        episodes = self.at_least(least, count)
        totals = episodes.lengths.cumsum()[count - 1 :: count]
        used = count * (min(int(totals.searchsorted(least)), len(totals) - 1) + 1)
        places = np.arange(len(episodes.lengths))
        return [episodes.select((places % count == group) & (places < used)) for group in range(count)]

    def at_least(self, states: int, multiple: int = 1) -> Episodes:
        """The shortest run of batches in which a multiple of `multiple` episodes holds that many states."""
        while True:
            lengths = np.concatenate([batch.lengths for batch in self._batches or [self.pilot]])
            enough = np.flatnonzero(lengths.cumsum()[multiple - 1 :: multiple] >= states)
            if len(enough):
                ends = np.cumsum([len(batch.lengths) for batch in self._batches])
                return Episodes.join(self._batches[: ends.searchsorted((enough[0] + 1) * multiple) + 1])
            wanted, count = max(1.03 * (states - lengths.sum()) / lengths.mean(), 1), 0
            while wanted > 0:
                wanted, count = wanted - self._size(len(self._batches) + count), count + 1
            # A worker that would be idle plays a batch to spare.
            self._extend(count + min(-count % self._workers.running, 1))

    def distinct_states(self, most: int) -> np.ndarray:
        """The distinct states seen, with their masks, once doubling the effort finds no more or `most` is reached."""
        found, states = 0, min(2_000, most)
        while True:
            seen = self.at_least(states).visits().rows
            rows, _ = distinct(seen)
            if len(rows) == found or states >= most:
                return rows
            found, states = len(rows), min(max(2 * states, len(seen) + 1), most)

    def _size(self, batch: int) -> int:
        """The episodes in a batch. The first few are small, for the sake of slow agents."""
        length = self._world.profile.episode_length
        if self._world.copies.vector_form and not self._world.policy.opaque:
            return int(np.clip(_VECTOR_STATES / length, 16, 1024)) * min(2 * batch + 1, 5)
        first, largest = np.clip(_PILOT_STATES / length, 4, 16), np.clip(self.most_states / 16 / length, 16, 4096)
        return int(min(first * 1.5 ** min(max(batch - 1, 0), 20), largest))

    def _extend(self, count: int) -> None:
        batches = range(len(self._batches), len(self._batches) + count)
        tasks = [(derive_seed(self._seed, batch), self._size(batch), self._at_random) for batch in batches]
        length = self.mean_length if self._batches else self._world.profile.episode_length
        states, run = length * sum(map(self._size, batches)), current_run()
        run.stage("Exploring" if self._at_random else "Collecting states", self.step_seconds)
        run.expect(states)
        seconds = states * self.step_seconds
        self._batches += self._workers.map(
            _play_batch, [self._shared], tasks, seconds=seconds, units=lambda batch: len(batch.rows), keys=tasks
        )
        self.step_seconds = run.seconds_each


def _play_batch(world: World, task: tuple[int, int, bool]) -> Episodes:
    seed, size, at_random = task
    seeds = np.random.default_rng(seed).integers(2**31, size=size)
    with private_globals(derive_seed(seed, "globals")):
        return play_episodes(world, seeds, at_random)


def play_episodes(
    world: World, seeds: np.ndarray, at_random: bool = False, jitter: bool = False, cut: int | None = None
) -> Episodes:
    """An episode for each seed, with nothing hidden. With `cut`, only so many steps of each."""
    waves = np.array_split(seeds, -(-len(seeds) // min(world.most_lanes, world.simulator.most_lanes)))
    return Episodes.join([_play_together(world, wave, at_random, jitter, cut) for wave in waves])


def _play_together(world: World, seeds: np.ndarray, at_random: bool, jitter: bool, cut: int | None) -> Episodes:
    policy, noise = world.policy, np.random.default_rng(0)
    shake = Jitter(policy.actions.space, len(seeds)) if jitter else None

    def choose(step: int, lanes: np.ndarray, view: View, rng: SharedGenerator) -> tuple[np.ndarray, np.ndarray | None]:
        if at_random:
            return random_actions(policy, len(view), view.legal, rng), None
        actions, memory = policy.act(view.rows, rng, view.legal, view.memory)
        return shake(actions, lanes, noise) if shake else actions, memory

    rng = SharedGenerator(np.random.PCG64([*seeds[:4].tolist(), 1]), np.arange(len(seeds)))
    cut = _LONGEST_RANDOM_EPISODE if at_random else cut
    most_steps = cut or world.profile.patience
    with world.simulator.open([Start()] * len(seeds), seeds.tolist()) as fleet:
        fleet.forgiving = at_random
        moments = [
            moment._replace(view=View(moment.view.rows, moment.view.legal))
            for moment in lockstep(world, fleet, choose, rng, most_steps)
        ]
    if not (cut or moments[-1].ended.all()):
        raise EndlessError(
            f"An episode of {world.name} had not ended after {most_steps:,} steps, so there is no telling "
            "which states the agent visits. Give the env a time limit: gymnasium.wrappers.TimeLimit(env, steps)."
        )
    lanes = np.concatenate([moment.lanes for moment in moments])
    order, lengths = np.argsort(lanes, kind="stable"), np.bincount(lanes)
    columns = [(m.view.rows, _masks(m.view), m.actions, m.rewards) for m in moments]
    rows, legal, actions, rewards = (np.concatenate(part)[order] for part in zip(*columns, strict=True))
    if not np.isfinite(rows).all():
        raise InputError(f"{world.name} returned an observation that holds NaN or infinity. They must be finite.")
    return Episodes(rows, legal, actions, rewards, seeds, lengths)


def _masks(view: View) -> np.ndarray:
    return np.zeros((len(view), 0), bool) if view.legal is None else view.legal
