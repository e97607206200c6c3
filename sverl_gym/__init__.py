"""Which observation features does a reinforcement-learning agent depend on? Shapley values of return (SVERL).

Names are imported on first use, so that importing the package costs nothing.
"""

from sverl_gym.errors import EndlessError, InputError, ModelError, RestoreError, SverlError, TooLargeError
lazy import sverl_gym.plots as plots
lazy from sverl_gym.explainer.callback import ExplainCallback
lazy from sverl_gym.explainer.checking import check
lazy from sverl_gym.explainer.comparing import compare
lazy from sverl_gym.explainer.explainer import Explainer, explain
lazy from sverl_gym.explainer.wrapper import MaskFeatures
lazy from sverl_gym.loading import load
lazy from sverl_gym.reporting import report
lazy from sverl_gym.results import (
    Amortised,
    CheckReport,
    Comparison,
    EpisodeExplanation,
    Evaluation,
    Explanation,
    Filler,
    Selection,
    shapley_values,
)
lazy from sverl_gym.simulator import Recorder, Snapshot, snapshot

__version__ = "0.1.0"

__all__ = [
    "Amortised",
    "CheckReport",
    "Comparison",
    "EndlessError",
    "EpisodeExplanation",
    "Evaluation",
    "ExplainCallback",
    "Explainer",
    "Explanation",
    "Filler",
    "InputError",
    "MaskFeatures",
    "ModelError",
    "Recorder",
    "RestoreError",
    "Selection",
    "Snapshot",
    "SverlError",
    "TooLargeError",
    "check",
    "compare",
    "explain",
    "load",
    "plots",
    "report",
    "shapley_values",
    "snapshot",
]
