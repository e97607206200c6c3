"""Local SVERL-P (Equation 10) from excursions that all coalitions share.

Features are hidden only at the explained state, so what happens between two visits to it depends on the action taken
there and not on the coalition. A return that diverges is NaN here, and `require_finite` turns that into an error.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sverl_gym.errors import EndlessError

MOST_EXPECTED_STEPS = 1e10
"""A loop that takes longer than this to leave counts as endless: rounding would decide its return."""

_CELLS_PER_BATCH = 2**21


@dataclass(frozen=True)
class Excursions:
    """What follows each first action at the explained state, under the agent's own policy, until it comes back."""

    rewards: np.ndarray
    """`(A, T)`: the expected undiscounted reward at step t, counting only the paths that have not yet come back."""
    returns: np.ndarray
    """`(A, T)`: the probability of first coming back after t + 1 steps."""


def local_returns(probs: np.ndarray, excursions: Excursions, gamma: float, horizon: int | None) -> np.ndarray:
    """The expected return `(m,)` of acting by each row of `probs` `(m, A)` on every visit to the explained state."""
    discounts = gamma ** np.arange(excursions.rewards[:, :horizon].shape[1])
    rewards = excursions.rewards[:, :horizon] * discounts
    returns = excursions.returns[:, :horizon] * discounts * gamma
    if not returns.any():
        return probs @ rewards.sum(1)
    if horizon is None:
        return unlimited_returns(probs, rewards.sum(1), np.abs(rewards).sum(1), returns.sum(1))

    span = np.flatnonzero(returns.any(0))[-1] + 1
    # An excursion that starts at step t has horizon - t steps in which to earn.
    earned = rewards.cumsum(1)[:, np.minimum(np.arange(horizon)[::-1], rewards.shape[1] - 1)]
    batches = np.array_split(probs, 1 + len(probs) * horizon // _CELLS_PER_BATCH)
    return np.concatenate([(_visits(p @ returns[:, :span], horizon) * (p @ earned)).sum(1) for p in batches])


def unlimited_returns(probs: np.ndarray, gains: np.ndarray, stakes: np.ndarray, returns: np.ndarray) -> np.ndarray:
    """`local_returns` without a horizon: a geometric series of excursions.

    The last three are `(A,)`, discounted and summed over an excursion: its rewards, their absolute values, and the
    probability of coming back. An endless loop is worth 0 if it pays nothing, and diverges otherwise.
    """
    leaving = 1 - probs @ returns
    endless = leaving < 1 / MOST_EXPECTED_STEPS
    values = expectation(probs, gains) / np.where(endless, 1, leaving)
    values[endless] = np.where(expectation(probs[endless], stakes) == 0, 0, np.nan)
    return values


def expectation(probs: np.ndarray, values: np.ndarray) -> np.ndarray:
    """`probs @ values`, in which a value that diverges spoils only the rows that give it some probability."""
    diverges = np.isnan(values)
    if not diverges.any():
        return probs @ values
    return np.where(probs @ diverges > 0, np.nan, probs @ np.where(diverges, 0, values))


def require_finite(returns: np.ndarray, coalitions: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """`returns`, with one row for each coalition, or an error that names a coalition whose return diverges."""
    if np.isfinite(returns).all():
        return returns
    coalition = coalitions[np.argwhere(~np.isfinite(returns))[0, 0]]
    observed = ", ".join(name for name, seen in zip(names, coalition, strict=True) if seen) or "no feature"
    hidden = ", ".join(name for name, seen in zip(names, coalition, strict=True) if not seen) or "nothing"
    raise EndlessError(
        f"The return diverges for the coalition that observes {observed} (and hides {hidden}): the agent can loop "
        "for ever while its rewards add up. Pass gamma below 1, or a horizon."
    )


def _visits(returns: np.ndarray, horizon: int) -> np.ndarray:
    """The renewal equation: the discounted probability `(m, horizon)` of standing at the state at each step."""
    span = returns.shape[1]
    latest_last = returns[:, ::-1].copy()
    visits = np.zeros((len(returns), span - 1 + horizon))
    visits[:, span - 1] = 1
    windows = np.lib.stride_tricks.sliding_window_view(visits, span, axis=1).swapaxes(0, 1)
    for window, following in zip(windows, visits.T[span:], strict=False):
        following[:] = np.vecdot(window, latest_last)
    return visits[:, span - 1 :]
