"""Finding out how an env can be restored, by stepping copies side by side before anything relies on them."""

import copy
import functools
from collections.abc import Callable
from dataclasses import replace

import gymnasium as gym
import numpy as np

from sverl_gym.errors import RestoreError
from sverl_gym.features.layout import Layout
from sverl_gym.randomness import global_state
from sverl_gym.simulator.clocks import LONGEST_EPISODE, find_clocks
from sverl_gym.simulator.cost import nominal_microseconds
from sverl_gym.simulator.fleet import CartPoleFleet
from sverl_gym.simulator.freezing import Factory, Frozen, freeze, freeze_as_new, freeze_for_reset
from sverl_gym.simulator.generators import generators, reseed
from sverl_gym.simulator.placing import find_placement, shows
from sverl_gym.simulator.probing import Player, Probe, probe, random_player, side_by_side, step_alike
from sverl_gym.simulator.simulator import Simulator
from sverl_gym.simulator.stack import env_name, is_stock

_COPY_MICROSECONDS = 100
_RANDOM_MICROSECONDS, _AGENT_MICROSECONDS = 150_000, 400_000
_RANDOM_PROBES, _AGENT_PROBES = 8, 6
_RANDOM_STEPS = 24


def prove(env: gym.Env, layout: Layout, factory: Factory | None, new_player: Callable[[], Player]) -> Simulator:
    """The simulator of an env, which is only read.

    Gymnasium's own envs are tried with a few random actions. Any other code may do something new late in an episode,
    or only for a player who gets that far, so it is also tried on whole episodes of the agent's.
    """
    agent = None if is_stock(env) else new_player
    proof = _Proof(Simulator(env_name(env), layout, freeze_for_reset(env, factory=factory)), agent)
    if not (repeats := proof.repeats()) and (rebuilt := freeze_as_new(env, factory)):
        proof = _Proof(Simulator(env_name(env), layout, rebuilt), agent)
        repeats = proof.repeats()
    if not repeats:
        raise RestoreError(
            f"Two copies of {env_name(env)}, given the same seed and actions, behaved differently. It draws from a "
            "generator that cannot be controlled (a module-level one, torch's, or the clock), or its copies "
            "share state. Draw from self.np_random, and keep all state on the instance."
        )
    return proof.finish()


class _Proof:
    def __init__(self, simulator: Simulator, new_player: Callable[[], Player] | None) -> None:
        self.simulator, self.layout, self.new_player = simulator, simulator.layout, new_player
        self._reached: dict[tuple[int, int], Frozen | None] = {}
        before = global_state()
        self.probes = self._play()
        after = global_state()
        simulator.draws_globally = (after[0] != before[0], after[1] != before[1])
        if any(simulator.draws_globally):
            self.probes = self._play()

    def repeats(self) -> bool:
        for one in self.probes[:3]:
            (first, seen), (second, _) = self.simulator.begin(one.seed), self.simulator.begin(one.seed)
            same_start = np.array_equal(self.layout.encode(seen), one.rows[0])
            if not same_start or not step_alike(first, second, one.script(), self.layout):
                return False
        return True

    def finish(self) -> Simulator:
        simulator, layout = self.simulator, self.layout
        copyable = simulator.blueprint.whole and all(map(self._copies_faithfully, self.probes[:3]))
        self._share_arrays()
        simulator.reusable = copyable and self._forgets_at_reset()
        if copyable and not simulator.reusable and self._resets_depend_on_count():
            simulator.cycles = True
            self.probes = self._play()
        simulator.copyable, probes = copyable, self.probes
        simulator.clocks = find_clocks(probes, self.reach, layout)
        if copyable:
            simulator.placement = find_placement(probes, self.reach, layout, simulator.clocks)
            simulator.vector_form = simulator.placement is not None and all(map(self._vector_form_matches, probes))
            ends = [(self.reach(one, len(one.actions)), one.rows[-1]) for one in probes[:3]]
            simulator.rebuilds_observations = all(shows(env, row, layout) for env, row in ends)
        simulator.sample_rows = np.concatenate([one.rows[:_RANDOM_STEPS] for one in probes])[:64]
        return simulator

    def reach(self, one: Probe, step: int) -> gym.Env:
        """A new env that has played a probe's first steps. Once copying is proved, each is played only once."""
        if frozen := self._reached.get((one.seed, step)):
            return frozen.thaw()
        env, _ = self.simulator.begin(one.seed)
        for action in copy.deepcopy(one.actions[:step]):
            env.step(action)
        if self.simulator.copyable and (frozen := freeze(env, ours=True)):
            self._reached[one.seed, step] = frozen.sharing(self.simulator.blueprint)
        return env

    def _play(self) -> list[Probe]:
        """As many probes as the env's cost allows, those of the agent first."""
        simulator = self.simulator

        def play(seed: int, steps: int, player: Player | None = None) -> Probe:
            env, observation = simulator.begin(seed)
            return probe(env, observation, self.layout, seed, steps, player or random_player(env.action_space, seed))

        first = play(0, 5)
        env = self.reach(first, 0)
        simulator.step_cost = nominal_microseconds(env, [functools.partial(env.step, a) for a in first.script()])
        simulator.reset_cost = _COPY_MICROSECONDS + nominal_microseconds(env, [functools.partial(env.reset, seed=0)])
        affordable = int(_RANDOM_MICROSECONDS / simulator.step_cost)
        count = int(np.clip(affordable // _RANDOM_STEPS, 2, _RANDOM_PROBES))
        at_random = [play(seed, int(np.clip(affordable // count, 4, _RANDOM_STEPS))) for seed in range(count)]
        played: list[Probe] = []
        left = _AGENT_MICROSECONDS / (simulator.step_cost + _COPY_MICROSECONDS)
        while self.new_player and left > 0 and len(played) < _AGENT_PROBES:
            played.append(play(count + len(played), int(np.clip(left, 50, LONGEST_EPISODE)), self.new_player()))
            left -= len(played[-1].rows)
        return played[:2] + at_random[:2] + played[2:] + at_random[2:]

    def _copies_faithfully(self, one: Probe) -> bool:
        step = (len(one.actions) + 1) // 2
        original = self.reach(one, step)
        frozen = freeze(original, ours=True)
        try:
            return frozen is not None and step_alike(original, frozen.thaw(), one.script(step), self.layout)
        except Exception:  # the copy came out broken
            return False

    def _share_arrays(self) -> None:
        """Let copies share large arrays, such as a price history, if the env only reads them."""
        private = self.simulator.blueprint
        self.simulator.blueprint = replace(private, share_arrays=True)
        try:
            for one in self.probes if private.arrays else ():
                side_by_side([self.reach(one, 0)], one.script(), self.layout)
        except ValueError, TypeError:
            self.simulator.blueprint = private

    def _forgets_at_reset(self) -> bool:
        used = self.reach(self.probes[-1], len(self.probes[-1].actions))
        return len(generators(used)) <= 1 and all(
            np.array_equal(self.layout.encode(used.reset(seed=one.seed)[0]), one.rows[0])
            and step_alike(used, self.reach(one, 0), one.script(), self.layout)
            for one in self.probes
        )

    def _resets_depend_on_count(self) -> bool:
        one = self.probes[0]
        later = self.simulator.new(one.seed)
        for _ in range(3):
            later.reset(seed=one.seed)
            first = self.simulator.new(one.seed)
            reseed(first, one.seed)
            reseed(later, one.seed)
            rows = self.layout.encode_many([env.reset(seed=one.seed)[0] for env in (first, later)])
            if not np.array_equal(*rows) or not step_alike(first, later, one.script()[:_RANDOM_STEPS], self.layout):
                return True
        return False

    def _vector_form_matches(self, one: Probe) -> bool:
        env = self.reach(one, 0)
        if not CartPoleFleet.suits(env):
            return False
        vector = CartPoleFleet([env], self.layout)
        for action, expected in zip(one.script(), side_by_side([env], one.script(), self.layout)[0], strict=True):
            rows, rewards, terminated, truncated = vector.step(np.array([action]))
            if not np.allclose([*rows[0], rewards[0], terminated[0] or truncated[0]], expected, 1e-7, 1e-9):
                return False
        return True
