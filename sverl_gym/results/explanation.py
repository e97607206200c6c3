"""Shapley values with their errors, and the ways to look at one part of them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
lazy import pandas
lazy import shap

from sverl_gym.errors import InputError
from sverl_gym.results import exchange, wording
from sverl_gym.results.base import Result
from sverl_gym.results.effects import Effects, Pair
from sverl_gym.results.storage import PACKED
from sverl_gym.results.summary import Summary, listing
from sverl_gym.results.uncertainty import LEVEL, critical_value, differs_from_zero
from sverl_gym.shapley.estimates import Estimate, standard_error

# Each estimated quantity: the fields of its value, its standard error and its deviations.
QUANTITIES = (
    ("values", "stderr", "deviations"),
    ("base_value", "base_stderr", "base_deviations"),
    ("full_value", "full_stderr", "full_deviations"),
)
_VALUES, _ERRORS, _DEVIATIONS = zip(*QUANTITIES, strict=True)
_PER_STATE = (*_VALUES, *_ERRORS, "model_shift", "action", "feature_values", "picture")
_ROUNDING = 1e-10
_KINDS = ("performance", "policy", "value", "q", "game")


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Explanation(Result, tag="Explanation"):
    """Each feature's share of the difference between seeing every feature and seeing none.

    `values` and `stderr` have the shape `(n_features,)`, or `(n_features, n_outputs)` for policy and q, and
    `values.sum(0) == full_value - base_value`. With many states they have one more leading axis, and `result[i]` is
    the explanation of one state.
    """

    values: np.ndarray
    stderr: np.ndarray
    base_value: float | np.ndarray
    """v(none): the outcome with every feature hidden."""
    full_value: float | np.ndarray
    """v(all): the outcome with every feature observed."""
    base_stderr: float | np.ndarray = 0.0
    full_stderr: float | np.ndarray = 0.0
    model_shift: float | np.ndarray = 0.0
    """How the values move under a second conditional, beyond what noise explains. Its size is `model_error`."""
    feature_names: tuple[str, ...]
    output_names: tuple[str, ...] | None = None
    method: str
    """One of "exact", "sampled" or "amortised"."""
    kind: str
    scope: str | int | None = None
    many: bool = False
    action: int | np.ndarray | None = None
    """For discrete actions, the index among the outputs of the action that the agent took."""
    outputs_chosen: tuple[str, ...] = ()
    """The name of the output that `for_action` chose, or the two names of a `contrast`."""
    feature_values: np.ndarray | None = None
    """Each feature's reading at the state, NaN for a group."""
    effects: Effects | None = None
    wider: Explanation | None = None
    """Where nothing rides on this one step: the explanation for the shortest blind stretch that does cost return."""
    at_states: Explanation | None = None
    """For a policy, value or q averaged over states, whose values cancel: the explanations of a sample of them."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    cost: Mapping[str, Any] = field(default_factory=dict)
    diagnostics: Mapping[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    cells: np.ndarray | None = field(default=None, metadata=PACKED)
    """`(H, W)` or, with channels, `(H, W, C)`: the feature of each cell of a board or pixel of an image."""
    picture: np.ndarray | None = field(default=None, metadata=PACKED)
    deviations: np.ndarray | None = field(default=None, metadata=PACKED)
    """`(g, *values.shape)`. Their root sum of squares is the standard error, also of any linear combination."""
    base_deviations: np.ndarray | None = field(default=None, metadata=PACKED)
    full_deviations: np.ndarray | None = field(default=None, metadata=PACKED)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.kind not in _KINDS or self.method not in ("exact", "sampled", "amortised"):
            raise InputError(f"An explanation cannot have kind={self.kind!r} and method={self.method!r}.")
        states = np.shape(self.values)[: self.many]
        outputs = () if self.output_names is None else (len(self.output_names),)
        features = (*states, len(self.feature_names))
        shapes = (features + outputs, states + outputs, states + outputs)
        for (value, error, deviations), shape in zip(QUANTITIES, shapes, strict=True):
            if np.ndim(getattr(self, error)) == 0:
                self._store(**{error: np.full(shape, getattr(self, error))})
            self._require(value, shape)
            self._require(error, shape)
            self._require(deviations, np.shape(getattr(self, deviations))[:1] + shape)
        if np.ndim(self.model_shift) == 0:
            self._store(model_shift=np.full(shapes[0], self.model_shift))
        self._require("model_shift", shapes[0])
        self._require("feature_values", features)
        self._require("action", states, int)
        if not all(
            0 <= one < len(self.output_names or ()) for one in np.ravel(self.action).tolist() if one is not None
        ):
            raise InputError(f"The action {self.action} is not an index into the outputs {self.output_names}.")
        if self.effects is not None:
            self._store(effects=Effects.shaped(self.effects, self.values.shape, int(self.many)))

    def _require(self, name: str, shape: tuple[int, ...], dtype: type = float) -> None:
        if (given := getattr(self, name)) is not None:
            array: np.ndarray = np.asarray(given, dtype)
            if array.shape != shape:
                raise InputError(
                    f"`{name}` has the shape {array.shape}, but the names of this result call for {shape}."
                )
            if array is not given:
                self._store(**{name: array})

    @classmethod
    def from_estimate(cls, estimate: Estimate, *, scalar: bool, **fields: Any) -> Explanation:
        """One state's explanation. With `scalar`, the estimate's only output loses its axis."""
        output = 0 if scalar else slice(None)
        rows: tuple[slice | int, ...] = (slice(None, -2), -2, -1)
        values = (estimate.values, estimate.base, estimate.full)
        sampled = len(estimate.deviations) > 0
        known: dict[str, Any] = {"method": "sampled" if sampled else "exact"}
        for (value, error, deviations), array, row in zip(QUANTITIES, values, rows, strict=True):
            spread = estimate.deviations[:, row, output]
            known |= {value: array[..., output], error: standard_error(spread), deviations: spread if sampled else None}
        if scalar:
            fields |= {"output_names": None, "action": None}
        elif fields.get("output_names") is None:
            fields["output_names"] = [f"output_{index}" for index in range(len(estimate.base))]
        return cls(**known | fields)

    @classmethod
    def stack(cls, explanations: Sequence[Explanation], **fields: Any) -> Explanation:
        """Explanations of one question at several states, as one. Settings, cost and diagnostics are the first's."""
        questions = {(e.kind, e.scope, e.feature_names, e.output_names, e.many) for e in explanations}
        if len(questions) != 1 or explanations[0].many:
            raise InputError("To stack, pass one or more single-state explanations of the same kind, scope and names.")
        stacked: dict[str, Any] = {}
        for name in _PER_STATE:
            parts = [getattr(one, name) for one in explanations]
            stacked[name] = None if any(part is None for part in parts) else np.stack(parts)
        for quantity in QUANTITIES:
            stacked[quantity[2]] = _stack_deviations(explanations, *quantity)
        effects = [one.effects for one in explanations if one.effects is not None]
        stacked["effects"] = Effects.stack(effects) if len(effects) == len(explanations) else None
        stacked["wider"] = stacked["at_states"] = None
        stacked["notes"] = tuple(dict.fromkeys(note for one in explanations for note in one.notes))
        stacked["method"] = "exact" if all(one.method == "exact" for one in explanations) else "sampled"
        return replace(explanations[0], many=True, **stacked | fields)

    def __len__(self) -> int:
        if not self.many:
            raise TypeError("This explanation is of one state. For its numbers, use `.values`.")
        return len(self.values)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: Any) -> Explanation:
        """The explanation of one of many states, or of a slice or list of them."""
        index = np.arange(len(self))[index]
        picked = {name: array[index] for name, array in self._present(_PER_STATE).items()}
        picked |= {name: array[:, index] for name, array in self._present(_DEVIATIONS).items()}
        effects = self.effects and self.effects.map(lambda array: array[index])
        return replace(self, many=np.ndim(index) > 0, effects=effects, **picked)

    def for_action(self, action: str | int | None = None) -> Explanation:
        """The scalar explanation of one action or action dimension. By default, of the action taken."""
        if action is None and self.action is not None:
            index = np.asarray(self.action)
        else:
            index = np.asarray(self._output_index(action))
        name = wording.ACTION_TAKEN if index.ndim else (self.output_names or ())[index]

        def pick(array: np.ndarray, state_axis: int = 0) -> np.ndarray:
            shape = [1] * array.ndim
            shape[state_axis] = index.size
            return np.take_along_axis(array, index.reshape(shape), axis=-1)[..., 0]

        picked: dict[str, Any] = {
            name: pick(array) for name, array in self._present((*_VALUES, *_ERRORS, "model_shift")).items()
        }
        picked |= {name: pick(array, 1) for name, array in self._present(_DEVIATIONS).items()}
        effects = self.effects and self.effects.map(pick)
        picked["at_states"] = self.at_states and self.at_states.for_action(int(index))
        return replace(self, output_names=None, action=None, outputs_chosen=(name,), effects=effects, **picked)

    def contrast(self, action: str | int, other: str | int) -> Explanation:
        """Why `action` rather than `other`: the difference of their values, with that difference's own errors."""
        first, second = self.for_action(action), self.for_action(other)
        difference = {
            name: array - getattr(second, name) for name, array in first._present((*_VALUES, "model_shift")).items()
        }
        for _, error, deviations in QUANTITIES:
            if getattr(self, deviations) is not None:
                difference[deviations] = getattr(first, deviations) - getattr(second, deviations)
                difference[error] = standard_error(difference[deviations])
            elif np.any(getattr(self, error)):
                raise InputError(f"This explanation lacks `{deviations}`, which the errors of a contrast need.")
        difference["at_states"] = self.at_states and self.at_states.contrast(action, other)
        return replace(first, outputs_chosen=first.outputs_chosen + second.outputs_chosen, effects=None, **difference)

    def focused(self) -> Explanation:
        """What is printed and plotted: the action taken or the only output if there is one, else all outputs.

        Rounding errors are set to zero, so that a plot of nothing does not blow them up.
        """
        result = self._narrowed()
        return replace(result, values=np.where(np.abs(result.values) < self._rounding(), 0.0, result.values))

    @property
    def model_error(self) -> np.ndarray:
        """How far the conditional may have moved each value, as measured on this problem. It is 0 in exact mode."""
        return np.abs(self.model_shift)

    @property
    def error(self) -> np.ndarray:
        """`stderr` and `model_error` together."""
        return np.hypot(self.stderr, self.model_error)

    @property
    def degrees_of_freedom(self) -> float:
        """How well the standard errors themselves are known, for Student's t."""
        groups = 0 if self.deviations is None else len(self.deviations)
        return groups - 1 if groups > 1 else math.inf

    def interval(self, level: float = LEVEL) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper ends of each value's confidence interval, under both errors."""
        reach = critical_value(level, self.degrees_of_freedom) * self.error
        return self.values - reach, self.values + reach

    def significant(self) -> np.ndarray:
        """Which values differ from zero under both errors, with a 5% chance of any false alarm among them all."""
        return self._differs(self.values, self.error)

    def pairs(self) -> list[Pair]:
        """Every pair of features with its interaction, largest first. Needs `explain(..., effects=True)`."""
        shown = self.focused()
        if shown.effects is None or shown.effects.interactions is None or shown.effects.interactions_stderr is None:
            raise InputError("This explanation has no interactions. Ask for them with explain(..., effects=True).")
        if shown.values.ndim > 1:
            raise InputError("Pairs are listed for one state and output. Choose with result[i] or .for_action(name).")
        first, second = np.triu_indices(len(self.feature_names), 1)
        values, stderr = shown.effects.interactions[first, second], shown.effects.interactions_stderr[first, second]
        # Two features that both push a prediction down stand in for each other when their interaction is positive.
        downward = (shown.values[first] + shown.values[second] < 0) & (self.kind not in ("performance", "game"))
        relations = np.where((values > 0) != downward, "complementary", "redundant")
        relations[~shown._differs(values, stderr)] = "unclear"
        names = self.feature_names
        return [
            Pair(names[first[i]], names[second[i]], float(values[i]), float(stderr[i]), str(relations[i]))
            for i in np.argsort(-np.abs(values), kind="stable")
        ]

    def summary(self) -> Summary:
        return wording.describe(self)

    def to_frame(self) -> pandas.DataFrame:
        """A table with a row for each value, indexed by state (if many), feature and output (if several)."""
        return exchange.to_frame(self)

    def to_shap(self) -> shap.Explanation:
        """The same values for shap's plots. Of discrete actions, the one taken; choose another with `for_action`."""
        return exchange.to_shap(self._narrowed())

    def _differs(self, values: np.ndarray, stderr: np.ndarray) -> np.ndarray:
        return differs_from_zero(values, stderr, rounding=self._rounding(), freedom=self.degrees_of_freedom)

    def _rounding(self) -> float:
        """The size under which a value is only the rounding error of the game's outcomes."""
        return _ROUNDING * max(np.nan_to_num(np.abs(getattr(self, name)), posinf=0).max(initial=0) for name in _VALUES)

    def _narrowed(self) -> Explanation:
        return self.for_action() if self.action is not None or len(self.output_names or ()) == 1 else self

    def _present(self, names: Sequence[str]) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def _output_index(self, action: str | int | None) -> int:
        names = self.output_names
        if names is None:
            raise InputError('This explanation has one output. Actions are explained by kind="policy" or kind="q".')
        if action is None and len(names) == 1:
            return 0
        if isinstance(action, str) and action in names:
            return names.index(action)
        if isinstance(action, int | np.integer) and 0 <= action < len(names):
            return int(action)
        raise InputError(
            f"There is no action {action!r}. Pass an index under {len(names)}, or one of {listing(names)}."
        )


def _stack_deviations(explanations: Sequence[Explanation], value: str, error: str, name: str) -> np.ndarray | None:
    """`(g, n_states, ...)`, padded with zeros where a state has fewer groups or none."""
    parts = {index: getattr(one, name) for index, one in enumerate(explanations) if getattr(one, name) is not None}
    if not parts or any(np.any(getattr(one, error)) for i, one in enumerate(explanations) if i not in parts):
        return None
    shape = np.shape(getattr(explanations[0], value))
    stacked = np.zeros((max(map(len, parts.values())), len(explanations), *shape))
    for index, part in parts.items():
        stacked[: len(part), index] = part
    return stacked
