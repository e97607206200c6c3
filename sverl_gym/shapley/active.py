"""The estimator for costly games without noise: evaluate the coalitions that tell a Gaussian process the most."""

from math import ceil, comb, inf

import numpy as np
lazy from scipy.linalg import solve_triangular

from sverl_gym.shapley.design import Batch, Summary, with_ends
from sverl_gym.shapley.distinct import DistinctRegression, draw_unseen
from sverl_gym.shapley.kernel import Process, fit_settings, kernel_from
from sverl_gym.shapley.strata import fill_evenly

MOST_POINTS, MOST_FITTED, MOST_PICKS = 4096, 400, 512
RANDOM_SHARE, PICK_ROUNDS, CANDIDATES_PER_PICK = 0.4, 2, 4
MOST_CANDIDATES = 1280
EVEN_SHARE, OVERFIT_POINTS = 0.3, 80


class Active:
    """Random pairs first, then coalitions chosen by the process, up to `MOST_POINTS`.

    Any further budget goes on a regression of the process's residuals, so the error keeps falling. A game that the
    first pairs show to be nearly pairwise is left to the regression alone, which is exact for such games.
    """

    name = "kernel"
    unit_rows, groups, stride, relative_cost = 2, 1, 1, 1.0

    def __init__(self, n: int, affordable_rows: int, rng: np.random.Generator) -> None:
        self.n, self._rng, self._regression = n, rng, DistinctRegression(n)
        self.fewest = self._regression.fewest
        # The process takes cubic time, and a large budget suggests a game that is cheap beside it.
        most = MOST_POINTS if affordable_rows <= 2 * MOST_POINTS else MOST_POINTS // 2
        # The regression of residuals needs a few pairs for each feature, or it is better left out.
        self._points = affordable_rows if affordable_rows < most + 4 * self.fewest else most
        self.pilot = max(int(RANDOM_SHARE * self._points / 2), self.fewest)
        self._coalitions, self._values = np.empty((0, n), bool), np.empty(0)
        self._settings: np.ndarray | None = None
        self._process: Process | None = None
        self._stage = "pilot"

    @property
    def largest(self) -> float:
        if self._stage != "pick":
            return inf
        pairs = ceil((self._points // 2 - self.pilot) / PICK_ROUNDS)
        return max(min(pairs, MOST_PICKS // 2, (self._points - len(self._coalitions)) // 2), 1)

    def draw(self, units: int, rng: np.random.Generator) -> Batch:
        if self._stage != "pick":
            return self._regression.draw(units, rng)
        candidates = _candidates(self._fitted(), self._coalitions, 2 * units, rng)
        chosen = _most_telling(self._fitted(), candidates.astype(float), 2 * units)
        return Batch(candidates[chosen], np.zeros(len(chosen), int))

    def absorb(self, group: int, batch: Batch, values: np.ndarray, costs: np.ndarray) -> None:
        if self._stage == "residuals":
            pieces = np.array_split(batch.coalitions.astype(float), len(values) // MOST_PICKS + 1)
            values = values - np.concatenate([self._fitted().predict(piece) for piece in pieces])
        if self._stage != "pick":
            self._regression.absorb(group, batch, values, costs)
        if self._stage in ("pilot", "pick"):
            self._coalitions, self._process = np.concatenate([self._coalitions, batch.coalitions]), None
            self._values = np.concatenate([self._values.reshape(-1, values.shape[1]), values])
        if self._stage == "pick" and len(self._coalitions) + 2 > self._points:
            self._stage, self._regression = "residuals", DistinctRegression(self.n)

    def review(self) -> Summary:
        if self._stage == "pairwise":
            return self._regression.review()
        summary = self._posterior()
        if self._stage == "pilot":
            linear = self._regression.review()
            if 2 * linear.variance <= summary.variance:
                self._stage, self.name = "pairwise", self._regression.name
                return linear
            self._stage = "pick"
        elif self._stage == "residuals" and self._regression.pairs >= 2 * self.fewest:
            return _corrected(summary, self._regression.review())
        return summary

    def _fitted(self) -> Process:
        if self._process is None:
            coalitions, values = self._coalitions.astype(float), self._values - self._values[0]
            some = self._rng.permutation(len(values))[:MOST_FITTED]
            self._settings = fit_settings(coalitions[some], values[some] / (np.abs(values).max() or 1), self._settings)
            self._process = Process(kernel_from(self._settings), coalitions, self._values)
        return self._process

    def _posterior(self) -> Summary:
        """The posterior mean. Its errors come from leave-one-out residuals, so they follow the game, not the prior."""
        process, m = self._fitted(), len(self._values)
        covariance = process.shapley_covariance(process.coalitions)
        solver, precision = covariance @ process.precision, process.precision.diagonal()
        # Leaving points out one at a time overstates the error, by a factor that the process knows.
        unexplained = max(process.shapley_variance() - np.vdot(solver, covariance), 0)
        factor = unexplained / np.sum(solver**2 / precision)
        # The settings were fitted to the same points, and may have written off a weak feature. A margin, set by
        # measured coverage, allows for the first. For the second, part of each influence goes to random features.
        factor *= 1.05 + (OVERFIT_POINTS + 2 * self.n) / m
        spread = np.hstack([np.sqrt(1 - EVEN_SHARE) * solver, np.sqrt(EVEN_SHARE) * self._rng.permuted(solver, axis=0)])
        residuals = np.sqrt(factor) * process.weights / precision[:, None]
        sizes = self._coalitions.sum(axis=1)
        point = with_ends(solver @ process.targets, self._values[[sizes.argmin(), sizes.argmax()]])
        return Summary.from_rows(point, spread, np.vstack([residuals, residuals]), m)


def _corrected(posterior: Summary, residual: Summary) -> Summary:
    """Weigh the posterior mean against the unbiased estimate that adds its residuals' Shapley values to it."""
    share = posterior.variance / (posterior.variance + residual.variance or 1)
    point = with_ends(posterior.point[:-2] + share * residual.point[:-2], posterior.point[-2:])
    return Summary.of(point, np.concatenate([(1 - share) * posterior.deviations, share * residual.deviations]))


def _candidates(process: Process, played: np.ndarray, picks: int, rng: np.random.Generator) -> np.ndarray:
    """Unplayed coalitions: complements of played ones, and random ones from the sizes that vary and matter most."""
    n, seen = played.shape[1], {coalition.tobytes() for coalition in played}
    sizes = np.arange(1, n)
    room = np.array([comb(n, size) for size in sizes], float) - np.bincount(played.sum(axis=1))[1:n]
    amplitude = np.exp(process.kernel.log_amplitude(np.outer(sizes / n, np.ones(n))))
    shares = (amplitude / amplitude.max() + 0.1) / np.sqrt(sizes * (n - sizes))
    counts = np.concatenate([[0], fill_evenly(min(CANDIDATES_PER_PICK * picks, MOST_CANDIDATES), shares, room)])
    fresh = draw_unseen(n, counts, seen, rng, paired=False)
    complements = ~rng.permutation(played)
    unseen = np.array([coalition.tobytes() not in seen for coalition in complements])
    return np.concatenate([fresh, complements[unseen][:picks]])


def _most_telling(process: Process, candidates: np.ndarray, picks: int) -> np.ndarray:
    """Pick, one at a time, the candidate that removes most variance from the Shapley values, given those before."""
    known = process.coalitions
    explained, credited = (
        solve_triangular(process.factor, across.T, lower=True, check_finite=False)
        for across in (process.covariance(candidates, known), process.shapley_covariance(known))
    )
    covariance = process.own_covariance(candidates) - explained.T @ explained
    reach = process.shapley_covariance(candidates) - credited.T @ explained
    variance, factor, chosen = covariance.diagonal().copy(), np.empty((picks, len(candidates))), np.empty(picks, int)
    for step in range(picks):
        gains = np.einsum("nc,nc->c", reach, reach) / variance
        gains[chosen[:step]] = -1
        chosen[step] = best = gains.argmax()
        factor[step] = (covariance[best] - factor[:step, best] @ factor[:step]) / np.sqrt(variance[best])
        reach -= np.outer(reach[:, best] / np.sqrt(variance[best]), factor[step])
        variance -= factor[step] ** 2
        variance[best] = inf
    return chosen
