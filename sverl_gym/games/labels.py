"""Cheap, unbiased estimates of the Shapley values at many states, for a network to learn from.

Each state plays one block of coalitions on one replicate. A label is `(n + 2, k)`: the values of the `n` features that
vary, v(none) and v(all).
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from sverl_gym.conditionals import Ensemble
from sverl_gym.features import Features
from sverl_gym.games.predictions import choose_means
from sverl_gym.games.targets import AgentTarget, Target
from sverl_gym.randomness import derive_seed, private_globals
from sverl_gym.rollouts.acting import View
from sverl_gym.rollouts.engine import Plan, finite_returns, roll_out
from sverl_gym.rollouts.starts import Visited, revisit, view_at
from sverl_gym.rollouts.world import World
from sverl_gym.shapley import Request
from sverl_gym.shapley.blocks import Block
from sverl_gym.shapley.estimators import smallest_block
from sverl_gym.simulator import Start


class Task(NamedTuple):
    replicate: int
    n_states: int
    states_seed: int
    """Which states. Tasks that share it give independent labels of the same ones."""
    seed: int


@dataclass(frozen=True)
class Labels:
    rows: np.ndarray
    tables: np.ndarray

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes + self.tables.nbytes


@dataclass(frozen=True)
class Labeller:
    """With a `target`, of a policy, value or q. Otherwise of performance, by rollouts that follow `plan` in `world`."""

    features: Features
    players: np.ndarray
    repeatable: bool
    target: Target | None = None
    world: World | None = None
    plan: Plan | None = None
    shared: bool = False
    """Whether only the first action is taken blind, so that one rollout of each action serves all coalitions."""

    @property
    def block(self) -> Block:
        return smallest_block(int(self.players.sum()))

    def __call__(self, models: Ensemble, states: Visited, task: Task) -> Labels:
        rng = np.random.default_rng(task.states_seed)
        # A replicate knows its own episodes too well, so it labels those of another.
        other = task.replicate + int(rng.integers(1, max(len(states.groups), 2)))
        episodes, places = states.pick(other, task.n_states, rng)
        with private_globals(task.seed):
            if self.target:
                view = view_at(self.target.policy, episodes, places)
                tables = self._predictions(self.target, models, view, task)
            else:
                assert self.world
                starts, _ = revisit(self.world, episodes, places)
                view = view_at(self.world.policy, episodes, places)
                tables = self._returns(models, view, starts, task)
        return Labels(view.rows, tables.astype(np.float32 if self.target and self.target.kind == "policy" else float))

    def _coalitions(self, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
        drawn, draws = self.block.draw(count, np.random.default_rng(derive_seed(seed, "coalitions")))
        coalitions = np.ones((count * self.block.rows, len(self.players)), bool)
        coalitions[:, self.players] = drawn.reshape(len(coalitions), -1)
        return coalitions, draws

    def _predictions(self, target: Target, models: Ensemble, view: View, task: Task) -> np.ndarray:
        """The states share their coalitions, as conditioning on a new one costs as much as many draws."""
        means, _ = choose_means(self.features, target, models, view, 0, self.repeatable)
        coalitions, draws = self._coalitions(1, task.seed)
        request = Request(task.replicate, coalitions, np.zeros(len(coalitions), int), task.seed, np.inf)
        values = means(target, models[task.replicate], request)
        tables = self.block.estimates(draws, values.reshape(1, len(coalitions), -1))[0]
        return tables.reshape(len(tables), len(view), -1).swapaxes(0, 1)

    def _returns(self, models: Ensemble, view: View, starts: list[Start], task: Task) -> np.ndarray:
        world, plan = self.world, self.plan
        assert world and plan
        if self.shared:
            legal = np.ones((len(view), world.policy.actions.n_outputs), bool) if view.legal is None else view.legal
            streams, actions = np.nonzero(legal)
            plan = replace(plan, streams=streams, seed=task.seed, first_actions=actions + world.policy.actions.start)
            played, returns = roll_out(world, None, starts, plan), np.zeros(legal.shape)
            returns[legal] = finite_returns(world, played)
            policies = self._predictions(AgentTarget(world.policy, "policy"), models, view, task)
            return policies @ returns[..., None]
        coalitions, draws = self._coalitions(len(starts), task.seed)
        plan = replace(
            plan, streams=np.arange(len(starts)).repeat(self.block.rows), seed=task.seed, coalitions=coalitions
        )
        played = roll_out(world, models.assign(np.full(len(coalitions), task.replicate)), starts, plan)
        returns = finite_returns(world, played, coalitions).reshape(len(starts), -1, 1)
        return self.block.estimates(draws, returns)


def label(labeller: Labeller, models: Ensemble, states: Visited, task: Task) -> Labels:
    return labeller(models, states, task)
