"""Several agents side by side, or one agent over its training."""

import numpy as np
from matplotlib import color_sequences
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, PercentFormatter

from sverl_gym.errors import InputError
from sverl_gym.plots import style
from sverl_gym.plots.fonts import with_glyphs
from sverl_gym.plots.style import FAINT, INK
from sverl_gym.results import Comparison, Explanation, wording
from sverl_gym.results.uncertainty import LEVEL, critical_value

_COLOURS = color_sequences["okabe_ito"][1:]


@with_glyphs
def comparison(result: Comparison, ax: Axes | None = None, *, top: int | None = None, level: float = LEVEL) -> Axes:
    """Values on the left and shares on the right: as bars for agents, and as lines over training."""
    if not isinstance(result, Comparison) or not len(result):
        raise InputError(
            f"The comparison plot draws `sv.compare`'s result, or a callback's history; got {result!r:.80}."
        )
    features = result.leading(top or (7 if result.over_training else 12))
    names = [style.short(result.feature_names[index]) for index in features]
    height = 4 if result.over_training else 1.7 + len(features) * (0.15 + 0.14 * len(result))
    left, right = style.side_by_side(style.axes(ax, 10, height), 2)
    first = result.explanations[0]
    size = f"{'value' if result.worth(result.names[0]) is first else 'mean |value|'} in {wording.quantity(first)}"
    for panel, read, title in ((left, result.worth, size), (right, result.share, "share of the total")):
        values, reach = np.array([_with_reach(read(name), level) for name in result.names]).swapaxes(0, 1)[
            ..., features
        ]
        if result.over_training:
            handles = _draw_lines(panel, np.array(result.names), values, reach)
        else:
            handles = _draw_bars(panel, values, reach)
            style.name_rows(panel, names if panel is left else [""] * len(names))
        intervals = f", with {100 * level:g}% intervals" if reach.any() else ""
        style.caption(panel, f"{title[0].upper()}{title[1:]}{intervals}", "training step" * result.over_training, 48)
    (right.yaxis if result.over_training else right.xaxis).set_major_formatter(PercentFormatter(1, 0))
    labels = names if result.over_training else [style.short(str(name)) for name in result.names]
    legend = right.legend(
        handles, [" "] * len(labels), fontsize=9, frameon=False, loc="upper left", bbox_to_anchor=(1, 1)
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, **style.LITERAL)
    return left


def _with_reach(result: Explanation, level: float) -> tuple[np.ndarray, np.ndarray]:
    return result.values, critical_value(level, result.degrees_of_freedom) * result.error


def _draw_lines(ax: Axes, steps: np.ndarray, values: np.ndarray, reach: np.ndarray) -> list:
    lines = []
    for place, (series, spread) in enumerate(zip(values.T, reach.T, strict=True)):
        lines += ax.plot(steps, series, "o-", color=_COLOURS[place % len(_COLOURS)], markersize=3, linewidth=1.4)
        ax.fill_between(steps, series - spread, series + spread, color=lines[-1].get_color(), alpha=0.15, linewidth=0)
    ax.axhline(0, color=FAINT, linewidth=0.8)
    ax.xaxis.set_major_formatter(EngFormatter(sep=""))
    return lines


def _draw_bars(ax: Axes, values: np.ndarray, reach: np.ndarray) -> list:
    thickness, bars = 0.8 / len(values), []
    for place, (series, spread) in enumerate(zip(values, reach, strict=True)):
        rows, colour = np.arange(len(series)) - 0.4 + thickness * (place + 0.5), _COLOURS[place % len(_COLOURS)]
        bars.append(ax.barh(rows, series, thickness, color=colour, xerr=spread, error_kw={"ecolor": INK, "lw": 0.8}))
    ax.axvline(0, color=FAINT, linewidth=0.8)
    return bars
