"""One question, from the caller's agent and env to an `Explanation`."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from sverl_gym.explainer import typical_states, wider
from sverl_gym.explainer.answers import to_explanation
from sverl_gym.explainer.exact import ExactMode, Method
from sverl_gym.explainer.locating import Locator, State
from sverl_gym.explainer.options import Question
from sverl_gym.explainer.sampled import SampledMode, stage_of
from sverl_gym.results import Explanation
from sverl_gym.run import current_run
from sverl_gym.shapley.estimators import check_players


def answer(
    exact: ExactMode, sampled: SampledMode, locator: Locator, question: Question, read: Callable[[], list[State] | None]
) -> Explanation:
    """`read` gives the states to explain, or None for the agent overall."""
    problem, began = locator.problem, time.perf_counter()
    check_players(len(problem.features), question.estimator)

    # 1. Check each fast way to play against an ordinary loop of reset and step, and keep the fastest that agrees.
    problem.examine(needs_env=question.kind == "performance")
    states = read()
    widens = wider.applies(question, states, locator.many)
    cancels = states is None and question.kind != "performance"

    # 2. Solve the env's model, if it has one that is small enough. Otherwise sample.
    method = exact.choose_method(states, question)
    result = None
    if method.name == "exact":
        result, method = exact.attempt(partial(_solved, exact, locator, states, question, began))
    if result is None:
        first = replace(question, patience=wider.PATIENCE) if widens and question.tolerance else question
        first = typical_states.leaving_room(first, problem) if cancels else first
        result = _sampled(sampled, locator, states, method, first, began)

    # 3. Where the question as it was asked tells little, add the nearest one that tells more.
    tells_little = cancels or (widens and not result.significant().any())
    if not tells_little or result.diagnostics.get("stopped_by") == "max_seconds":
        return result
    if states is None:
        result = typical_states.added(result, exact if method.name == "exact" else sampled, question)
    elif method.name == "exact":
        result = wider.solved(result, exact, states[0], question, partial(_solved, exact, locator, states, began=began))
    else:
        again = partial(_sampled, sampled, locator, states, method, began=time.perf_counter())
        result = wider.played(result, sampled, locator, states[0], question, again)
    return replace(result, cost={**result.cost, "seconds": time.perf_counter() - began})


def _solved(
    exact: ExactMode, locator: Locator, states: list[State] | None, question: Question, began: float
) -> Explanation:
    return to_explanation(locator, question, exact.explain(states, question), states, Method("exact"), began)


def _sampled(
    sampled: SampledMode, locator: Locator, states: list[State] | None, method: Method, question: Question, began: float
) -> Explanation:
    # a. Find where rollouts start, so that a state which cannot be restored is refused before the long work.
    starts = sampled.locate(states, question, locator)

    # b. Collect visited states, and fit the conditional.
    sampled.fits.fit(sampled.likely_seconds(question, len(starts)))

    # c. Build the game and estimate it, with the largest budget that there is time for.
    answers, budget = current_run().fit_in(
        lambda budget: sampled.explain(states, starts, replace(question, budget=budget), locator),
        question.budget,
        stage_of(question),
        parts=sampled.budgets_spent(states, question),
    )
    return to_explanation(locator, question, sampled.timed(answers, budget, question, locator), states, method, began)
