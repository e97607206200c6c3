"""Sampled mode: builds the game for a question, and spends a budget on it."""

from __future__ import annotations

import math
import zlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sverl_gym.conditionals import Empirical
from sverl_gym.conditionals.interface import random_masks
from sverl_gym.explainer.answers import Answer
from sverl_gym.explainer.fitting import Fits
from sverl_gym.explainer.locating import Locator, State
from sverl_gym.explainer.options import Question
from sverl_gym.explainer.problem import Problem
from sverl_gym.games.constants import Varying
from sverl_gym.games.excursions import ActionTrials, SharedGame, refine
from sverl_gym.games.performance import PerformanceGame
from sverl_gym.games.predictions import PredictionGame
from sverl_gym.rollouts.acting import View
from sverl_gym.rollouts.masking import masks_unobserved, split_masks, with_masks
from sverl_gym.rollouts.occupancy import Episodes
from sverl_gym.rollouts.starts import OneOf, Resets, Starts, Visited
from sverl_gym.shapley import Effects, Estimate, estimate, estimate_effects
from sverl_gym.simulator import Start
from sverl_gym.workers import Parcel, progress_bar

# Default budgets, in nominal microseconds of one core. They are turned into env steps or evaluations.
GLOBAL_MICROSECONDS = 100e6
LOCAL_MICROSECONDS = 35e6
PREDICTION_MICROSECONDS = 6e6
_FEWEST_EVALUATIONS_PER_FEATURE = 128
_OUTPUTS_PER_GAME = 1024
_ROUGH_EVALUATIONS = 20_000


@dataclass(frozen=True)
class _Spending:
    budget: float
    hard_budget: bool
    tolerance: float | None
    scale: float | None
    seed: int


class SampledMode:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.fits = Fits(problem)
        self._overall_starts: dict[str, Parcel] = {}

    def explain(self, states: list[State] | None, question: Question, locator: Locator) -> list[Answer]:
        if question.kind != "performance":
            return self._predictions(None if states is None else locator.view(states), question)
        if states is None:
            return [self._by_coalition(self.overall_starts(question.start), None, question, 1.0)]
        located = [locator.starts(state) for state in states]  # every state is checked before the long work
        share = max(1 / len(states), 0.1)
        with progress_bar(self.problem.options.progress and len(states) > 1, len(states), "Explaining states") as bar:
            answers = []
            for state, starts in zip(states, located, strict=True):
                answers.append(self._performance(Parcel(starts), locator.view([state]), question, share))
                bar.update()
        return answers

    def overall_starts(self, start: str) -> Parcel:
        """Where rollouts begin when no state is given."""
        if start not in self._overall_starts:
            problem, starts = self.problem, Resets()
            logged = problem.logged if problem.logged is not None and problem.simulator.placement else None
            if start == "occupancy":
                starts = Visited(self.fits.episodes) if logged is None else OneOf([Start(row) for row in logged])
            self._overall_starts[start] = Parcel(starts)
        return self._overall_starts[start]

    def _performance(self, starts: Parcel, view: View, question: Question, share: float) -> Answer:
        policy = self.problem.policy
        shareable = question.scope in ("local", 1) and policy.actions.discrete and not policy.memory_size
        if not shareable:
            return self._by_coalition(starts, view, question, share)
        answer, spent = self._shared(starts, view, question, share)
        if answer is None:
            left = question.budget and max(question.budget - math.ceil(spent), 1)
            answer = self._by_coalition(starts, view, replace(question, budget=left), share)
            answer = replace(answer, env_steps=answer.env_steps + spent)
        return answer

    def _by_coalition(self, starts: Parcel, view: View | None, question: Question, share: float) -> Answer:
        options, fits = self.problem.options, self.fits
        arena = fits.arena(options.gamma, options.horizon)
        game = PerformanceGame(arena, fits.models("performance"), starts, question.scope)
        allowed = share * (GLOBAL_MICROSECONDS if question.scope == "global" else LOCAL_MICROSECONDS)
        spending = self._spending(question, view, allowed / game.step_cost, None)
        varying = Varying(game, fits.varying(None if view is None else view.rows, rollouts=True))
        found, effects = self._solve(varying, game, question, spending)
        diagnostics = {"restore": _restore_method(starts.value, self.problem)}
        if blind := game.blind_states():
            diagnostics |= self._off_the_data(blind[0], self.problem.features.expand(blind[1]))
        return self._answer(
            found, effects, spending, diagnostics, env_steps=found.cost + (effects.cost if effects else 0)
        )

    def _shared(self, starts: Parcel, view: View, question: Question, share: float) -> tuple[Answer | None, float]:
        """Local SVERL-P from shared rollouts, or None if they cannot be shared, and the env steps spent."""
        problem, fits, options = self.problem, self.fits, self.problem.options
        arena, models = fits.arena(options.gamma, options.horizon), fits.models("performance")
        policies = PredictionGame(
            problem.features, fits.target("policy"), models, view, problem.workers, math.inf, fits.repeatable
        )
        spending = self._spending(question, view, share * LOCAL_MICROSECONDS / arena.state_cost, None)
        legal = np.ones(problem.policy.actions.n_outputs, bool) if view.legal is None else view.legal[0]
        every_visit = question.scope == "local"
        with self._bar(spending.budget) as bar:
            trials = ActionTrials(
                arena,
                starts,
                legal,
                models.groups,
                every_visit,
                spending.budget,
                spending.hard_budget,
                spending.seed,
                bar.update,
            )
            players, placement = fits.varying(view.rows, rollouts=True), problem.simulator.placement
            pooled = Varying(SharedGame(policies, trials, pooled=True), players)
            evaluations = self._default_evaluations(policies, share / 2)
            evaluating = replace(spending, budget=evaluations, hard_budget=False)

            def solve(final: bool) -> Estimate:
                budget = (
                    evaluations
                    if final or not policies.noisy
                    else min(_ROUGH_EVALUATIONS * policies.draws, evaluations)
                )
                return estimate(pooled, estimator=question.estimator, **vars(replace(evaluating, budget=budget)))

            # Coming back to the observation means coming back to the state only if the one determines the other.
            renews = placement is not None and not placement.hidden_state and not policies.noisy
            found = refine(trials, solve, question.tolerance, lambda: renews or not trials.came_back)
        if found is None:
            return None, trials.spent
        single = Varying(SharedGame(policies, trials), players)
        effects = (
            single.widen_effects(estimate_effects(single, interactions=True, **vars(evaluating)))
            if question.effects
            else None
        )
        diagnostics = {"restore": _restore_method(starts.value, problem), **self._off_the_data_at(view)}
        return self._answer(pooled.widen(found), effects, spending, diagnostics, env_steps=trials.spent), trials.spent

    def _predictions(self, view: View | None, question: Question) -> list[Answer]:
        if view is None:
            return [self._prediction(None, question, 1.0)]
        size = max(_OUTPUTS_PER_GAME // self.problem.policy.actions.n_outputs, 1)
        parts = [view[first : first + size] for first in range(0, len(view), size)]
        return [self._prediction(part, question, len(part) / len(view)) for part in parts]

    def _prediction(self, view: View | None, question: Question, share: float) -> Answer:
        problem, fits, kind = self.problem, self.fits, question.kind
        target, states = fits.target(kind), self._typical_states(question.start) if view is None else view
        game = PredictionGame(
            problem.features,
            target,
            fits.models(kind),
            states,
            problem.workers,
            question.budget or math.inf,
            fits.repeatable,
        )
        spending = self._spending(question, view, self._default_evaluations(game, share), self._scale(kind))
        varying = Varying(game, fits.varying(None if view is None else view.rows, rollouts=False))
        found, effects = self._solve(varying, game, question, spending)
        answer = self._answer(
            replace(found, evaluations=round(found.cost)),
            effects,
            spending,
            {} if view is None else self._off_the_data_at(view),
        )
        if kind != "policy":
            source = (
                "the agent's critic"
                if fits.has_critic(kind)
                else "the policy's value, regressed on Monte Carlo returns"
            )
            answer.settings["value_source"] = source
        return replace(answer, n_states=game.n_states)

    def _typical_states(self, start: str) -> Visited:
        problem = self.problem
        if start == "occupancy" and problem.logged is not None:
            return Visited(
                [Episodes.of_states(*split_masks(self.fits.conditional.visits[0].rows, problem.layout.n_columns))]
            )
        groups = self.fits.episodes
        return Visited(groups, [group.firsts for group in groups] if start == "initial" else None)

    def _default_evaluations(self, game: PredictionGame, share: float) -> float:
        """A fixed amount of work shared among the states, but enough for each to mean something."""
        n = game.n_players
        if not game.noisy and n <= 16:
            return game.draws * game.n_replicates * 2**n
        return max(
            share * PREDICTION_MICROSECONDS / game.evaluation_cost, _FEWEST_EVALUATIONS_PER_FEATURE * n * game.draws
        )

    def _scale(self, kind: str) -> float | None:
        """The size of the outputs: probabilities run to 1, and actions over their range."""
        actions = self.problem.policy.actions
        if kind != "policy":
            return None
        if not actions.continuous:
            return 1.0
        span = np.max(actions.space.high / 2 - actions.space.low / 2)
        return float(span) if span < 1e3 else None

    def _spending(self, question: Question, view: View | None, default: float, scale: float | None) -> _Spending:
        """The seed follows from the question, so that an answer does not depend on what was asked before it."""
        state = 0 if view is None else zlib.crc32(view.rows.tobytes())
        seed = self.problem.seed(question.kind, str(question.scope), question.start, state)
        return _Spending(question.budget or default, question.budget is not None, question.tolerance, scale, seed)

    def _solve(
        self, varying: Varying, game: PerformanceGame | PredictionGame, question: Question, spending: _Spending
    ) -> tuple[Estimate, Effects | None]:
        if question.effects and spending.hard_budget:
            spending = replace(spending, budget=spending.budget / 2)
        with self._bar(spending.budget) as bar:
            game.on_progress = bar.update

            def replan(spent: float, planned: float) -> None:
                bar.total = max(planned, spent, bar.n, 1)

            found = estimate(varying, estimator=question.estimator, on_round=replan, **vars(spending))
            if not question.effects:
                return varying.widen(found), None
            bar.total = bar.n + spending.budget
            effects = estimate_effects(varying, interactions=True, **vars(replace(spending, seed=spending.seed + 1)))
        return varying.widen(found), varying.widen_effects(effects)

    def _bar(self, total: float) -> Any:
        return progress_bar(self.problem.options.progress, total, "Explaining")

    def _answer(
        self, found: Estimate, effects: Effects | None, spending: _Spending, diagnostics: dict, env_steps: float = 0
    ) -> Answer:
        fitted, options = self.fits.conditional, self.problem.options
        name = "surrogate" if options.conditional == "surrogate" else fitted.name
        settings = {"conditional": name, "n_states": self.fits.n_states, "budget": round(spending.budget)}
        evidence = {
            "conditional_scores": fitted.scores,
            "conditional_reason": fitted.reason,
            "replicates": len(fitted.replicates),
        }
        return Answer(found, "sampled", 1, effects, env_steps, settings, evidence | diagnostics)

    def _off_the_data_at(self, view: View) -> dict[str, float]:
        """The same shares for the explained states, over coalitions as Shapley values weigh them."""
        if self.fits.conditional.name == "marginal":
            return {}
        count = max(256, len(view)) if self.fits.conditional.name == "empirical" else len(view)
        observed = random_masks(self.problem.features.owner, count, np.random.default_rng(0))
        return self._off_the_data(view.rows[np.arange(count) % len(view)], observed)

    def _off_the_data(self, rows: np.ndarray, observed: np.ndarray) -> dict[str, float]:
        """How often the masked agent stood outside the fitted states, and how often none of them agreed."""
        fitted, problem = self.fits.conditional, self.problem
        legal = np.zeros((len(rows), sum(problem.policy.actions.counts)), bool) if problem.has_masks else None
        model, wide = fitted.replicates[0], with_masks(rows, legal)
        if not isinstance(model, Empirical):
            return {"outside_share": float(fitted.outside(wide).mean())}
        shares = {"outside_share": np.ones_like(observed), "unmatched_share": observed}
        return {
            name: float(model.unmatched(wide, masks_unobserved(seen, legal)).mean()) for name, seen in shares.items()
        }


def _restore_method(starts: Starts, problem: Problem) -> str:
    if isinstance(starts, OneOf):
        return starts.starts[0].how
    if isinstance(starts, Resets):
        return "reset"
    return "set from the observation" if problem.simulator.placement else problem.simulator.restore_method
