"""From a path to an agent and the env that it plays."""

import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
lazy from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    VecEnv,
    VecFrameStack,
    is_vecenv_wrapped,
    unwrap_vec_normalize,
)

from sverl_gym.errors import InputError
from sverl_gym.loading import registry, retired, wrappers
from sverl_gym.loading.folders import Run, find_run
from sverl_gym.loading.models import SavedModel
from sverl_gym.loading.statistics import Statistics

type EnvLike = str | gym.Env | VecEnv | Callable[[], gym.Env]


def load(
    path: str | os.PathLike[str],
    env: EnvLike | None = None,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    vecnormalize: str | os.PathLike[str] | None = None,
    algo: str | None = None,
) -> tuple[Any, Any]:
    """A saved Stable-Baselines3 agent, on the CPU, and the env that it plays. Open only files that you trust.

    The env is a `gym.Env` or, with statistics or a frame stack, a `VecEnv` of one env. Its statistics are frozen and
    its rewards raw. A warning tells of each way in which it differs from the env of training.

    Args:
        path: a zip file that `model.save` wrote, or an RL Zoo folder. That gives the env's id, arguments, wrappers,
            frame stack and statistics, also to a zip file inside it.
        env: an id, an env or a function that makes one. A folder needs none. It gets those of the folder's wrappers
            that it lacks; a `VecEnv` gets only the statistics and the frame stack.
        env_kwargs: arguments for `gym.make`, on top of the folder's.
        vecnormalize: the file that `VecNormalize.save` wrote, in place of the folder's.
        algo: such as "ppo"; needed only for a policy class of your own that derives from none of SB3's.
    """
    run = find_run(path, vecnormalize)
    saved = SavedModel(run.model)
    statistics = None if run.statistics is None else Statistics(run.statistics)
    if env_kwargs and not isinstance(env, str | None):
        raise InputError("env_kwargs needs env to be an id. Give the arguments to your own env, and leave it out.")
    if env is None and run.env_id is None:
        raise InputError(
            f"{path} does not say which env the agent plays, as an RL Zoo folder would. Name it, as in "
            'sv.load(path, env="CartPole-v1"), or with --env on the command line.'
        )
    if callable(env):
        env = env()
    if not isinstance(env, str | gym.Env | VecEnv | None):
        raise InputError(f"env is of type {type(env).__name__}. Pass an id, a gymnasium.Env or an SB3 VecEnv.")
    notes = list(run.notes)
    if not isinstance(env, VecEnv):
        env = _single_env(run, env, dict(env_kwargs or {}), saved, statistics, notes)
    elif retired.changes(run.env_id or "", run.env_kwargs, statistics, saved).notes:
        notes.append(
            f"Some readings never varied in {run.env_id}, and a VecEnv is not changed to hold them. If they vary in "
            "yours, the agent may fail: leave env out, or pass a gymnasium.Env."
        )
    env = _vectorised(env, run, statistics)
    agent = saved.load(env, algo, run.algo)
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return agent, env


def _single_env(
    run: Run,
    given: str | gym.Env | None,
    kwargs: dict[str, Any],
    saved: SavedModel,
    statistics: Statistics | None,
    notes: list[str],
) -> gym.Env:
    """The env under its Gymnasium wrappers. What the user should be told is added to `notes`."""
    named = given if isinstance(given, str) else run.env_id
    if run.env_id and given is None:
        registry.import_packages(run.env_id, run.packages)
    if run.env_id and named and registry.family(named) == registry.family(run.env_id):
        kwargs, trained_on = run.env_kwargs | kwargs, run.env_id
    else:
        trained_on = named or ""
    changes = retired.changes(trained_on, kwargs, statistics, saved)
    if isinstance(given, gym.Env):
        env = given
    else:
        env_id = registry.successor(named or "")
        if env_id != named:
            notes.append(f"{named} is retired, so the agent plays its nearest successor, {env_id}. Returns can differ.")
        changes = changes.for_env(env_id, kwargs)
        env = registry.make(env_id, changes.kwargs | kwargs)
    env = wrappers.wrapped(env, run.wrappers, may_have_them=given is not None)
    notes += changes.notes
    return changes.applied_to(env)


def _vectorised(env: Any, run: Run, statistics: Statistics | None) -> Any:
    """The env under the `VecEnv` wrappers of training, in the order that RL Zoo gives them."""
    if isinstance(env, VecEnv):
        stacks_early, stacks_late = [], run.frame_stack > 0 and not is_vecenv_wrapped(env, VecFrameStack)
    else:
        stacks_early, stacks_late, single = wrappers.frame_stacks(run.vec_wrappers), run.frame_stack > 0, env
        if not (stacks_early or statistics or stacks_late):
            return env
        env = DummyVecEnv([lambda: single])
    for options in stacks_early:
        env = VecFrameStack(env, **options)
    if statistics and unwrap_vec_normalize(env) is None:
        env = statistics.around(env)
    return VecFrameStack(env, run.frame_stack) if stacks_late else env
