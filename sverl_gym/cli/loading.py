"""Opening a saved Stable-Baselines3 agent with its env. These files hold pickles, which can run code when loaded."""

import base64
import importlib
import io
import json
import os
import pickle
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
lazy from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sverl_gym.errors import InputError, SverlError
from sverl_gym.randomness import private_globals
lazy from sverl_gym.policy.sb3 import check_spaces

_CORE = ("A2C", "DDPG", "DQN", "PPO", "SAC", "TD3")
_CONTRIB = ("ARS", "CrossQ", "MaskablePPO", "QRDQN", "RecurrentPPO", "TQC", "TRPO")
ALGORITHMS = {name.lower(): name for name in sorted(_CORE + _CONTRIB)}

# The algorithms that use each kind of policy. Each is told by a setting that only it saves; the last needs none.
_BY_POLICY: dict[str, dict[str, str]] = {
    "RecurrentActorCriticPolicy": {"RecurrentPPO": ""},
    "MaskableActorCriticPolicy": {"MaskablePPO": ""},
    "ActorCriticPolicy": {"TRPO": "cg_max_steps", "PPO": "clip_range", "A2C": ""},
    "DQNPolicy": {"DQN": ""},
    "QRDQNPolicy": {"QRDQN": ""},
    "SACPolicy": {"SAC": ""},
    "TQCPolicy": {"TQC": ""},
    "CrossQPolicy": {"CrossQ": ""},
    "TD3Policy": {"TD3": "target_noise_clip", "DDPG": ""},
    "ARSPolicy": {"ARS": ""},
}

# Only training reads these. They are often functions pickled by another Python, or buffers of hundreds of megabytes.
_TRAINING_ONLY: dict[str, Any] = {
    **dict.fromkeys(["learning_rate", "lr_schedule", "clip_range", "delta_std", "delta_std_schedule"], 0.0),
    **dict.fromkeys(["clip_range_vf", "exploration_schedule", "action_noise", "_last_lstm_states", "env", "seed"]),
    **dict.fromkeys(["replay_buffer_class", "rollout_buffer_class", "ep_info_buffer", "ep_success_buffer"]),
    "replay_buffer_kwargs": {},
    "rollout_buffer_kwargs": {},
    "optimize_memory_usage": False,
    "buffer_size": 1,
    "n_envs": 1,
    "verbose": 0,
}


def load_agent(
    path: str | os.PathLike[str],
    env_id: str,
    *,
    env_kwargs: dict[str, Any] | None = None,
    algo: str | None = None,
    vecnormalize: str | os.PathLike[str] | None = None,
) -> tuple[Any, Any]:
    """The model in an SB3 zip file, on the CPU, and the env that it plays.

    With the file of a `VecNormalize`, the env is that wrapper, frozen, around a `DummyVecEnv`. Files from the days of
    `gym` load too. Raises InputError if a file cannot be read or the agent does not fit the env.
    """
    file = _existing(path, "model", ".zip")
    statistics = None if vecnormalize is None else _existing(vecnormalize, "VecNormalize", ".pkl")
    settings, is_older = _read_settings(file)
    env = _make_env(env_id, env_kwargs or {})
    if statistics:
        env = _normalized(env, statistics)
    try:
        return _load_model(file, settings, is_older, algo, env), env
    except SverlError:
        raise
    except ImportError as error:
        raise InputError(f"{file} needs a module that cannot be imported ({error}). Install it first.") from error
    except Exception as error:  # unpickling can raise anything
        raise InputError(f"{file} could not be loaded: {type(error).__name__}: {error}") from error


def _existing(path: str | os.PathLike[str], what: str, suffix: str) -> Path:
    file = Path(path).expanduser()
    for candidate in (file, Path(f"{file}{suffix}")):
        if candidate.is_file():
            return candidate
    problem = f"is a folder. Name the {suffix} file in it" if file.is_dir() else "does not exist"
    raise InputError(f"The {what} file {file} {problem}.")


def _read_settings(file: Path) -> tuple[dict[str, Any], bool]:
    """The model's settings, with objects still pickled, and whether it was saved before Gymnasium 1.0."""
    try:
        with zipfile.ZipFile(file) as archive:
            settings = json.loads(archive.read("data"))
            system = archive.read("system_info.txt").decode() if "system_info.txt" in archive.namelist() else ""
        from_gym = "'gym." in settings["observation_space"][":type:"]
    except zipfile.BadZipFile, KeyError, ValueError, TypeError:
        raise InputError(f"{file} is not a Stable-Baselines3 model. Pass the zip file that model.save wrote.") from None
    except OSError as error:
        raise InputError(f"{file} cannot be read: {error.strerror}.") from None
    return settings, from_gym or "Gymnasium: 0." in system


def _make_env(env_id: str, kwargs: dict[str, Any]) -> gym.Env:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*is out of date")  # an agent needs the version that it was trained on
            return gym.make(env_id, **kwargs)
    except gym.error.UnregisteredEnv as error:
        raise InputError(
            f"Gymnasium does not know the env {env_id!r}. {error} For an env of your own or from another package, "
            "name the module that registers it with --import."
        ) from error
    except (gym.error.DependencyNotInstalled, ImportError) as error:
        raise InputError(f"The env {env_id!r} needs a package that is not installed: {error}") from error
    except Exception as error:  # the env's constructor can raise anything
        given = f" with the arguments {kwargs}" if kwargs else ""
        reason = str(error).partition(" was raised from")[0]
        raise InputError(f"The env {env_id!r} could not be made{given}: {reason}") from error


def _load_model(file: Path, settings: dict[str, Any], is_older: bool, algo: str | None, env: Any) -> Any:
    def saved(key: str) -> Any:
        return _Unpickler(io.BytesIO(base64.b64decode(settings[key][":serialized:"]))).load()

    observations, actions = _as_space(saved("observation_space")), _as_space(saved("action_space"))
    if is_older and _same_but_for_bounds(observations, env.observation_space):
        observations = env.observation_space  # Gymnasium has restated many envs' bounds since
    check_spaces(observations, actions, env.observation_space, env.action_space)
    policy = saved("policy_class")
    objects = {key: value for key, value in _TRAINING_ONLY.items() if key in settings}
    objects |= {"observation_space": observations, "action_space": actions, "policy_class": policy}
    if ":serialized:" in settings.get("policy_kwargs", {}):
        objects["policy_kwargs"] = saved("policy_kwargs")  # SB3 would drop them with a warning if they failed
    algorithm = _algorithm(policy, settings, algo)
    with private_globals(0), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "You are probably loading")
        warnings.filterwarnings("ignore", "numpy.core", DeprecationWarning)
        return algorithm.load(file, device="cpu", custom_objects=objects)


def _algorithm(policy: type, settings: dict[str, Any], algo: str | None) -> Any:
    known = next((_BY_POLICY[cls.__name__] for cls in policy.__mro__ if cls.__name__ in _BY_POLICY), {})
    name = next((name for name, sign in known.items() if not sign or settings.get(sign)), None)
    if algo is not None:
        asked = ALGORITHMS.get(re.sub("[-_]", "", algo.lower()).replace("ppolstm", "recurrentppo"))
        if asked is None:
            raise InputError(f"There is no algorithm called {algo!r}. Choose from {', '.join(ALGORITHMS)}.")
        if known and asked not in known:
            raise InputError(f"--algo says {asked}, but the file holds a {name} agent. Leave --algo out.")
        name = asked
    if name is None:
        raise InputError(
            f"The file does not tell which algorithm its {policy.__name__} belongs to. Give --algo, one of "
            f"{', '.join(ALGORITHMS)}."
        )
    return getattr(importlib.import_module("stable_baselines3" if name in _CORE else "sb3_contrib"), name)


def _normalized(env: gym.Env, file: Path) -> Any:
    try:
        with file.open("rb") as stream:
            saved = _Unpickler(stream).load()
    except Exception as error:  # unpickling can raise anything
        raise InputError(f"{file} is not a file that VecNormalize.save wrote ({error}).") from error
    if not isinstance(saved, VecNormalize):
        raise InputError(f"{file} holds a {type(saved).__name__}. Pass the file that VecNormalize.save wrote.")
    state = vars(saved)
    space = _as_space(state["observation_space"])
    if _shapes(space) != _shapes(env.observation_space):
        raise InputError(
            f"{file} holds statistics for observations {space}, and the env shows {env.observation_space}. Check the "
            "env's id and arguments."
        )
    options = ("norm_obs", "norm_reward", "clip_obs", "clip_reward", "gamma", "epsilon", "norm_obs_keys")
    wrapper = VecNormalize(DummyVecEnv([lambda: env]), training=False, **{k: state[k] for k in options if k in state})
    vars(wrapper).update({key: state[key] for key in ("obs_rms", "ret_rms") if key in state})
    return wrapper


def _shapes(space: spaces.Space) -> Any:
    return {key: _shapes(part) for key, part in space.items()} if isinstance(space, spaces.Dict) else space.shape


def _same_but_for_bounds(saved: spaces.Space, given: spaces.Space) -> bool:
    both_boxes = isinstance(saved, spaces.Box) and isinstance(given, spaces.Box)
    return both_boxes and (saved.shape, saved.dtype) == (given.shape, given.dtype)


class _Relic:
    """Stands in for a pickled space or random generator, whose class may be gone or may have changed since."""

    def __init__(self, *_: Any) -> None:
        self.state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.".startswith(("gym.", "gymnasium.spaces.", "gymnasium.utils.seeding.", "numpy.random.")):
            return type(name, (_Relic,), {})
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return super().find_class(module, name)


def _as_space(relic: _Relic) -> spaces.Space:
    state = relic.state
    match type(relic).__name__:
        case "Box":
            return spaces.Box(state["low"], state["high"], dtype=np.dtype(state["dtype"]).type)
        case "Discrete":
            return spaces.Discrete(state["n"], start=state.get("start", 0))
        case "MultiDiscrete":
            return spaces.MultiDiscrete(state["nvec"], start=state.get("start"))
        case "MultiBinary":
            return spaces.MultiBinary(state["n"])
        case "Dict":
            return spaces.Dict([(key, _as_space(part)) for key, part in state["spaces"].items()])
    raise InputError(f"The file holds a {type(relic).__name__} space, which Stable-Baselines3 does not support.")
