"""The functions of a state whose conditional means are explained: the policy, the value, and the action values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from sverl_gym.policy import Policy
from sverl_gym.rollouts.acting import View


class Target(Protocol):
    @property
    def policy(self) -> Policy: ...
    @property
    def kind(self) -> str: ...
    @property
    def cost(self) -> float:
        """Nominal microseconds per row."""

    def __call__(self, replicate: int, view: View, actions: np.ndarray | None) -> np.ndarray:
        """`(m, k)`. `actions` are those to value, where there are too many to value them all."""


@dataclass(frozen=True)
class AgentTarget:
    """The agent's own policy or critic. `scale` turns the critic's units into reward units."""

    policy: Policy
    kind: str
    scale: float = 1.0

    @property
    def cost(self) -> float:
        return self.policy.cost

    def __call__(self, replicate: int, view: View, actions: np.ndarray | None) -> np.ndarray:
        if self.kind == "policy":
            return self.policy.outputs(view.rows, view.legal, view.memory)
        if self.kind == "value":
            return self.scale * self.policy.value(view.rows, view.legal, view.memory)[:, None]
        return self.scale * self.policy.q_values(view.rows, view.legal, view.memory, actions)
