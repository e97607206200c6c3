"""Keeping states so that they can be explained later."""

import copy
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from sverl_gym.errors import InputError, RestoreError
from sverl_gym.features.tracing import layers
from sverl_gym.randomness import global_state, private_globals
from sverl_gym.simulator.fleet import Replay
from sverl_gym.simulator.freezing import FrozenEnv, freeze, freeze_for_reset
from sverl_gym.simulator.stack import env_name, is_left_out, is_stock, legal_actions, read_reward, renew_world
from sverl_gym.simulator.vec_envs import plain_env


@dataclass(eq=False)
class Tape:
    """One recorded episode. `observations[t]` is what the agent saw before `actions[t]`."""

    before: FrozenEnv | None
    """The env just before its reset, or None if it could not be copied."""
    seed: int | None
    options: dict[str, Any] | None
    observations: list[Any] = field(default_factory=list)
    actions: list[Any] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    masks: list[np.ndarray | None] = field(default_factory=list)
    draws: dict[int, Any] = field(default_factory=dict)
    terminated: bool = False
    ended: bool = False
    """Whether the episode was played to its end."""

    def replay(self, step: int | None = None) -> Replay:
        return Replay(self.seed, self.options, self.actions[:step], self.before, self.draws)

    def snapshot(self, step: int) -> Snapshot:
        return Snapshot(self.observations[step], tape=self, step=step)

    def decisions(self) -> list[Snapshot]:
        """A snapshot for each step at which an action was taken."""
        return [self.snapshot(step) for step in range(len(self.actions))]


@dataclass(frozen=True, eq=False)
class Snapshot:
    """One state of a simulator, with the observation that it showed. `snapshot` and `Recorder` make them."""

    observation: Any
    frozen: FrozenEnv | None = field(default=None, repr=False)
    tape: Tape | None = field(default=None, repr=False)
    step: int = 0


class Recorder(gym.Wrapper):
    """Remembers episodes, so that any state that passes through it can be explained later.

    Put it outside the other Gymnasium wrappers, and pass the wrapped env to `explain`. It keeps each episode's
    actions and observations, and a copy of the env before the reset. `max_episodes` keeps only the latest ones.
    """

    def __init__(self, env: gym.Env, max_episodes: int | None = None) -> None:
        if not isinstance(env, gym.Env):
            raise InputError(
                f"Recorder wraps a gymnasium.Env, not a {type(env).__name__}. For a VecEnv, wrap the env inside: "
                "DummyVecEnv([lambda: sv.Recorder(gym.make(...))])."
            )
        super().__init__(env)
        self.tapes: deque[Tape] = deque(maxlen=max_episodes)
        self._watch_globals = not is_stock(env)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        renew_world(self.unwrapped)
        self.np_random  # noqa: B018 - creates the generator, so that an unseeded reset can be repeated
        try:
            before: FrozenEnv | None = freeze_for_reset(self.env)
        except RestoreError:
            before = None
        if before and self.tapes and self.tapes[-1].before:
            before = before.sharing(self.tapes[-1].before)
        globals_before = self._watch_globals and global_state()
        observation, info = self.env.reset(seed=seed, options=options)
        self.tapes.append(Tape(before, seed, copy.deepcopy(options)))
        self._note(observation, globals_before)
        return observation, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if not self.tapes:
            raise InputError("Recorder was stepped before a reset. Wrap the env first, then call reset().")
        taken, globals_before = copy.deepcopy(action), self._watch_globals and global_state()
        observation, reward, terminated, truncated, info = self.env.step(action)
        tape = self.tapes[-1]
        tape.actions.append(taken)
        tape.rewards.append(read_reward(self.env, reward))
        tape.terminated, tape.ended = bool(terminated), bool(terminated or truncated)
        self._note(observation, globals_before)
        return observation, reward, terminated, truncated, info

    def snapshots(self, episode: int = -1) -> list[Snapshot]:
        """The states in which an episode's actions were taken. By default, the latest episode with any."""
        played = [tape for tape in self.tapes if tape.actions]
        if not -len(played) <= episode < len(played):
            raise InputError(f"There is no episode {episode}: the Recorder holds {len(played)} with at least one step.")
        return played[episode].decisions()

    def _note(self, observation: Any, globals_before: Any) -> None:
        tape = self.tapes[-1]
        if globals_before and global_state() != globals_before:
            tape.draws[len(tape.observations)] = globals_before
        tape.observations.append(copy.deepcopy(observation))
        tape.masks.append(legal_actions(self.env))


def snapshot(env: Any, observation: Any) -> Snapshot:
    """The env's present state. The caller vouches that the env now shows `observation`.

    Box2D envs, and others that cannot be copied, must be under a `Recorder`. So must the env of a recurrent agent,
    whose memory is rebuilt from the episode so far.
    """
    plain = plain_env(env)
    frozen, tape = freeze(plain), next(tapes(plain), None)
    if frozen is None and tape is None:
        raise RestoreError(
            f"{env_name(plain)} cannot be copied in mid-episode; it is restored by replaying the episode. Wrap it "
            "before the reset, as in env = sv.Recorder(env)."
        )
    return Snapshot(copy.deepcopy(observation), frozen, tape, len(tape.actions) if tape else 0)


def recorder_in(env: gym.Env) -> Recorder | None:
    return next((layer for layer in layers(env) if isinstance(layer, Recorder)), None)


def tapes(env: gym.Env) -> Iterator[Tape]:
    """The episodes recorded anywhere in the stack, newest first, as the outermost wrapper showed them."""
    recorder = recorder_in(env)
    return (from_outside(env, tape) for tape in reversed(recorder.tapes if recorder else ()))


def from_outside(env: gym.Env, tape: Tape) -> Tape:
    """The episode as `env` showed it, if a Recorder inside other wrappers of that stack recorded it."""
    recorder = recorder_in(env)
    outer = layers(env)[: layers(env).index(recorder)] if recorder else []
    if all(map(is_left_out, outer)) or not recorder or tape.before is None or tape not in recorder.tapes:
        return tape
    twin = freeze_for_reset(env, swap=(recorder, tape.before.thaw())).thaw()
    # The copy leaves Recorders out, so one is put back where the original stood, to check the replay by.
    above = layers(twin)[sum(not is_left_out(layer) for layer in outer) - 1]
    above.env = inside = Recorder(above.env)
    again, replay = Recorder(twin), tape.replay()
    with private_globals(0):
        replay.act(again, replay.reset(again))
    if not data_equivalence(inside.tapes[0].observations[-1], tape.observations[-1], exact=True):
        raise RestoreError(
            "A recorded episode could not be repeated through the wrappers outside the Recorder: they change actions "
            "or draw random numbers. Make the Recorder the outermost Gymnasium wrapper."
        )
    return again.tapes[0]
