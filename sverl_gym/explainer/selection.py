"""Which features can be dropped: measuring whole sets, because two that are safe alone can be fatal together."""

import itertools
import math
from collections.abc import Callable
from numbers import Real
from typing import Protocol

import numpy as np

from sverl_gym.errors import InputError
from sverl_gym.explainer.exact import ExactMode
from sverl_gym.explainer.options import Question
from sverl_gym.explainer.sampled import SampledMode
from sverl_gym.explainer.spending import GLOBAL_MICROSECONDS, LOCAL_MICROSECONDS
from sverl_gym.games.performance import PerformanceGame
from sverl_gym.results import CurvePoint, Evaluation, Selection
from sverl_gym.shapley import Means, Request, all_coalitions, estimate_means
from sverl_gym.workers import ProgressBar

_MOST_TRIED_IN_FULL = 5
_CANDIDATES_PER_ROUND = 3
_SEARCH_EPISODES = (6, 128)
_CONFIRMING_EPISODES = (32, 4000)
_CONFIDENCE = 1.0
"""A set is confirmed once its mean return clears the target by this many standard errors."""


class Judge(Protocol):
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


class ExactJudge:
    method = "exact"

    def __init__(self, mode: ExactMode) -> None:
        self.names, self._game = mode.problem.features.names, mode.episode_returns
        self.varying = np.ones(len(self.names), bool)

    def rank(self, coalitions: np.ndarray, tries: int) -> np.ndarray:
        return self._game(coalitions)[:, 0]

    def confirm(self, coalitions: np.ndarray) -> Means:
        return Means(self._game(coalitions), np.zeros((0, len(coalitions), 1)), 0.0)

    def measure(self, coalition: np.ndarray, question: Question) -> tuple[Means, None]:
        return self.confirm(coalition[None]), None


class SampledJudge:
    method = "sampled"

    def __init__(self, mode: SampledMode, episodes: int | None) -> None:
        self.names, self._mode, self._episodes = mode.problem.features.names, mode, episodes
        self._game = PerformanceGame(
            mode.fits.arena(1.0, None), mode.fits.samplers, mode.overall_starts("initial"), "global"
        )
        self._confirmations = 0

    @property
    def varying(self) -> np.ndarray:
        return self._mode.fits.varying(None, rollouts=True)

    def rank(self, coalitions: np.ndarray, tries: int) -> np.ndarray:
        game = self._game
        affordable = 0.6 * GLOBAL_MICROSECONDS / game.step_cost / game.typical_cost / tries
        episodes = self._episodes or int(np.clip(affordable, *_SEARCH_EPISODES))
        replicates = int(np.clip(episodes // 4, 2, game.n_replicates))
        each = math.ceil(episodes / replicates)
        rows, streams = np.tile(coalitions, (each, 1)), np.repeat(np.arange(each), len(coalitions))
        requests = [
            Request(r, rows, streams, self._mode.problem.seed("search", r), math.inf) for r in range(replicates)
        ]
        returns = np.concatenate([np.asarray(outcome.values) for outcome in game.play(requests)])
        return returns.reshape(-1, len(coalitions)).mean(axis=0)

    def confirm(self, coalitions: np.ndarray) -> Means:
        self._confirmations += 1
        each = self._game.typical_cost * len(coalitions)
        wanted = 4 * self._episodes if self._episodes else 0.2 * GLOBAL_MICROSECONDS / self._game.step_cost / each
        budget = each * np.clip(wanted, *_CONFIRMING_EPISODES)
        return self._means(coalitions, budget, False, 0.004, self._mode.problem.seed("confirm", self._confirmations))

    def measure(self, coalition: np.ndarray, question: Question) -> tuple[Means, int]:
        problem = self._mode.problem
        budget, seed = question.budget or LOCAL_MICROSECONDS / 2 / self._game.step_cost, problem.seed("evaluate")
        with ProgressBar(problem.options.progress, budget, "Playing episodes") as bar:
            self._game.on_progress = bar.update
            means = self._means(coalition[None], budget, question.budget is not None, question.tolerance, seed)
        return means, self._game.rollouts

    def _means(self, coalitions: np.ndarray, budget: float, hard: bool, tolerance: float | None, seed: int) -> Means:
        return estimate_means(
            self._game, coalitions, budget=budget, hard_budget=hard, tolerance=tolerance, scale=None, seed=seed
        )


def evaluate(judge: Judge, coalition: np.ndarray, question: Question) -> Evaluation:
    means, episodes = judge.measure(coalition, question)
    return Evaluation(
        float(means.mean[0, 0]), float(means.stderr[0, 0]), _named(judge, ~coalition), episodes, judge.method
    )


def check_keep(keep: float) -> None:
    if isinstance(keep, bool) or not isinstance(keep, Real) or not 0 < keep <= 1:
        raise InputError(
            f"keep must be a share of the gain in return, above 0 and at most 1, such as 0.95; got {keep!r}."
        )


def select(judge: Judge, keep: float, progress: bool) -> Selection:
    """Find a good set of each size, then confirm them on fresh episodes from the smallest that seems to do."""
    varying = judge.varying
    with ProgressBar(progress, int(varying.sum()) + 2, "Selecting features") as bar:
        in_full = varying.sum() <= (10 if judge.method == "exact" else _MOST_TRIED_IN_FULL)
        sets = _best_of_all(judge, varying) if in_full else _drop_in_turn(judge, varying, bar.update)
        # The search favours sets that were lucky, so the curve and the choice rest on other episodes.
        curve = judge.confirm(sets)
        bar.update()
        promising = [
            size for size in range(len(sets) - 1) if _margin(curve, size, keep)[0] >= -_margin(curve, size, keep)[1]
        ]
        for size in [*promising, len(sets) - 1]:
            check = judge.confirm(sets[[0, size, -1]])
            margin, error = _margin(check, 1, keep)
            if margin >= _CONFIDENCE * error - 1e-9 * np.abs(check.mean).max():
                break
    means, errors = curve.mean[:, 0].copy(), curve.stderr[:, 0]
    means[[0, size, -1]], errors[[0, size, -1]] = check.mean[:, 0], check.stderr[:, 0]
    base, mean, full = check.mean[:, 0].tolist()
    return Selection(
        kept=_named(judge, sets[size]),
        hidden=_named(judge, ~sets[size]),
        mean=mean,
        stderr=float(check.stderr[1, 0]),
        keep=keep,
        target=base + keep * (full - base),
        base_value=base,
        full_value=full,
        curve=tuple(
            CurvePoint(_named(judge, one), float(value), float(error))
            for one, value, error in zip(sets, means, errors, strict=True)
        ),
    )


def _margin(means: Means, index: int, keep: float) -> tuple[float, float]:
    """By how much a set clears the target, and the standard error of that. The first set is none and the last all."""
    weights = np.zeros(len(means.mean))
    np.add.at(weights, [index, 0, -1], [1, keep - 1, -keep])
    return float(weights @ means.mean[:, 0]), float(np.linalg.norm(means.deviations[..., 0] @ weights))


def _best_of_all(judge: Judge, varying: np.ndarray) -> np.ndarray:
    """The best set of each size, `(sizes, n)`, from trying them all."""
    coalitions = np.zeros((2 ** varying.sum(), len(varying)), bool)
    coalitions[:, varying] = all_coalitions(int(varying.sum()))
    returns, sizes = judge.rank(coalitions, len(coalitions)), coalitions.sum(axis=1)
    return coalitions[[np.where(sizes == size, returns, -np.inf).argmax() for size in range(sizes.max() + 1)]]


def _drop_in_turn(judge: Judge, varying: np.ndarray, on_drop: Callable[[], object]) -> np.ndarray:
    """A good set of each size, by dropping the feature that is missed least, given what is already gone.

    A loss measured earlier is a guide to which features to try now, but a feature is dropped only on a fresh one.
    """
    kept, path = varying.copy(), [varying.copy()]
    tries = int(varying.sum()) * (1 + 2 * _CANDIDATES_PER_ROUND)
    losses, current = np.where(varying, -np.inf, np.inf), judge.rank(kept[None], tries)[0]
    while kept.sum() > 1:
        fresh = np.zeros(len(kept), bool)
        while not fresh[best := int(losses.argmin())]:
            stale = np.flatnonzero(kept & ~fresh)
            tried = stale[np.argsort(losses[stale], kind="stable")][: None if len(path) == 1 else _CANDIDATES_PER_ROUND]
            losses[tried] = current - judge.rank(kept & ~np.eye(len(kept), dtype=bool)[tried], tries)
            fresh[tried] = True
        current, kept[best], losses[best] = current - losses[best], False, np.inf
        path.append(kept.copy())
        on_drop()
    return np.array([np.zeros_like(kept), *reversed(path)])


def _named(judge: Judge, marked: np.ndarray) -> tuple[str, ...]:
    return tuple(itertools.compress(judge.names, marked))
