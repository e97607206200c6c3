"""What happens when one feature is hidden or seen alone, and how pairs of features interact."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np

from sverl_gym.results.frozen import Frozen


@dataclass(frozen=True, eq=False)
class Effects(Frozen):
    """Measured effects, shaped like the explanation's values. Interactions have the feature axis twice."""

    loss_alone: np.ndarray
    """v(all) - v(all but this feature)."""
    loss_alone_stderr: np.ndarray
    gain_alone: np.ndarray
    """v(this feature) - v(none)."""
    gain_alone_stderr: np.ndarray
    interactions: np.ndarray | None = None
    """The Shapley interaction index of each pair: symmetric, with a zero diagonal."""
    interactions_stderr: np.ndarray | None = None

    @classmethod
    def shaped(cls, effects: Any, shape: tuple[int, ...], feature_axis: int) -> Effects:
        """Any object with these attributes, reshaped to go with values of the given shape."""
        paired = (*shape[: feature_axis + 1], *shape[feature_axis:])
        arrays = {field.name: getattr(effects, field.name) for field in fields(cls)}
        shapes = {name: paired if name.startswith("interactions") else shape for name in arrays}
        return cls(**{name: np.reshape(array, shapes[name]) for name, array in arrays.items() if array is not None})

    @classmethod
    def stack(cls, many: list[Effects]) -> Effects:
        names = [name for name, array in many[0]._fields().items() if array is not None]
        return cls(**{name: np.stack([getattr(one, name) for one in many]) for name in names})

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> Effects:
        return Effects(**{name: function(array) for name, array in self._fields().items() if array is not None})


class Pair(NamedTuple):
    """Two features and their interaction."""

    first: str
    second: str
    value: float
    stderr: float
    relation: str
    """One of "redundant" (each stands in for the other), "complementary" (each needs the other) or "unclear"."""
