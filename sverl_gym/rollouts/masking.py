"""Hiding features: the one place where an observation's hidden part is filled in."""

import copy
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from sverl_gym.conditionals import Conditional
from sverl_gym.features import Features
from sverl_gym.randomness import derive_seed
from sverl_gym.simulator.stack import legal_actions


def with_masks(rows: np.ndarray, legal: np.ndarray | None) -> np.ndarray:
    """Rows as conditionals see them: followed by their action masks, so that a drawn state brings its own."""
    return rows if legal is None else np.hstack([rows, legal.astype(rows.dtype)])


def split_masks(rows: np.ndarray, n_columns: int) -> tuple[np.ndarray, np.ndarray | None]:
    """Undo `with_masks`."""
    return (rows, None) if rows.shape[1] == n_columns else (rows[:, :n_columns], rows[:, n_columns:] > 0.5)


def masks_unobserved(observed: np.ndarray, legal: np.ndarray | None) -> np.ndarray:
    """`observed`, widened to go with `with_masks`: an action mask is never given to a conditional."""
    return observed if legal is None else np.hstack([observed, np.zeros(legal.shape, bool)])


def fill_in(
    conditional: Conditional, rows: np.ndarray, legal: np.ndarray | None, observed: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray | None]:
    """For each row, a state drawn from `p(s' | s_C)` and that state's own action mask. `observed` is `(m, D)`."""
    drawn = conditional.sample(with_masks(rows, legal), masks_unobserved(observed, legal), rng)
    filled, own = split_masks(drawn, rows.shape[1])
    if own is not None and legal is not None:
        own = np.where(observed.all(axis=1, keepdims=True), legal, own)
    return filled, own


class FilledIn(gym.Wrapper):
    """Shows the agent a freshly drawn state that agrees with the true one on the features that are not hidden."""

    def __init__(
        self,
        env: gym.Env,
        features: Features,
        hidden: Any,
        conditionals: Sequence[Conditional],
        seed: int,
        with_masks: bool = True,
    ) -> None:
        """`with_masks` says whether the conditionals were fitted on rows that carry the env's action masks."""
        super().__init__(env)
        self._with_masks = with_masks
        coalition = features.coalition(hidden)
        self.hidden = tuple(name for name, seen in zip(features.names, coalition, strict=True) if not seen)
        self._layout, self._observed = features.layout, features.expand(coalition[None])
        self._conditionals, self._in_use = conditionals, 0
        self._rng = np.random.default_rng(seed)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        if seed is not None:
            self._rng = np.random.default_rng(derive_seed(seed, "fill-in"))
        self._in_use = int(self._rng.integers(len(self._conditionals)))
        return self._shown(observation), {**info, "true_observation": copy.deepcopy(observation)}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        info = {**info, "true_observation": copy.deepcopy(observation)}
        return self._shown(observation), reward, terminated, truncated, info

    def _shown(self, observation: Any) -> Any:
        if not self.hidden:
            return observation
        mask = legal_actions(self.env) if self._with_masks else None
        legal = None if mask is None else mask[None]
        rows = self._layout.encode_many([observation])
        filled, _ = fill_in(self._conditionals[self._in_use], rows, legal, self._observed, self._rng)
        return self._layout.decode(filled[0])
