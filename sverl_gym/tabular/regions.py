"""The part of a model that a question needs, as arrays."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from sverl_gym.tabular.chains import Chain
from sverl_gym.tabular.model import ENDED, Model, too_large

MOST_STATES = 150_000
MOST_PAIRS = 1_000_000


@dataclass(frozen=True)
class Region:
    """Z states of a model, and P pairs of a state and an action, ordered by state. Each state has at least one pair."""

    states: np.ndarray
    """`(Z,)`: the model's numbers. The states that the region was explored from come first."""
    origins: np.ndarray
    """`(P,)`: the place in `states` of each pair's state."""
    actions: np.ndarray
    rewards: np.ndarray
    """`(P,)`: the expected reward."""
    moves: sparse.csr_array
    """`(P, Z)`: the probability of each next state. What a row lacks of 1 ends the episode or leaves the region."""

    @cached_property
    def bounds(self) -> np.ndarray:
        """`(Z + 1,)`: the pairs of state i are `bounds[i]` up to `bounds[i + 1]`."""
        return np.searchsorted(self.origins, np.arange(len(self.states) + 1))

    def sum_by_state(self, values: np.ndarray) -> np.ndarray:
        """From `(..., P)` to `(..., Z)`."""
        return np.add.reduceat(values, self.bounds[:-1], axis=-1)

    def max_by_state(self, values: np.ndarray) -> np.ndarray:
        return np.maximum.reduceat(values, self.bounds[:-1])

    def by_action(self, values: np.ndarray, count: int, n_actions: int) -> np.ndarray:
        """From `(P,)` to `(count, A)` for the first `count` states, with 0 for actions outside the region."""
        table, pairs = np.zeros((count, n_actions)), slice(self.bounds[count])
        table[self.origins[pairs], self.actions[pairs]] = values[pairs]
        return table

    def chain(self, probs: np.ndarray) -> Chain:
        """The Markov chains of m policies `(m, P)`, side by side as one chain of m * Z states."""
        copies, size, moves = np.arange(len(probs))[:, None], len(self.states), self.moves
        data = np.repeat(probs, np.diff(moves.indptr), axis=1) * moves.data
        first = np.append(moves.indptr[self.bounds[:-1]] + copies * moves.nnz, data.size)
        matrix = sparse.csr_array(
            (data.ravel(), (moves.indices + copies * size).ravel(), first), shape=(len(probs) * size,) * 2
        )
        matrix.eliminate_zeros()
        return Chain(matrix, self.sum_by_state(probs * self.rewards).ravel())


def explore(
    model: Model,
    starts: np.ndarray,
    choose: Callable[[np.ndarray], np.ndarray] | None = None,
    *,
    steps: int | None = None,
    most_states: int = MOST_STATES,
    most_pairs: int = MOST_PAIRS,
) -> Region:
    """The states in which the first `steps` decisions after the distinct `starts` can fall.

    `choose` maps states `(m,)` to the actions to follow, `(m, A)` Booleans; by default all the legal ones. The
    limits are tested as soon as states are found, long before they are expanded, so a huge model is refused early.
    """
    choose = choose or (lambda states: model.masks[states])
    places = np.full(len(model) + 1, -1)
    found: list[np.ndarray] = []
    n_states = n_pairs = 0

    def admit(states: np.ndarray) -> np.ndarray:
        nonlocal n_states, n_pairs
        rows, actions = np.nonzero(choose(states))
        places[states] = n_states + np.arange(len(states))
        found.append(states)
        n_states, n_pairs = n_states + len(states), n_pairs + len(rows)
        if n_states > most_states or n_pairs > most_pairs:
            raise too_large(
                f"it needs at least {n_states:,} states and {n_pairs:,} of their actions, and the limits for this "
                f"question are {most_states:,} and {most_pairs:,}"
            )
        return np.stack([states[rows], actions])

    pairs, outcomes, counts = [], [], []
    waiting, step, done = [admit(starts)], 1, 0
    while waiting:
        level, waiting = np.hstack(waiting), []
        while level.size:
            batch, level = np.hsplit(level, [1000 + done // 4])
            reached, sizes = model.outcomes(*batch)
            pairs.append(batch)
            outcomes.append(reached)
            counts.append(sizes)
            done += len(sizes)
            if len(places) <= len(model):
                places = np.append(places, np.full(len(model), -1))
            new = reached["state"][(reached["state"] != ENDED) & (places[reached["state"]] < 0)]
            if len(new) and step != steps:
                # In order of appearance, so that the region does not depend on what the model was asked before.
                waiting.append(admit(new[np.sort(np.unique(new, return_index=True)[1])]))
        step += 1

    (states, actions), reached, sizes = np.hstack(pairs), np.concatenate(outcomes), np.concatenate(counts)
    first = np.append(0, sizes.cumsum())
    targets = places[reached["state"]]  # ENDED reads the spare place at the end
    inside = targets >= 0
    moves = sparse.csr_array(
        (reached["probability"][inside], targets[inside], np.append(0, inside.cumsum())[first]), (n_pairs, n_states)
    )
    rewards = np.add.reduceat(reached["probability"] * reached["reward"], first[:-1])
    return Region(np.concatenate(found), places[states], actions, rewards, moves)
