"""Features, the players of every game: each owns one or more columns of a row."""

import difflib
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import gymnasium as gym
import numpy as np

from sverl_gym.errors import InputError
from sverl_gym.features.labels import Labels, default_labels, image_axes
from sverl_gym.features.layout import Layout, Leaf

_NAMES_LISTED = 12


@dataclass(frozen=True, eq=False)
class Features:
    """The features of an observation, and the columns that each owns."""

    names: tuple[str, ...]
    owner: np.ndarray
    """The feature of each column, `(n_columns,)`."""
    layout: Layout
    column_names: tuple[str, ...]
    """A name for each column, whatever the grouping: its default feature's, numbered where that has several."""
    drawn: np.ndarray | None = None
    """The columns that make a picture of a row: `(H, W)`, or `(H, W, 3)` in colour, or a board's `(H, W, C)`."""

    def __len__(self) -> int:
        return len(self.names)

    def expand(self, coalitions: np.ndarray) -> np.ndarray:
        """Coalitions `(..., n_features)` as masks of observed columns `(..., n_columns)`."""
        return np.take(coalitions, self.owner, axis=-1)

    def coalition(self, hidden: str | int | Iterable[str | int]) -> np.ndarray:
        """The coalition `(n_features,)` that observes all but the features with these names or indices."""
        observed = np.ones(len(self), bool)
        for item in _items(hidden):
            if isinstance(item, str) and item not in self.names:
                raise _unknown(item, self.names)
            observed[self.names.index(item) if isinstance(item, str) else _index(item, len(self), "feature")] = False
        return observed

    @property
    def cells(self) -> np.ndarray | None:
        """The feature `(H, W)` of each cell of a board or table, or of each pixel of an image.

        For a board with channels it is `(H, W, C)`.
        """
        if self.drawn is None:
            return None
        is_image = self.layout.columns.pixel[self.drawn].all()
        return self.owner[np.atleast_3d(self.drawn)[:, :, 0] if is_image else self.drawn]

    def picture(self, row: np.ndarray) -> np.ndarray | None:
        """The readings at `cells`. An image in colour is `(H, W, 3)`, and one of bytes stays uint8."""
        if self.drawn is None:
            return None
        is_bytes = (self.layout.columns.pixel & self.layout.columns.discrete)[self.drawn].all()
        return row[self.drawn].astype(np.uint8 if is_bytes else float)

    def values(self, rows: np.ndarray) -> np.ndarray:
        """Each feature's reading `(m, n_features)`; NaN for a feature of several columns."""
        firsts, sizes = self._extents
        return np.where(sizes == 1, rows[..., firsts].astype(float), np.nan)

    @cached_property
    def _extents(self) -> tuple[np.ndarray, ...]:
        return np.unique(self.owner, return_index=True, return_counts=True)[1:]


def find_features(env: gym.Env, layout: Layout, features: Any = None) -> Features:
    """The env's features, as the user's `features` option asks.

    That is None for the defaults, a list that renames them, "keys" or "rows" for one feature per Dict key or table
    row, or `{group name: members}`. Members are column indices, slices, names of default features, or Dict keys.
    Columns that no group claims stay in their default features, which follow the groups. A Dict key with a
    list of new names is no group: it renames the features under that key.
    """
    labels = default_labels(env, layout)
    if isinstance(features, str):
        features = _preset(features, labels, layout)
    if features is not None and not isinstance(features, Mapping):
        labels = Labels(labels.owner, _renamed(features, labels.names), labels.board)
    names, owner = labels.names, labels.owner
    if isinstance(features, Mapping):
        labels, groups = _renamed_under_keys(features, labels, layout)
        _refuse_repeats(labels.names)
        names, owner = _grouped(groups, labels, layout)
    _refuse_repeats(names)
    return Features(tuple(names), owner, layout, _column_names(labels), _drawn(labels, layout))


def _refuse_repeats(names: Sequence[str]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"Two features would be called {repeated[0]!r}. Give each feature a name of its own.")


def _preset(choice: str, labels: Labels, layout: Layout) -> dict[str, Any]:
    if choice == "keys":
        if not layout.leaves[0].path:
            raise InputError(f'features="keys" needs a Dict or Tuple observation, and this env shows {layout.space}.')
        return {leaf.key: leaf.columns for leaf in layout.leaves}
    if choice != "rows":
        raise InputError(f'features must be a list of names, a dict of groups, "keys" or "rows"; got {choice!r}.')
    if labels.board is None:
        raise InputError(f'features="rows" needs a table or a board, and this env shows {layout.space}.')
    rows = [[labels.names[feature] for feature in row.flat] for row in labels.board]
    stems = [{name.rpartition("_")[0] for name in row} for row in rows]
    named = all(len(stem) == 1 for stem in stems) and len(set.union(*stems) - {""}) == len(rows)
    named = named and not rows[0][0].startswith(("obs_", "cell_", "row_"))
    return {stems[index].pop() if named else f"row_{index}": row for index, row in enumerate(rows)}


def _renamed(names: Any, defaults: list[str]) -> list[str]:
    names = _items(names)
    if not all(isinstance(name, str) for name in names):
        raise InputError(f"features must be a list of names, or a dict such as {{'cart': [0, 1]}}; got {names!r}.")
    if len(names) != len(defaults):
        raise InputError(
            f"features has {len(names)} names, and the observation has {len(defaults)} features "
            f"({_listed(defaults)}). Give one name for each, or a dict of groups such as {{'cart': [0, 1]}}."
        )
    return [str(name) for name in names]


def _renamed_under_keys(entries: Mapping[Any, Any], labels: Labels, layout: Layout) -> tuple[Labels, dict[Any, Any]]:
    """The labels with the names that some entries give to a Dict key's features, and the other entries: the groups."""
    names, groups = list(labels.names), {}
    for key, members in entries.items():
        given, under = _items(members), _features_under(key, labels, layout)
        defaults = [labels.names[feature] for feature in under]
        are_names = all(isinstance(name, str) and name not in defaults for name in given)
        if not (under and are_names) or all(name in labels.names or _leaves_under(name, layout) for name in given):
            groups[key] = given
        elif len(given) != len(under):
            raise InputError(
                f"features gives {len(given)} names for {key!r}, which has {len(under)} features "
                f"({_listed(defaults)}). Give one name for each or, to make a group, list features that exist."
            )
        else:
            for feature, name in zip(under, given, strict=True):
                names[feature] = str(name)
    return Labels(labels.owner, names, labels.board), groups


def _leaves_under(key: Any, layout: Layout) -> list[Leaf]:
    return [leaf for leaf in layout.leaves if leaf.path and f"{leaf.key}.".startswith(f"{key}.")]


def _features_under(key: Any, labels: Labels, layout: Layout) -> list[int]:
    """The default features of a Dict key. Once a wrapper has flattened the Dict, only their names tell."""
    if leaves := _leaves_under(key, layout):
        return list(dict.fromkeys(feature for leaf in leaves for feature in labels.owner[leaf.columns].tolist()))
    numbered = re.compile(rf"{re.escape(str(key))}(_\d+)+")
    return [feature for feature, name in enumerate(labels.names) if numbered.fullmatch(name)]


def _grouped(groups: Mapping[Any, Any], labels: Labels, layout: Layout) -> tuple[list[str], np.ndarray]:
    names = list(groups)
    owner = np.full(layout.n_columns, -1)
    for index, (name, members) in enumerate(groups.items()):
        if not isinstance(name, str):
            raise InputError(f"The keys of features are the names of groups, and {name!r} is not a string.")
        columns = [column for member in _items(members) for column in _columns(member, labels, layout)]
        if not columns:
            raise InputError(f"The feature group {name!r} is empty. Give it columns, or leave it out.")
        for column in columns:
            if owner[column] >= 0:
                where = f"twice in {name!r}" if owner[column] == index else f"in {names[owner[column]]!r} and {name!r}"
                raise InputError(
                    f"Feature groups overlap: column {column} ({labels.names[labels.owner[column]]}) is {where}. "
                    "Put each column in one group, once."
                )
            owner[column] = index
    left, place = np.unique(labels.owner[owner < 0], return_inverse=True)
    owner[owner < 0] = len(names) + place
    return names + [labels.names[feature] for feature in left], owner


def _columns(member: Any, labels: Labels, layout: Layout) -> Sequence[int]:
    everything = range(layout.n_columns)
    if isinstance(member, slice):
        if max(abs(member.start or 0), abs(member.stop or 0)) > layout.n_columns:
            raise InputError(f"{member} is out of range: an observation has {layout.n_columns} columns.")
        return everything[member]
    if not isinstance(member, str):
        return [_index(member, layout.n_columns, "column")]
    if member in labels.names:
        return np.flatnonzero(labels.owner == labels.names.index(member)).tolist()
    leaves = _leaves_under(member, layout)
    if not leaves:
        raise _unknown(member, list(dict.fromkeys(labels.names + [leaf.key for leaf in layout.leaves if leaf.path])))
    return [column for leaf in leaves for column in everything[leaf.columns]]


def _items(given: Any) -> list[Any]:
    if isinstance(given, np.ndarray):
        return given.ravel().tolist()
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def _index(item: Any, count: int, noun: str) -> int:
    if isinstance(item, bool) or not isinstance(item, int | np.integer):
        raise InputError(f"A {noun} is given by its name or its index; got {item!r}.")
    if not -count <= item < count:
        raise InputError(f"The {noun} index {item} is out of range: there are {count} {noun}s, counted from 0.")
    return int(item) % count


def _unknown(name: str, known: Sequence[str]) -> InputError:
    close = difflib.get_close_matches(name, known, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return InputError(f"There is no feature called {name!r}.{hint} The features are {_listed(known)}.")


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_LISTED
    return ", ".join(names[:_NAMES_LISTED]) + (f" and {more} more" if more > 0 else "")


def _column_names(labels: Labels) -> tuple[str, ...]:
    sizes, seen = np.bincount(labels.owner), [0] * len(labels.names)
    names = []
    for feature in labels.owner.tolist():
        names.append(labels.names[feature] + (f"[{seen[feature]}]" if sizes[feature] > 1 else ""))
        seen[feature] += 1
    return tuple(names)


def _drawn(labels: Labels, layout: Layout) -> np.ndarray | None:
    columns = np.arange(layout.n_columns)
    for leaf in layout.leaves:
        if leaf.is_image:
            pixels = np.moveaxis(columns[leaf.columns].reshape(leaf.shape), image_axes(leaf), (0, 1))
            layers = pixels.reshape(*pixels.shape[:2], -1)  # frames and channels, the newest frame last
            return layers[:, :, -3:] if layers.shape[2] % 3 == 0 else layers[:, :, -1]
    if labels.board is None:
        return None
    newest = np.empty(len(labels.names), int)
    newest[labels.owner] = columns
    return newest[labels.board]
