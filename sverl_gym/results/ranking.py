"""Features in order of size, with the small ones folded into one row, for tables and plots alike."""

from dataclasses import dataclass

import numpy as np

from sverl_gym.errors import InputError
from sverl_gym.shapley.estimates import standard_error
lazy from sverl_gym.results.explanation import Explanation


@dataclass(frozen=True)
class Ranking:
    """Rows, largest first. If there are more rows than `features`, the last is the sum of all other features."""

    features: np.ndarray
    names: list[str]
    values: np.ndarray
    """`(rows,)` or `(rows, n_outputs)`. Over many states, the mean of the absolute values."""
    stderr: np.ndarray
    """NaN for a sum whose error the explanation does not tell."""
    model_error: np.ndarray

    @property
    def error(self) -> np.ndarray:
        return np.hypot(self.stderr, self.model_error)


def rank(result: Explanation, top: int) -> Ranking:
    """At most `top` rows for the explanation's features."""
    if not isinstance(top, int | np.integer) or top < 2:
        raise InputError(f"top={top!r} is not a number of rows. Pass a whole number from 2 up.")
    values, stderr, deviations = result.values, result.stderr, result.deviations
    shift = np.asarray(result.model_shift)
    if result.many:
        shift = (np.abs(values + shift) - np.abs(values)).mean(axis=0)
        deviations = None if deviations is None else (np.sign(values) * deviations).mean(axis=1)
        values, stderr = np.abs(values).mean(axis=0), _error(deviations, stderr.sum(axis=0))
    order = np.argsort(-np.abs(values).reshape(len(values), -1).sum(axis=1), kind="stable")
    shown, rest = np.split(order, [len(order) if len(order) <= top else top - 1])
    names = [result.feature_names[index] for index in shown]
    if not len(rest):
        return Ranking(shown, names, values[shown], stderr[shown], np.abs(shift[shown]))
    rest_error = _error(None if deviations is None else deviations[:, rest].sum(axis=1), stderr[rest].sum(axis=0))
    return Ranking(
        shown,
        [*names, f"{len(rest)} other features"],
        np.concatenate([values[shown], [values[rest].sum(axis=0)]]),
        np.concatenate([stderr[shown], [rest_error]]),
        np.abs(np.concatenate([shift[shown], [shift[rest].sum(axis=0)]])),
    )


def _error(deviations: np.ndarray | None, bound: np.ndarray) -> np.ndarray:
    return np.where(bound == 0, 0.0, np.nan) if deviations is None else standard_error(deviations)
