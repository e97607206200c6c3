"""What an env's observations and actions are made of: rows of columns, features that own columns, and their names."""

from sverl_gym.features.actions import Actions, find_actions
from sverl_gym.features.groups import Features, find_features
from sverl_gym.features.labels import find_layout
from sverl_gym.features.layout import Columns, Layout
from sverl_gym.features.states import as_array, read_state, read_states

__all__ = [
    "Actions",
    "Columns",
    "Features",
    "Layout",
    "as_array",
    "find_actions",
    "find_features",
    "find_layout",
    "read_state",
    "read_states",
]
