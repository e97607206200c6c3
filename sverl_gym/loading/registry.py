"""Making an env from its id, also where Gymnasium has retired that id."""

import importlib
import importlib.util
import re
import traceback
import warnings
from collections.abc import Sequence
from typing import Any

import gymnasium as gym

from sverl_gym.errors import InputError

_IMPORTED_BY_THE_ZOO = ("ale_py", "minigrid", "highway_env", "panda_gym", "pybullet_envs_gymnasium", "rl_zoo3")
"""RL Zoo imports these by itself, so its folders do not list them."""


def family(env_id: str) -> str:
    """The id without its module and its version."""
    return re.sub(r"^.*:|-v\d+$", "", env_id)


def import_packages(env_id: str, listed: Sequence[str]) -> None:
    """Import the packages that a folder lists, and then the zoo's usual ones until one has registered the env."""
    for package in listed:
        try:
            importlib.import_module(package)
        except ImportError as error:
            raise InputError(
                f"The folder's gym_packages lists {package}, which cannot be imported ({error}). Install it, or name "
                "the env yourself with env= (--env)."
            ) from error
    for package in _IMPORTED_BY_THE_ZOO:
        if ":" not in env_id and not _versions(env_id) and importlib.util.find_spec(package):
            importlib.import_module(package)


def successor(env_id: str) -> str:
    """The oldest version of the env that can still be made and is no older than this one; failing that, this one."""
    if not (version := re.search(r"-v(\d+)$", env_id)) or ":" in env_id:
        return env_id
    usable = [spec for spec in _versions(env_id) if (spec.version or 0) >= int(version[1]) and not _only_raises(spec)]
    return min(usable, key=lambda spec: spec.version or 0).id if usable else env_id


def make(env_id: str, kwargs: dict[str, Any]) -> gym.Env:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*is out of date")  # an agent needs the version that it was trained on
            return gym.make(env_id, **kwargs)
    except gym.error.UnregisteredEnv as error:
        raise InputError(
            f"Gymnasium does not know the env {env_id!r}. {error} For an env of your own or from another package, "
            "first import the module that registers it: on the command line, with --import."
        ) from error
    except (gym.error.DependencyNotInstalled, ImportError) as error:
        raise InputError(f"The env {env_id!r} needs a package that is not installed: {error}") from error
    except Exception as error:  # the env's constructor can raise anything
        given = f" with the arguments {kwargs}" if kwargs else ""
        raise InputError(f"The env {env_id!r} could not be made{given}: {described(error)}") from error


def described(error: Exception) -> str:
    """An error's type and message. For one without a message, such as a bare assert, the line that raised it."""
    if message := str(error).partition(" was raised from")[0].strip():
        return f"{type(error).__name__}: {message}"
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} in {place.filename}, line {place.lineno}: {place.line}"


def _versions(env_id: str) -> list[gym.envs.registration.EnvSpec]:
    return [spec for name, spec in gym.registry.items() if family(name) == family(env_id)]


def _only_raises(spec: gym.envs.registration.EnvSpec) -> bool:
    """Gymnasium still lists the envs of mujoco-py, and a Pusher that needs MuJoCo 2."""
    return getattr(spec.entry_point, "__name__", "") == "_raise_mujoco_py_error" or spec.id == "Pusher-v4"
