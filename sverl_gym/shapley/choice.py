"""Which design samples a game, for each named estimator and for "auto"."""

from sverl_gym.shapley.active import Active
from sverl_gym.shapley.blocks import Blocks, Cycles, Permutations
from sverl_gym.shapley.design import GROUPS, Design
from sverl_gym.shapley.distinct import DistinctRegression
from sverl_gym.shapley.games import has_fixed_cost
from sverl_gym.shapley.ledger import Ledger
from sverl_gym.shapley.regression import Regression
from sverl_gym.shapley.templates import fewest_pairs, make_template

ESTIMATORS = ("auto", "enumerate", "permutation", "template", "regression", "kernel")
MOST_CHEAP_COST = 32
MOST_KERNEL_PLAYERS, MOST_KERNEL_ROWS = 128, 2**16
MOST_STORED_ROWS, MOST_STORED_NUMBERS, UNKNOWN_OUTPUTS = 2**18, 2**23, 256
MOST_CYCLED_STREAMS, MOST_TEMPLATE_PAIRS = 1024, 512


def choose_for_function(ledger: Ledger, budget_given: bool) -> str:
    """A caller who sets a modest budget is taken to have a costly game, which is worth the kernel's seconds."""
    costly = budget_given and ledger.budget <= MOST_KERNEL_ROWS
    return "kernel" if costly and ledger.game.n_players <= MOST_KERNEL_PLAYERS else "regression"


def choose_for_game(ledger: Ledger) -> str:
    """Rollouts cost far more than any fit. A few evaluations a row do not, and a template needs no fit."""
    game, n = ledger.game, ledger.game.n_players
    if not has_fixed_cost(game) or game.typical_cost > MOST_CHEAP_COST:
        return "kernel" if n <= MOST_KERNEL_PLAYERS and not game.noisy else "regression"
    return "template" if ledger.affordable_rows >= GROUPS * 2 * fewest_pairs(n) else "regression"


def make_design(ledger: Ledger, estimator: str, may_stop_early: bool) -> Design:
    """The form of a named estimator that suits the game."""
    game, n, rows = ledger.game, ledger.game.n_players, ledger.affordable_rows
    if estimator == "permutation":
        return Blocks(Permutations(n), game.n_replicates, rows)
    if estimator == "template":
        return _template_design(ledger, may_stop_early)
    storable = min(MOST_STORED_ROWS, MOST_STORED_NUMBERS // max(n, ledger.n_outputs or UNKNOWN_OUTPUTS))
    if not game.noisy and game.n_replicates == 1 and rows <= storable:
        return Active(n, rows, ledger.rng) if estimator == "kernel" else DistinctRegression(n)
    return Regression(n, game.n_replicates, rows)


def _template_design(ledger: Ledger, may_stop_early: bool) -> Design:
    """A larger template has less error for each row, but leaves fewer streams to average over.

    So it is small where the streams differ, and large where they do not or where all of them are played.
    """
    game, n, rows = ledger.game, ledger.game.n_players, ledger.affordable_rows
    useful = max(min((4 if may_stop_early else 16) * n, MOST_TEMPLATE_PAIRS), 2 * n)
    streams = getattr(game, "n_streams", None)
    if streams and game.n_replicates == 1 and not (may_stop_early and streams > MOST_CYCLED_STREAMS):
        turns = Cycles.turns(streams)
        if (affordable := rows // (4 * turns)) >= fewest_pairs(n):
            # Without a tolerance, shrink the template a little so that whole cycles use up the budget.
            pairs = min(affordable, useful) if may_stop_early else affordable // -(-affordable // useful)
            return Cycles(make_template(n, max(pairs, fewest_pairs(n))), streams, ledger.new_seed())
    pairs = 0 if game.noisy else min(rows // (4 * max(game.n_replicates, GROUPS)), useful)
    return Blocks(make_template(n, max(pairs, fewest_pairs(n))), game.n_replicates, rows)
