"""Which sensors can go if a learned filler stands in for them: drop one, refit on the states then reached, repeat."""

import time
from dataclasses import replace

import numpy as np

from sverl_gym.arrays import thin
from sverl_gym.conditionals.coding import MOST_MODELLED_COLUMNS
from sverl_gym.errors import TooLargeError
from sverl_gym.explainer import training
from sverl_gym.explainer.filler_runs import FITTING_SECONDS, FillerRunner, Tried, blank_filler, fit_and_play
from sverl_gym.explainer.problem import Problem
from sverl_gym.explainer.selection import Margin
from sverl_gym.results import CurvePoint, Filler, Rejection, Selection
from sverl_gym.results.selection import CUT_SHORT
from sverl_gym.results.wording import alike_note
from sverl_gym.rollouts.acting import View
from sverl_gym.run import OutOfTime, current_run
from sverl_gym.shapley.estimates import Means, mean_and_error
from sverl_gym.workers import one_thread

_REACHED_STATES, _RANKING_STATES = 60_000, 6000
_TRIAL_WORK, _CONFIRMING_WORK = 3e5, 1.2e6
_ATTEMPTS, _CANDIDATES = 3, 2
_CONFIDENCE = 1.5
"""A set is confirmed once its mean return clears the target by this many standard errors."""
_SEARCHING_SHARE = 0.65
_FEW_EPISODES = "`max_seconds` set the number of episodes that confirm the choice."


def select(problem: Problem, keep: float, episodes: int | None) -> Selection:
    if problem.layout.n_columns > MOST_MODELLED_COLUMNS:
        raise TooLargeError(
            f"A learned filler takes up to {MOST_MODELLED_COLUMNS:,} columns, and this observation has "
            f"{problem.layout.n_columns:,}. Use fill='drawn'."
        )
    search, notes = _Search(FillerRunner(problem), keep, episodes), list[str]()
    try:
        with current_run().limited(_SEARCHING_SHARE):
            search.run()
    except OutOfTime:
        notes.append(CUT_SHORT)
    return _confirmed(search, keep, episodes, notes)


class _Search:
    """`path` holds ever smaller sets that seemed to do, and `failed` the best try at the next size."""

    def __init__(self, runner: FillerRunner, keep: float, episodes: int | None) -> None:
        self.runner, self.problem, self.keep = runner, runner.problem, keep
        self.episodes = episodes or runner.count(_TRIAL_WORK, 12, 400)
        self.path: list[Tried] = []
        self.failed: Tried | None = None
        self.reached = runner.states[:0]

    def run(self) -> None:
        runner, features, n = self.runner, self.problem.features, len(self.problem.features)
        self.seeds = runner.seeds(self.episodes, "search")
        self.none, self.full = runner.returns([runner.constant(np.zeros(n, bool)), None], self.seeds)
        kept, stride, run = np.ones(n, bool), max(n // 8, 1), current_run()
        run.later_seconds = 3 * n * FITTING_SECONDS
        while kept.any():
            changes = self._changes(kept)
            order, unread = np.array(sorted(changes, key=changes.__getitem__)), list(changes.values()).count(0)
            size = max(min(stride, kept.sum() // 4), 1 if self.failed else unread, 1)
            options = [order[:size]] if size > 1 else order[: 2 * _CANDIDATES, None]
            sets = [kept & ~np.isin(np.arange(n), dropped) for dropped in options]
            groups = (sets[first : first + _CANDIDATES] for first in range(0, len(sets), _CANDIDATES))
            if self._accept_quickly(sets[0]) or any(map(self._accept, groups)):
                kept, self.failed = features.coalition(self.path[-1].filler.hidden), None
            elif size == 1:
                return
            else:
                stride = size // 2
            run.later_seconds = (time.perf_counter() - run.began) * (0.3 + 0.5 * kept.sum() / (n + 1 - kept.sum()))

    def _accept_quickly(self, kept: np.ndarray) -> bool:
        """Try the mean, and then a fit in closed form. Either must lose far less than it may."""
        for filler in (self.runner.constant(kept), self._quick_fit(kept)):
            (returns,) = self.runner.returns([filler], self.seeds)
            if _margin(self.none, returns, self.full, 1 - (1 - self.keep) / 2).clears(1):
                self.path.append(Tried(filler, returns, self.reached[:0]))
                return True
        return False

    def _quick_fit(self, kept: np.ndarray) -> Filler:
        rows = thin(np.vstack([self.runner.states, self.reached]), _RANKING_STATES)
        blank = blank_filler(self.runner.reader, rows, kept, 0, depth=1)
        inputs, targets = rows[:, ~blank.hidden_columns], rows[:, blank.hidden_columns]
        return replace(blank, regression=training.solve_last_layer(blank.regression, inputs, targets, 1e-4))

    def _accept(self, sets: list[np.ndarray]) -> bool:
        """Fit and play a filler for each set, and refit on the states reached until one does well enough."""
        starts: list[np.ndarray | Filler] = list(sets)
        for attempt in range(_ATTEMPTS):
            states, device = np.vstack([self.runner.states, self.reached]), self.problem.options.device
            seed = self.problem.seed("filler", len(self.path), attempt)
            blanks = [
                blank_filler(self.runner.reader, states, one, seed) if isinstance(one, np.ndarray) else one
                for one in starts
            ]
            tasks = [(blank, states, self.seeds, seed, device) for blank in blanks]
            tries: list[Tried] = self.runner.map(fit_and_play, tasks, len(tasks) * len(self.seeds), len(tasks))
            self.reached = thin(np.vstack([self.reached, *(one.reached for one in tries)]), _REACHED_STATES)
            best = max(tries, key=lambda one: one.returns.mean())
            margin = _margin(self.none, best.returns, self.full, self.keep)
            if margin.clears(1 if attempt < _ATTEMPTS - 1 else 0):
                self.path.append(best)
                return True
            if self.failed is None or best.returns.mean() > self.failed.returns.mean():
                self.failed = best
            if attempt and margin.size < -0.4 * abs(self.full.mean() - self.none.mean()):
                break
            starts = [one.filler for one in tries]
        return False

    @one_thread()
    def _changes(self, kept: np.ndarray) -> dict[int, float]:
        """For each kept feature, how much the agent's outputs change when a quick fit stands in for it too."""
        policy, own, changes = self.problem.policy, self.runner.own, {}
        rows = thin(np.vstack([self.runner.states, self.reached]), 1000)
        tested = View(rows) if own.legal is None else own[thin(np.arange(len(own)), 1000)]
        usual = policy.outputs(tested.rows, tested.legal)
        for feature in current_run().in_time(np.flatnonzero(kept).tolist()):
            if np.ptp(self.runner.states[:, self.problem.features.owner == feature], axis=0).any():
                filled = self._quick_fit(kept & (np.arange(len(kept)) != feature)).fill(tested.rows)
                changes[feature] = np.square(policy.outputs(filled, tested.legal) - usual).sum()
            else:
                changes[feature] = 0.0
        return changes


def _confirmed(search: _Search, keep: float, episodes: int | None, notes: list[str]) -> Selection:
    """The search favours sets that were lucky, so each is played on fresh episodes, from the smallest up."""
    runner, names = search.runner, search.problem.features.names
    nothing, seconds = runner.constant(np.zeros(len(names), bool)), runner.problem.occupancy.step_seconds
    count = 4 * episodes if episodes else runner.count(_CONFIRMING_WORK, 48, 2000)
    in_time = current_run().seconds_left / (6 * seconds * runner.problem.occupancy.mean_length)
    if in_time < count:
        count, notes = max(int(in_time), 4), notes or [_FEW_EPISODES]
    seeds = runner.seeds(count, "confirm")
    none, full = runner.returns([nothing, None], seeds)
    target = none.mean() + keep * (full.mean() - none.mean())
    points = {tried.filler.hidden: tried.returns for tried in search.path}
    rejected = (
        [_rejection(search.failed.filler, search.failed.returns, search.none, search.full, keep)]
        if search.failed
        else []
    )
    filler, returns, constant = runner.constant(np.ones(len(names), bool)), full, None
    try:
        for tried in reversed(search.path):
            points[tried.filler.hidden] = (found := runner.returns([tried.filler], seeds)[0])
            if _margin(none, found, full, keep).clears(_CONFIDENCE):
                filler, returns = tried.filler, found
                constant = runner.returns(
                    [runner.constant(~np.isin(names, filler.hidden))], seeds[: max(count // 2, 2)]
                )[0]
                break
            rejected.append(_rejection(tried.filler, found, none, full, keep))
    except OutOfTime:
        notes = [CUT_SHORT]
    if filler.hidden and search.problem.world.profile.leaves_to_chance(False) and not np.ptp(returns):
        notes.append(alike_note(count))
    points |= {(): full, names: none} | ({search.failed.filler.hidden: search.failed.returns} if search.failed else {})
    curve = [CurvePoint(_without(names, hidden), *mean_and_error(found)) for hidden, found in points.items()]
    return Selection(
        _without(names, filler.hidden),
        filler.hidden,
        *mean_and_error(returns),
        keep=keep,
        target=target,
        base_value=none.mean(),
        full_value=full.mean(),
        curve=tuple(sorted(curve, key=lambda point: len(point.kept))),
        notes=tuple(notes),
        filler=filler,
        returns=returns,
        full_returns=full,
        constant_fill=None
        if constant is None
        else CurvePoint(_without(names, filler.hidden), *mean_and_error(constant)),
        rejected=tuple(reversed(rejected)),
    )


def _margin(none: np.ndarray, found: np.ndarray, full: np.ndarray, keep: float) -> Margin:
    return Margin.of(Means.of(np.array([none, found, full]).T[..., None]), 1, keep)


def _rejection(filler: Filler, found: np.ndarray, none: np.ndarray, full: np.ndarray, keep: float) -> Rejection:
    margin = _margin(none, found, full, keep)
    return Rejection(filler.hidden, found.mean(), margin.size, margin.stderr)


def _without(names: tuple[str, ...], hidden: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for name in names if name not in hidden)
