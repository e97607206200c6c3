"""What the library returns: frozen results that print in plain words, plot, convert and save."""

from sverl_gym.results.amortised import Amortised
from sverl_gym.results.answers import CheckReport, CurvePoint, Evaluation, Selection
from sverl_gym.results.any_game import shapley_values
from sverl_gym.results.base import Result
from sverl_gym.results.effects import Effects, Pair
from sverl_gym.results.episode import EpisodeExplanation
from sverl_gym.results.explanation import Explanation
from sverl_gym.results.mistakes import Mistake, Outcome

__all__ = [
    "Amortised",
    "CheckReport",
    "CurvePoint",
    "Effects",
    "EpisodeExplanation",
    "Evaluation",
    "Explanation",
    "Mistake",
    "Outcome",
    "Pair",
    "Result",
    "Selection",
    "shapley_values",
]
