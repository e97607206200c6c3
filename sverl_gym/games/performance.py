"""SVERL-P by rollouts: each row of the game is one return of the masked agent (Equations 10 and 12)."""

from collections.abc import Sequence

import numpy as np

from sverl_gym.arrays import thin
from sverl_gym.games.setting import Models, RolloutSettings
from sverl_gym.randomness import derive_seed
from sverl_gym.rollouts.engine import Plan, Played, Scope, finite_returns
from sverl_gym.rollouts.world import World
from sverl_gym.shapley import Outcome, Request
from sverl_gym.workers import Broadcast

_SAMPLED_NUMBERS = 2**21
_SAMPLED_STATES = 2000


class PerformanceGame:
    """A replicated, noisy game whose rows cost env steps."""

    noisy = rollouts = True

    def __init__(self, settings: RolloutSettings, models: Models, starts: Broadcast, scope: Scope) -> None:
        self.settings, self.models, self.starts, self.scope = settings, models, starts, scope
        self.world: World = settings.world.value
        self.n_players, self.n_replicates = len(self.world.features), models.groups
        usual, most = starts.value.replay_steps(self.world)
        self.max_cost = most + settings.longest
        self.typical_cost = min(usual + settings.typical, self.max_cost)
        self.rare_events = self.world.profile.leaves_to_chance(starts.value.single)
        self.pooled_rows = self.world.lanes_together(settings.typical) / 2
        self.played = self.streams = self.seeing_rollouts = 0
        self._steps = 0.0
        self._blind: list[tuple[np.ndarray, np.ndarray]] = []
        self._blind_stride = 1

    def play(self, requests: Sequence[Request], planned: float = 0) -> list[Outcome]:
        pieces = [(index, rows) for index, one in enumerate(requests) for rows in self._split(one.streams)]
        tasks = [self._task(requests[index], rows) for index, rows in pieces]
        rows_in_all = sum(len(request.streams) for request in requests)
        steps_each = self._steps / self.played if self.played else self.typical_cost
        played = self.settings.play(self.models.shared, self.starts, tasks, rows_in_all * steps_each, planned)
        values = [np.zeros((len(request.streams), 1)) for request in requests]
        costs = [np.zeros(len(request.streams)) for request in requests]
        cut_short = set()
        for (index, rows), one in zip(pieces, played, strict=True):
            costs[index][rows] = one.steps
            if not one.complete:
                cut_short.add(index)
                continue
            coalitions = requests[index].coalitions[rows]
            values[index][rows, 0] = finite_returns(self.world, one, coalitions)
            self._keep_blind_states(one, coalitions)
        self.played += rows_in_all
        self.seeing_rollouts += sum(int(request.coalitions.all(axis=1).sum()) for request in requests)
        self.streams += sum(int(request.streams.max()) + 1 for request in requests)
        self._steps += sum(cost.sum() for cost in costs)
        return [Outcome(None if i in cut_short else values[i], costs[i]) for i in range(len(requests))]

    def blind_states(self) -> tuple[np.ndarray, np.ndarray] | None:
        """An even sample of the states in which the agent was masked, with the coalition of each."""
        if not self._blind:
            return None
        rows, coalitions = (np.concatenate(part) for part in zip(*self._blind, strict=True))
        chosen = thin(np.arange(len(rows)), _SAMPLED_STATES)
        return rows[chosen], coalitions[chosen]

    def _split(self, streams: np.ndarray) -> list[np.ndarray]:
        """The rows of a request in batches that one fleet can hold, with streams kept whole where they fit."""
        order, most = np.argsort(streams, kind="stable"), self.world.most_lanes
        count = -(-len(order) // most)
        even = np.arange(1, count) * len(order) // count
        whole = streams[order].searchsorted(streams[order[even]])
        return np.split(order, np.where(even - whole < most // 4, whole, even))

    def _task(self, request: Request, rows: np.ndarray) -> tuple[int, Plan]:
        _, streams = np.unique(request.streams[rows], return_inverse=True)
        return request.replicate, Plan(
            streams=streams,
            seed=derive_seed(request.seed, int(request.streams[rows[0]])),
            gamma=self.settings.gamma,
            horizon=self.settings.horizon,
            coalitions=request.coalitions[rows],
            scope=self.scope,
            allowance=request.allowance * len(rows) / len(request.streams),
        )

    def _keep_blind_states(self, played: Played, coalitions: np.ndarray) -> None:
        if played.blind_rows:
            every = slice(None, None, self._blind_stride)
            rows, lanes = np.concatenate(played.blind_rows)[every], np.concatenate(played.blind_lanes)[every]
            self._blind.append((rows.copy(), coalitions[lanes]))
        if sum(rows.size for rows, _ in self._blind) > _SAMPLED_NUMBERS:
            rows, seen = (np.concatenate(part)[::2].copy() for part in zip(*self._blind, strict=True))
            self._blind, self._blind_stride = [(rows, seen)], 2 * self._blind_stride
