"""Features that never change are left out of a game, and get exactly zero."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from sverl_gym.shapley import Effects, Estimate, Outcome, ReplicatedGame, Request

_THE_SAME = ("n_replicates", "noisy", "typical_cost", "max_cost", "n_streams", "rare_events", "rollouts", "pooled_rows")


@dataclass(frozen=True)
class Varying:
    """The game among the `players` that vary. The others are always observed, which tells the agent nothing."""

    game: ReplicatedGame
    players: np.ndarray
    """`(n,)` Booleans."""

    def __getattr__(self, name: str) -> Any:
        if name in _THE_SAME:
            return getattr(self.game, name)
        raise AttributeError(name)

    @property
    def n_players(self) -> int:
        return int(self.players.sum())

    def play(self, requests: Sequence[Request], planned: float = 0) -> list[Outcome]:
        if not self.players.all():
            requests = [replace(one, coalitions=_spread(one.coalitions, self.players, 1, True)) for one in requests]
        return self.game.play(requests, planned)

    def widen(self, estimate: Estimate) -> Estimate:
        """The estimate with a zero for each feature that was left out."""
        return replace(
            estimate,
            values=_spread(estimate.values, self.players, 0),
            sampling_stderr=_spread(estimate.sampling_stderr, self.players, 0),
            deviations=_spread(estimate.deviations, np.append(self.players, [True, True]), 1),
        )

    def widen_effects(self, effects: Effects) -> Effects:
        arrays = {field.name: getattr(effects, field.name) for field in fields(effects) if field.name != "cost"}
        wide = {name: _spread(array, self.players, 0) for name, array in arrays.items()}
        paired = {name: _spread(array, self.players, 1) for name, array in wide.items() if array.ndim == 3}
        return replace(effects, **wide | paired)


def _spread(array: np.ndarray, present: np.ndarray, axis: int, fill: Any = 0) -> Any:
    if present.all():
        return array
    wide = np.full((*array.shape[:axis], len(present), *array.shape[axis + 1 :]), fill, array.dtype)
    wide[(slice(None),) * axis + (present,)] = array
    return wide
