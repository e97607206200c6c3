"""Gymnasium spaces as plain data, for what has to run without its env."""

from dataclasses import dataclass, field

import numpy as np
lazy from gymnasium import spaces

from sverl_gym.results.frozen import Frozen
from sverl_gym.results.storage import PACKED


@dataclass(frozen=True, eq=False)
class SavedSpace(Frozen):
    kind: str
    low: np.ndarray | None = field(default=None, metadata=PACKED)
    high: np.ndarray | None = field(default=None, metadata=PACKED)
    """The lowest and highest values, at least one-dimensional, in the space's own type."""
    shape: tuple[int, ...] = ()
    keys: tuple[str, ...] = ()
    parts: tuple[SavedSpace, ...] = ()

    @classmethod
    def of(cls, space: spaces.Space) -> SavedSpace:
        match space:
            case spaces.Dict():
                return cls("Dict", keys=tuple(space.spaces), parts=tuple(map(cls.of, space.spaces.values())))
            case spaces.Tuple():
                return cls("Tuple", parts=tuple(map(cls.of, space.spaces)))
            case spaces.Box():
                kind, low, high = "Box", space.low, space.high
            case spaces.Discrete():
                kind, low, high = "Discrete", space.start, space.start + space.n - 1
            case spaces.MultiDiscrete():
                kind, low, high = "MultiDiscrete", space.start, space.start + space.nvec - 1
            case _:
                return cls("MultiBinary", shape=space.shape or ())
        return cls(kind, np.ravel(low).astype(space.dtype), np.ravel(high).astype(space.dtype), space.shape or ())

    def build(self) -> spaces.Space:
        parts = [part.build() for part in self.parts]
        if self.kind in ("Dict", "Tuple"):
            return spaces.Dict(list(zip(self.keys, parts, strict=True))) if self.kind == "Dict" else spaces.Tuple(parts)
        if self.low is None or self.high is None:
            return spaces.MultiBinary(self.shape[0] if len(self.shape) == 1 else self.shape)
        low, high = (np.array(side).reshape(self.shape) for side in (self.low, self.high))
        if self.kind == "Box":
            return spaces.Box(low, high, dtype=low.dtype)
        if self.kind == "Discrete":
            return spaces.Discrete(int(high - low) + 1, start=int(low))
        return spaces.MultiDiscrete(high - low + 1, low.dtype, start=low)
