"""The zip file that `model.save` writes, in any release of Stable-Baselines3."""

import base64
import copy
import importlib
import io
import json
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
lazy import torch

from sverl_gym.errors import InputError, SverlError
from sverl_gym.loading.pickles import Unpickler, as_space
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
    "weights": None,
    "replay_buffer_kwargs": {},
    "rollout_buffer_kwargs": {},
    "optimize_memory_usage": False,
    "buffer_size": 1,
    "n_envs": 1,
    "verbose": 0,
}


class SavedModel:
    """A model's file. Its settings are read at once, and the objects among them are unpickled on demand."""

    def __init__(self, file: Path) -> None:
        self.file = file
        try:
            with zipfile.ZipFile(file) as archive:
                self._settings: dict[str, Any] = json.loads(archive.read("data"))
                system = archive.read("system_info.txt").decode() if "system_info.txt" in archive.namelist() else ""
            from_gym = "'gym." in self._settings["observation_space"][":type:"]
        except zipfile.BadZipFile, KeyError, ValueError, TypeError:
            raise InputError(
                f"{file} is not a Stable-Baselines3 model. Pass the zip file that model.save wrote."
            ) from None
        except OSError as error:
            raise InputError(f"{file} cannot be read: {error.strerror}.") from None
        self._predates_gymnasium_1 = from_gym or "Gymnasium: 0." in system

    def last_observations(self) -> list[np.ndarray]:
        """The batches of observations that the model kept from the end of training."""
        return [self._unpickled(key) for key in ("_last_obs", "_last_original_obs") if self._settings.get(key)]

    def load(self, env: Any, algo: str | None, hint: str | None) -> Any:
        """The model, once it is known to fit the env. `hint` names the algorithm where the file does not tell."""
        try:
            objects = self._objects(env)
            algorithm = _algorithm(objects["policy_class"], self._settings, algo, hint)
            with private_globals(0), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "You are probably loading")
                warnings.filterwarnings("ignore", "numpy.core", DeprecationWarning)
                return algorithm.load(_resaved(self.file), device="cpu", custom_objects=objects)
        except SverlError:
            raise
        except ImportError as error:
            raise InputError(
                f"{self.file} needs a module that cannot be imported ({error}). Install it first."
            ) from error
        except Exception as error:  # unpickling can raise anything
            raise InputError(f"{self.file} could not be loaded: {type(error).__name__}: {error}") from error

    def _unpickled(self, key: str) -> Any:
        return Unpickler(io.BytesIO(base64.b64decode(self._settings[key][":serialized:"]))).load()

    def _objects(self, env: Any) -> dict[str, Any]:
        """What SB3 is to use in place of the file's own pickles."""
        observations, actions = (as_space(self._unpickled(key)) for key in ("observation_space", "action_space"))
        if self._predates_gymnasium_1 and _same_but_for_bounds(observations, env.observation_space):
            observations = env.observation_space  # Gymnasium has restated many envs' bounds since
        check_spaces(observations, actions, env.observation_space, env.action_space)
        # Copied, because the model takes these as its own and writes into the dicts.
        objects = {key: copy.copy(value) for key, value in _TRAINING_ONLY.items() if key in self._settings}
        objects |= {"observation_space": observations, "action_space": actions}
        objects["policy_class"] = self._unpickled("policy_class")
        if ":serialized:" in self._settings.get("policy_kwargs", {}):
            objects["policy_kwargs"] = self._unpickled("policy_kwargs")  # SB3 would drop them if they failed
        return objects


def _resaved(file: Path) -> io.BytesIO:
    """The archive with its tensors saved afresh. SB3 reads neither torch's first format nor NumPy's numbers in one."""
    copied = io.BytesIO()
    with zipfile.ZipFile(file) as source, zipfile.ZipFile(copied, "w") as target:
        for name in source.namelist():
            content = source.read(name)
            if name.endswith(".pth"):
                state, buffer = torch.load(io.BytesIO(content), "cpu", weights_only=False), io.BytesIO()
                for group in (state or {}).get("param_groups", ()):
                    group.update({key: value.item() for key, value in group.items() if isinstance(value, np.generic)})
                torch.save(state, buffer)
                content = buffer.getvalue()
            target.writestr(name, content)
    return copied


def _algorithm(policy: type, settings: dict[str, Any], algo: str | None, hint: str | None) -> Any:
    known = next((_BY_POLICY[cls.__name__] for cls in policy.__mro__ if cls.__name__ in _BY_POLICY), {})
    name = next((name for name, sign in known.items() if not sign or settings.get(sign)), _class_name(hint or ""))
    if algo is not None:
        asked = _class_name(algo)
        if asked is None:
            raise InputError(f"There is no algorithm called {algo!r}. Choose from {', '.join(ALGORITHMS)}.")
        if known and asked not in known:
            raise InputError(f"algo says {asked}, but the file holds a {name} agent. Leave that option out.")
        name = asked
    if name is None:
        raise InputError(
            f"The file does not tell which algorithm its {policy.__name__} belongs to. Give --algo, or algo= in "
            f"Python: one of {', '.join(ALGORITHMS)}."
        )
    return getattr(importlib.import_module("stable_baselines3" if name in _CORE else "sb3_contrib"), name)


def _class_name(algo: str) -> str | None:
    return ALGORITHMS.get(re.sub("[-_]", "", algo.lower()).replace("ppolstm", "recurrentppo"))


def _same_but_for_bounds(saved: spaces.Space, given: spaces.Space) -> bool:
    both_boxes = isinstance(saved, spaces.Box) and isinstance(given, spaces.Box)
    return both_boxes and (saved.shape, saved.dtype) == (given.shape, given.dtype)
