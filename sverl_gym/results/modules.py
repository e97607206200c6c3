"""Fitted networks as torch modules, for deployment."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sverl_gym.conditionals.network import Network
from sverl_gym.errors import InputError
from sverl_gym.results.regression import Regression
lazy from sverl_gym.features import Layout
lazy from sverl_gym.policy import is_sb3
lazy from sverl_gym.results.amortised import Amortised, assemble, placement
lazy from sverl_gym.results.filler import Filler


def _buffer(array: Any) -> Any:
    return None if array is None else nn.Buffer(torch.tensor(np.array(array)))


class RegressionModule(nn.Module):
    def __init__(self, regression: Regression) -> None:
        super().__init__()
        self.layers = nn.ParameterList(nn.Parameter(torch.tensor(layer), False) for layer in regression.layers)
        self.centre, self.scale = _buffer(regression.centre), _buffer(regression.scale)
        self.mean, self.spread = _buffer(regression.mean), _buffer(regression.spread)

    def forward(self, inputs: Tensor) -> Tensor:
        standard = ((inputs - self.centre) / self.scale).to(self.layers[0].dtype)
        return Network(list(self.layers))(standard) * self.spread + self.mean


class FillerModule(nn.Module):
    """From flattened observations `(..., n_columns)` to the same with their hidden entries filled in."""

    def __init__(self, filler: Filler) -> None:
        super().__init__()
        self.regression, hidden = RegressionModule(filler.regression), filler.hidden_columns
        self.kept, self.whole = _buffer(np.flatnonzero(~hidden)), _buffer(filler.whole)
        self.limits, self.order = _buffer(filler.limits), _buffer(hidden.argsort(kind="stable").argsort())

    def forward(self, observations: Tensor) -> Tensor:
        kept = observations[..., self.kept]
        guesses = self.regression(kept).clamp(self.limits[0], self.limits[1])
        guesses = torch.where(self.whole, guesses.round(), guesses).to(observations.dtype)
        return torch.cat([kept, guesses], -1)[..., self.order]


class AmortisedModule(nn.Module):
    """From observations to values. `outputs` are the agent's own, which spares asking it a second time.

    Without them it uses its own copy of an SB3 agent's network. Any other agent is called in Python.
    """

    def __init__(self, fast: Amortised) -> None:
        super().__init__()
        self.regression, self.base = RegressionModule(fast.regression), _buffer(fast.base)
        self.matrix = _buffer(placement(fast.varying, len(fast.feature_names)))
        self.columns, self.places, self.loadings = map(_buffer, fast.projection[:3] or [None] * 3)
        self.n_summaries = len(fast.projection[3]) if fast.projection else 0
        self.n_columns, self.scalar = len(fast.reader.owner), fast.output_names is None
        chooses = fast.agent_input and fast.kind == "policy" and fast.settings["action_space"] == "discrete"
        self.chooses = bool(chooses and np.isin(fast.inputs[:, -fast.errors.shape[2] :], (0, 1)).all())
        self.agent: Any = fast.agent_input and (_Sb3Outputs.of(fast) or _PythonOutputs(fast))

    def forward(self, observations: Tensor, outputs: Tensor | None = None) -> Tensor:
        inputs = rows = observations.reshape(-1, self.n_columns)
        if self.n_summaries:
            terms = rows[:, self.columns] * self.loadings
            inputs = terms.new_zeros(rows.shape[0], self.n_summaries).index_add(1, self.places, terms)
        own = None
        if self.agent is not None:
            own = (self.agent(rows) if outputs is None else outputs).reshape(rows.shape[0], -1).to(self.matrix.dtype)
            if self.chooses:  # so that logits or probabilities will do
                own = nn.functional.one_hot(own.argmax(1), own.shape[1]).to(own.dtype)
            inputs = torch.cat([inputs.to(own.dtype), own], 1)
        guesses = self.regression(inputs).reshape(rows.shape[0], self.matrix.shape[1], -1)
        values = assemble(torch, guesses, own, self.base, self.matrix)[:, :-2].float()
        return values[..., 0] if self.scalar else values


class _PythonOutputs:
    def __init__(self, fast: Amortised) -> None:
        self._fast = fast

    def __call__(self, rows: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            raise InputError("This agent cannot be put in a graph. Export module(observations, the agent's outputs).")
        layout = self._fast.reader.features.layout
        return torch.tensor(self._fast.ask(rows.numpy(force=True).astype(layout.dtype)), device=rows.device)


class _Sb3Outputs(nn.Module):
    """A deterministic SB3 agent's action, or its critic's values."""

    def __init__(self, policy: Any, kind: str, scale: float, layout: Layout) -> None:
        super().__init__()
        self.parts = [(leaf.key, leaf.columns.start, leaf.columns.stop, leaf.shape) for leaf in layout.leaves]
        self.policy, self.kind, self.scale = copy.deepcopy(policy).cpu().requires_grad_(False).eval(), kind, scale
        self.low, self.high = (_buffer(getattr(policy.action_space, side, None)) for side in ("low", "high"))

    @classmethod
    def of(cls, fast: Amortised) -> _Sb3Outputs | None:
        """The module, if it gives the outputs that the network learned with."""
        agent, given = vars(fast).get("_agent"), fast.agent_input
        if not (given and is_sb3(agent)):
            return None
        try:
            module = cls(getattr(agent, "policy", agent), fast.kind, given.scale, fast.reader.features.layout)
            outputs = module(torch.tensor(given.rows)).numpy().reshape(given.outputs.shape)
        except Exception:  # its observations or networks have another form
            return None
        return module if np.allclose(outputs, given.outputs, atol=1e-3 * np.abs(given.outputs).max()) else None

    def forward(self, rows: Tensor) -> Tensor:
        policy = self.policy
        parts = {key: rows[:, first:last].reshape(-1, *shape) for key, first, last, shape in self.parts}
        seen = parts.get("", parts)
        if self.kind != "policy":
            return self.scale * (policy.predict_values(seen) if self.kind == "value" else policy.q_net(seen))
        actions = policy._predict(seen, deterministic=True)
        if self.low is None:
            return nn.functional.one_hot(actions, int(policy.action_space.n))
        if policy.squash_output:
            return self.low + (actions + 1) / 2 * (self.high - self.low)
        return actions.clamp(self.low, self.high)
