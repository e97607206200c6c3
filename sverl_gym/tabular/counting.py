"""Exact Shapley values past 2**n, for a game that depends only on which of a few states a coalition leaves possible."""

from collections import Counter

import numpy as np

from sverl_gym.errors import TooLargeError
from sverl_gym.shapley import Estimate, Game
from sverl_gym.tabular.model import too_large

MOST_STATES = 5_000
_MOST_SETS = 300_000
_MOST_CELLS = 20_000_000


def count_coalitions(agree: np.ndarray, game: Game, n_outputs: int) -> Estimate:
    """The Shapley values of a game that sees a coalition only through the rows of `agree` `(N, n)` that it fits.

    Let each feature be observed with probability q. A feature's Shapley value is the integral over q of what
    observing it adds on average (Owen's multilinear extension). That is a polynomial of degree below n, which
    Gauss-Legendre quadrature integrates exactly. Its values come from one pass forward through the features, for the
    probability of each set of states left, and one pass back, for what each set is worth.
    """
    agree, n = np.unique(agree, axis=0), agree.shape[1]
    if len(agree) > MOST_STATES:
        raise _too_large(n, f"{len(agree):,} different states to weigh, and the limit is {MOST_STATES:,}")
    # Features that keep the same states act as one, which is observed if any of them is.
    kept = [int.from_bytes(np.packbits(column).tobytes()) for column in agree.T]
    everyone = int.from_bytes(np.packbits(np.ones(len(agree), bool)).tobytes())
    twins = Counter(states for states in kept if states != everyone)
    order = sorted(twins, key=int.bit_count)

    # Sets are numbered as they turn up. `narrowed[g][i]` is what becomes of set i when group g is observed.
    numbers, narrowed = {everyone: 0}, []
    coalitions = np.zeros((1, n), bool)
    for states in order:
        before = len(numbers)
        narrowed.append(np.array([numbers.setdefault(left & states, len(numbers)) for left in list(numbers)]))
        if len(numbers) > (most := min(_MOST_SETS, _MOST_CELLS // max(n_outputs, n))):
            raise _too_large(n, f"over {most:,} different sets of the {len(agree):,} states possible")
        children, parents = np.unique(narrowed[-1], return_index=True)
        coalitions = np.vstack([coalitions, coalitions[parents[children >= before]]])
        coalitions[before:, kept.index(states)] = True

    table = game(np.vstack([coalitions, np.ones(n, bool)]))
    shares = np.zeros((len(order), table.shape[1]))
    nodes, weights = np.polynomial.legendre.leggauss(twins.total() // 2 + 1)
    sizes = np.array([twins[states] for states in order])
    for node, weight in zip(nodes, weights, strict=True):
        hidden = (1 - node) / 2
        gains = _mean_gains(narrowed, hidden**sizes, table[:-1])
        shares += weight / 2 * hidden ** (sizes[:, None] - 1) * gains

    values = np.array([shares[order.index(states)] if states in twins else np.zeros(table.shape[1]) for states in kept])
    return Estimate.exact(values, table[0], table[-1], "counting", len(table))


def _mean_gains(narrowed: list[np.ndarray], hidden: np.ndarray, worth: np.ndarray) -> np.ndarray:
    """What observing each group adds on average, when every other group g is hidden with probability `hidden[g]`."""
    chances: list[np.ndarray] = [np.ones(1)]
    for step, share in zip(narrowed, hidden, strict=True):
        chances.append(np.bincount(step, chances[-1] * (1 - share), len(step)))
        chances[-1][: len(step)] += chances[-2] * share
    gains = np.zeros((len(narrowed), worth.shape[1]))
    for group, step in reversed(list(enumerate(narrowed))):
        change = worth[step] - worth[: len(step)]
        gains[group] = chances[group] @ change
        worth = worth[: len(step)] + (1 - hidden[group]) * change
    return gains


def _too_large(n: int, size: str) -> TooLargeError:
    return too_large(f"the 2**{n} coalitions of {n} features leave {size}", "fewer features by grouping them")
