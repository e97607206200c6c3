"""The simulator of single envs: private copies of the caller's, started afresh or restored to a state."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from typing import Any

import gymnasium as gym
import numpy as np

from sverl_gym.errors import RestoreError
from sverl_gym.features.layout import Layout
from sverl_gym.simulator.fleet import CartPoleFleet, EnvFleet, Fleet, Replay, Start
from sverl_gym.simulator.freezing import Factory, FrozenEnv, freeze
from sverl_gym.simulator.generators import OwnGenerators, reseed
from sverl_gym.simulator.placing import Placement
from sverl_gym.simulator.stack import raw_rewards, renew_world
from sverl_gym.simulator.units import hold_statistics
from sverl_gym.simulator.vec_envs import plain_env


@dataclass(frozen=True)
class Cycle:
    """For an env whose episodes depend on earlier ones: the env as it stands before each episode of a long run."""

    checkpoints: tuple[FrozenEnv, ...]
    stride: int
    """The episodes from one checkpoint to the next. Those in between are reached by resets."""
    shares: np.ndarray
    """The cumulative share of each episode of the run."""

    def before(self, seed: int, seeds_resets: bool) -> gym.Env:
        """The env before an episode that the seed draws."""
        episode = int(self.shares.searchsorted(np.random.default_rng([seed, 1]).random()))
        env = self.checkpoints[episode // self.stride].thaw(seed)
        for earlier in range(episode % self.stride):
            env.reset(seed=seed + 1 + earlier if seeds_resets else None)
        return env


@dataclass(frozen=True, eq=False)
class Copies:
    """Makes independent envs from a frozen one, or from the caller's function. `judging` decides the fields."""

    name: str
    layout: Layout
    blueprint: FrozenEnv | None
    factory: Factory | None = None
    most_lanes: int = 512
    masks: bool = True
    draws_globally: tuple[bool, bool] = (False, False)
    """Whether the env draws from Python's and from NumPy's global generator. Each copy is then given its own."""
    reusable: bool = False
    """A used env is reset and played again, in place of a new one."""
    seeds_resets: bool = True
    """If False, an env gets a seed only at its first reset, as under `evaluate_policy`. A seed might rewind it."""
    cycle: Cycle | None = None
    placement: Placement | None = None
    vector_form: bool = False
    _spares: list[gym.Env] = field(default_factory=list, init=False)
    _built: list[Any] = field(default_factory=list, init=False)
    """The envs whose constructor ran. A mere copy holds nothing of its own to close."""

    def __reduce__(self) -> tuple:
        return Copies, tuple(getattr(self, one.name) for one in fields(self) if one.init)

    @property
    def long_lived(self) -> bool:
        return self.reusable and (self.blueprint is None or self.most_lanes == 1)

    @contextmanager
    def open(self, starts: Sequence[Start], seeds: Sequence[int]) -> Iterator[Fleet]:
        try:
            envs, rows = zip(*map(self.restore, starts, seeds, strict=True), strict=True)
            if self.vector_form and CartPoleFleet.suits(envs[0]):
                yield CartPoleFleet(envs, np.array(rows))
            else:
                yield EnvFleet(envs, np.array(rows), self.layout, self.masks)
        except BaseException:
            self.close()
            raise
        if not self.reusable:
            self.close()
        elif self.long_lived or all(start.row is None for start in starts):
            self._spares[:] = [*self._spares, *envs][: self.most_lanes]

    def close(self) -> None:
        self._spares.clear()
        while self._built:
            self._built.pop().close()

    def new(self, seed: int | None = 0, *, keep: bool = False) -> gym.Env:
        """An env that is ready to be reset. With `keep`, closing it is up to the caller."""
        if self.blueprint:
            made = env = self.cycle.before(seed or 0, self.seeds_resets) if self.cycle else self.blueprint.thaw(seed)
        else:
            assert self.factory
            env = raw_rewards(plain_env(made := self.factory()))
        if not (self.blueprint and self.blueprint.whole):
            self._built.extend([] if keep else [made])
            if seed is not None:
                reseed(env, seed)
        return self.adopt(env, seed or 0)

    def begin(self, seed: int, recorded: bool = False) -> tuple[gym.Env, Any]:
        """An env at the start of the episode that `seed` names, and its observation."""
        seeded = self.seeds_resets or recorded or not (self._spares or self.cycle)
        if not self._spares:
            env = self.new(seed)
        elif not self.long_lived:
            env = self._spares.pop()
        else:
            env = self.adopt(self._spares.pop(), seed)
            renew_world(env.unwrapped)
            reseed(env, seed)
        return env, env.reset(seed=seed if seeded else None)[0]

    def restore(self, start: Start, seed: int) -> tuple[gym.Env, np.ndarray]:
        """An env in the given state, with randomness of its own from here on, and the row that it shows."""
        if start.row is None:
            env, observation = self.begin(seed)
            return env, self.layout.encode(observation)
        if start.frozen:
            env = self.adopt(start.frozen.thaw(seed), seed)
        elif start.replay:
            env = self.adopt(self.play_back(start.replay, start.row))
            reseed(env, seed)
        else:
            assert self.placement
            env = self.placement.open(start.row, seed)
        return env, start.row

    def capture(self, env: gym.Env, row: np.ndarray) -> Start:
        """The present state of one of our own copies, which is left as it is."""
        if (frozen := freeze(env, ours=True)) is None or self.blueprint is None:
            raise RestoreError(f"{self.name} could be copied early in an episode, but not in this state.")
        return Start(row, frozen.sharing(self.blueprint))

    def play_back(self, replay: Replay, row: np.ndarray) -> gym.Env:
        """The env after a replay, which must arrive at `row`."""
        if replay.before:
            env = replay.before.thaw()
            self._built.extend([] if replay.before.whole else [env])
            observation = replay.reset(env)
        else:
            env, observation = self.begin(replay.seed or 0, recorded=not self.cycle)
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
