"""The games that hide features in the explained state only: policy, value, q, local SVERL-P and one blind step."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial

import numpy as np

from sverl_gym.equations import Candidates, agreement, conditional_means, expectation, require_finite, restrict_to_legal
from sverl_gym.errors import EndlessError
from sverl_gym.shapley import Game
from sverl_gym.tabular.behaviour import Behaviour, Returns
lazy from sverl_gym.features import Features

_STATES_PER_REGION = 512


class StateGames:
    """Builds games from coalitions `(m, n)` to values `(m, k)`. Illegal actions at the explained state are worth 0."""

    def __init__(self, behaviour: Behaviour, features: Features, critic_scale: float) -> None:
        self.behaviour, self.features = behaviour, features
        self._model, self._critic_scale = behaviour.model, critic_scale
        self._outputs: dict[tuple[str, bool], np.ndarray] = {}

    def build(self, states: np.ndarray, kind: str, scope: str | int) -> Iterator[Game]:
        """One game for each of the distinct states."""
        if kind != "performance":
            yield from (self._prediction(state, kind) for state in states)
            return
        for batch in np.array_split(states, 1 + len(states) // _STATES_PER_REGION):
            returns = self.behaviour.local_returns(batch) if scope == "local" else self._first_step_returns(batch)
            yield from map(self._performance, batch, returns, strict=False)

    def has_critic(self, kind: str) -> bool:
        return self.behaviour.policy.has_q if kind == "q" else self.behaviour.policy.has_value

    def masked_policy(self, state: int) -> Game:
        """Equation 11: the probabilities `(m, L)` of the L legal actions."""
        means = self._means(state, "policy")
        return lambda coalitions: restrict_to_legal(probs := means(coalitions), np.ones(probs.shape[1], bool))

    def deciding_states(self, states: np.ndarray) -> np.ndarray:
        """All states that conditioning on `states` can draw on. A visited state needs no fallback: it fits itself."""
        return self.behaviour.occupancy[0] if self._visited.issuperset(states.tolist()) else self.behaviour.reachable

    def deciding_agreement(self, state: int) -> np.ndarray:
        """`(N, n)`: the features in which each of the `deciding_states` agrees with this one."""
        return self._agreement(self.deciding_states(np.array([state])), state)

    @cached_property
    def _visited(self) -> set[int]:
        return set(self.behaviour.occupancy[0].tolist())

    def _agreement(self, others: np.ndarray, state: int) -> np.ndarray:
        return agreement(self._model.rows.take(others, axis=0), self._model.rows[state], self.features.owner)

    def _first_step_returns(self, states: np.ndarray) -> Iterator[Returns]:
        for state, values in zip(states, self.behaviour.action_values(states, self.behaviour.horizon), strict=True):
            yield partial(expectation, values=values[self._model.masks[state]])

    def _performance(self, state: int, returns: Returns) -> Game:
        policy = self.masked_policy(state)
        return lambda coalitions: require_finite(returns(policy(coalitions)), coalitions, self.features.names)[:, None]

    def _prediction(self, state: int, kind: str) -> Game:
        """Equations 6, 7 and 9."""
        means = self.masked_policy(state) if kind == "policy" else self._means(state, kind)
        legal = self._model.masks[state]
        if kind == "value" or legal.all():
            return means

        def game(coalitions: np.ndarray) -> np.ndarray:
            values = np.zeros((len(coalitions), len(legal)))
            values[:, legal] = means(coalitions)
            return values

        return game

    def _means(self, state: int, kind: str) -> Game:
        """Conditional means of the value, or of the policy or q for the legal actions."""
        columns = np.array([0]) if kind == "value" else np.flatnonzero(self._model.masks[state])

        def candidates(visited: bool) -> Candidates:
            if visited:
                others, weights = self.behaviour.occupancy
            else:
                others, weights = self.behaviour.reachable, np.ones(len(self.behaviour.reachable))
            if (kind, visited) not in self._outputs:
                self._outputs[kind, visited] = self._source(kind)(others)
            if kind == "q":
                weights = weights[:, None] * self._model.masks[others][:, columns]
            return Candidates(self._agreement(others, state), self._outputs[kind, visited][:, columns], weights)

        means = conditional_means(candidates(True), partial(candidates, False))
        if kind == "policy":
            return means

        def finite_means(coalitions: np.ndarray) -> np.ndarray:
            if np.isnan(values := means(coalitions)).any():
                raise EndlessError(
                    "The agent's own return diverges from some states: it can loop for ever while its rewards add "
                    "up. Pass gamma below 1, or a horizon."
                )
            return values

        return finite_means

    def _source(self, kind: str) -> Callable[[np.ndarray], np.ndarray]:
        """From states to the outputs `(N, k)` that the kind explains."""
        behaviour, policy = self.behaviour, self.behaviour.policy
        if kind == "policy":
            return behaviour.probs
        if self.has_critic(kind):
            critic = policy.q_values if kind == "q" else policy.value
            return lambda states: self._critic_scale * behaviour.ask(critic, states).reshape(len(states), -1)
        if kind == "q":
            return partial(behaviour.action_values, horizon=behaviour.horizon)
        return lambda states: behaviour.values(states)[:, None]
