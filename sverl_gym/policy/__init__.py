"""Agents of every supported form as one `Policy` over rows. Torch and SB3 are imported only for an SB3 agent."""

import sys
from collections.abc import Iterator
from typing import Any

from gymnasium import spaces

from sverl_gym.features import Actions, Layout
from sverl_gym.policy.distributions import sample_choices
from sverl_gym.policy.plain import plain_policies
from sverl_gym.policy.policy import Policy
lazy import sverl_gym.policy.sb3 as sb3

__all__ = ["Policy", "is_sb3", "make_policy", "policies", "sample_choices"]


def is_sb3(agent: Any) -> bool:
    return "stable_baselines3" in sys.modules and sb3.is_sb3(agent)


def policies(
    agent: Any,
    layout: Layout,
    actions: Actions,
    *,
    deterministic: bool = True,
    device: str = "cpu",
    declared: tuple[spaces.Space, spaces.Space] | None = None,
) -> Iterator[Policy]:
    """The ways to ask a private copy of the agent, from the fastest to the safest.

    `deterministic` chooses between the two policies of an agent that has SB3's `predict`. `declared` holds the spaces
    of observations and actions that the user's env states, where those differ from ours, as a VecEnv stack's do.
    """
    if is_sb3(agent):
        return sb3.sb3_policies(
            agent, layout, actions, deterministic, device, declared or (layout.space, actions.space)
        )
    return plain_policies(agent, layout, actions, deterministic)


def make_policy(agent: Any, layout: Layout, actions: Actions, **options: Any) -> Policy:
    """The fastest of `policies`."""
    return next(policies(agent, layout, actions, **options))
