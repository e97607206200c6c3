"""What every sampled game is played with."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from numpy.random import default_rng

from sverl_gym.conditionals import Ensemble
from sverl_gym.randomness import derive_seed, private_globals
from sverl_gym.rollouts.engine import Plan, Played, roll_out
from sverl_gym.rollouts.starts import Starts
from sverl_gym.rollouts.world import World
from sverl_gym.run import current_run
from sverl_gym.shapley.design import GROUPS
from sverl_gym.simulator import Start
from sverl_gym.workers import Broadcast, Workers

ROLLING_OUT, EVALUATING = "Playing episodes", "Asking the agent"
"""The stages whose units are env steps, and evaluations."""
_LANES_FOR_TWO = 64

type Job = tuple[int, Plan]
"""A replicate, and the rollouts to play with it."""


@dataclass(frozen=True)
class Models:
    """Independent replicates of a conditional or a surrogate, as an `Ensemble` that is ready to be sent to workers."""

    shared: Broadcast
    cost: float
    """Nominal microseconds per row."""

    def __len__(self) -> int:
        return len(self.shared.value)

    @property
    def groups(self) -> int:
        """How many replicates a game of rollouts has. Its starts differ between them even if the fit does not."""
        return len(self) if len(self) > 1 else GROUPS


@dataclass(frozen=True)
class RolloutSettings:
    """Where rollouts run and how their rewards are counted. `world` holds a `World`."""

    world: Broadcast
    workers: Workers
    gamma: float
    horizon: int | None
    episode_length: float
    """The mean length of the agent's own episodes."""
    step_seconds: float
    """The time of an env step with the agent's decision. It never sets a size."""

    @property
    def longest(self) -> float:
        """The most steps in one rollout."""
        return self.world.value.longest(self.horizon) or float("inf")

    @property
    def typical(self) -> float:
        return min(self.episode_length, self.longest)

    def play(self, models: Broadcast, starts: Broadcast, jobs: list[Job], steps: float, planned: float) -> list[Played]:
        """Each job's rollouts. They take about `steps` env steps, of the `planned` that are still to come."""
        run, tasks = current_run(), self._bundles(jobs)
        run.stage(ROLLING_OUT, self.step_seconds)
        run.expect(max(planned, min(steps, _allowance(jobs))))
        results = self.workers.map(
            play_jobs,
            [self.world, models, starts],
            tasks,
            seconds=steps * run.seconds_each,
            units=lambda played: played.steps.sum(),
            keys=[[(replicate, replace(plan, allowance=0)) for replicate, plan in task] for task in tasks],
            usable=lambda task, played: played.complete and played.steps.sum() <= _allowance(task),
        )
        edges = (np.cumsum([0, *(len(plan.streams) for _, plan in task)]).tolist() for task in tasks)
        return [played.part(*pair) for played, ends in zip(results, edges, strict=True) for pair in pairwise(ends)]

    def _bundles(self, jobs: list[Job]) -> list[list[Job]]:
        """Small jobs share a fleet, as each of a fleet's steps has a fixed cost. Their number is a power of two."""
        world, lanes = self.world.value, sum(len(plan.streams) for _, plan in jobs)
        most = world.lanes_together(self.typical)
        fewest = 2 if lanes >= _LANES_FOR_TWO and not world.steps_as_a_batch else 1
        count = min(max(2 ** math.ceil(math.log2(lanes / most)), fewest), len(jobs))
        return [jobs[place * len(jobs) // count : (place + 1) * len(jobs) // count] for place in range(count)]


def _allowance(jobs: list[Job]) -> float:
    return sum(plan.allowance for _, plan in jobs)


def play_jobs(world: World, models: Ensemble | None, starts: Starts, jobs: list[Job]) -> Played:
    """Draw a start for each stream, and roll all the jobs out together, each with its replicate's model."""
    plan, chosen, spent = Plan.join([plan for _, plan in jobs]), list[Start](), 0
    for replicate, part in jobs:
        seed = derive_seed(part.seed, "starts")
        with private_globals(seed):
            drawn, steps = starts.draw(world, replicate, part.n_streams, default_rng(seed), plan.allowance - spent)
        if not drawn:
            return Played.nothing(len(plan.streams))
        chosen, spent = chosen + drawn, spent + steps
    replicates = np.concatenate([np.full(len(part.streams), replicate) for replicate, part in jobs])
    played = roll_out(
        world, models.assign(replicates) if models else None, chosen, replace(plan, allowance=plan.allowance - spent)
    )
    played.steps = played.steps + spent / len(plan.streams)
    return played
