"""Which plot suits which result."""

from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sverl_gym.errors import InputError
from sverl_gym.plots.comparisons import comparison
from sverl_gym.plots.episodes import timeline
from sverl_gym.plots.maps import grid, interactions
from sverl_gym.plots.overlays import overlay
from sverl_gym.plots.rows import bars, beeswarm, waterfall
from sverl_gym.plots.selections import curve
from sverl_gym.plots.style import OffscreenFigure
from sverl_gym.plots.value_maps import value_map
from sverl_gym.results import Amortised, Comparison, EpisodeExplanation, Explanation, Result, Selection

KINDS: dict[str, Callable[..., Axes]] = {
    "bars": bars,
    "waterfall": waterfall,
    "beeswarm": beeswarm,
    "overlay": overlay,
    "grid": grid,
    "interactions": interactions,
    "timeline": timeline,
    "curve": curve,
    "comparison": comparison,
    "map": value_map,
}


def suited_kinds(result: Result) -> list[str]:
    """The plots that tell most about a result, the default first."""
    if isinstance(result, Selection):
        return ["curve"]
    if isinstance(result, Comparison):
        return ["comparison"] * bool(len(result))
    if isinstance(result, Amortised):
        return ["map"] * bool(np.count_nonzero(~np.isnan(result.readings[0])) > 1)
    if isinstance(result, EpisodeExplanation):
        return ["timeline"]
    if not isinstance(result, Explanation):
        return []
    if result.at_states or result.focused().output_names is not None:
        return ["bars"]
    if result.many:
        return ["beeswarm", "bars"]
    paired = result.effects is not None and result.effects.interactions is not None and len(result.feature_names) > 1
    return ["overlay"] * (result.cells is not None) + ["bars"] + ["interactions"] * paired


def plot(result: Result, kind: str | None = None, ax: Axes | None = None, **options: Any) -> Axes:
    """Draw the named kind of plot, or by default the one that suits the result."""
    if isinstance(kind, Axes) and ax is None:
        kind, ax = None, kind
    kind = kind or next(iter(suited_kinds(result)), None)
    if kind is None:
        raise InputError(f"A result of type {type(result).__name__} has no plot. Print it instead.")
    if kind not in KINDS:
        raise InputError(f"There is no plot of kind {kind!r}. Choose from {', '.join(KINDS)}.")
    return KINDS[kind](result, ax, **options)


def figure(result: Result, kind: str | None = None, **options: Any) -> Figure:
    """The plot on a figure of its own, ready for `savefig`. It bypasses pyplot, so no window can open."""
    canvas = OffscreenFigure(layout="constrained")
    plot(result, kind, canvas.add_subplot(), **options)
    return canvas
