"""Exact mode: an env's transition model, its check against the env, and the games solved on it."""

from sverl_gym.tabular.checking import find_model
from sverl_gym.tabular.model import Model
from sverl_gym.tabular.regions import explore
from sverl_gym.tabular.rules import Rules
from sverl_gym.tabular.solver import Solver

__all__ = ["Model", "Rules", "Solver", "explore", "find_model"]
