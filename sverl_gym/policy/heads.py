"""How the outputs of an SB3 network become actions and values, whether NumPy or torch computes those outputs."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from sverl_gym.arrays import in_chunks
from sverl_gym.errors import InputError
from sverl_gym.features import Actions
from sverl_gym.policy.distributions import Choices, Distribution, Gaussian, greedy, softmax
from sverl_gym.policy.policy import MaybeArray

_ILLEGAL_LOGIT = -1e8  # as in sb3-contrib, so that a mask with nothing legal gives even odds


class Heads(Protocol):
    """The raw outputs of an agent's networks, for at most `chunk_size` rows."""

    chunk_size: int

    def actor(self, rows: np.ndarray, memory: MaybeArray) -> tuple[np.ndarray, MaybeArray, MaybeArray]:
        """Logits, Q-values or a Gaussian's mean; the Gaussian's spread if it is to be sampled; the next memory."""

    def critic(self, rows: np.ndarray, memory: MaybeArray, scaled_actions: MaybeArray) -> tuple[np.ndarray]:
        """V, or Q at actions scaled to [-1, 1]: `(m, number of estimates)`."""


@dataclass(frozen=True)
class Reading:
    """What an algorithm means by the outputs of its heads."""

    heads: Heads
    actions: Actions
    sampled: bool
    """Whether scores are logits to sample from. Otherwise the highest wins."""
    epsilon: float
    masks: bool
    """Whether the agent itself takes action masks."""
    tanh: bool
    scaled: bool
    pessimistic: bool
    """Whether the critic's estimates are combined by their minimum, and not by their mean."""

    def decide(
        self, rows: np.ndarray, legal: MaybeArray, memory: MaybeArray, seed: Any
    ) -> tuple[Distribution, MaybeArray]:
        actions = self.actions
        scores, std, memory = self._actor(rows, memory)
        if actions.continuous:
            return Gaussian(actions, scores, std, self.tanh, self.scaled), memory
        if actions.binary and scores.shape[1] == actions.size:
            scores = np.stack([np.zeros_like(scores), scores], axis=2).reshape(len(rows), -1)
        if self.masks and legal is not None:
            scores = np.where(legal, scores, _ILLEGAL_LOGIT)
        if self.sampled:
            return softmax(actions, scores), memory
        best = greedy(actions, scores)
        if not self.epsilon:
            return best, memory
        return Choices(actions, (1 - self.epsilon) * best.outputs() + self.epsilon / actions.n_outputs), memory

    def state_value(self, rows: np.ndarray, legal: MaybeArray, memory: MaybeArray) -> np.ndarray:
        return self._critic(rows, memory, None)

    def q_of_each_action(self, rows: np.ndarray, *_: Any) -> np.ndarray:
        return self._actor(rows, None)[0]

    def q_of_best_action(self, rows: np.ndarray, legal: MaybeArray, memory: MaybeArray) -> np.ndarray:
        q = self.q_of_each_action(rows)
        if legal is not None:
            q = np.where(legal | ~legal.any(axis=1, keepdims=True), q, -np.inf)
        return q.max(axis=1)

    def q_of_given_action(self, rows: np.ndarray, memory: MaybeArray, taken: Any) -> np.ndarray:
        low, high = self.actions.space.low.ravel(), self.actions.space.high.ravel()
        return self._critic(rows, None, 2 * (taken - low) / (high - low) - 1)[:, None]

    def q_of_own_action(self, rows: np.ndarray, *_: Any) -> np.ndarray:
        mean = self._actor(rows, None)[0]
        return self._critic(rows, None, np.tanh(mean) if self.tanh else mean)

    def _actor(self, rows: np.ndarray, memory: MaybeArray) -> tuple[np.ndarray, MaybeArray, MaybeArray]:
        scores, std, memory = in_chunks(self.heads.actor, self.heads.chunk_size, rows, memory)
        if np.isnan(scores.max()):
            row = rows[np.isnan(scores).any(axis=1).argmax()]
            shown = np.array2string(row, precision=4, threshold=12)
            raise InputError(f"The agent's network gave NaN at the observation {shown}. Check the env's observations.")
        return scores, std, memory

    def _critic(self, rows: np.ndarray, memory: MaybeArray, scaled_actions: MaybeArray) -> np.ndarray:
        if scaled_actions is not None:
            scaled_actions = scaled_actions.astype(np.float32)
        (estimates,) = in_chunks(self.heads.critic, self.heads.chunk_size, rows, memory, scaled_actions)
        return estimates.min(axis=1) if self.pessimistic else estimates.mean(axis=1)
