"""How far the conditional may move the values: the same game is played again under a second conditional."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from sverl_gym.errors import BudgetError
from sverl_gym.explainer.spending import Spending
from sverl_gym.run import OutOfTime, current_run
from sverl_gym.shapley import Estimate
from sverl_gym.shapley.estimates import standard_error

SHARE = 0.25
"""The second conditional's share of all that is spent."""
_FEW_EVALUATIONS = 1536


def leaving_room[T](solve: Callable[[Spending], T], spending: Spending) -> tuple[T, float]:
    """`solve` with the first conditional's part of a hard budget, or all of a small one, and the most that is left."""
    with current_run().followed_by(SHARE / (1 - SHARE)):
        if not spending.hard_budget:
            return solve(spending), np.inf
        with suppress(BudgetError):
            return solve(replace(spending, budget=(1 - SHARE) * spending.budget)), SHARE * spending.budget
    return solve(spending), 0.0


def measure(
    first: Estimate, solve: Callable[[Spending], Estimate], spending: Spending, left: float
) -> tuple[np.ndarray | None, float]:
    """The shift `(n, k)` under the second conditional, or None if the budget or the time ran out, and what it cost."""
    budget = min(first.cost * SHARE / (1 - SHARE), left)
    part = replace(spending, budget=budget, tolerance=None)
    if not spending.hard_budget and first.evaluations <= _FEW_EVALUATIONS and first.converged:
        part = replace(spending, tolerance=1.0)  # the whole first round, which takes hardly longer than a part of it
    try:
        second = solve(part) if budget else None
    except BudgetError:
        if spending.hard_budget:
            return None, 0.0
        second = solve(replace(spending, budget=first.cost, tolerance=None))
    except OutOfTime:
        if not current_run().stopping:
            raise
        second = None
    return (None, 0.0) if second is None else (shift(first, second), second.cost)


def shift(first: Estimate, second: Estimate) -> np.ndarray:
    """The change in the values, less the share of it that noise accounts for, so that noise is not counted twice."""
    gaps, (one, other) = second.values - first.values, (part.deviations[:, :-2] for part in (first, second))
    # Group g of both plays the same replicate with the same seeds, so what they share cancels.
    noise = standard_error(other - one) if one.shape == other.shape else np.hypot(first.stderr, second.stderr)
    size = np.square(gaps).sum(axis=0)
    real = np.maximum(size - np.square(noise).sum(axis=0), 0)
    return gaps * np.sqrt(np.divide(real, size, out=np.zeros_like(size), where=size > 0))
