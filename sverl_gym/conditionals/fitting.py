"""From a choice of conditional to its fitted replicates: how many states to collect, and in how many sets."""

import math
from functools import partial

import numpy as np

from sverl_gym.conditionals.choice import Candidate, ConditionalSelector
from sverl_gym.conditionals.coding import check_width
from sverl_gym.conditionals.fitted import Fitted
from sverl_gym.conditionals.interface import Conditional, Source, Trainable, Visits
from sverl_gym.conditionals.mixture import STATES_FOR_EM
from sverl_gym.conditionals.replicates import fit_replicates, regroup
from sverl_gym.conditionals.retracing import retracing_pays
from sverl_gym.conditionals.scoring import HeldOutScorer
from sverl_gym.errors import InputError
from sverl_gym.randomness import derive_seed
from sverl_gym.workers import Workers, one_thread

NAMES = ("auto", "empirical", "mixture", "neighbours", "vae", "surrogate", "marginal")

_REPLICATES = 16
_FEWEST_REPLICATES = 4
_FEWEST_STATES_EACH = 250
_FIRST_STATES_EACH = 2000
_VAE_STATES_EACH = 4000
_MOST_STATE_NUMBERS = 2**27
_RARELY_UNMATCHED = 0.001
_ENOUGH_EPISODES = 16_000
"""So many give each state's share of the visits to about 1%."""


def check_choice(choice: object) -> None:
    """Refuse anything but the name of a built-in conditional or an object with `fit` and `sample`."""
    if not (choice in NAMES if isinstance(choice, str) else isinstance(choice, Trainable)) or isinstance(choice, type):
        raise InputError(
            f"conditional must be one of {', '.join(map(repr, NAMES))}, or an object with the methods fit(rows) and "
            f"sample(rows, observed, rng); got {choice!r}."
        )


def fit_conditional(
    choice: str | Conditional,
    source: Source,
    *,
    n_states: int | None = None,
    seed: int,
    workers: Workers,
    device: str = "cpu",
) -> Fitted:
    """Collect visited states and fit independent replicates of a conditional on them.

    `n_states` is the total over the replicates. Without it, a first collection shows what kind of states they are,
    and so how many are needed. "surrogate" gets the sampler that "auto" would.
    """
    check_choice(choice)
    if choice in ("mixture", "vae", "surrogate"):
        check_width(choice, len(source.owner))

    def fit(visits: list[Visits], selector: ConditionalSelector) -> Fitted:
        with one_thread():
            candidate, reason = _choose(choice, selector)
        visits = _assign(candidate, visits)
        replicates = fit_replicates(candidate.fit, visits, candidate.fit_seconds, seed, workers)
        scorer = partial(HeldOutScorer, source, n_states=sum(map(len, visits)), seed=derive_seed(seed, "retracing"))
        with one_thread():
            retraces = retracing_pays(replicates, visits, scorer)
        return Fitted(candidate.name, selector.scores, reason, visits, replicates, candidate.cost, retraces)

    def make_selector(visits: list[Visits]) -> ConditionalSelector:
        with one_thread():
            return ConditionalSelector(source, visits, derive_seed(seed, "choice"), device)

    if source.logged is not None:
        return fit([source.logged], make_selector([source.logged]))
    assert source.collect is not None
    most = min(source.most_states, _MOST_STATE_NUMBERS // len(source.owner))
    count = int(np.clip(max(most, n_states or 0) // _FEWEST_STATES_EACH, _FEWEST_REPLICATES, _REPLICATES))
    most_each = max(most // count, 1)
    first = _VAE_STATES_EACH if choice == "vae" else _FIRST_STATES_EACH
    each = math.ceil(n_states / count) if n_states else min(first, most_each)
    visits = source.collect(count, each)
    selector = make_selector(visits)
    if n_states or each == most_each or choice == "vae":
        return fit(visits, selector)
    wanted = min(_states_wanted(choice, selector, visits), most_each)
    if wanted < 1.5 * np.mean([len(part) for part in visits]):
        return fit(visits, selector)
    visits = source.collect(count, int(wanted))
    return fit(visits, make_selector(visits))


def _states_wanted(choice: str | Conditional, selector: ConditionalSelector, visits: list[Visits]) -> float:
    """For each replicate."""
    each, auto = np.mean([len(part) for part in visits]), choice in ("auto", "surrogate")
    for_episodes = each * _ENOUGH_EPISODES / sum(part.n_episodes for part in visits)
    if (auto or choice == "empirical") and selector.countable:
        return max(
            for_episodes, 2 * each * selector.unmatched / _RARELY_UNMATCHED * (selector.unmatched > _RARELY_UNMATCHED)
        )
    if choice == "mixture" or (auto and selector.modelled):
        return STATES_FOR_EM
    return each if auto or choice == "neighbours" else min(for_episodes, STATES_FOR_EM)


def _choose(choice: str | Conditional, selector: ConditionalSelector) -> tuple[Candidate, str]:
    if choice in ("auto", "surrogate"):
        return selector.auto()
    candidate = selector.custom(choice) if isinstance(choice, Trainable) else getattr(selector, str(choice))()
    return candidate, "It was asked for."


def _assign(candidate: Candidate, visits: list[Visits]) -> list[Visits]:
    """The states for each replicate. Logged states need several replicates only if the seed changes the fit."""
    if candidate.name == "vae":
        return regroup(visits)
    return visits * _REPLICATES if len(visits) == 1 and candidate.seeded else visits
