"""Games with known Shapley values, in the shapes that the library meets. They record what they are asked."""

from math import inf

import numpy as np
from scipy.special import expit, ndtr

from sverl_gym.shapley import Outcome, all_coalitions, exact_values


def truth(game, n):
    """Shapley values, v(none) and v(all), stacked `(n + 2, k)`."""
    table = game(all_coalitions(n)).reshape(2**n, -1)
    return np.concatenate([exact_values(table), table[[0, -1]]])


def stacked(estimate):
    """An estimate's numbers and standard errors, laid out as `truth`."""
    return (
        np.vstack([estimate.values, estimate.base, estimate.full]),
        np.vstack([estimate.stderr, estimate.base_stderr, estimate.full_stderr]),
    )


def network(n, k=1, seed=0):
    """A small random ReLU network of the coalition, in which some features matter far more than others."""
    rng = np.random.default_rng(seed)
    inner, bias = rng.normal(size=(n, 8)) * rng.lognormal(-1, 0.7, (n, 1)), rng.normal(size=8) / 2
    outer = rng.normal(size=(8, k))
    return lambda coalitions: np.maximum((coalitions - 0.4) @ inner + bias, 0) @ outer


class Recording:
    noisy, typical_cost, max_cost = True, 1.0, 1.0

    def __init__(self, n_players, n_replicates):
        self.n_players, self.n_replicates = n_players, n_replicates
        self.rounds, self.spent, self.rows, self.largest = 0, 0.0, 0, 0

    def play(self, requests, planned=0):
        self.rounds += 1
        return [self._answer(request) for request in requests]

    def _answer(self, request):
        values, costs = self.evaluate(request, np.random.default_rng(request.seed))
        if costs.sum() > request.allowance:
            values, costs = None, costs * (request.allowance / costs.sum()) * (1 - 1e-12)
        self.spent += costs.sum()
        self.rows += len(costs)
        self.largest = max(self.largest, len(costs))
        return Outcome(values, costs)


class Rollouts(Recording):
    """An agent that lasts 200 steps if it sees enough, else about 20. Start states and fits both move its return."""

    typical_cost, max_cost = 100.0, inf

    def __init__(self, n, n_replicates=16, seed=0, fit_error=0.3, start_spread=50.0):
        super().__init__(n, n_replicates)
        weights = np.random.default_rng(n).lognormal(0, 1, n)
        self.weights, self.fit_error, self.start_spread = weights / weights.sum(), fit_error, start_spread
        self.fits = fit_error * np.random.default_rng(seed).normal(size=n_replicates)

    def skill(self, coalitions):
        return 10 * (coalitions @ self.weights - 0.6)

    def mean(self, coalitions):
        return 20 + 180 * ndtr(self.skill(coalitions) / np.hypot(1, self.fit_error))

    def evaluate(self, request, rng):
        starts = self.start_spread * rng.normal(size=request.streams.max() + 1)[request.streams]
        luck = rng.normal(size=len(starts)) + self.fits[request.replicate]
        steps = np.where(self.skill(request.coalitions) > luck, 200.0, rng.integers(5, 36, len(starts)))
        return (steps + starts)[:, None], steps


class Marginal(Recording):
    """A policy at one state, with hidden features taken from a background row, one for each stream."""

    def __init__(self, n, k=2, background=40, finite=False):
        super().__init__(n, 1)
        rng = np.random.default_rng(n)
        self.state, self.background = rng.normal(size=n), rng.normal(size=(background, n))
        self.inner, self.outer = rng.normal(size=(n, 6)) * 2 / np.sqrt(n), rng.normal(size=(6, k))
        self.n_streams = background if finite else None

    def policy(self, coalitions, fills):
        return expit(np.where(coalitions, self.state, fills) @ self.inner) @ self.outer

    def mean(self, coalitions):
        return np.mean([self.policy(coalitions, fill) for fill in self.background], axis=0)

    def evaluate(self, request, rng):
        fills = rng.permutation(self.background)[request.streams % len(self.background)]
        return self.policy(request.coalitions, fills), np.ones(len(fills))


class Fits(Recording):
    """No noise, but each replicate adds its own small linear error to `mean`."""

    noisy = False

    def __init__(self, n, n_replicates=16, seed=0):
        super().__init__(n, n_replicates)
        self.mean = network(n, 2)
        self.errors = 0.05 * np.random.default_rng(seed).normal(size=(n_replicates, n + 1, 2))

    def evaluate(self, request, rng):
        error = self.errors[request.replicate]
        values = self.mean(request.coalitions) + request.coalitions @ error[1:] + error[0]
        return values, np.ones(len(values))
