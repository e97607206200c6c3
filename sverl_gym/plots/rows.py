"""Plots with one row for each feature, largest first. Past `top` rows, the rest share the last."""

from dataclasses import replace

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.ticker import MaxNLocator

from sverl_gym.plots import style
from sverl_gym.plots.fonts import with_glyphs
from sverl_gym.plots.style import FAINT, INK, LITERAL, SCALE
from sverl_gym.results import Explanation, wording
from sverl_gym.results.ranking import Ranking, rank
from sverl_gym.results.summary import NumberFormat
from sverl_gym.results.uncertainty import LEVEL, critical_value

TOP = 15
WIDTH = 7.5


@with_glyphs
def bars(result: Explanation, ax: Axes | None = None, *, top: int = TOP, level: float = LEVEL) -> Axes:
    """Values with confidence intervals, and any effects. Continuous actions get a panel for each dimension.

    Over many states, a bar is the mean size of the feature's values. A `wider` explanation is drawn below.
    """
    result = style.explanation_in(getattr(result, "at_states", None) or result, "bars", scalar=False)
    if result.wider:
        upper, lower = style.side_by_side(style.axes(ax, WIDTH, 2 * _height(rank(result, top))), 2, rows=2)
        with style.keeping_size(upper):
            bars(result.wider, lower, top=top, level=level)
            bars(replace(result, wider=None), upper, top=top, level=level)
        upper.set_title(f"{upper.get_title()}\nNo value differs from zero.", fontsize=11)
        return upper
    ranking, reach = rank(result, top), critical_value(level, result.degrees_of_freedom)
    intervals = f", with {100 * level:g}% intervals" if ranking.error.any() else ""
    intervals += "\n(thick: sampling alone; thin: with model error)" if ranking.model_error.any() else ""
    label = f"{'mean size of the share' if result.many else 'share'} of {wording.quantity(result)}{intervals}"
    if result.output_names is None:
        ax = style.axes(ax, WIDTH, _height(ranking))
        _draw_bars(ax, ranking, reach)
        _mark_effects(ax, result, ranking, reach)
        style.caption(ax, wording.question(result), label)
    else:
        names = result.output_names[: wording.MOST_OUTPUTS]
        ax = style.axes(ax, max(WIDTH, 2.5 + 1.3 * len(names)), _height(ranking) + 0.3)
        for index, panel in enumerate(style.side_by_side(ax, len(names))):
            if panel is not ax:
                panel.sharex(ax)
                style.name_rows(panel, [""] * len(ranking.names))
            _draw_bars(panel, ranking, reach, index)
            style.caption(panel, "")
            panel.set_xlabel(style.short(names[index], 18), fontsize=9, **LITERAL)
            panel.tick_params(axis="x", labelsize=8)
        ax.xaxis.set_major_locator(MaxNLocator(3))
        part = f" (first {len(names)} of {len(result.output_names)})" if names != result.output_names else ""
        # The heading spans all panels. As the first one's title, it would push the others away.
        ax.set_title(" \n ")
        heading = f"{wording.question(result)}\n({label}){part}"
        ax.text(0, 1.02, heading, transform=ax.transAxes, va="bottom", fontsize=10, in_layout=False, **LITERAL)
    style.name_rows(ax, ranking.names)
    return ax


@with_glyphs
def waterfall(result: Explanation, ax: Axes | None = None, *, top: int = TOP, level: float = LEVEL) -> Axes:
    """How the values lead, one after another, from v(none) to v(all)."""
    result = style.explanation_in(result, "waterfall", many=False)
    ranking, reach = rank(result, top), critical_value(level, result.degrees_of_freedom)
    ax = style.axes(ax, WIDTH, _height(ranking) + 0.6)
    stops = result.base_value + np.concatenate([[0], np.cumsum(ranking.values)])
    rows = np.arange(1, len(stops))
    _draw_bars(ax, ranking, reach, rows=rows, left=stops[:-1])
    ax.vlines(stops, np.arange(len(stops)), np.arange(len(stops)) + 1, color=FAINT, linewidth=0.8, zorder=0)
    ends_error = reach * np.array([result.base_stderr, result.full_stderr])
    ax.errorbar(stops[[0, -1]], [0, len(stops)], xerr=ends_error, fmt="o", color=INK, linewidth=1)
    write, write_end = NumberFormat(ranking.values, digits=3), NumberFormat(stops)
    numbers = [write_end(stops[0]), *(write(value, sign="+") for value in ranking.values), write_end(stops[-1])]
    for row, number in enumerate(numbers):
        ax.text(1.02, row, number, transform=ax.get_yaxis_transform(), va="center", fontsize=9)
    ax.use_sticky_edges = False
    style.name_rows(ax, ["(none seen)", *_labels(result, ranking), "(all seen)"])
    style.caption(ax, wording.question(result), wording.quantity(result))
    return ax


@with_glyphs
def beeswarm(result: Explanation, ax: Axes | None = None, *, top: int = TOP) -> Axes:
    """A dot for each state and feature, coloured by the feature's reading at that state."""
    result = style.explanation_in(result, "beeswarm", many=True)
    ranking = rank(result, top)
    ax = style.axes(ax, WIDTH, _height(ranking) + 0.5)
    rest = np.delete(result.values, ranking.features, axis=1).sum(axis=1)
    columns = np.column_stack([result.values[:, ranking.features], rest])[:, : len(ranking.names)]
    shades = np.full(columns.shape, np.nan)
    if result.feature_values is not None:
        shades[:, : len(ranking.features)] = _shades(result.feature_values[:, ranking.features])
    size = float(np.clip(4000 / len(result), 6, 24))
    for row, values in enumerate(columns.T):
        heights = row + _swarm(values, np.abs(columns).max())
        ax.scatter(values, heights, size, SCALE(shades[:, row]), edgecolors="0.35", linewidths=0.2)
    ax.axvline(0, color=FAINT, linewidth=0.8, zorder=0)
    if not np.isnan(shades).all():
        key = ax.figure.colorbar(ScalarMappable(Normalize(), SCALE), ax=ax, label="reading", aspect=30)
        key.set_ticks([0, 1], labels=["low", "high"])
    style.name_rows(ax, ranking.names)
    style.caption(ax, wording.question(result), f"share of {wording.quantity(result)}")
    return ax


def _height(ranking: Ranking) -> float:
    return 1.5 + 0.3 * len(ranking.names)


def _labels(result: Explanation, ranking: Ranking) -> list[str]:
    """The rows' names, each with its reading at the state if it has one."""
    labels = list(ranking.names)
    if result.feature_values is not None:
        for row, reading in enumerate(result.feature_values[ranking.features]):
            if not np.isnan(reading):
                labels[row] = f"{style.short(labels[row], style.LONGEST_NAME - 10)} = {reading:z.3g}"
    return labels


def _draw_bars(
    ax: Axes,
    ranking: Ranking,
    reach: float,
    output: int | None = None,
    rows: np.ndarray | None = None,
    left: np.ndarray | None = None,
) -> None:
    columns = (ranking.values, reach * ranking.stderr, reach * ranking.error)
    values, sampling, both = (column if output is None else column[:, output] for column in columns)
    if rows is None:
        rows = np.arange(len(values))
        ax.axvline(0, color=FAINT, linewidth=0.8)
    errors = both if both.any() else None
    ax.barh(rows, values, 0.7, left, color=style.signed_colours(values), xerr=errors, error_kw={"ecolor": INK, "lw": 1})
    if ranking.model_error.any():
        ends = values + (0 if left is None else left)
        ax.hlines(rows, ends - sampling, ends + sampling, color=INK, linewidth=3)


def _mark_effects(ax: Axes, result: Explanation, ranking: Ranking, reach: float) -> None:
    if result.effects is None or result.many:
        return
    effects, rows = result.effects, np.arange(len(ranking.features))
    for label, values, errors, marker, fill, shift in (
        ("loss if hidden alone", effects.loss_alone, effects.loss_alone_stderr, "D", INK, -0.22),
        ("gain if seen alone", effects.gain_alone, effects.gain_alone_stderr, "o", "white", 0.22),
    ):
        values, errors = values[ranking.features], reach * errors[ranking.features]
        ax.errorbar(values, rows + shift, xerr=errors, fmt=marker, color=INK, mfc=fill, ms=4, lw=0.6, label=label)
    ax.use_sticky_edges = False
    ax.legend(fontsize=8, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def _shades(readings: np.ndarray) -> np.ndarray:
    """Each column scaled to 0..1 between its 5th and 95th percentile, or its extremes if those coincide."""
    least, low, high, most = np.percentile(readings, [0, 5, 95, 100], axis=0)
    low, high = np.where(high > low, (low, high), (least, most))
    return np.clip(0.5 + (readings - (low + high) / 2) / np.where(high > low, high - low, 1), 0, 1)


def _swarm(values: np.ndarray, limit: float) -> np.ndarray:
    """Heights within a row that spread out the dots of nearly equal values."""
    _, bins, counts = np.unique(np.round(60 * values / (limit or 1)), return_inverse=True, return_counts=True)
    order = np.argsort(bins, kind="stable")
    places = np.empty(len(values))
    places[order] = np.arange(len(values)) - (np.cumsum(counts) - (counts + 1) / 2)[bins[order]]
    return 0.8 * places / max(counts.max(), 8)
