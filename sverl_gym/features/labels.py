"""The default features of an env: which columns belong together and what they are called, followed through wrappers."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sverl_gym.errors import InputError
from sverl_gym.features import catalogue, tracing
from sverl_gym.features.layout import Layout, Leaf

_PATCHES_PER_IMAGE = 25
_TIME_WRAPPERS = {"TimeAwareObservation": "time", "TimeFeatureWrapper": "time_left"}


@dataclass(frozen=True)
class Labels:
    """Default features. While wrappers are being followed, a name may be empty and a feature may own no column."""

    owner: np.ndarray
    names: list[str]
    board: np.ndarray | None = None
    """The feature at each cell `(H, W)` of a board or table, or `(H, W, C)` of a board with channels."""


def find_layout(env: gym.Env) -> Layout:
    """The layout of the env's observations. Taxi's, FrozenLake's and CliffWalking's integer is split into its parts."""
    space, core = env.observation_space, env.unwrapped
    factors = tuple(catalogue.packed_features(core).values())
    packed = factors and space == core.observation_space == spaces.Discrete(math.prod(factors))
    if packed and not any(_recodes(wrapper) for wrapper in tracing.layers(env)[:-1]):
        return Layout(space, factors)
    return Layout(space)


def layout_if_any(env: gym.Env) -> Layout | None:
    """An inner env may show text or graphs, which a wrapper then removes."""
    try:
        return Layout(env.observation_space)
    except InputError:
        return None


def default_labels(env: gym.Env, layout: Layout) -> Labels:
    """Features in the order of their first columns, each with a name of its own."""
    if factors := layout.leaves[0].factors:
        return Labels(np.arange(len(factors)), list(catalogue.packed_features(env.unwrapped)))
    labels, inner = Labels(np.zeros(0, int), []), None
    for layer in reversed(tracing.layers(env)):
        if inner is None or not tracing.keeps_columns(layer):
            outer = layout_if_any(layer)
            if outer is not None:
                labels = _fresh(layer, outer) if inner is None else _followed(layer, labels, inner, outer)
            inner = outer
        if inner is not None:
            labels = _declared(layer, inner) or labels
    return _finished(labels, layout)


def image_axes(leaf: Leaf) -> tuple[int, int]:
    """The axes of an image's height and width. Any others are channels and frames."""
    first = max(range(len(leaf.shape) - 1), key=lambda axis: min(leaf.shape[axis : axis + 2]))
    return first, first + 1


def _recodes(wrapper: gym.Wrapper) -> bool:
    if tracing.keeps_columns(wrapper):
        return False
    if wrapper.observation_space != wrapper.env.observation_space:
        return True
    layout = Layout(wrapper.observation_space)
    sources = tracing.trace_columns(wrapper, layout, layout)
    return isinstance(wrapper, gym.ObservationWrapper) if sources is None else bool(sources[0] < 0)


def _declared(layer: Any, layout: Layout) -> Labels | None:
    """The labels that an env or wrapper gives itself, or that the catalogue has for it."""
    names = getattr(layer, "feature_names", None)
    if names is None and not isinstance(layer, gym.Wrapper):
        names = catalogue.feature_names(layer, layout.n_columns)
    if names is not None and not len(set(names)) == len(names) == layout.n_columns:
        names = None
    shape = getattr(layer, "board_shape", None)
    if names is None and shape is None:
        return None
    columns = np.arange(layout.n_columns)
    own = layout.space.shape or ()
    if shape is None or (len(shape) == 2 and len(own) == 3 and math.prod(shape) < len(columns)):
        board = _board(own, shape)
    else:
        board = columns.reshape(shape) if len(shape) in (2, 3) and math.prod(shape) == len(columns) else None
    if names is None:
        names = _channel_names(board, "") if board is not None and board.ndim == 3 else [""] * len(columns)
    return Labels(columns, list(map(str, names)), board)


def _board(shape: tuple[int, ...], sides: Sequence[int] | None = None) -> np.ndarray | None:
    """An array's positions as a board `(H, W)` or `(H, W, C)`, if it can be one.

    Channels come first or last. Unless `sides` says which, the board is the square pair of axes, or else the longer.
    """
    positions = np.arange(math.prod(shape)).reshape(shape)
    if len(shape) != 3:
        return positions if len(shape) == 2 else None
    first, middle, last = shape
    if sides is not None:
        channels_first = tuple(sides) != (first, middle)
    else:
        channels_first = first != middle and (middle == last > 1 or first < last)
    board = np.moveaxis(positions, 0, -1) if channels_first else positions
    return board if min(board.shape[:2]) > 1 and (sides is None or tuple(sides) == board.shape[:2]) else None


def _channel_names(board: np.ndarray, key: str) -> list[str]:
    """A name for each position of a board with channels, in the order of the positions."""
    prefix = f"{key}_" if key else ""
    places = zip(*np.unravel_index(np.argsort(board, axis=None), board.shape), strict=True)
    return [f"{prefix}row_{row}_col_{column}_channel_{channel}" for row, column, channel in places]


def _fresh(layer: Any, layout: Layout) -> Labels:
    """What the space alone suggests."""
    owner, board = np.empty(layout.n_columns, int), None
    names: list[str] = []
    for leaf in layout.leaves:
        indices: Iterable[tuple[int, ...]]
        cells = None
        if leaf.is_image:
            local, grid = _patches(leaf)
            kind, indices = "patch", np.ndindex(grid)
        elif catalogue.is_minigrid(layer.unwrapped) and len(leaf.shape) == 3 and leaf.shape[0] == leaf.shape[1]:
            local = np.arange(math.prod(leaf.shape)) // leaf.shape[2]
            kind, indices = "cell", np.ndindex(leaf.shape[:2])
            board = len(names) + local.reshape(leaf.shape)[:, :, 0].T  # MiniGrid indexes its view by (x, y)
        else:
            local = np.arange(math.prod(leaf.shape))
            kind, indices = "", np.ndindex(leaf.shape if len(local) > 1 else ())
            cells = _board(leaf.shape)
            if cells is not None and board is None:
                board = len(names) + cells
        owner[leaf.columns] = len(names) + local
        if cells is not None and cells.ndim == 3:
            names += _channel_names(cells, leaf.key)
            continue
        stem = [part for part in (leaf.key, kind) if part]
        names += ["_".join([*stem, *map(str, index)]) if stem else "" for index in indices]
    return Labels(owner, names, board)


def _patches(leaf: Leaf) -> tuple[np.ndarray, tuple[int, int]]:
    """Each pixel's patch, and the shape of the grid of near-square patches."""
    down, across = image_axes(leaf)
    height, width = leaf.shape[down], leaf.shape[across]
    n_rows = int(np.clip(round(math.sqrt(_PATCHES_PER_IMAGE * height / width)), 1, min(height, _PATCHES_PER_IMAGE)))
    n_columns = min(round(_PATCHES_PER_IMAGE / n_rows), width)
    index = np.indices(leaf.shape, sparse=True)
    patch = index[down] * n_rows // height * n_columns + index[across] * n_columns // width
    return np.broadcast_to(patch, leaf.shape).ravel(), (n_rows, n_columns)


def _followed(wrapper: gym.Wrapper, labels: Labels, inner: Layout, outer: Layout) -> Labels:
    """Columns that pass through the wrapper keep their feature, and all others get a fresh one."""
    fresh = _fresh(wrapper, outer)
    if outer.columns.pixel.all():
        return fresh
    library_name = tracing.library_name(wrapper)
    sources: np.ndarray | None
    if library_name == "FlattenObservation":
        sources = np.repeat(np.arange(inner.n_columns), np.concatenate([_flat_widths(leaf) for leaf in inner.leaves]))
    else:
        sources = tracing.trace_columns(wrapper, inner, outer)
    if sources is None:
        return fresh
    new = (sources < 0) | outer.columns.pixel
    names = fresh.names
    if library_name in _TIME_WRAPPERS and new.sum() == 1:
        names = [_TIME_WRAPPERS[library_name]] * len(names)
    owner = np.where(new, len(labels.names) + fresh.owner, labels.owner[sources])
    board = labels.board
    if fresh.board is not None and (board is None or not np.isin(board, owner).all()):
        board = len(labels.names) + fresh.board
    return Labels(owner, labels.names + names, board)


def _flat_widths(leaf: Leaf) -> np.ndarray:
    """How many columns Gymnasium's `flatten` makes of each: it gives whole numbers one-hot."""
    if isinstance(leaf.space, spaces.Discrete | spaces.MultiDiscrete):
        low, high = leaf.bounds()
        return (high - low + 1).astype(int)
    return np.ones(math.prod(leaf.shape), int)


def _finished(labels: Labels, layout: Layout) -> Labels:
    kept, firsts = np.unique(labels.owner, return_index=True)
    kept = kept[np.argsort(firsts)]
    number = np.full(len(labels.names), -1)
    number[kept] = np.arange(len(kept))
    board = None if labels.board is None or (number[labels.board] < 0).any() else number[labels.board]
    neutral = [f"obs_{index}" for index in range(len(kept))] if len(kept) > 1 else ["obs"]
    if board is not None and len(layout.space.shape or ()) > 1:
        for place, feature in np.ndenumerate(board):
            neutral[feature] = "_".join(["obs", *map(str, place)])
    names = [labels.names[old] or fallback for old, fallback in zip(kept, neutral, strict=True)]
    return Labels(number[labels.owner], names if len(set(names)) == len(names) else neutral, board)
