"""Exact mode: answers from the env's checked model."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from sverl_gym.conditionals import Empirical
from sverl_gym.errors import ModelError, TooLargeError
from sverl_gym.explainer.answers import Answer
from sverl_gym.explainer.locating import State
from sverl_gym.explainer.options import Question
from sverl_gym.explainer.problem import Problem
from sverl_gym.rollouts.masking import with_masks
from sverl_gym.shapley import Estimate, Game, as_replicated, estimate_effects, estimate_function
from sverl_gym.shapley.estimators import DEFAULT_BUDGET
from sverl_gym.tabular import Model, Solver, find_model


class ExactMode:
    """Raises `ModelError` or `TooLargeError` wherever it cannot give the exact answer."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self._failure: ModelError | None = None

    @cached_property
    def model(self) -> Model:
        problem, conditional = self.problem, self.problem.options.conditional
        if problem.logged is not None:
            raise ModelError("The states= that were given take the place of the solved occupancy.")
        if conditional not in ("auto", "empirical"):
            raise ModelError(f"Exact mode counts states, and conditional={conditional!r} was asked for.")
        if self._failure is None:
            try:
                return find_model(problem.simulator.new, problem.layout, problem.policy.actions)
            except ModelError as error:
                self._failure = error
        raise self._failure

    @cached_property
    def solver(self) -> Solver:
        return self._solver(self.problem.options.gamma, self.problem.options.horizon)

    @cached_property
    def episode_returns(self) -> Game:
        """From coalitions to the undiscounted return of whole episodes."""
        options = self.problem.options
        plain = options.gamma == 1 and options.horizon is None
        return (self.solver if plain else self._solver(1.0, None)).game(None, "performance", "global", "initial")

    @cached_property
    def conditional(self) -> Empirical:
        rows, weights, legal = self.solver.occupancy()
        visited = with_masks(rows, legal)
        try:
            return Empirical(visited, weights, with_masks(*self.solver.reachable()))
        except TooLargeError:
            return Empirical(visited, weights, visited[:0])

    def explain(self, states: list[State] | None, question: Question) -> list[Answer]:
        solver, kind = self.solver, question.kind
        if kind == "performance" and self.model.hidden_state and any(state.snapshot for state in states or ()):
            raise ModelError(
                "A snapshot holds hidden state that the model averages over. Pass the observation to solve exactly."
            )
        rows = None if states is None else np.array([state.row for state in states])
        asked = (kind, question.scope, question.start)
        games = [lambda row=row: solver.game(row, *asked) for row in ([None] if rows is None else rows)]
        if question.estimator in ("auto", "enumerate"):
            estimates = solver.explain(rows, *asked)
        else:
            estimates = [self._sample_coalitions(game(), question) for game in games]
        return [self._answer(*pair, question) for pair in zip(estimates, games, strict=True)]

    def _answer(self, estimate: Estimate, game: Callable[[], Game], question: Question) -> Answer:
        effects = None
        if question.effects:
            effects = estimate_effects(
                as_replicated(game(), len(self.problem.features)),
                interactions=True,
                budget=question.budget or DEFAULT_BUDGET,
                hard_budget=False,
                tolerance=question.tolerance,
                scale=None,
                seed=self.problem.seed("effects"),
            )
        settings = {"value_source": self.solver.value_source(question.kind)} if question.kind in ("value", "q") else {}
        if not estimate.stderr.any():
            return Answer(estimate, "exact", effects=effects, settings=settings)
        reason = f"Each coalition was solved exactly, and the {question.estimator} estimator sampled among them."
        return Answer(estimate, "sampled", effects=effects, settings=settings, diagnostics={"method_reason": reason})

    def _sample_coalitions(self, game: Game, question: Question) -> Estimate:
        return estimate_function(
            game,
            len(self.problem.features),
            budget=question.budget,
            estimator=question.estimator,
            tolerance=question.tolerance,
            seed=self.problem.seed("coalitions"),
        )

    def _solver(self, gamma: float, horizon: int | None) -> Solver:
        problem, model = self.problem, self.model
        clocks = problem.simulator.clocks
        return Solver(
            model,
            problem.policy,
            problem.features,
            gamma=gamma,
            horizon=clocks.longest(horizon),
            time_limit=clocks.limit,
            critic_scale=problem.critic_scale,
        )
