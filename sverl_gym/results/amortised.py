"""A network that has learned an explanation, and gives it for any state in microseconds."""

import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
lazy from torch import nn

from sverl_gym.errors import InputError
from sverl_gym.results import wording
from sverl_gym.results.base import Result
from sverl_gym.results.explanation import Explanation
from sverl_gym.results.frozen import Frozen
from sverl_gym.results.reader import Reader
from sverl_gym.results.regression import Regression
from sverl_gym.results.spaces import SavedSpace
from sverl_gym.results.storage import PACKED
from sverl_gym.results.summary import NumberFormat, Summary, Table, count
lazy from sverl_gym.conditionals.fitted import nearest_distances
lazy from sverl_gym.conditionals.neighbours import Summary as Projection
lazy from sverl_gym.features import Actions, read_state
lazy from sverl_gym.games.targets import AgentTarget, actions_taken
lazy from sverl_gym.policy import Policy, policies
lazy from sverl_gym.results.modules import AmortisedModule
lazy from sverl_gym.rollouts.acting import View

OUTSIDE = (
    "This state is unlike those that the network learned from, so its values may be far off, whatever the errors say. "
    "Explain it directly."
)


@dataclass(frozen=True, eq=False)
class AgentInput(Frozen):
    """How the agent's own output is had. The network takes it as an input, and it is v(all)."""

    actions: SavedSpace
    deterministic: bool
    scale: float
    rows: np.ndarray = field(metadata=PACKED)
    outputs: np.ndarray = field(metadata=PACKED)
    """The agent's outputs at `rows`, by which it is recognised."""


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Amortised(Result, tag="Amortised"):
    """Call it on observations for their values, shaped as those of `explain_many`. `Explainer.amortise` makes it."""

    error: float
    """On held-out episodes, the norm of its error over the norm of the direct values, with their noise taken out."""
    kind: str
    scope: str | int | None
    output_names: tuple[str, ...] | None
    reader: Reader
    regression: Regression
    """To the varying features' values less their mean, the sum of the values, and v(all)."""
    varying: tuple[int, ...]
    base: np.ndarray | None = None
    """v(none), where it is the same at every state."""
    agent_input: AgentInput | None = None
    projection: tuple[np.ndarray, ...] = field(default=(), metadata=PACKED)
    """For wide observations, the sparse map to the few numbers of each feature that the network sees."""
    errors: np.ndarray = field(metadata=PACKED)
    """`(2, n_features + 2, k)`: the typical size of its own error and of the conditional's, with the two ends last."""
    inputs: np.ndarray = field(metadata=PACKED)
    """The network's inputs at a sample of the states that it learned from."""
    readings: np.ndarray = field(metadata=PACKED)
    reach: float
    """The squared distance from those states within which 99% of held-out ones lie."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    cost: Mapping[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    _policy: ClassVar[Any] = None

    @property
    def feature_names(self) -> tuple[str, ...]:
        return self.reader.names

    def __call__(self, observations: Any) -> np.ndarray:
        """The values at a batch of observations. One observation alone gives them without the leading axis."""
        rows, single = self.reader.read(observations)
        values = self.table(self.encode(rows))[:, :-2]
        values = values[..., 0] if self.output_names is None else values
        return values[0] if single else values

    def outside(self, observations: Any) -> np.ndarray:
        """Whether each observation is unlike those that the network learned from."""
        rows, single = self.reader.read(observations)
        flags = self.distances(self.encode(rows)) > self.reach
        return flags[0] if single else flags

    def explain(self, observation: Any) -> Explanation:
        """The values at one observation, with the network's held-out error as their `stderr`."""
        features, began = self.reader.features, time.perf_counter()
        row = read_state(features.layout, getattr(observation, "observation", observation), features)
        inputs, output = self.encode(row[None]), 0 if self.output_names is None else slice(None)
        table, (own, model) = self.table(inputs)[0][:, output], self.errors[..., output]
        outside = bool(self.distances(inputs)[0] > self.reach)
        chooses = self.kind == "policy" and self.settings["action_space"] == "discrete"
        return Explanation(
            values=table[:-2],
            stderr=own[:-2],
            model_shift=model[:-2],
            base_value=table[-2],
            full_value=table[-1],
            base_stderr=own[-2],
            full_stderr=own[-1],
            feature_names=self.feature_names,
            output_names=self.output_names,
            method="amortised",
            kind=self.kind,
            scope=self.scope,
            action=int(table[-1].argmax()) if chooses else None,
            feature_values=features.values(self.reader.sensed(row)),
            cells=features.cells,
            picture=features.picture(row),
            settings=self.settings,
            cost={"seconds": time.perf_counter() - began},
            diagnostics={"relative_error": self.error, "outside": outside},
            notes=(OUTSIDE,) * outside,
        )

    def to_torch(self) -> nn.Module:
        """A module from flattened observations `(m, n_columns)` to the values. It holds copies of the weights."""
        return AmortisedModule(self)

    @classmethod
    def load(cls, path: str | os.PathLike[str], agent: Any = None) -> Self:
        """Open a saved network, for the agent that it explains. Another agent is refused."""
        fast = super().load(path)
        if not (given := fast.agent_input):
            return fast
        if agent is None:
            raise InputError("This network reads the agent's own output. Use Amortised.load(path, agent).")
        layout, actions = fast.reader.features.layout, Actions(given.actions.build())
        declared = (getattr(agent, "observation_space", layout.space), actions.space)
        for policy in policies(agent, layout, actions, deterministic=given.deterministic, declared=declared):
            outputs, slack = fast.for_agent(policy, agent).ask(given.rows), 1e-3 * np.abs(given.outputs).max()
            if (np.abs(outputs - given.outputs) <= slack).all(axis=1).mean() > 0.98:  # rounding can break a near tie
                return fast
        raise InputError(
            f"{path} explains another agent (a {fast.settings['agent']}): this one answers differently on the same "
            "states. Pass the original agent, or amortise again."
        )

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {name: vars(self).get(name) for name in ("_policy", "_agent")}

    def for_agent(self, policy: Policy, agent: Any) -> Self:
        vars(self).update(_policy=policy, _agent=agent)
        return self

    def ask(self, rows: np.ndarray) -> np.ndarray:
        """The agent's own outputs."""
        assert self.agent_input
        if self._policy is None:
            raise InputError("This network reads the agent's own output. Open it with Amortised.load(path, agent).")
        target, view = AgentTarget(self._policy, self.kind, self.agent_input.scale), View(rows)
        return target(0, view, actions_taken(target, view))

    def encode(self, rows: np.ndarray) -> np.ndarray:
        """The network's inputs."""
        seen = self._project(rows) if self.projection else rows
        return np.concatenate([seen, self.ask(rows)], axis=1, dtype=float) if self.agent_input else seen

    def table(self, inputs: np.ndarray) -> np.ndarray:
        """`(m, n_features + 2, k)`: the values, v(none) and v(all)."""
        k = self.errors.shape[2]
        outputs = self.regression(inputs).reshape(len(inputs), len(self.varying) + 2, k)
        return assemble(np, outputs, inputs[:, -k:] if self.agent_input else None, self.base, self._placement)

    def distances(self, inputs: np.ndarray) -> np.ndarray:
        """Squared, to the nearest state learned from. A reading that never varied and now does is infinitely far."""
        width, model = self._trained_on.shape[1], self.regression
        moved = (~np.isclose(inputs, model.centre) & np.isinf(model.scale))[:, :width].any(axis=1)
        points = model.standardised(inputs)[:, :width].astype(float)
        return np.where(moved, np.inf, nearest_distances(points, self._trained_on))

    def summary(self) -> Summary:
        sizes = np.abs(self.table(self.inputs)[:, :-2]).mean(axis=(0, 2))
        order, write = np.argsort(-sizes, kind="stable")[: wording.MOST_ROWS], NumberFormat(sizes, digits=3)
        learned = f"{self.settings['labels']} values at {count(self.cost['states'], 'state')}"
        measured = f"its relative error is {self.error:.3g}" if np.isfinite(self.error) else "its error is unknown"
        return Summary(
            f"A network for the {self.kind} values of {self.settings['agent']} on {self.settings['env']}",
            [
                f"It learned from {learned}, in {self.cost['seconds']:.1f} s. On held-out episodes, {measured}.",
                Table(("feature", "mean |value|"), [(self.feature_names[i], write(sizes[i])) for i in order]),
            ],
            [("Note", note) for note in self.notes],
        )

    @cached_property
    def _trained_on(self) -> np.ndarray:
        """The states learned from, standardised and without the agent's outputs."""
        width = self.inputs.shape[1] - self.errors.shape[2] * bool(self.agent_input)
        return self.regression.standardised(self.inputs)[:, :width].astype(float)

    @cached_property
    def _project(self) -> Projection:
        return Projection(*self.projection)

    @cached_property
    def _placement(self) -> np.ndarray:
        return placement(self.varying, len(self.feature_names))


def placement(varying: tuple[int, ...], n_features: int) -> np.ndarray:
    """The linear map from the network's rows to the values, v(none) and v(all). The values then add up exactly."""
    count, matrix = len(varying), np.zeros((n_features + 2, len(varying) + 2))
    matrix[list(varying), :-1] = np.eye(count, count + 1) + np.append(np.full(count, -1), 1) / max(count, 1)
    matrix[-2:, -2:] = [[-bool(count), 1], [0, 1]]
    return matrix


def assemble(arrays: Any, outputs: Any, own: Any, base: Any, matrix: Any) -> Any:
    """The table, with what is known exactly in place of the network's guess. `arrays` is NumPy or torch."""
    if own is not None:
        total = outputs[:, -2] if base is None else own - base
        outputs = arrays.concatenate([outputs[:, :-2], total[:, None], own[:, None]], 1)
    return matrix @ outputs
