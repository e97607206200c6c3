"""Private copies of the caller's env, started afresh or restored to a state."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np

from sverl_gym.errors import RestoreError
from sverl_gym.features.layout import Layout
from sverl_gym.simulator.clocks import Clocks
from sverl_gym.simulator.fleet import CartPoleFleet, Fleet
from sverl_gym.simulator.freezing import Frozen, freeze
from sverl_gym.simulator.generators import OwnGenerators, reseed
from sverl_gym.simulator.placing import Placement, shows
from sverl_gym.simulator.replay import Replay
from sverl_gym.simulator.units import hold_statistics

_RESETS_CYCLED = 60


@dataclass(frozen=True)
class Start:
    """A state that rollouts can begin in: a copy, or a replay, or with neither, one to be set from `row`."""

    row: np.ndarray
    frozen: Frozen | None = None
    replay: Replay | None = None
    memory: np.ndarray | None = None

    @property
    def steps(self) -> int:
        """The env steps that opening it takes."""
        return len(self.replay.actions) if self.replay else 0

    @property
    def how(self) -> str:
        return "copy" if self.frozen else "replay" if self.replay else "set from the observation"


@dataclass
class Simulator:
    """Makes independent copies of an env, by the methods that `prove` has shown to work on it."""

    name: str
    layout: Layout
    blueprint: Frozen
    draws_globally: tuple[bool, bool] = (False, False)
    """Whether the env draws from Python's and from NumPy's global generator. Each copy is then given its own."""
    copyable: bool = False
    """A copy made in mid-episode behaves like the original. Otherwise states are restored by replay."""
    reusable: bool = False
    """A used copy, reset with a seed, is as good as a new one."""
    cycles: bool = False
    """Resets go through levels in turn, so a new copy is reset a number of times first."""
    vector_form: bool = False
    clocks: Clocks = field(default_factory=Clocks)
    placement: Placement | None = None
    rebuilds_observations: bool = False
    """The observation can be worked out from the env's present state."""
    step_cost: float = 0.0
    reset_cost: float = 0.0
    """Both in nominal microseconds."""
    sample_rows: np.ndarray = field(default_factory=lambda: np.empty(0))
    """Some observations that the env has shown."""

    def new(self, seed: int = 0, render_mode: str | None = None) -> gym.Env:
        """A copy that is ready to be reset. It draws nothing unless it is given a `render_mode`."""
        env = self.adopt(self.blueprint.thaw(seed), seed)
        if render_mode:
            env.unwrapped.render_mode = render_mode
        return env

    def begin(self, seed: int, spare: gym.Env | None = None) -> tuple[gym.Env, Any]:
        """An env at the start of the episode that `seed` names, and its observation. `spare` may be used for it."""
        env = spare if spare is not None and self.reusable else self.new(seed)
        for earlier in range(seed % _RESETS_CYCLED if self.cycles else 0):
            env.reset(seed=seed + earlier)
        return env, env.reset(seed=seed)[0]

    def open(self, start: Start, seed: int) -> gym.Env:
        """An env in the given state, with its clock restarted and randomness of its own from here on."""
        if start.frozen:
            env = self.adopt(start.frozen.thaw(seed), seed)
        elif start.replay:
            env = self.adopt(self.play_back(start.replay, start.row))
            reseed(env, seed)
        else:
            assert self.placement
            return self.placement.open(start.row, seed)
        self.clocks.restart(env)
        return env

    def capture(self, env: gym.Env, row: np.ndarray) -> Start:
        """The present state of one of our own copies, which is left as it is."""
        if (frozen := freeze(env, ours=True)) is None:
            raise RestoreError(f"{self.name} could be copied early in an episode, but not in this state.")
        return Start(row, frozen.sharing(self.blueprint))

    def play_back(self, replay: Replay, row: np.ndarray) -> gym.Env:
        """The env after a replay, which must arrive at `row`."""
        if replay.before:
            env = replay.before.thaw()
            observation = replay.reset(env)
        else:
            env, observation = self.begin(replay.seed or 0)
        self.advance(env, observation, replay, row)
        return env

    def advance(self, env: gym.Env, observation: Any, replay: Replay, row: np.ndarray) -> None:
        """Take a replay's actions, and check that they lead to `row`."""
        if not np.array_equal(self.layout.encode(replay.act(env, observation)), row):
            raise RestoreError(
                f"Replaying {len(replay.actions)} steps of {self.name} did not lead back to the same observation. "
                "Something other than step() changed the env, or it draws from a generator that cannot be controlled. "
                "Use sv.snapshot(env, observation) at the state, and draw only from self.np_random."
            )

    def adopt(self, env: gym.Env, seed: int = 0) -> gym.Env:
        """Make a thawed copy fit for rollouts."""
        hold_statistics(env)
        if any(self.draws_globally) and not isinstance(env, OwnGenerators):
            return OwnGenerators(env, seed, python=self.draws_globally[0])
        return env

    def fleet(self, envs: Sequence[gym.Env]) -> Fleet:
        return (CartPoleFleet if self.vector_form and CartPoleFleet.suits(envs[0]) else Fleet)(envs, self.layout)

    def live(self, env: gym.Env, row: np.ndarray) -> Frozen | None:
        """A copy of the caller's env, if it can be shown to stand in a state with this observation."""
        frozen = freeze(env) if self.copyable and self.rebuilds_observations else None
        return frozen if frozen and shows(self.adopt(frozen.thaw()), row, self.layout) else None
