"""Sampled mode: builds the game for a question, and spends a budget on it."""

import itertools
import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from sverl_gym.explainer import model_error, off_data
from sverl_gym.explainer.answers import Answer
from sverl_gym.explainer.fitting import FitCache
from sverl_gym.explainer.locating import Locator, State
from sverl_gym.explainer.options import Question
from sverl_gym.explainer.problem import Problem
from sverl_gym.explainer.spending import (
    GLOBAL,
    LOCAL,
    Spending,
    default_evaluations,
    default_steps,
    fewest_evaluations,
    measure_effects,
    solve,
)
from sverl_gym.games.constants import Varying
from sverl_gym.games.excursions import ActionTrials, SharedGame, combined, refine
from sverl_gym.games.performance import PerformanceGame
from sverl_gym.games.predictions import PredictionGame
from sverl_gym.games.setting import EVALUATING, ROLLING_OUT, Models
from sverl_gym.results.wording import stopped_note
from sverl_gym.rollouts.acting import View
from sverl_gym.rollouts.masking import split_masks
from sverl_gym.rollouts.occupancy import Episodes
from sverl_gym.rollouts.starts import OneOf, Resets, Starts, Visited
from sverl_gym.run import current_run
from sverl_gym.shapley import Effects, Estimate, estimate
from sverl_gym.shapley.estimates import shows_no_error
from sverl_gym.shapley.rounds import Goal
from sverl_gym.simulator import Start
from sverl_gym.simulator.stack import time_limits
from sverl_gym.workers import Broadcast

type Game = PerformanceGame | PredictionGame

_OUTPUTS_PER_GAME = 1024
_ROUGH_EVALUATIONS = 4096
_LIKELY_ROLLOUTS = 5000
_LEAST_SHARE = 0.1
"""When many states are explained at once, each gets at least this share of one state's default budget."""
_OWN_STARTS = (
    "The env cannot be set from an observation, so rollouts start in the agent's own episodes. The states= that were "
    "given only fill in hidden features."
)


def _broadcast(starts: Starts) -> Broadcast:
    return Broadcast(starts, like=("starts", starts.token if isinstance(starts, Visited) else starts))


def stage_of(question: Question) -> str:
    """The stage of a run in whose units the question's budget is counted."""
    return ROLLING_OUT if question.kind == "performance" else EVALUATING


class SampledMode:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.fits = FitCache(problem)
        self.resets = Broadcast(Resets())

    def locate(self, states: list[State] | None, question: Question, locator: Locator) -> list[Broadcast]:
        """Where each state's rollouts begin. Other questions have no such thing, but their states are checked too."""
        if question.kind != "performance":
            if states:
                locator.view(states)
            return []
        profile = self.problem.world.profile
        if profile.clock and question.start != "initial":
            locator.note(profile.clock_note)
        if profile.cycle and states is None:
            locator.note(profile.cycle)
        return [self.starts_at(state, locator) for state in states or ()]

    def starts_at(self, state: State, locator: Locator) -> Broadcast:
        return _broadcast(locator.starts(state))

    def likely_seconds(self, question: Question, n_states: int) -> float:
        """A guess at the time of the rollouts, before any has been played."""
        if question.kind != "performance":
            return 0.0
        settings = self.problem.rollout_settings(1.0, None)
        cap = question.budget or default_steps(settings, GLOBAL if question.scope == "global" else LOCAL)
        steps = min(cap, _LIKELY_ROLLOUTS * settings.typical) if question.tolerance else cap
        return steps * max(n_states, 1) * self.problem.occupancy.step_seconds

    def budgets_spent(self, states: list[State] | None, question: Question) -> float:
        """How many times its budget a question takes. Shared rollouts come with evaluations besides."""
        if question.kind != "performance":
            return math.ceil(len(states or [None]) / self._states_per_game)
        return len(states) * (1.4 if question.scope in ("local", 1) else 1) if states else 1

    def explain(
        self, states: list[State] | None, starts: list[Broadcast], question: Question, locator: Locator
    ) -> list[Answer]:
        if question.kind != "performance":
            return self.predictions(None if states is None else locator.view(states), question)
        if states is None:
            return [self._overall(question, locator)]
        share, answers, run = max(1 / len(states), _LEAST_SHARE), list[Answer](), current_run()
        for state, where in zip(states, starts, strict=True):
            left, began = len(states) - len(answers), time.perf_counter()
            with run.limited(min(3 / (left + 2), 1)):
                answers.append(self._performance(where, locator.view([state]), question, share))
            run.later_seconds = max(left - 2, 0) * (time.perf_counter() - began)
        return answers

    def timed(self, answers: list[Answer], budget: int | None, question: Question, locator: Locator) -> list[Answer]:
        """The answers, marked with the sizes that there was time for if `max_seconds` set any."""
        fits = self.fits
        if budget is None and fits.states_in_time is None:
            return answers
        sizes: dict[str, Any] = {"n_states": fits.states_in_time or self.problem.options.n_states or fits.n_states}
        sizes |= {"budget": budget or question.budget} if budget or question.budget else {}
        locator.note(stopped_note(None if budget == 0 else sizes))
        marks = {"stopped_by": "max_seconds"}
        settings = sizes | {"budget": sizes.get("budget")}
        return [replace(one, settings=one.settings | settings, diagnostics=one.diagnostics | marks) for one in answers]

    @property
    def _states_per_game(self) -> int:
        return max(_OUTPUTS_PER_GAME // self.problem.policy.actions.n_outputs, 1)

    def _overall(self, question: Question, locator: Locator) -> Answer:
        if question.start == "initial":
            return self._by_coalition(self.resets, None, question, 1.0)
        problem, logged, starts = self.problem, self.problem.logged, None
        if logged is not None:
            placement = (
                problem.world.copies.placement if problem.world.profile.restore == "set from the observation" else None
            )
            if placement and placement.knows(logged) and not problem.policy.memory_size:
                starts = Broadcast(OneOf([Start(row) for row in logged]), like="logged")
            else:
                locator.note(_OWN_STARTS)
        played = [problem.occupancy.pilot] if starts else self.fits.episodes
        answer = self._by_coalition(starts or _broadcast(Visited(played)), None, question, 1.0)
        returns = np.concatenate([group.returns for group in played])
        whole = {"episode_return": returns.mean(), "episode_stderr": returns.std(ddof=1) / np.sqrt(len(returns))}
        return replace(answer, diagnostics=answer.diagnostics | whole)

    def _performance(self, starts: Broadcast, view: View, question: Question, share: float) -> Answer:
        policy, spent = self.problem.policy, 0.0
        if question.scope in ("local", 1) and policy.actions.discrete and not policy.memory_size:
            answer, spent = self._shared(starts, view, question, share)
            if answer:
                return answer
        left = question.budget and max(question.budget - math.ceil(spent), 1)
        answer = self._by_coalition(starts, view, replace(question, budget=left), share)
        return replace(answer, env_steps=answer.env_steps + spent)

    def _by_coalition(self, starts: Broadcast, view: View | None, question: Question, share: float) -> Answer:
        problem, options, fits = self.problem, self.problem.options, self.fits
        settings = problem.rollout_settings(options.gamma, question.horizon or options.horizon)
        models = fits.models("performance", at_states=question.scope != "global")
        game = PerformanceGame(settings, models, starts, question.scope)
        default = share * default_steps(settings, GLOBAL if question.scope == "global" else LOCAL)
        spending = Spending.on(problem, question, view, default)
        players = fits.varying(None if view is None else view.rows, rollouts=True)

        def other(models: Models) -> PerformanceGame:
            return PerformanceGame(settings, models, starts, question.scope)

        answer, steps = self._solve(game, other, players, question, spending)
        found = answer.estimate
        diagnostics: dict[str, Any] = {"restore": starts.value.how(problem.world)}
        if game.rare_events and players.any() and shows_no_error(found.stderr, np.vstack([found.values, found.full])):
            diagnostics["alike_in"] = game.streams
        elif game.rare_events and shows_no_error(np.minimum(found.base_stderr, found.full_stderr), found.full):
            diagnostics["ends_alike_in"] = game.seeing_rollouts
        if blind := game.blind_states():
            diagnostics |= off_data.in_rollouts(fits.conditional, blind[0], problem.features.expand(blind[1]))
        return replace(answer, env_steps=steps, diagnostics=answer.diagnostics | diagnostics)

    def _solve(
        self, game: Game, other: Callable[[Models], Game], players: np.ndarray, question: Question, spending: Spending
    ) -> tuple[Answer, float]:
        """The answer and its cost. `other` gives the same game under a second conditional."""
        first, second = partial(solve, Varying(game, players), question), self.fits.alternative_to(game.models)
        if second is None:
            both = model_error.Compared(*first(spending))
        else:
            again = partial(solve, Varying(other(second), players), replace(question, effects=False))
            single = getattr(game, "n_states", 1) == 1 and not question.effects and question.patience == 1
            both = model_error.solve_both(first, lambda part: again(part)[0], spending, may_stop_early=single)
        answer = self._answer(both.estimate, both.effects, both.shift, spending, players, second)
        answer.diagnostics.update({"stopped_by": "model_error"} if both.enough else {})
        return answer, both.second_cost + both.estimate.cost + (both.effects.cost if both.effects else 0)

    def _shared(self, starts: Broadcast, view: View, question: Question, share: float) -> tuple[Answer | None, float]:
        """Local SVERL-P from shared rollouts, or None if they cannot be shared, and the env steps spent."""
        problem, options, fits, world = self.problem, self.problem.options, self.fits, self.problem.world
        settings, policies = (
            problem.rollout_settings(options.gamma, options.horizon),
            self._game("policy", view, math.inf),
        )
        rolling = Spending.on(problem, question, view, share * default_steps(settings, LOCAL))
        evaluations = default_evaluations(policies, share)
        if question.budget and policies.noisy:  # a small budget asks for a quick answer, from a slow agent too
            evaluations = min(evaluations, max(question.budget / 4, fewest_evaluations(policies)))
        evaluating = replace(rolling, budget=evaluations, hard_budget=False)
        legal = np.ones(problem.policy.actions.n_outputs, bool) if view.legal is None else view.legal[0]
        players, placement = fits.varying(view.rows, rollouts=True), world.copies.placement
        # Coming back to the observation is coming back to the state only if the one determines the other.
        renews = bool(placement and not placement.hidden_state and not placement.counters and not policies.noisy)
        renews &= world.profile.time_limit is not None or not time_limits(problem.env)
        trials = ActionTrials(settings, starts, legal, question.scope == "local", rolling.seed)
        trials.begin(policies.models.groups, rolling.budget, rolling.hard_budget)
        pooled = Varying(SharedGame(policies, trials, pooled=True), players)

        def shapley(final: bool) -> Estimate:
            rough = replace(evaluating, budget=min(_ROUGH_EVALUATIONS * policies.draws, evaluating.budget))
            return estimate(
                pooled, estimator=question.estimator, **vars(evaluating if final or not policies.noisy else rough)
            )

        goal = Goal(question.tolerance, None, int(players.sum()), question.patience)
        if (found := refine(trials, shapley, goal, lambda: renews or not trials.came_back)) is None:
            return None, trials.spent
        effects = (
            measure_effects(Varying(SharedGame(policies, trials), players), evaluating) if question.effects else None
        )
        diagnostics = {"restore": starts.value.how(world), **self._off_data(view)}
        if trials.rare_events and trials.all_alike and players.any():
            diagnostics["alike_in"] = trials.streams * trials.groups
        shift, other = None, fits.alternative_to(policies.models)
        if other and not current_run().stopping:  # the rollouts serve the second conditional too
            second = Varying(SharedGame(self._game("policy", view, math.inf, other), trials, pooled=True), players)
            rough = replace(evaluating, budget=evaluating.budget / (3 if policies.noisy else 1), tolerance=None)
            shift = model_error.shift(
                pooled.widen(found),
                second.widen(combined(estimate(second, estimator=question.estimator, **vars(rough)))),
            )
        answer = self._answer(pooled.widen(found), effects, shift, rolling, players, other)
        return replace(answer, env_steps=trials.spent, diagnostics=answer.diagnostics | diagnostics), trials.spent

    def predictions(self, view: View | None, question: Question) -> list[Answer]:
        if view is None:
            return [self._prediction(None, question, 1.0)]
        size = self._states_per_game
        parts = [view[first : first + size] for first in range(0, len(view), size)]
        return [self._prediction(part, question, len(part) / len(view)) for part in parts]

    def _prediction(self, view: View | None, question: Question, share: float) -> Answer:
        problem, fits, kind = self.problem, self.fits, question.kind
        states, budget = self.typical_states(question.start) if view is None else view, question.budget or math.inf
        game = self._game(kind, states, budget)
        probabilities = kind == "policy" and not problem.policy.actions.continuous
        spending = Spending.on(
            problem, question, view, default_evaluations(game, share), 1.0 if probabilities else None
        )
        players = fits.varying(None if view is None else view.rows, rollouts=False)
        answer, cost = self._solve(game, partial(self._game, kind, states, budget), players, question, spending)
        return replace(
            answer,
            estimate=replace(answer.estimate, evaluations=round(cost)),
            n_states=game.n_states,
            settings=answer.settings | ({} if kind == "policy" else {"value_source": fits.value_source(kind)}),
            diagnostics=answer.diagnostics | ({} if view is None else self._off_data(view)),
        )

    def _game(self, kind: str, states: View | Visited, budget: float, models: Models | None = None) -> PredictionGame:
        problem, fits = self.problem, self.fits
        target, models = fits.target(kind), models or fits.models(kind, at_states=isinstance(states, View))
        return PredictionGame(problem.features, target, models, states, problem.workers, budget, fits.repeatable)

    def typical_states(self, start: str) -> Visited:
        if start == "occupancy" and self.problem.logged is not None:
            rows, legal = split_masks(self.fits.conditional.visits[0].rows, self.problem.layout.n_columns)
            return Visited([Episodes.of_states(rows, legal)])
        self.problem.examine()
        groups = self.fits.episodes
        return Visited(groups, [group.firsts for group in groups] if start == "initial" else None)

    def _off_data(self, view: View) -> dict[str, float]:
        return off_data.at_states(self.fits.conditional, self.problem.features, view)

    def _answer(
        self,
        found: Estimate,
        effects: Effects | None,
        shift: np.ndarray | None,
        spending: Spending,
        players: np.ndarray,
        second: Models | None,
    ) -> Answer:
        fitted = self.fits.conditional
        name = "surrogate" if self.problem.options.conditional == "surrogate" else fitted.name
        settings = {"conditional": name, "n_states": self.fits.n_states, "budget": round(spending.budget)}
        evidence = {
            "conditional_scores": fitted.scores,
            "conditional_reason": fitted.reason,
            "replicates": len(fitted.replicates),
        }
        if not players.all():
            evidence["constant_features"] = tuple(itertools.compress(self.problem.features.names, ~players))
        if shift is None and second:
            evidence["model_error"] = "not measured"
        return Answer(found, "sampled", 1, effects, 0, settings, evidence, shift)
