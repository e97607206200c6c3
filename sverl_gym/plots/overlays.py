"""The values laid out as the agent sees its features: on a table, a board with channels, or an image."""

import textwrap

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection
from matplotlib.colors import Normalize

from sverl_gym.errors import InputError
from sverl_gym.plots import style
from sverl_gym.plots.fonts import with_glyphs
from sverl_gym.plots.style import INK, LITERAL, NEGATIVE, POSITIVE, SCALE
from sverl_gym.results import Explanation, wording
from sverl_gym.results.summary import NumberFormat

MOST_WRITTEN_CELLS = 150
MOST_WRITTEN_PARTS = 40
LONGEST_BOARD_SIDE = 15
MOST_CHANNELS = 11
MOST_OUTLINES = 6
NOTABLE = 0.2
"""The share of the largest value from which a part of an image is outlined."""


@with_glyphs
def overlay(result: Explanation, ax: Axes | None = None) -> Axes:
    """The values on the board, table or image that the agent sees.

    A board's cells also show their readings, and each of its channels gets a panel. An image keeps its own colours,
    with the largest features outlined, beside a map of all the values.
    """
    result = style.explanation_in(result, "overlay", many=False)
    cells, picture = result.cells, result.picture
    if cells is None:
        raise InputError('This observation is not a board, table or image, so it has no overlay. Use kind="bars".')
    if cells.ndim == 3:
        panels, limits = _channels(ax, result, cells)
    elif max(cells.shape) > LONGEST_BOARD_SIDE or (picture is not None and picture.ndim == 3):
        panels, limits = _image(ax, result, cells)
    else:
        panels, limits = _table(ax, result, cells)
    key = panels[0].figure.colorbar(ScalarMappable(limits, SCALE), ax=panels if len(panels) > 1 else panels[0])
    key.set_label(f"share of {wording.quantity(result)}", fontsize=9, **LITERAL)
    return panels[0]


def _table(ax: Axes | None, result: Explanation, cells: np.ndarray) -> tuple[list[Axes], Normalize]:
    values, limits, picture = result.values[cells], style.centred(result.values), result.picture
    height, width = cells.shape
    ax, label = style.axes(ax, 6.5, float(np.clip(1 + 4.5 * height / width, 2.5, 7))), ""
    style.draw_cells(ax, values, limits)
    if values.size <= MOST_WRITTEN_CELLS:
        write, size = NumberFormat(result.values, digits=3), min(11, 65 / max(height, width))
        for cell in np.ndindex(values.shape):
            reading = "" if picture is None else f"[{picture[cell]:z.3g}]\n"
            style.write_in(ax, cell, reading + write(values[cell], sign="+"), limits(values[cell]), size)
        label = "" if picture is None else "[reading] and value"
    style.caption(ax, wording.question(result), label, width=52)
    return [ax], limits


def _channels(ax: Axes | None, result: Explanation, cells: np.ndarray) -> tuple[list[Axes], Normalize]:
    """Each cell's total, and then the channels with the largest values. A dot marks a reading that is not zero."""
    values, (height, width, depth) = result.values[cells], cells.shape
    shown = np.sort(np.argsort(-np.abs(values).sum(axis=(0, 1)), kind="stable")[:MOST_CHANNELS])
    # A group that spans a cell's channels counts once in its total.
    total = np.apply_along_axis(lambda features: result.values[np.unique(features)].sum(), 2, cells)
    readings = np.zeros(cells.shape) if result.picture is None else np.abs(result.picture)
    readings = readings / np.where(readings.any(axis=(0, 1)), readings.max(axis=(0, 1)), 1)
    layers = [(f"channel {channel}", values[..., channel], readings[..., channel]) for channel in shown]
    if depth > 1:
        part = f" ({len(shown)} drawn)" if len(shown) < depth else ""
        layers.insert(0, (f"all {depth} channels{part}", total, readings.max(axis=2)))
    rows = 1 + (len(layers) > 3) + (len(layers) > 8)
    panel_height = float(np.clip(2.3 * height / width, 1, 3.5))
    ax = style.axes(ax, max(6.5, 1.3 + 2.5 * -(-len(layers) // rows)), 0.9 + rows * (panel_height + 0.5))
    panels, limits = style.side_by_side(ax, len(layers), rows), style.centred(np.append(result.values, total))
    for panel, (name, shares, sizes) in zip(panels, layers, strict=True):
        style.draw_cells(panel, shares, limits)
        row, column = np.nonzero(sizes)
        area = (50 / max(height, width, 5)) ** 2 * (0.2 + 0.8 * sizes[row, column])
        panel.scatter(column, row, area, INK, edgecolors="white", linewidths=0.6)
        panel.set_xlabel(name, fontsize=9)
        panel.tick_params(labelsize=8)
    _heading(ax, wording.question(result), *["A dot marks a reading that is not zero."] * (result.picture is not None))
    return panels, limits


def _image(ax: Axes | None, result: Explanation, cells: np.ndarray) -> tuple[list[Axes], Normalize]:
    """The frame with nothing over it but outlines, and the values in a panel of their own."""
    limits, picture, (height, width) = style.centred(result.values), result.picture, cells.shape
    ax = style.axes(ax, 6.5 if picture is None else 9, float(np.clip(1.1 + 3.7 * height / width, 2.5, 7)))
    panels = style.side_by_side(ax, 1 if picture is None else 2)
    panels[-1].imshow(result.values[cells], SCALE, limits, interpolation="nearest")
    panels[-1].set_xlabel("value of each part", fontsize=9)
    features = np.unique(cells)
    sizes = np.abs(np.nan_to_num(result.values[features]))
    notable = [features[i] for i in np.argsort(sizes)[-MOST_OUTLINES:] if sizes[i] > NOTABLE * sizes.max()]
    write = NumberFormat(result.values, digits=3)
    for feature in features if len(features) <= MOST_WRITTEN_PARTS else ():
        places = np.argwhere(cells == feature)
        middle = places[np.argmin(((places - places.mean(axis=0)) ** 2).sum(axis=1))]
        value = result.values[feature]
        style.write_in(panels[-1], tuple(middle), write(value, sign="+"), limits(value), 8)
    if picture is not None:
        ax.imshow(_displayable(picture), "gray", interpolation="nearest")
        ax.set_xlabel("what the agent sees, with the largest parts outlined", fontsize=9)
        for feature in notable:
            value = result.values[feature]
            _draw_outline(
                ax, cells == feature, NEGATIVE if value < 0 else POSITIVE, 0.6 + 1.4 * abs(value) / sizes.max()
            )
    for panel in panels:
        panel.set(xticks=[], yticks=[])
    _heading(ax, wording.question(result))
    return panels, limits


def _displayable(picture: np.ndarray) -> np.ndarray:
    """Matplotlib clips colours that are neither bytes nor between 0 and 1, as a normalised image's are."""
    if picture.dtype == np.uint8 or 0 <= picture.min() <= picture.max() <= 1:
        return picture
    return (picture - picture.min()) / (np.ptp(picture) or 1)


def _draw_outline(ax: Axes, inside: np.ndarray, colour: tuple[float, ...], width: float) -> None:
    """A white edge keeps the line visible on any frame."""
    for shade, thickness in (("white", width + 1), (colour, width)):
        lines = LineCollection(_outline(inside), color=shade, linewidth=thickness, capstyle="projecting", zorder=3)
        lines.set(clip_on=False, in_layout=False)
        ax.add_collection(lines, autolim=False)


def _outline(inside: np.ndarray) -> list[list[tuple[float, float]]]:
    """The straight runs, as pairs of `(x, y)`, of the edges between the pixels that are inside and the others."""

    def runs(mask: np.ndarray) -> list[tuple[float, float, float]]:
        edges = np.diff(np.pad(mask, 1), axis=0)
        ends = np.argwhere(np.diff(edges, axis=1)).reshape(-1, 4) - 0.5
        return [(level, start, stop) for level, start, _, stop in ends]

    across = [[(start, y), (stop, y)] for y, start, stop in runs(inside)]
    return across + [[(x, start), (x, stop)] for x, start, stop in runs(inside.T)]


def _heading(ax: Axes, *sentences: str) -> None:
    """A title that runs on over the other panels. As the first one's own, it would push them away."""
    text = "\n".join(textwrap.fill(sentence, 60) for sentence in sentences)
    ax.set_title("\n".join(" " for _ in text.splitlines()))
    ax.annotate(text, (0, 1), (0, 6), "axes fraction", "offset points", fontsize=11, in_layout=False, **LITERAL)
