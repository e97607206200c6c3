"""Plots that colour cells: of a gridworld, or of a table of pairs."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable

from sverl_gym.errors import InputError
from sverl_gym.plots import style
from sverl_gym.plots.fonts import with_glyphs
from sverl_gym.plots.style import LITERAL, SCALE
from sverl_gym.results import Explanation, wording
from sverl_gym.results.ranking import rank
from sverl_gym.results.summary import NumberFormat, listing

MOST_GRID_CELLS = 100_000
MOST_GRID_PANELS = 4


@with_glyphs
def grid(
    result: Explanation, ax: Axes | None = None, *, feature: str | None = None, position: tuple[str, str] | None = None
) -> Axes:
    """A map of a gridworld, each cell coloured by a feature's mean value over the explained states in that cell.

    `position` names the features that give a state's column and row: by default ("x", "y") or ("column", "row").
    Without `feature`, each of the largest features gets a panel.
    """
    result = style.explanation_in(result, "grid", many=True)
    names = result.feature_names
    position = position or (("x", "y") if "x" in names else ("column", "row"))
    places = _places(result, position)
    if feature is not None and feature not in names:
        raise InputError(f"There is no feature {feature!r}. Choose from {listing(names)}.")
    features = rank(result, MOST_GRID_PANELS).features if feature is None else [names.index(feature)]
    corner = places.min(axis=0)
    columns, rows = (places - corner).T
    totals = np.zeros((rows.max() + 1, columns.max() + 1, len(features) + 1))
    np.add.at(totals, (rows, columns), np.column_stack([result.values[:, features], np.ones(len(result))]))
    means = totals[..., :-1] / np.where(totals[..., -1:] > 0, totals[..., -1:], np.nan)
    ax = style.axes(ax, 1.5 + 3 * len(features), 3.6)
    panels, limits = style.side_by_side(ax, len(features)), style.centred(means)
    for panel, index, values in zip(panels, features, np.moveaxis(means, -1, 0), strict=True):
        style.draw_cells(panel, values, limits, corner)
        if position[1] == "y":
            panel.invert_yaxis()
        style.caption(panel, f"value of {style.short(names[index])}", position[0])
    ax.set_ylabel(position[1], **LITERAL)
    key = ax.figure.colorbar(ScalarMappable(limits, SCALE), ax=panels)
    key.set_label(f"share of {wording.quantity(result)}", fontsize=8, **LITERAL)
    return ax


@with_glyphs
def interactions(result: Explanation, ax: Axes | None = None, *, top: int = 12) -> Axes:
    """The interactions among the largest features. Only those that differ from zero carry a number."""
    result = style.explanation_in(result, "interactions", many=False)
    pairs = {(pair.first, pair.second): pair for pair in result.pairs()}
    if not pairs:
        raise InputError("With one feature there are no pairs to draw.")
    names = [result.feature_names[index] for index in rank(result, top + 1).features[:top]]
    # The lower triangle has no cell in the first row or the last column.
    cells = {
        (row, column): pairs.get((first, second)) or pairs[second, first]
        for row, first in enumerate(names[1:])
        for column, second in enumerate(names[: row + 1])
    }
    values = np.full((len(names) - 1,) * 2, np.nan)
    for cell, pair in cells.items():
        values[cell] = pair.value
    side = 3.5 + 0.3 * len(names)
    ax, limits, write = style.axes(ax, side + 1.8, side), style.centred(values), NumberFormat(values, digits=2)
    ax.imshow(values, SCALE.with_extremes(bad="none"), limits, interpolation="nearest")
    for cell, pair in cells.items():
        if pair.relation != "unclear":
            text = write(pair.value, sign="+") + (f"\n{pair.relation}" if len(names) <= 4 else "")
            style.write_in(ax, cell, text, limits(pair.value), min(9, 85 / len(names)))
    style.name_rows(ax, names[1:], fontsize=9)
    labels = [style.short(name) for name in names[:-1]]
    ax.set_xticks(range(len(labels)), labels, rotation=35, ha="right", rotation_mode="anchor", fontsize=9, **LITERAL)
    meaning = "below zero: redundant; above: complementary" if result.kind in ("performance", "game") else "interaction"
    ax.figure.colorbar(ScalarMappable(limits, SCALE), ax=ax).set_label(meaning, fontsize=9)
    style.caption(ax, f"How pairs interact in {wording.quantity(result)}", width=44)
    return ax


def _places(result: Explanation, position: tuple[str, str]) -> np.ndarray:
    """`(n_states, 2)`: each state's column and row."""
    names = result.feature_names
    if result.feature_values is not None and len(position) == 2 and set(position) <= set(names):
        places = result.feature_values[:, [names.index(name) for name in position]]
        if (places == np.round(places)).all() and np.prod(np.ptp(places, axis=0) + 1) <= MOST_GRID_CELLS:
            return places.astype(int)
    raise InputError(
        f"{position} is not a position on a grid of up to {MOST_GRID_CELLS:,} cells. Pass position=(column, row), "
        f"two features with whole-number readings among {listing(names)}."
    )
