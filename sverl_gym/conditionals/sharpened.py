"""A sharper mixture for questions about single states, in blocks so narrow that visited states lie close all round."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
lazy from scipy.spatial import KDTree

from sverl_gym.conditionals.interface import Conditional, Visits
from sverl_gym.conditionals.mixture import Mixture
from sverl_gym.features.layout import row_bytes

_WIDEST_BLOCK, _FEWEST_STATES = 4, 4000
_SHARE, _REACH = 0.75, 0.4


@dataclass(frozen=True, eq=False)
class Sharpened:
    """In most of its draws, each of the `blocks` of columns comes from one of the nearest `states`.

    Gaussians blur a hard edge alike in every replicate, and that averages out only over many states. A few neighbours
    are noisy instead, which the standard error shows.
    """

    mixture: Mixture
    states: np.ndarray
    blocks: list[np.ndarray]
    _trees: dict[bytes, tuple[Any, np.ndarray]] = field(default_factory=dict)

    @property
    def widest(self) -> int:
        return self.mixture.widest

    @classmethod
    def of(cls, model: Conditional, visits: Visits) -> Sharpened | None:
        """None unless the model is a mixture in which all blocks of several components suit."""
        if not isinstance(model, Mixture) or len(visits) < _FEWEST_STATES:
            return None
        blocks = model.curved_blocks
        suit = all(len(one.columns) <= _WIDEST_BLOCK and one.can_be_copied for one in blocks)
        return cls(model, visits.rows, [one.columns for one in blocks]) if blocks and suit else None

    def sample(self, rows: np.ndarray, observed: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        drawn = self.mixture.sample(rows, observed, rng)
        for columns in self.blocks:
            masks, uniforms = observed[:, columns] @ 2 ** np.arange(len(columns)), rng.random((len(rows),)) / _SHARE
            for mask in range(1, 2 ** len(columns) - 1):
                if len(which := np.flatnonzero((masks == mask) & (uniforms < 1))):
                    seen = observed[which[0], columns]
                    donors = self._donors(columns[seen], rows[which[:, None], columns[seen]], uniforms[which])
                    drawn[which[:, None], columns[~seen]] = self.states[donors[:, None], columns[~seen]]
        return drawn

    def _donors(self, columns: np.ndarray, readings: np.ndarray, uniforms: np.ndarray) -> np.ndarray:
        """The fewer columns are seen, the more states count as near."""
        if columns.tobytes() not in self._trees:
            spread = self.states[:, columns].std(axis=0, dtype=float) + 1e-30
            tree = KDTree(self.states[:, columns] / spread, leafsize=64, compact_nodes=False, balanced_tree=False)
            self._trees[columns.tobytes()] = tree, spread
        tree, spread = self._trees[columns.tobytes()]
        count = int(_REACH * len(self.states) ** (1 / (len(columns) + 1))) + 1
        _, firsts, which = np.unique(row_bytes(readings), return_index=True, return_inverse=True)
        return tree.query(readings[firsts] / spread, range(1, count + 1))[1][which, (uniforms * count).astype(np.intp)]
