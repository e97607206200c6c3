"""The exact Shapley values of `LinearAgent` in `LinearControl`, at any number of features.

The occupancy is Gaussian, so a filled-in state is linear in the true one, plus noise. Returns then follow from a
recursion of second moments.
"""

import numpy as np
lazy from scipy.linalg import block_diag

from sverl_envs.linear_control import BLOCK, EFFORT, TIME_LIMIT, Plant, Sensors, block_plant, whole_plant
from sverl_gym.shapley import exact_values


def policy_values(observation: np.ndarray, *, warped: bool = False) -> np.ndarray:
    """Shapley values `(n_features, n_actions)` of the action at an observation (Eq. 8)."""
    blocks = []
    for index, x in enumerate(Sensors(len(observation), warped).invert(observation).reshape(-1, BLOCK)):
        plant = block_plant(index)
        blocks.append(exact_values(-plant.gain @ plant.regressions() @ x))
    return block_diag(*blocks)


def performance_values(
    n_features: int,
    observation: np.ndarray | None = None,
    *,
    warped: bool = False,
    scope: str | int = "global",
    gamma: float = 1.0,
    horizon: int = TIME_LIMIT,
) -> np.ndarray:
    """Shapley values `(n_features,)` of the return from an observation, or on average over the occupancy.

    `scope` is "local" (Eq. 10), "global" (Eq. 12 and 13), or for how many steps features are hidden.
    """
    if observation is None:
        moments = whole_plant(n_features).stationary
    else:
        x = Sensors(n_features, warped).invert(observation)
        moments = np.outer(x, x)
    blind = {"local": 1, "global": horizon}[scope] if isinstance(scope, str) else scope
    tables = [
        _returns(block_plant(at // BLOCK), moments[at : at + BLOCK, at : at + BLOCK], blind, gamma, horizon)
        for at in range(0, n_features, BLOCK)
    ]
    return exact_values(np.stack(tables, axis=1)).T.ravel()


def _returns(plant: Plant, moments: np.ndarray, blind: int, gamma: float, horizon: int) -> np.ndarray:
    """Each coalition's expected return from `E[x x'] = moments`, with features hidden for the first `blind` steps."""
    regressions = plant.regressions()
    total = np.zeros(len(regressions))
    for step in range(horizon):
        regression = regressions if step < blind else np.eye(BLOCK)
        gain = plant.gain @ regression
        scatter = _carry(plant.gain, plant.stationary - regression @ plant.stationary)
        actions = _carry(gain, moments) + scatter
        total -= gamma**step * (np.einsum("...ii", moments) + EFFORT * np.einsum("...ii", actions))
        closed_loop = plant.dynamics - plant.control @ gain
        moments = _carry(closed_loop, moments) + _carry(plant.control, scatter) + plant.noise @ plant.noise.T
    return total


def _carry(matrix: np.ndarray, moments: np.ndarray) -> np.ndarray:
    return matrix @ moments @ matrix.swapaxes(-1, -2)
