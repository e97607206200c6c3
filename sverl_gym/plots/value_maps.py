"""One feature's value over two readings, from an amortised explainer."""

import numpy as np
from matplotlib.axes import Axes

from sverl_gym.errors import InputError
from sverl_gym.plots import style
from sverl_gym.plots.fonts import with_glyphs
from sverl_gym.plots.style import LITERAL, SCALE
from sverl_gym.results import Amortised

_BINS = 32


@with_glyphs
def value_map(
    fast: Amortised,
    ax: Axes | None = None,
    *,
    feature: str | int | None = None,
    x: str | int | None = None,
    y: str | int | None = None,
    action: str | int | None = None,
) -> Axes:
    """The mean value of `feature` at the visited states in each cell of the readings `x` and `y`. Grey is unvisited.

    By default they are the features with the largest values. `action` picks an output, by default the one that the
    feature moves most.
    """
    if not isinstance(fast, Amortised):
        raise InputError(f"The map draws the result of `amortise`; got {type(fast).__name__}.")
    names, values = fast.feature_names, fast.table(fast.inputs)[:, :-2]
    order = np.argsort(-np.abs(values).mean(axis=(0, 2)), kind="stable").tolist()
    shown = order[0] if feature is None else _index(fast, feature)
    axes, outputs = _axes(fast, x, y, [shown, *order]), fast.output_names or ()
    output = int(np.abs(values[:, shown]).mean(axis=0).argmax()) if action is None else _output(outputs, action)
    readings = fast.readings[:, axes]
    edges = [_edges(column) for column in readings.T]
    sums, counts = (
        np.histogram2d(*readings.T, edges, weights=weights)[0] for weights in (values[:, shown, output], None)
    )
    means = np.where(counts > 0, sums / np.maximum(counts, 1), np.nan)
    ax = style.axes(ax, 7, 5)
    mesh = ax.pcolormesh(*edges, means.T, cmap=SCALE, norm=style.centred(means))
    subject = {"performance": "return", "value": "predicted return", "q": "Q-value"}.get(fast.kind, "policy")
    key = f"share of the {subject}" + (f" for '{style.short(outputs[output])}'" if outputs else "")
    ax.figure.colorbar(mesh, ax=ax).set_label(key, **LITERAL)
    style.caption(
        ax, f"What is {style.short(names[shown])} worth where? (grey: not visited)", style.short(names[axes[0]])
    )
    ax.set_ylabel(style.short(names[axes[1]]), **LITERAL)
    return ax


def _axes(fast: Amortised, x: str | int | None, y: str | int | None, preferred: list[int]) -> list[int]:
    chosen, single = [_index(fast, one) for one in (x, y) if one is not None], ~np.isnan(fast.readings[0])
    spare = [one for one in dict.fromkeys(preferred) if single[one] and one not in chosen]
    if len(chosen + spare) < 2 or not single[chosen].all():
        raise InputError("A map needs two features that are single readings, for x= and y=. A group has no reading.")
    return [(spare if one is None else chosen).pop(0) for one in (x, y)]


def _output(names: tuple[str, ...], action: str | int) -> int:
    if action not in (*names, *range(len(names))):
        raise InputError(f"There is no output {action!r}. This network has {', '.join(names) or 'only one'}.")
    return names.index(action) if isinstance(action, str) else action


def _index(fast: Amortised, feature: str | int) -> int:
    return int(fast.reader.features.coalition([feature]).argmin())


def _edges(readings: np.ndarray) -> np.ndarray:
    """A cell for each level of a discrete reading. Otherwise even cells, without the few farthest readings."""
    levels = np.unique(readings).astype(float)
    if len(levels) > _BINS:
        low, high = np.quantile(readings, [0.005, 0.995])
        return np.linspace(*((low, high) if high > low else levels[[0, -1]]), _BINS + 1)
    half = np.diff(levels).min() / 2 if len(levels) > 1 else 0.5
    return np.concatenate([levels[:1] - half, (levels[1:] + levels[:-1]) / 2, levels[-1:] + half])
