"""Expected returns and visits in a Markov chain. A return that diverges is NaN."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import sparse
lazy from scipy.sparse.csgraph import connected_components, dijkstra
lazy from scipy.sparse.linalg import splu

from sverl_gym.equations import MOST_EXPECTED_STEPS
from sverl_gym.errors import EndlessError, TooLargeError

MOST_SWEEPS = 100_000
_MOST_SWEEP_WORK = 1e10
_TRIAL_SWEEPS = 50
_ROUNDING = 1e-12


@dataclass(frozen=True)
class Chain:
    moves: sparse.csr_array
    """`(Z, Z)`. What a row lacks of 1 is the probability that the episode ends."""
    rewards: np.ndarray
    """`(Z,)`, or `(Z, c)` for several kinds of reward at once."""

    def returns(self, gamma: float, horizon: int | None, final: np.ndarray | None = None) -> np.ndarray:
        """The return from each state, shaped like `rewards`. `final` is what a state is worth at the horizon."""
        moves = self.moves * gamma
        moves.eliminate_zeros()
        totals, settled = _accumulate(moves, self.rewards, _TRIAL_SWEEPS if horizon is None else horizon, final)
        if settled or horizon is not None:
            return totals
        # Once in a closed class the chain stays for ever: that is worth nothing if it pays nothing, or else diverges.
        rewards = self.rewards.reshape(len(totals), -1)
        closed = _closed_states(moves)
        diverges = _reaching(moves, closed & (np.abs(rewards) > _ROUNDING).any(1))
        rest = np.flatnonzero(~closed & ~diverges)
        totals = np.zeros(rewards.shape)
        solution = _solve(moves[rest][:, rest], np.column_stack([rewards[rest], np.ones(len(rest))]))
        totals[rest] = solution[:, :-1]
        diverges[rest] = ~(np.abs(solution[:, -1]) < MOST_EXPECTED_STEPS)
        totals[diverges] = np.nan
        return totals.reshape(self.rewards.shape)

    def visits(self, start: np.ndarray, time_limit: int | None) -> np.ndarray:
        """The expected number of decisions in each state in an episode. `start` must be able to reach them all."""
        counts, settled = _accumulate(self.moves.T, start, time_limit or _TRIAL_SWEEPS)
        if settled or time_limit:
            return counts
        if not _closed_states(self.moves).any():
            counts = _solve(self.moves.T, start)
            if np.abs(counts).sum() < MOST_EXPECTED_STEPS:
                return counts
        raise EndlessError(
            "Some of the agent's episodes never end, so it has no occupancy. Give the env a time limit, with "
            "gym.make(..., max_episode_steps=...) or gymnasium.wrappers.TimeLimit."
        )


def sweeps(count: int, moves: sparse.sparray) -> Iterator[int]:
    """`range(count)` for a loop that multiplies by `moves`, with a refusal if it runs for too long."""
    most = int(min(MOST_SWEEPS, _MOST_SWEEP_WORK / (moves.nnz + 1)))
    yield from range(min(count, most))
    if count > most:
        raise TooLargeError(
            f"A horizon or time limit of {count:,} steps is too long to solve step by step: {most:,} were not enough "
            "for the answer to settle. Use a shorter one, or gamma below 1 with none."
        )


def _accumulate(
    moves: sparse.sparray, gains: np.ndarray, steps: int, totals: np.ndarray | None = None
) -> tuple[np.ndarray, bool]:
    """Apply `x -> gains + moves @ x` `steps` times. Also tells whether more steps would change nothing."""
    totals = np.zeros(gains.shape) if totals is None else totals
    for _ in sweeps(steps, moves):
        before, totals = totals, gains + moves @ totals
        if np.array_equal(before, totals):
            return totals, True
    return totals, False


def _solve(moves: sparse.sparray, gains: np.ndarray) -> np.ndarray:
    """The solution of `x = gains + moves @ x`."""
    if not len(gains):
        return gains
    # The nudge keeps a loop that rounding has closed from being singular. Its huge number of steps then gives it away.
    identity = sparse.eye_array(len(gains)) * (1 + 2 * np.finfo(float).eps)
    return splu(_for_c_routines(identity - moves).tocsc()).solve(gains)


def _closed_states(moves: sparse.csr_array) -> np.ndarray:
    """Whether each state lies in a class that the chain can neither leave nor end in."""
    count, labels = connected_components(_for_c_routines(moves), connection="strong")
    sources, targets = (labels[ends] for ends in moves.nonzero())
    leaks = np.zeros(count, bool)
    leaks[sources[sources != targets]] = True
    leaks[labels[moves.sum(1) < 1 - _ROUNDING]] = True
    return ~leaks[labels]


def _reaching(moves: sparse.csr_array, targets: np.ndarray) -> np.ndarray:
    """Whether each state has a path to one of the targets."""
    if not targets.any():
        return targets
    return np.isfinite(dijkstra(_for_c_routines(moves.T), indices=np.flatnonzero(targets), min_only=True))


def _for_c_routines(matrix: sparse.sparray) -> sparse.csr_array:
    """SciPy's graph search and factorisation want 32-bit indices and no repeated entries."""
    entries = matrix.tocoo(copy=True)
    entries.sum_duplicates()
    return sparse.csr_array((entries.data, (entries.row.astype(np.int32), entries.col.astype(np.int32))), matrix.shape)
