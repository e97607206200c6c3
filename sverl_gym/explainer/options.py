"""The options of `Explainer` and of `explain`, checked before any work is done."""

import difflib
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal, TypedDict

from sverl_gym.conditionals import Trainable, check_choice
from sverl_gym.errors import InputError
from sverl_gym.randomness import resolve_seed
from sverl_gym.shapley import ESTIMATORS

DEFAULT_TOLERANCE = 0.02
DEFAULT_SECONDS = 300.0

type Kind = Literal["performance", "policy", "value", "q"]


class TimeOptions(TypedDict, total=False):
    max_seconds: float | None
    """The most time for a call, fitting included. The answer so far then comes back. None is no limit."""


class MachineOptions(TimeOptions, total=False):
    """Where the work runs. A saved explainer holds none of these."""

    n_jobs: int | None
    """joblib workers. By default those of `joblib.parallel_config`, or else all cores, once that pays."""
    max_envs: int | None
    """The most envs open at once, for simulators that are heavy or can exist only once."""
    progress: bool
    """Whether long work shows a bar."""
    device: str
    """Where torch networks run and are trained."""


class ExplainerOptions(MachineOptions, total=False):
    method: Literal["auto", "exact", "sampled"]
    """By default exact, where a checked model exists and is affordable."""
    conditional: Literal["auto", "empirical", "mixture", "neighbours", "vae", "surrogate", "marginal"] | Trainable
    """How hidden features are filled in."""
    features: Sequence[str] | Mapping[str, Any] | Literal["keys", "rows"] | None
    """Names for the features, or groups of them."""
    states: Any
    """Logged observations to use as the visited states."""
    n_states: int | None
    """How many visited states to collect."""
    gamma: float
    """The discount in a return."""
    horizon: int | None
    """The most steps counted in a return. The env's time limit applies in any case."""
    deterministic: bool
    """Which of an SB3 agent's two policies is explained."""
    seed: int | None
    """The same seed gives the same numbers, at any `n_jobs`. By default a fresh one is drawn and recorded."""


class QuestionOptions(TimeOptions, total=False):
    kind: Kind
    """What is shared out: the return, the action, or the critic's value of the state or of each action."""
    scope: Literal["local", "global"] | int | None
    """Where features are hidden: at this state, everywhere, or for the first k steps."""
    start: Literal["occupancy", "initial"] | None
    """Without a state, which states to average over."""
    estimator: Literal["auto", "enumerate", "permutation", "template", "regression", "kernel"]
    budget: float | None
    """The most env steps in rollouts or, for the other kinds, the most evaluations. It is for each state."""
    tolerance: float | None
    """Stop at this standard error, as a share of the largest value. 0 spends the whole budget."""
    effects: bool
    """Also measure the loss from hiding each feature alone, the gain from seeing it alone, and pairs' interactions."""


class AllOptions(ExplainerOptions, QuestionOptions, total=False):
    pass


@dataclass(frozen=True)
class Options:
    """`ExplainerOptions`, checked and with their defaults."""

    seed: int
    method: str = "auto"
    conditional: Any = "auto"
    features: Any = None
    states: Any = None
    n_states: int | None = None
    gamma: float = 1.0
    horizon: int | None = None
    deterministic: bool = True
    n_jobs: int | None = None
    max_envs: int | None = None
    max_seconds: float | None = DEFAULT_SECONDS
    progress: bool = True
    device: str = "cpu"

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> Options:
        refuse_unknown(given, ExplainerOptions, "Explainer")
        return cls(**{**given, "seed": resolve_seed(given.get("seed")), "device": str(given.get("device", "cpu"))})

    def seconds(self, given: Mapping[str, Any]) -> float | None:
        """The time limit of a call with these options."""
        seconds = given.get("max_seconds", self.max_seconds)
        if seconds is not None and (
            isinstance(seconds, bool) or not isinstance(seconds, Real) or not float(seconds) > 0
        ):
            raise InputError(f"max_seconds must be a number of seconds above 0, or None for no limit; got {seconds!r}.")
        return None if seconds is None else float(seconds)

    def __post_init__(self) -> None:
        choose("method", self.method, ("auto", "exact", "sampled"))
        check_choice(self.conditional)
        self.seconds({})
        for name in ("n_states", "horizon", "max_envs"):
            object.__setattr__(self, name, read_count(name, getattr(self, name)))
        if isinstance(self.gamma, bool) or not isinstance(self.gamma, Real) or not 0 <= float(self.gamma) <= 1:
            raise InputError(f"gamma must be a number from 0 to 1; got {self.gamma!r}.")
        object.__setattr__(self, "gamma", float(self.gamma))
        for name in ("deterministic", "progress"):
            choose(name, getattr(self, name), (True, False))


@dataclass(frozen=True)
class Question:
    """`QuestionOptions`, checked and with their defaults."""

    kind: str
    scope: Any
    start: str
    estimator: str
    budget: int | None
    tolerance: float | None
    effects: bool
    effort: float = 1.0
    """The share of the default budget that it gets."""
    horizon: int | None = None
    """In place of the explainer's."""
    patience: float = 1.0
    """The share of its budget at which it gives up, if no value stands out from its error."""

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
        max_seconds: object = None,
    ) -> Question:
        choose("kind", kind, ("performance", "policy", "value", "q"))
        choose("estimator", estimator, ESTIMATORS)
        choose("effects", effects, (True, False))
        if start is not None:
            choose("start", start, ("occupancy", "initial"))
        if has_state and start == "initial":
            raise InputError(
                "start='initial' averages over the first states of episodes. Leave out either it or the state."
            )
        if scope is None:
            scope = "local" if has_state or kind != "performance" else "global"
        elif isinstance(scope, str):
            choose("scope", scope, ("local", "global"), also=" or a number of steps")
        else:
            scope = read_count("scope", scope)
        if tolerance is not None and (not isinstance(tolerance, Real) or not 0 <= tolerance < math.inf):
            raise InputError(f"tolerance must be a share of the largest value, such as 0.02; got {tolerance!r}.")
        return cls(
            kind, scope, start or "occupancy", estimator, read_count("budget", budget), tolerance or None, effects
        )


def refuse_unknown(given: Collection[str], options: Any, function: str) -> None:
    known = options.__optional_keys__
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"Its options are {', '.join(sorted(known))}."
            raise UnknownOptionError(f"{function} has no option {name!r}. {hint}")


class UnknownOptionError(InputError, TypeError):
    """A misspelt keyword, which Python programs expect to be a TypeError."""


def choose(name: str, value: Any, choices: tuple, also: str = "") -> None:
    if not isinstance(value, str | Integral) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}{also}; got {value!r}.")


def read_count(name: str, value: Any) -> int | None:
    """A whole number from 1 up, which people often write as 1e6."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Real) or not (float(value) >= 1 and float(value).is_integer()):
        raise InputError(f"{name} must be a whole number from 1 up; got {value!r}.")
    return int(float(value))
