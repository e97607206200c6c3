"""Conditional means that need no draws. Each gives `(m, n_states, k)` for a request of `m` coalitions."""

from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from sverl_gym.conditionals import Empirical, Marginal, Surrogate
from sverl_gym.equations import Candidates, agreement, conditional_means
from sverl_gym.features import Features
from sverl_gym.games.targets import Target, actions_taken, at_true_state, legality_weights, mean_over_draws
from sverl_gym.rollouts.acting import View, expected
from sverl_gym.rollouts.masking import split_masks, with_masks
from sverl_gym.shapley import Request, all_coalitions

_NUMBERS_PER_PASS = 2**19


@dataclass(frozen=True)
class _AtStates:
    features: Features
    states: View

    def _outputs(self, target: Target, replicate: int, view: View, state: int) -> np.ndarray:
        """The target at other states, with the explained state's memory and action."""
        own = self.states[state : state + 1]
        memory, taken = (
            None if part is None else part.repeat(len(view), axis=0)
            for part in (own.memory, actions_taken(target, own))
        )
        return target(replicate, view.remembering(memory), taken)


class CountedMeans(_AtStates):
    """Equation 14 on the states that were visited, as exact mode has it on all of them."""

    def __call__(self, target: Target, model: Empirical, request: Request) -> np.ndarray:
        states, n_columns = self.states, self.features.layout.n_columns
        personal = states.memory is not None or actions_taken(target, states[:1]) is not None

        @cache
        def outputs(pool: str, state: int) -> np.ndarray:
            return self._outputs(target, request.replicate, View(*split_masks(getattr(model, pool), n_columns)), state)

        def candidates(wide: np.ndarray, values: np.ndarray, weights: np.ndarray, state: int) -> Candidates:
            rows, legal = split_masks(wide, n_columns)
            if (legal := legality_weights(target, legal)) is not None:
                weights = weights[:, None] * legal
            return Candidates(agreement(rows, states.rows[state], self.features.owner), values, weights)

        def reachable(state: int) -> Candidates:
            """The explored states, and the explained one if it is not among them."""
            own = states[state : state + 1]
            wide, values = with_masks(own.rows, own.legal), self._outputs(target, request.replicate, own, state)
            if (others := (model.explored[:, :n_columns] != own.rows).any(axis=1)).any():
                wide = np.vstack([wide, model.explored[others]])
                values = np.vstack([values, outputs("explored", state * personal)[others]])
            return candidates(wide, values, np.ones(len(wide)), state)

        def at(state: int) -> np.ndarray:
            visited = candidates(model.states, outputs("states", state * personal), model.weights, state)
            return conditional_means(visited, partial(reachable, state))(request.coalitions)

        return at_true_state(target, np.stack([at(state) for state in range(len(states))], axis=1), states.legal)


class ListedMeans(_AtStates):
    """The marginal conditional, averaged over every one of its few states."""

    def __call__(self, target: Target, model: Marginal, request: Request) -> np.ndarray:
        states, n = self.states, len(self.features)
        background, masks = split_masks(model.states.astype(states.rows.dtype, copy=False), states.rows.shape[1])
        bits, count = 1 << np.arange(n), len(background)
        codes = request.coalitions @ bits

        def at(state: int) -> np.ndarray:
            # Observing a feature changes nothing in a background state that has the same reading, so several
            # coalitions may give the same spliced state. Each is evaluated once.
            differs = ~agreement(background, states.rows[state], self.features.owner) @ bits
            pairs = (codes[:, None] & (differs if masks is None else -1)) * count + np.arange(count)
            needed = np.zeros(2**n * count, bool)
            needed[pairs] = True
            coalitions, donors = np.divmod(np.flatnonzero(needed), count)
            legal = None
            if masks is not None and states.legal is not None:
                legal = np.where(coalitions[:, None] == 2**n - 1, states.legal[state], masks[donors])
            values = np.concatenate(
                [evaluate(state, coalitions, donors, legal, first) for first in range(0, len(donors), step)]
            )
            places = (needed.cumsum() - 1).take(pairs)
            weights = legality_weights(target, None if legal is None else legal[places])
            table = values.take(places, axis=0)
            return mean_over_draws(table, weights, table[:, 0])

        def evaluate(
            state: int, coalitions: np.ndarray, donors: np.ndarray, legal: np.ndarray | None, first: int
        ) -> np.ndarray:
            part = slice(first, first + step)
            rows = np.where(
                observed.take(coalitions[part], axis=0), states.rows[state], background.take(donors[part], axis=0)
            )
            return self._outputs(target, request.replicate, View(rows, None if legal is None else legal[part]), state)

        observed, step = self.features.expand(all_coalitions(n)), max(_NUMBERS_PER_PASS // background.shape[1], 1)
        return at_true_state(target, np.stack([at(state) for state in range(len(states))], axis=1), states.legal)


class LearnedMeans(_AtStates):
    """A surrogate's prediction, with the true output where everything is observed."""

    def __call__(self, target: Target, model: Surrogate, request: Request) -> np.ndarray:
        states, observed = self.states, self.features.expand(request.coalitions)
        means = np.stack([expected(model, states[np.full(len(observed), s)], observed) for s in range(len(states))], 1)
        means[request.coalitions.all(axis=1)] = target(request.replicate, states, None)
        return at_true_state(target, means, states.legal)
