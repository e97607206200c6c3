"""Global SVERL-P from the initial states, by playing every coalition. It imports nothing from the library.

Hidden features come from one of the few visited states that are nearest on the observed ones, in standardised units.
With many visited states, that is the definition of the conditional.
"""

from collections.abc import Callable
from math import comb

import numpy as np
from scipy.spatial import KDTree

from benchmarks.classic_control import Task

type Act = Callable[[np.ndarray], np.ndarray]

NEIGHBOURS = 4


def play(task: Task, act: Act, states: np.ndarray) -> np.ndarray:
    """The return of an episode from each of the states."""
    returns, running = np.zeros(len(states)), np.arange(len(states))
    for _ in range(task.limit):
        states, rewards, over = task.step(states, act(task.observe(states)))
        returns[running] += rewards
        states, running = states[~over], running[~over]
        if not len(running):
            break
    return returns


def visit(task: Task, act: Act, count: int, rng: np.random.Generator) -> np.ndarray:
    """The observations of enough whole episodes to hold `count` of them."""
    seen = []

    def watched(observations: np.ndarray) -> np.ndarray:
        seen.append(observations)
        return act(observations)

    while (lacking := count - sum(map(len, seen))) > 0:
        play(task, watched, task.start(max(lacking // task.limit, 100), rng))
    return np.vstack(seen)


def masked(act: Act, visited: np.ndarray, observed: np.ndarray, rng: np.random.Generator) -> Act:
    """The policy of an agent that sees only the `observed` features."""
    if observed.all():
        return act
    if not observed.any():
        return lambda observations: act(visited[rng.integers(len(visited), size=len(observations))])
    spread = visited[:, observed].std(axis=0, dtype=float)
    # States that tie, as they do at a wall or a speed limit, are one point of the tree and are drawn equally often.
    points, group, sizes = np.unique(visited[:, observed], axis=0, return_inverse=True, return_counts=True)
    members, firsts = visited[group.argsort()], sizes.cumsum() - sizes
    # On principal axes the distances are the same, and the tree's boxes fit thin data far better.
    axes = np.linalg.eigh(np.atleast_2d(np.cov(points / spread, rowvar=False)))[1] / spread[:, None]
    tree = KDTree(points @ axes, leafsize=32, balanced_tree=False)

    def act_masked(observations: np.ndarray) -> np.ndarray:
        nearest = tree.query(observations[:, observed] @ axes, NEIGHBOURS)[1]
        ranks = rng.integers(NEIGHBOURS, size=(len(nearest), 1))
        chosen = nearest[np.arange(len(nearest)), (sizes[nearest].cumsum(axis=1) <= ranks).sum(axis=1)]
        return act(np.where(observed, observations, members[firsts[chosen] + rng.integers(sizes[chosen])]))

    return act_masked


def coalition_returns(task: Task, act: Act, n_states: int, episodes: int, seed: int) -> np.ndarray:
    """The mean return of each coalition. Bit `i` of a coalition's index says whether it observes feature `i`."""
    rng = np.random.default_rng(seed)
    visited, starts = visit(task, act, n_states, rng), task.start(episodes, rng)
    bits = 1 << np.arange(visited.shape[1])
    policies = (masked(act, visited, index & bits > 0, rng) for index in range(2 ** len(bits)))
    return np.array([play(task, policy, starts).mean() for policy in policies])


def shapley_values(returns: np.ndarray) -> np.ndarray:
    """The Shapley values of a table from `coalition_returns`."""
    count = len(returns).bit_length() - 1
    values = np.zeros(count)
    for feature in range(count):
        for index in range(len(returns)):
            if not index >> feature & 1:
                gain = returns[index | 1 << feature] - returns[index]
                values[feature] += gain / count / comb(count - 1, index.bit_count())
    return values
