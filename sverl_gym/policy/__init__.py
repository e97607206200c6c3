"""Agents of every supported form as one `Policy` over rows. Torch and SB3 are imported only for an SB3 agent."""

import sys
from typing import Any

from gymnasium import spaces

from sverl_gym.features import Actions, Layout
from sverl_gym.policy.distributions import sample_choices
from sverl_gym.policy.plain import plain_policy
from sverl_gym.policy.policy import Policy
lazy from sverl_gym.policy import sb3

__all__ = ["Policy", "make_policy", "sample_choices"]


def make_policy(
    agent: Any,
    layout: Layout,
    actions: Actions,
    *,
    deterministic: bool = True,
    device: str = "cpu",
    declared_space: spaces.Space | None = None,
) -> Policy:
    """A private copy of the agent, checked against the env's spaces.

    `deterministic` chooses between the two policies of an agent that has SB3's `predict`. `declared_space` is the
    observation space that the user's env states, where that differs from the layout's, as a VecEnv stack's does.
    """
    if "stable_baselines3" in sys.modules and sb3.is_sb3(agent):
        return sb3.sb3_policy(agent, layout, actions, deterministic, device, declared_space or layout.space)
    return plain_policy(agent, layout, actions, deterministic)
