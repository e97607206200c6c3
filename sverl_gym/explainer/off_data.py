"""How often the masked agent stood outside the fitted states, and how often none of them agreed with it."""

import numpy as np

from sverl_gym.conditionals import Empirical, Fitted
from sverl_gym.conditionals.interface import random_masks
from sverl_gym.features import Features
from sverl_gym.rollouts.acting import View
from sverl_gym.rollouts.masking import with_masks

_COALITIONS_TRIED = 256


def in_rollouts(fitted: Fitted, rows: np.ndarray, observed: np.ndarray) -> dict[str, float]:
    """The shares over states `(m, D)` that carry their action masks, each with the columns that were observed in it."""
    masks, model = [(0, 0), (0, rows.shape[1] - observed.shape[1])], fitted.replicates[0]
    if not isinstance(model, Empirical):
        return {"outside_share": float(fitted.outside(rows).mean())}
    seen = {"outside_share": np.ones_like(observed), "unmatched_share": observed}
    return {name: float(model.unmatched(rows, np.pad(columns, masks)).mean()) for name, columns in seen.items()}


def at_states(fitted: Fitted, features: Features, view: View) -> dict[str, float]:
    """The shares over the explained states, and over coalitions as Shapley values weigh them."""
    if fitted.name == "marginal":
        return {}
    rows = with_masks(view.rows, view.legal)
    count = max(_COALITIONS_TRIED, len(rows)) if fitted.name == "empirical" else len(rows)
    observed = random_masks(features.owner, count, np.random.default_rng(0))
    return in_rollouts(fitted, rows[np.arange(count) % len(rows)], observed)
