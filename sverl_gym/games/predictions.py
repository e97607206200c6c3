"""The policy, value and q games (Equations 6 to 9): conditional means of a function of the state."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sverl_gym.conditionals import Empirical, Ensemble, Marginal
from sverl_gym.features import Features
from sverl_gym.games.drawn_means import DrawnMeans, takes_turns
from sverl_gym.games.setting import EVALUATING, Models
from sverl_gym.games.summed_means import CountedMeans, LearnedMeans, ListedMeans
from sverl_gym.games.targets import Target
from sverl_gym.rollouts.acting import View
from sverl_gym.rollouts.starts import Visited
from sverl_gym.run import current_run
from sverl_gym.shapley import Outcome, Request
from sverl_gym.workers import Broadcast, Workers

_MOST_LISTED_EVALUATIONS = 2**18
_DRAWS_PER_NEW_COALITION = 32
_DRAWS_FOR_LEGAL_ACTIONS = 32
_FEW_COLUMNS = 10

type Means = CountedMeans | ListedMeans | LearnedMeans | DrawnMeans


class PredictionGame:
    """A replicated game whose outputs are those of the target (broadcast), for each of the states in turn.

    With `Visited` for the states, each stream takes a visited state of its own. `repeatable` says that the target
    always gives the same answer at a state. A row costs as many evaluations as it makes draws.
    """

    def __init__(
        self,
        features: Features,
        target: Broadcast,
        models: Models,
        states: View | Visited,
        workers: Workers,
        budget: float,
        repeatable: bool,
    ) -> None:
        self.target, self.models, self.workers = target, models, workers
        self.n_players = len(features)
        self.n_replicates = max(len(models), getattr(target.value, "n_replicates", 1))
        self.n_states = len(states) if isinstance(states, View) else 1
        means, self.draws = choose_means(features, target.value, models.shared.value, states, budget, repeatable)
        self._means = Broadcast(
            means, like=(type(means).__name__, self.draws, states if isinstance(states, View) else states.token)
        )
        self.noisy = isinstance(means, DrawnMeans)
        self.typical_cost = self.max_cost = float(self.draws)
        model = models.shared.value[0]
        in_turn = self.noisy and repeatable and isinstance(states, View) and takes_turns(model, states)
        self.n_streams = len(model.states) if in_turn and self.n_replicates == 1 else None
        counted = isinstance(means, CountedMeans)
        self.evaluation_cost = self.n_states * (
            1 + 0.002 * len(model.states) if counted else target.value.cost + models.cost
        )
        """Nominal microseconds for one evaluation at all the states."""

    def play(self, requests: Sequence[Request], planned: float = 0) -> list[Outcome]:
        run, evaluations = current_run(), self.draws * sum(len(request.streams) for request in requests)
        run.stage(EVALUATING, 1e-6 * self.evaluation_cost)
        run.expect(max(planned, evaluations))
        # An agent can be a thousand times slower than guessed, so one request shows whether there is time for the rest.
        first = 0 if run.is_timed else 1
        values = [table for some in (requests[:first], requests[first:]) if some for table in self._tables(some)]
        return [Outcome(table, np.full(len(table), self.typical_cost)) for table in values]

    def _tables(self, requests: Sequence[Request]) -> list[np.ndarray]:
        return self.workers.map(
            _answer,
            [self.target, self.models.shared, self._means],
            requests,
            seconds=self.draws * sum(len(request.streams) for request in requests) * current_run().seconds_each,
            units=lambda table: len(table) * self.draws,
            keys=[replace(request, allowance=0) for request in requests],
        )


def _answer(target: Target, models: Ensemble, means: Means, request: Request) -> np.ndarray:
    current_run().check()
    return means(target, models[request.replicate], request).reshape(len(request.streams), -1)


def choose_means(
    features: Features, target: Target, models: Ensemble, states: View | Visited, budget: float, repeatable: bool
) -> tuple[Means, int]:
    """A sum where the conditional allows one, else draws; and the evaluations that it makes for each row."""
    model, n = models[0], len(features)
    masked = (states.legal if isinstance(states, View) else states.groups[0].masks) is not None
    draws = _DRAWS_FOR_LEGAL_ACTIONS if masked and target.kind == "q" else 1
    if not isinstance(states, View):
        return DrawnMeans(features, states, draws), draws
    if repeatable and (target.policy.actions.discrete or not masked):
        if hasattr(model, "expect"):
            return LearnedMeans(features, states), 1
        if isinstance(model, Empirical):
            return CountedMeans(features, states), 1
        listable = len(models) == 1 and isinstance(model, Marginal)
        if listable and 2**n * len(model.states) <= min(budget, _MOST_LISTED_EVALUATIONS):
            return ListedMeans(features, states), len(model.states)
    if n > _FEW_COLUMNS and not isinstance(model, Marginal) and getattr(model, "widest", n) > _FEW_COLUMNS:
        # Conditioning on a coalition for the first time costs as much as many draws.
        draws = max(draws, int(min(_DRAWS_PER_NEW_COALITION / len(states), budget / (64 * n))))
    return DrawnMeans(features, states, draws), draws
