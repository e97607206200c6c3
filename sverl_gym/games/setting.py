"""What every sampled game is played with."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from sverl_gym.randomness import derive_seed, private_globals
from sverl_gym.rollouts.engine import Plan, Played, roll_out
from sverl_gym.rollouts.starts import Starts
from sverl_gym.rollouts.world import World
from sverl_gym.run import current_run
from sverl_gym.shapley.design import GROUPS
from sverl_gym.workers import Broadcast, Workers

ROLLING_OUT, EVALUATING = "Playing episodes", "Asking the agent"
"""The stages whose units are env steps, and evaluations."""


@dataclass(frozen=True)
class Models:
    """Independent replicates of a conditional or a surrogate, ready to be sent to workers."""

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

    def play(
        self, models: Broadcast, starts: Broadcast, tasks: list[tuple[int, Plan]], steps: float, planned: float
    ) -> list[Played]:
        """Each `(replicate, plan)`. They take about `steps` env steps, of the `planned` that are still to come."""
        run = current_run()
        run.stage(ROLLING_OUT, self.step_seconds)
        run.expect(max(planned, min(steps, sum(plan.allowance for _, plan in tasks))))
        return self.workers.map(
            play_plan,
            [self.world, models, starts],
            tasks,
            seconds=steps * run.seconds_each,
            units=lambda played: played.steps.sum(),
            keys=[(replicate, replace(plan, allowance=0)) for replicate, plan in tasks],
            usable=lambda task, played: played.complete and played.steps.sum() <= task[1].allowance,
        )


def play_plan(world: World, models: Sequence | None, starts: Starts, task: tuple[int, Plan]) -> Played:
    """Draw a start for each of the plan's streams, and roll out with one replicate's model."""
    replicate, plan = task
    count, rng = len(plan.streams), np.random.default_rng(derive_seed(plan.seed, "starts"))
    with private_globals(derive_seed(plan.seed, "starts")):
        chosen, spent = starts.draw(world, replicate, int(plan.streams.max()) + 1, rng, plan.allowance)
    if not chosen:
        return Played.nothing(count)
    model = models[replicate % len(models)] if models else None
    played = roll_out(world, model, chosen, replace(plan, allowance=plan.allowance - spent))
    played.steps = played.steps + spent / count
    return played
