"""Visited states, collected by running the agent."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np

from sverl_gym.conditionals import Visits
from sverl_gym.conditionals.empirical import distinct
from sverl_gym.errors import EndlessError, InputError
from sverl_gym.randomness import SharedGenerator, derive_seed, private_globals
from sverl_gym.rollouts.acting import View, random_actions
from sverl_gym.rollouts.engine import World, lockstep
from sverl_gym.rollouts.masking import with_masks
from sverl_gym.workers import Parcel, ProgressBar, Workers

MOST_BYTES = 2**31
"""The most memory that visited states may take."""

_COLLECTING_MICROSECONDS = 8e6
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

    def visits(self) -> Visits:
        return Visits(with_masks(self.rows, self.masks), self.episode_of)


class Occupancy:
    """An endless, seeded sequence of episodes, played as far as it is asked for.

    Batches have a fixed size, so what an episode holds does not depend on what was asked for before.
    """

    def __init__(self, world: Parcel, workers: Workers, seed: int, progress: bool, at_random: bool = False) -> None:
        self._parcel, self._workers, self._seed, self._progress = world, workers, seed, progress
        self._world: World = world.value
        self._at_random = at_random
        self._batches: list[Episodes] = []

    @cached_property
    def pilot(self) -> Episodes:
        """A few episodes, which tell how long episodes are."""
        self._extend([16 if self._world.step_cost < 500 else 4], "Trying the agent", 0.0)
        return self._batches[0]

    @property
    def mean_length(self) -> float:
        return float(self.pilot.lengths.mean())

    @property
    def state_cost(self) -> float:
        """Nominal microseconds for a step, with its share of starting an episode."""
        return self._world.step_cost + self._world.simulator.reset_cost / self.mean_length

    @property
    def most_states(self) -> int:
        """How many states to collect at most, unless the caller asks for more."""
        affordable = np.clip(_COLLECTING_MICROSECONDS / self.state_cost, 1_000, 500_000)
        return int(min(affordable, _DEFAULT_BYTES // self.pilot.rows[0].nbytes))

    def groups(self, count: int, states: int) -> list[Episodes]:
        """`count` independent sets of episodes, which hold `states` states each on average, or a few more."""
        episodes = self.at_least(count * states, count)
        totals = episodes.lengths.cumsum()[count - 1 :: count]
        used = count * (min(int(totals.searchsorted(count * states)), len(totals) - 1) + 1)
        places = np.arange(len(episodes.lengths))
        return [episodes.select((places % count == group) & (places < used)) for group in range(count)]

    def at_least(self, states: int, multiple: int = 1) -> Episodes:
        """The shortest run of batches in which a multiple of `multiple` episodes holds that many states."""
        size = int(np.clip(self.most_states / 16 / self.mean_length, len(self.pilot.lengths), 4096))
        while True:
            lengths = np.concatenate([batch.lengths for batch in self._batches])
            enough = np.flatnonzero(lengths.cumsum()[multiple - 1 :: multiple] >= states)
            if len(enough):
                ends = np.cumsum([len(batch.lengths) for batch in self._batches])
                return Episodes.join(self._batches[: ends.searchsorted((enough[0] + 1) * multiple) + 1])
            # A few to spare, as a last batch on its own would leave the other workers idle.
            count = max(1, int(np.ceil(1.06 * (states - lengths.sum()) / lengths.mean() / size)))
            self._extend([size] * count, "Collecting states", 1e-6 * count * size * lengths.mean() * self.state_cost)

    def distinct_states(self, most: int) -> np.ndarray:
        """The distinct states seen, with their masks, once doubling the effort finds no more or `most` is reached."""
        found, states = 0, min(2_000, most)
        while True:
            seen = self.at_least(states).visits().rows
            rows, _ = distinct(seen)
            if len(rows) == found or states >= most:
                return rows
            found, states = len(rows), min(max(2 * states, len(seen) + 1), most)

    def _extend(self, sizes: list[int], label: str, seconds: float) -> None:
        done = len(self._batches)
        tasks = [(derive_seed(self._seed, done + index), size, self._at_random) for index, size in enumerate(sizes)]
        with ProgressBar(self._progress, len(tasks), label) as bar:
            self._batches += self._workers.map(
                _play_batch, [self._parcel], tasks, seconds=seconds, on_result=lambda _: bar.update()
            )


def _play_batch(world: World, task: tuple[int, int, bool]) -> Episodes:
    seed, size, at_random = task
    seeds = np.random.default_rng(seed).integers(2**31, size=size)
    waves = np.array_split(seeds, -(-size // (world.most_lanes // 2)))
    spares: list = [None] * len(waves[0])
    with private_globals(derive_seed(seed, "globals")):
        return Episodes.join([_play_wave(world, wave, spares, at_random) for wave in waves])


def _play_wave(world: World, seeds: np.ndarray, spares: list, at_random: bool) -> Episodes:
    simulator, policy = world.simulator, world.policy

    def choose(step: int, lanes: np.ndarray, view: View, rng: SharedGenerator) -> tuple[np.ndarray, np.ndarray | None]:
        if at_random:
            return random_actions(policy, len(view), view.legal, rng), None
        return policy.act(view.rows, rng, view.legal, view.memory)

    envs, first_rows = [], []
    for lane, seed in enumerate(seeds.tolist()):
        spares[lane], observation = simulator.begin(seed, spares[lane])
        envs.append(spares[lane])
        first_rows.append(simulator.layout.encode(observation))
    rng = SharedGenerator(np.random.PCG64([*seeds[:4].tolist(), 1]), np.arange(len(seeds)))
    most_steps = _LONGEST_RANDOM_EPISODE if at_random else simulator.clocks.patience
    moments = [
        moment._replace(view=View(moment.view.rows, moment.view.legal))
        for moment in lockstep(world, envs, View(np.array(first_rows)), choose, rng, most_steps)
    ]
    if not (at_random or moments[-1].ended.all()):
        raise EndlessError(
            f"An episode of {simulator.name} had not ended after {most_steps:,} steps, so there is no telling "
            "which states the agent visits. Give the env a time limit: gymnasium.wrappers.TimeLimit(env, steps)."
        )
    lanes = np.concatenate([moment.lanes for moment in moments])
    order, lengths = np.argsort(lanes, kind="stable"), np.bincount(lanes)
    columns = [(m.view.rows, _masks(m.view), m.actions, m.rewards) for m in moments]
    rows, legal, actions, rewards = (np.concatenate(part)[order] for part in zip(*columns, strict=True))
    if not np.isfinite(rows).all():
        raise InputError(f"{simulator.name} returned an observation that holds NaN or infinity. They must be finite.")
    return Episodes(rows, legal, actions, rewards, seeds, lengths)


def _masks(view: View) -> np.ndarray:
    return np.zeros((len(view), 0), bool) if view.legal is None else view.legal
