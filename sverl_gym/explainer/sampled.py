"""Sampled mode: builds the game for a question, and spends a budget on it."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from sverl_gym.explainer import straying
from sverl_gym.explainer.answers import Answer
from sverl_gym.explainer.fitting import Fits
from sverl_gym.explainer.locating import Locator, State
from sverl_gym.explainer.options import Question
from sverl_gym.explainer.problem import Problem
from sverl_gym.explainer.spending import (
    GLOBAL_MICROSECONDS,
    LOCAL_MICROSECONDS,
    Spending,
    default_evaluations,
    measure_effects,
    solve,
)
from sverl_gym.games.constants import Varying
from sverl_gym.games.excursions import ActionTrials, SharedGame, refine
from sverl_gym.games.performance import PerformanceGame
from sverl_gym.games.predictions import PredictionGame
from sverl_gym.rollouts.acting import View
from sverl_gym.rollouts.masking import split_masks
from sverl_gym.rollouts.occupancy import Episodes
from sverl_gym.rollouts.starts import OneOf, Resets, Starts, Visited
from sverl_gym.shapley import Effects, Estimate, estimate
from sverl_gym.simulator import Start
from sverl_gym.workers import Parcel, ProgressBar

_OUTPUTS_PER_GAME = 1024
_ROUGH_EVALUATIONS = 20_000
_LEAST_SHARE = 0.1
"""When many states are explained at once, each gets at least this share of one state's default budget."""
_OWN_STARTS = (
    "The env cannot be set from an observation, so rollouts start in the agent's own episodes. The states= that were "
    "given only fill in hidden features."
)


class SampledMode:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.fits = Fits(problem)
        self._overall_starts: dict[str, Parcel] = {}

    def explain(self, states: list[State] | None, question: Question, locator: Locator) -> list[Answer]:
        if question.kind != "performance":
            return self._predictions(None if states is None else locator.view(states), question)
        if (clocks := self.problem.simulator.clocks).runs_on:
            locator.notes.append(clocks.rule)
        if states is None:
            overall = self.overall_starts(question.start)
            if self.problem.logged is not None and isinstance(overall.value, Visited):
                locator.notes.append(_OWN_STARTS)
            return [self._by_coalition(overall, None, question, 1.0)]
        located = [locator.starts(state) for state in states]  # every state is checked before the long work
        share, answers = max(1 / len(states), _LEAST_SHARE), []
        with ProgressBar(self.problem.options.progress and len(states) > 1, len(states), "Explaining states") as bar:
            for state, starts in zip(states, located, strict=True):
                answers.append(self._performance(Parcel(starts), locator.view([state]), question, share))
                bar.update()
        return answers

    def overall_starts(self, start: str) -> Parcel:
        """Where rollouts begin when no state is given."""
        if start not in self._overall_starts:
            self._overall_starts[start] = Parcel(Resets() if start == "initial" else self._occupancy_starts())
        return self._overall_starts[start]

    def _occupancy_starts(self) -> Starts:
        logged = self.problem.logged
        if logged is not None and self.problem.simulator.placement:
            return OneOf([Start(row) for row in logged])
        return Visited(self.fits.episodes)

    def _performance(self, starts: Parcel, view: View, question: Question, share: float) -> Answer:
        policy, spent = self.problem.policy, 0.0
        if question.scope in ("local", 1) and policy.actions.discrete and not policy.memory_size:
            answer, spent = self._shared(starts, view, question, share)
            if answer:
                return answer
        left = question.budget and max(question.budget - math.ceil(spent), 1)
        answer = self._by_coalition(starts, view, replace(question, budget=left), share)
        return replace(answer, env_steps=answer.env_steps + spent)

    def _by_coalition(self, starts: Parcel, view: View | None, question: Question, share: float) -> Answer:
        problem, options, fits = self.problem, self.problem.options, self.fits
        arena = fits.arena(options.gamma, options.horizon)
        game = PerformanceGame(arena, fits.models("performance"), starts, question.scope)
        allowed = share * (GLOBAL_MICROSECONDS if question.scope == "global" else LOCAL_MICROSECONDS)
        spending = Spending.on(problem, question, view, allowed / game.step_cost)
        varying = Varying(game, fits.varying(None if view is None else view.rows, rollouts=True))
        found, effects = solve(varying, game, question, spending, options.progress)
        diagnostics: dict[str, Any] = {"restore": starts.value.how(arena.world.value)}
        if blind := game.blind_states():
            diagnostics |= straying.in_rollouts(fits.conditional, blind[0], problem.features.expand(blind[1]))
        return self._answer(found, effects, spending, diagnostics, found.cost + (effects.cost if effects else 0))

    def _shared(self, starts: Parcel, view: View, question: Question, share: float) -> tuple[Answer | None, float]:
        """Local SVERL-P from shared rollouts, or None if they cannot be shared, and the env steps spent."""
        problem, options, fits = self.problem, self.problem.options, self.fits
        arena, policies = fits.arena(options.gamma, options.horizon), self._game("policy", view, math.inf)
        rolling = Spending.on(problem, question, view, share * LOCAL_MICROSECONDS / arena.state_cost)
        evaluating = replace(rolling, budget=default_evaluations(policies, share), hard_budget=False)
        legal = np.ones(problem.policy.actions.n_outputs, bool) if view.legal is None else view.legal[0]
        players, placement = fits.varying(view.rows, rollouts=True), problem.simulator.placement
        # Coming back to the observation is coming back to the state only if the one determines the other.
        renews = placement is not None and not placement.hidden_state and not policies.noisy

        with ProgressBar(options.progress, rolling.budget, "Explaining") as bar:
            trials = ActionTrials(arena, starts, legal, question.scope == "local", rolling.seed, bar.update)
            trials.begin(policies.models.groups, rolling.budget, rolling.hard_budget)
            pooled = Varying(SharedGame(policies, trials, pooled=True), players)

            def shapley(final: bool) -> Estimate:
                rough = replace(evaluating, budget=min(_ROUGH_EVALUATIONS * policies.draws, evaluating.budget))
                chosen = evaluating if final or not policies.noisy else rough
                return estimate(pooled, estimator=question.estimator, **vars(chosen))

            found = refine(trials, shapley, question.tolerance, lambda: renews or not trials.came_back)
        if found is None:
            return None, trials.spent
        effects = (
            measure_effects(Varying(SharedGame(policies, trials), players), evaluating) if question.effects else None
        )
        diagnostics = {"restore": starts.value.how(arena.world.value), **self._straying(view)}
        return self._answer(pooled.widen(found), effects, rolling, diagnostics, trials.spent), trials.spent

    def _predictions(self, view: View | None, question: Question) -> list[Answer]:
        if view is None:
            return [self._prediction(None, question, 1.0)]
        size = max(_OUTPUTS_PER_GAME // self.problem.policy.actions.n_outputs, 1)
        parts = [view[first : first + size] for first in range(0, len(view), size)]
        return [self._prediction(part, question, len(part) / len(view)) for part in parts]

    def _prediction(self, view: View | None, question: Question, share: float) -> Answer:
        problem, fits, kind = self.problem, self.fits, question.kind
        game = self._game(
            kind, self._typical_states(question.start) if view is None else view, question.budget or math.inf
        )
        probabilities = kind == "policy" and not problem.policy.actions.continuous
        spending = Spending.on(
            problem, question, view, default_evaluations(game, share), 1.0 if probabilities else None
        )
        varying = Varying(game, fits.varying(None if view is None else view.rows, rollouts=False))
        found, effects = solve(varying, game, question, spending, problem.options.progress)
        found = replace(found, evaluations=round(found.cost + (effects.cost if effects else 0)))
        answer = self._answer(found, effects, spending, {} if view is None else self._straying(view), 0)
        source = {} if kind == "policy" else {"value_source": fits.value_source(kind)}
        return replace(answer, n_states=game.n_states, settings=answer.settings | source)

    def _game(self, kind: str, states: View | Visited, budget: float) -> PredictionGame:
        problem, fits = self.problem, self.fits
        target = fits.target(kind)
        return PredictionGame(
            problem.features, target, fits.models(kind), states, problem.workers, budget, fits.repeatable
        )

    def _typical_states(self, start: str) -> Visited:
        if start == "occupancy" and self.problem.logged is not None:
            rows, legal = split_masks(self.fits.conditional.visits[0].rows, self.problem.layout.n_columns)
            return Visited([Episodes.of_states(rows, legal)])
        groups = self.fits.episodes
        return Visited(groups, [group.firsts for group in groups] if start == "initial" else None)

    def _straying(self, view: View) -> dict[str, float]:
        return straying.at_states(self.fits.conditional, self.problem.features, view.rows)

    def _answer(
        self, found: Estimate, effects: Effects | None, spending: Spending, diagnostics: dict, env_steps: float
    ) -> Answer:
        fitted = self.fits.conditional
        name = "surrogate" if self.problem.options.conditional == "surrogate" else fitted.name
        settings = {"conditional": name, "n_states": self.fits.n_states, "budget": round(spending.budget)}
        evidence = {
            "conditional_scores": fitted.scores,
            "conditional_reason": fitted.reason,
            "replicates": len(fitted.replicates),
        }
        return Answer(found, "sampled", 1, effects, env_steps, settings, evidence | diagnostics)
