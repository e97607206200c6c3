"""A sharper mixture for whole episodes, where the visited states lie along paths too thin for its Gaussians."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from sverl_gym.conditionals.interface import Conditional, Visits
from sverl_gym.conditionals.mixture import Mixture
from sverl_gym.conditionals.nearest import Nearest
from sverl_gym.conditionals.scoring import HeldOutScorer, clearly_lower

_WIDTHS = range(5, 9)
"""The Gaussians resolve a narrower block, and in a wider one no visited state lies close."""
_STATES = range(4000, 50_000)
_FEWEST_SEEN, _FEWEST_REPLICATES = 2, 8
_GAIN_THAT_PAYS = 0.99
_TIE_BREAKER = np.float32(1e-4)


@dataclass(frozen=True, eq=False)
class Retracing:
    """Fills each of the `blocks` in from the nearest state. The mixture's own draw breaks ties.

    One donor is too noisy for a single state, but an episode meets many.
    """

    mixture: Mixture
    blocks: list[Nearest]

    @classmethod
    def of(cls, model: Conditional, visits: Visits) -> Retracing | None:
        if not isinstance(model, Mixture) or len(visits) not in _STATES:
            return None
        blocks = [one for one in model.curved_blocks if len(one.columns) in _WIDTHS and one.can_be_copied]
        return cls(model, [replace(one, states=visits.rows[:, one.columns]) for one in blocks]) if blocks else None

    @classmethod
    def join(cls, replicates: Sequence[Retracing]) -> Retracing | None:
        mixture = Mixture.join([one.mixture for one in replicates])
        blocks = zip(*(one.blocks for one in replicates), strict=True)
        return cls(mixture, list(map(Nearest.join, blocks))) if mixture else None

    def sample(
        self, rows: np.ndarray, observed: np.ndarray, rng: np.random.Generator, replicates: np.ndarray | None = None
    ) -> np.ndarray:
        replicates = np.zeros(len(rows), np.intp) if replicates is None else replicates
        drawn = self.mixture.sample(rows, observed, rng, replicates)
        for block in self.blocks:
            counts = observed[:, block.columns].sum(axis=1)
            if len(which := np.flatnonzero((counts >= _FEWEST_SEEN) & (counts < len(block.columns)))):
                places = which[:, None], block.columns
                values, seen = drawn[places], observed[places]
                donors = block.closest(values, np.maximum(seen, _TIE_BREAKER), replicates[which])
                drawn[places] = np.where(seen, values, donors)
        return drawn


def retracing(replicates: Sequence[Conditional], visits: Sequence[Visits]) -> list[Conditional]:
    """Every replicate in that form, or none."""
    found = [one for one in map(Retracing.of, replicates, visits, strict=True) if one]
    alike = len({tuple(block.columns.tobytes() for block in one.blocks) for one in found}) == 1
    return [*found] if alike and len(found) == len(replicates) else []


def retracing_pays(
    replicates: Sequence[Conditional], visits: Sequence[Visits], scorer: Callable[[np.ndarray], HeldOutScorer]
) -> bool:
    """Whether half of the replicates have a clearly lower error in that form, at the states of the others."""
    separate = len(visits) >= _FEWEST_REPLICATES and visits[0].rows is not visits[-1].rows
    if not separate or not (found := retracing(replicates, visits)):
        return False
    half = len(visits) // 2
    judge = scorer(np.vstack([part.rows for part in visits[half:]]))
    return clearly_lower(judge.errors_between(found[:half]), _GAIN_THAT_PAYS * judge.errors_between(replicates[:half]))
