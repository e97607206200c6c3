"""Reading the transition model that an env declares: Gymnasium's `P` table, or our protocol."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sverl_gym.errors import ModelError
from sverl_gym.features.layout import Layout
from sverl_gym.features.tracing import layers
from sverl_gym.simulator.stack import mask_method


def lacks_model(env: gym.Env) -> str | None:
    """Why the env declares no model, if it does not."""
    forms = ("P", "initial_state_distrib"), ("transitions", "initial_states")
    if any(all(hasattr(env.unwrapped, name) for name in form) for form in forms):
        return None
    return (
        "The env has no transition model: neither `P` with `initial_state_distrib`, nor the methods `transitions` and "
        "`initial_states`."
    )


class Rules:
    """What an env says about itself, unchecked. `env` must be a private copy.

    The model speaks of the *inner* observations, those of `env.unwrapped`. Observation wrappers turn them into what
    the agent sees, which `layout` describes.
    """

    def __init__(self, env: gym.Env, layout: Layout) -> None:
        self._inner: Any = env.unwrapped
        self._has_table = not (hasattr(self._inner, "transitions") and hasattr(self._inner, "initial_states"))
        if reason := lacks_model(env):
            raise ModelError(reason)
        if not isinstance(env.action_space, spaces.Discrete) or env.action_space != self._inner.action_space:
            raise ModelError(
                f"A model needs Discrete actions that no wrapper changes; the agent's are {env.action_space}, and the "
                f"unwrapped env's {self._inner.action_space}."
            )
        self.n_actions, self.first_action = int(env.action_space.n), int(env.action_space.start)
        self.hidden_state = bool(getattr(self._inner, "hidden_state", False))

        self.layout = layout
        self._encoders = [x.observation for x in reversed(layers(env)) if isinstance(x, gym.ObservationWrapper)]
        if not self._encoders and env.observation_space != self._inner.observation_space:
            raise ModelError("A wrapper changes the observation space, so the env's model does not describe it.")
        self.inner_layout = Layout(self._inner.observation_space) if self._encoders else layout

        env.reset(seed=0)
        self._action_masks = mask_method(env)
        self.has_masks = self._action_masks is not None
        self._legal = self._find_legal_actions()

    @property
    def is_reencoded(self) -> bool:
        return bool(self._encoders)

    def initial_states(self) -> Sequence[tuple[float, Any]]:
        """`(probability, inner observation)` for each start."""
        if self._has_table:
            return [(probability, state) for state, probability in enumerate(self._inner.initial_state_distrib)]
        return list(self._inner.initial_states())

    def transitions(self, observation: Any, action: int) -> Sequence[tuple[float, Any, float, bool]]:
        """`(probability, next inner observation, reward, terminated)` for each outcome. Actions count from 0."""
        if self._has_table:
            return self._inner.P[observation][action + self.first_action]
        return list(self._inner.transitions(observation, action + self.first_action))

    def legal(self, observations: Sequence[Any]) -> np.ndarray:
        """The action masks `(m, A)` of inner observations."""
        if self._legal is None:
            return np.ones((len(observations), self.n_actions), bool)
        masks = np.array([np.array(self._legal(observation), bool) for observation in observations])
        if masks.shape != (len(observations), self.n_actions) or not masks.any(1).all():
            raise ModelError(f"Each non-terminal state needs a mask of {self.n_actions} Booleans, at least one true.")
        return masks

    def shown(self, inner_rows: np.ndarray) -> np.ndarray:
        """The rows that the agent sees."""
        if not self._encoders:
            return inner_rows
        observations = self.inner_layout.decode_each(inner_rows)
        for encode in self._encoders:
            observations = [encode(observation) for observation in observations]
        return self.layout.encode_many(observations)

    def _find_legal_actions(self) -> Callable[[Any], Any] | None:
        declared = getattr(self._inner, "legal_actions", None)
        if not self.has_masks:
            if declared is not None and not self._has_table:
                raise ModelError("The model has `legal_actions`, so the env needs `action_masks()` too.")
            return None
        if declared is not None and not self._has_table:
            return declared
        if any(hasattr(self._inner, name) for name in ("start_from", "s", "state")):
            return self._mask_on_the_spot
        raise ModelError("The env has `action_masks()`, so its model needs `legal_actions(observation)`.")

    def _mask_on_the_spot(self, observation: Any) -> Any:
        """Put the env into the state and ask it. The check finds out if that is not where it keeps its state."""
        if hasattr(self._inner, "start_from"):
            self._inner.start_from(observation)
        else:
            setattr(self._inner, "s" if hasattr(self._inner, "s") else "state", observation)
        return self._action_masks and self._action_masks()
