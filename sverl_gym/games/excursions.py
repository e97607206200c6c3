"""Local SVERL-P with discrete actions, from one set of rollouts that all coalitions share.

Hiding features at one state changes only which action is taken there. So each action is rolled out once and for
all, and a coalition costs no more than finding its masked policy.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sverl_gym.equations import Excursions, local_returns, require_finite
from sverl_gym.errors import BudgetError
from sverl_gym.games.setting import RolloutSettings
from sverl_gym.randomness import derive_seed
from sverl_gym.rollouts.engine import Plan, Played, finite_returns
from sverl_gym.rollouts.world import World
from sverl_gym.run import OutOfTime, current_run
from sverl_gym.shapley import Estimate, Outcome, ReplicatedGame, Request
from sverl_gym.shapley.estimates import shows_no_error, standard_error, tells_nothing
from sverl_gym.shapley.rounds import Goal
from sverl_gym.workers import Broadcast

_NO_MODEL = Broadcast(None)
_FIRST_STREAMS, _TRUSTED_STREAMS, _FEWEST_GROUPS = 4, 256, 4
_SHARE_OF_ERROR = 0.7


class ActionTrials:
    """Rollouts that take each legal action at the start and then play on, until they end or come back to it.

    They are kept as sums in independent groups. The actions of one stream share their random numbers.
    """

    def __init__(
        self,
        settings: RolloutSettings,
        starts: Broadcast,
        legal: np.ndarray,
        every_visit: bool,
        seed: int,
    ) -> None:
        self.settings, self.starts, self.seed = settings, starts, seed
        self.every_visit = every_visit
        self.world: World = settings.world.value
        self.choices = np.flatnonzero(legal)
        self.spent, self.streams = 0.0, 0
        self.rare_events = self.world.profile.leaves_to_chance(starts.value.single)
        usual, most = starts.value.replay_steps(self.world)
        self._stream_cost = len(self.choices) * (usual + settings.typical)
        self._worst_cost = len(self.choices) * (most + settings.longest)
        self.all_alike = False
        """Whether the actions' returns differed by the same amounts in every stream."""
        self._overruns, self._kept = 0, 0.0

    def begin(self, groups: int, budget: float, hard: bool) -> None:
        """Play the first few streams, in fewer groups if the budget calls for it."""
        self.budget, self.hard = budget, hard
        affordable = int(budget / self._stream_cost / (2 if hard else 1))
        self.groups = int(np.clip(affordable, _FEWEST_GROUPS, max(groups, _FEWEST_GROUPS)))
        self._sums = np.zeros((2, self.groups, self.world.policy.actions.n_outputs, 1))
        if not self.add(int(np.clip(affordable // self.groups, 1, _FIRST_STREAMS)), 4 * _FIRST_STREAMS):
            enough = max(2 * _FEWEST_GROUPS * min(self._worst_cost, 50 * self._stream_cost), 2 * budget)
            raise BudgetError(
                f"A budget of {budget:,.0f} env steps is too small to try each of the {len(self.choices)} actions a "
                f"few times. Use budget={math.ceil(enough)} or a shorter horizon."
            )

    @property
    def came_back(self) -> bool:
        return bool(self._sums[1].any())

    def affordable(self) -> int:
        """How many more streams each group can have in the next round.

        Under a hard budget a round that overruns is lost, so it takes a part of what is left, or what is sure to fit.
        """
        left = (self.budget - self.spent) / self.groups
        if not self.hard:
            return int(left / self._stream_cost)
        likely = left / self._stream_cost
        return int(max(likely / (1.25 + self._overruns + 4 / math.sqrt(max(likely, 1))), left / self._worst_cost))

    def excursions(self, group: int | None = None) -> Excursions:
        """One group's estimate, or that of all together."""
        sums = self._sums.mean(axis=1) if group is None else self._sums[:, group]
        return Excursions(*(sums / self.streams))

    def add(self, streams: int, planned: float = 0) -> bool:
        """Give each group more streams. False if a hard budget ran out first: that round is then left out."""
        each = max(self.world.most_lanes // len(self.choices), 1)
        sizes = [min(each, streams - done) for done in range(0, streams, each)]
        allowance = (self.budget - self.spent) / self.groups / streams if self.hard else math.inf
        sums, before = self._sums, self.spent
        for wave in range(0, len(sizes), 4):
            tasks = [
                (group, self._plan(size, derive_seed(self.seed, self.streams, group, wave + place), allowance * size))
                for place, size in enumerate(sizes[wave : wave + 4])
                for group in range(self.groups)
            ]
            round_cost = self.groups * self._stream_cost
            to_come = min(max(planned, streams) * round_cost - (self.spent - before), self.budget - self.spent)
            results = self.settings.play(
                _NO_MODEL, self.starts, tasks, sum(sizes[wave : wave + 4]) * round_cost, to_come
            )
            self.spent += sum(played.steps.sum() for played in results)
            if any(not played.complete for played in results):
                self._overruns += 1
                return False
            for (group, _), played in zip(tasks, results, strict=True):
                sums = self._absorbed(sums, group, played)
        self._sums, self.streams = sums, self.streams + streams
        self._kept += self.spent - before
        self._stream_cost = self._kept / self.streams / self.groups
        return True

    def _plan(self, streams: int, seed: int, allowance: float) -> Plan:
        return Plan(
            streams=np.repeat(np.arange(streams), len(self.choices)),
            seed=seed,
            gamma=self.settings.gamma,
            horizon=self.settings.horizon,
            first_actions=np.tile(self.choices + self.world.policy.actions.start, streams),
            allowance=allowance,
            stop_on_return=self.every_visit,
            keep_rewards=True,
        )

    def _absorbed(self, sums: np.ndarray, group: int, played: Played) -> np.ndarray:
        assert played.rewards is not None
        finite_returns(self.world, played)
        length = played.rewards.shape[1]
        sums = np.pad(sums, [(0, 0)] * 3 + [(0, max(length - sums.shape[3], 0))])
        sums[0, group, self.choices, :length] += played.rewards.reshape(-1, len(self.choices), length).sum(axis=0)
        back = np.flatnonzero(played.returned)
        np.add.at(sums[1, group], (self.choices[back % len(self.choices)], played.lengths[back] - 1), 1)
        return sums


@dataclass(frozen=True)
class SharedGame:
    """Turns a game of masked policies into local SVERL-P (Equation 10).

    With `pooled`, a second output uses all groups' rollouts together, so the two differ by the rollouts' error alone.
    """

    policies: ReplicatedGame
    trials: ActionTrials
    pooled: bool = False

    def __getattr__(self, name: str) -> Any:
        if name in ("n_players", "noisy", "typical_cost", "max_cost"):
            return getattr(self.policies, name)
        raise AttributeError(name)

    @property
    def n_replicates(self) -> int:
        return self.trials.groups

    def play(self, requests: Sequence[Request], planned: float = 0) -> list[Outcome]:
        outcomes = self.policies.play(requests, planned)
        return [Outcome(self._returns(*pair), pair[1].costs) for pair in zip(requests, outcomes, strict=True)]

    def _returns(self, request: Request, outcome: Outcome) -> np.ndarray:
        settings, probs = self.trials.settings, np.asarray(outcome.values, float)
        probs = probs / probs.sum(axis=1, keepdims=True)
        horizon = None if settings.longest == math.inf else int(settings.longest)
        groups = (request.replicate, None) if self.pooled else (request.replicate,)
        returns = [local_returns(probs, self.trials.excursions(group), settings.gamma, horizon) for group in groups]
        return require_finite(np.stack(returns, axis=1), request.coalitions, self.trials.world.features.names)


def refine(
    trials: ActionTrials, solve: Callable[[bool], Estimate], goal: Goal, valid: Callable[[], bool]
) -> Estimate | None:
    """Add rollouts until their part of the error is within the tolerance. None if sharing turns out not to be valid.

    `solve(final)` estimates the pooled `SharedGame`, roughly or in full.
    """
    try:
        while valid():
            affordable = trials.affordable()
            with current_run().limited(0.3):
                wanted = affordable if goal.tolerance is None else _streams_wanted(trials, solve(False), goal)
            if min(wanted, affordable) <= trials.streams // 16:
                break
            # The rounds do not depend on the tolerance, so that a stricter one can reuse a looser one's work.
            trials.add(min(trials.streams * (3 if trials.streams <= _FIRST_STREAMS else 1), affordable), wanted)
    except OutOfTime:
        if not current_run().stopping:
            raise
    if not valid():
        return None
    estimate = solve(not current_run().stopping)
    trials.all_alike = shows_no_error(_rollout_error(estimate)[:-2], np.vstack([estimate.values, estimate.full]))
    return combined(estimate)


def _streams_wanted(trials: ActionTrials, estimate: Estimate, goal: Goal) -> int:
    point = np.vstack([estimate.values, estimate.base, estimate.full])
    targets = _SHARE_OF_ERROR * goal.targets(point)[:, 0]
    if trials.rare_events and shows_no_error(_rollout_error(estimate)[:-2], point):
        return trials.affordable()
    late = goal.patience < 1 and 2 * trials.spent > goal.patience * trials.budget
    if late and tells_nothing(estimate.values[:, 1], _rollout_error(estimate)[:-2]):
        return 0
    shortfall = np.square(_rollout_error(estimate) / targets).max() if targets.all() else 0
    # Until there are many streams, an outcome that is rare but large may not have shown up at all.
    least = -(-_TRUSTED_STREAMS // trials.groups) - trials.streams
    return max(least, math.ceil(trials.streams * (min(1.3 * shortfall, 32) - 1)) if shortfall > 1 else 0)


def _rollout_error(estimate: Estimate) -> np.ndarray:
    return standard_error(estimate.deviations[..., 0] - estimate.deviations[..., 1])


def combined(estimate: Estimate) -> Estimate:
    """The values from the pooled rollouts, which a return's ratio biases least, with the errors from the groups."""
    sampling = np.hypot(estimate.sampling_stderr[:, 1], _rollout_error(estimate)[:-2])
    return replace(
        estimate,
        values=estimate.values[:, 1:],
        base=estimate.base[1:],
        full=estimate.full[1:],
        deviations=estimate.deviations[..., :1],
        sampling_stderr=np.minimum(sampling[:, None], estimate.stderr[:, :1]),
    )
