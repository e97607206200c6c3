"""The policy, value and q games (Equations 6 to 9): conditional means of a function of the state."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np

from sverl_gym.conditionals import Empirical, Marginal
from sverl_gym.equations import Candidates, agreement, conditional_means, restrict_to_legal
from sverl_gym.features import Features
from sverl_gym.games.setting import Models
from sverl_gym.games.targets import Target
from sverl_gym.randomness import SharedGenerator
from sverl_gym.rollouts.acting import View, act_masked, choice_places, expected
from sverl_gym.rollouts.masking import fill_in, split_masks
from sverl_gym.rollouts.starts import Visited
from sverl_gym.shapley import Outcome, Request
from sverl_gym.workers import Parcel, Workers

_NUMBERS_PER_PASS = 2**19
_MOST_LISTED_EVALUATIONS = 2**18
_DRAWS_PER_NEW_COALITION = 32
_DRAWS_FOR_LEGAL_ACTIONS = 32


class PredictionGame:
    """A replicated game whose outputs are the target's, for each of the states in turn.

    `states` may be `Visited` instead: each stream then takes a visited state of its own. `target` is a parcel.
    """

    def __init__(
        self,
        features: Features,
        target: Parcel,
        models: Models,
        states: View | Visited,
        workers: Workers,
        budget: float = math.inf,
        repeatable: bool = True,
    ) -> None:
        self.target, self.models, self.workers = target, models, workers
        self.n_players = len(features)
        self.n_replicates = max(len(models), getattr(target.value, "n_replicates", 1))
        self.n_states = len(states) if isinstance(states, View) else 1
        question = _Question(features, states)
        way, self.draws = question.best_way(target.value, models.parcel.value, budget, repeatable)
        self._question = Parcel(way)
        self.noisy = isinstance(way, _Drawn)
        self.typical_cost = self.max_cost = float(self.draws)
        in_turn = (
            isinstance(states, View) and repeatable and self.noisy and _takes_turns(models.parcel.value[0], states)
        )
        self.n_streams = len(models.parcel.value[0].states) if in_turn and self.n_replicates == 1 else None
        self.evaluation_cost = self.n_states * way.cost(target.value, models)
        """Nominal microseconds for one unit of the game's cost."""
        self.on_progress: Callable[[float], object] = lambda evaluations: None

    def play(self, requests: Sequence[Request]) -> list[Outcome]:
        values = self.workers.map(
            _answer,
            [self.target, self.models.parcel, self._question],
            requests,
            seconds=1e-6 * sum(len(request.streams) for request in requests) * self.draws * self.evaluation_cost,
            on_result=lambda table: self.on_progress(len(table) * self.draws),
        )
        return [Outcome(table, np.full(len(table), self.typical_cost)) for table in values]


def _answer(target: Target, models: Sequence, way: _Way, request: Request) -> np.ndarray:
    means = way.means(target, models[request.replicate % len(models)], request)
    return means.reshape(len(means), -1)


@dataclass(frozen=True)
class _Question:
    features: Features
    states: View | Visited

    def best_way(self, target: Target, models: Sequence, budget: float, repeatable: bool) -> tuple[_Way, int]:
        """The way to find the means, and how many evaluations it makes for each row."""
        model, n, states = models[0], len(self.features), self.states
        masked = (states.legal if isinstance(states, View) else states.groups[0].masks) is not None
        if isinstance(states, View) and repeatable and (target.policy.actions.discrete or not masked):
            if hasattr(model, "expect"):
                return _Learned(self.features, states), 1
            if isinstance(model, Empirical):
                return _Counted(self.features, states), 1
            listable = len(models) == 1 and isinstance(model, Marginal)
            if listable and 2**n * len(model.states) <= min(budget, _MOST_LISTED_EVALUATIONS):
                return _Listed(self.features, states), len(model.states)
        draws = _DRAWS_FOR_LEGAL_ACTIONS if masked and target.kind == "q" else 1
        if n > 10 and isinstance(states, View) and not isinstance(model, Marginal):
            # Conditioning on a coalition for the first time costs as much as many draws.
            draws = max(draws, int(min(_DRAWS_PER_NEW_COALITION / len(states), budget / (64 * n))))
        return _Drawn(self.features, states, draws), draws


@dataclass(frozen=True)
class _Way:
    features: Features
    states: Any

    def means(self, target: Target, model: Any, request: Request) -> np.ndarray:
        """`(m, n_states, k)`."""
        raise NotImplementedError

    def cost(self, target: Target, models: Models) -> float:
        return target.cost + models.cost


def _actions_taken(target: Target, view: View) -> np.ndarray | None:
    """For q over too many actions to list: the action that the agent takes, or its expected one."""
    policy = target.policy
    if target.kind != "q" or policy.actions.discrete:
        return None
    if policy.actions.continuous:
        return policy.outputs(view.rows, view.legal, view.memory)
    return policy.act(view.rows, np.random.default_rng(0), view.legal, view.memory)[0].reshape(len(view), -1)


def _at_true_state(target: Target, means: np.ndarray, legal: np.ndarray | None) -> np.ndarray:
    """Actions that are illegal at the explained state lose their probability, and have no value."""
    if legal is None or target.kind == "value" or not target.policy.actions.discrete:
        return means
    return restrict_to_legal(means, legal) if target.kind == "policy" else means * legal


def _weighs_by_legality(target: Target, legal: np.ndarray | None) -> bool:
    return legal is not None and target.kind == "q" and target.policy.actions.discrete


def _mean_over_draws(target: Target, values: np.ndarray, own: np.ndarray | None, fallback: Callable) -> np.ndarray:
    """The mean of `(..., draws, k)` over the draws: for q, over those in which the action is legal."""
    if own is None or not _weighs_by_legality(target, own):
        return values[..., 0, :] if values.shape[-2] == 1 else values.mean(axis=-2, dtype=float)
    weights = own.reshape(values.shape)
    counts = weights.sum(axis=-2)
    return np.where(counts > 0, (values * weights).sum(axis=-2) / np.maximum(counts, 1), fallback())


class _Counted(_Way):
    """Equation 14 on the states that were visited, as exact mode has it on all of them."""

    def means(self, target: Target, model: Empirical, request: Request) -> np.ndarray:
        states: View = self.states
        n_columns, taken = states.rows.shape[1], _actions_taken(target, states)
        personal = states.memory is not None or taken is not None

        @cache
        def pool(explored: bool, state: int) -> tuple[View, np.ndarray]:
            view = View(*split_masks(model.explored if explored else model.states, n_columns))
            return view, outputs(view, state)

        def outputs(view: View, state: int) -> np.ndarray:
            same = np.full(len(view), state)
            return target(request.replicate, view.remembering(states[same].memory), _pick(taken, same))

        def candidates(view: View, values: np.ndarray, weights: np.ndarray, state: int) -> Candidates:
            weights = weights[:, None] * view.legal if _weighs_by_legality(target, view.legal) else weights
            return Candidates(agreement(view.rows, states.rows[state], self.features.owner), values, weights)

        def others(state: int) -> Candidates:
            view, values = states[state : state + 1], outputs(states[state : state + 1], state)
            if len(model.explored):
                rest, rest_values = pool(True, state * personal)
                new = (rest.rows != view.rows).any(axis=1)
                legal = None if rest.legal is None else np.vstack([view.legal, rest.legal[new]])
                view, values = (
                    View(np.vstack([view.rows, rest.rows[new]]), legal),
                    np.vstack([values, rest_values[new]]),
                )
            return candidates(view, values, np.ones(len(view)), state)

        def at(state: int) -> np.ndarray:
            visited = candidates(*pool(False, state * personal), model.weights, state)
            return conditional_means(visited, lambda: others(state))(request.coalitions)

        return _at_true_state(target, np.stack([at(state) for state in range(len(states))], axis=1), states.legal)

    def cost(self, target: Target, models: Models) -> float:
        return 1.0 if len(self.features) <= 16 else 1 + 0.002 * len(models.parcel.value[0].states)


class _Listed(_Way):
    """The marginal conditional, averaged over every one of its few states."""

    def means(self, target: Target, model: Marginal, request: Request) -> np.ndarray:
        states: View = self.states
        background, masks = split_masks(model.states.astype(states.rows.dtype, copy=False), states.rows.shape[1])
        observed, taken, count = (
            self.features.expand(request.coalitions),
            _actions_taken(target, states),
            len(background),
        )
        step = max(_NUMBERS_PER_PASS // background.size, 1)

        def at(state: int, seen: np.ndarray) -> np.ndarray:
            rows = np.where(seen[:, None], states.rows[state], background).reshape(-1, seen.shape[1])
            own = None
            if masks is not None and states.legal is not None:
                own = np.where(seen.all(axis=1)[:, None, None], states.legal[state], masks).reshape(len(rows), -1)
            same = np.full(len(rows), state) if taken is not None or states.memory is not None else None
            view = View(rows, own, _pick(states.memory, same))
            values = target(request.replicate, view, _pick(taken, same)).reshape(len(seen), count, -1)
            return _mean_over_draws(target, values, own, lambda: values.mean(axis=1))

        parts = [observed[start : start + step] for start in range(0, len(observed), step)]
        means = [np.concatenate([at(state, part) for part in parts]) for state in range(len(states))]
        return _at_true_state(target, np.stack(means, axis=1), states.legal)


class _Learned(_Way):
    """A surrogate's prediction, with the true output where everything is observed."""

    def means(self, target: Target, model: Any, request: Request) -> np.ndarray:
        states: View = self.states
        observed = self.features.expand(request.coalitions)
        means = np.stack([expected(model, states[np.full(len(observed), s)], observed) for s in range(len(states))], 1)
        means[request.coalitions.all(axis=1)] = target(request.replicate, states, None)
        return _at_true_state(target, means, states.legal)


@dataclass(frozen=True)
class _Drawn(_Way):
    """The target at drawn states. The rows of a stream draw with the same random numbers."""

    draws: int

    @cached_property
    def _width(self) -> int:
        return self.features.layout.n_columns

    def means(self, target: Target, model: Any, request: Request) -> np.ndarray:
        streams, source = request.streams, np.random.PCG64(request.seed)
        rng = np.random.Generator(source)
        count = int(streams.max()) + 1
        fixed = isinstance(self.states, View)
        states = self.states if fixed else self.states.view(target.policy, request.replicate, count, rng)
        n_states, taken = len(states) if fixed else 1, _actions_taken(target, states)
        if _takes_turns(model, states):
            model = _InTurn(model.states, rng.permutation(len(model.states)))
        rows_per_pass = max(_NUMBERS_PER_PASS // self._width // self.draws, 1)
        order = np.argsort(streams, kind="stable")
        cuts = np.unique(streams[order].searchsorted(streams[order[rows_per_pass::rows_per_pass]]))
        means = None
        for rows in np.split(order, cuts[cuts > 0]):
            observed = self.features.expand(request.coalitions[rows])
            step = max(rows_per_pass // len(rows), 1)
            for first in range(0, n_states, step):
                which = np.arange(first, min(first + step, n_states))
                at = np.broadcast_to(which, (len(rows), len(which))) if fixed else streams[rows, None]
                part = self._pass(target, model, request.replicate, states, taken, at, observed, streams[rows], source)
                means = np.empty((len(streams), n_states, part.shape[-1])) if means is None else means
                means[rows, first : first + len(which)] = part
        assert means is not None
        return means

    def _pass(
        self,
        target: Target,
        model: Any,
        replicate: int,
        states: View,
        taken: np.ndarray | None,
        at: np.ndarray,
        observed: np.ndarray,
        streams: np.ndarray,
        source: np.random.BitGenerator,
    ) -> np.ndarray:
        """Means `(m, s, k)` for the states `at` `(m, s)`."""
        each = at.shape[1] * self.draws
        index = np.repeat(at.ravel(), self.draws)
        view, observed = states[index], np.repeat(observed, each, axis=0) if each > 1 else observed
        rng = SharedGenerator(source, ((streams - streams[0])[:, None] * each + np.arange(each)).ravel())
        own = None
        if hasattr(model, "expect"):
            values = _at_true_state(target, expected(model, view, observed), view.legal)
            seeing = np.flatnonzero(observed.all(axis=1))
            values[seeing] = target(replicate, view[seeing], None)
        elif view.legal is not None and target.kind == "policy":
            values = _indicators(target, act_masked(target.policy, model, view, observed, rng)[0])
        else:
            if isinstance(model, _InTurn):
                rows = model.fill(view.rows, observed, np.repeat(streams, each))
            else:
                rows, own = fill_in(model, view.rows, view.legal, observed, rng)
            values = target(replicate, View(rows, own, view.memory), _pick(taken, index))
        shaped = values.reshape(*at.shape, self.draws, -1)
        means = _mean_over_draws(target, shaped, own, lambda: target(replicate, states, taken)[at])
        return (
            means
            if target.kind == "policy" or states.legal is None
            else _at_true_state(target, means, states.legal[at])
        )


@dataclass(frozen=True)
class _InTurn:
    """The marginal conditional, going through its states in a shuffled order: more even than drawing them."""

    states: np.ndarray
    order: np.ndarray

    def fill(self, rows: np.ndarray, observed: np.ndarray, turns: np.ndarray) -> np.ndarray:
        donors = self.states.take(self.order.take(turns, mode="wrap"), axis=0)
        return np.where(observed, rows, donors.astype(rows.dtype, copy=False))


def _takes_turns(model: Any, states: View) -> bool:
    return isinstance(model, Marginal) and states.legal is None


def _indicators(target: Target, actions: np.ndarray) -> np.ndarray:
    """Drawn actions in the form of the policy's outputs, whose mean is the masked policy."""
    if target.policy.actions.binary:
        return actions.reshape(len(actions), -1).astype(float)
    flags = np.zeros((len(actions), target.policy.actions.n_outputs))
    np.put_along_axis(flags, choice_places(target.policy, actions), 1, axis=1)
    return flags


def _pick(array: np.ndarray | None, index: np.ndarray | None) -> np.ndarray | None:
    return None if array is None else array[index]
