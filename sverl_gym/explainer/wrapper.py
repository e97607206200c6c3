"""`MaskFeatures`, the wrapper that hides features from an agent in the caller's own env."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from sverl_gym.arrays import thin
from sverl_gym.conditionals import Conditional, Source, Visits, fit_conditional
from sverl_gym.errors import InputError
from sverl_gym.explainer.explainer import Explainer, Hidden
from sverl_gym.features import Features, find_features, find_layout, read_states
from sverl_gym.randomness import derive_seed, resolve_seed
from sverl_gym.rollouts.masking import FilledIn
from sverl_gym.run import Run
from sverl_gym.workers import Workers

_JUDGED_COLUMNS = 64


class MaskFeatures(FilledIn):
    """Shows, at each step, a freshly drawn state that agrees with the true one on the features that are not hidden.

    The true observation is in `info["true_observation"]`. Action masks are those of the true state.

    Args:
        hidden: names or indices of the features to hide.
        agent: the agent whose visited states the fill-in is drawn from.
        states: logged observations to draw from, in place of the agent or beside it.
        options: those of `Explainer`, such as `conditional`, `features` and `seed`.
    """

    def __init__(self, env: gym.Env, hidden: Hidden, agent: Any = None, *, states: Any = None, **options: Any) -> None:
        if not isinstance(env, gym.Env):
            raise InputError(
                f"MaskFeatures wraps a gymnasium.Env, not a {type(env).__name__}. For a VecEnv, use "
                "Explainer(agent, env).masked_env(hidden)."
            )
        if agent is None and states is None:
            raise InputError("MaskFeatures fills hidden features in from visited states. Pass agent=, or states=.")
        features = find_features(env, find_layout(env), options.get("features"))
        features.coalition(hidden)
        if agent is None:
            seed, samplers = _fit_on_states(features, states, **options)
        else:
            explainer = Explainer(agent, env, states=states, **options)
            with explainer._problem.running(explainer._problem.options.max_seconds):
                seed, samplers, features = explainer.seed, explainer._samplers(), explainer._problem.features
        super().__init__(
            env,
            features,
            hidden,
            samplers,
            derive_seed(seed, "fill-in"),
            with_masks=agent is not None and explainer._problem.has_masks,
        )


def _fit_on_states(
    grouping: Features,
    states: Any,
    *,
    conditional: Any = "auto",
    features: Any = None,
    seed: int | None = None,
    n_jobs: int | None = None,
    max_seconds: float | None = None,
    progress: bool = True,
    device: str = "cpu",
) -> tuple[int, Sequence[Conditional]]:
    """With no policy to judge it by, a conditional is judged by how well it restores the observation itself."""
    rows, seed = read_states(grouping.layout, grouping, states), resolve_seed(seed)
    judged = thin(np.arange(rows.shape[1]), _JUDGED_COLUMNS)
    spread = rows[:, judged].std(axis=0, dtype=float)
    source = Source(
        columns=grouping.layout.columns,
        owner=grouping.owner,
        outputs=lambda drawn: drawn[:, judged] / np.where(spread > 0, spread, 1),
        collect=None,
        most_states=0,
        logged=Visits(rows, np.zeros(len(rows), np.int64)),
    )
    with Run(max_seconds, progress).active():
        return seed, fit_conditional(conditional, source, seed=seed, workers=Workers(n_jobs), device=device).replicates
