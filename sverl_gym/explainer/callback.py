"""Explaining an SB3 agent while it trains."""

import warnings
from contextlib import suppress
from dataclasses import replace
from typing import Any, Unpack

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Figure, TensorBoardOutputFormat

from sverl_gym.explainer import pipeline
from sverl_gym.explainer.exact import ExactMode
from sverl_gym.explainer.explainer import split_options
from sverl_gym.explainer.locating import Locator
from sverl_gym.explainer.options import AllOptions, Options, Question, read_count
from sverl_gym.explainer.problem import Problem
from sverl_gym.explainer.sampled import SampledMode
from sverl_gym.explainer.typical_states import require_sizes
from sverl_gym.randomness import private_globals
from sverl_gym.results import Comparison, Explanation
from sverl_gym.rollouts.world import World
lazy from sverl_gym import plots

_TOLERANCE, _EFFORT, _STATES = 0.05, 0.2, 32_000
_NOT_ON_SCREEN = ("stdout", "log")


class ExplainCallback(BaseCallback):
    """Explains the agent overall `every` so many steps, and logs each feature's value and share under `sverl/`.

    The training goes on exactly as it would without it. A checkpoint that fails gives a warning, and is left out.

    Args:
        env: the env to explain in. By default the model's own, of which only copies are played.
        options: those of `explain`. The defaults are quicker: a tolerance of 0.05 and a fifth of the budget.
    """

    def __init__(
        self, every: int = 20_000, env: Any = None, *, verbose: int = 0, **options: Unpack[AllOptions]
    ) -> None:
        super().__init__(verbose)
        fixed, asked = split_options({"tolerance": _TOLERANCE, **options}, False, "ExplainCallback")
        self.every, self._env = read_count("every", every) or 20_000, env
        self._options = Options.read({"progress": False, "n_jobs": 1, **fixed})
        self._question, self._seconds = (
            replace(Question.read(False, **asked), effort=_EFFORT),
            self._options.seconds(asked),
        )
        self.history = Comparison((), (), over_training=True)
        """The explanations so far, by training step."""
        self.errors: dict[int, Exception] = {}
        self._known: tuple[World, float] | None = None
        self._last = 0

    def _on_training_start(self) -> None:
        self._last = self.num_timesteps
        if self.history.names and self.num_timesteps < int(self.history.names[-1]):  # the count has been reset
            self.history, self._known = Comparison((), (), over_training=True), None

    def _on_step(self) -> bool:
        step = self.num_timesteps
        if step // self.every > self._last // self.every:
            try:
                self.history = Comparison(
                    (*self.history.names, step), (*self.history.explanations, require_sizes(self._explain())), True
                )
                self._log(step)
            except Exception as error:  # whatever went wrong, the training is worth more
                self.errors[step] = error
                with suppress(Warning):  # which is raised if warnings are errors
                    warnings.warn(
                        f"ExplainCallback failed at step {step:,}: {type(error).__name__}: {error}", stacklevel=2
                    )
        self._last = step
        return True

    def _explain(self) -> Explanation:
        options = self._options
        with private_globals(options.seed):
            problem = Problem(self.model, self.training_env if self._env is None else self._env, options)
        with problem.running(self._seconds):
            problem.examine(known=self._known)
            self._known = problem.world, problem.occupancy.step_seconds
            problem.options = replace(
                options, n_states=options.n_states or min(_STATES, problem.occupancy.most_states // 5)
            )
            return pipeline.answer(
                ExactMode(problem), SampledMode(problem), Locator(problem), self._question, lambda: None
            )

    def _log(self, step: int) -> None:
        history = self.history
        for group, result in (("value", history.worth(step)), ("share", history.share(step))):
            for name, number in zip(result.feature_names, result.values.tolist(), strict=True):
                self.logger.record(f"sverl/{group}/{name}", number, exclude=_NOT_ON_SCREEN)
        if any(isinstance(output, TensorBoardOutputFormat) for output in self.logger.output_formats):
            figure = Figure(plots.figure(history), close=False)
            self.logger.record("sverl/history", figure, exclude=(*_NOT_ON_SCREEN, "json", "csv"))
        self.logger.record("time/total_timesteps", step, exclude="tensorboard")
        self.logger.dump(step)
        if self.verbose:
            print(history.explanations[-1])
