"""Shapley values of any game, with standard errors. Knows nothing of agents or envs."""

from sverl_gym.shapley.choice import ESTIMATORS
from sverl_gym.shapley.effects import estimate_effects, estimate_means
from sverl_gym.shapley.estimates import Effects, Estimate, Means
from sverl_gym.shapley.estimators import estimate, estimate_function
from sverl_gym.shapley.exact import all_coalitions, exact_values
from sverl_gym.shapley.games import Game, Outcome, ReplicatedGame, Request, as_replicated

__all__ = [
    "ESTIMATORS",
    "Effects",
    "Estimate",
    "Game",
    "Means",
    "Outcome",
    "ReplicatedGame",
    "Request",
    "all_coalitions",
    "as_replicated",
    "estimate",
    "estimate_effects",
    "estimate_function",
    "estimate_means",
    "exact_values",
]
