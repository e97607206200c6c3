"""Averaged over the visited states, policy and value explanations cancel. Their sizes at a sample of states do not."""

import time
from contextlib import suppress
from dataclasses import replace

import numpy as np

from sverl_gym.errors import BudgetError, InputError, ModelError, TooLargeError
from sverl_gym.explainer.answers import to_explanation
from sverl_gym.explainer.exact import ExactMode, Method
from sverl_gym.explainer.locating import Locator, State
from sverl_gym.explainer.options import Question
from sverl_gym.explainer.problem import Problem
from sverl_gym.explainer.sampled import SampledMode
from sverl_gym.results import Explanation
from sverl_gym.run import OutOfTime

_FEWEST_STATES, _MOST_STATES = 16, 128
_EVALUATIONS_PER_FEATURE = 128
_MOST_NUMBERS = 2**18


def leaving_room(question: Question, problem: Problem) -> Question:
    """The question with half of its budget, if the other half pays for a sample of states."""
    return replace(question, budget=question.budget // 2) if question.budget and _count(question, problem) else question


def added(result: Explanation, mode: ExactMode | SampledMode, question: Question) -> Explanation:
    """`result` with the explanations of states drawn from those that it averages over, if they can be afforded."""
    problem, began = mode.problem, time.perf_counter()
    locator, rng = Locator(problem, many=True), np.random.default_rng(problem.seed("typical states"))
    if not (count := _count(question if isinstance(mode, SampledMode) else replace(question, budget=None), problem)):
        return result
    each = replace(question, budget=question.budget and question.budget // 2 // count, effects=False)
    with suppress(BudgetError, ModelError, TooLargeError, OutOfTime):
        if isinstance(mode, ExactMode):
            rows, weights = mode.solver.starts(question.start)
            # Evenly spaced in the cumulative weights, which is closer than independent draws.
            places = weights.cumsum().searchsorted((np.arange(count) + 0.5) / count * weights.sum())
            view, states = mode.view(rows[places]), [State(row) for row in rows[places]]
            answers = mode.explain(states, each)
        else:
            view = mode.typical_states(question.start).sample(problem.policy, count, rng)
            states, answers = [State(row) for row in view.rows], mode.predictions(view, each)
        locator.knows(states, view)
        sample = to_explanation(locator, each, answers, states, Method("sampled"), began)
        cost = {**result.cost, "evaluations": result.cost["evaluations"] + sample.cost["evaluations"]}
        return replace(result, at_states=replace(sample, picture=None), cost=cost)
    return result


def require_sizes(result: Explanation) -> Explanation:
    """Refuse a result that is only to be compared by the sizes of its values, and has none."""
    if result.kind != "performance" and result.feature_values is None and result.at_states is None:
        enough = 2 * _FEWEST_STATES * _EVALUATIONS_PER_FEATURE * len(result.feature_names)
        raise InputError(
            f"Without a state, {result.kind} values are compared by their mean size, and there was no budget or time "
            f"to measure that. Use budget={enough} or more, or none, and enough max_seconds."
        )
    return result


def _count(question: Question, problem: Problem) -> int:
    n = len(problem.features)
    most = min(_MOST_STATES, max(_MOST_NUMBERS // (n * problem.policy.actions.n_outputs), _FEWEST_STATES))
    most = 2 * _FEWEST_STATES if problem.layout.columns.pixel.any() or n > 32 else most
    count = min((question.budget or np.inf) / 2 / (_EVALUATIONS_PER_FEATURE * n), most)
    return int(count) if count >= _FEWEST_STATES else 0
