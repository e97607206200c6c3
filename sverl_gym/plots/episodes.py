"""An episode from left to right: what was at stake, what drove the actions, and which readings were odd."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Colormap, Normalize
from matplotlib.image import AxesImage
from matplotlib.ticker import MaxNLocator
from scipy.ndimage import uniform_filter1d

from sverl_gym.errors import InputError
from sverl_gym.plots import style
from sverl_gym.plots.fonts import with_glyphs
from sverl_gym.plots.style import FAINT, INK, LITERAL, NEGATIVE, POSITIVE, SCALE
from sverl_gym.results import EpisodeExplanation, Explanation, wording
from sverl_gym.results.episode import UNUSUAL
from sverl_gym.results.ranking import rank
from sverl_gym.results.uncertainty import critical_value

ROW = 0.2
"""Inches for a row of a heat map."""
MOST_FRAMES = 5
MOST_ACTIONS = 8


@with_glyphs
def timeline(result: EpisodeExplanation, ax: Axes | None = None, *, top: int = 12, smooth: int | None = None) -> Axes:
    """Each feature's contribution to the action taken, step by step, between panels that give its context.

    Agents often change action at every step, so contributions are averaged over `smooth` steps: by default about a
    sixtieth of the episode. `ax` becomes the panel of contributions, and the other panels share its room.
    """
    if not isinstance(result, EpisodeExplanation):
        raise InputError(f"The timeline plot draws the result of `explain_episode`; got {type(result).__name__}.")
    smooth = 1 + 2 * (len(result) // 120) if smooth is None else smooth
    if not isinstance(smooth, int | np.integer) or smooth < 1:
        raise InputError(f"smooth={smooth!r} is not a number of steps. Pass a whole number from 1 up.")
    shown, explanation = result.explanation.focused(), result.explanation
    features = _rows(result, shown, top)
    names = [result.feature_names[index] for index in features]
    actions = () if explanation.action is None else explanation.output_names or ()
    frames = sorted(result.frames)
    frames = frames[: MOST_FRAMES - 1] + frames[MOST_FRAMES - 1 :][-1:]
    heights = {
        "frames": 1.5 * bool(frames),
        "expected": 1.0 * (result.expected_returns is not None),
        "stakes": 0.9 * bool(len(result.stakes)),
        "values": max(ROW * len(names), 0.9),
        "surprise": max(ROW * len(names), 0.9) * (result.surprise is not None),
        "actions": ROW * len(actions) * (len(actions) <= MOST_ACTIONS),
        "rewards": 0.7,
    }
    heights = {name: height for name, height in heights.items() if height}
    ax = style.axes(ax, 10, sum(heights.values()) + 0.4 * len(heights) + 0.4)
    slots = style.subdivide(ax, len(heights), 1, height_ratios=list(heights.values()))
    slot = {name: slots[row] for row, name in enumerate(heights)}
    ax.set_subplotspec(slot["values"])
    panels = {name: ax.figure.add_subplot(slot[name], sharex=ax) for name in slot if name not in ("frames", "values")}

    values = _smoothed(_contributions(shown)[:, features], smooth)
    _colour_key(ax, _heat_map(ax, values, names, SCALE, style.centred(values)))
    subject = wording.quantity(shown) if shown.output_names is None else "the action taken, along its direction"
    part = f" ({len(names)} of {len(result.feature_names)} features)" if len(names) < len(result.feature_names) else ""
    _label(ax, f"Share of {subject}" + (f", averaged over {smooth} steps" if smooth > 1 else "") + part)
    if result.surprise is not None:
        surprise = _smoothed(np.nan_to_num(np.abs(result.surprise[:, features])), smooth)
        limits = Normalize(0, max(2 * UNUSUAL, np.percentile(surprise, 99)))
        _colour_key(panels["surprise"], _heat_map(panels["surprise"], surprise, names, "Greys", limits))
        _label(panels["surprise"], "How unusual each reading is, given the others (standard deviations)")
    if "actions" in panels:
        taken = np.eye(len(actions))[np.asarray(explanation.action)]
        _heat_map(panels["actions"], taken, actions, "Greys", Normalize(0, 1))
        _label(panels["actions"], "Actions taken")
    if "stakes" in panels:
        _draw_stakes(panels["stakes"], result)
    if "expected" in panels:
        _draw_expected(panels["expected"], result)
    _draw_return(panels["rewards"], result)
    for panel in (ax, *panels.values()):
        panel.tick_params(labelbottom=panel is panels["rewards"], labelsize=9)
        for step in result.key_steps:
            panel.axvline(step, color=INK, linewidth=0.7, linestyle=":")
    for index, step in enumerate(frames):
        if index == 0:
            strip = slot["frames"].subgridspec(1, len(frames))
        _draw_frame(ax.figure.add_subplot(strip[index]), result, step)
    ax.set_xlim(-0.5, len(result) - 0.5)
    return ax


def _rows(result: EpisodeExplanation, shown: Explanation, top: int) -> list[int]:
    """The largest features, and up to three more whose readings were most often unusual."""
    largest, shares = list(rank(shown, top).features), result.unusual_share()
    return largest + [index for index in np.argsort(-shares)[:3] if shares[index] and index not in largest]


def _contributions(shown: Explanation) -> np.ndarray:
    """`(n_steps, n_features)`. Vector values are projected on the direction from v(none) to v(all)."""
    if shown.output_names is None:
        return shown.values
    direction = shown.values.sum(axis=1)
    length = np.linalg.norm(direction, axis=1, keepdims=True)
    return np.einsum("tnk,tk->tn", shown.values, direction / np.where(length > 0, length, 1))


def _smoothed(series: np.ndarray, steps: int) -> np.ndarray:
    return uniform_filter1d(series, steps, axis=0)


def _heat_map(ax: Axes, series: np.ndarray, names: Sequence[str], scale: str | Colormap, norm: Normalize) -> AxesImage:
    image = ax.imshow(series.T, scale, norm, aspect="auto", interpolation="nearest")
    style.name_rows(ax, names, fontsize=9)
    return image


def _colour_key(ax: Axes, image: AxesImage) -> None:
    # An inset takes no room from its panel, so the steps of all panels stay in line.
    ax.figure.colorbar(image, cax=ax.inset_axes((1.01, 0, 0.015, 1))).ax.tick_params(labelsize=8)


def _label(ax: Axes, title: str) -> None:
    ax.set_title(title, loc="left", fontsize=10, pad=3, **LITERAL)
    ax.spines[["top", "right"]].set_visible(False)


def _draw_stakes(ax: Axes, result: EpisodeExplanation) -> None:
    steps, key = result.stakes_steps, np.isin(result.stakes_steps, result.key_steps)
    ax.errorbar(steps, result.stakes, critical_value() * result.stakes_stderr, fmt="o", ms=3, color=FAINT, lw=0.8)
    ax.plot(steps[key], result.stakes[key], "o", color=POSITIVE, zorder=3)
    ax.axhline(0, color=FAINT, linewidth=0.5)
    _label(ax, "Return at stake in the choice of action (key steps in red)")


def _draw_expected(ax: Axes, result: EpisodeExplanation) -> None:
    assert result.expected_returns is not None and result.expected_stderr is not None
    steps, means, reach = result.stakes_steps, result.expected_returns, critical_value() * result.expected_stderr
    ax.fill_between(steps, means - reach, means + reach, color=NEGATIVE, alpha=0.2, linewidth=0)
    ends = [(len(result) - 0.5, result.rewards.sum())] * bool(result.outcome)
    ax.plot(*np.transpose([*zip(steps, means, strict=True), *ends]), color=NEGATIVE, linewidth=1.2)
    for mistake in result.mistakes:
        level = means[steps.searchsorted(mistake.step)]
        ax.plot([mistake.step] * 2, [level, level + mistake.regret * mistake.own], color=POSITIVE, linewidth=1.2)
        ax.plot(mistake.step, level + mistake.regret * mistake.own, "^", color=POSITIVE, markersize=5)
    if result.outcome:
        ax.axhline(result.outcome.typical, color=FAINT, linewidth=0.8, linestyle="--")
    mended = "; red: with a mistake mended" if result.mistakes else ""
    _label(ax, f"Return that the episode could still expect in all (dashed: a typical episode{mended})")


def _draw_return(ax: Axes, result: EpisodeExplanation) -> None:
    ax.plot(np.cumsum(result.rewards), color=NEGATIVE, linewidth=1.2, marker="." if len(result) < 30 else "")
    ax.set_xlabel("step")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    _label(ax, "Return so far")


def _draw_frame(ax: Axes, result: EpisodeExplanation, step: int) -> None:
    ax.imshow(result.frames[step])
    ax.set(xticks=[], yticks=[])
    title = "the end" if step == len(result) else f"step {step}: {style.short(result.action_at(step), 24)}"
    better = [result.action_name(mistake.better_action) for mistake in result.mistakes if mistake.step == step]
    ax.set_title("\nbetter: ".join([title, *(style.short(name, 24) for name in better)]), fontsize=9, **LITERAL)
