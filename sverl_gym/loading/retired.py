"""Making a retired env's successor show the agent what it saw in training.

Under mujoco-py 2 every contact force read zero. An agent has learned nothing about such readings, and `VecNormalize`
divides them by a spread of almost nothing, so live ones would swamp all the others.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import gymnasium as gym
import numpy as np

from sverl_gym.features import find_features, find_layout
from sverl_gym.loading import registry
from sverl_gym.loading.models import SavedModel
from sverl_gym.loading.statistics import Statistics

_FIRST_CONTACT = {"Ant": 27, "Humanoid": 292, "HumanoidStandup": 292}
_N_CONTACTS = 84


class HoldReadings(gym.ObservationWrapper):
    """Shows `constants` in place of the env's readings, except where it is NaN."""

    def __init__(self, env: gym.Env, constants: np.ndarray) -> None:
        super().__init__(env)
        self.constants = constants
        self.feature_names = find_features(env, find_layout(env)).column_names

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return np.where(np.isnan(self.constants), observation, self.constants).astype(observation.dtype)


@dataclass(frozen=True)
class Changes:
    """What the env needs in order to stand in for the one of training."""

    env_id: str = ""
    """The retired env; empty if the agent's env is not retired."""
    constants: np.ndarray = field(default_factory=lambda: np.zeros(0))
    """The readings for a wrapper to hold, and NaN for the others."""
    kwargs: dict[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    def for_env(self, env_id: str, kwargs: dict[str, Any]) -> Changes:
        """Ant-v4 shows its contacts only on request, and can hold them itself, which also spares their cost."""
        if env_id != "Ant-v4" or registry.family(self.env_id) != "Ant":
            return self
        contacts, rest = _contacts(self.env_id, kwargs), self.constants.copy()
        if np.count_nonzero(rest[contacts] == 0) < _N_CONTACTS or "contact_force_range" in kwargs:
            return replace(self, kwargs={"use_contact_forces": True})
        rest[contacts] = np.nan
        return replace(self, constants=rest, kwargs={"use_contact_forces": True, "contact_force_range": (0.0, 0.0)})

    def applied_to(self, env: gym.Env) -> gym.Env:
        if np.isnan(self.constants).all() or self.constants.shape != env.observation_space.shape:
            return env
        return HoldReadings(env, self.constants)


def changes(env_id: str, kwargs: dict[str, Any], statistics: Statistics | None, saved: SavedModel) -> Changes:
    """The changes for an agent that was trained on this env. One that still exists needs none."""
    if registry.successor(env_id) == env_id:
        return Changes()
    constants, evidence = statistics.constants() if statistics else None, "never varied in training"
    if constants is None:
        constants, evidence = _silent_contacts(env_id, kwargs, saved), "were contact forces of zero as training ended"
    if not (count := np.count_nonzero(~np.isnan(constants))):
        return Changes(env_id)
    note = f"{count} of {env_id}'s {len(constants)} readings {evidence}, so they are held at those values."
    return Changes(env_id, constants, notes=(note,))


def _contacts(env_id: str, kwargs: dict[str, Any]) -> slice:
    shows_position = not kwargs.get("exclude_current_positions_from_observation", True)
    first = _FIRST_CONTACT[registry.family(env_id)] + 2 * shows_position
    return slice(first, first + _N_CONTACTS)


def _silent_contacts(env_id: str, kwargs: dict[str, Any], saved: SavedModel) -> np.ndarray:
    """Without statistics, the model's last observations are all that tells whether contacts were felt."""
    if registry.family(env_id) not in _FIRST_CONTACT or not (batches := saved.last_observations()):
        return np.zeros(0)
    seen, contacts = np.vstack(batches), _contacts(env_id, kwargs)
    constants = np.full(seen.shape[1], np.nan)
    if not seen[:, contacts].any():
        constants[contacts] = 0
    return constants
