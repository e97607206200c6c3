"""Training a network on an explanation's own games, in growing rounds, until it is good enough or the time is up."""

import time
from bisect import bisect_right
from dataclasses import astuple, replace

import numpy as np

from sverl_gym.arrays import thin
from sverl_gym.conditionals.neighbours import Summary
from sverl_gym.errors import InputError
from sverl_gym.explainer import training
from sverl_gym.explainer.answers import action_space_kind, is_scalar
from sverl_gym.explainer.exact import ExactMode
from sverl_gym.explainer.examples import ExactExamples, Examples, SampledExamples, Validation
from sverl_gym.explainer.options import Question
from sverl_gym.explainer.problem import Problem
from sverl_gym.explainer.sampled import SampledMode
from sverl_gym.features.layout import row_bytes
from sverl_gym.games.labels import Labels
from sverl_gym.results import Amortised
from sverl_gym.results.amortised import AgentInput
from sverl_gym.results.reader import Reader
from sverl_gym.results.regression import Regression
from sverl_gym.results.spaces import SavedSpace
from sverl_gym.results.wording import stopped_note
from sverl_gym.run import OutOfTime, current_run
from sverl_gym.shapley.estimates import mean_and_error

DEFAULT_TOLERANCE = 0.05
_DEPTH, _EPOCHS = 3, 12
_GROWTH, _LEAST_GROWTH, _SPARE_TIME = 6, 1.25, 0.75
_UPDATE_SECONDS, _VALIDATING_SECONDS = 0.004, 0.1
_MOST_INTERPOLATED = 1024
_WIDEST_INPUT = 256
_KEPT_STATES, _EVIDENCE_NUMBERS = 4096, 2**15
_HURRIED = "`max_seconds` shortened the training as it went, so no `budget` repeats this very network."
_ALL_NOISE = "The direct values were too small or too noisy to measure the network against. Try a larger `scope`."


def amortise(exact: ExactMode, sampled: SampledMode, question: Question) -> Amortised:
    problem, began = sampled.problem, time.perf_counter()
    if question.scope == "global":
        raise InputError("Global values belong to the agent, not to a state. Amortise scope='local', or k steps.")
    problem.examine(needs_env=question.kind == "performance")
    if problem.policy.memory_size:
        raise InputError("This agent has a memory, so its values are no function of the observation. Use `explain`.")

    def from_samples() -> Amortised:
        examples = SampledExamples(sampled, question)
        return _Trainer(problem, question, examples, sampled.fits.repeatable).train(sampled.fits.states_in_time)

    fast = exact.or_else(
        lambda: _Trainer(problem, question, ExactExamples(exact, question), True).train(None), from_samples
    )
    fast = replace(fast, cost={**fast.cost, "seconds": time.perf_counter() - began})
    return fast.for_agent(problem.policy, problem.subject.agent)


class _Trainer:
    def __init__(self, problem: Problem, question: Question, examples: Examples, repeatable: bool) -> None:
        self.problem, self.question, self.examples = problem, question, examples
        policy, kind = problem.policy, question.kind
        own = {"policy": True, "value": policy.has_value, "q": policy.has_q}.get(kind, False)
        self.asks_agent = own and repeatable and not problem.has_masks
        self.labels: list[Labels] = []
        self.inputs: list[np.ndarray] = []
        self.blank: Amortised | None = None
        self.hurried = self._interpolates = False
        self.batches, self.batch_seconds, self.update_seconds = 0, 0.0, _UPDATE_SECONDS

    def train(self, states_in_time: int | None) -> Amortised:
        """The clock only picks the number of batches, so the `budget` that it reports repeats the network."""
        examples, question = self.examples, self.question
        most = max(round(question.budget / examples.batch_cost), 1) if question.budget else examples.most_batches
        most = min(most, examples.most_batches) if examples.name == "exact" else most
        validation = examples.validation()
        self._take(min(examples.first_batches, most))
        fast, learned, cut_short = self._validated(self._learn(), validation), self.batches, False
        repeatable, enough = not self.hurried, 0 if self._ends_exact else question.tolerance or 0
        while learned < most and fast.error >= enough and not cut_short:
            # A round that would leave too little time for a much larger one is made the last.
            goal = min(_GROWTH * learned, most) if self._in_time(most) > 5 * _GROWTH * learned else most
            try:
                cut_short = not self._take_up_to(goal, most)
                if not cut_short or self.batches >= _LEAST_GROWTH * learned:
                    fast = self._validated(self._learn(), validation)
                    learned, repeatable = self.batches, not self.hurried
            except OutOfTime:
                cut_short = True
        sizes = {"n_states": states_in_time} if states_in_time else {}
        sizes["budget"] = round(learned * examples.batch_cost)
        notes = [stopped_note(sizes)] * (cut_short or bool(states_in_time)) if repeatable else [_HURRIED]
        notes += [_ALL_NOISE] * (fast.error == np.inf)
        return replace(fast, settings={**fast.settings, **sizes}, notes=tuple(notes))

    def _take_up_to(self, goal: int, most: int) -> bool:
        """Take batches in steps, as far as they can be learned from in time. Whether that reached the goal."""
        while self.batches < goal:
            target = min(goal, 2 * self.batches, self._in_time(most))
            if target < min(1.03 * self.batches, goal):
                return False
            self._take(target)
        return True

    def _take(self, batches: int) -> None:
        began = time.perf_counter()
        self.labels += self.examples.batches(self.batches, batches)
        self.batch_seconds, self.batches = (time.perf_counter() - began) / (batches - self.batches), batches

    def _in_time(self, most: int) -> int:
        """How many batches there is time to take and to learn from. It also tells the progress bar."""
        run, each = current_run(), sum(len(labels.rows) for labels in self.labels) / self.batches

        def seconds(batches: int) -> float:
            return self.batch_seconds * (batches - self.batches) + self.update_seconds * self._updates(each * batches)

        batches = bisect_right(range(most + 1), _SPARE_TIME * run.seconds_left, lo=self.batches + 1, key=seconds) - 1
        run.later_seconds = max(seconds(batches) - self.batch_seconds * self.batches, 0)
        return batches

    def _updates(self, states: float) -> int:
        return int(
            max(_EPOCHS * states / training.BATCH, (48 if self.examples.name == "exact" else 6) * np.sqrt(states))
        )

    @property
    def _ends_exact(self) -> bool:
        """Whether going on costs little, and leaves no error at all."""
        return (
            self.examples.name == "exact"
            and self.examples.most_batches * self.examples.batch_cost <= _MOST_INTERPOLATED
        )

    def _learn(self) -> Amortised:
        fast = self.blank = self.blank or self._blank()
        self.inputs += [self._encode(fast, labels.rows) for labels in self.labels[len(self.inputs) :]]
        inputs, tables = np.concatenate(self.inputs), np.concatenate([labels.tables for labels in self.labels])
        kept = thin(np.arange(len(inputs)), _KEPT_STATES)
        base = tables[:, -2].mean(axis=0, dtype=float) if self._has_one_base else None
        rows, cost = np.concatenate([labels.rows for labels in self.labels]), {"states": len(inputs)}
        if self.examples.recurring:
            _, firsts, which, counts = np.unique(row_bytes(rows), True, True, True)
            if len(firsts) <= _MOST_INTERPOLATED:
                tables = (
                    np.add.reduceat(tables[which.argsort()], counts.cumsum() - counts, dtype=float)
                    / counts[:, None, None]
                )
                rows, inputs, kept = rows[firsts], inputs[firsts], np.arange(len(firsts))
        self._interpolates = self.examples.recurring and len(inputs) <= _MOST_INTERPOLATED
        # In exact mode all features are players. Those that are never credited get exactly zero.
        columns = np.flatnonzero(tables[:, :-2].any(axis=(0, 2)) | (self.examples.name != "exact"))
        varying = tuple(np.flatnonzero(self.examples.players)[columns].tolist())
        values, total = tables[:, columns], tables[:, -1:] - tables[:, -2:-1]
        targets = np.hstack([values - total / max(len(columns), 1), total, tables[:, -1:]])
        regression = self._fit(inputs, targets, self.problem.seed("network"))
        readings = self.problem.features.values(self.problem.units(rows[kept])).astype(np.float32)
        return replace(
            fast, regression=regression, varying=varying, base=base, inputs=inputs[kept], readings=readings, cost=cost
        )

    def _fit(self, inputs: np.ndarray, targets: np.ndarray, seed: int) -> Regression:
        """The values share one scale, so that the loss is their relative error. Their sum and v(all) count for less."""
        spread = np.empty(targets.shape[1:])
        spread[:] = np.sqrt(targets[:, :-2].var(axis=0, dtype=float).sum() / max(targets[0, :-2].size, 1))
        spread[-2:] = np.maximum(spread[-2:], targets[:, -2:].std(axis=0, dtype=float)) * [[1], [2]]
        spread[-2:] *= np.array([[not (self.asks_agent and self._has_one_base)], [not self.asks_agent]])
        targets, spread = targets.reshape(len(targets), -1), spread.ravel()
        if self._interpolates:
            model = training.untrained(inputs, targets, spread, 2 * len(inputs) + 32, 1, seed)
            return training.solve_last_layer(model, inputs, targets, 1e-10)
        run, updates, noisy = current_run(), self._updates(len(inputs)), self.examples.name != "exact"
        model = training.untrained(inputs, targets, spread, 128 if len(spread) <= 64 else 256, _DEPTH, seed)
        run.stage("Training", self.update_seconds)
        run.expect(updates)
        run.later_seconds, began = max(run.later_seconds - updates * self.update_seconds, 0), time.perf_counter()
        device, seconds = self.problem.options.device, 0.95 * run.seconds_left - _VALIDATING_SECONDS
        model, self.hurried = training.train(
            model, inputs, targets, updates, seed, device, noisy=noisy, seconds=seconds
        )
        self.update_seconds = (time.perf_counter() - began) / updates
        run.advance(updates)
        return model

    @property
    def _has_one_base(self) -> bool:
        return self.asks_agent and (self.question.kind != "q" or self.problem.policy.actions.discrete)

    def _encode(self, fast: Amortised, rows: np.ndarray) -> np.ndarray:
        return fast.for_agent(self.problem.policy, None).encode(rows)

    def _blank(self) -> Amortised:
        """All but the network and what is measured of it."""
        problem, question, actions = self.problem, self.question, self.problem.policy.actions
        rows, layout, nothing = np.concatenate([labels.rows for labels in self.labels]), problem.layout, np.zeros(0)
        wide = layout.n_columns > max(_WIDEST_INPUT, 4 * len(problem.features))
        scale = 1.0 if question.kind == "policy" or not self.asks_agent else problem.critic_scale
        some = thin(rows, int(np.clip(_EVIDENCE_NUMBERS // layout.n_columns, 8, 256)))
        given = AgentInput(SavedSpace.of(actions.space), problem.options.deterministic, scale, some, nothing)
        fast = Amortised(
            error=np.inf,
            kind=question.kind,
            scope=question.scope if question.kind == "performance" else None,
            output_names=None if is_scalar(question, actions) else actions.output_names,
            reader=Reader.of(problem.features, problem.units),
            regression=Regression(nothing, nothing, (), nothing, nothing),
            varying=(),
            agent_input=given if self.asks_agent else None,
            projection=astuple(Summary.fit(problem.features.owner, layout.columns.pixel, rows)) if wide else (),
            errors=np.zeros((2, len(problem.features) + 2, self.labels[0].tables.shape[2])),
            inputs=nothing,
            readings=nothing,
            reach=0.0,
            settings={
                "agent": problem.policy.name,
                "env": problem.name,
                "seed": problem.options.seed,
                "gamma": problem.options.gamma,
                "horizon": problem.options.horizon,
                "action_space": action_space_kind(actions),
                "labels": self.examples.name,
            },
        )
        if not self.asks_agent:
            return fast
        return replace(fast, agent_input=replace(given, outputs=fast.for_agent(problem.policy, None).ask(some)))

    def _validated(self, fast: Amortised, validation: Validation) -> Amortised:
        """The network with its errors on the held-out states."""
        inputs, rows = self._encode(fast, validation.rows), np.append(self.examples.players, [True, True])
        errors, noisy = np.zeros_like(fast.errors), len(validation.tables) > 1
        misses = _products(validation.tables - fast.table(inputs)[:, rows])
        errors[0, rows] = np.sqrt(_measurable(misses, noisy))
        if validation.shifts is not None:
            errors[1, rows] = np.sqrt(np.maximum(_products(validation.shifts).mean(axis=0), 0))
        sizes, misses = (squares[:, :-2].sum(axis=(1, 2)) for squares in (_products(validation.tables), misses))
        missed = _measurable(misses, noisy)
        measurable = sizes.mean() > 2 * sizes.std() / np.sqrt(len(sizes)) or (
            len(validation.tables) == 1 and sizes.any()
        )
        error = np.sqrt(missed / sizes.mean()) if measurable else np.inf if missed > 1e-18 else 0.0
        distances = fast.distances(inputs)
        reach = 1e-6 + (0 if self._interpolates else np.quantile(np.where(np.isinf(distances), 0, distances), 0.99))
        return replace(fast, error=float(error), errors=errors, reach=float(reach))


def _measurable(squares: np.ndarray, noisy: bool) -> np.ndarray:
    """The mean over states. Noise hides a small error, so it is given as no less than could be told from none."""
    mean, error = mean_and_error(squares)
    return np.maximum(mean, error * noisy)


def _products(repeats: np.ndarray) -> np.ndarray:
    """The square of the mean of independent repeats, free of their noise: the mean product of two different ones."""
    if len(repeats) == 1:
        return np.square(repeats[0])
    return np.square(repeats.mean(axis=0)) - repeats.var(axis=0, ddof=1) / len(repeats)
