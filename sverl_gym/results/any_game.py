"""Shapley values of a game that has nothing to do with an agent."""

import time
from collections.abc import Sequence
from numbers import Integral

import numpy as np

from sverl_gym.errors import InputError
from sverl_gym.randomness import resolve_seed
from sverl_gym.results.explanation import Explanation
from sverl_gym.shapley import Game, estimate_function


def shapley_values(
    game: Game,
    n_players: int,
    budget: int | None = None,
    estimator: str = "auto",
    seed: int | None = None,
    *,
    names: Sequence[str] | None = None,
    tolerance: float | None = None,
) -> Explanation:
    """Shapley values of any game.

    `game` maps Booleans `(m, n_players)`, True where a player takes part, to values `(m,)` or `(m, n_outputs)`.
    `budget` is the most coalitions to evaluate. Sampling stops when the standard errors reach `tolerance` as a share
    of the largest value; a budget given alone is spent in full.
    """
    if names is not None and isinstance(n_players, Integral):
        names = [names] if isinstance(names, str) else [str(name) for name in names]
        if not len(names) == len(set(names)) == n_players:
            raise InputError(f"names must hold {n_players} different names, one for each player; got {names}.")
    seed, started, axes = resolve_seed(seed), time.perf_counter(), set()

    def watched(coalitions: np.ndarray) -> np.ndarray:
        values = game(coalitions)
        axes.add(np.ndim(values))
        return values

    estimate = estimate_function(
        watched if callable(game) else game,
        n_players,
        budget=budget,
        estimator=estimator,
        tolerance=tolerance,
        seed=seed,
    )
    return Explanation.from_estimate(
        estimate,
        scalar=axes == {1},
        kind="game",
        feature_names=names or [f"player_{index}" for index in range(n_players)],
        settings={"estimator": estimate.estimator, "seed": seed, "budget": budget, "tolerance": tolerance},
        cost={"evaluations": estimate.evaluations, "seconds": time.perf_counter() - started},
        diagnostics={"converged": estimate.converged, "main_error": "sampling"},
    )
