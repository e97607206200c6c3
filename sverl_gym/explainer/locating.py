"""From the state that the caller passes to the simulator states that it stands for."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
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
from sverl_gym.simulator.endings import has_terminated, terminal_test
from sverl_gym.simulator.freezing import freeze
from sverl_gym.simulator.placing import shows
from sverl_gym.simulator.recorder import Tape, from_outside, tapes
from sverl_gym.simulator.stack import legal_actions

_FEWEST_OCCURRENCES, _ENOUGH_OCCURRENCES = 128, 4000

BLANK_MEMORY = "The observation was not recorded, so the agent is taken to see it first, with an empty memory."


@dataclass(frozen=True)
class State:
    row: np.ndarray
    snapshot: Snapshot | None = None


class Locator:
    """Serves one call, as the caller's env may move on between calls."""

    def __init__(self, problem: Problem, many: bool = False) -> None:
        self.problem, self.many = problem, many
        self.notes: list[str] = []
        self._recorded: dict[bytes, Snapshot] = {}
        self._unread: Iterator | None = None
        self._outer_tapes: dict[Tape, Tape] = {}
        self._latest: tuple[State, Starts] | None = None
        self._views: dict[tuple[int, ...], View] = {}

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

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
            terminal = self._is_terminal(problem.layout.decode(problem.units(state.row)))
        if terminal:
            raise _terminal(problem, state.row)
        if (np.abs(state.row) >= np.float32(problem.units.clip)).any():
            self.note(
                "The normaliser clipped a reading of this state, so the sensor's own value lies beyond the one shown."
            )
        return self._with_known_mask(state) if problem.has_masks and not snapshot else state

    @cached_property
    def _is_terminal(self) -> Callable[[Any], bool]:
        return terminal_test(self.problem.env)

    def view(self, states: list[State]) -> View:
        """The states with their action masks and the agent's memory, where there are any."""
        key = tuple(map(id, states))
        if key not in self._views:
            legal = self.masks(states) if self.problem.has_masks else None
            memories = self._memories(states) if self.problem.policy.memory_size else None
            self._views[key] = View(np.array([state.row for state in states]), legal, memories)
        return self._views[key]

    def knows(self, states: list[State], view: View) -> None:
        """For states out of our own episodes, whose masks and memory need no looking for."""
        self._views[tuple(map(id, states))] = view

    def masks(self, states: list[State]) -> np.ndarray:
        return np.array([self._legal(state) for state in states])

    def starts(self, state: State) -> Starts:
        """The simulator states to value. An observation that recurs stands for all that show it."""
        if self._latest is None or self._latest[0] is not state:
            self._latest = state, self._find_starts(state)
        return self._latest[1]

    def _find_starts(self, state: State) -> Starts:
        problem, row, world = self.problem, state.row, self.problem.world
        if state.snapshot:
            return self._one(self._restore(state.snapshot, row), state)
        placement, recurrent, failure = world.copies.placement, problem.policy.memory_size > 0, None
        placement = placement if placement and placement.knows(row) else None
        if placement and placement.hidden_state and not recurrent:
            return self._one(Start(row), state)
        determined = placement and not placement.counters
        recurs = not determined and not recurrent and problem.observations_recur
        if recurs and (occurrences := self._occurrences(row, thorough=True)):
            return occurrences
        if snapshot := self._find_recorded(row):
            try:
                return self._one(self._restore(snapshot, row), self.checked(State(row, snapshot)))
            except RestoreError as error:
                failure = error
        if not determined and (snapshot := self._live(row)):
            return self._one(self._restore(snapshot, row), state)
        if placement:
            if placement.counters:
                self.note("The observation does not show the env's count of steps, so it is taken to open an episode.")
            return self._one(Start(row), state)
        if occurrences := self._occurrences(row, thorough=recurrent):
            return occurrences
        raise failure or RestoreError(
            f"The observation does not determine the state of {problem.name}, and no simulator state that shows it is "
            "known. Wrap the env as env = sv.Recorder(env) before playing, pass that env, and pass the observation "
            "exactly as it was returned (with VecNormalize, set training=False first). For the env's present state, "
            "sv.snapshot(env, observation) also works."
        )

    def starts_along(self, states: list[State]) -> list[Starts]:
        """`starts` for steps of one recorded episode, in order, from a single replay."""
        memories, found, earlier = self.view(states).memory, list[Starts](), None
        for place, state in enumerate(states):
            assert state.snapshot
            start, env = self._reach(state.snapshot, state.row, earlier)
            found.append(OneOf([replace(start, memory=None if memories is None else memories[place])]))
            earlier = env, state.snapshot.step
        self.problem.world.copies.close()
        return found

    def open(self, state: State) -> gym.Env:
        """A copy of the env in the state, or in one that shows it."""
        (start,), _ = self.starts(state).draw(self.problem.world, 0, 1, np.random.default_rng(0))
        return self.problem.world.copies.restore(start, 0)[0]

    def _as_the_agent_saw(self, snapshot: Snapshot) -> Snapshot:
        """The snapshot under all the env's wrappers. One recorded inside some of them is played through them."""
        if (tape := snapshot.tape) and _lacking(self.problem, snapshot):
            if tape not in self._outer_tapes:
                self._outer_tapes[tape] = from_outside(self.problem.subject.live(), tape)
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
        start, _ = self._reach(snapshot, row)
        self.problem.world.copies.close()
        return start

    def _reach(
        self, snapshot: Snapshot, row: np.ndarray, earlier: tuple[gym.Env, int] | None = None
    ) -> tuple[Start, gym.Env]:
        """The start, and an env that stands there. `earlier` is an env at an earlier step of the same recording."""
        world, tape, replay = self.problem.world, snapshot.tape, None
        copies, copyable = world.copies, world.profile.copyable and not world.profile.needs_statistics
        if snapshot.frozen and copyable:
            env = snapshot.frozen.thaw()
        elif tape is None:
            raise RestoreError(
                f"A copy of {world.name} does not behave like the original, so it must be restored by replay. Wrap "
                "it before the reset, as in env = sv.Recorder(env)."
            )
        else:
            usable = tape.before and (copyable or not tape.before.whole) and not copies.long_lived
            replay = replace(tape.replay(snapshot.step), before=tape.before if usable else None)
            if earlier:
                copies.advance(env := earlier[0], None, replay.after(earlier[1]), row)
            else:
                env = copies.play_back(replay, row)
        if has_terminated(env):
            raise _terminal(self.problem, row)
        return copies.capture(env, row) if world.profile.copyable else Start(row, replay=replay), env

    def _live(self, row: np.ndarray) -> Snapshot | None:
        """The caller's env, if it can be shown to stand in a state with this observation."""
        problem = self.problem
        frozen = freeze(problem.subject.live()) if problem.world.profile.rebuilds_observations else None
        showing = frozen and shows(problem.world.copies.adopt(frozen.thaw()), row, problem.layout)
        return Snapshot(None, frozen) if showing else None

    def _with_known_mask(self, state: State) -> State:
        """A bare observation, or the recorded or present state if the observation alone leaves its mask open."""
        problem, row = self.problem, state.row
        placement = problem.world.copies.placement
        if self._declared_mask(row) is not None or (placement and placement.knows(row)):
            return state
        snapshot = self._find_recorded(row) or self._live(row)
        occurrences = self._occurrences(row, thorough=True) if problem.observations_recur else None
        if occurrences and occurrences.candidates:
            pairs = zip(occurrences.groups, occurrences.candidates, strict=True)
            masks = np.concatenate([group.legal[places] for group, places in pairs])
            if (masks == masks[0]).all() and (len(masks) >= GROUPS or not snapshot):
                return state
        if snapshot:
            return State(row, snapshot)
        raise RestoreError(
            f"The observation does not tell which actions are legal in {problem.name}. Pass sv.snapshot(env, "
            "observation) while the env is in that state, or wrap it as env = sv.Recorder(env) before playing."
        )

    def _declared_mask(self, row: np.ndarray) -> np.ndarray | None:
        """The mask that the env's own model gives an observation."""
        *wrappers, base = layers(self.problem.env)
        changed = any(hasattr(w, "action_masks") or w.observation_space != base.observation_space for w in wrappers)
        if changed or not (hasattr(base, "legal_actions") and hasattr(base, "transitions")):
            return None
        return np.asarray(base.legal_actions(self.problem.layout.decode(row)), bool).ravel()

    def _find_recorded(self, row: np.ndarray) -> Snapshot | None:
        """The latest recorded state that showed the row. Episodes are read only as far back as is needed."""
        key = (row + 0).tobytes()
        self._unread = self._unread or tapes(self.problem.subject.live())
        while key not in self._recorded and (tape := next(self._unread, None)):
            rows = self.problem.layout.encode_many(tape.observations) + 0
            for step in reversed(range(len(rows))):
                self._recorded.setdefault(rows[step].tobytes(), tape.snapshot(step))
        return self._recorded.get(key)

    def _occurrences(self, row: np.ndarray, thorough: bool) -> Visited | None:
        """The decisions in the agent's own episodes at which it saw the row, in independent groups."""
        occupancy, n_states = self.problem.occupancy, self.problem.options.n_states or 0
        if self.problem.world.profile.restore == "played from a reset":
            return None

        def count(episodes: Episodes) -> int:
            return int((episodes.rows == row).all(axis=1).sum())

        episodes = occupancy.pilot
        most = max(occupancy.most_states, n_states) if thorough else 0
        while (size := len(episodes.rows)) < most:
            if count(episodes) >= (_FEWEST_OCCURRENCES if size >= n_states > 0 else _ENOUGH_OCCURRENCES):
                break
            episodes = occupancy.at_least(min(4 * size, n_states if size < n_states else most))
        showing = np.unique(episodes.episode_of[(episodes.rows == row).all(axis=1)])
        if not len(showing):
            return None
        if len(showing) < GROUPS:
            self.note(
                f"Only {len(showing)} of the agent's episodes showed this observation, so the values are those of "
                "the simulator states in them. Raise n_states to find more."
            )
        everyone, parts = np.arange(len(episodes.lengths)), 1 if len(showing) < GROUPS else GROUPS
        groups = [episodes.select(np.isin(everyone, showing[part::parts])) for part in range(parts)]
        return Visited(groups, [np.flatnonzero((group.rows == row).all(axis=1)) for group in groups])

    def _legal(self, state: State) -> np.ndarray:
        snapshot = state.snapshot
        if snapshot and snapshot.tape and not snapshot.frozen:
            return np.asarray(snapshot.tape.masks[snapshot.step])
        declared = self._declared_mask(state.row)
        legal = np.asarray(legal_actions(self.open(state))) if declared is None else declared
        self.problem.world.simulator.close()
        return legal

    def _memories(self, states: list[State]) -> np.ndarray:
        """The memory of an agent that has read each state's episode so far."""
        problem = self.problem
        histories: dict[int, tuple[Tape, dict[int, int]]] = {}
        memories = problem.policy.blank_memory(len(states))
        for index, state in enumerate(states):
            snapshot = state.snapshot or self._find_recorded(state.row)
            if snapshot and snapshot.tape:
                histories.setdefault(id(snapshot.tape), (snapshot.tape, {}))[1][index] = snapshot.step
            elif snapshot and snapshot.frozen and _is_mid_episode(snapshot.frozen.thaw()):
                raise RestoreError(
                    "The agent's memory is rebuilt from the episode so far, and this snapshot has no record "
                    "of it. Wrap the env before the reset, as in env = sv.Recorder(env)."
                )
            else:
                self.note(BLANK_MEMORY)
        for tape, steps in histories.values():
            seen = View(
                problem.layout.encode_many(tape.observations), np.array(tape.masks) if problem.has_masks else None
            )
            places = np.array(list(steps.values()))
            if problem.policy.copies:
                self._require_its_own_episode(tape, seen[: min(places.max() + 1, len(tape.actions))])
            memories[list(steps)] = recall(problem.policy, seen, np.zeros_like(places), places)
        return memories

    def _require_its_own_episode(self, tape: Tape, seen: View) -> None:
        """An agent that has played since may no longer hold the memory with which it began the recorded episode."""
        policy, memory, rng = self.problem.policy, None, np.random.default_rng(0)
        for step in range(0 if self.problem.world.profile.random_agent else len(seen)):
            view = seen[step : step + 1]
            action, memory = policy.act(view.rows, rng, view.legal, memory)
            if not np.allclose(action.ravel(), np.ravel(tape.actions[step]), rtol=1e-4, atol=1e-6):
                raise RestoreError(
                    f"The agent has a memory, and does not repeat the recorded episode: at step {step} it plays "
                    f"{action[0]}, where {tape.actions[step]} was recorded. Pass the agent as it was when that episode "
                    "began, or give it a method reset() that clears its memory."
                )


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
