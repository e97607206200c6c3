"""Linear control: a continuous domain whose Shapley values are known in closed form."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import gymnasium as gym
import numpy as np
lazy from scipy.linalg import block_diag, solve_discrete_are, solve_discrete_lyapunov

from sverl_gym.shapley import all_coalitions

BLOCK = 4
"""Features per block. Blocks neither touch nor tell about each other, so their values can be solved one by one."""
EFFORT = 0.2
"""The cost of a unit of squared action, beside a cost of one for each squared coordinate."""
TIME_LIMIT = 20

_ACTIONS_PER_BLOCK = 2
_MOST_FEATURES = 256


@dataclass(frozen=True)
class Plant:
    """`x' = dynamics @ x + control @ u + noise @ e` with `e` standard normal, and its regulator `u = -gain @ x`."""

    dynamics: np.ndarray
    control: np.ndarray
    noise: np.ndarray
    gain: np.ndarray
    stationary: np.ndarray
    """The covariance of `x` under the regulator."""

    def regressions(self) -> np.ndarray:
        """For each coalition, the matrix that takes `x` to the mean of the stationary states that agree with it."""
        seen = all_coalitions(len(self.stationary))
        both = seen[:, :, None] & seen[:, None, :]
        return self.stationary @ (np.linalg.inv(np.where(both, self.stationary, np.eye(seen.shape[1]))) * both)


@cache
def block_plant(index: int) -> Plant:
    """The block at this place. It stays stable whatever is hidden, so no coalition's cost grows exponentially."""
    rng = np.random.default_rng(index)
    while True:
        plant = _random_plant(rng)
        if np.abs(np.linalg.eigvals(plant.dynamics - plant.control @ plant.gain @ plant.regressions())).max() < 0.95:
            return plant


def _random_plant(rng: np.random.Generator) -> Plant:
    """A damped random rotation under correlated noise, with its optimal regulator."""
    dynamics = 0.85 * np.linalg.qr(rng.standard_normal((BLOCK, BLOCK)))[0]
    control = rng.standard_normal((BLOCK, _ACTIONS_PER_BLOCK)) * rng.permutation([1, 0.7, 0.4, 0.2])[:, None]
    noise = 0.3 * np.eye(BLOCK) + 0.3 * rng.standard_normal((BLOCK, BLOCK))
    effort = EFFORT * np.eye(_ACTIONS_PER_BLOCK)
    cost = solve_discrete_are(dynamics, control, np.eye(BLOCK), effort)
    gain = np.linalg.solve(effort + control.T @ cost @ control, control.T @ cost @ dynamics)
    return Plant(dynamics, control, noise, gain, solve_discrete_lyapunov(dynamics - control @ gain, noise @ noise.T))


@cache
def whole_plant(n_features: int) -> Plant:
    """The first blocks, side by side."""
    if n_features not in range(BLOCK, _MOST_FEATURES + 1, BLOCK):
        raise ValueError(f"n_features must be a multiple of {BLOCK} up to {_MOST_FEATURES}; got {n_features!r}.")
    blocks = [vars(block_plant(index)).values() for index in range(n_features // BLOCK)]
    return Plant(*(block_diag(*parts) for parts in zip(*blocks, strict=True)))


class Sensors:
    """Shows `x` as it is, or each coordinate through its own monotone warp, which changes no Shapley value.

    The warps are sinh-arcsinh curves. They skew a reading, and make its tails anything from light to cubic.
    """

    def __init__(self, n_features: int, warped: bool) -> None:
        self._warped = warped
        self._spread = np.sqrt(np.diag(whole_plant(n_features).stationary))
        self._tail = np.resize([2.0, 0.5, 1.5, 3.0, 1.0], n_features)
        self._skew = np.resize([0.5, -0.5, 1.0], n_features)

    def read(self, x: np.ndarray) -> np.ndarray:
        shown = np.sinh(self._tail * np.arcsinh(x / self._spread) + self._skew) if self._warped else x
        return shown.astype(np.float32)

    def invert(self, observation: Any) -> np.ndarray:
        shown = np.array(observation, float)
        return self._spread * np.sinh((np.arcsinh(shown) - self._skew) / self._tail) if self._warped else shown


class LinearControl(gym.Env[np.ndarray, np.ndarray]):
    """Keep `x` near zero at a quadratic cost. Episodes start in the regulator's stationary Gaussian, and stay in it."""

    def __init__(self, n_features: int = 4, warped: bool = False) -> None:
        self.plant, self.sensors = whole_plant(n_features), Sensors(n_features, warped)
        self.feature_names = [f"x{index}" for index in range(n_features)]
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (n_features,), np.float32)
        self.action_space = gym.spaces.Box(-np.inf, np.inf, (len(self.plant.gain),), np.float32)
        self._start = np.linalg.cholesky(self.plant.stationary)
        self._step = np.hstack([self.plant.dynamics, self.plant.control, self.plant.noise])
        self._x = np.zeros(n_features)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._x = self._start @ self.np_random.standard_normal(len(self._x))
        return self.sensors.read(self._x), {}

    def start_from(self, observation: np.ndarray) -> None:
        self._x = self.sensors.invert(observation)

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        x = self._x
        cost = float(x.dot(x)) + EFFORT * float(np.dot(action, action))
        self._x = self._step.dot(np.concatenate([x, action, self.np_random.standard_normal(len(x))]))
        return self.sensors.read(self._x), -cost, False, False, {}


class LinearAgent:
    """The optimal regulator for `LinearControl` with the same arguments."""

    def __init__(self, n_features: int = 4, warped: bool = False) -> None:
        self._gain, self._sensors = whole_plant(n_features).gain, Sensors(n_features, warped)

    def predict(
        self, observation: np.ndarray, state: Any = None, episode_start: Any = None, deterministic: bool = True
    ) -> tuple[np.ndarray, None]:
        """The action for one observation or a batch, as in Stable-Baselines3."""
        return (-self._sensors.invert(observation) @ self._gain.T).astype(np.float32), None
