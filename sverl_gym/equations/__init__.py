"""The SVERL formulas that exact and sampled mode share. Equation numbers are those of Beechey et al. (2023)."""

from sverl_gym.equations.conditioning import Candidates, agreement, conditional_means, restrict_to_legal
from sverl_gym.equations.renewal import (
    MOST_EXPECTED_STEPS,
    Excursions,
    expectation,
    local_returns,
    require_finite,
    unlimited_returns,
)

__all__ = [
    "MOST_EXPECTED_STEPS",
    "Candidates",
    "Excursions",
    "agreement",
    "conditional_means",
    "expectation",
    "local_returns",
    "require_finite",
    "restrict_to_legal",
    "unlimited_returns",
]
