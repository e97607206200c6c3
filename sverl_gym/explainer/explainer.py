"""The `Explainer`, and `explain` for a single question."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Unpack

import gymnasium as gym

from sverl_gym.conditionals import Conditional, Fitted
from sverl_gym.errors import InputError
from sverl_gym.explainer import amortising, fillers, pipeline, saving, selection, timelines
from sverl_gym.explainer.exact import ExactMode
from sverl_gym.explainer.locating import Locator, State
from sverl_gym.explainer.options import (
    DEFAULT_TOLERANCE,
    AllOptions,
    ExplainerOptions,
    Kind,
    MachineOptions,
    Options,
    Question,
    QuestionOptions,
    TimeOptions,
    choose,
    read_count,
    refuse_unknown,
)
from sverl_gym.explainer.problem import Problem
from sverl_gym.explainer.sampled import SampledMode
from sverl_gym.features import read_states
from sverl_gym.games.setting import ROLLING_OUT
from sverl_gym.randomness import private_globals, resolve_seed
from sverl_gym.results import Amortised, EpisodeExplanation, Evaluation, Explanation, Selection
from sverl_gym.results.wording import stopped_note
from sverl_gym.rollouts.masking import FilledIn
from sverl_gym.run import current_run
from sverl_gym.simulator import Recorder, Snapshot

type Hidden = str | int | Sequence[str | int]


class Explainer:
    """Answers questions about one agent in one env. States are collected and fitted once, when first needed.

    It keeps its work, so after Ctrl-C, or with a larger budget or a lower tolerance, the same call goes on from there.

    Args:
        agent: an SB3 model or policy, an object with `predict` or `action_probs`, a function, or a table.
        env: a `gym.Env`, its id, a function that makes one, a Gymnasium vector env, or the agent's SB3 VecEnv.
        options: see `ExplainerOptions`. `max_seconds` here is the default for each call.
    """

    def __init__(self, agent: Any, env: Any, **options: Unpack[ExplainerOptions]) -> None:
        checked = Options.read(options)
        self.seed = checked.seed
        with private_globals(self.seed):
            self._problem = Problem(agent, env, checked)
        self._exact, self._sampled = ExactMode(self._problem), SampledMode(self._problem)

    def __repr__(self) -> str:
        problem = self._problem
        return f"Explainer({problem.policy.name} on {problem.name}, {len(problem.features)} features, seed={self.seed})"

    @property
    def feature_names(self) -> tuple[str, ...]:
        return self._problem.features.names

    @property
    def fitted(self) -> Fitted:
        """The conditional of sampled mode, with the evidence for choosing it. Reading this fits it."""
        with self._running({}):
            self._problem.examine(needs_env=False)
            return self._sampled.fits.fit()

    def explain(self, state: Any = None, **options: Unpack[QuestionOptions]) -> Explanation:
        """What each feature is worth: at an observation or a snapshot or, without one, to the agent overall."""
        question, locator = _question(state is not None, options, "explain"), Locator(self._problem)
        with self._running(options):
            return self._answer(question, locator, lambda: None if state is None else [locator.read(state)])

    def explain_many(self, states: Any, **options: Unpack[QuestionOptions]) -> Explanation:
        """`explain` for each of several observations or snapshots. The values have one more leading axis.

        A `budget` is for each state. `tolerance` is a share of the largest value at any of them.
        """
        problem = self._problem
        question, locator = _question(True, options, "explain_many"), Locator(problem, many=True)

        def read() -> list[State]:
            if isinstance(states, list | tuple) and any(isinstance(state, Snapshot) for state in states):
                return [locator.read(state) for state in states]
            return [locator.checked(State(row)) for row in read_states(problem.layout, problem.features, states)]

        with self._running(options):
            return self._answer(question, locator, read)

    def explain_episode(
        self,
        recorder: Recorder | None = None,
        *,
        seed: int | None = None,
        key_steps: int = 3,
        **options: Unpack[QuestionOptions],
    ) -> EpisodeExplanation:
        """Explain every step of an episode: a Recorder's latest, or the one that the agent plays from `seed`.

        It also tries other actions along the episode, to find its mistakes and the `key_steps` at which the choice
        mattered most; 0 leaves that out. `budget` is for each step, and does not cover that search. `kind` is "policy"
        by default.
        """
        question = _question(True, {"kind": "policy", **options}, "explain_episode")
        with self._running(options):
            tape = timelines.choose_tape(self._problem, recorder, seed, key_steps)
            return timelines.explain(self._exact, self._sampled, question, tape, key_steps)

    def amortise(
        self,
        kind: Kind = "policy",
        *,
        scope: Literal["local"] | int | None = None,
        budget: float | None = None,
        tolerance: float | None = amortising.DEFAULT_TOLERANCE,
        **limit: Unpack[TimeOptions],
    ) -> Amortised:
        """Train a network that gives `explain_many`'s values in microseconds a state.

        It stops at the relative error `tolerance` on held-out episodes, at `max_seconds`, or once it has learned from
        about `budget` evaluations (env steps for performance, states in exact mode).
        """
        question = Question.read(True, kind=kind, scope=scope, budget=budget, tolerance=tolerance)
        with self._running(limit, "amortise"):
            return amortising.amortise(self._exact, self._sampled, question)

    def record(self, seed: int) -> list[Snapshot]:
        """The states of the episode that the agent plays after `reset(seed=seed)`."""
        with self._running({}):
            self._problem.examine()
            return timelines.play(self._problem, resolve_seed(seed)).decisions()

    def masked_env(self, hidden: Hidden, **limit: Unpack[TimeOptions]) -> gym.Env:
        """A copy of the env in which the `hidden` features are filled in at every step, for the agent to play."""
        problem = self._problem
        problem.features.coalition(hidden)
        with self._running(limit, "masked_env"):
            problem.examine()
            samplers = self._samplers()
            problem.world.simulator.close()
            env = problem.world.copies.new(problem.seed("masked env"), keep=True)
        if problem.env.render_mode:
            env.unwrapped.render_mode = problem.env.render_mode
        return FilledIn(env, problem.features, hidden, samplers, problem.seed("fill-in"), problem.has_masks)

    def evaluate(
        self,
        hidden: Hidden = (),
        *,
        budget: int | None = None,
        tolerance: float | None = DEFAULT_TOLERANCE / 2,
        **limit: Unpack[TimeOptions],
    ) -> Evaluation:
        """The mean return of whole episodes, undiscounted, with the `hidden` features filled in at every step."""
        question = Question.read(False, budget=budget, tolerance=tolerance)
        coalition = self._problem.features.coalition(hidden)

        def played(size: int | None) -> Evaluation:
            return selection.evaluate(selection.Played(self._sampled), coalition, replace(question, budget=size))

        with self._running(limit, "evaluate"):
            return self._returns(
                lambda solved: selection.evaluate(solved, coalition, question), played, question.budget
            )

    def select_features(
        self,
        keep: float = 0.95,
        *,
        fill: Literal["drawn", "learned"] = "drawn",
        episodes: int | None = None,
        **limit: Unpack[TimeOptions],
    ) -> Selection:
        """The smallest set of features found that keeps the share `keep` of the gain in return over seeing nothing.

        Dropped features are drawn from the conditional at every step or, with `fill="learned"`, worked out by the
        result's `filler`, which can be deployed. The search plays `episodes` with each set that it tries, by default
        as many as a fixed amount of work allows. The choice is confirmed on fresh ones.
        """
        selection.check_keep(keep)
        choose("fill", fill, ("drawn", "learned"))
        problem, episodes = self._problem, read_count("episodes", episodes)

        def solved(source: selection.Returns) -> Selection:
            return selection.with_risks(selection.select(source, float(keep)), problem, source)

        with self._running(limit, "select_features"):
            if fill == "learned":
                problem.examine()
                return fillers.select(problem, float(keep), episodes)
            return self._returns(solved, lambda size: solved(selection.Played(self._sampled, episodes, size)), None)

    def save(self, path: str | os.PathLike[str], **limit: Unpack[TimeOptions]) -> None:
        """Write the settings and the fitted conditional to a file, so that fitting is paid once. It holds no code."""
        with self._running(limit, "save"):
            self._problem.examine(needs_env=False)
            saving.save(path, self._problem, None if self._exact.usual_method().name == "exact" else self._sampled.fits)

    @classmethod
    def load(cls, path: str | os.PathLike[str], agent: Any, env: Any, **options: Unpack[MachineOptions]) -> Explainer:
        """Open a saved explainer. An agent or env other than the one that it was fitted for is refused."""
        refuse_unknown(options, MachineOptions, "Explainer.load")
        saved = saving.Saved.read(path)
        explainer = cls(agent, env, **{**options, **saved.header["options"]})
        with explainer._running({}):
            saved.restore(explainer._problem, explainer._sampled.fits)
        return explainer

    def _running(self, options: Mapping[str, Any], only_time: str | None = None) -> Any:
        if only_time:
            refuse_unknown(options, TimeOptions, only_time)
        return self._problem.running(self._problem.options.seconds(options))

    def _answer(self, question: Question, locator: Locator, read: Callable[[], list[State] | None]) -> Explanation:
        return pipeline.answer(self._exact, self._sampled, locator, question, read)

    def _samplers(self) -> Sequence[Conditional]:
        self._problem.examine(needs_env=False)

        def solved() -> Sequence[Conditional]:
            return [self._exact.conditional]

        return self._exact.or_else(solved, lambda: self._sampled.fits.fit().for_episodes)

    def _returns[T: (Evaluation, Selection)](
        self, solved: Callable[[selection.Returns], T], played: Callable[[int | None], T], budget: int | None
    ) -> T:
        """An answer about whole episodes: solved, or else played with the largest budget that there is time for."""

        def in_time() -> T:
            fits = self._sampled.fits
            fits.fit()
            result: Any
            result, size = current_run().fit_in(played, budget, ROLLING_OUT)
            if size is None and fits.states_in_time is None:
                return result
            sizes = {"n_states": fits.states_in_time or self._problem.options.n_states or fits.n_states}
            repeatable = size is None or (size and isinstance(result, Evaluation))
            note = stopped_note(sizes | ({"budget": size} if size else {}) if repeatable else None)
            return replace(result, notes=(*result.notes, note))

        self._problem.examine()
        return self._exact.or_else(lambda: solved(selection.Solved(self._exact)), in_time)


def _question(has_state: bool, options: Mapping[str, Any], function: str) -> Question:
    if misplaced := options.keys() & ExplainerOptions.__optional_keys__ - QuestionOptions.__optional_keys__:
        raise InputError(f"{min(misplaced)} is an option of Explainer(...), and cannot change from call to call.")
    refuse_unknown(options, QuestionOptions, function)
    return Question.read(has_state, **options)


def explain(agent: Any, env: Any, state: Any = None, **options: Unpack[AllOptions]) -> Explanation:
    """What each feature of the observation is worth to the agent, in return: at a state, or overall without one.

    It takes the options of `Explainer` and of `Explainer.explain`. For several questions, keep an `Explainer`, which
    collects and fits only once.
    """
    fixed, asked = split_options(options, state is not None, "explain")
    return Explainer(agent, env, **fixed).explain(state, **asked)


def split_options(options: Mapping[str, Any], has_state: bool, function: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options of `Explainer` and those of the question, which are checked."""
    refuse_unknown(options, AllOptions, function)
    fixed = dict(options)
    asked = {name: fixed.pop(name) for name in options.keys() & QuestionOptions.__optional_keys__}
    Question.read(has_state, **asked)
    return fixed, asked
