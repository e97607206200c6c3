"""Private copies of the caller's env, started afresh or restored to a state, by methods proved on that env."""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import gymnasium as gym
import numpy as np

from sverl_gym.errors import RestoreError
from sverl_gym.features.layout import Layout
from sverl_gym.randomness import global_state
from sverl_gym.simulator.clocks import find_clocks
from sverl_gym.simulator.cost import nominal_microseconds
from sverl_gym.simulator.fleet import CartPoleFleet, Fleet
from sverl_gym.simulator.freezing import Factory, Frozen, freeze, freeze_for_reset, generators, reseed
from sverl_gym.simulator.placing import find_placement, shown_by
from sverl_gym.simulator.probing import OwnGenerators, Probe, probe, side_by_side, step_alike
from sverl_gym.simulator.stack import env_name, mask_method
from sverl_gym.simulator.units import hold_statistics

_PROBE_MICROSECONDS = 150_000
_PROBE_STEPS = 24
_PROBES = 8
_RESETS_CYCLED = 60


@dataclass(frozen=True)
class Replay:
    """A reset and the actions that followed it."""

    seed: int | None
    options: dict[str, Any] | None
    actions: Sequence[Any]
    before: Frozen | None = None
    """The env before a recorded reset. None stands for `Simulator.begin(seed)`."""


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


class Simulator:
    """Makes independent copies of an env. The env itself is only read."""

    def __init__(self, env: gym.Env, layout: Layout, factory: Factory | None = None) -> None:
        self.layout = layout
        self.name = env_name(env)
        self._own_generators = self._cycles = False
        self._blueprint = freeze_for_reset(env, factory=factory)
        probes = self._probe()
        if not self._repeats(probes) and self._blueprint.whole:
            self._blueprint = freeze_for_reset(env, factory=factory, rebuild=True)
            probes = self._probe()
        if not self._repeats(probes):
            raise RestoreError(
                f"Two copies of {self.name}, given the same seed and actions, behaved differently. It draws from a "
                "generator that cannot be controlled (a module-level one, torch's, or the clock), or its copies "
                "share state. Draw from self.np_random, and keep all state on the instance."
            )
        self.copyable = self._copies_faithfully(probes)
        self._share_arrays(probes)
        self._reusable = self.copyable and self._forgets_at_reset(probes)
        self._cycles = self.copyable and not self._reusable and self._resets_depend_on_count(probes)
        if self._cycles:
            probes = self._probe()
        self.probes = probes
        self.clocks = find_clocks(probes, self._reach, layout)
        self.placement = find_placement(probes, self._reach, layout, self.clocks) if self.copyable else None
        self._after_reset = freeze(self._reach(probes[0], 0), ours=True) if self.placement else None
        self._fleet = CartPoleFleet if self.placement and self._vector_form_matches(probes) else Fleet
        self.has_masks = mask_method(self.new()) is not None

    @property
    def restore_method(self) -> str:
        return "copy" if self.copyable else "replay"

    def new(self, seed: int = 0, render_mode: str | None = None) -> gym.Env:
        """A copy that is ready to be reset. It draws nothing unless it is given a `render_mode`."""
        env = self.adopt(self._blueprint.thaw(seed), seed)
        if render_mode:
            env.unwrapped.render_mode = render_mode
        return env

    def begin(self, seed: int, spare: gym.Env | None = None) -> tuple[gym.Env, Any]:
        """An env at the start of the episode that `seed` names, and its observation. `spare` may be used for it."""
        env = spare if spare is not None and self._reusable else self.new(seed)
        for earlier in range(seed % _RESETS_CYCLED if self._cycles else 0):
            env.reset(seed=seed + earlier)
        return env, env.reset(seed=seed)[0]

    def open(self, start: Start, seed: int) -> gym.Env:
        """An env in the given state, with its clock restarted and randomness of its own from here on."""
        if start.frozen:
            return start.frozen.thaw(seed)
        if start.replay:
            env = self.adopt(self.play_back(start.replay, start.row))
            reseed(env, seed)
            self.clocks.restart(env)
            return env
        assert self.placement and self._after_reset
        env = self._after_reset.thaw(seed)
        self.placement.place(env, start.row)
        return env

    def capture(self, env: gym.Env, row: np.ndarray) -> Start:
        """The present state of one of our own copies, which is left as it is."""
        running = self._frozen(env)
        restarted = self.adopt(running.thaw())
        self.clocks.restart(restarted)
        return Start(row, self._frozen(restarted))

    def play_back(self, replay: Replay, row: np.ndarray) -> gym.Env:
        """The env after a replay, which must arrive at `row`."""
        if replay.before:
            env = replay.before.thaw()
            observation = env.reset(seed=replay.seed, options=copy.deepcopy(replay.options))[0]
        else:
            env, observation = self.begin(replay.seed or 0)
        self.advance(env, observation, replay.actions, row)
        return env

    def advance(self, env: gym.Env, observation: Any, actions: Sequence[Any], row: np.ndarray) -> None:
        """Take the actions, and check that they lead to `row`."""
        for action in copy.deepcopy(actions):
            observation = env.step(action)[0]
        if not np.array_equal(self.layout.encode(observation), row):
            raise RestoreError(
                f"Replaying {len(actions)} steps of {self.name} did not lead back to the same observation. Something "
                "other than step() changed the env, or it draws from a generator that cannot be controlled. Use "
                "sv.snapshot(env, observation) at the state, and draw only from self.np_random."
            )

    def adopt(self, env: gym.Env, seed: int = 0) -> gym.Env:
        """Make a thawed copy fit for rollouts."""
        hold_statistics(env)
        if self._own_generators and not isinstance(env, OwnGenerators):
            return OwnGenerators(env, seed)
        return env

    def fleet(self, envs: Sequence[gym.Env]) -> Fleet:
        plain = self._fleet is Fleet or not CartPoleFleet.suits(envs[0])
        return Fleet(envs, self.layout) if plain else self._fleet(envs, self.layout)

    def shows(self, env: gym.Env, row: np.ndarray) -> bool:
        """Whether the observation rebuilt from a copy's present state is `row`."""
        try:
            return bool(np.allclose(self.layout.encode(shown_by(env)), row, rtol=2e-7, atol=1e-12))
        except Exception:  # the observation is made in a way that cannot be followed from outside
            return False

    @functools.cached_property
    def rebuilds_observations(self) -> bool:
        return all(self.shows(self._reach(probe, len(probe.actions)), probe.rows[-1]) for probe in self.probes[:3])

    def _frozen(self, env: gym.Env) -> Frozen:
        if (frozen := freeze(env, ours=True)) is None:
            raise RestoreError(f"{self.name} could be copied early in an episode, but not in this state.")
        return frozen.sharing(self._blueprint)

    def _reach(self, probe: Probe, step: int) -> gym.Env:
        env, _ = self.begin(probe.seed)
        for action in copy.deepcopy(probe.actions[:step]):
            env.step(action)
        return env

    def _probe(self) -> list[Probe]:
        """Play the probes, as many as the env's cost allows, and find out on the way which generators it uses."""
        before = global_state()
        first = probe(*self.begin(0), self.layout, 0, 5)
        env = self._reach(first, 0)
        self.step_cost = nominal_microseconds(env, [functools.partial(env.step, a) for a in first.script()])
        self.reset_cost = 60 + nominal_microseconds(env, [functools.partial(env.reset, seed=0)])
        affordable = int(_PROBE_MICROSECONDS / self.step_cost)
        count = int(np.clip(affordable // _PROBE_STEPS, 2, _PROBES))
        length = int(np.clip(affordable // count, 4, _PROBE_STEPS))
        probes = [probe(*self.begin(seed), self.layout, seed, length) for seed in range(count)]
        if global_state() != before and not self._own_generators:
            self._own_generators = True
            return self._probe()
        return probes

    def _repeats(self, probes: Sequence[Probe]) -> bool:
        for one in probes[:3]:
            (first, seen), (second, _) = self.begin(one.seed), self.begin(one.seed)
            same_start = np.array_equal(self.layout.encode(seen), one.rows[0], equal_nan=True)
            if not same_start or not step_alike(first, second, one.script(), self.layout):
                return False
        return True

    def _copies_faithfully(self, probes: Sequence[Probe]) -> bool:
        for one in probes[:3] if self._blueprint.whole else ():
            step = (len(one.actions) + 1) // 2
            original = self._reach(one, step)
            frozen = freeze(original, ours=True)
            try:
                if frozen is None or not step_alike(original, frozen.thaw(), one.script(step), self.layout):
                    return False
            except Exception:  # the copy came out broken
                return False
        return self._blueprint.whole

    def _share_arrays(self, probes: Sequence[Probe]) -> None:
        """Let copies share large arrays, such as a price history, if the env only reads them."""
        private = self._blueprint
        self._blueprint = replace(private, share_arrays=True)
        try:
            for one in probes if private.arrays else ():
                side_by_side([self._reach(one, 0)], one.script(), self.layout)
        except (ValueError, TypeError):
            self._blueprint = private

    def _forgets_at_reset(self, probes: Sequence[Probe]) -> bool:
        """Whether a used env, reset with a seed, is as good as a new one."""
        used = self._reach(probes[-1], len(probes[-1].actions))
        if len(generators(used)) > 1:
            return False
        for one in probes:
            if not np.array_equal(self.layout.encode(used.reset(seed=one.seed)[0]), one.rows[0]):
                return False
            if not step_alike(used, self._reach(one, 0), one.script(), self.layout):
                return False
        return True

    def _resets_depend_on_count(self, probes: Sequence[Probe]) -> bool:
        """Whether the env goes through its levels in turn, so that a new copy would always play the first."""
        seed = probes[0].seed
        later = self.new(seed)
        for _ in range(min(len(probes), 3)):
            later.reset(seed=seed)
            first = self.new(seed)
            reseed(first, seed)
            reseed(later, seed)
            rows = self.layout.encode_many([env.reset(seed=seed)[0] for env in (first, later)])
            if not np.array_equal(*rows) or not step_alike(first, later, probes[0].script(), self.layout):
                return True
        return False

    def _vector_form_matches(self, probes: Sequence[Probe]) -> bool:
        for one in probes:
            env = self._reach(one, 0)
            if not CartPoleFleet.suits(env):
                return False
            vector = CartPoleFleet([env], self.layout)
            for action, expected in zip(one.script(), side_by_side([env], one.script(), self.layout)[0], strict=True):
                rows, rewards, terminated, truncated = vector.step(np.array([action]))
                if not np.allclose([*rows[0], rewards[0], terminated[0] or truncated[0]], expected, 1e-7, 1e-9):
                    return False
        return True
