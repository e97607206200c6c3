"""Matplotlib pictures of results. Each function takes an `ax`, or makes one, and returns it."""

from sverl_gym.plots.choice import KINDS, figure, plot, suited_kinds
from sverl_gym.plots.comparisons import comparison
from sverl_gym.plots.episodes import timeline
from sverl_gym.plots.maps import grid, interactions
from sverl_gym.plots.overlays import overlay
from sverl_gym.plots.rows import bars, beeswarm, waterfall
from sverl_gym.plots.selections import curve
from sverl_gym.plots.value_maps import value_map

__all__ = [
    "KINDS",
    "bars",
    "beeswarm",
    "comparison",
    "curve",
    "figure",
    "grid",
    "interactions",
    "overlay",
    "plot",
    "suited_kinds",
    "timeline",
    "value_map",
    "waterfall",
]
