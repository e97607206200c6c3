"""One question, from the caller's agent and env to an `Explanation`."""

import time
from collections.abc import Callable
from dataclasses import replace

from sverl_gym.explainer.answers import to_explanation
from sverl_gym.explainer.exact import ExactMode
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

    # 1. Hold the shortcuts against the plain loop, and keep the fastest that agree.
    problem.examine(needs_env=question.kind == "performance")
    states = read()

    # 2. Solve the env's model, if it has one that is small enough.
    method = exact.choose_method(states, question)
    if method.name == "exact":
        answers, method = exact.attempt(lambda: exact.explain(states, question))
        if answers is not None:
            return to_explanation(locator, question, answers, states, method, began)

    # 3. Find where rollouts start, so that a state which cannot be restored is refused before the long work.
    starts = sampled.locate(states, question, locator)

    # 4. Collect visited states, and fit the conditional.
    sampled.fits.fit(sampled.likely_seconds(question, len(starts)))

    # 5. Build the game and estimate it, with the largest budget that there is time for.
    answers, budget = current_run().fit_in(
        lambda budget: sampled.explain(states, starts, replace(question, budget=budget), locator),
        question.budget,
        stage_of(question),
        parts=sampled.budgets_spent(states, question),
    )
    return to_explanation(locator, question, sampled.timed(answers, budget, question, locator), states, method, began)
