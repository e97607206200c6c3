"""How much sampled mode spends on a question, and spending it."""

import zlib
from dataclasses import dataclass, replace

from sverl_gym.explainer.options import Question
from sverl_gym.explainer.problem import Problem
from sverl_gym.games.constants import Varying
from sverl_gym.games.performance import PerformanceGame
from sverl_gym.games.predictions import PredictionGame
from sverl_gym.rollouts.acting import View
from sverl_gym.shapley import Effects, Estimate, estimate, estimate_effects
from sverl_gym.workers import ProgressBar

# Default budgets, in nominal microseconds of one core. They are turned into env steps or evaluations.
GLOBAL_MICROSECONDS = 100e6
LOCAL_MICROSECONDS = 35e6
PREDICTION_MICROSECONDS = 3e6
_FEWEST_EVALUATIONS_PER_FEATURE = 128
_MOST_ENUMERATED_FEATURES = 16


@dataclass(frozen=True)
class Spending:
    """The arguments that every estimator takes."""

    budget: float
    hard_budget: bool
    tolerance: float | None
    scale: float | None
    seed: int

    @classmethod
    def on(
        cls, problem: Problem, question: Question, view: View | None, default: float, scale: float | None = None
    ) -> Spending:
        """The seed follows from the question, so that an answer does not depend on what was asked before it."""
        state = 0 if view is None else zlib.crc32(view.rows.tobytes())
        seed = problem.seed(question.kind, str(question.scope), question.start, state)
        return cls(question.budget or default, question.budget is not None, question.tolerance, scale, seed)


def default_evaluations(game: PredictionGame, share: float) -> float:
    """A share of a fixed amount of work, but enough to mean something."""
    n = game.n_players
    if not game.noisy and n <= _MOST_ENUMERATED_FEATURES:
        return game.draws * game.n_replicates * 2**n
    return max(share * PREDICTION_MICROSECONDS / game.evaluation_cost, _FEWEST_EVALUATIONS_PER_FEATURE * n * game.draws)


def solve(
    varying: Varying, game: PerformanceGame | PredictionGame, question: Question, spending: Spending, progress: bool
) -> tuple[Estimate, Effects | None]:
    """The Shapley values of `varying`, which is played through `game`, and the effects if they were asked for."""
    if question.effects and spending.hard_budget:
        spending = replace(spending, budget=spending.budget / 2)
    with ProgressBar(progress, spending.budget, "Explaining") as bar:
        game.on_progress = bar.update

        def replan(spent: float, planned: float) -> None:
            bar.total = planned

        found = varying.widen(estimate(varying, estimator=question.estimator, on_round=replan, **vars(spending)))
        bar.total = bar.done + spending.budget
        return found, measure_effects(varying, spending) if question.effects else None


def measure_effects(game: Varying, spending: Spending) -> Effects:
    afresh = replace(spending, seed=spending.seed + 1)
    return game.widen_effects(estimate_effects(game, interactions=True, **vars(afresh)))
