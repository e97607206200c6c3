"""Making fillers, and playing whole episodes behind them."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from sverl_gym.arrays import thin
from sverl_gym.explainer import training
from sverl_gym.explainer.problem import Problem
from sverl_gym.features.layout import row_bytes
from sverl_gym.policy.policy import Actor
from sverl_gym.randomness import derive_seed, private_globals
from sverl_gym.results import Filler
from sverl_gym.results.reader import Reader
from sverl_gym.results.regression import Regression
from sverl_gym.rollouts.acting import View
from sverl_gym.rollouts.occupancy import Episodes, play_episodes
from sverl_gym.rollouts.world import World
from sverl_gym.run import current_run

FITTING_SECONDS = 2.0
_OWN_STATES, _REACHED_STATES = 30_000, 15_000
_COLLECTING_SHARE = 0.1
_WIDTH, _DEPTH, _UPDATES = 128, 2, 1000


@dataclass(frozen=True)
class Tried:
    """A filler, and what the agent did behind it."""

    filler: Filler
    returns: np.ndarray
    reached: np.ndarray

    @property
    def nbytes(self) -> int:
        return self.reached.nbytes + sum(layer.nbytes for layer in self.filler.regression.layers)


class FillerRunner:
    """Plays whole episodes behind fillers. The same `label` gives the same episodes, so returns can be paired."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.reader = problem, Reader.of(problem.features, problem.units)
        occupancy = problem.occupancy
        in_time = _COLLECTING_SHARE * current_run().seconds_left / occupancy.step_seconds
        episodes = occupancy.at_least(
            int(min(problem.options.n_states or _OWN_STATES, occupancy.most_states, in_time)) + 1
        )
        self.own = View(episodes.rows, episodes.masks)[thin(np.arange(len(episodes.rows)), _OWN_STATES)]
        self.states = self.own.rows

    def count(self, work: float, fewest: int, most: int) -> int:
        return int(np.clip(self.problem.world.steps(work) / self.problem.occupancy.mean_length, fewest, most))

    def seeds(self, count: int, *label: int | str) -> np.ndarray:
        return np.random.default_rng(self.problem.seed("filler", *label)).integers(2**31, size=count)

    def constant(self, kept: np.ndarray) -> Filler:
        """The filler that always shows the mean."""
        blank = blank_filler(self.reader, self.states, kept, 0)
        return replace(blank, regression=replace(blank.regression, spread=0 * blank.regression.spread))

    def returns(self, fillers: list[Filler | None], seeds: np.ndarray) -> np.ndarray:
        """`(fillers, seeds)`. None hides nothing."""
        tasks = [(filler, part) for filler in fillers for part in np.array_split(seeds, min(len(seeds), 2))]
        found = self.map(_returns, tasks, len(fillers) * len(seeds), 0)
        return np.concatenate(found).reshape(len(fillers), -1)

    def map(self, function: Callable, tasks: list, episodes: int, fits: int) -> list:
        """It expects nothing, so that work goes on until the deadline and is not turned away on a guess."""
        problem = self.problem
        seconds = episodes * problem.occupancy.mean_length * problem.occupancy.step_seconds + fits * FITTING_SECONDS
        current_run().stage("Trying fillers", 0.0)
        return problem.workers.map(function, [problem.shared_world], tasks, seconds=seconds, keys=tasks)


def blank_filler(reader: Reader, states: np.ndarray, kept: np.ndarray, seed: int, depth: int = _DEPTH) -> Filler:
    """A filler that has yet to be fitted to these states."""
    seen = reader.features.expand(kept)
    inputs, targets = states[:, seen], states[:, ~seen]
    model: Regression = training.untrained(inputs, targets, targets.std(axis=0, dtype=float), _WIDTH, depth, seed)
    limits = np.array([targets.min(axis=0), targets.max(axis=0)], float)
    hidden = tuple(itertools.compress(reader.names, ~kept))
    return Filler(hidden, reader, model, limits, (targets == targets.round()).all(axis=0))


def fit_and_play(world: World, task: tuple[Filler, np.ndarray, np.ndarray, int, str]) -> Tried:
    filler, states, seeds, seed, device = task
    inputs, targets = states[:, ~filler.hidden_columns], states[:, filler.hidden_columns]
    model = filler.regression
    if model.spread.any():
        updates = int(min(_UPDATES, 8 * np.sqrt(len(np.unique(row_bytes(states)))) + 200))
        model, _ = training.train(model, inputs, targets, updates, seed, device)
    filler = replace(filler, regression=model, limits=np.array([targets.min(axis=0), targets.max(axis=0)], float))
    episodes = _play(world, filler, seeds)
    return Tried(filler, episodes.returns, thin(episodes.rows, _REACHED_STATES))


def _returns(world: World, task: tuple[Filler | None, np.ndarray]) -> np.ndarray:
    return _play(world, *task).returns


def _play(world: World, filler: Filler | None, seeds: np.ndarray) -> Episodes:
    if filler:
        world = replace(world, policy=replace(world.policy, actor=partial(_behind, filler, world.policy.actor)))
    with private_globals(derive_seed(int(seeds[0]), "globals")):
        return play_episodes(world, seeds, cut=world.profile.patience)


def _behind(filler: Filler, actor: Actor, rows: np.ndarray, *others: Any) -> Any:
    return actor(filler.fill(rows), *others)
