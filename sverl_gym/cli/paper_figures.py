"""Drawing the paper's figures."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from sverl_gym.plots.style import SCALE, centred

_FEATURE_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7")
_SMALLEST_RANGE = 0.1


@dataclass(frozen=True)
class Panel:
    """One kind of explanation at a few states. `ours` and `published` are `(states, features)`."""

    title: str
    feature_names: Sequence[str]
    states: list[list[int]]
    ours: np.ndarray
    published: np.ndarray


def bars(*panels: Panel) -> Figure:
    """A row for each panel, with a group of bars for each state and a tick at each published value."""
    figure = Figure(figsize=(7.5, 5), layout="constrained")
    for ax, panel in zip(figure.subplots(len(panels), sharex=True), panels, strict=True):
        count, n = panel.ours.shape
        places = np.arange(count)[:, None] + 0.7 * (np.arange(n) - (n - 1) / 2) / n
        for i, name in enumerate(panel.feature_names):
            ax.bar(places[:, i], panel.ours[:, i], 0.66 / n, color=_FEATURE_COLOURS[i], label=name)
        ax.plot(places.ravel(), panel.published.ravel(), "k_", markersize=12, label="published")
        ax.axhline(0, color="0.6", linewidth=0.8, zorder=0)
        ax.use_sticky_edges = False
        ax.update_datalim([(0, -_SMALLEST_RANGE), (0, _SMALLEST_RANGE)])
        ax.autoscale_view()
        ax.set_xticks(range(count), [str(tuple(state)) for state in panel.states])
        ax.set(title=panel.title, ylabel="contribution")
    ax.set_xlabel(f"state ({', '.join(panel.feature_names)})")
    figure.legend(*ax.get_legend_handles_labels(), loc="outside right center", frameon=False)
    return figure


def boards(env: Any, *panels: Panel) -> Figure:
    """A column for each panel and a row for each state, with the cells coloured by their values."""
    count = len(panels[0].states)
    figure = Figure(figsize=(7.5, 0.7 + 2.7 * count), layout="constrained")
    for column, panel in zip(figure.subplots(count, len(panels), squeeze=False).T, panels, strict=True):
        limits = centred(np.append(panel.ours, _SMALLEST_RANGE))
        for ax, state, values in zip(column, panel.states, panel.ours, strict=True):
            image = _board(ax, env, state, values, limits)
        column[0].set_title(panel.title, fontsize=11)
        figure.colorbar(image, ax=column, shrink=0.9)
    return figure


def scatter(names: Sequence[str], value: np.ndarray, local: np.ndarray) -> Figure:
    """A point for each state and feature, with each kind scaled to lie between -1 and 1."""
    figure = Figure(figsize=(5.5, 5), layout="constrained")
    ax = figure.add_subplot(xlim=(-1.1, 1.1), ylim=(-1.1, 1.1), aspect="equal")
    ax.axline((0, 0), slope=1, color="0.6", linewidth=0.8, label="equal")
    for i, name in enumerate(names):
        x, y = (values[:, i] / np.abs(values).max() for values in (value, local))
        ax.plot(x, y, "x", color=_FEATURE_COLOURS[i], label=name)
    ax.set(xlabel="Shapley value of the value function, scaled", ylabel="Local SVERL-P, scaled")
    ax.legend(frameon=False, loc="lower right")
    return figure


def choices(env: Any, states: list[list[int]], values: np.ndarray) -> Figure:
    """For each state and each cell that can be opened, what the unopened cells add to the chance of opening it."""
    unopened = np.array(states) < 0
    shown = np.where(unopened[:, :, None] & unopened[:, None, :], values, np.nan)
    figure = Figure(figsize=(10, 5.2), layout="constrained")
    grid = figure.subplots(len(states), unopened.sum(1).max())
    for number, (row, state, table) in enumerate(zip(grid, states, shown, strict=True)):
        cells = np.flatnonzero(unopened[number])
        for ax, cell in zip(row, cells, strict=False):
            image = _board(ax, env, state, table[:, cell], centred(shown))
            ax.plot(*np.unravel_index(cell, env.board_shape)[::-1], "ks", markersize=29, fillstyle="none")
            ax.set_title(f"State {number + 1}: open cell {cell}", fontsize=11)
        for ax in row[len(cells) :]:
            ax.set_visible(False)
    figure.colorbar(image, ax=grid, shrink=0.9, label="added chance of opening the framed cell")
    return figure


def _board(ax: Axes, env: Any, state: list[int], values: np.ndarray, limits: Normalize) -> AxesImage:
    cells = values.reshape(env.board_shape)
    for (row, column), symbol in np.ndenumerate(np.array(env.symbols(state))):
        ink = "white" if abs(limits(cells[row, column]) - 0.5) > 0.35 else "black"
        ax.text(column, row, symbol.strip("."), ha="center", va="center", fontsize=14, color=ink)
    image = ax.imshow(cells, cmap=SCALE, norm=limits)
    ax.set_xticks(np.arange(0.5, cells.shape[1] - 1), labels=[])
    ax.set_yticks(np.arange(0.5, cells.shape[0] - 1), labels=[])
    ax.tick_params(length=0)
    ax.grid(color="0.5")
    return image
