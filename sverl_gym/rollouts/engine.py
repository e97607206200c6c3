"""The rollout engine: many envs in lockstep, with one call of the conditional and the policy per step."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import gymnasium as gym
import numpy as np

from sverl_gym.conditionals import Conditional
from sverl_gym.equations import require_finite
from sverl_gym.errors import InputError
from sverl_gym.features import Features
from sverl_gym.policy import Policy
from sverl_gym.randomness import SharedGenerator, derive_seed, private_globals
from sverl_gym.rollouts.acting import Expecting, View, act_masked, jittered
from sverl_gym.simulator import Simulator, Start
from sverl_gym.simulator.clocks import shortest

type Scope = str | int
type Choose = Callable[[int, np.ndarray, View, SharedGenerator], tuple[np.ndarray, np.ndarray | None]]
"""From the step, the running lanes and their view, to actions and the next memory."""


@dataclass(frozen=True)
class World:
    """The env and the agent, as every task needs them."""

    simulator: Simulator
    policy: Policy
    features: Features

    @property
    def step_cost(self) -> float:
        """Nominal microseconds for one step of one env, with the agent's decision."""
        return self.simulator.step_cost + self.policy.cost

    @property
    def most_lanes(self) -> int:
        """How many envs one task steps together: enough to hide the cost of a call, and few enough to hold."""
        return int(np.clip(2**21 // self.features.layout.n_columns, 32, 512))


class Moment(NamedTuple):
    """One step of the lanes that were still running."""

    step: int
    lanes: np.ndarray
    view: View
    actions: np.ndarray
    rewards: np.ndarray
    returned: np.ndarray | None
    """Whether the step led back to the lane's first observation, where that is being watched for."""
    ended: np.ndarray


def lockstep(
    world: World,
    envs: Sequence[gym.Env],
    view: View,
    choose: Choose,
    rng: SharedGenerator,
    most_steps: int,
    stop_on_return: bool = False,
) -> Iterator[Moment]:
    """Step the envs, which show `view`, until each has ended or taken `most_steps`."""
    fleet, lanes, origins = world.simulator.fleet(envs), np.arange(len(envs)), view.rows
    view = View(view.rows, fleet.legal(), view.memory)
    for step in range(most_steps):
        actions, memory = choose(step, lanes, view, rng)
        rows, rewards, terminated, truncated = fleet.step(actions.copy())
        if not np.isfinite(rewards.sum()):
            raise InputError(f"{world.simulator.name} returned a reward of NaN or infinity. Rewards must be finite.")
        ended = terminated | truncated
        returned = (rows == origins[lanes]).all(axis=1) & ~ended if stop_on_return else None
        if returned is not None:
            ended |= returned
        yield Moment(step, lanes, view, actions, rewards, returned, ended)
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


@dataclass
class Played:
    """What a batch of rollouts gave. `returns` is None if the allowance ran out, and NaN where one never ended."""

    returns: np.ndarray | None
    steps: np.ndarray
    """Env steps by rollout, replays included."""
    lengths: np.ndarray
    returned: np.ndarray
    rewards: np.ndarray | None = None
    """`(m, T)`, undiscounted."""
    blind_rows: list[np.ndarray] = field(default_factory=list)
    """An even sample of the states in which features were hidden, and the lanes that they came from."""
    blind_lanes: list[np.ndarray] = field(default_factory=list)

    @classmethod
    def nothing(cls, count: int) -> Played:
        return cls(None, np.zeros(count), np.zeros(count, np.int64), np.zeros(count, bool))


def roll_out(world: World, model: Conditional | Expecting | None, starts: Sequence[Start], plan: Plan) -> Played:
    """Play the plan. `starts` has one entry for each stream."""
    count, streams = len(plan.streams), plan.streams.tolist()
    replays = np.array([starts[stream].steps for stream in streams], dtype=float)
    played, left = Played.nothing(count), plan.allowance - replays.sum()
    if left < count:
        return played
    seeds = np.random.default_rng(derive_seed(plan.seed, "envs")).integers(2**62, size=len(starts)).tolist()
    rng = SharedGenerator(np.random.PCG64(plan.seed), plan.streams)
    clocks = world.simulator.clocks
    limit = shortest(plan.horizon, clocks.declared, _steps_that_count(plan.gamma))
    returns, last_paid, history = np.zeros(count), np.zeros(count, np.int64), []
    with private_globals(derive_seed(plan.seed, "globals")):
        envs = [world.simulator.open(starts[stream], seeds[stream]) for stream in streams]
        view = _view_of(world, starts)[plan.streams]
        actor = _Actor(world, model, plan, view.rows, played)
        for moment in lockstep(world, envs, view, actor, rng, limit or clocks.patience, plan.stop_on_return):
            lanes, rewards = moment.lanes, moment.rewards
            returns[lanes] += plan.gamma**moment.step * rewards
            played.lengths[lanes] = moment.step + 1
            if limit is None:
                last_paid[lanes[rewards != 0]] = moment.step
            if moment.returned is not None:
                played.returned[lanes] = moment.returned
            if plan.keep_rewards:
                history.append((lanes, rewards))
            left -= len(lanes)
            if left < len(lanes) and left < len(lanes) - moment.ended.sum() and moment.step + 1 != limit:
                return Played(None, replays + played.lengths, played.lengths, played.returned)
    if limit is None:  # a loop that has stopped paying has a finite return
        running = lanes[~moment.ended]
        returns[running[last_paid[running] > clocks.patience // 2]] = np.nan
    played.returns, played.steps = returns, replays + played.lengths
    if plan.keep_rewards:
        played.rewards = np.zeros((count, len(history)))
        for step, (lanes, rewards) in enumerate(history):
            played.rewards[lanes, step] = rewards
    return played


def finite_returns(world: World, played: Played, coalitions: np.ndarray | None = None) -> np.ndarray:
    """The returns, or an error that names a coalition (by default the full one) whose rollout never ended."""
    assert played.returns is not None
    seen = np.ones((len(played.returns), len(world.features)), bool) if coalitions is None else coalitions
    return require_finite(played.returns, seen, world.features.names)


def _steps_that_count(gamma: float) -> int | None:
    """After this many steps, the discount leaves less than a millionth of a reward."""
    return None if gamma >= 1 else 1 if gamma <= 0 else int(np.log(1e-6) / np.log(gamma)) + 1


def _view_of(world: World, starts: Sequence[Start]) -> View:
    rows, size = np.array([start.row for start in starts]), world.policy.memory_size
    if not size:
        return View(rows)
    return View(rows, None, np.array([np.zeros(size, np.float32) if s.memory is None else s.memory for s in starts]))


class _Actor:
    """Chooses each lane's action, hiding features where the plan's scope says so."""

    def __init__(
        self, world: World, model: Conditional | Expecting | None, plan: Plan, origins: np.ndarray, played: Played
    ) -> None:
        self.policy, self.model, self.plan, self.origins, self.played = world.policy, model, plan, origins, played
        self.observed = None if plan.coalitions is None else world.features.expand(plan.coalitions)

    def __call__(
        self, step: int, lanes: np.ndarray, view: View, rng: SharedGenerator
    ) -> tuple[np.ndarray, np.ndarray | None]:
        observed = self._observed(step, lanes, view.rows)
        if observed is None or self.model is None:
            actions, memory = self.policy.act(view.rows, rng, view.legal, view.memory)
        else:
            actions, memory = act_masked(self.policy, self.model, view, observed, rng)
            self._sample_blind_states(step, lanes, view.rows, observed)
        if step == 0 and self.plan.first_actions is not None:
            actions = self.plan.first_actions
        if actions.dtype.kind == "f":
            actions = jittered(actions, self.policy.actions.space, rng)
        return actions, memory

    def _observed(self, step: int, lanes: np.ndarray, rows: np.ndarray) -> np.ndarray | None:
        scope = self.plan.scope
        if self.observed is None or (isinstance(scope, int) and step >= scope):
            return None
        if scope != "local" or step == 0:
            return self.observed[lanes]
        back = (rows == self.origins[lanes]).all(axis=1)
        return self.observed[lanes] | ~back[:, None] if back.any() else None

    def _sample_blind_states(self, step: int, lanes: np.ndarray, rows: np.ndarray, observed: np.ndarray) -> None:
        """Keeps one lane in 13, and only at one step in five if all are blind."""
        if self.plan.scope == "global" and (step + self.plan.seed) % 5:
            return
        chosen = np.flatnonzero(lanes % 13 == step % 13)
        chosen = chosen[~observed[chosen].all(axis=1)]
        if len(chosen):
            self.played.blind_rows.append(rows[chosen])
            self.played.blind_lanes.append(lanes[chosen])
