"""Exact mode: answers from the env's checked model."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from sverl_gym.conditionals import Empirical
from sverl_gym.errors import EndlessError, ModelError, TooLargeError
from sverl_gym.explainer.answers import Answer
from sverl_gym.explainer.locating import State
from sverl_gym.explainer.options import Question
from sverl_gym.explainer.problem import Problem
from sverl_gym.rollouts.acting import View
from sverl_gym.rollouts.masking import with_masks
from sverl_gym.shapley import Estimate, Game, as_replicated, estimate_effects, estimate_function
from sverl_gym.shapley.estimators import DEFAULT_BUDGET
from sverl_gym.simulator import Copies
from sverl_gym.tabular import Model, Solver, find_model
from sverl_gym.tabular.rules import lacks_model


class Method(NamedTuple):
    name: Literal["exact", "sampled"]
    reason: str | None = None
    """Why exact mode was passed over."""


class ExactMode:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.model: Model
        self._method: Method | None = None

    def choose_method(self, states: list[State] | None = None, question: Question | None = None) -> Method:
        """Exact where the env has a model that bears checking, and nothing else stands in the way."""
        if self.problem.options.method == "sampled":
            return Method("sampled")
        if self._method is None:
            obstacle = self._obstacle()
            self._method = self._passed_over(ModelError(obstacle)) if obstacle else self.attempt(self._find_model)[1]
        snapshots = question and question.kind == "performance" and any(state.snapshot for state in states or ())
        if self._method.name == "exact" and snapshots and self.model.hidden_state:
            reason = (
                "A snapshot holds hidden state that the model averages over. Pass the observation to solve exactly."
            )
            return self._passed_over(ModelError(reason))
        return self._method

    def attempt[T](self, work: Callable[[], T]) -> tuple[T | None, Method]:
        """The work's result, or None. A model is explored only as needed, so it can fail or grow too large late."""
        try:
            return work(), Method("exact")
        except (ModelError, TooLargeError) as error:
            return None, self._passed_over(error)

    def or_else[T](self, exact: Callable[[], T], sampled: Callable[[], T]) -> T:
        found = self.attempt(exact)[0] if self.choose_method().name == "exact" else None
        return sampled() if found is None else found

    def usual_method(self) -> Method:
        """The method that most questions will get."""
        method = self.choose_method()
        return self.attempt(lambda: self.solver.occupancy())[1] if method.name == "exact" else method

    def _passed_over(self, error: Exception) -> Method:
        if self.problem.options.method == "exact":
            raise error
        return Method("sampled", str(error))

    def _obstacle(self) -> str | None:
        problem, conditional = self.problem, self.problem.options.conditional
        if problem.logged is not None:
            return "The states= that were given take the place of the solved occupancy."
        if conditional not in ("auto", "empirical"):
            return f"Exact mode counts states, and conditional={conditional!r} was asked for."
        if reason := lacks_model(problem.env):
            return reason
        world = problem.world
        obstacles = {
            "The agent has a memory, which is no part of the env's model.": world.policy.memory_size,
            "Episodes depend on earlier ones, which the env's model leaves out.": world.profile.cycle,
            "The agent plays actions that the env's masks rule out.": not world.simulator.masks,
            "The agent counts actions from 0, and the env's model does not.": world.policy.actions.space
            != problem.env.action_space,
            "Checking a model takes two envs at once.": world.simulator.most_lanes < 2
            or not isinstance(world.simulator, Copies),
        }
        return next((reason for reason, applies in obstacles.items() if applies), None)

    def _find_model(self) -> None:
        problem = self.problem
        self.model = find_model(problem.world.copies.new, problem.layout)

    @cached_property
    def solver(self) -> Solver:
        return self._solver(self.problem.options.gamma, self.problem.options.horizon)

    @cached_property
    def plain_solver(self) -> Solver:
        """For returns with no discount or horizon."""
        options = self.problem.options
        return self.solver if options.gamma == 1 and options.horizon is None else self._solver(1.0, None)

    @cached_property
    def episode_returns(self) -> Game:
        """From coalitions to the undiscounted return of whole episodes."""
        return self.plain_solver.game(None, "performance", "global", "initial")

    @cached_property
    def conditional(self) -> Empirical:
        rows, weights, legal = self.solver.occupancy()
        visited = with_masks(rows, legal)
        try:
            return Empirical(visited, weights, with_masks(*self.solver.reachable()))
        except TooLargeError:
            return Empirical(visited, weights, visited[:0])

    def view(self, rows: np.ndarray) -> View:
        return View(rows, self.solver.masks(rows))

    def explain(self, states: list[State] | None, question: Question) -> list[Answer]:
        solver, kind = self.solver, question.kind
        rows = None if states is None else np.array([state.row for state in states])
        asked = (kind, question.scope, question.start)
        games = [lambda row=row: solver.game(row, *asked) for row in ([None] if rows is None else rows)]
        if question.estimator in ("auto", "enumerate"):
            estimates = solver.explain(rows, *asked)
        else:
            estimates = [self._sample_coalitions(game(), question) for game in games]
        answers = [self._answer(*pair, question) for pair in zip(estimates, games, strict=True)]
        if states is None and kind == "performance" and question.start == "occupancy":
            with suppress(EndlessError):
                whole = float(self.episode_returns(np.ones((1, len(self.problem.features)), bool))[0, 0])
                answers[0].diagnostics.update(episode_return=whole)
        return answers

    def _answer(self, estimate: Estimate, game: Callable[[], Game], question: Question) -> Answer:
        effects = None
        if question.effects:
            effects = estimate_effects(
                as_replicated(game(), len(self.problem.features)),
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
        return Solver(
            model,
            problem.policy,
            problem.features,
            gamma=gamma,
            horizon=problem.world.longest(horizon),
            time_limit=problem.world.profile.time_limit,
            critic_scale=problem.critic_scale,
        )
