"""A Gymnasium vector env as one plain `gym.Env`, so that it can be copied and judged like any other."""

import copy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control.cartpole import CartPoleEnv, CartPoleVectorEnv
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.vector.utils import iterate

from sverl_gym.errors import InputError
from sverl_gym.features import find_actions, find_features, find_layout
from sverl_gym.randomness import private_globals
from sverl_gym.simulator.freezing import fingerprints, freeze
from sverl_gym.simulator.stack import env_name, mask_method, package, time_limits

_WATCHERS = {"DictInfoToList", "HumanRendering", "NormalizeReward", "RecordEpisodeStatistics", "RecordVideo"}


def single_env(vector: VectorEnv, members: list[gym.Env] | None) -> gym.Env:
    """One of the `members` if they are all alike and no wrapper changes them, and otherwise the whole batch.

    `members` are the envs of a sync or async vector env, or copies of them. A natively batched env has none.
    """
    wrappers, inner = [], vector
    while isinstance(inner, VectorWrapper):
        if not (package(inner) == "gymnasium" and type(inner).__name__ in _WATCHERS):
            wrappers.append(inner)
        inner = inner.env
    if members and not wrappers and _alike(members):
        return members[0]
    if members and mask_method(members[0]):
        raise InputError(
            "Action masks cannot be read through a vector env's wrappers, or from unlike envs. Pass one env."
        )
    if members and not isinstance(inner, SyncVectorEnv):
        makers: list[Any] = [lambda env=env: env for env in members]
        inner = SyncVectorEnv(makers, autoreset_mode=inner.metadata["autoreset_mode"])
    stack: Any = inner
    for wrapper in reversed(wrappers):  # shallow copies, so that the caller's stay as they are
        stack, below = copy.copy(wrapper), stack
        stack.env = below
        if type(stack).__name__ == "NormalizeObservation":
            stack.update_running_mean = False
    return FirstLane(stack, members[0] if members else CartPoleEnv() if isinstance(inner, CartPoleVectorEnv) else None)


def _alike(members: list[gym.Env]) -> bool:
    def settings(env: gym.Env) -> dict | None:
        if (
            frozen := freeze(env)
        ) is None:  # its state differs with its episode, so only what was written at the start counts
            return {"spec": repr(env.spec)}
        twin = frozen.thaw(0)
        with private_globals(0):
            twin.reset(seed=0)
        return {key: value for key, value in fingerprints(twin).items() if key[1] not in ("lastaction", "last_u")}

    first = settings(members[0])
    return all(settings(env) == first for env in members[1:])


class FirstLane(gym.Env):
    """Shows the first lane of a vector env, and gives all lanes the same action. `like` is one env of its kind."""

    def __init__(self, vector: VectorEnv, like: gym.Env | None) -> None:
        self.vector, self.batch = vector, None
        self.observation_space, self.action_space = vector.single_observation_space, vector.single_action_space
        self.name = (
            env_name(like) if like and like.spec else vector.spec.id if vector.spec else type(vector.unwrapped).__name__
        )
        self.feature_names = getattr(vector.unwrapped, "feature_names", None)
        self.action_names = getattr(vector.unwrapped, "action_names", None)
        if like and like.observation_space.shape == self.observation_space.shape:
            self.feature_names = find_features(like, find_layout(like)).column_names
        if like and like.action_space == self.action_space:
            self.action_names = find_actions(like).names

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self.batch = self.vector.reset(seed=seed, options=options)[0]
        return self._first(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        rewards, ended = self.step_all(np.array([action] * self.vector.num_envs))
        return self._first(), rewards[0], ended[0], False, {}

    def step_all(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each lane's reward, and whether its episode is over."""
        self.batch, rewards, terminated, truncated, _ = self.vector.step(actions)
        rewards, ended = np.array(rewards, float), np.logical_or(terminated, truncated)
        if ended.any() and self.vector.metadata.get("autoreset_mode") in (AutoresetMode.DISABLED, "Disabled"):
            self.batch = copy.deepcopy(self.batch)
            self.vector.reset(options={"reset_mask": ended.copy()})
        return rewards, ended

    @property
    def has_time_limits(self) -> bool:
        """Whether the episodes end by a limit of Gymnasium's, and not by a clock of the env's own."""
        inner = self.vector.unwrapped
        return (
            bool(time_limits(inner.envs[0]))
            if isinstance(inner, SyncVectorEnv)
            else isinstance(inner, CartPoleVectorEnv)
        )

    def restart_time_limits(self, lanes: np.ndarray) -> None:
        inner = self.vector.unwrapped
        if isinstance(inner, CartPoleVectorEnv):
            inner.steps[lanes] = 0
        for lane in lanes.tolist() if isinstance(inner, SyncVectorEnv) else ():
            for limit in time_limits(inner.envs[lane]):  # type: ignore[attr-defined]
                limit._elapsed_steps = 0

    def close(self) -> None:
        self.vector.close()

    def _first(self) -> Any:
        return copy.deepcopy(next(iterate(self.vector.observation_space, self.batch)))
