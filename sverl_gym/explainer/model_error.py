"""How far the conditional may move the values: the same game is played again under a second conditional."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sverl_gym.errors import BudgetError
from sverl_gym.explainer.options import DEFAULT_TOLERANCE
from sverl_gym.explainer.spending import Spending
from sverl_gym.run import OutOfTime, current_run
from sverl_gym.shapley import Effects, Estimate
from sverl_gym.shapley.estimates import standard_error

SHARE = 0.25
"""The second conditional's share of all that is spent."""
_ENOUGH = 0.25
"""With a standard error of this share of the model error, no amount of sampling narrows an interval by over 3%."""
_FIRST_ROUND = 1.0
"""A tolerance that the first round meets."""


class Compared(NamedTuple):
    estimate: Estimate
    effects: Effects | None
    shift: np.ndarray | None = None
    """`(n, k)`, or None if the budget or the time ran out."""
    second_cost: float = 0.0
    enough: bool = False
    """Whether sampling stopped short of the tolerance because the model error was the larger."""


def solve_both(
    first: Callable[[Spending], tuple[Estimate, Effects | None]],
    second: Callable[[Spending], Estimate],
    spending: Spending,
    may_stop_early: bool,
) -> Compared:
    """Solve under the first conditional, and measure the shift under the second. Each reuses its earlier rounds."""
    run, early, tolerance = current_run(), None, spending.tolerance
    if spending.hard_budget:
        try:
            with run.followed_by(SHARE / (1 - SHARE)):
                found = first(replace(spending, budget=(1 - SHARE) * spending.budget))
        except BudgetError:
            return Compared(*first(spending))
        return _measured(*found, second, spending)
    with run.followed_by(SHARE / (1 - SHARE)):
        if may_stop_early and tolerance and tolerance >= DEFAULT_TOLERANCE and not run.stopping:
            pilot = replace(spending, tolerance=_FIRST_ROUND)
            if (rough := first(pilot)[0]).cost <= spending.budget * SHARE / (1 - SHARE):
                early = second(pilot)
                tolerance = max(tolerance, _ENOUGH * _clear_share(rough, early))
        estimate, effects = first(replace(spending, tolerance=tolerance))
    if early and early.cost > 0.6 * estimate.cost * SHARE / (1 - SHARE):
        compared = Compared(estimate, effects, shift(estimate, early), early.cost)
    else:
        compared = _measured(estimate, effects, second, spending)
    return compared._replace(enough=tolerance != spending.tolerance and estimate.converged)


def _measured(
    first: Estimate, effects: Effects | None, solve: Callable[[Spending], Estimate], spending: Spending
) -> Compared:
    budget = min(first.cost * SHARE / (1 - SHARE), SHARE * spending.budget if spending.hard_budget else np.inf)
    if not budget:
        return Compared(first, effects)
    try:
        second = solve(replace(spending, budget=budget, tolerance=None))
    except BudgetError:
        if spending.hard_budget:
            return Compared(first, effects)
        second = solve(replace(spending, budget=first.cost, tolerance=None))
    except OutOfTime:
        if not current_run().stopping:
            raise
        return Compared(first, effects)
    return Compared(first, effects, shift(first, second), second.cost)


def shift(first: Estimate, second: Estimate, caution: float = 1.0) -> np.ndarray:
    """The change in the values, less the share of it that noise accounts for, so that noise is not counted twice."""
    gaps, (one, other) = second.values - first.values, (part.deviations[:, :-2] for part in (first, second))
    # Group g of both plays the same replicate with the same seeds, so what they share cancels.
    noise = standard_error(other - one) if one.shape == other.shape else np.hypot(first.stderr, second.stderr)
    size = np.square(gaps).sum(axis=0)
    real = np.maximum(size - caution * np.square(noise).sum(axis=0), 0)
    return gaps * np.sqrt(np.divide(real, size, out=np.zeros_like(size), where=size > 0))


def _clear_share(first: Estimate, second: Estimate) -> float:
    """The typical model error that is beyond doubt, as a share of the largest value."""
    largest = np.abs(first.values).max(initial=0)
    return float(np.sqrt(np.square(shift(first, second, caution=3.0)).mean()) / largest) if largest else 0.0
