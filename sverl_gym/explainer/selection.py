"""Which features can be dropped: measuring whole sets, because two that are safe alone can be fatal together."""

import itertools
import math
from contextlib import suppress
from dataclasses import replace
from numbers import Real
from typing import NamedTuple, Protocol

import numpy as np

from sverl_gym.conditionals.coding import MOST_MODELLED_COLUMNS
from sverl_gym.errors import InputError
from sverl_gym.explainer.exact import ExactMode
from sverl_gym.explainer.filler_runs import FillerRunner
from sverl_gym.explainer.options import Question
from sverl_gym.explainer.problem import Problem
from sverl_gym.explainer.sampled import SampledMode
from sverl_gym.explainer.spending import LOCAL, SELECTING, default_steps
from sverl_gym.games.performance import PerformanceGame
from sverl_gym.results import CurvePoint, Evaluation, Rejection, Selection
from sverl_gym.results.wording import alike_note
from sverl_gym.run import OutOfTime, current_run
from sverl_gym.shapley import Means, Request, all_coalitions, estimate_means
from sverl_gym.shapley.estimates import mean_and_error, shows_no_error

_MOST_TRIED_IN_FULL = 5
_CANDIDATES_PER_ROUND = 3
_SEARCH_EPISODES = (6, 128)
_CONFIRMING_EPISODES = (32, 4000)
_RISK_EPISODES = (32, 500)
_CONFIDENCE = 1.0
"""A set is confirmed once its mean return clears the target by this many standard errors."""


class Margin(NamedTuple):
    """By how much a set's return clears the target."""

    size: float
    stderr: float
    rounding: float

    @classmethod
    def of(cls, means: Means, index: int, keep: float) -> Margin:
        """The first of the sets is none, and the last all."""
        weights = np.zeros(len(means.mean))
        np.add.at(weights, [index, 0, -1], [1, keep - 1, -keep])
        size, error = weights @ means.mean[:, 0], np.linalg.norm(means.deviations[..., 0] @ weights)
        return cls(float(size), float(error), 1e-9 * float(np.abs(means.mean).max()))

    def clears(self, errors: float) -> bool:
        return self.size >= errors * self.stderr - self.rounding


class Returns(Protocol):
    """Gives the mean return of whole episodes for coalitions."""

    names: tuple[str, ...]
    method: str

    @property
    def varying(self) -> np.ndarray:
        """The features that are worth trying."""

    def rank(self, coalitions: np.ndarray, tries: int) -> np.ndarray:
        """Quick estimates `(c,)` on the same few episodes, of which about `tries` will be asked for in all."""

    def confirm(self, coalitions: np.ndarray) -> Means:
        """Estimates with errors, on episodes that were never used before."""

    def measure(self, coalition: np.ndarray, question: Question) -> tuple[Means, int | None]:
        """One coalition's estimate, to the tolerance, and the number of episodes played."""


class Solved:
    method = "exact"

    def __init__(self, mode: ExactMode) -> None:
        self.names, self._game = mode.problem.features.names, mode.episode_returns
        self.varying = np.ones(len(self.names), bool)

    def rank(self, coalitions: np.ndarray, tries: int) -> np.ndarray:
        return self._game(coalitions)[:, 0]

    def confirm(self, coalitions: np.ndarray) -> Means:
        return Means.of(self._game(coalitions)[None])

    def measure(self, coalition: np.ndarray, question: Question) -> tuple[Means, None]:
        return self.confirm(coalition[None]), None


class Played:
    """`budget` is the env steps for a whole selection, by default a fixed amount of work."""

    method = "sampled"

    def __init__(self, mode: SampledMode, episodes: int | None = None, budget: int | None = None) -> None:
        self.names, self._mode, self._episodes = mode.problem.features.names, mode, episodes
        self._settings = mode.problem.rollout_settings(1.0, None)
        self._game = PerformanceGame(self._settings, mode.fits.episode_samplers, mode.resets, "global")
        self._budget, self._hurried = budget or default_steps(self._settings, SELECTING), budget is not None
        self._confirmations = self._ranked = 0

    @property
    def varying(self) -> np.ndarray:
        return self._mode.fits.varying(None, rollouts=True)

    def rank(self, coalitions: np.ndarray, tries: int) -> np.ndarray:
        game = self._game
        episodes = int(np.clip(0.6 * self._budget / game.typical_cost / tries, *_SEARCH_EPISODES))
        if self._hurried:
            episodes = int(np.clip(0.5 * self._budget / game.typical_cost / tries, 2, self._episodes or episodes))
        episodes = episodes if self._hurried else self._episodes or episodes
        planned = 1.6 * max(tries / 2 - self._ranked, len(coalitions)) * episodes * game.typical_cost
        self._ranked += len(coalitions)
        return self._play(coalitions, episodes, "search", planned).mean(axis=0)

    def episodes(self, coalitions: np.ndarray, fewest: int, most: int) -> np.ndarray:
        """The returns `(episodes, c)` of fresh episodes."""
        count = np.clip(0.05 * self._budget / self._game.typical_cost, fewest, most)
        return self._play(coalitions, int(count), "episodes", 0)

    def _play(self, coalitions: np.ndarray, episodes: int, label: str, planned: float) -> np.ndarray:
        game = self._game
        replicates = int(np.clip(episodes // 4, 2, game.n_replicates))
        each = math.ceil(episodes / replicates)
        rows, streams = np.tile(coalitions, (each, 1)), np.repeat(np.arange(each), len(coalitions))
        requests = [Request(r, rows, streams, self._mode.problem.seed(label, r), math.inf) for r in range(replicates)]
        returns = np.concatenate([np.asarray(outcome.values) for outcome in game.play(requests, planned)])
        return returns.reshape(-1, len(coalitions))

    def confirm(self, coalitions: np.ndarray) -> Means:
        self._confirmations += 1
        each, (fewest, most) = self._game.typical_cost * len(coalitions), _CONFIRMING_EPISODES
        wanted = 4 * self._episodes if self._episodes and not self._hurried else 0.2 * self._budget / each
        budget = each * np.clip(wanted, fewest // 4 if self._hurried else fewest, most)
        return self._means(coalitions, budget, False, 0.004, self._mode.problem.seed("confirm", self._confirmations))

    def measure(self, coalition: np.ndarray, question: Question) -> tuple[Means, int]:
        budget, seed = question.budget or default_steps(self._settings, LOCAL) / 2, self._mode.problem.seed("evaluate")
        means = self._means(coalition[None], budget, question.budget is not None, question.tolerance, seed)
        return means, self._game.played

    def _means(self, coalitions: np.ndarray, budget: float, hard: bool, tolerance: float | None, seed: int) -> Means:
        return estimate_means(
            self._game, coalitions, budget=budget, hard_budget=hard, tolerance=tolerance, scale=None, seed=seed
        )


def evaluate(source: Returns, coalition: np.ndarray, question: Question) -> Evaluation:
    means, episodes = source.measure(coalition, question)
    notes = (alike_note(episodes),) if episodes and shows_no_error(means.stderr, means.mean) else ()
    hidden = _named(source, ~coalition)
    return Evaluation(float(means.mean[0, 0]), float(means.stderr[0, 0]), hidden, episodes, source.method, notes)


def check_keep(keep: float) -> None:
    if isinstance(keep, bool) or not isinstance(keep, Real) or not 0 < keep <= 1:
        raise InputError(
            f"keep must be a share of the gain in return, above 0 and at most 1, such as 0.95; got {keep!r}."
        )


def select(source: Returns, keep: float) -> Selection:
    """Find a good set of each size, then confirm them on fresh episodes from the smallest that seems to do."""
    varying = source.varying
    in_full = varying.sum() <= (10 if source.method == "exact" else _MOST_TRIED_IN_FULL)
    sets = _best_of_all(source, varying) if in_full else _drop_in_turn(source, varying)
    # The search favours sets that were lucky, so the curve and the choice rest on other episodes.
    curve = source.confirm(sets)
    margins = [Margin.of(curve, size, keep) for size in range(len(sets))]
    promising = [size for size, margin in enumerate(margins[:-1]) if margin.clears(-1)]
    rejected = {size: (curve.mean[size, 0], margin.size, margin.stderr) for size, margin in enumerate(margins)}
    for size in [*promising, len(sets) - 1]:
        check = source.confirm(sets[[0, size, -1]])
        if (margin := Margin.of(check, 1, keep)).clears(_CONFIDENCE):
            break
        rejected[size] = check.mean[1, 0], margin.size, margin.stderr
    means, errors = curve.mean[:, 0].copy(), curve.stderr[:, 0]
    means[[0, size, -1]], errors[[0, size, -1]] = check.mean[:, 0], check.stderr[:, 0]
    base, mean, full = check.mean[:, 0].tolist()
    return Selection(
        kept=_named(source, sets[size]),
        hidden=_named(source, ~sets[size]),
        mean=mean,
        stderr=float(check.stderr[1, 0]),
        keep=keep,
        target=base + keep * (full - base),
        base_value=base,
        full_value=full,
        curve=tuple(
            CurvePoint(_named(source, one), float(value), float(error))
            for one, value, error in zip(sets, means, errors, strict=True)
        ),
        rejected=tuple(Rejection(_named(source, ~sets[one]), *rejected[one]) for one in reversed(range(size))),
    )


def with_risks(result: Selection, problem: Problem, source: Returns) -> Selection:
    """The selection with its single episodes, and with what a constant fill earns, as far as there is time."""
    kept = problem.features.coalition(result.hidden)
    with suppress(OutOfTime), current_run().limited(0.7):
        if result.hidden and isinstance(source, Played):
            returns = source.episodes(np.array([kept, np.ones_like(kept)]), *_RISK_EPISODES)
            result = replace(result, returns=returns[:, 0], full_returns=returns[:, 1])
        if result.hidden and problem.layout.n_columns <= MOST_MODELLED_COLUMNS:
            runner = FillerRunner(problem)
            (returns,) = runner.returns([runner.constant(kept)], runner.seeds(runner.count(3e5, 16, 500), "constant"))
            result = replace(result, constant_fill=CurvePoint(result.kept, *mean_and_error(returns)))
    return result


def _best_of_all(source: Returns, varying: np.ndarray) -> np.ndarray:
    """The best set of each size, `(sizes, n)`, from trying them all."""
    coalitions = np.zeros((2 ** varying.sum(), len(varying)), bool)
    coalitions[:, varying] = all_coalitions(int(varying.sum()))
    returns, sizes = source.rank(coalitions, len(coalitions)), coalitions.sum(axis=1)
    return coalitions[[np.where(sizes == size, returns, -np.inf).argmax() for size in range(sizes.max() + 1)]]


def _drop_in_turn(source: Returns, varying: np.ndarray) -> np.ndarray:
    """A good set of each size, by dropping the feature that is missed least, given what is already gone.

    A loss measured earlier is a guide to which features to try now, but a feature is dropped only on a fresh one.
    """
    kept, path = varying.copy(), [varying.copy()]
    tries = int(varying.sum()) * (1 + 2 * _CANDIDATES_PER_ROUND)
    losses, current = np.where(varying, -np.inf, np.inf), source.rank(kept[None], tries)[0]
    while kept.sum() > 1:
        fresh = np.zeros(len(kept), bool)
        while not fresh[best := int(losses.argmin())]:
            stale = np.flatnonzero(kept & ~fresh)
            tried = stale[np.argsort(losses[stale], kind="stable")][: None if len(path) == 1 else _CANDIDATES_PER_ROUND]
            losses[tried] = current - source.rank(kept & ~np.eye(len(kept), dtype=bool)[tried], tries)
            fresh[tried] = True
        current, kept[best], losses[best] = current - losses[best], False, np.inf
        path.append(kept.copy())
    return np.array([np.zeros_like(kept), *reversed(path)])


def _named(source: Returns, marked: np.ndarray) -> tuple[str, ...]:
    return tuple(itertools.compress(source.names, marked))
