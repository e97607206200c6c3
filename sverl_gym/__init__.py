"""Which observation features does a reinforcement-learning agent depend on? Shapley values of return (SVERL).

Names are imported on first use, so that importing the package costs nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from sverl_gym.errors import EndlessError, InputError, ModelError, RestoreError, SverlError, TooLargeError

if TYPE_CHECKING:
    from sverl_gym import plots
    from sverl_gym.explainer.checking import check
    from sverl_gym.explainer.explainer import Explainer, explain
    from sverl_gym.explainer.wrapper import MaskFeatures
    from sverl_gym.reporting import report
    from sverl_gym.results import CheckReport, EpisodeExplanation, Evaluation, Explanation, Selection, shapley_values
    from sverl_gym.simulator import Recorder, Snapshot, snapshot

__version__ = "0.1.0"

__all__ = [
    "CheckReport",
    "EndlessError",
    "EpisodeExplanation",
    "Evaluation",
    "Explainer",
    "Explanation",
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
    "explain",
    "plots",
    "report",
    "shapley_values",
    "snapshot",
]

_MODULES = {
    "explainer.checking": ("check",),
    "explainer.explainer": ("Explainer", "explain"),
    "explainer.wrapper": ("MaskFeatures",),
    "reporting": ("report",),
    "results": ("CheckReport", "EpisodeExplanation", "Evaluation", "Explanation", "Selection", "shapley_values"),
    "simulator": ("Recorder", "Snapshot", "snapshot"),
}


def __getattr__(name: str) -> Any:
    if name == "plots":
        return import_module("sverl_gym.plots")
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"sverl_gym.{module}"), name)
    raise AttributeError(f"module 'sverl_gym' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
