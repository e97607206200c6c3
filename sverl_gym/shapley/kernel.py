"""A Gaussian process over coalitions whose Shapley values have a closed form.

Two coalitions are alike if they differ in few features, and in unimportant ones. The variance may rise and fall with
the share of importance that a coalition observes: a masked agent's behaviour varies most where the state is only
partly known. Each section of the kernel is a sum of products over the features, and the Shapley values of a product
are the integral of its gradient along the cube's diagonal, which Gauss-Legendre quadrature gives.
"""

from dataclasses import dataclass
from functools import cached_property
from math import ceil, sqrt

import numpy as np
from numpy.polynomial import hermite, legendre
lazy from scipy.linalg import cho_solve, cholesky
lazy from scipy.linalg.lapack import dpotri
lazy from scipy.optimize import minimize

TREND_VARIANCE, TREND_DEGREE = 30.0, 3
ROUGH_VARIANCE, ROUGH_RATE, JITTER = 0.03, 4.0, 1e-6
IMPORTANCE_SPREAD = 0.35
WAVES = 16
FIT_STEPS = 20


@dataclass(frozen=True)
class Kernel:
    """`k(S, T) = a(S) a(T) exp(-sum of rates over the features in just one)`, on coalitions as floats.

    `log a = tilt * t - bump * t**2`, where `t + 1/2` is the coalition's share of the rates.
    """

    rates: np.ndarray
    tilt: float = 0.0
    bump: float = 0.0

    def __call__(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        exponent = (first * (2 * self.rates)) @ second.T
        exponent += (self.log_amplitude(first) - first @ self.rates)[:, None]
        exponent += self.log_amplitude(second) - second @ self.rates
        return np.exp(exponent, out=exponent)

    def position(self, coalitions: np.ndarray) -> np.ndarray:
        return coalitions @ self.rates / self.rates.sum() - 0.5

    def log_amplitude(self, coalitions: np.ndarray) -> np.ndarray:
        position = self.position(coalitions)
        return self.tilt * position - self.bump * position**2

    def shapley(self, centres: np.ndarray) -> np.ndarray:
        """Centred Shapley values `(n, m)` of the games `k(., centre)`."""
        # The waves come in conjugate pairs, so the real part of one half is enough.
        weights, chance, seen, hidden = (array[: len(array) // 2] for array in self._nodes)
        decay = np.exp(-self.rates)
        inside, outside = chance * seen + (1 - chance) * hidden * decay, chance * seen * decay + (1 - chance) * hidden
        products = np.exp(centres @ np.log(inside / outside).T + np.log(outside).sum(axis=1)) * 2 * weights
        slopes = products @ ((seen - hidden * decay) / inside), products @ ((seen * decay - hidden) / outside)
        values = np.where(centres > 0, *slopes).real.T * np.exp(self.log_amplitude(centres))
        return values - values.mean(axis=0)

    def shapley_variance(self) -> float:
        """The summed prior variance of the centred Shapley values."""
        weights, chance, seen, hidden = self._nodes
        n, decay, total = len(self.rates), np.exp(-self.rates), 0.0
        on, off = chance * seen, (1 - chance) * hidden
        for node in range(len(weights) // 2):
            factors = on[node] * (on + decay * off) + off[node] * (off + decay * on)
            slopes = seen[node] * (seen - decay * hidden) + hidden[node] * (hidden - decay * seen)
            total += 2 * (weights[node] * weights @ (factors.prod(axis=1) * (slopes / factors).sum(axis=1))).real
        ends, signs = np.array([np.zeros(n), np.ones(n)]), np.array([-1, 1])
        return float(total - signs @ self(ends, ends) @ signs / n)

    @cached_property
    def _nodes(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Quadrature over the diagonal and over waves that sum to the bump.

        Each node has a weight, a chance of observing, and each feature's factor of the amplitude if seen or hidden.
        """
        n = len(self.rates)
        points, spans = legendre.leggauss(min(n // 2 + 1, ceil(3 * sqrt(n))))
        frequencies, strengths = hermite.hermgauss(WAVES if self.bump else 2)
        slopes = np.outer(self.tilt + 2j * sqrt(self.bump) * frequencies, self.rates / self.rates.sum())
        seen = np.exp(slopes / 2).repeat(len(points), axis=0)
        weights = np.outer(strengths / strengths.sum(), spans / 2).ravel()
        return weights, np.tile((points + 1) / 2, len(strengths))[:, None], seen, 1 / seen


class Process:
    """The process given `values` `(m, k)` at distinct `coalitions`.

    Beside the kernel it has a smooth trend in size, which earns every feature the same, and a little roughness in all
    features alike, in case the kernel's settings are wrong.
    """

    def __init__(self, kernel: Kernel, coalitions: np.ndarray, values: np.ndarray) -> None:
        self.kernel, self.coalitions = kernel, coalitions
        self.level = float(np.exp(2 * kernel.log_amplitude(coalitions)).mean())
        self._rough = Kernel(np.full_like(kernel.rates, ROUGH_RATE / len(kernel.rates)))
        self._trend_fit = np.linalg.lstsq(_trend(coalitions), values, rcond=None)[0]
        self.targets = values - _trend(coalitions) @ self._trend_fit
        self.factor = cholesky(self.own_covariance(coalitions).T, lower=True, overwrite_a=True, check_finite=False)
        self.weights = cho_solve((self.factor, True), self.targets, check_finite=False)

    @cached_property
    def precision(self) -> np.ndarray:
        lower, _ = dpotri(self.factor, lower=True)
        precision = lower + lower.T
        precision[np.diag_indices_from(lower)] /= 2
        return precision

    def covariance(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        covariance = self.kernel(first, second)
        covariance += ROUGH_VARIANCE * self.level * self._rough(first, second)
        covariance += TREND_VARIANCE * self.level * _trend(first) @ _trend(second).T
        return covariance

    def own_covariance(self, coalitions: np.ndarray) -> np.ndarray:
        covariance = self.covariance(coalitions, coalitions)
        covariance[np.diag_indices_from(covariance)] += JITTER * self.level
        return covariance

    def predict(self, coalitions: np.ndarray) -> np.ndarray:
        """The posterior mean, `(m, k)`."""
        return self.covariance(coalitions, self.coalitions) @ self.weights + _trend(coalitions) @ self._trend_fit

    def shapley_covariance(self, coalitions: np.ndarray) -> np.ndarray:
        """The prior covariance `(n, m)` of the centred Shapley values with each coalition's value."""
        return self.kernel.shapley(coalitions) + ROUGH_VARIANCE * self.level * self._rough.shapley(coalitions)

    def shapley_variance(self) -> float:
        """The summed prior variance of the centred Shapley values."""
        return self.kernel.shapley_variance() + ROUGH_VARIANCE * self.level * self._rough.shapley_variance()


def _trend(coalitions: np.ndarray) -> np.ndarray:
    return legendre.legvander(2 * coalitions.mean(axis=1) - 1, TREND_DEGREE)


def kernel_from(settings: np.ndarray) -> Kernel:
    """From the log of the common rate, then the tilt, the bump and each feature's importance, all standardised."""
    return Kernel(np.exp(settings[0]) * (1 + IMPORTANCE_SPREAD * settings[3:]) ** 2, 4 * settings[1], 8 * settings[2])


def fit_settings(coalitions: np.ndarray, values: np.ndarray, start: np.ndarray | None) -> np.ndarray:
    """The most probable settings for `kernel_from`. All but the first have standard normal priors."""
    n = coalitions.shape[1]
    start = np.concatenate([[np.log(2 / n)], np.zeros(n + 2)]) if start is None else start
    bounds = [(np.log(0.02 / n), np.log(16 / n)), (-2.5, 2.5), (0, 2)] + [(-0.99 / IMPORTANCE_SPREAD, 8)] * n
    options = {"maxfun": FIT_STEPS, "maxiter": FIT_STEPS}
    return minimize(_misfit, start, (coalitions, values), "L-BFGS-B", jac=True, bounds=bounds, options=options).x


def _misfit(settings: np.ndarray, coalitions: np.ndarray, values: np.ndarray) -> tuple[float, np.ndarray]:
    """Minus the log posterior of the settings, with the overall variance at its best, and the gradient."""
    kernel, m = kernel_from(settings), len(coalitions)
    process = Process(kernel, coalitions, values)
    variance = np.vdot(process.targets, process.weights) / m + 1e-300
    smooth = kernel(coalitions, coalitions)
    pull = (process.weights @ process.weights.T / variance - process.precision) * smooth
    by_row = pull.sum(axis=1)
    # The trend and the roughness scale with the amplitudes, so raising them all alike changes nothing.
    by_amplitude = by_row - by_row.sum() * smooth.diagonal() / smooth.trace()
    position = kernel.position(coalitions)
    by_rate = np.sum(pull @ coalitions * coalitions, axis=0) - by_row @ coalitions
    by_rate += (by_amplitude * (kernel.tilt - 2 * kernel.bump * position)) @ (
        (coalitions - 0.5 - position[:, None]) / kernel.rates.sum()
    )
    by_importance = by_rate * kernel.rates * 2 * IMPORTANCE_SPREAD / (1 + IMPORTANCE_SPREAD * settings[3:])
    shared = [by_rate @ kernel.rates, 4 * by_amplitude @ position, -8 * by_amplitude @ position**2]
    prior = np.concatenate([[0], settings[1:]])
    misfit = (m * np.log(variance) + prior @ prior) / 2 + np.log(process.factor.diagonal()).sum()
    return misfit, prior - np.concatenate([shared, by_importance])
