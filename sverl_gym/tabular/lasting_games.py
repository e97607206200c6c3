"""The games that keep features hidden: for a number of steps, or for good (global SVERL-P, Equation 12)."""

from functools import cached_property

import numpy as np
from scipy import sparse

from sverl_gym.equations import restrict_to_legal
from sverl_gym.tabular.behaviour import CELLS_PER_BATCH
from sverl_gym.tabular.model import too_large
from sverl_gym.tabular.regions import MOST_PAIRS, explore
from sverl_gym.tabular.state_games import StateGames

MOST_WEIGHTS = 30_000_000
"""The most coalitions times state-action pairs."""


class LastingGame:
    """From coalitions `(m, n)` to the returns `(m, Z)` from `states`, which begin with `starts`. NaN if one diverges.

    With a number of steps as the scope, only the returns from `starts` hold.
    """

    def __init__(self, games: StateGames, starts: np.ndarray, scope: str | int, n_coalitions: int = 1) -> None:
        self._games, self._behaviour, self._model = games, games.behaviour, games.behaviour.model
        horizon = self._behaviour.horizon
        self._steps = None if isinstance(scope, str) or scope >= (horizon or np.inf) else scope
        most_pairs = min(MOST_PAIRS, MOST_WEIGHTS // n_coalitions)
        self._region = explore(self._model, starts, steps=self._steps, most_pairs=most_pairs)
        self.states = self._region.states

    def __call__(self, coalitions: np.ndarray) -> np.ndarray:
        region, count = self._region, len(coalitions)
        if count * len(region.actions) > MOST_WEIGHTS:
            raise too_large(
                f"it needs {count:,} coalitions times {len(region.actions):,} pairs of a state and an action, and the "
                f"limit is {MOST_WEIGHTS:,}"
            )
        probs = np.empty((count, len(region.actions)))
        if len(self.states) < count:
            for state, first, last in zip(self.states, region.bounds, region.bounds[1:], strict=False):
                probs[:, first:last] = self._games.masked_policy(state)(coalitions)
        else:
            for place, coalition in enumerate(coalitions):
                probs[place] = self._masked_policies(coalition)[region.origins, region.actions]
        size = max(1, CELLS_PER_BATCH // (region.moves.nnz + len(region.actions)))
        return np.vstack([self._returns(probs[first : first + size]) for first in range(0, count, size)])

    def _returns(self, probs: np.ndarray) -> np.ndarray:
        chain, gamma = self._region.chain(probs), self._behaviour.gamma
        if self._steps is None:
            return chain.returns(gamma, self._behaviour.horizon).reshape(len(probs), -1)
        last_blind_step = self._region.sum_by_state(np.where(probs > 0, probs * self._final_action_values, 0))
        return chain.returns(gamma, self._steps - 1, last_blind_step.ravel()).reshape(len(probs), -1)

    @cached_property
    def _final_action_values(self) -> np.ndarray:
        """`(P,)`: what the action of the last blind step is worth, with the agent seeing everything after it."""
        horizon = self._behaviour.horizon
        values = self._behaviour.action_values(self.states, horizon and horizon - (self._steps or 0) + 1)
        return values[self._region.origins, self._region.actions]

    def _masked_policies(self, coalition: np.ndarray) -> np.ndarray:
        """Equation 11 for one coalition in all states at once, `(Z, A)`: states that look alike share a mixture."""
        codes, weights, probs, places = self._population
        labels = _labels(codes[coalition[self._games.features.owner]])
        weights = np.where(np.bincount(labels, weights)[labels] > 0, weights, 1)
        mixtures = sparse.csc_array((weights, labels, np.arange(len(labels) + 1))) @ probs
        return restrict_to_legal(mixtures[labels[places]], self._model.masks[self.states])

    @cached_property
    def _population(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The states to condition on: their columns as codes `(D, N)`, occupancy and policy, and where ours are."""
        members = np.sort(self._games.deciding_states(self.states))
        visited, shares = self._behaviour.occupancy
        weights = np.zeros(len(members))
        weights[np.searchsorted(members, visited)] = shares
        codes = np.array([np.unique(column, return_inverse=True)[1] for column in self._model.rows[members].T])
        return codes, weights, self._behaviour.probs(members), np.searchsorted(members, self.states)


def _labels(codes: np.ndarray) -> np.ndarray:
    """Numbers from 0 up, equal exactly where the columns of `codes` are."""
    labels, count = np.zeros(codes.shape[1], np.int64), 1
    for row, size in zip(codes, (codes.max(1) + 1).tolist(), strict=True):
        labels, count = labels * size + row, count * size
        if count > 2**40:
            labels, count = np.unique(labels, return_inverse=True)[1], len(labels)
    return np.unique(labels, return_inverse=True)[1]
