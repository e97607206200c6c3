"""Where an amortised explainer's examples come from: exact values where they can be solved, else sampled labels."""

from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from sverl_gym.conditionals import Visits
from sverl_gym.explainer.exact import ExactMode
from sverl_gym.explainer.locating import State
from sverl_gym.explainer.options import Question
from sverl_gym.explainer.sampled import SampledMode, stage_of
from sverl_gym.games.labels import Labeller, Labels, Task, label
from sverl_gym.games.setting import Models
from sverl_gym.rollouts.engine import Plan
from sverl_gym.rollouts.masking import split_masks
from sverl_gym.rollouts.occupancy import Episodes, Occupancy
from sverl_gym.rollouts.starts import Visited
from sverl_gym.run import current_run
from sverl_gym.workers import Broadcast

_EXACT_STATES_A_BATCH, _HELD_OUT_EXACT = 16, 256
_STATES_A_BATCH, _NUMBERS_A_BATCH = 256, 2**22
_MOST_LABEL_NUMBERS = 2**26
_WORK = {"performance": 80e6, "predictions": 300e6}
_HELD_OUT_BATCHES = 32
_LIKELY_SECONDS = 60.0


@dataclass(frozen=True)
class Validation:
    """Direct values at held-out states, as `(repeats, states, n + 2, k)`. One repeat is exact."""

    rows: np.ndarray
    tables: np.ndarray
    shifts: np.ndarray | None = None
    """How some of the repeats change under the second conditional."""


class Examples(Protocol):
    """Hands out equal batches of labelled states."""

    name: str
    players: np.ndarray
    recurring: bool
    """Whether the states are discrete, and so can be fitted exactly."""
    first_batches: int
    most_batches: int
    batch_cost: float
    """In the units of `budget`."""

    def batches(self, first: int, last: int) -> list[Labels]: ...

    def validation(self) -> Validation: ...


class ExactExamples:
    """Goes through the visited states once, the commonest first. Its `budget` counts states."""

    name, recurring, batch_cost = "exact", True, float(_EXACT_STATES_A_BATCH)

    def __init__(self, mode: ExactMode, question: Question) -> None:
        self._mode, self._question, self._known = mode, question, dict[int, np.ndarray]()
        rows, weights = mode.solver.starts("occupancy")
        order = np.argsort(-weights, kind="stable")
        self._rows, self._weights = rows[order], weights[order]
        self.most_batches = -(-len(rows) // _EXACT_STATES_A_BATCH)
        self.first_batches = min(self.most_batches, 16)
        self.players = np.ones(len(mode.problem.features), bool)

    def batches(self, first: int, last: int) -> list[Labels]:
        places = np.arange(len(self._rows))[first * _EXACT_STATES_A_BATCH : last * _EXACT_STATES_A_BATCH]
        return [Labels(self._rows[places], self._tables(places))]

    def validation(self) -> Validation:
        """States as new episodes would bring them."""
        rng = np.random.default_rng(self._mode.problem.seed("held out"))
        places = rng.choice(len(self._rows), _HELD_OUT_EXACT, p=self._weights / self._weights.sum())
        return Validation(self._rows[places], self._tables(places)[None])

    def _tables(self, places: np.ndarray) -> np.ndarray:
        run, new = current_run(), sorted(set(places.tolist()) - self._known.keys())
        run.stage("Solving states", 0.01)
        run.expect(len(new))
        for first in range(0, len(new), _EXACT_STATES_A_BATCH):
            run.check()
            some = new[first : first + _EXACT_STATES_A_BATCH]
            answers = self._mode.explain([State(row) for row in self._rows[some]], self._question)
            for place, found in zip(some, (answer.estimate for answer in answers), strict=True):
                self._known[place] = np.vstack([found.values, found.base, found.full])
            run.advance(len(some))
        return np.array([self._known[place] for place in places.tolist()])


class SampledExamples:
    name = "sampled"

    def __init__(self, mode: SampledMode, question: Question) -> None:
        problem, fits, options = mode.problem, mode.fits, mode.problem.options
        fits.fit(_LIKELY_SECONDS)
        rollouts = question.kind == "performance"
        self._mode, self._question, self._models = mode, question, fits.models(question.kind, at_states=True)
        self.players, self.recurring = fits.varying(None, rollouts), fits.conditional.name == "empirical"
        labeller = Labeller(problem.features, self.players, fits.repeatable)
        if rollouts:
            settings, actions = problem.rollout_settings(options.gamma, options.horizon), problem.policy.actions
            shared = actions.discrete and (
                question.scope == 1 or (question.scope == "local" and not problem.observations_recur)
            )
            plan = Plan(np.arange(0), 0, options.gamma, options.horizon, scope=question.scope)
            labeller = replace(labeller, world=problem.world, plan=plan, shared=shared)
            lanes, replays = (
                actions.n_outputs if shared else labeller.block.rows,
                Visited(fits.episodes).replay_steps(problem.world)[0],
            )
            self._count = int(np.clip(problem.world.lanes_together(settings.typical) / 4 / lanes, 1, _STATES_A_BATCH))
            self.batch_cost = self._count * lanes * (settings.typical + replays)
            affordable, self._seconds_each = problem.world.steps(_WORK["performance"]), settings.step_seconds
        else:
            labeller = replace(labeller, target=fits.target(question.kind).value)
            width = max(problem.layout.n_columns, problem.policy.actions.n_outputs)
            self._count = int(np.clip(_NUMBERS_A_BATCH / (labeller.block.rows * width), 32, _STATES_A_BATCH))
            self.batch_cost = self._count * labeller.block.rows
            self._seconds_each = 1e-6 * (fits.target(question.kind).value.cost + self._models.cost)
            affordable = 1e-6 * _WORK["predictions"] / self._seconds_each
        numbers = self._count * (
            problem.layout.n_columns / 4 + (self.players.sum() + 2) * problem.policy.actions.n_outputs
        )
        self.first_batches = 16
        self.most_batches = max(int(min(affordable / self.batch_cost, _MOST_LABEL_NUMBERS / numbers)), 16)
        current_run().later_seconds = _LIKELY_SECONDS
        self._labeller = Broadcast(labeller)
        self._states, self._held_out = (Broadcast(Visited(groups)) for groups in self._episodes(rollouts))

    def batches(self, first: int, last: int) -> list[Labels]:
        seed = self._mode.problem.seed
        tasks = [Task(place, self._count, seed("states", place), seed("labels", place)) for place in range(first, last)]
        return self._label(tasks, self._states, self._models)

    def validation(self) -> Validation:
        """The same states are labelled on each replicate, which is how `explain_many` estimates them."""
        seed, second = self._mode.problem.seed, self._mode.fits.alternative_to(self._models)
        repeats = 16 if self._count >= 32 else 4
        tasks = [
            Task(place, self._count, seed("held out", place // repeats), seed("validation", place))
            for place in range(_HELD_OUT_BATCHES)
        ]

        def by_repeat(labels: list[Labels], count: int) -> np.ndarray:
            return np.array([np.concatenate([one.tables for one in labels[r::count]]) for r in range(count)], float)

        labels = self._label(tasks, self._held_out, self._models)
        rows, tables = np.concatenate([one.rows for one in labels[::repeats]]), by_repeat(labels, repeats)
        if second is None:
            return Validation(rows, tables)
        again = self._label([task for task in tasks if task.replicate % repeats < 4], self._held_out, second)
        return Validation(rows, tables, by_repeat(again, 4) - tables[:4])

    def _label(self, tasks: list[Task], states: Broadcast, models: Models) -> list[Labels]:
        run, cost = current_run(), len(tasks) * self.batch_cost
        run.stage(stage_of(self._question), self._seconds_each)
        run.expect(cost)
        shared, seconds = [self._labeller, models.shared, states], cost * run.seconds_each
        return self._mode.problem.workers.map(label, shared, tasks, seconds=seconds, units=lambda _: self.batch_cost)

    def _episodes(self, rollouts: bool) -> tuple[list[Episodes], list[Episodes]]:
        """Those to learn from, and others to be held out."""
        problem, fits = self._mode.problem, self._mode.fits
        if problem.logged is not None and not rollouts:
            parts = Visits(fits.conditional.visits[0].rows, np.zeros(len(problem.logged))).split()
            known, held = (Episodes.of_states(*split_masks(part.rows, problem.layout.n_columns)) for part in parts)
            return [known], [held]
        usual = problem.occupancy
        others = Occupancy(problem.shared_world, problem.workers, problem.seed("held out"), usual.step_seconds)
        return fits.episodes, [others.at_least(int(min(max(32 * usual.mean_length, 2000), usual.most_states / 8)))]
