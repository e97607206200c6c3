"""The functions of a state whose conditional means are explained: the policy, the value, and the action values."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from sverl_gym.equations import restrict_to_legal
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


def actions_taken(target: Target, view: View) -> np.ndarray | None:
    """For q over too many actions to list: the action that the agent takes at each state, or its expected one."""
    policy = target.policy
    if target.kind != "q" or policy.actions.discrete:
        return None
    if policy.actions.continuous:
        return policy.outputs(view.rows, view.legal, view.memory)
    return policy.act(view.rows, np.random.default_rng(0), view.legal, view.memory)[0].reshape(len(view), -1)


def legality_weights(target: Target, legal: np.ndarray | None) -> np.ndarray | None:
    """An action's q is averaged over the states in which it is legal. None where all states count."""
    return legal if target.kind == "q" and target.policy.actions.discrete else None


def mean_over_draws(values: np.ndarray, weights: np.ndarray | None, otherwise: np.ndarray) -> np.ndarray:
    """The mean of `(..., draws, k)` over the draws, or `otherwise` where none has any weight."""
    if weights is None:
        return values[..., 0, :] if values.shape[-2] == 1 else np.full(values.shape[-2], 1 / values.shape[-2]) @ values
    weights = weights.reshape(values.shape)
    counts = weights.sum(axis=-2)
    return np.where(counts > 0, (values * weights).sum(axis=-2) / np.maximum(counts, 1), otherwise)


def at_true_state(target: Target, means: np.ndarray, legal: np.ndarray | None) -> np.ndarray:
    """Actions that are illegal at the explained state lose their probability, and have no value."""
    if legal is None or target.kind == "value" or not target.policy.actions.discrete:
        return means
    return restrict_to_legal(means, legal) if target.kind == "policy" else means * legal
