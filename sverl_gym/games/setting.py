"""What every sampled game is played with."""

from dataclasses import dataclass

from sverl_gym.shapley.design import GROUPS
from sverl_gym.workers import Parcel, Workers


@dataclass(frozen=True)
class Models:
    """Independent replicates of a conditional or a surrogate, ready to be sent to workers."""

    parcel: Parcel
    cost: float
    """Nominal microseconds per row."""

    def __len__(self) -> int:
        return len(self.parcel.value)

    @property
    def groups(self) -> int:
        """How many replicates a game of rollouts has. Its starts differ between them even if the fit does not."""
        return len(self) if len(self) > 1 else GROUPS


@dataclass(frozen=True)
class Arena:
    """Where rollouts run and how their rewards are counted. The parcel holds the `World`."""

    world: Parcel
    workers: Workers
    gamma: float
    horizon: int | None
    episode_length: float
    """The mean length of the agent's own episodes."""
    state_cost: float
    """Nominal microseconds for an env step, with the agent's decision and a share of the restoring."""

    @property
    def longest(self) -> float:
        """The most steps in one rollout."""
        return self.world.value.simulator.clocks.longest(self.horizon) or float("inf")

    @property
    def typical(self) -> float:
        return min(self.episode_length, self.longest)
