"""The interface between the rollout engine and any simulator: where rollouts start, and envs stepped in lockstep."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, Protocol

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control.cartpole import CartPoleEnv, CartPoleVectorEnv
from gymnasium.wrappers import TimeLimit

from sverl_gym.features.layout import Layout
from sverl_gym.features.tracing import layers
from sverl_gym.randomness import set_global_state
from sverl_gym.simulator.freezing import FrozenEnv
from sverl_gym.simulator.stack import mask_method, time_limits

type Step = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Rows, rewards, and whether the episode is over: one of each for every env that was still running."""


@dataclass(frozen=True)
class Replay:
    """A reset, and the actions that followed it."""

    seed: int | None
    options: dict[str, Any] | None = None
    actions: Sequence[Any] | np.ndarray = ()
    before: FrozenEnv | None = None
    """The env before a recorded reset. None stands for the simulator's own episode of that seed."""
    draws: Mapping[int, Any] = field(default_factory=dict)
    """The state of the global generators before each observation for which the env drew from them."""

    def after(self, step: int) -> Replay:
        """The actions from that step on, for an env that is already there."""
        draws = {later - step: state for later, state in self.draws.items() if later > step}
        return Replay(None, None, self.actions[step:], None, draws)

    def reset(self, env: gym.Env) -> Any:
        self._rewind(0)
        return env.reset(seed=self.seed, options=copy.deepcopy(self.options))[0]

    def act(self, env: gym.Env, observation: Any) -> Any:
        """Take the actions in an env that shows `observation`, and give the last observation."""
        for step, action in enumerate(copy.deepcopy(self.actions), start=1):
            self._rewind(step)
            observation = env.step(action)[0]
        return observation

    def _rewind(self, step: int) -> None:
        if step in self.draws:
            set_global_state(self.draws[step])


@dataclass(frozen=True)
class Start:
    """Where a rollout begins: in a copy, after a replay, in a state set from `row` or, with none, at a reset."""

    row: np.ndarray | None = None
    frozen: FrozenEnv | None = None
    replay: Replay | None = None
    memory: np.ndarray | None = None
    lead: int = 0
    """In a new episode, the agent first plays a random number of steps below this, with nothing hidden."""

    @property
    def steps(self) -> int:
        """The env steps that opening it takes."""
        return len(self.replay.actions) if self.replay else 0

    @property
    def how(self) -> str:
        if self.row is None:
            return "played from a reset" if self.lead else "reset"
        return "copy" if self.frozen else "replay" if self.replay else "set from the observation"


class Fleet(Protocol):
    """Envs that step together. Each has a lane, and lanes keep their order as others drop out."""

    rows: np.ndarray
    """The first observations."""
    forgiving: bool
    """Whether an env that raises has merely ended its episode. That suits random actions, which it may reject."""

    def step(self, actions: np.ndarray) -> Step: ...

    def legal(self) -> np.ndarray | None:
        """The action masks, if there are any."""

    def keep(self, running: np.ndarray) -> None:
        """Drop the lanes that are not marked as running."""

    def restart_time_limits(self, lanes: np.ndarray) -> None: ...


class Simulator(Protocol):
    """All that the engine asks of an env. One that is not `Copies` also has `copies`, for work on single envs."""

    @property
    def most_lanes(self) -> int: ...

    @property
    def masks(self) -> bool:
        """Whether the env's action masks, if it has any, are in force."""

    @property
    def long_lived(self) -> bool:
        """Whether a few envs play every episode, one after another."""

    def open(self, starts: Sequence[Start], seeds: Sequence[int]) -> AbstractContextManager[Fleet]:
        """A lane for each start. Its seed decides what happens from there on, and for a new episode, which one."""

    def close(self) -> None:
        """Close whatever is still open. The simulator can be used again."""


class EnvFleet:
    """Steps each env in turn."""

    def __init__(self, envs: Sequence[gym.Env], rows: np.ndarray, layout: Layout, masks: bool) -> None:
        self.rows, self._layout, self.envs = rows, layout, list(envs)
        self._steps = [env.step for env in envs]
        self._masks = [method for env in envs if masks and (method := mask_method(env))]
        self._overtime: dict[int, int] = {}
        self.forgiving = False

    def step(self, actions: np.ndarray) -> Step:
        outcomes: list[Any] = []
        for step, action in zip(self._steps, actions, strict=True):
            try:
                outcomes.append(step(action))
            except Exception as error:
                if not (self.forgiving or self._outran_its_data(len(outcomes), error)):
                    raise
                outcomes.append((self._layout.decode(self.rows[0]), 0.0, True, False, None))
        observations, rewards, terminated, truncated, _ = zip(*outcomes, strict=True)
        return self._layout.encode_many(observations), _flat(rewards, float), _flat(terminated) | _flat(truncated)

    def legal(self) -> np.ndarray | None:
        return np.array([np.ravel(mask()) for mask in self._masks], dtype=bool) if self._masks else None

    def keep(self, running: np.ndarray) -> None:
        flags = running.tolist()
        self.envs, self._steps = list(compress(self.envs, flags)), list(compress(self._steps, flags))
        self._masks = list(compress(self._masks, flags))

    def restart_time_limits(self, lanes: np.ndarray) -> None:
        for lane in lanes.tolist():
            for limit in time_limits(self.envs[lane]):
                self._overtime[id(limit)] = limit._max_episode_steps - limit._elapsed_steps
                limit._elapsed_steps = 0

    def _outran_its_data(self, lane: int, error: Exception) -> bool:
        """With its time limit restarted, an episode can run off the end of a series. It ends there."""
        late = (limit._elapsed_steps >= self._overtime.get(id(limit), np.inf) for limit in time_limits(self.envs[lane]))
        return isinstance(error, LookupError | StopIteration) and any(late)


def _flat(values: tuple, dtype: type = bool) -> np.ndarray:
    try:
        return np.array(values, dtype).reshape(len(values))
    except ValueError:  # some envs give an array of one element on some steps, and a number on others
        return np.array([np.asarray(value).item() for value in values], dtype)


class CartPoleFleet:
    """Gymnasium's vector CartPole, which is a hundred times cheaper, in the place of plain CartPoles."""

    def __init__(self, envs: Sequence[Any], rows: np.ndarray) -> None:
        vector: Any = CartPoleVectorEnv(max_episode_steps=envs[0]._max_episode_steps)
        settings = vars(envs[0].unwrapped).items()
        vars(vector).update({name: x for name, x in settings if isinstance(x, int | float | str)})
        vector.action_space = _Anything()
        vector.state = np.array([env.unwrapped.state for env in envs], dtype=float).T
        vector.steps = np.array([env._elapsed_steps for env in envs])
        vector.prev_done = np.zeros(len(envs), bool)
        vector.np_random = np.random.default_rng(0)
        self.rows, self.forgiving, self._vector = rows, False, vector

    @staticmethod
    def suits(env: gym.Env) -> bool:
        return [type(layer) for layer in layers(env)] == [TimeLimit, CartPoleEnv] and "step" not in vars(env.unwrapped)

    def step(self, actions: np.ndarray) -> Step:
        rows, rewards, terminated, truncated, _ = self._vector.step(actions)
        return rows, rewards.astype(float), terminated | truncated

    def legal(self) -> None:
        return None

    def keep(self, running: np.ndarray) -> None:
        vector = self._vector
        vector.state, vector.steps = vector.state[:, running], vector.steps[running]
        vector.prev_done = vector.prev_done[running]

    def restart_time_limits(self, lanes: np.ndarray) -> None:
        self._vector.steps[lanes] = 0


class _Anything:
    """Stands in for the vector env's action space, whose size is fixed while a fleet shrinks."""

    def contains(self, action: Any) -> bool:
        return True
