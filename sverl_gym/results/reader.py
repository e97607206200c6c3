"""Reading observations without the env that made them."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from sverl_gym.errors import InputError
from sverl_gym.results.frozen import Frozen
from sverl_gym.results.spaces import SavedSpace
from sverl_gym.results.storage import PACKED
lazy from sverl_gym.features import Features, Layout, read_state, read_states
lazy from sverl_gym.simulator.units import SensorUnits, in_sensor_units


@dataclass(frozen=True, eq=False)
class Reader(Frozen):
    """An observation space and its features, as plain data."""

    space: SavedSpace
    factors: tuple[int, ...]
    names: tuple[str, ...]
    column_names: tuple[str, ...]
    owner: np.ndarray = field(metadata=PACKED)
    units: np.ndarray = field(metadata=PACKED)
    """`(2, n_columns)`: the scale and the offset that lead from the agent's units to the sensors'."""
    drawn: np.ndarray | None = field(default=None, metadata=PACKED)

    @classmethod
    def of(cls, features: Features, units: SensorUnits) -> Reader:
        layout, linear = features.layout, np.array([units.scale, units.offset])
        space, factors = SavedSpace.of(layout.space), layout.leaves[0].factors
        return cls(space, factors, features.names, features.column_names, features.owner, linear, features.drawn)

    @cached_property
    def features(self) -> Features:
        return Features(self.names, self.owner, Layout(self.space.build(), self.factors), self.column_names, self.drawn)

    @property
    def normalized(self) -> bool:
        return bool((self.units != [[1], [0]]).any())

    def sensed(self, rows: np.ndarray) -> np.ndarray:
        return in_sensor_units(rows, *self.units)

    def read(self, observations: Any) -> tuple[np.ndarray, bool]:
        """Rows, and whether that was one observation and not a batch. Plain arrays take a short cut."""
        features, layout = self.features, self.features.layout
        if self.space.kind == "Box" and isinstance(observations, np.ndarray) and observations.dtype == layout.dtype:
            single = observations.shape == self.space.shape
            if (single or observations.shape[1:] == self.space.shape) and np.isfinite(observations).all():
                return observations.reshape(-1, layout.n_columns), single
        if self.space.shape == (1,) and np.shape(observations) == (1,) and np.isscalar(observations[0]):
            return read_state(layout, observations, features)[None], True
        if isinstance(observations, list | tuple):
            observations = type(observations)(getattr(one, "observation", one) for one in observations)
        try:
            return read_states(layout, features, observations), False
        except InputError as as_batch:
            try:
                return read_state(layout, observations, features)[None], True
            except InputError:
                raise as_batch from None
