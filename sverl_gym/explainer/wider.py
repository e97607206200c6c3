"""If hiding features for one step costs no return, find for how many steps it does, and explain that."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from sverl_gym.errors import BudgetError, EndlessError, ModelError, TooLargeError
from sverl_gym.explainer.exact import ExactMode
from sverl_gym.explainer.locating import Locator, State
from sverl_gym.explainer.options import Question
from sverl_gym.explainer.sampled import SampledMode
from sverl_gym.games.performance import PerformanceGame
from sverl_gym.results import Explanation
from sverl_gym.run import OutOfTime
from sverl_gym.shapley import Request

PATIENCE = 0.35
"""The share of its budget that a local question takes to find that nothing differs from zero."""

_STRETCHES = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_PAIRS = 32
_CLEAR, _FAINT = 5.0, 3.0
"""A loss, in standard errors, that can be shared out among the features, and one that is merely there."""
_EFFORT, _TOLERANCE, _ATTEMPTS = 0.5, 0.05, 3
_STEPS_AFTER, _LONG_EPISODE = 150, 600
_NO_COST = "Even with every feature hidden for {} steps from here, no loss of return shows."
_NO_ROOM = "There was no budget or time left to find how long a blind stretch must be to cost return."
_ENDLESS = "After a blind stretch from here, the agent may never finish. Pass a `horizon` to measure what that costs."

type Ask = Callable[[Question], Explanation]


def applies(question: Question, states: Sequence[State] | None, many: bool) -> bool:
    return question.kind == "performance" and question.scope == "local" and states is not None and not many


def solved(result: Explanation, exact: ExactMode, state: State, question: Question, ask: Ask) -> Explanation:
    """`result` with its wider explanation, if that too can be solved. Exact mode never goes on to sampling for it."""
    ends = np.outer([False, True], np.ones(len(result.feature_names), bool))

    def costs(steps: int) -> bool:
        none, full = exact.solver.game(state.row, "performance", steps, question.start)(ends)[:, 0]
        return bool(abs(full - none) > 1e-9 * max(abs(full), abs(none)))

    with suppress(ModelError, TooLargeError, EndlessError):
        longest = min(exact.problem.world.longest(exact.problem.options.horizon) or _STRETCHES[-1], _STRETCHES[-1])
        upper = next(
            (steps for steps in (*(2**power for power in range(1, longest.bit_length())), longest) if costs(steps)), 0
        )
        if not upper:
            return replace(result, notes=(*result.notes, _NO_COST.format(longest)))
        steps = bisect_left(range(upper), True, lo=upper // 2 + 1, key=costs)
        return replace(result, wider=ask(replace(question, scope=steps, effects=False)))
    return result


def played(
    result: Explanation, sampled: SampledMode, locator: Locator, state: State, question: Question, ask: Ask
) -> Explanation:
    """`result` with its wider explanation, from what is left of the budget."""
    search, wider, note = _Search(sampled, locator, state, result.cost["env_steps"], question.budget), None, _NO_ROOM
    try:
        stretches = search.stretches()
        note = _NO_ROOM if stretches else _NO_COST.format(search.ladder[-1])
        for steps in stretches[:_ATTEMPTS]:
            budget = question.budget and max(int(search.left), 1)
            tolerance = question.tolerance and max(question.tolerance, _TOLERANCE)
            asked = Question("performance", steps, question.start, question.estimator, budget, tolerance, False)
            wider = ask(replace(asked, effort=_EFFORT, horizon=search.horizon(steps)))
            search.spent += wider.cost["env_steps"]
            if wider.significant().any() or question.budget or "stopped_by" in wider.diagnostics:
                break
    except BudgetError, OutOfTime:
        pass
    except EndlessError:
        note = _ENDLESS
    cost = {**result.cost, "env_steps": round(search.spent)}
    return replace(result, wider=wider, cost=cost, notes=result.notes if wider else (*result.notes, note))


class _Search:
    """Plays pairs of rollouts from the state, one with everything hidden for a stretch and one with nothing."""

    def __init__(self, mode: SampledMode, locator: Locator, state: State, spent: float, budget: int | None) -> None:
        problem, options = mode.problem, mode.problem.options
        self._mode, self._settings = mode, problem.rollout_settings(options.gamma, options.horizon)
        self._starts = mode.starts_at(state, locator)
        self.spent, self._budget = spent, budget or np.inf
        longest = min(self._settings.longest, 4 * self._settings.episode_length)
        self.ladder = _STRETCHES[: bisect_left(_STRETCHES, longest) + 1]
        self._losses: dict[int, float] = {}

    @property
    def left(self) -> float:
        return self._budget - self.spent

    def horizon(self, steps: int) -> int | None:
        """In long and costly episodes, only the steps soon after the stretch count. The rest add mostly noise."""
        settings = self._settings
        costly = settings.typical > _LONG_EPISODE and not settings.world.value.steps_as_a_batch
        return steps + _STEPS_AFTER if costly else settings.horizon

    def stretches(self) -> Sequence[int]:
        """The shortest stretch with a clear loss, and some longer ones to fall back on."""
        first = bisect_left(self.ladder, True, key=lambda steps: self._loss(steps) >= _CLEAR)
        best = max(self._losses, key=self._losses.__getitem__)
        return self.ladder[first::2] or [best] * (self._losses[best] >= _FAINT)

    def _loss(self, steps: int) -> float:
        """In standard errors."""
        game = PerformanceGame(
            replace(self._settings, horizon=self.horizon(steps)),
            self._mode.fits.models("performance", at_states=True),
            self._starts,
            steps,
        )
        pairs = int(np.clip(self.left / 16 / (2 * game.typical_cost), _PAIRS // 4, _PAIRS))
        coalitions, allowance = np.outer([False, True], np.ones(game.n_players, bool)), self.left / pairs
        seeds = (self._mode.problem.seed("wider", steps, pair) for pair in range(pairs))
        requests = [Request(pair, coalitions, np.zeros(2, int), seed, allowance) for pair, seed in enumerate(seeds)]
        outcomes = game.play(requests)
        self.spent += sum(outcome.costs.sum() for outcome in outcomes)
        if any(outcome.values is None for outcome in outcomes):
            raise BudgetError
        returns = np.array([np.ravel(outcome.values) for outcome in outcomes])
        losses, rounding = returns[:, 1] - returns[:, 0], 1e-9 * np.abs(returns).max() + 1e-300
        # Scaled to the full number of pairs, so that a small budget looks for the same stretch.
        self._losses[steps] = float(losses.mean() * np.sqrt(_PAIRS) / (losses.std(ddof=1) + rounding))
        return self._losses[steps]
