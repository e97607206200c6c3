"""Every SVERL game, solved exactly on a model."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from sverl_gym.equations import require_finite
from sverl_gym.errors import TooLargeError
from sverl_gym.run import current_run
from sverl_gym.shapley import Estimate, Game, all_coalitions, exact_values
from sverl_gym.tabular import counting
from sverl_gym.tabular.behaviour import Behaviour
from sverl_gym.tabular.lasting_games import MOST_WEIGHTS, LastingGame
from sverl_gym.tabular.model import Model, too_large
from sverl_gym.tabular.regions import MOST_PAIRS, MOST_STATES
from sverl_gym.tabular.state_games import StateGames
lazy from sverl_gym.features import Features
lazy from sverl_gym.policy import Policy

type Scope = str | int

_MOST_TABLE_CELLS = 2**24
_COUNTING_WORK = 2**22
_MOST_AVERAGE_WORK = 5e8


class Solver:
    """Answers questions about one policy in one model, expanding the model only as far as each needs.

    `horizon` is the most steps in a return, the time limit included; `time_limit` alone shapes the occupancy. A
    question names a `kind`, a `scope` ("local", "global" or a number of steps) and rows, or in their place the `start`
    states to average over ("occupancy" or "initial"). One that is too large raises `TooLargeError`.
    """

    def __init__(
        self,
        model: Model,
        policy: Policy,
        features: Features,
        *,
        gamma: float,
        horizon: int | None,
        time_limit: int | None,
        critic_scale: float = 1.0,
    ) -> None:
        self._model, self._n = model, len(features)
        self._names = features.names
        most_visited = MOST_STATES if 2**self._n < _MOST_TABLE_CELLS else counting.MOST_STATES
        self._behaviour = Behaviour(model, policy, gamma, horizon, time_limit, most_visited)
        self._games = StateGames(self._behaviour, features, critic_scale)
        self._global_tables: dict[int, np.ndarray] = {}

    def explain(self, rows: np.ndarray | None, kind: str, scope: Scope, start: str) -> list[Estimate]:
        """The Shapley values at each row `(S, D)`, or without rows their one mean over the start states."""
        if _lasts(kind, scope) and rows is None and not self._global_tables:
            self._lasting_game(self._model.starts, scope)  # refuses a huge job before its occupancy is solved
        states, weights = self._starts(start) if rows is None else (self._behaviour.locate(rows), None)
        distinct = list(dict.fromkeys(states.tolist()))
        if _lasts(kind, scope):
            estimates = self._explain_lasting(distinct, scope)
        else:
            if weights is not None:
                self._require_small_average(len(states), kind, min(2**self._n * self._width(kind), _COUNTING_WORK))
            estimates = self._explain_each(np.array(distinct), kind, scope)
        by_state = dict(zip(distinct, estimates, strict=True))
        results = [by_state[state] for state in states.tolist()]
        return results if weights is None else [_mean(results, weights)]

    def game(self, row: np.ndarray | None, kind: str, scope: Scope, start: str) -> Game:
        """The game behind `explain`, from coalitions `(m, n)` to values `(m, k)`."""
        states, weights = self._starts(start) if row is None else (self._behaviour.locate(row[None]), np.ones(1))
        if _lasts(kind, scope):
            lasting = LastingGame(self._games, states, scope)
            return lambda coalitions: self._finite(lasting(coalitions)[:, : len(states)] @ weights[:, None], coalitions)
        if len(states) == 1:
            return next(self._games.build(states, kind, scope))
        self._require_small_average(len(states), kind, 0)

        def mean(coalitions: np.ndarray) -> np.ndarray:
            self._require_small_average(len(states), kind, len(coalitions) * self._width(kind))
            games = self._games.build(states, kind, scope)
            return np.asarray(sum(weight * game(coalitions) for weight, game in zip(weights, games, strict=True)))

        return mean

    def occupancy(self) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """The rows, weights and action masks of the visited states."""
        states, weights = self._behaviour.occupancy
        return self._model.rows[states], weights.copy(), self._model.env_masks(states)

    def starts(self, start: str) -> tuple[np.ndarray, np.ndarray]:
        """The rows and weights of the states that a question without rows averages over."""
        states, weights = self._starts(start)
        return self._model.rows[states], weights

    def masks(self, rows: np.ndarray) -> np.ndarray | None:
        return self._model.env_masks(self._behaviour.locate(rows))

    def reachable(self) -> tuple[np.ndarray, np.ndarray | None]:
        """The rows and action masks of all non-terminal states that legal play can reach."""
        states = self._behaviour.reachable
        return self._model.rows[states], self._model.env_masks(states)

    def action_values(self, rows: np.ndarray, steps: int | None = None) -> np.ndarray:
        """The policy's true action values `(S, A)`, over the horizon or so many `steps`. An illegal action has NaN."""
        states, repeats = np.unique(self._behaviour.locate(rows), return_inverse=True)
        values = self._unmasked(self._behaviour.action_values(states, steps or self._behaviour.horizon))
        return np.where(self._model.masks[states], values, np.nan)[repeats]

    def value_source(self, kind: str) -> str:
        """Where the numbers come from that the kinds "value" and "q" explain."""
        return "the agent's critic" if self._games.has_critic(kind) else "the policy's true value, solved exactly"

    def _starts(self, start: str) -> tuple[np.ndarray, np.ndarray]:
        return self._behaviour.occupancy if start == "occupancy" else (self._model.starts, self._model.start_probs)

    def _width(self, kind: str) -> int:
        """How many numbers a game at one state keeps for each coalition."""
        return 2 if kind == "value" else (2 if kind == "q" else 1) * self._model.n_actions + 1

    def _explain_each(self, states: np.ndarray, kind: str, scope: Scope) -> Iterator[Estimate]:
        games = current_run().in_time(self._games.build(states, kind, scope))
        if 2**self._n * self._width(kind) <= _MOST_TABLE_CELLS:
            coalitions = all_coalitions(self._n)
            return (_enumerated(game(coalitions)) for game in games)
        count = partial(counting.count_coalitions, n_outputs=self._width(kind))
        return (count(self._games.deciding_agreement(state), game) for state, game in zip(states, games, strict=True))

    def _explain_lasting(self, states: list[int], scope: Scope) -> Iterator[Estimate]:
        # A global game is solved for every state that it passes through, so later questions come free.
        tables = self._global_tables if scope == "global" else {}
        if not tables.keys() >= set(states):
            game = self._lasting_game(np.array(states), scope)
            tables.clear()
            tables.update(zip(game.states.tolist(), game(all_coalitions(self._n)).T, strict=True))
        table = self._finite(np.column_stack([tables[state] for state in states]), all_coalitions(self._n))
        values = exact_values(table)
        return (
            Estimate.exact(values[:, [i]], table[0, [i]], table[-1, [i]], evaluations=len(table))
            for i in range(len(states))
        )

    def _lasting_game(self, states: np.ndarray, scope: Scope) -> LastingGame:
        """The game, if it can be played for every coalition."""
        try:
            return LastingGame(self._games, states, scope, 2**self._n)
        except TooLargeError as error:
            raise too_large(
                f"keeping features hidden takes a solution for each of 2**{self._n} coalitions, which leaves room for "
                f"{min(MOST_PAIRS, MOST_WEIGHTS >> self._n):,} pairs of a state and an action, and this needs more",
                "scope='local'",
                "fewer features by grouping them",
            ) from error

    def _require_small_average(self, count: int, kind: str, cells_each: int) -> None:
        work = count * (cells_each + len(self._behaviour.occupancy[0]) * (self._n + self._width(kind)))
        if work > _MOST_AVERAGE_WORK:
            raise too_large(
                f"the mean over {count:,} states with {self._n} features takes about {work:.0e} operations, and the "
                f"limit is {_MOST_AVERAGE_WORK:.0e}",
                "chosen states",
                "start='initial'",
            )

    def _finite(self, returns: np.ndarray, coalitions: np.ndarray) -> np.ndarray:
        return require_finite(returns, coalitions, self._names)

    def _unmasked(self, returns: np.ndarray) -> np.ndarray:
        return self._finite(returns[None], np.ones((1, self._n), bool))[0]


def _lasts(kind: str, scope: Scope) -> bool:
    """Whether the question hides features in other states than the explained one."""
    return kind == "performance" and scope not in ("local", 1)


def _enumerated(table: np.ndarray) -> Estimate:
    return Estimate.exact(exact_values(table), table[0].copy(), table[-1].copy(), evaluations=len(table))


def _mean(estimates: list[Estimate], weights: np.ndarray) -> Estimate:
    values, base, full = (
        np.tensordot(weights, [getattr(estimate, part) for estimate in estimates], 1)
        for part in ("values", "base", "full")
    )
    return Estimate.exact(values, base, full, estimates[0].estimator, sum(e.evaluations for e in estimates))
