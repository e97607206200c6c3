"""The agent and env as the caller passed them."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium as gym

from sverl_gym.errors import InputError
from sverl_gym.features import Actions, Layout
from sverl_gym.policy import Policy, policies
from sverl_gym.simulator.freezing import Factory
from sverl_gym.simulator.vec_envs import plain_env


@dataclass(frozen=True)
class Subject:
    """`given` is the caller's env or, if there is a `factory`, one that it made and that has been closed again."""

    agent: Any
    given: Any
    factory: Factory | None
    template: gym.Env
    """`given` as one plain env. It is only ever read."""
    deterministic: bool
    device: str
    max_envs: int | None

    @classmethod
    def read(cls, agent: Any, env: Any, deterministic: bool, device: str, max_envs: int | None) -> Subject:
        factory = None
        if isinstance(env, str | gym.envs.registration.EnvSpec):
            factory = partial(_make, env)
        elif (callable(env) and not hasattr(env, "observation_space")) or isinstance(env, type):
            factory = env
        with _opened(env, factory) as given:
            return cls(agent, given, factory, plain_env(given), deterministic, device, max_envs)

    def opened(self) -> Any:
        """A context that gives the caller's env, or a new one from their function."""
        return _opened(self.given, self.factory)

    def live(self) -> gym.Env:
        """The caller's env as it stands now."""
        return self.template if self.factory else plain_env(self.given)

    @property
    def spaces(self) -> tuple[gym.Space, gym.Space]:
        """The spaces of one observation and one action, as the env states them."""
        single = "single_" if isinstance(self.given, gym.vector.VectorEnv) else ""
        return getattr(self.given, f"{single}observation_space"), getattr(self.given, f"{single}action_space")

    def policies(self, layout: Layout, actions: Actions) -> Iterator[Policy]:
        return policies(
            self.agent, layout, actions, deterministic=self.deterministic, device=self.device, declared=self.spaces
        )


@contextmanager
def _opened(given: Any, factory: Factory | None) -> Iterator[Any]:
    if factory is None:
        yield given
        return
    try:
        made = factory()
    except AssertionError as error:
        where = traceback.extract_tb(error.__traceback__)[-1]
        raise InputError(
            f"The env could not be made: {str(error).partition(' was raised from')[0] or where.line} "
            f"(an assert in {where.name}, line {where.lineno}). Check its arguments."
        ) from error
    try:
        yield made
    finally:
        getattr(made, "close", lambda: None)()


def _make(env: Any) -> gym.Env:
    try:
        return gym.make(env)
    except gym.error.Error as error:
        raise InputError(
            f"Gymnasium cannot make {env!r}: {error} If it is your own, import its module first."
        ) from error
