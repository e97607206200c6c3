"""A stand-in for sensors that have been removed. It needs neither the env nor the agent."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
lazy from torch import nn

from sverl_gym.errors import InputError
from sverl_gym.results.base import Result
from sverl_gym.results.reader import Reader
from sverl_gym.results.regression import Regression
from sverl_gym.results.storage import PACKED
from sverl_gym.results.summary import Summary, listing
lazy from sverl_gym.results.modules import FillerModule
lazy from sverl_gym.simulator.showing import showing


@dataclass(frozen=True, eq=False, repr=False)
class Filler(Result, tag="Filler"):
    """Call it on an observation, or on a batch, for the one to show the agent. It never reads the `hidden` features."""

    hidden: tuple[str, ...]
    reader: Reader
    regression: Regression
    """From the kept columns to the hidden ones."""
    limits: np.ndarray = field(metadata=PACKED)
    """`(2, hidden columns)`: the lowest and the highest that it fills in."""
    whole: np.ndarray = field(metadata=PACKED)
    """Which hidden columns hold only whole numbers."""

    @cached_property
    def hidden_columns(self) -> np.ndarray:
        features = self.reader.features
        return ~features.expand(features.coalition(self.hidden))

    def __call__(self, observation: Any) -> Any:
        layout, hidden = self.reader.features.layout, self.hidden_columns
        needed = [leaf for leaf in layout.leaves if not hidden[leaf.columns].all()] or layout.leaves[:1]
        try:
            parts = [np.asarray(leaf.pick(observation), float) for leaf in needed]
            single = parts[0].shape == needed[0].shape
            rows = np.zeros((1 if single else len(parts[0]), layout.n_columns))
            for part, leaf in zip(parts, needed, strict=True):
                if part.shape[not single :] != leaf.shape:
                    raise ValueError(f"{leaf.key or 'it'} has the shape {part.shape}")
                rows[:, leaf.columns] = leaf.flatten(part)
        except (LookupError, TypeError, ValueError) as error:
            keys = f" It needs the keys {listing([leaf.key for leaf in needed])}." if needed[0].key else ""
            raise InputError(
                f"The filler takes an observation of {layout.space}, or a batch of them, with any number or NaN in the "
                f"hidden entries.{keys} This {type(observation).__name__} does not fit ({error})."
            ) from error
        if not np.isfinite(rows[:, ~self.hidden_columns]).all():
            column = (~np.isfinite(rows).all(axis=0) & ~self.hidden_columns).argmax()
            raise InputError(
                f"{self.reader.column_names[column]} is NaN or infinite. The filler needs that reading, and fills in "
                f"only {listing(self.hidden)}."
            )
        rows = self.fill(rows).astype(layout.dtype)
        return layout.decode(rows[0]) if single else layout.decode_batch(rows)

    def fill(self, rows: np.ndarray) -> np.ndarray:
        """A copy of flat rows `(m, n_columns)`, filled in."""
        guesses = self.regression(rows[:, ~self.hidden_columns]).clip(*self.limits)
        filled = rows.copy()
        filled[:, self.hidden_columns] = np.where(self.whole, guesses.round(), guesses)
        return filled

    def wrap(self, env: Any) -> Any:
        """The env, vector env or SB3 VecEnv, with every observation filled in. Wrap outside any normaliser."""
        return showing(env, self, normalized=self.reader.normalized)

    def to_torch(self) -> nn.Module:
        """The same as a module, on flattened observations `(..., n_columns)`."""
        return FillerModule(self)

    def summary(self) -> Summary:
        kept = [name for name in self.reader.names if name not in self.hidden]
        return Summary("A filler", [f"It works out {listing(self.hidden, 30)} from {listing(kept, 30)}."])
