"""The values of chosen coalitions, and what features do alone and in pairs."""

from dataclasses import dataclass

import numpy as np

from sverl_gym.errors import InputError
from sverl_gym.shapley.blocks import Block, Listed
from sverl_gym.shapley.estimates import Effects, Means, standard_error
from sverl_gym.shapley.exact import all_coalitions, exact_interactions
from sverl_gym.shapley.games import ReplicatedGame
from sverl_gym.shapley.ledger import Ledger
from sverl_gym.shapley.rounds import Goal, average, can_enumerate

PAIRS_PER_SIZE = 4


def estimate_means(
    game: ReplicatedGame,
    coalitions: np.ndarray,
    *,
    budget: float,
    hard_budget: bool,
    tolerance: float | None,
    scale: float | None,
    seed: int,
) -> Means:
    """The values of `coalitions` `(c, n)`, all played on the same streams so that their differences are sharp."""
    coalitions = np.asarray(coalitions)
    if coalitions.dtype != bool or coalitions.shape[1:] != (game.n_players,) or not len(coalitions):
        raise InputError(
            f"coalitions must be Booleans of shape (c, {game.n_players}); got {coalitions.dtype} {coalitions.shape}."
        )
    ledger = Ledger(game, budget, hard_budget, seed)
    summary = average(ledger, Listed(coalitions, lambda table: table), Goal(tolerance, scale))
    return Means(summary.point, summary.deviations, ledger.spent)


def estimate_effects(
    game: ReplicatedGame,
    *,
    budget: float,
    hard_budget: bool,
    tolerance: float | None,
    scale: float | None,
    seed: int,
) -> Effects:
    """The loss from hiding each feature alone, the gain from seeing it alone, and pairs' interactions."""
    n, ledger = game.n_players, Ledger(game, budget, hard_budget, seed)
    block: Block
    if can_enumerate(ledger) or 2**n <= 2 * _SampledInteractions(n).rows:
        block = Listed(all_coalitions(n), _all_effects)
    else:
        block = _SampledInteractions(n)
    summary = average(ledger, block, Goal(tolerance, scale))
    (loss, gain, pairs), (loss_error, gain_error, pairs_error) = (
        np.split(array, [n, 2 * n]) for array in (summary.point[:-1], standard_error(summary.deviations)[:-1])
    )
    shape = (n, n, summary.point.shape[1])
    matrix, matrix_error = pairs.reshape(shape), pairs_error.reshape(shape)
    return Effects(loss, loss_error, gain, gain_error, matrix, matrix_error, ledger.spent)


def _border(n: int) -> np.ndarray:
    """None, each feature alone, all, and all but each feature."""
    small = np.eye(n + 1, n, -1, dtype=bool)
    return np.concatenate([small, ~small])


def _alone(table: np.ndarray) -> np.ndarray:
    """Losses, gains and v(all) - v(none), from the values `(..., 2n + 2, k)` of the border."""
    small, large = np.split(table, 2, axis=-2)
    none, full = small[..., :1, :], large[..., :1, :]
    return np.concatenate([full - large[..., 1:, :], small[..., 1:, :] - none, full - none], axis=-2)


def _with_interactions(alone: np.ndarray, interactions: np.ndarray) -> np.ndarray:
    flat = interactions.reshape(*alone.shape[:-2], -1, alone.shape[-1])
    return np.concatenate([alone[..., :-1, :], flat, alone[..., -1:, :]], axis=-2)


def _all_effects(table: np.ndarray) -> np.ndarray:
    n = len(table).bit_length() - 1
    return _with_interactions(_alone(table[_border(n) @ 2 ** np.arange(n)]), exact_interactions(table))


@dataclass(frozen=True)
class _SampledInteractions:
    """The border, and a few random complementary pairs of each other size.

    The interaction index depends only on v(S) + v(complement), in which the features' own effects cancel. Its
    weights sum to zero within a size, so centring each size's values removes the stream's level without bias.
    """

    n: int
    name: str = "interaction"

    @property
    def sizes(self) -> np.ndarray:
        return np.arange(2, self.n // 2 + 1).repeat(PAIRS_PER_SIZE)

    @property
    def rows(self) -> int:
        return 2 * (self.n + 1 + len(self.sizes))

    def draw(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        inner = rng.permuted(np.tile(np.arange(self.n) < self.sizes[:, None], (count, 1, 1)), axis=2)
        return np.concatenate([np.tile(_border(self.n), (count, 1, 1)), inner, ~inner], axis=1), inner

    def estimates(self, draws: np.ndarray, values: np.ndarray) -> np.ndarray:
        n, sizes, (count, _, k) = self.n, self.sizes[:, None], values.shape
        alone = _alone(values[:, : 2 * n + 2])
        even = values[:, 2 * n + 2 :].reshape(count, 2, -1, PAIRS_PER_SIZE, k).sum(axis=1)
        even = (even - even.mean(axis=2, keepdims=True)).reshape(count, -1, k)
        even *= np.where(2 * sizes == n, 0.5, 1.0) * n / (PAIRS_PER_SIZE - 1)
        # The weight of a coalition that holds both features of a pair, one of them, or neither.
        both, one, neither = 1 / (sizes * (sizes - 1)), -1 / (sizes * (n - sizes)), 1 / ((n - sizes) * (n - sizes - 1))
        members = draws.swapaxes(1, 2).astype(float)
        together = np.einsum("cip,cjp,cpk->cijk", members, members, even * (both - 2 * one + neither), optimize=True)
        singles = members @ (even * (one - neither))
        # On the border, the same weights come to sums of each feature's gain less its loss.
        excess = alone[:, n : 2 * n] - alone[:, :n]
        singles += (excess.sum(axis=1, keepdims=True) / 2 - excess) / ((n - 1) * (n - 2)) - excess / (n - 1)
        interactions = together + singles[:, :, None] + singles[:, None]
        interactions[:, np.arange(n), np.arange(n)] = 0
        return _with_interactions(alone, interactions)
