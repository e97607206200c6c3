"""The options of `Explainer` and of `explain`, checked before any work is done."""

import difflib
import math
from collections.abc import Collection
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from sverl_gym.conditionals import check_choice
from sverl_gym.errors import InputError
from sverl_gym.shapley import ESTIMATORS

DEFAULT_TOLERANCE = 0.02


@dataclass(frozen=True)
class Options:
    """How the agent and env are modelled. See `Explainer`."""

    method: str
    conditional: Any
    n_states: int | None
    gamma: float
    horizon: int | None
    deterministic: bool
    seed: int
    progress: bool
    device: str

    def __post_init__(self) -> None:
        _choose("method", self.method, ("auto", "exact", "sampled"))
        check_choice(self.conditional)
        for name in ("n_states", "horizon"):
            object.__setattr__(self, name, read_count(name, getattr(self, name)))
        if isinstance(self.gamma, bool) or not isinstance(self.gamma, Real) or not 0 <= float(self.gamma) <= 1:
            raise InputError(f"gamma must be a number from 0 to 1; got {self.gamma!r}.")
        object.__setattr__(self, "gamma", float(self.gamma))
        for name in ("deterministic", "progress"):
            _choose(name, getattr(self, name), (True, False))


@dataclass(frozen=True)
class Question:
    """What is asked, and how much may be spent on it. See `Explainer.explain`."""

    kind: str
    scope: Any
    start: str
    estimator: str
    budget: int | None
    tolerance: float | None
    effects: bool

    @classmethod
    def read(
        cls,
        has_state: bool,
        *,
        kind: str = "performance",
        scope: str | int | None = None,
        start: str | None = None,
        estimator: str = "auto",
        budget: float | None = None,
        tolerance: float | None = DEFAULT_TOLERANCE,
        effects: bool = False,
    ) -> Question:
        _choose("kind", kind, ("performance", "policy", "value", "q"))
        _choose("estimator", estimator, ESTIMATORS)
        _choose("effects", effects, (True, False))
        if start is not None:
            _choose("start", start, ("occupancy", "initial"))
        if has_state and start == "initial":
            raise InputError(
                "start='initial' averages over the first states of episodes. Leave out either it or the state."
            )
        if scope is None:
            scope = "local" if has_state or kind != "performance" else "global"
        elif isinstance(scope, str):
            _choose("scope", scope, ("local", "global"), also=" or a number of steps")
        else:
            scope = read_count("scope", scope)
        if tolerance is not None and (not isinstance(tolerance, Real) or not 0 <= tolerance < math.inf):
            raise InputError(f"tolerance must be a share of the largest value, such as 0.02; got {tolerance!r}.")
        return cls(
            kind, scope, start or "occupancy", estimator, read_count("budget", budget), tolerance or None, effects
        )


def refuse_unknown(given: Collection[str], known: Collection[str], function: str) -> None:
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"Its options are {', '.join(sorted(known))}."
            raise UnknownOptionError(f"{function} has no option {name!r}. {hint}")


class UnknownOptionError(InputError, TypeError):
    """A misspelt keyword, which Python programs expect to be a TypeError."""


def _choose(name: str, value: Any, choices: tuple, also: str = "") -> None:
    if not isinstance(value, str | Integral) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}{also}; got {value!r}.")


def read_count(name: str, value: Any) -> int | None:
    """A whole number from 1 up, which people often write as 1e6."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Real) or not (float(value) >= 1 and float(value).is_integer()):
        raise InputError(f"{name} must be a whole number from 1 up; got {value!r}.")
    return int(float(value))
