"""The entry points: choose an estimator for a game and a budget, and run it."""

from numbers import Integral

import numpy as np

from sverl_gym.errors import InputError, TooLargeError
from sverl_gym.shapley.blocks import Block, Listed, random_places
from sverl_gym.shapley.choice import ESTIMATORS, choose_for_function, choose_for_game, make_design
from sverl_gym.shapley.design import Batch
from sverl_gym.shapley.estimates import Estimate, standard_error
from sverl_gym.shapley.exact import MOST_ENUMERATED_PLAYERS, all_coalitions, exact_values
from sverl_gym.shapley.games import Game, ReplicatedGame, as_replicated
from sverl_gym.shapley.ledger import Ledger
from sverl_gym.shapley.rounds import Goal, average, can_enumerate, sample
from sverl_gym.shapley.templates import fewest_pairs, make_template

DEFAULT_BUDGET = 2**18
DEFAULT_TOLERANCE = 0.01
MOST_PLAYERS = 1024
FIRST_PROBES, MOST_PROBES = 3, 32


def estimate(
    game: ReplicatedGame,
    *,
    estimator: str = "auto",
    budget: float,
    hard_budget: bool,
    tolerance: float | None,
    scale: float | None,
    seed: int,
    patience: float = 1.0,
) -> Estimate:
    """Shapley values of the mean of a game's replicates.

    Args:
        budget: the most to spend, in the units of the game's costs.
        hard_budget: if False, rounds are planned to fit the budget on average and are never cut short.
        tolerance: stop at this standard error, as a share of the largest value. None spends the whole budget.
        scale: the output's usual size, a twentieth of which stands in for the largest value if that is smaller.
            None takes it from the game's values.
        patience: the share of the budget at which to give up, if no value stands out from its error.
    """
    check_players(game.n_players, estimator)
    ledger, goal = Ledger(game, budget, hard_budget, seed), Goal(tolerance, scale, game.n_players, patience)
    return _estimate(ledger, choose_for_game(ledger) if estimator == "auto" else estimator, goal)


def estimate_function(
    game: Game,
    n_players: int,
    *,
    budget: float | None = None,
    estimator: str = "auto",
    tolerance: float | None = None,
    seed: int,
) -> Estimate:
    """Shapley values of a plain game, with at most `budget` evaluations.

    A few coalitions are evaluated twice, to see whether the game is noisy. A budget with no room for that beside
    the `2**n_players` coalitions takes the game to be free of noise. With only a budget, all of it is spent.
    Without one, sampling stops at the tolerance (`DEFAULT_TOLERANCE` if None) or at `DEFAULT_BUDGET`.
    """
    if not callable(game):
        raise InputError(f"game must be a function from Booleans (m, n_players) to values; got {type(game).__name__}.")
    check_players(n_players, estimator)
    n, budget_given = int(n_players), budget is not None
    if budget is None:
        tolerance = DEFAULT_TOLERANCE if tolerance is None else tolerance
        budget = (
            max(DEFAULT_BUDGET, 2 ** min(n, MOST_ENUMERATED_PLAYERS) if estimator == "enumerate" else 0)
            + 2 * MOST_PROBES
        )
    ledger, goal = Ledger(as_replicated(game, n), budget, True, seed), Goal(tolerance, None, n)
    ledger.game = as_replicated(game, n, _is_noisy(ledger, enumerating=estimator != "permutation"))
    return _estimate(ledger, choose_for_function(ledger, budget_given) if estimator == "auto" else estimator, goal)


def smallest_block(n_players: int) -> Block:
    """A few coalitions whose values give an unbiased estimate of the Shapley values, v(none) and v(all)."""
    if n_players < 2:
        return Listed(all_coalitions(n_players), _values_and_ends)
    return make_template(n_players, min(max(fewest_pairs(n_players), 3 * n_players - 9), 2 ** (n_players - 1)))


def check_players(n_players: int, estimator: str) -> None:
    if isinstance(n_players, bool) or not isinstance(n_players, Integral) or n_players < 0:
        raise InputError(f"n_players must be a whole number from 0 up; got {n_players!r}.")
    if n_players > MOST_PLAYERS:
        raise TooLargeError(f"{n_players:,} features are past the limit of {MOST_PLAYERS:,}. Group the features.")
    if estimator not in ESTIMATORS:
        raise InputError(f"estimator must be one of {', '.join(map(repr, ESTIMATORS))}; got {estimator!r}.")


def _is_noisy(ledger: Ledger, enumerating: bool) -> bool:
    """Evaluate a few coalitions twice and, if they agree, a few more."""
    n, rows = ledger.game.n_players, ledger.affordable_rows
    spare = rows - 2**n if enumerating and can_enumerate(ledger) else min(max(rows // 32, 2 * FIRST_PROBES), rows)
    sizes = np.resize([n // 2, 0, n, n // 4, n - n // 4], min(spare // 2, MOST_PROBES))
    probes = random_places(len(sizes), n, ledger.rng) < sizes[:, None]
    for part in filter(len, np.split(probes, [FIRST_PROBES])):
        first, second = (
            np.asarray(outcome.values) for outcome in ledger.play(2 * [(0, Batch(part, np.arange(len(part))))])
        )
        if not np.allclose(first, second, rtol=1e-12, atol=0):
            return True
    return False


def _estimate(ledger: Ledger, estimator: str, goal: Goal) -> Estimate:
    game, n = ledger.game, ledger.game.n_players
    if estimator == "enumerate" or n < 2 or (estimator != "permutation" and can_enumerate(ledger)):
        name, summary = "enumerate", average(ledger, Listed(all_coalitions(n), _values_and_ends), goal)
    else:
        design = make_design(ledger, estimator, may_stop_early=goal.tolerance is not None)
        summary, name = sample(ledger, design, goal), design.name
    stderr = standard_error(summary.deviations[:, :n])
    return Estimate(
        values=summary.point[:n],
        base=summary.point[n],
        full=summary.point[n + 1],
        deviations=summary.deviations,
        sampling_stderr=np.minimum(summary.sampling[:n], stderr) if game.n_replicates > 1 else stderr,
        estimator=name,
        evaluations=ledger.evaluations,
        cost=ledger.spent,
        converged=bool(goal.is_met(summary, ledger.spread)),
    )


def _values_and_ends(table: np.ndarray) -> np.ndarray:
    return np.concatenate([exact_values(table), table[[0, -1]]])
