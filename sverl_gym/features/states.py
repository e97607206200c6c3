"""Reading the observations that users pass in, and refusing what cannot be an observation of the env."""

import math
import re
import reprlib
import sys
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from sverl_gym.errors import InputError
from sverl_gym.features.layout import Layout, Leaf
lazy from sverl_gym.features.groups import Features

_NOT_READINGS = ("unnamed:", "index", "action", "reward", "done", "episode", "step")
_NEUTRAL_NAME = re.compile(r"(obs|patch|cell|row_\d+_col_\d+_channel)(_\d+)*(\[\d+\])?")
"""The names that the library makes up, for an env that gives none."""


def as_array(value: Any) -> np.ndarray:
    """Numbers, nested lists or torch tensors as an array. Raises ValueError or TypeError for anything else."""
    if hasattr(value, "detach"):
        value = value.detach().cpu().numpy()
    elif isinstance(value, list | tuple) and len(value) and hasattr(value[0], "detach"):
        value = [as_array(item) for item in value]
    array = np.asarray(value)
    if array.dtype == object and not any(item is None or isinstance(item, str) for item in array.flat):
        array = np.array(array.tolist(), dtype=float)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{reprlib.repr(value)} is not numeric")
    return array


def read_state(layout: Layout, state: Any, features: Features | None = None) -> np.ndarray:
    """One observation as a row `(n_columns,)`.

    A VecEnv's batch of one observation is taken too and, given `features` to match names with, a row of a DataFrame.
    """
    if features and (pandas := sys.modules.get("pandas")):
        frame = state.to_frame().T if isinstance(state, pandas.Series) else state
        if isinstance(frame, pandas.DataFrame) and len(frame) == 1:
            return read_states(layout, features, frame)[0]
    _refuse_step_results(layout, state, "The state")
    blocks = []
    for leaf in layout.leaves:
        array = _numbers(leaf, _part(layout, leaf, state, "The state"), "The state")
        shapes = _shapes(leaf)
        if array.shape not in shapes + [(1, *shape) for shape in shapes] and not array.size == 1 == _width(leaf):
            many = any(array.shape[1:] == shape for shape in shapes) and _width(leaf) > 1
            raise InputError(
                f"{_subject('The state', leaf)} has shape {array.shape}, and the env shows {leaf.space}"
                + (f", or its parts {leaf.factors}" if leaf.factors else "")
                + (
                    ". For several states, use explain_many."
                    if many
                    else ". Pass one observation, as the env gives it."
                )
            )
        blocks.append(_checked(layout, leaf, array.reshape(1, -1), "The state"))
    return np.concatenate(blocks, axis=1)[0]


def read_states(layout: Layout, features: Features, states: Any) -> np.ndarray:
    """Many observations as rows `(m, n_columns)`.

    They may come as a list, an array, a dict of arrays, a VecEnv's log `(steps, n_envs, ...)` or a DataFrame. A log
    of several envs is read one env after another, so that each episode's states stay together.
    """
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(states, pandas.DataFrame):
        parts = _from_table(layout, _frame_to_array(features, states))
    elif isinstance(states, Mapping) or _is_tuple_of_batches(layout, states):
        parts = [_part(layout, leaf, states, "states") for leaf in layout.leaves]
    else:
        parts = _from_sequence(layout, states)
    blocks = [_batch(layout, leaf, part) for leaf, part in zip(layout.leaves, parts, strict=True)]
    if len({len(block) for block in blocks}) > 1:
        counts = ", ".join(f"{len(block)} of {leaf.key}" for leaf, block in zip(layout.leaves, blocks, strict=True))
        raise InputError(f"states holds {counts}. Every part needs one entry per state.")
    return np.concatenate(blocks, axis=1)


def _is_tuple_of_batches(layout: Layout, states: Any) -> bool:
    """Whether this is how Gymnasium's vector envs batch a Tuple: one array per part."""
    if not isinstance(layout.space, spaces.Tuple) or not isinstance(states, tuple):
        return False
    return len(states) == len(layout.space) and all(isinstance(part, np.ndarray | Mapping) for part in states)


def _from_sequence(layout: Layout, states: Any) -> list[Any]:
    if isinstance(states, str) or not hasattr(states, "__iter__") or getattr(states, "ndim", 1) == 0:
        raise InputError(f"states must be a list, an array or a DataFrame of observations; got {reprlib.repr(states)}.")
    _refuse_step_results(layout, states, "states")
    states = states if hasattr(states, "shape") else list(states)
    if not len(states):
        raise InputError("states is empty. Pass at least one observation.")
    _refuse_step_results(layout, next(iter(states)), "Each of the states")
    if not layout.leaves[0].path:
        return [states]
    if isinstance(states, np.ndarray) and states.dtype != object and states.shape[1:] == (layout.n_columns,):
        return _from_table(layout, states)
    return [[_part(layout, leaf, state, "One of the states") for state in states] for leaf in layout.leaves]


def _from_table(layout: Layout, table: np.ndarray) -> list[np.ndarray]:
    if layout.leaves[0].factors:
        return [table]
    return [table[:, leaf.columns].reshape(len(table), *leaf.shape) for leaf in layout.leaves]


def _frame_to_array(features: Features, frame: Any) -> np.ndarray:
    """The frame's columns in the order of a row: by name, or by position where the labels say nothing else."""
    namings, given = [list(features.column_names)], list(frame.columns)
    if len(features) == features.layout.n_columns:
        namings.insert(0, [features.names[feature] for feature in features.owner])
    for wanted in namings:
        found = _places(wanted, given)
        if all(found):
            if repeated := [name for name, places in zip(wanted, found, strict=True) if len(places) > 1]:
                raise InputError(f"The DataFrame has more than one column called {repeated[0]!r}. Keep one of them.")
            frame = frame.iloc[:, [places[0] for places in found]]
            break
    else:
        if obstacle := _obstacle_to_position(features, given):
            missing = [name for name, places in zip(wanted, found, strict=True) if not places]
            raise InputError(
                f"The DataFrame lacks the columns {reprlib.repr(missing)}, and its columns {reprlib.repr(given)} are "
                f"not read by position, because {obstacle}. Rename them after the features. Or put them in the "
                f"observation's order, {reprlib.repr(wanted)}, and pass frame.to_numpy(), or give your names in that "
                "order as features=[...]."
            )
    try:
        return frame.to_numpy(dtype=float, na_value=np.nan)
    except (ValueError, TypeError) as error:
        raise InputError(f"The DataFrame's feature columns must hold numbers: {error}") from None


def _spelling(label: Any) -> str:
    return "_".join(str(label).casefold().split())


def _places(names: list[str], labels: list[Any]) -> list[list[int]]:
    """Where each name is among the labels: as it is or, failing that, in another case or with spaces."""
    exact: dict[str, list[int]] = defaultdict(list)
    loose: dict[str, list[int]] = defaultdict(list)
    known = set(names)
    for place, label in enumerate(labels):
        (exact[label] if label in known else loose[_spelling(label)]).append(place)
    alike = Counter(map(_spelling, names))
    return [exact[name] or (loose[_spelling(name)] if alike[_spelling(name)] == 1 else []) for name in names]


def _obstacle_to_position(features: Features, given: list[Any]) -> str | None:
    names, labels = features.column_names, [_spelling(label) for label in given]
    if len(labels) != len(names) and not (len(labels) == 1 and features.layout.leaves[0].factors):
        return f"there are {len(labels)} of them and an observation has {len(names)} numbers"
    for label, spelling in zip(given, labels, strict=True):
        if spelling.startswith(_NOT_READINGS):
            return f"{label!r} does not look like a part of an observation"
    if len(labels) == 1:
        return f"{given[0]!r} is only one part of an observation" if labels[0] in map(_spelling, names) else None
    if labels == [str(place) for place in range(len(labels))]:
        return None
    numbered = [re.fullmatch(r"(\D*)(\d+)(\D*)", label) for label in labels]
    if not all(numbered) or len({(match[1], match[3]) for match in numbered if match}) > 1:
        return "nothing shows that they are in the observation's order"
    numbers = [int(match[2]) for match in numbered if match]
    if numbers not in (list(range(len(labels))), list(range(1, len(labels) + 1))):
        return "their numbers are out of order, or have gaps"
    return None if all(map(_NEUTRAL_NAME.fullmatch, names)) else "the features have names of their own"


def _batch(layout: Layout, leaf: Leaf, part: Any) -> np.ndarray:
    array = _numbers(leaf, part, "states")
    if not array.size:
        raise InputError("states is empty. Pass at least one observation.")
    for shape in _shapes(leaf):
        n_leading = array.ndim - len(shape)
        if n_leading in (1, 2) and array.shape[n_leading:] == shape:
            by_env = array.swapaxes(0, 1) if n_leading == 2 else array
            return _checked(layout, leaf, by_env.reshape(-1, math.prod(shape)), "states")
    if array.ndim == 1 and _width(leaf) == 1:
        return _checked(layout, leaf, array[:, None], "states")
    expected = ", ".join(["n_states", *map(str, leaf.shape)])
    hint = " For a single observation, put it in a list." if array.shape == leaf.shape else ""
    raise InputError(f"{_subject('states', leaf)} has shape {array.shape}, where ({expected}) is needed.{hint}")


def _refuse_step_results(layout: Layout, value: Any, subject: str) -> None:
    if not isinstance(value, tuple | list) or len(value) not in (2, 4, 5):
        return
    last = value[-1]
    if len(value) == 4 and isinstance(last, list | tuple) and len(last):  # a VecEnv's step ends with a list of infos
        last = last[0]
    if isinstance(last, Mapping) and not any(last.keys() >= space.keys() for space in _dicts(layout.space)):
        what, call = ("an (observation, info) pair", "reset()") if len(value) == 2 else ("a whole step", "step(action)")
        raise InputError(f"{subject} is {what}, as env.{call} returns it. Pass only its first item, the observation.")


def _dicts(space: spaces.Space) -> list[spaces.Dict]:
    if isinstance(space, spaces.Dict):
        return [space, *(inner for child in space.spaces.values() for inner in _dicts(child))]
    return [inner for child in space.spaces for inner in _dicts(child)] if isinstance(space, spaces.Tuple) else []


def _part(layout: Layout, leaf: Leaf, value: Any, subject: str) -> Any:
    space: Any = layout.space
    for key in leaf.path:
        if isinstance(space, spaces.Dict):
            if not isinstance(value, Mapping) or key not in value:
                got = f"has the keys {list(value)}" if isinstance(value, Mapping) else f"is {reprlib.repr(value)}"
                raise InputError(f"{subject} {got}, and the env shows a dict with the keys {list(space.spaces)}.")
        elif not (isinstance(value, Sequence) or len(getattr(value, "shape", ()))) or len(value) != len(space):
            raise InputError(f"{subject} is {reprlib.repr(value)}, and the env shows a tuple of {len(space)} parts.")
        value, space = value[key], space[key]
    return value


def _numbers(leaf: Leaf, value: Any, subject: str) -> np.ndarray:
    try:
        return as_array(value)
    except ValueError, TypeError:
        raise InputError(
            f"{_subject(subject, leaf)} is {reprlib.repr(value)}, which is not a regular array of numbers. "
            f"The env shows {leaf.space}."
        ) from None


def _checked(layout: Layout, leaf: Leaf, block: np.ndarray, subject: str) -> np.ndarray:
    """A leaf's columns `(m, width)` in the layout's dtype. A packed integer may come whole or in parts."""
    packed = block.shape[1] < _width(leaf)
    low, high = (0, math.prod(leaf.factors) - 1) if packed else leaf.bounds()
    dtype = np.dtype(leaf.space.dtype)
    if isinstance(leaf.space, spaces.Box):  # real envs overstep their own bounds, so only the dtype's apply
        limits: Any = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(np.uint8 if dtype.kind == "b" else dtype)
        low, high = limits.min, limits.max
    faults = [(~np.isfinite(block), "an observation must be finite")]
    if dtype.kind != "f" and block.dtype.kind == "f":
        faults.append((block != np.round(block), f"{leaf.space} has only whole numbers"))
    faults.append(((block < low) | (block > high), f"that is outside {leaf.space}"))
    for wrong, reason in faults:
        if wrong.any():
            row, column = np.argwhere(wrong)[0]
            place = f"position {column}" + (f" of state {row}" if len(block) > 1 else "")
            value = "NaN" if np.isnan(block[row, column]) else block[row, column]
            raise InputError(f"{_subject(subject, leaf)} holds {value} at {place}, and {reason}.")
    return (leaf.flatten(block) if packed else block.astype(dtype, copy=False)).astype(layout.dtype)


def _shapes(leaf: Leaf) -> list[tuple[int, ...]]:
    return [(len(leaf.factors),), ()] if leaf.factors else [leaf.shape]


def _width(leaf: Leaf) -> int:
    return leaf.columns.stop - leaf.columns.start


def _subject(subject: str, leaf: Leaf) -> str:
    return f"{subject} (part {leaf.key!r})" if leaf.path else subject
