"""From the state that the caller passes to the simulator states that it stands for."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import gymnasium as gym
import numpy as np

from sverl_gym.errors import InputError, RestoreError
from sverl_gym.explainer.problem import Problem
from sverl_gym.features import read_state
from sverl_gym.features.tracing import layers
from sverl_gym.rollouts.acting import View
from sverl_gym.rollouts.occupancy import Episodes
from sverl_gym.rollouts.starts import OneOf, Starts, Visited, recall
from sverl_gym.shapley.design import GROUPS
from sverl_gym.simulator import Snapshot, Start
from sverl_gym.simulator.endings import has_terminated, is_terminal_observation
from sverl_gym.simulator.recorder import Tape, from_outside, tapes
from sverl_gym.simulator.stack import legal_actions

_FEWEST_OCCURRENCES, _ENOUGH_OCCURRENCES = 128, 4000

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
        self._outer_tapes: dict[Tape, Tape] = {}
        self._views: dict[tuple[int, ...], View] = {}

    def read(self, state: Any) -> State:
        """An observation or a snapshot, checked."""
        snapshot = self._as_the_agent_saw(state) if isinstance(state, Snapshot) else None
        row = read_state(self.problem.layout, snapshot.observation if snapshot else state, self.problem.features)
        return self.checked(State(row, snapshot))

    def checked(self, state: State) -> State:
        problem, snapshot = self.problem, state.snapshot
        if snapshot and snapshot.tape:  # a recording knows, whatever a faulty sensor may read
            terminal = snapshot.tape.terminated and snapshot.step == len(snapshot.tape.actions)
        else:
            terminal = is_terminal_observation(problem.env, problem.layout.decode(problem.units(state.row)))
        if terminal:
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
        """The simulator states to value. An observation that recurs stands for all that show it."""
        problem, row = self.problem, state.row
        simulator, recurrent = problem.simulator, problem.policy.memory_size > 0
        if state.snapshot:
            return self._one(self._restore(state.snapshot, row), state)
        failure = None
        if simulator.placement and simulator.placement.hidden_state and not recurrent:
            return self._one(Start(row), state)
        recurs = not simulator.placement and not recurrent and problem.observations_recur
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

    def open(self, state: State) -> gym.Env:
        """A copy of the env in the state, or in one that shows it."""
        (start,), _ = self.starts(state).draw(self.problem.world.value, 0, 1, np.random.default_rng(0))
        return self.problem.simulator.open(start, 0)

    def _as_the_agent_saw(self, snapshot: Snapshot) -> Snapshot:
        """The snapshot under all the env's wrappers. One recorded inside some of them is played through them."""
        if (tape := snapshot.tape) and _lacking(self.problem, snapshot):
            if tape not in self._outer_tapes:
                self._outer_tapes[tape] = from_outside(self.problem.live_env(), tape)
            snapshot = self._outer_tapes[tape].snapshot(snapshot.step)
        if lacking := _lacking(self.problem, snapshot):
            raise InputError(
                f"The snapshot comes from an env without {' or '.join(lacking)}, which the env to explain has. Take "
                "it from that env, under all its wrappers."
            )
        return snapshot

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
        else:
            usable = tape.before and (simulator.copyable or not tape.before.whole)
            replay = replace(tape.replay(snapshot.step), before=tape.before if usable else None)
            env = simulator.play_back(replay, row)
        if has_terminated(env):
            raise _terminal(self.problem, row)
        return simulator.capture(env, row) if simulator.copyable else Start(row, replay=replay)

    def _live(self, row: np.ndarray) -> Start | None:
        frozen = self.problem.simulator.live(self.problem.live_env(), row)
        return self._restore(Snapshot(None, frozen), row) if frozen else None

    def _find_recorded(self, row: np.ndarray) -> Snapshot | None:
        """The latest recorded state that showed the row. Episodes are read only as far back as is needed."""
        key = (row + 0).tobytes()
        self._unread = self._unread or tapes(self.problem.live_env())
        while key not in self._recorded and (tape := next(self._unread, None)):
            rows = self.problem.layout.encode_many(tape.observations) + 0
            for step in reversed(range(len(rows))):
                self._recorded.setdefault(rows[step].tobytes(), tape.snapshot(step))
        return self._recorded.get(key)

    def _occurrences(self, row: np.ndarray, thorough: bool) -> Visited | None:
        """The decisions in the agent's own episodes at which it saw the row, in independent groups."""
        occupancy, n_states = self.problem.occupancy, self.problem.options.n_states or 0

        def count(episodes: Episodes) -> int:
            return int((episodes.rows == row).all(axis=1).sum())

        episodes = occupancy.pilot
        most = max(occupancy.most_states, n_states) if thorough else 0
        while (size := len(episodes.rows)) < most:
            if count(episodes) >= (_FEWEST_OCCURRENCES if size >= n_states > 0 else _ENOUGH_OCCURRENCES):
                break
            episodes = occupancy.at_least(min(4 * size, most))
        showing = np.unique(episodes.episode_of[(episodes.rows == row).all(axis=1)])
        if not len(showing):
            return None
        if len(showing) < GROUPS:
            self.notes.append(
                f"Only {len(showing)} of the agent's episodes showed this observation, so the values are those of "
                "the simulator states in them. Raise n_states to find more."
            )
        everyone, parts = np.arange(len(episodes.lengths)), 1 if len(showing) < GROUPS else GROUPS
        groups = [episodes.select(np.isin(everyone, showing[part::parts])) for part in range(parts)]
        return Visited(groups, [np.flatnonzero((group.rows == row).all(axis=1)) for group in groups])

    def _legal(self, state: State) -> np.ndarray:
        problem, snapshot = self.problem, state.snapshot
        if snapshot and snapshot.tape and not snapshot.frozen:
            return np.asarray(snapshot.tape.masks[snapshot.step])
        *wrappers, base = layers(problem.env)
        changed = any(hasattr(w, "action_masks") or w.observation_space != base.observation_space for w in wrappers)
        if not changed and hasattr(base, "legal_actions") and hasattr(base, "transitions"):
            return np.asarray(base.legal_actions(problem.layout.decode(state.row)), bool).ravel()
        return np.asarray(legal_actions(self.open(state)))

    def _memories(self, states: list[State]) -> np.ndarray:
        """The memory of a recurrent agent that has read each state's episode so far."""
        problem = self.problem
        histories: dict[int, tuple[Tape, dict[int, int]]] = {}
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


def _lacking(problem: Problem, snapshot: Snapshot) -> list[str]:
    """The layers of the env to explain that the snapshot's env does not have."""
    frozen = snapshot.frozen or (snapshot.tape.before if snapshot.tape else None)
    return list(Counter(problem.layers) - Counter(frozen.layers)) if frozen else []


def _is_mid_episode(env: Any) -> bool:
    return any(getattr(layer, "_elapsed_steps", 0) for layer in layers(env))


def _terminal(problem: Problem, row: np.ndarray) -> InputError:
    shown = np.array2string(problem.units(row), precision=3, threshold=12)
    return InputError(
        f"The state {shown} is terminal in {problem.name}: the episode is over, so there is no decision to explain. "
        "Pass a state from before the last step."
    )
