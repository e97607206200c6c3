"""From the state that the caller passes to the simulator states that it stands for."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sverl_gym.errors import InputError, RestoreError
from sverl_gym.explainer.problem import Problem
from sverl_gym.features import read_state
from sverl_gym.rollouts.acting import View
from sverl_gym.rollouts.occupancy import Episodes
from sverl_gym.rollouts.starts import OneOf, Starts, Visited, recall
from sverl_gym.simulator import Replay, Snapshot, Start
from sverl_gym.simulator.endings import has_terminated, is_terminal_observation
from sverl_gym.simulator.freezing import freeze
from sverl_gym.simulator.recorder import tapes
from sverl_gym.simulator.stack import env_name, layers, mask_method

_ENOUGH_OCCURRENCES = 4000
_GROUPS = 16

BLANK_MEMORY = (
    "The observation was not recorded, so the recurrent agent is taken to see it first, with an empty memory."
)


@dataclass(frozen=True)
class State:
    row: np.ndarray
    snapshot: Snapshot | None = None


class Locator:
    """Serves one call, as the caller's env may move on between calls."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.notes: list[str] = []
        self._recorded: dict[bytes, Snapshot] = {}
        self._unread: Iterator | None = None
        self._views: dict[tuple[int, ...], View] = {}

    def read(self, state: Any) -> State:
        """An observation or a snapshot, checked."""
        snapshot = state if isinstance(state, Snapshot) else None
        row = read_state(self.problem.layout, snapshot.observation if snapshot else state)
        return self.checked(State(row, snapshot))

    def checked(self, state: State) -> State:
        problem, snapshot = self.problem, state.snapshot
        if snapshot and snapshot.tape and snapshot.tape.terminated and snapshot.step == len(snapshot.tape.actions):
            raise _terminal(problem, state.row)
        if is_terminal_observation(problem.env, problem.layout.decode(problem.units(state.row))):
            raise _terminal(problem, state.row)
        return state

    def view(self, states: list[State]) -> View:
        """The states with their action masks and the agent's memory, where there are any."""
        key = tuple(map(id, states))
        if key not in self._views:
            legal = self.masks(states) if self.problem.has_masks else None
            memories = self._memories(states) if self.problem.policy.memory_size else None
            self._views[key] = View(np.array([state.row for state in states]), legal, memories)
        return self._views[key]

    def masks(self, states: list[State]) -> np.ndarray:
        return np.array([self._legal(state) for state in states])

    def starts(self, state: State) -> Starts:
        """The simulator states to value. See "Starting from an observation" in the manual for the order."""
        problem, row = self.problem, state.row
        simulator, recurrent = problem.simulator, problem.policy.memory_size > 0
        if state.snapshot:
            return self._one(self._restore(state.snapshot, row), state)
        recurs = not recurrent and (problem.layout.columns.discrete.all() or np.array_equal(row, np.round(row)))
        failure = None
        if simulator.placement and recurs:
            return self._one(Start(row), state)
        if recurs and (occurrences := self._occurrences(row, thorough=True)):
            return occurrences
        if snapshot := self._find_recorded(row):
            try:
                return self._one(self._restore(snapshot, row), self.checked(State(row, snapshot)))
            except RestoreError as error:
                failure = error
        if start := Start(row) if simulator.placement else self._live(row):
            return self._one(start, state)
        if occurrences := self._occurrences(row, thorough=recurrent):
            return occurrences
        raise failure or RestoreError(
            f"The observation does not determine the state of {problem.name}, and no simulator state that shows it is "
            "known. Wrap the env as env = sv.Recorder(env) before playing, pass that env, and pass the observation "
            "exactly as it was returned (with VecNormalize, set training=False first). For the env's present state, "
            "sv.snapshot(env, observation) also works."
        )

    def _one(self, start: Start, state: State) -> OneOf:
        if self.problem.policy.memory_size:
            start = replace(start, memory=self._memories([state])[0])
        return OneOf([start])

    def _restore(self, snapshot: Snapshot, row: np.ndarray) -> Start:
        simulator, tape, replay = self.problem.simulator, snapshot.tape, None
        if snapshot.frozen and simulator.copyable:
            env = snapshot.frozen.thaw()
        elif tape is None:
            raise RestoreError(
                f"A copy of {simulator.name} does not behave like the original, so it must be restored by replay. Wrap "
                "it before the reset, as in env = sv.Recorder(env)."
            )
        elif earlier := [step for step in tape.checkpoints if step <= snapshot.step and simulator.copyable]:
            env, step = tape.checkpoints[max(earlier)].thaw(), max(earlier)
            simulator.advance(env, tape.observations[step], tape.actions[step : snapshot.step], row)
        else:
            before = tape.before if tape.before and (simulator.copyable or not tape.before.whole) else None
            replay = Replay(tape.seed, tape.options, tape.actions[: snapshot.step], before)
            env = simulator.play_back(replay, row)
        if type(env.unwrapped).__name__ != type(self.problem.env.unwrapped).__name__:
            raise InputError(f"The snapshot is of {env_name(env)}, and the env to explain is {simulator.name}.")
        if has_terminated(env):
            raise _terminal(self.problem, row)
        return simulator.capture(env, row) if simulator.copyable else Start(row, replay=replay)

    def _live(self, row: np.ndarray) -> Start | None:
        simulator = self.problem.simulator
        frozen = freeze(self.problem.live_env()) if simulator.copyable and simulator.rebuilds_observations else None
        if frozen and simulator.shows(simulator.adopt(frozen.thaw()), row):
            return self._restore(Snapshot(None, frozen), row)
        return None

    def _find_recorded(self, row: np.ndarray) -> Snapshot | None:
        """The latest recorded state that showed the row. Episodes are read only as far back as is needed."""
        key = (row + 0).tobytes()
        self._unread = self._unread or tapes(self.problem.live_env())
        while key not in self._recorded and (tape := next(self._unread, None)):
            rows = self.problem.layout.encode_many(tape.observations) + 0
            self._recorded = {one.tobytes(): tape.snapshot(step) for step, one in enumerate(rows)} | self._recorded
        return self._recorded.get(key)

    def _occurrences(self, row: np.ndarray, thorough: bool) -> Visited | None:
        """The decisions in the agent's own episodes at which it saw the row, in independent groups."""
        occupancy = self.problem.occupancy

        def count(episodes: Episodes) -> int:
            return int((episodes.rows == row).all(axis=1).sum())

        episodes = occupancy.pilot
        most = max(occupancy.most_states, self.problem.options.n_states or 0) if thorough else 0
        while len(episodes.rows) < most and count(episodes) < _ENOUGH_OCCURRENCES:
            episodes = occupancy.at_least(min(4 * len(episodes.rows), most))
        showing = np.unique(episodes.episode_of[(episodes.rows == row).all(axis=1)])
        if not len(showing):
            return None
        if len(showing) < _GROUPS:
            self.notes.append(
                f"Only {len(showing)} of the agent's episodes showed this observation, so the values are those of "
                "the simulator states in them. Raise n_states to find more."
            )
        everyone, parts = np.arange(len(episodes.lengths)), 1 if len(showing) < _GROUPS else _GROUPS
        groups = [episodes.select(np.isin(everyone, showing[part::parts])) for part in range(parts)]
        return Visited(groups, [np.flatnonzero((group.rows == row).all(axis=1)) for group in groups])

    def _legal(self, state: State) -> np.ndarray:
        problem = self.problem
        *wrappers, base = layers(problem.env)
        untouched = not any(
            hasattr(w, "action_masks") or w.observation_space != base.observation_space for w in wrappers
        )
        if untouched and hasattr(base, "legal_actions"):
            legal = base.legal_actions(problem.layout.decode(state.row))
        else:
            starts, _ = self.starts(state).draw(problem.world.value, 0, 1, np.random.default_rng(0), np.inf)
            masks = mask_method(problem.simulator.open((starts or [])[0], 0))
            assert masks
            legal = masks()
        return np.asarray(legal, bool).ravel()

    def _memories(self, states: list[State]) -> np.ndarray:
        """The memory of a recurrent agent that has read each state's episode so far."""
        problem, histories = self.problem, {}
        memories = np.zeros((len(states), problem.policy.memory_size), np.float32)
        for index, state in enumerate(states):
            snapshot = state.snapshot or self._find_recorded(state.row)
            if snapshot and snapshot.tape:
                histories.setdefault(id(snapshot.tape), (snapshot.tape, {}))[1][index] = snapshot.step
            elif snapshot and snapshot.frozen and _is_mid_episode(snapshot.frozen.thaw()):
                raise RestoreError(
                    "A recurrent agent's memory is rebuilt from the episode so far, and this snapshot has no record "
                    "of it. Wrap the env before the reset, as in env = sv.Recorder(env)."
                )
            elif BLANK_MEMORY not in self.notes:
                self.notes.append(BLANK_MEMORY)
        for tape, steps in histories.values():
            rows, places = problem.layout.encode_many(tape.observations), np.array(list(steps.values()))
            memories[list(steps)] = recall(problem.policy, rows, np.zeros_like(places), places)
        return memories


def _is_mid_episode(env: Any) -> bool:
    return any(getattr(layer, "_elapsed_steps", 0) for layer in layers(env))


def _terminal(problem: Problem, row: np.ndarray) -> InputError:
    shown = np.array2string(problem.units(row), precision=3, threshold=12)
    return InputError(
        f"The state {shown} is terminal in {problem.name}: the episode is over, so there is no decision to explain. "
        "Pass a state from before the last step."
    )
