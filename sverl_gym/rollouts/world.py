"""The agent in its env, with what is known about the two, and the sizes of work that follow from that."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from sverl_gym.features import Features
from sverl_gym.policy import Policy
from sverl_gym.simulator import Copies, Simulator

type Restore = Literal["set from the observation", "copy", "replay", "played from a reset"]

_WORK_OF_A_TASK = 1.5e6


@dataclass(frozen=True)
class Profile:
    """What the library found out about an agent and its env, by holding its shortcuts against the plain loop."""

    judge: str
    """What the plain loop was played on, and how the two were compared."""
    simulator: str
    """How envs are made, in words."""
    episode_length: float
    patience: int
    """How many steps to wait for an episode to end."""
    restore: Restore = "played from a reset"
    """How a state from the middle of one of the agent's episodes is reached again."""
    copyable: bool = False
    """A copy made in mid-episode behaves like the original."""
    needs_statistics: bool = False
    """A wrapper reads Monitor or the like, which the caller's snapshots leave out."""
    repeatable: bool = False
    """A seed and the actions decide an episode."""
    seed_decides: bool = False
    """They do so in the caller's own env too, with no generator that it leaves unseeded."""
    rebuilds_observations: bool = False
    """The observation can be worked out from the env's present state."""
    random_steps: bool = True
    random_resets: bool = True
    time_limit: int | None = None
    """The most decisions in an episode, where a TimeLimit counts each one."""
    restarts: bool = True
    """Whether a TimeLimit restarts at the explained state."""
    clock: str | None = None
    """What keeps counting from the episode's start, if anything does."""
    cycle: str | None = None
    """How episodes depend on earlier ones, if they do."""
    random_agent: bool = False
    jitter: bool = False

    @property
    def clock_note(self) -> str:
        """A counter may be mere bookkeeping, and then only the restarted TimeLimit ends a return."""
        link = ". Wherever that ends an episode," if self.restarts else ", so"
        return f"{self.clock}{link} a return counts only the steps that are left in the episode."

    def leaves_to_chance(self, one_start: bool) -> bool:
        """Whether a rollout can hold an outcome too rare to have been seen."""
        return self.random_steps or self.random_agent or (self.random_resets and not one_start)


@dataclass(frozen=True)
class World:
    """All that a task needs in order to play."""

    name: str
    simulator: Simulator
    policy: Policy
    features: Features
    profile: Profile

    @property
    def copies(self) -> Copies:
        """The simulator, for work that needs single envs."""
        simulator: Any = self.simulator
        return simulator if isinstance(simulator, Copies) else simulator.copies

    @property
    def most_lanes(self) -> int:
        """How many rollouts make one task: enough to hide the cost of a call, and few enough to hold."""
        usual = int(np.clip(2**21 // self.features.layout.n_columns, 32, 512))
        return max(usual, self.simulator.most_lanes if usual == 512 else 0)

    @property
    def steps_as_a_batch(self) -> bool:
        """Whether a step of many lanes costs hardly more than a step of one."""
        return self.copies.vector_form or self.simulator is not self.copies

    def lanes_together(self, length: float) -> float:
        """How many rollouts of this length to join in one task. More would hardly be faster, and leave workers idle."""
        if self.steps_as_a_batch:
            return self.most_lanes
        return min(self.steps(_WORK_OF_A_TASK) / length, self.simulator.most_lanes, self.most_lanes / 2)

    def longest(self, horizon: int | None) -> int | None:
        """The most steps that count in a return, where that is known."""
        return min(filter(None, (horizon, self.profile.time_limit)), default=None)

    def steps(self, work: float, least_width: float = 0) -> int:
        """An amount of work as env steps. Wider observations come from costlier envs, so they get fewer."""
        pixel = self.features.layout.columns.pixel
        width = min(np.count_nonzero(~pixel), 100) + min(np.count_nonzero(pixel) / 160, 300)
        return int(work / (6 + max(width, least_width)))
