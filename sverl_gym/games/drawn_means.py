"""Conditional means from drawn states. The rows of a stream draw with the same random numbers."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from sverl_gym.conditionals import Assigned, Marginal
from sverl_gym.features import Features
from sverl_gym.games.targets import Target, actions_taken, at_true_state, legality_weights, mean_over_draws
from sverl_gym.randomness import SharedGenerator
from sverl_gym.rollouts.acting import View, act_masked, choice_places, expected
from sverl_gym.rollouts.masking import fill_in
from sverl_gym.rollouts.starts import Visited
from sverl_gym.shapley import Request

_NUMBERS_PER_PASS = 2**18


def takes_turns(model: Any, states: View) -> bool:
    """Whether stream j is given the j-th of the conditional's states, shuffled: more even than drawing them."""
    return isinstance(model, Marginal) and states.legal is None


@dataclass(frozen=True)
class DrawnMeans:
    features: Features
    states: View | Visited
    draws: int

    def __call__(self, target: Target, model: Any, request: Request) -> np.ndarray:
        """`(m, n_states, k)`, worked out in passes of a bounded size."""
        streams, rng, states = request.streams, np.random.default_rng(request.seed), self.states
        if isinstance(states, View):
            which = np.broadcast_to(np.arange(len(states)), (len(streams), len(states)))
        else:
            states, which = states.view(target.policy, request.replicate, int(streams.max()) + 1, rng), streams[:, None]
        sampler = _Sampler(target, model, request.replicate, states, self.draws, rng)
        means = None
        for rows, columns in self._passes(streams, which.shape[1]):
            part = sampler.means(which[rows, columns], self.features.expand(request.coalitions[rows]), streams[rows])
            means = np.empty((*which.shape, part.shape[-1])) if means is None else means
            means[rows, columns] = part
        assert means is not None
        return means

    def _passes(self, streams: np.ndarray, n_states: int) -> Iterator[tuple[np.ndarray, slice]]:
        """Whole streams, with as many of the states as fit beside them."""
        most = max(_NUMBERS_PER_PASS // self.features.layout.n_columns // self.draws, 1)
        order = np.argsort(streams, kind="stable")
        cuts = np.unique(streams[order].searchsorted(streams[order[most::most]]))
        for rows in np.split(order, cuts[cuts > 0]):
            step = max(most // len(rows), 1)
            yield from ((rows, slice(first, first + step)) for first in range(0, n_states, step))


class _Sampler:
    def __init__(
        self, target: Target, model: Any, replicate: int, states: View, draws: int, rng: np.random.Generator
    ) -> None:
        self.target, self.model, self.replicate, self.states, self.draws = target, model, replicate, states, draws
        self.turns = rng.permutation(len(model.states)) if takes_turns(model, states) else None
        self.source, self.taken = rng.bit_generator, actions_taken(target, states)

    def means(self, which: np.ndarray, observed: np.ndarray, streams: np.ndarray) -> np.ndarray:
        """`(m, s, k)` at the states `which` `(m, s)`, each row with its own observed columns and stream."""
        target, states, each = self.target, self.states, which.shape[1] * self.draws
        index, observed = which.repeat(self.draws), observed.repeat(each, axis=0) if each > 1 else observed
        values, legal = self._evaluate(index, observed, streams, each)
        values, weights = values.reshape(*which.shape, self.draws, -1), legality_weights(target, legal)
        own = values if weights is None else target(self.replicate, states, self.taken)[which]
        return at_true_state(
            target, mean_over_draws(values, weights, own), None if states.legal is None else states.legal[which]
        )

    def _evaluate(
        self, index: np.ndarray, observed: np.ndarray, streams: np.ndarray, each: int
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """The target at one draw for each of `states[index]`, and the drawn states' action masks."""
        target, model, view, legal = self.target, self.model, self.states[index], None
        if hasattr(model, "expect"):
            values, seeing = expected(model, view, observed), np.flatnonzero(observed.all(axis=1))
            values[seeing] = target(self.replicate, view[seeing], None)
            return values, None
        if self.turns is not None:
            donors = model.states.take(self.turns.take(streams.repeat(each), mode="wrap"), axis=0)
            rows = np.where(observed, view.rows, donors.astype(view.rows.dtype, copy=False))
        else:
            rng = SharedGenerator(self.source, ((streams - streams[0])[:, None] * each + np.arange(each)).ravel())
            if view.legal is not None and target.kind == "policy":
                # Renormalising a few draws would be biased, so an action is drawn as a rollout would draw it.
                actions, _ = act_masked(target.policy, Assigned.one(model, len(view)), view, observed, rng)
                return _as_outputs(target, actions), None
            rows, legal = fill_in(model, view.rows, view.legal, observed, rng)
        if target.kind == "policy" and target.policy.opaque:  # it may choose at random, so it needs fresh numbers
            return _as_outputs(
                target, target.policy.act(rows, np.random.Generator(self.source), legal, view.memory)[0]
            ), legal
        taken = None if self.taken is None else self.taken[index]
        return target(self.replicate, View(rows, legal, view.memory), taken), legal


def _as_outputs(target: Target, actions: np.ndarray) -> np.ndarray:
    """Drawn actions in the form of the policy's outputs."""
    if target.policy.actions.binary or target.policy.actions.continuous:
        return actions.reshape(len(actions), -1).astype(float)
    flags = np.zeros((len(actions), target.policy.actions.n_outputs))
    np.put_along_axis(flags, choice_places(target.policy, actions), 1, axis=1)
    return flags
