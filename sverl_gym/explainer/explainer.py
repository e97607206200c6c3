"""The `Explainer`, and `explain` for a single question."""

import functools
import inspect
import os
import time
from collections.abc import Callable, Sequence
from typing import Any, Concatenate

import gymnasium as gym

from sverl_gym.conditionals import Conditional, Fitted
from sverl_gym.errors import InputError, ModelError, TooLargeError
from sverl_gym.explainer import saving, selection, timelines
from sverl_gym.explainer.answers import to_explanation
from sverl_gym.explainer.exact import ExactMode
from sverl_gym.explainer.locating import Locator, State
from sverl_gym.explainer.options import DEFAULT_TOLERANCE, Options, Question, read_count, refuse_unknown
from sverl_gym.explainer.problem import Problem
from sverl_gym.explainer.sampled import SampledMode
from sverl_gym.features import read_states
from sverl_gym.randomness import private_globals, resolve_seed
from sverl_gym.results import EpisodeExplanation, Evaluation, Explanation, Selection
from sverl_gym.rollouts.masking import FilledIn
from sverl_gym.simulator import Recorder, Snapshot

type Hidden = str | int | Sequence[str | int]


def _public[**P, T](method: Callable[Concatenate[Explainer, P], T]) -> Callable[Concatenate[Explainer, P], T]:
    """Agents and envs may draw from the global generators, which the caller must find as they were left."""

    @functools.wraps(method)
    def guarded(self: Explainer, /, *args: P.args, **kwargs: P.kwargs) -> T:
        with private_globals(self.seed):
            return method(self, *args, **kwargs)

    return guarded


class Explainer:
    """Answers questions about one agent in one env. States are collected and fitted once, when first needed.

    Args:
        agent: an SB3 model or policy, an object with `predict` or `action_probs`, a function, or a table.
        env: a `gym.Env`, its id, a function that makes one, or the SB3 VecEnv that the agent was trained on.
        method: "exact", "sampled", or "auto": exact where a checked model exists and is affordable.
        conditional: how hidden features are filled in: "auto", "empirical", "mixture", "neighbours", "vae",
            "surrogate", "marginal", or an object with `fit` and `sample`.
        features: a list of names, `{group name: members}`, "keys" or "rows".
        states: logged observations to use as the visited states.
        n_states: how many visited states to collect.
        gamma: the discount in a return.
        horizon: the most steps counted in a return. The env's time limit applies in any case.
        deterministic: which of an SB3 agent's two policies is explained.
        seed: the same seed gives the same numbers, at any `n_jobs`. By default a fresh one is drawn and recorded.
        n_jobs: joblib workers. By default all cores, once that pays.
        progress: whether long work shows a bar.
        device: where torch networks run and are trained.
    """

    def __init__(
        self,
        agent: Any,
        env: Any,
        *,
        method: str = "auto",
        conditional: Any = "auto",
        features: Any = None,
        states: Any = None,
        n_states: int | None = None,
        gamma: float = 1.0,
        horizon: int | None = None,
        deterministic: bool = True,
        seed: int | None = None,
        n_jobs: int | None = None,
        progress: bool = True,
        device: str = "cpu",
    ) -> None:
        self.seed = resolve_seed(seed)
        options = Options(
            method, conditional, n_states, gamma, horizon, deterministic, self.seed, progress, str(device)
        )
        with private_globals(self.seed):
            self._problem = Problem(agent, env, features, states, options, n_jobs)
        self._exact, self._sampled = ExactMode(self._problem), SampledMode(self._problem)

    def __repr__(self) -> str:
        problem = self._problem
        return f"Explainer({problem.agent_name} on {problem.name}, {len(problem.features)} features, seed={self.seed})"

    @property
    def feature_names(self) -> tuple[str, ...]:
        return self._problem.features.names

    @property
    @_public
    def fitted(self) -> Fitted:
        """The conditional of sampled mode, with the evidence for choosing it. Reading this fits it."""
        return self._sampled.fits.conditional

    @_public
    def explain(self, state: Any = None, **options: Any) -> Explanation:
        """What each feature is worth, at a state or overall.

        Args:
            state: an observation as the env returns it, or a snapshot. None asks about the agent overall.
            kind: "performance" (the return), "policy", "value" or "q".
            scope: where features are hidden: "local" (at this state), "global" (everywhere), or for the first k
                steps. The default is local with a state and global without.
            start: without a state, whether to average over the "occupancy" or the "initial" states.
            estimator: "auto", "enumerate", "permutation", "template", "regression" or "kernel".
            budget: the most env steps in rollouts, or for the other kinds the most evaluations.
            tolerance: stop at this standard error, as a share of the largest value. 0 spends the whole budget.
            effects: also measure the loss from hiding each feature alone, the gain from seeing it alone, and
                the interactions of pairs.
        """
        question, locator = _question(state is not None, options, "explain"), Locator(self._problem)
        return self._explain(None if state is None else [locator.read(state)], question, locator, many=False)

    @_public
    def explain_many(self, states: Any, **options: Any) -> Explanation:
        """`explain` for each of several observations or snapshots. The values have one more leading axis.

        A `budget` is for each state. `tolerance` is a share of the largest value at any of them.
        """
        question, locator = _question(True, options, "explain_many"), Locator(self._problem)
        if isinstance(states, list | tuple) and any(isinstance(state, Snapshot) for state in states):
            read = [locator.read(state) for state in states]
        else:
            rows = read_states(self._problem.layout, self._problem.features, states)
            read = [locator.checked(State(row)) for row in rows]
        return self._explain(read, question, locator, many=True)

    @_public
    def explain_episode(
        self, recorder: Recorder | None = None, *, seed: int | None = None, key_steps: int = 3, **options: Any
    ) -> EpisodeExplanation:
        """Explain every step of an episode: a Recorder's latest, or the one that the agent plays from `seed`.

        It also tries other actions along the episode, to find the `key_steps` at which the choice mattered most;
        0 leaves that out, and `budget` does not cover it. The other options are those of `explain`, with
        `kind="policy"` as the default.
        """
        question, locator = _question(True, {"kind": "policy", **options}, "explain_episode"), Locator(self._problem)
        began = time.perf_counter()
        tape = timelines.choose_tape(self._problem, recorder, seed, key_steps)
        states = [locator.read(snapshot) for snapshot in tape.decisions()]
        explanation = self._explain(states, question, locator, many=True)

        def exact_stakes() -> timelines.Stakes:
            return timelines.solved_stakes(self._exact, states)

        def sampled_stakes() -> timelines.Stakes:
            return timelines.tried_stakes(self._sampled, states, locator, key_steps)

        stakes = self._exact_or(exact_stakes, sampled_stakes)[0] if key_steps else None
        fits = self._sampled.fits if explanation.method == "sampled" else None
        return timelines.assemble(self._problem, fits, locator, tape, states, explanation, stakes, key_steps, began)

    @_public
    def record(self, seed: int) -> list[Snapshot]:
        """The states of the episode that the agent plays after `reset(seed=seed)`."""
        return timelines.play(self._problem, resolve_seed(seed)).decisions()

    @_public
    def masked_env(self, hidden: Hidden) -> gym.Env:
        """A copy of the env in which the `hidden` features are filled in at every step, for the agent to play."""
        problem = self._problem
        problem.features.coalition(hidden)
        env = problem.simulator.new(problem.seed("masked env"), render_mode=problem.env.render_mode)
        return FilledIn(env, problem.features, hidden, self._samplers(), problem.seed("fill-in"))

    @_public
    def evaluate(
        self, hidden: Hidden = (), *, budget: int | None = None, tolerance: float | None = DEFAULT_TOLERANCE / 2
    ) -> Evaluation:
        """The mean return of whole episodes, undiscounted, with the `hidden` features filled in at every step."""
        question = Question.read(False, budget=budget, tolerance=tolerance)
        coalition = self._problem.features.coalition(hidden)
        return self._judged(lambda judge: selection.evaluate(judge, coalition, question))

    @_public
    def select_features(self, keep: float = 0.95, *, episodes: int | None = None) -> Selection:
        """The smallest set of features found that keeps the share `keep` of the gain in return over seeing nothing.

        The search plays `episodes` with each set that it tries, by default as many as a fixed amount of work allows.
        The choice is confirmed on fresh ones.
        """
        selection.check_keep(keep)
        progress, episodes = self._problem.options.progress, read_count("episodes", episodes)
        return self._judged(lambda judge: selection.select(judge, float(keep), progress), episodes)

    @_public
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the settings and the fitted conditional to a file, so that fitting is paid once. It holds no code."""
        saving.save(path, self._problem, None if self._method()[0] == "exact" else self._sampled.fits)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        agent: Any,
        env: Any,
        *,
        n_jobs: int | None = None,
        progress: bool = True,
        device: str = "cpu",
    ) -> Explainer:
        """Open a saved explainer. An agent or env other than the one that it was fitted for is refused."""
        saved = saving.Saved.read(path)
        explainer = cls(agent, env, n_jobs=n_jobs, progress=progress, device=device, **saved.header["options"])
        with private_globals(explainer.seed):
            saved.restore(explainer._problem, explainer._sampled.fits)
        return explainer

    def _explain(self, states: list[State] | None, question: Question, locator: Locator, many: bool) -> Explanation:
        began = time.perf_counter()
        answers, reason = self._exact_or(
            lambda: self._exact.explain(states, question), lambda: self._sampled.explain(states, question, locator)
        )
        return to_explanation(locator, question, answers, states, many, reason, began)

    def _samplers(self) -> Sequence[Conditional]:
        def exact() -> Sequence[Conditional]:
            return [self._exact.conditional]

        return self._exact_or(exact, lambda: self.fitted.replicates)[0]

    def _method(self) -> tuple[str, str | None]:
        """The method that most questions will get, and the reason."""

        def exact() -> str:
            self._exact.solver.occupancy()
            return "exact"

        return self._exact_or(exact, lambda: "sampled")

    def _judged[T](self, ask: Callable[[selection.Judge], T], episodes: int | None = None) -> T:
        return self._exact_or(
            lambda: ask(selection.ExactJudge(self._exact)), lambda: ask(selection.SampledJudge(self._sampled, episodes))
        )[0]

    def _exact_or[T](self, exact: Callable[[], T], sampled: Callable[[], T]) -> tuple[T, str | None]:
        """The answer by the method that was asked for, and why exact mode was passed over if it was."""
        method, reason = self._problem.options.method, None
        if method != "sampled":
            try:
                return exact(), None
            except (ModelError, TooLargeError) as error:
                if method == "exact":
                    raise
                reason = str(error)
        return sampled(), reason


def _keywords(function: Callable) -> set[str]:
    return {p.name for p in inspect.signature(function).parameters.values() if p.kind is p.KEYWORD_ONLY}


_EXPLAINER_OPTIONS, _QUESTION_OPTIONS = _keywords(Explainer.__init__), _keywords(Question.read)


def _question(has_state: bool, options: dict[str, Any], function: str) -> Question:
    if misplaced := _EXPLAINER_OPTIONS.intersection(options):
        raise InputError(f"{min(misplaced)} is an option of Explainer(...), and cannot change from call to call.")
    refuse_unknown(options, _QUESTION_OPTIONS, function)
    return Question.read(has_state, **options)


def explain(agent: Any, env: Any, state: Any = None, **options: Any) -> Explanation:
    """What each feature of the observation is worth to the agent, in return: at a state, or overall without one.

    It takes the options of `Explainer` and of `Explainer.explain`. For several questions, keep an `Explainer`, which
    collects and fits only once.
    """
    refuse_unknown(options, _EXPLAINER_OPTIONS | _QUESTION_OPTIONS, "explain")
    asked = {name: options.pop(name) for name in _QUESTION_OPTIONS.intersection(options)}
    Question.read(state is not None, **asked)
    return Explainer(agent, env, **options).explain(state, **asked)
