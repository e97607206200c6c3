"""From standard errors to intervals, and to verdicts on what differs from zero."""

import math

import numpy as np
lazy from scipy.special import ndtri, stdtrit

from sverl_gym.errors import InputError
from sverl_gym.shapley.design import student_factor

LEVEL = 0.95


def critical_value(level: float = LEVEL, freedom: float = math.inf) -> float:
    """How many standard errors a two-sided interval reaches out, by Student's t."""
    if not 0 < level < 1:
        raise InputError(f"level={level!r} is not between 0 and 1. For a 95% interval, pass level=0.95.")
    quantile = (1 + level) / 2
    if math.isinf(freedom):
        return float(ndtri(quantile))
    # The estimators have already widened the errors to the standard deviation of Student's t.
    return float(stdtrit(freedom, quantile)) / student_factor(int(freedom))


def differs_from_zero(values: np.ndarray, stderr: np.ndarray, *, rounding: float, freedom: float) -> np.ndarray:
    """Which values differ from zero, with a 5% chance of any false alarm among them all (Bonferroni)."""
    comparisons = max(1, int(np.count_nonzero(stderr)))
    reach = critical_value(1 - (1 - LEVEL) / comparisons, freedom)
    return np.abs(values) > np.maximum(reach * stderr, rounding)
