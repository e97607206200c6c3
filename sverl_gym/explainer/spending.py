"""How much sampled mode spends on a question, and spending it. Default sizes follow from counts, never from a clock."""

import zlib
from dataclasses import dataclass, replace

from sverl_gym.explainer.options import Question
from sverl_gym.explainer.problem import Problem
from sverl_gym.games.constants import Varying
from sverl_gym.games.predictions import PredictionGame
from sverl_gym.games.setting import RolloutSettings
from sverl_gym.rollouts.acting import View
from sverl_gym.shapley import Effects, Estimate, estimate, estimate_effects

GLOBAL, LOCAL, SELECTING = (14e6, 150_000), (12e6, 30_000), (30e6, 150_000)
"""The default for rollouts: an amount of work, which `World.steps` turns into env steps, and the most rollouts."""
_PREDICTION_WORK, _MOST_MORE, _SKIMMED_STATES = 3e6, 5, 128
_FEWEST_EVALUATIONS_PER_FEATURE = 128
_MOST_ENUMERATED_FEATURES = 16
_WIDTH_OF_A_BODY = 28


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
        budget = question.budget or question.effort * default
        return cls(budget, question.budget is not None, question.tolerance, scale, seed)


def default_steps(settings: RolloutSettings, size: tuple[float, int]) -> float:
    """A body with several joints is costly to simulate, however few its sensors."""
    (work, rollouts), world = size, settings.world.value
    jointed = world.policy.actions.continuous and world.policy.actions.size > 2
    return min(world.steps(work, _WIDTH_OF_A_BODY * jointed), rollouts * settings.typical)


def default_evaluations(game: PredictionGame, share: float) -> float:
    """A share of a fixed amount of work, but enough to mean something."""
    n = game.n_players
    if not game.noisy and n <= _MOST_ENUMERATED_FEATURES:
        return game.draws * game.n_replicates * 2**n
    # A few states get more work between them than one does. Hundreds are there to be skimmed, and get no more.
    states = game.n_states / share
    more = max(min(states**0.5, _MOST_MORE, _SKIMMED_STATES / states), 1) if game.n_states > 1 else 1
    return max(more * share * _PREDICTION_WORK / game.evaluation_cost, fewest_evaluations(game))


def fewest_evaluations(game: PredictionGame) -> float:
    return _FEWEST_EVALUATIONS_PER_FEATURE * game.n_players * game.draws


def solve(game: Varying, question: Question, spending: Spending) -> tuple[Estimate, Effects | None]:
    """The Shapley values, and the effects if they were asked for."""
    if question.effects and spending.hard_budget:
        spending = replace(spending, budget=spending.budget / 2)
    found = game.widen(estimate(game, estimator=question.estimator, patience=question.patience, **vars(spending)))
    return found, measure_effects(game, spending) if question.effects else None


def measure_effects(game: Varying, spending: Spending) -> Effects:
    afresh = replace(spending, seed=spending.seed + 1)
    return game.widen_effects(estimate_effects(game, **vars(afresh)))
