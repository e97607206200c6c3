"""What the library returns: frozen results that print in plain words, plot, convert and save."""

from sverl_gym.results.amortised import Amortised
from sverl_gym.results.answers import CheckReport, Evaluation
from sverl_gym.results.any_game import shapley_values
from sverl_gym.results.base import Result
from sverl_gym.results.comparison import Comparison
from sverl_gym.results.effects import Effects, Pair
from sverl_gym.results.episode import EpisodeExplanation
from sverl_gym.results.explanation import Explanation
from sverl_gym.results.filler import Filler
from sverl_gym.results.mistakes import Mistake, Outcome
from sverl_gym.results.selection import CurvePoint, Rejection, Selection

__all__ = [
    "Amortised",
    "CheckReport",
    "Comparison",
    "CurvePoint",
    "Effects",
    "EpisodeExplanation",
    "Evaluation",
    "Explanation",
    "Filler",
    "Mistake",
    "Outcome",
    "Pair",
    "Rejection",
    "Result",
    "Selection",
    "shapley_values",
]
