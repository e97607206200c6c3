"""The one place where a game is played: it seeds requests, checks answers and counts the cost."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import count, islice
from math import ceil, inf, isclose
from numbers import Real

import numpy as np

from sverl_gym.errors import BudgetError, InputError
from sverl_gym.randomness import derive_seed
from sverl_gym.shapley.design import GROUPS, Batch, Summary, bounded_zeros, count_groups, student_factor
from sverl_gym.shapley.games import Outcome, ReplicatedGame, Request, has_fixed_cost, read_values

REQUEST_NUMBERS = 2**19
"""A request holds about this many values, or coalition entries, at most."""

BLIND_ROWS = 256
"""The rows of a request made before the number of outputs is known."""

CAUTION = 16
"""Under a hard budget, the first round allows for rows that cost this many times the guess."""

SLACK = 4


class Ledger:
    """A game with a budget."""

    def __init__(
        self,
        game: ReplicatedGame,
        budget: float,
        hard_budget: bool,
        seed: int,
    ) -> None:
        check_positive("budget", budget)
        self.game, self.budget, self.hard_budget = game, budget, hard_budget
        self._seed = seed
        self._seeds = (derive_seed(seed, "request", number) for number in count())
        self.spent, self.planned, self.evaluations = 0.0, 0.0, 0
        self.n_outputs: int | None = None
        self.spread = 0.0

    @cached_property
    def rng(self) -> np.random.Generator:
        return np.random.default_rng(derive_seed(self._seed, "coalitions"))

    @property
    def left(self) -> float:
        return self.budget - self.spent

    @property
    def cautious_cost(self) -> float:
        """A row's cost as first planned for. A masked agent may take far longer than usual to finish."""
        typical, most = self.game.typical_cost, self.game.max_cost
        if not self.hard_budget:
            return typical
        # Without a bound, full caution would leave every modest budget with the fewest groups.
        return min(CAUTION * typical, most) if most < inf else SLACK * typical

    @property
    def affordable_rows(self) -> int:
        return int(self.left / self.cautious_cost + 1e-9)

    @property
    def request_rows(self) -> int:
        if self.n_outputs is None:
            return BLIND_ROWS
        return max(REQUEST_NUMBERS // max(self.n_outputs, self.game.n_players), 1)

    def new_seed(self) -> int:
        return next(self._seeds)

    def require(self, rows: int, purpose: str) -> None:
        """Refuse a budget that cannot pay for `rows` more rows. A soft budget or a guessed cost gets some slack."""
        strict = self.hard_budget and has_fixed_cost(self.game)
        if rows > self.left / self.game.typical_cost * (1 if strict else SLACK) + 1e-9:
            raise self.too_small(purpose, self.spent + rows * self.cautious_cost)

    def too_small(self, purpose: str, enough: float) -> BudgetError:
        # The extra pays for the check for noise, which grows with the budget.
        return BudgetError(
            f"A budget of {self.budget:,.0f} is too small, with {self.game.n_players} features, for {purpose}. "
            f"Use budget={ceil(1.04 * enough) + 8} or more."
        )

    def play(self, jobs: Sequence[tuple[int, Batch]], share: float = 1.0) -> list[Outcome]:
        """Play each `(replicate, batch)`. Under a hard budget they may spend `share` of what is left, by rows."""
        rows = sum(len(batch.streams) for _, batch in jobs)
        per_row = min(self.left * share / rows, self.game.max_cost) if self.hard_budget else inf
        if isclose(per_row, self.game.max_cost):
            per_row = self.game.max_cost  # Rounding must not starve a request that the budget covers in full.
        requests = [self._request(replicate, batch, per_row) for replicate, batch in jobs]
        outcomes = self.game.play(requests, max(self.planned - self.spent, 0))
        return [self._record(*pair) for pair in zip(requests, outcomes, strict=True)]

    def _request(self, replicate: int, batch: Batch, per_row: float) -> Request:
        seed = self.new_seed() if batch.seed is None else batch.seed
        return Request(replicate, batch.coalitions, batch.streams, seed, per_row * len(batch.streams))

    def _record(self, request: Request, outcome: Outcome) -> Outcome:
        self.spent += float(np.sum(outcome.costs))
        self.evaluations += len(request.streams)
        if outcome.values is None and self.game.noisy and self.hard_budget:
            return outcome
        values = read_values(outcome.values, request.coalitions, self.n_outputs)
        self.n_outputs = values.shape[1]
        self.spread = max(self.spread, float(values[:: len(values) // 16 + 1].std(axis=0).max()))
        return Outcome(values, np.asarray(outcome.costs))

    def tabulate(self, coalitions: np.ndarray, reduce: Callable[[np.ndarray], np.ndarray]) -> Summary:
        """Play `coalitions` once on each replicate of a game without noise, and average `reduce(table)`."""
        available = self.game.n_replicates
        replicates = min(available, count_groups(available, self.affordable_rows / len(coalitions)))
        self.require(replicates * len(coalitions), f"{len(coalitions):,} coalitions")
        self.planned = self.spent + replicates * len(coalitions) * self.game.typical_cost
        results = np.stack([reduce(table) for table in self._tables(coalitions, replicates)])
        point = results.mean(axis=0)
        if replicates == 1:
            return Summary(point, results[:0], np.zeros_like(point))
        factor = student_factor(replicates - 1) / np.sqrt(replicates * (replicates - 1))
        return Summary(point, (results - point) * factor, np.zeros_like(point))

    def _tables(self, coalitions: np.ndarray, replicates: int) -> Iterator[np.ndarray]:
        jobs, filled = self._pieces(coalitions, replicates), 0
        while wave := list(islice(jobs, GROUPS if self.n_outputs else 1)):
            for outcome in self.play(wave):
                assert outcome.values is not None
                if not filled:
                    table = bounded_zeros(len(coalitions), outcome.values.shape[1])
                table[filled : filled + len(outcome.values)] = outcome.values
                filled = (filled + len(outcome.values)) % len(coalitions)
                if not filled:
                    yield table

    def _pieces(self, coalitions: np.ndarray, replicates: int) -> Iterator[tuple[int, Batch]]:
        for replicate in range(replicates):
            start = 0
            while len(piece := coalitions[start : start + self.request_rows]):
                yield replicate, Batch(piece, np.zeros(len(piece), int))
                start += len(piece)


def check_positive(name: str, value: object) -> None:
    """Refuse anything but a finite number above zero."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < inf:
        raise InputError(f"{name} must be a finite number above zero; got {value!r}.")
