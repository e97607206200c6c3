"""Conditionals: models of `p(s' | s_C)`, the visited states that agree with the observed features."""

from sverl_gym.conditionals.empirical import Empirical, Marginal
from sverl_gym.conditionals.ensemble import Assigned, Ensemble
from sverl_gym.conditionals.fitted import Fitted
from sverl_gym.conditionals.fitting import check_choice, fit_conditional
from sverl_gym.conditionals.interface import Conditional, Source, Trainable, Visits
from sverl_gym.conditionals.surrogate import Surrogate, fit_surrogates

__all__ = [
    "Assigned",
    "Conditional",
    "Empirical",
    "Ensemble",
    "Fitted",
    "Marginal",
    "Source",
    "Surrogate",
    "Trainable",
    "Visits",
    "check_choice",
    "fit_conditional",
    "fit_surrogates",
]
