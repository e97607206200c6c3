"""Scoring conditionals without knowing the truth, by the masked policy that they give at held-out states."""

from collections.abc import Callable, Sequence

import numpy as np

from sverl_gym.conditionals.empirical import Empirical
from sverl_gym.conditionals.interface import Conditional, Source, random_masks

_MOST_SCORINGS = 8
_DRAWS = 4
_ROWS_PER_MASK = 8
_CHUNK_NUMBERS = 2**22


class HeldOutScorer:
    """Held-out states, each with a random coalition. Every conditional meets the same ones, on the same random numbers.

    They are so few that scoring all the candidates evaluates the policy at most once for every two of `n_states`.
    """

    def __init__(self, source: Source, held_out: np.ndarray, n_states: int, seed: int) -> None:
        count = int(np.clip(n_states // 2 // (1 + _MOST_SCORINGS * _DRAWS), _ROWS_PER_MASK, 4096))
        self.rows, self.observed = random_queries(held_out, source.owner, count, seed)
        self._outputs, self._seed = source.outputs, seed
        self._truth = np.asarray(source.outputs(self.rows), float)
        self._variance = self._truth.var(axis=0).sum() or 1.0

    def errors(self, conditional: Conditional) -> np.ndarray:
        """The squared gap between policy and masked policy at each state, as a share of the policy's variance.

        Its mean is the conditional's own squared error plus a constant, so it ranks conditionals but certifies none.
        """
        return self._errors(self._draw(conditional, _DRAWS))

    def errors_between(self, replicates: Sequence[Conditional]) -> np.ndarray:
        """`errors` for the average of many replicates, from one draw of each of these."""
        return self._errors(np.hstack([self._draw(one, 1, place) for place, one in enumerate(replicates)]))

    def errors_of_means(self, expect: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> np.ndarray:
        """`errors` for a model that gives the masked policy itself, from rows and their masks."""
        return np.square(expect(self.rows, self.observed) - self._truth).sum(axis=1) / self._variance

    def _errors(self, outputs: np.ndarray) -> np.ndarray:
        """From the outputs `(m, draws, k)`, less the variance that so few draws leave in their mean."""
        noise = outputs.var(axis=1, ddof=1).sum(axis=1) / outputs.shape[1]
        return (np.square(outputs.mean(axis=1) - self._truth).sum(axis=1) - noise) / self._variance

    def _draw(self, conditional: Conditional, draws: int, stream: int = 0) -> np.ndarray:
        rows, observed = self.rows, self.observed
        if isinstance(conditional, Empirical):
            # Its last resort returns the true state, which would score perfectly. Have it guess blindly instead.
            observed = observed & ~conditional.unmatched(rows, observed)[:, None]
        rng = np.random.default_rng(self._seed + stream)
        step = max(_CHUNK_NUMBERS // (draws * rows.shape[1]), 1)
        parts = (
            conditional.sample(rows[at : at + step].repeat(draws, 0), observed[at : at + step].repeat(draws, 0), rng)
            for at in range(0, len(rows), step)
        )
        return np.vstack([self._outputs(part) for part in parts], dtype=float).reshape(len(rows), draws, -1)


def random_queries(states: np.ndarray, owner: np.ndarray, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Some of the states, and the columns observed in each. A mixture pays for each new mask, so states share them."""
    rng = np.random.default_rng(seed)
    masks = random_masks(owner, max(count // _ROWS_PER_MASK, 64), rng)
    return states[rng.integers(len(states), size=count)], masks[np.arange(count) * len(masks) // count]


def clearly_lower(errors: np.ndarray, rival: np.ndarray) -> bool:
    """Whether `errors` beats `rival`, at the same states, by more than two standard errors."""
    gains = rival - errors
    return bool(gains.mean() > 2 * gains.std() / np.sqrt(len(gains)))
