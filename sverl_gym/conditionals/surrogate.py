"""The supervised surrogate of Frye et al. (2021): a network that gives a conditional mean without sampling."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from sverl_gym.conditionals.coding import Coding, Kinds, check_width
from sverl_gym.conditionals.gaussians import relative_odds
from sverl_gym.conditionals.interface import Visits
from sverl_gym.conditionals.network import Network, masked_inputs
from sverl_gym.conditionals.replicates import fit_replicates, regroup
from sverl_gym.conditionals.storage import Stored
from sverl_gym.features.layout import Columns
from sverl_gym.randomness import derive_seed
from sverl_gym.workers import Workers
lazy from sverl_gym.conditionals.learning import fit_surrogate

_CHUNK_ROWS = 4096
_SECONDS_EACH = 3.0


@dataclass(frozen=True, eq=False)
class Surrogate(Stored, tag="Surrogate"):
    """Predicts `E[f(s') | s_C]` for the one function `f` that it was trained on."""

    coding: Coding
    network: Network
    mean: np.ndarray
    spread: np.ndarray
    probabilities: bool

    def expect(self, rows: np.ndarray, observed: np.ndarray) -> np.ndarray:
        """The mean `(m, k)` of `f` given the observed entries. With none observed, it is the mean of the data."""
        means = np.empty((len(rows), len(self.mean)))
        for start in range(0, len(rows), _CHUNK_ROWS):
            part = slice(start, start + _CHUNK_ROWS)
            means[part] = self.network(masked_inputs(self.coding, rows[part], observed[part]))
        if self.probabilities:
            means = relative_odds(means.T).T.astype(float)
            means /= means.sum(axis=1, keepdims=True)
        else:
            means = self.mean + self.spread * means
        return np.where(observed.any(axis=1, keepdims=True), means, self.mean)


def fit_surrogates(
    visits: list[Visits],
    targets: Callable[[np.ndarray], np.ndarray],
    columns: Columns,
    owner: np.ndarray,
    *,
    probabilities: bool,
    seed: int,
    workers: Workers,
    device: str = "cpu",
) -> list[Surrogate]:
    """Independent surrogates of `targets`, a function from rows to `(m, k)`, on the states of a `Fitted`.

    With `probabilities`, the outputs of a row sum to one. Otherwise a NaN target leaves that state out for that output,
    as q does where an action is illegal.
    """
    check_width("surrogate", len(owner))
    groups = regroup(visits)
    kinds = Kinds.find(columns, Visits.pool(groups).rows)
    fit = partial(fit_surrogate, kinds, owner, targets, probabilities, device)
    return fit_replicates(fit, groups, _SECONDS_EACH, derive_seed(seed, "surrogate"), workers)
