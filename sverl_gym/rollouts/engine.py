"""The rollout engine: many envs in lockstep, with one call of the conditional and the policy per step."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from sverl_gym.conditionals import Assigned
from sverl_gym.equations import require_finite
from sverl_gym.errors import InputError, RestoreError
from sverl_gym.randomness import SharedGenerator, derive_seed, private_globals
from sverl_gym.rollouts.acting import Jitter, View, act_masked
from sverl_gym.rollouts.masking import with_masks
from sverl_gym.rollouts.world import World
from sverl_gym.run import current_run
from sverl_gym.simulator import Fleet, Start

type Scope = Literal["local", "global"] | int
type Choose = Callable[[int, np.ndarray, View, SharedGenerator], tuple[np.ndarray, np.ndarray | None]]
"""From the step, the running lanes and their view, to actions and the next memory."""

_MOST_RESETS = 100_000


class Moment(NamedTuple):
    """One step of the lanes that were still running."""

    step: int
    lanes: np.ndarray
    view: View
    actions: np.ndarray
    rewards: np.ndarray
    rows: np.ndarray
    """The observations after the step."""
    ended: np.ndarray
    """Whoever reads the moment may mark more lanes here, to drop them."""


def lockstep(
    world: World, fleet: Fleet, choose: Choose, rng: SharedGenerator, most_steps: int, memory: np.ndarray | None = None
) -> Iterator[Moment]:
    """Step the fleet until each lane has ended or taken `most_steps`."""
    lanes, view, run = np.arange(len(fleet.rows)), View(fleet.rows, fleet.legal(), memory), current_run()
    for step in range(most_steps):
        run.check()
        actions, memory = choose(step, lanes, view, rng)
        rows, rewards, ended = fleet.step(actions.copy())
        if not np.isfinite(rewards.sum()):
            raise InputError(f"{world.name} returned a reward of NaN or infinity. Rewards must be finite.")
        yield Moment(step, lanes, view, actions, rewards, rows, ended)
        view = View(rows, None, memory)
        if ended.any():
            running = ~ended
            if not running.any():
                return
            fleet.keep(running)
            lanes, view, rng = lanes[running], view[running], rng.select(running)
        view.legal = fleet.legal()


@dataclass(frozen=True)
class Plan:
    """A batch of rollouts. Those of one stream share a start and their random numbers.

    The agent either hides features by `coalitions` `(m, n)` within `scope`, or takes `first_actions` and then
    sees everything.
    """

    streams: np.ndarray
    seed: int
    gamma: float
    horizon: int | None
    coalitions: np.ndarray | None = None
    scope: Scope = "global"
    first_actions: np.ndarray | None = None
    allowance: float = np.inf
    stop_on_return: bool = False
    keep_rewards: bool = False

    @property
    def n_streams(self) -> int:
        return int(self.streams.max()) + 1

    @classmethod
    def join(cls, plans: Sequence[Plan]) -> Plan:
        """Plans that differ only in their rollouts, as one."""
        firsts = np.cumsum([0, *(plan.n_streams for plan in plans[:-1])])
        by_rollout = {
            name: np.concatenate([getattr(plan, name) for plan in plans])
            for name in ("coalitions", "first_actions")
            if getattr(plans[0], name) is not None
        }
        streams = np.concatenate([plan.streams + first for plan, first in zip(plans, firsts, strict=True)])
        return replace(plans[0], streams=streams, allowance=sum(plan.allowance for plan in plans), **by_rollout)


@dataclass
class Played:
    """What a batch of rollouts gave. `returns` is NaN where one never ended."""

    returns: np.ndarray
    steps: np.ndarray
    """Env steps by rollout, those spent on reaching its start included."""
    lengths: np.ndarray
    returned: np.ndarray
    """Whether the rollout stopped on coming back to its first observation."""
    complete: bool = True
    """False if the allowance ran out first."""
    rewards: np.ndarray | None = None
    """`(m, T)`, undiscounted."""
    blind_rows: list[np.ndarray] = field(default_factory=list)
    """An even sample of the states in which features were hidden, and the rollouts that they came from."""
    blind_lanes: list[np.ndarray] = field(default_factory=list)

    @classmethod
    def nothing(cls, count: int, complete: bool = False) -> Played:
        return cls(np.zeros(count), np.zeros(count), np.zeros(count, np.int64), np.zeros(count, bool), complete)

    def part(self, first: int, last: int) -> Played:
        """The rollouts from `first` up to `last`."""
        own = slice(first, last)
        part = Played(self.returns[own], self.steps[own], self.lengths[own], self.returned[own], self.complete)
        part.rewards = None if self.rewards is None else self.rewards[own]
        for rows, lanes in zip(self.blind_rows, self.blind_lanes, strict=True):
            part.blind_rows.append(rows[kept := (first <= lanes) & (lanes < last)])
            part.blind_lanes.append(lanes[kept] - first)
        return part

    @property
    def nbytes(self) -> int:
        arrays = [self.returns, self.steps, self.lengths, *self.blind_rows, self.rewards]
        return sum(100 + array.nbytes for array in arrays if array is not None)


def roll_out(world: World, model: Assigned | None, starts: Sequence[Start], plan: Plan) -> Played:
    """Play the plan. `starts` has one entry for each stream, and `model` one for each rollout."""
    played, history = Played.nothing(len(plan.streams), complete=True), list[tuple[np.ndarray, ...]]()
    waiting, most = np.arange(len(plan.streams)), world.simulator.most_lanes
    # A rollout whose episode ends during its lead is begun again. Leads are uniform, so those that are reached follow
    # the occupancy.
    for attempt in range(_MOST_RESETS):
        again = replace(plan, seed=derive_seed(plan.seed, "again", attempt)) if attempt else plan
        rng = np.random.default_rng(derive_seed(again.seed, "envs"))
        seeds, leads = rng.integers(2**31, size=len(starts)), rng.integers([max(start.lead, 1) for start in starts])
        if world.simulator.long_lived:  # it may be going through its levels, which must not fall to coalitions in order
            waiting = rng.permutation(waiting)
        for first in range(0, len(waiting), most):
            _Batch(world, model, again, waiting[first : first + most], played, history).play(starts, seeds, leads)
            if not played.complete:
                return played
        if not len(waiting := np.flatnonzero(played.lengths == 0)):
            break
    else:
        raise RestoreError(f"{_MOST_RESETS} episodes of {world.name} in a row ended before a step that others reached.")
    if played.blind_rows:
        played.blind_rows, played.blind_lanes = (
            [np.concatenate(played.blind_rows)],
            [np.concatenate(played.blind_lanes)],
        )
    if plan.keep_rewards:
        played.rewards = np.zeros((len(plan.streams), played.lengths.max()))
        for places, ages, rewards in history:
            played.rewards[places, ages] = rewards
    return played


def finite_returns(world: World, played: Played, coalitions: np.ndarray | None = None) -> np.ndarray:
    """The returns, or an error that names a coalition (by default the full one) whose rollout never ended."""
    seen = np.ones((len(played.returns), len(world.features)), bool) if coalitions is None else coalitions
    return require_finite(played.returns, seen, world.features.names)


def _steps_that_count(gamma: float) -> int | None:
    """After this many steps, the discount leaves less than a millionth of a reward."""
    return None if gamma >= 1 else 1 if gamma <= 0 else int(np.log(1e-6) / np.log(gamma)) + 1


class _Batch:
    """The rollouts at `places` of a plan, in one fleet. A lane's age is its steps since its start, after any lead."""

    def __init__(
        self,
        world: World,
        model: Assigned | None,
        plan: Plan,
        places: np.ndarray,
        played: Played,
        history: list[tuple[np.ndarray, ...]],
    ) -> None:
        self.world, self.model, self.plan = world, model, plan
        self.places, self.played, self.history = places, played, history
        self.observed = None if plan.coalitions is None else world.features.expand(plan.coalitions[places])
        self.jitter = Jitter(world.policy.actions.space, len(places)) if world.profile.jitter else None

    def play(self, starts: Sequence[Start], seeds: np.ndarray, leads: np.ndarray) -> None:
        world, plan, played, streams = self.world, self.plan, self.played, self.plan.streams[self.places]
        starts = [starts[stream] for stream in streams.tolist()]
        replays, self.leads = np.array([start.steps for start in starts]), leads[streams]
        self.last_lead, left = int(self.leads.max()), plan.allowance - played.steps.sum() - replays.sum()
        # A whole episode keeps the steps that its reset used up.
        self.restarts = world.profile.restarts and (starts[0].row is not None or starts[0].lead > 0)
        if left < len(starts):
            played.complete = False
            return
        limit = min(filter(None, (world.longest(plan.horizon), _steps_that_count(plan.gamma))), default=None)
        most, seed = limit or world.profile.patience, derive_seed(plan.seed, int(self.places[0]))
        rng = SharedGenerator(np.random.PCG64(seed), streams - streams.min())
        returns, (lengths, last_paid) = np.zeros(len(starts)), np.zeros((2, len(starts)), np.int64)
        with private_globals(seed), world.simulator.open(starts, seeds[streams].tolist()) as self.fleet:
            self.origins = self.fleet.rows.copy()
            for moment in lockstep(world, self.fleet, self._choose, rng, most + self.last_lead, self._memory(starts)):
                lanes, ages, rewards, ended = moment.lanes, self.ages, moment.rewards, moment.ended
                returns[lanes] += plan.gamma ** abs(ages) * (ages >= 0) * rewards
                lengths[lanes] = moment.step + 1
                if limit is None:
                    last_paid[lanes[rewards != 0]] = moment.step
                if limit is None and moment.step >= most - 1:
                    endless = lanes[~ended & (ages == most - 1)]
                    # A loop that has stopped paying has a finite return.
                    returns[endless[last_paid[endless] - self.leads[endless] > most // 2]] = np.nan
                if plan.stop_on_return:
                    back = (moment.rows == self.origins[lanes]).all(axis=1) & ~ended & (ages >= 0)
                    played.returned[self.places[lanes]] = back
                    ended |= back
                if plan.keep_rewards:
                    counted = np.broadcast_to(ages >= 0, lanes.shape)
                    self.history.append((self.places[lanes][counted], (ages + 0 * lanes)[counted], rewards[counted]))
                if moment.step >= most - 1:
                    ended |= ages >= most - 1
                left -= len(lanes)
                if left < len(lanes) and left < len(lanes) - ended.sum():
                    played.complete = False
                    break
        played.steps[self.places] += replays + lengths
        played.returns[self.places], played.lengths[self.places] = returns, np.maximum(lengths - self.leads, 0)

    def _memory(self, starts: Sequence[Start]) -> np.ndarray | None:
        if not self.world.policy.memory_size:
            return None
        memory = self.world.policy.blank_memory(len(starts))
        for lane, start in enumerate(starts):
            memory[lane] = memory[lane] if start.memory is None else start.memory
        return memory

    def _choose(
        self, step: int, lanes: np.ndarray, view: View, rng: SharedGenerator
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Each lane's action, with features hidden where the plan's scope says so."""
        policy, plan = self.world.policy, self.plan
        self.ages: Any = step - self.leads[lanes] if self.last_lead else step
        starting = np.flatnonzero(self.leads[lanes] == step) if step <= self.last_lead else lanes[:0]
        if len(starting):
            self.origins[lanes[starting]] = view.rows[starting]
            if self.restarts:
                self.fleet.restart_time_limits(starting)
        observed = self._observed(lanes, view.rows)
        if observed is None or self.model is None:
            actions, memory = policy.act(view.rows, rng, view.legal, view.memory)
        else:
            actions, memory = act_masked(policy, self.model[self.places[lanes]], view, observed, rng)
            self._sample_blind_states(step, lanes, view, observed)
        if plan.first_actions is not None and len(starting):
            actions = actions.copy()
            actions[starting] = plan.first_actions[self.places[lanes[starting]]]
        return self.jitter(actions, lanes, rng) if self.jitter else actions, memory

    def _observed(self, lanes: np.ndarray, rows: np.ndarray) -> np.ndarray | None:
        if self.observed is None:
            return None
        scope, blind = self.plan.scope, self.ages >= 0
        if scope == "local":
            blind = blind & (rows == self.origins[lanes]).all(axis=1)
        elif isinstance(scope, int):
            blind = blind & (self.ages < scope)
        if isinstance(blind, bool):
            return self.observed[lanes] if blind else None
        return self.observed[lanes] | ~blind[:, None] if blind.any() else None

    def _sample_blind_states(self, step: int, lanes: np.ndarray, view: View, observed: np.ndarray) -> None:
        """Keeps one lane in 13, and only at one step in five if all are blind."""
        if self.plan.scope == "global" and (step + self.plan.seed) % 5:
            return
        chosen = np.flatnonzero(self.places[lanes] % 13 == step % 13)
        chosen = chosen[~observed[chosen].all(axis=1)]
        if len(chosen):
            self.played.blind_rows.append(with_masks(view.rows[chosen], view[chosen].legal))
            self.played.blind_lanes.append(self.places[lanes[chosen]])
