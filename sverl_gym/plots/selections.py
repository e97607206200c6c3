"""The return that is left as features are dropped."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from sverl_gym.errors import InputError
from sverl_gym.plots import style
from sverl_gym.plots.fonts import with_glyphs
from sverl_gym.plots.style import FAINT, INK, NEGATIVE, POSITIVE
from sverl_gym.results import Selection
from sverl_gym.results.summary import listing
from sverl_gym.results.uncertainty import LEVEL, critical_value


@with_glyphs
def curve(result: Selection, ax: Axes | None = None, *, level: float = LEVEL) -> Axes:
    """Return against the number of features kept, with the target and the chosen set."""
    if not isinstance(result, Selection):
        raise InputError(f"The curve plot draws the result of `select_features`; got {type(result).__name__}.")
    ax, reach = style.axes(ax, 7.5, 4.2), critical_value(level)
    points = sorted((len(point.kept), point.mean, point.stderr) for point in result.curve)
    sizes, means, errors = np.reshape(points, (-1, 3)).T
    ax.axhline(result.full_value, color=FAINT, linewidth=0.8, label="all features")
    ax.axhline(result.target, color=INK, linewidth=0.8, linestyle="--", label=f"{100 * result.keep:g}% of the gain")
    ax.errorbar(sizes, means, reach * errors, fmt="o-", color=NEGATIVE, ms=4, lw=1.2, label="best set found")
    ax.errorbar(len(result.kept), result.mean, reach * result.stderr, fmt="*", color=POSITIVE, ms=14, label="chosen")
    if result.hidden and result.returns is not None:
        ax.plot(
            len(result.kept),
            result.returns.min(),
            "v",
            color=POSITIVE,
            mec="white",
            zorder=4,
            label="its worst episode",
        )
    if result.hidden and result.constant_fill:
        ax.plot(len(result.kept), result.constant_fill.mean, "x", color=INK, zorder=4, label="with a constant fill")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set_ylabel(f"mean return, with {100 * level:g}% intervals" if errors.any() else "mean return")
    ax.legend(fontsize=9, frameon=False)
    kept = listing([style.short(name, 24) for name in result.kept], 6)
    total = len(result.kept) + len(result.hidden)
    style.caption(ax, f"Keep {len(result.kept)} of {total}: {kept}", "features kept", 76)
    return ax
