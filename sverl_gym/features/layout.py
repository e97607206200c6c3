"""Observations of any Gymnasium space as flat rows of numbers, and back."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from sverl_gym.errors import InputError

type Path = tuple[str | int, ...]


@dataclass(frozen=True)
class Columns:
    """What the observation space says about each column of a row."""

    low: np.ndarray
    high: np.ndarray
    discrete: np.ndarray
    """True where the space holds whole numbers. A float Box can still hold flags: only the data tell."""
    pixel: np.ndarray
    """True where the column belongs to an image."""

    def with_flags(self, count: int) -> Columns:
        """These columns followed by `count` columns of zeros and ones."""
        return Columns(
            np.pad(self.low, (0, count)),
            np.pad(self.high, (0, count), constant_values=1),
            np.pad(self.discrete, (0, count), constant_values=True),
            np.pad(self.pixel, (0, count)),
        )


@dataclass(frozen=True)
class Leaf:
    """One array or number inside an observation, and the columns that hold it."""

    path: Path
    space: spaces.Space
    columns: slice
    factors: tuple[int, ...] = ()
    """For a Discrete that packs several numbers, as Taxi's does: how many values each takes."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.space.shape or ()

    @property
    def key(self) -> str:
        """The path as a name, such as "goal.position"; empty if the observation is one array."""
        return ".".join(f"obs_{step}" if isinstance(step, int) else step for step in self.path)

    @property
    def is_image(self) -> bool:
        space = self.space
        if not isinstance(space, spaces.Box) or len(self.shape) < 2:
            return False
        sides = sorted(self.shape)[-2:]
        return min(sides) >= (16 if space.dtype == np.uint8 else 32)

    def pick(self, observation: Any) -> Any:
        for key in self.path:
            observation = observation[key]
        return observation

    def flatten(self, batch: Any) -> np.ndarray:
        if self.factors:
            return np.stack(np.unravel_index(np.asarray(batch, dtype=np.int64).ravel(), self.factors), axis=1)
        return np.asarray(batch).reshape(-1, self.columns.stop - self.columns.start)

    def unflatten(self, rows: np.ndarray) -> np.ndarray:
        block = rows[:, self.columns]
        if self.factors:
            return np.asarray(np.ravel_multi_index(tuple(block.T.astype(np.int64)), self.factors))
        return block.astype(self.space.dtype, copy=False).reshape(len(rows), *self.shape)

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        space = self.space
        if self.factors:
            return np.zeros(len(self.factors)), np.array(self.factors) - 1
        if isinstance(space, spaces.Box):
            return space.low.ravel(), space.high.ravel()
        if isinstance(space, spaces.Discrete):
            return np.ravel(space.start), np.ravel(space.start + space.n - 1)
        if isinstance(space, spaces.MultiDiscrete):
            return space.start.ravel(), (space.start + space.nvec - 1).ravel()
        return np.zeros(math.prod(self.shape)), np.ones(math.prod(self.shape))


class Layout:
    """Translates between observations in the env's own format and rows of shape `(n_columns,)`.

    Everything past the env and before the agent works on rows. Columns follow the order of the space, and arrays
    are flattened row by row.
    """

    def __init__(self, space: spaces.Space, factors: tuple[int, ...] = ()) -> None:
        self.space = space
        self.leaves: list[Leaf] = []
        self.n_columns = 0
        for path, leaf in _leaves(space, ()):
            width = len(factors) or math.prod(leaf.shape or ())
            self.leaves.append(Leaf(path, leaf, slice(self.n_columns, self.n_columns + width), factors))
            self.n_columns += width
        widths = [leaf.columns.stop - leaf.columns.start for leaf in self.leaves]
        low, high = (
            np.concatenate(side).astype(float) for side in zip(*(leaf.bounds() for leaf in self.leaves), strict=True)
        )
        whole = [np.dtype(leaf.space.dtype).kind in "iub" for leaf in self.leaves]
        images = [leaf.is_image for leaf in self.leaves]
        self.columns = Columns(low, high, np.repeat(whole, widths), np.repeat(images, widths))
        self.dtype = self._narrowest_exact_dtype()

    def encode(self, observation: Any) -> np.ndarray:
        """One observation as a row. The row is a copy."""
        return self.encode_many([observation])[0]

    def encode_many(self, observations: Sequence[Any]) -> np.ndarray:
        """A list of observations as rows `(m, n_columns)`."""
        rows = np.empty((len(observations), self.n_columns), self.dtype)
        for leaf in self.leaves:
            rows[:, leaf.columns] = leaf.flatten([leaf.pick(o) for o in observations] if leaf.path else observations)
        return rows

    def encode_batch(self, batch: Any) -> np.ndarray:
        """One batched observation, as a vector env returns it, as rows."""
        return np.concatenate([leaf.flatten(leaf.pick(batch)) for leaf in self.leaves], axis=1).astype(self.dtype)

    def decode(self, row: np.ndarray) -> Any:
        """A row as the env would return it."""
        return self.decode_each(row[None])[0]

    def decode_each(self, rows: np.ndarray) -> list[Any]:
        """Rows as a list of observations, each as the env would return it, sharing no memory with `rows`."""
        parts = (leaf.unflatten(rows) for leaf in self.leaves)
        split = (p.tolist() if p.ndim == 1 else list(p.copy()) for p in parts)
        return _assemble(
            self.space,
            split,
            lambda keys, children: [dict(zip(keys, one, strict=True)) for one in zip(*children, strict=True)],
            lambda children: list(zip(*children, strict=True)),
        )

    def decode_batch(self, rows: np.ndarray) -> Any:
        """Rows as one batched observation: the env's own nesting, with a leading axis on every array."""
        parts = (leaf.unflatten(rows) for leaf in self.leaves)
        return _assemble(self.space, parts, lambda keys, children: dict(zip(keys, children, strict=True)), tuple)

    def fitting(self, observations: Sequence[Any]) -> Layout:
        """The layout that holds these observations exactly. Envs often return wider numbers than their space states."""
        exact = {leaf.path: _holding(leaf.space, [leaf.pick(one) for one in observations]) for leaf in self.leaves}
        if all(exact[leaf.path] is leaf.space for leaf in self.leaves):
            return self
        return Layout(
            _assemble(
                self.space,
                iter(exact.values()),
                lambda keys, children: spaces.Dict(list(zip(keys, children, strict=True))),
                spaces.Tuple,
            )
        )

    def random_rows(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Rows from inside the space, and near zero where it is wide, for probing wrappers and networks."""
        columns = self.columns
        reach = np.where(columns.discrete, 255, 2)
        centre = np.clip(0, columns.low, columns.high)
        low, high = np.maximum(columns.low, centre - reach), np.minimum(columns.high, centre + reach)
        rows = rng.uniform(low, high + columns.discrete, (count, self.n_columns))
        return np.floor(rows, out=rows, where=columns.discrete).astype(self.dtype)

    def _narrowest_exact_dtype(self) -> np.dtype:
        dtypes = {np.dtype(leaf.space.dtype) for leaf in self.leaves}
        if dtypes == {np.dtype(np.uint8)} and self.columns.pixel.all():
            return np.dtype(np.uint8)
        whole = self.columns.discrete
        large = np.maximum(-self.columns.low[whole], self.columns.high[whole]) > 2**24
        return np.dtype(np.float64 if np.dtype(np.float64) in dtypes or large.any() else np.float32)


def row_bytes(rows: np.ndarray) -> np.ndarray:
    """Each row as one value of raw bytes, to sort, search or hash by. Adding zero turns -0.0 into 0.0."""
    return np.ascontiguousarray(rows + 0).view(f"V{rows.shape[1] * rows.itemsize}").ravel()


def _holding(space: spaces.Space, values: list[Any]) -> spaces.Space:
    if not isinstance(space, spaces.Box) or all(getattr(value, "dtype", None) is space.dtype for value in values):
        return space
    given = np.array([np.ravel(value) for value in values])
    if np.array_equal(given.astype(space.dtype), given):
        return space
    dtype = np.float32 if given.dtype == np.float32 else np.float64
    return spaces.Box(space.low.astype(dtype), space.high.astype(dtype), dtype=dtype)


def _leaves(space: spaces.Space, path: Path) -> Iterator[tuple[Path, spaces.Space]]:
    if isinstance(space, spaces.Dict):
        for key, child in space.spaces.items():
            yield from _leaves(child, (*path, key))
    elif isinstance(space, spaces.Tuple):
        for index, child in enumerate(space.spaces):
            yield from _leaves(child, (*path, index))
    elif isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        yield path, space
    else:
        where = f"The observation's part {'.'.join(map(str, path))!r}" if path else "The observation"
        raise InputError(
            f"{where} is a {type(space).__name__} space, which has no fixed numeric features. Box, Discrete, "
            "MultiDiscrete, MultiBinary, Tuple and Dict are supported. Wrap the env as you did for the agent, for "
            "example with gymnasium.wrappers.FilterObservation or MiniGrid's ImgObsWrapper."
        )


def _assemble(
    space: spaces.Space, parts: Iterator[Any], as_dict: Callable[[Any, list], Any], as_tuple: Callable[[list], Any]
) -> Any:
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return next(parts)
    if isinstance(space.spaces, Mapping):
        return as_dict(list(space.spaces), [_assemble(s, parts, as_dict, as_tuple) for s in space.spaces.values()])
    return as_tuple([_assemble(child, parts, as_dict, as_tuple) for child in space.spaces])
