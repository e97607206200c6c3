"""The one colour scale, and axes whose labels stay plain text. Nothing here changes rcParams."""

import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.gridspec import GridSpec
from matplotlib.ticker import MaxNLocator
lazy from matplotlib import pyplot

from sverl_gym.errors import InputError
from sverl_gym.results import EpisodeExplanation, Explanation

SCALE = colormaps["RdBu_r"].with_extremes(bad="0.85")
"""ColorBrewer's blue-white-red, which is safe for the common kinds of colour blindness. Red is positive."""
POSITIVE, NEGATIVE, INK, FAINT = SCALE(0.82), SCALE(0.18), "0.15", "0.6"
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
"""Text properties that keep a "$" in a user's name from starting a formula."""
LONGEST_NAME = 36


class OffscreenFigure(Figure):
    """A figure that the plot drawn on it may resize."""


@contextmanager
def keeping_size(ax: Axes) -> Iterator[None]:
    """For drawing plots as the panels of another, which has set the figure's size."""
    figure: Any = ax.get_figure(root=True)
    size = figure.get_size_inches().copy()
    yield
    figure.set_size_inches(size)


def axes(ax: Axes | None, width: float, height: float) -> Axes:
    """The caller's axes, or new ones on a figure of this size in inches."""
    if ax is None:
        return pyplot.subplots(figsize=(width, height), layout="constrained")[1]
    if not isinstance(ax, Axes):
        raise InputError(f"ax must be one Matplotlib Axes; got {type(ax).__name__}.")
    if isinstance(ax.figure, OffscreenFigure):
        ax.figure.set_size_inches(width, height)
    return ax


def subdivide(ax: Axes, rows: int, columns: int, **ratios: Any) -> Any:
    """A grid over the room that `ax` takes, for a plot of several panels."""
    if (spec := ax.get_subplotspec()) is not None:
        return spec.subgridspec(rows, columns, **ratios)
    box = ax.get_position()
    return GridSpec(rows, columns, left=box.x0, right=box.x1, bottom=box.y0, top=box.y1, **ratios)


def side_by_side(ax: Axes, count: int, rows: int = 1) -> list[Axes]:
    """`count` panels in the room of `ax`, which becomes the first."""
    if count == 1:
        return [ax]
    slots = subdivide(ax, rows, -(-count // rows))
    ax.set_subplotspec(slots[0])
    return [ax, *(ax.figure.add_subplot(slots[index]) for index in range(1, count))]


def centred(values: np.ndarray) -> Normalize:
    """Colour limits that put zero at white and leave out no finite value."""
    limit = np.abs(values[np.isfinite(values)]).max(initial=0) or 1.0
    return Normalize(-limit, limit)


def signed_colours(values: np.ndarray) -> list[Any]:
    return [NEGATIVE if value < 0 else POSITIVE for value in values]


def short(name: str, most: int = LONGEST_NAME) -> str:
    return name if len(name) <= most else f"{name[: most // 2 - 1]}…{name[-(most // 2) :]}"


def name_rows(ax: Axes, names: Sequence[str], fontsize: float = 10) -> None:
    """Label rows 0, 1, ... from the top down."""
    ax.set_yticks(range(len(names)), [short(name) for name in names], fontsize=fontsize, **LITERAL)
    ax.set_ylim(len(names) - 0.5, -0.5)
    ax.tick_params(axis="y", length=0)


def caption(ax: Axes, title: str, xlabel: str = "", width: int = 62) -> None:
    ax.set_title(textwrap.fill(title, width), fontsize=11, **LITERAL)
    ax.set_xlabel("\n".join(textwrap.fill(line, width + 8) for line in xlabel.splitlines()), **LITERAL)
    ax.spines[["top", "right"]].set_visible(False)


def explanation_in(result: Any, plot: str, *, many: bool | None = None, scalar: bool = True) -> Explanation:
    """The focused explanation in `result`, once it is known to be of the sort that the plot can draw."""
    result = result.explanation if isinstance(result, EpisodeExplanation) else result
    if not isinstance(result, Explanation):
        raise InputError(f"The {plot} plot draws an Explanation; got {type(result).__name__}.")
    if many and not result.many:
        raise InputError(f"The {plot} plot draws many states. Get them from `explainer.explain_many(states)`.")
    if many is False and result.many:
        raise InputError(f"The {plot} plot draws one state, and this result has {len(result)}. Choose with result[i].")
    result = result.focused()
    if scalar and result.output_names is not None:
        raise InputError(f"The {plot} plot draws one output. Choose with .for_action({result.output_names[0]!r}).")
    return result


def draw_cells(ax: Axes, values: np.ndarray, limits: Normalize, corner: np.ndarray | tuple[int, int] = (0, 0)) -> None:
    edges = [first - 0.5 + np.arange(size + 1) for first, size in zip(corner, values.shape[::-1], strict=True)]
    ax.pcolormesh(*edges, values, cmap=SCALE, norm=limits, edgecolors="0.7", linewidth=0.5)
    ax.set_aspect("equal")
    ax.invert_yaxis()
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def write_in(ax: Axes, cell: tuple[int, ...], text: str, shade: float, size: float) -> None:
    colour = "white" if abs(shade - 0.5) > 0.3 else INK
    ax.text(cell[1], cell[0], text, color=colour, fontsize=size, ha="center", va="center")
