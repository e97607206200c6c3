"""Sampling in a few growing rounds, until the errors meet the tolerance or the budget is spent."""

from dataclasses import dataclass
from math import ceil, inf, isclose

import numpy as np

from sverl_gym.run import OutOfTime, current_run
from sverl_gym.shapley.blocks import Block, Blocks, Listed
from sverl_gym.shapley.design import Design, Summary
from sverl_gym.shapley.estimates import shows_no_error, standard_error, tells_nothing
from sverl_gym.shapley.exact import MOST_ENUMERATED_PLAYERS
from sverl_gym.shapley.games import has_fixed_cost
from sverl_gym.shapley.ledger import CAUTION, Ledger, check_positive

VALUES_FLOOR, ENDS_FLOOR = 0.05, 0.25
LEAST_GROWTH, MOST_GROWTH = 1.5, 8.0
MARGIN = 1.2
FIRST_GROWTH, EARLY_GROWTH, EARLY_PILOTS = 3.0, 2.0, 4
TRUSTED_STREAMS = 500


@dataclass(frozen=True)
class Goal:
    """When to stop. The first `n_values` rows of the estimate (all, if None) set the size that errors are held to."""

    tolerance: float | None
    scale: float | None
    n_values: int | None = None
    patience: float = 1.0
    """Spend more than this share of the budget only if some value stands out from its error."""

    def __post_init__(self) -> None:
        if self.tolerance is not None:
            check_positive("tolerance", self.tolerance)

    def is_met(self, summary: Summary, spread: float) -> bool:
        """Whether every standard error is within the tolerance. Without one, there is nothing to miss."""
        return self.tolerance is None or bool(
            (standard_error(summary.deviations) <= self.targets(summary.point, spread)).all()
        )

    def shortfall(self, summary: Summary, spread: float, streams: float, replicated: bool) -> float:
        """The multiple of the rows so far that would meet the tolerance, or get as near as more rows can."""
        if self.tolerance is None:
            return inf
        target = self.targets(summary.point, spread)
        if not target.all():
            return TRUSTED_STREAMS / streams
        total, within = (standard_error(summary.deviations) / target) ** 2, (summary.sampling / target) ** 2
        # Only a clear excess over the error within groups is put down to the replicates.
        lasting = np.maximum(total - 2 * within, 0) * replicated
        # Two independent estimates must both be small, so that stopping does not select a lucky one.
        curable = np.maximum(total - lasting, within)
        # An event too rare to have been seen would move the estimate by about its size over the number of streams.
        unseen = min(self._size(summary.point, spread) / target.min(), TRUSTED_STREAMS) / streams
        return max(float((curable / np.maximum(1 - lasting, lasting / 4)).max()), unseen)

    def targets(self, point: np.ndarray, spread: float = 0.0) -> np.ndarray:
        """The standard error `(rows, 1)` that each row may have.

        Floors let an answer of all zeros stop. v(none) and v(all) have the higher one, as they carry the output's
        whole level, which cancels in the values.
        """
        largest = float(np.abs(point[: self.n_values]).max(initial=0))
        floors = np.full((len(point), 1), ENDS_FLOOR)
        floors[: self.n_values] = VALUES_FLOOR
        return (self.tolerance or 0) * np.maximum(largest, floors * self._size(point, spread))

    def _size(self, point: np.ndarray, spread: float) -> float:
        return max(float(np.abs(point).max()), spread) if self.scale is None else self.scale


def sample(ledger: Ledger, design: Design, goal: Goal) -> Summary:
    """Play a pilot, then growing rounds until the errors meet the goal."""
    rounds = _Rounds(ledger, design, goal)
    try:
        while (shortfall := rounds.shortfall(goal)) > 1 and (affordable := rounds.affordable()):
            growth = rounds.growth(shortfall)
            step = design.stride if design.stride > 1 else design.groups
            wanted = ceil(rounds.units * (growth - 1) / step) * step
            if (
                goal.patience < 1
                and growth * ledger.spent > goal.patience * ledger.budget
                and rounds.tell_nothing(goal)
            ):
                break
            planned = rounds.unit_cost * max(wanted, rounds.units * (shortfall - 1))
            ledger.planned = min(ledger.spent + planned, ledger.budget - 0.05 * ledger.hard_budget * ledger.budget)
            # A remnant of the budget would not be worth a round of its own.
            last = affordable < 1.5 * wanted and shortfall > growth
            if rounds.play(affordable if last else min(wanted, affordable)):
                rounds.summary = design.review()
    except OutOfTime:
        if not current_run().stopping:
            raise
        return design.review()
    return rounds.summary


def average(ledger: Ledger, block: Block, goal: Goal) -> Summary:
    """The mean of a block's estimate. Listed coalitions of a game without noise are played just once."""
    if isinstance(block, Listed) and not ledger.game.noisy:
        return ledger.tabulate(block.coalitions, block.reduce)
    return sample(ledger, Blocks(block, ledger.game.n_replicates, ledger.affordable_rows), goal)


def can_enumerate(ledger: Ledger) -> bool:
    """Whether the game is free of noise, and the budget pays for every coalition of every replicate."""
    game = ledger.game
    fits = game.n_replicates * 2**game.n_players <= ledger.affordable_rows
    return not game.noisy and game.n_players <= MOST_ENUMERATED_PLAYERS and fits


class _Rounds:
    """One design's progress, from its pilot on."""

    def __init__(self, ledger: Ledger, design: Design, goal: Goal) -> None:
        self.ledger, self.design = ledger, design
        self.units, self.cost = 0, 0.0
        self._cost_spread = 0.0
        """The standard deviation of one unit's cost, over its mean."""
        ledger.require(design.fewest * design.unit_rows, f"the {design.name} estimator")
        # A whole pilot, wherever it fits, is what lets a larger budget reuse a smaller one's rounds.
        room = int(goal.patience * (ledger.affordable_rows // design.unit_rows))
        cautious = ledger.cautious_cost > 2 * ledger.game.typical_cost
        whole = ledger.game.noisy and (design.pilot <= room or cautious)
        whole |= goal.tolerance is None and isinstance(design, Blocks) and has_fixed_cost(ledger.game)
        units = max(min(design.pilot, room if whole else room // 2), design.fewest)
        cost = units * design.unit_rows * ledger.game.typical_cost
        likely = min(ledger.spent + EARLY_PILOTS * cost, ledger.budget)
        ledger.planned = ledger.budget if goal.tolerance is None else likely
        if self.play(units) < units:
            worst = design.fewest * design.unit_rows * ledger.game.max_cost
            enough = min(max(worst, 2 * ledger.budget), CAUTION * ledger.budget)
            raise ledger.too_small(f"the first {units * design.unit_rows} rollouts to end", enough)
        self.summary = design.review()

    @property
    def unit_cost(self) -> float:
        return max(self.cost, 1.0) / self.units * self.design.relative_cost

    def growth(self, shortfall: float) -> float:
        """A noisy game's rounds do not depend on the goal, so that a stricter goal can reuse a looser one's work."""
        if not self.ledger.game.noisy or self.design.stride > 1:
            return float(np.clip(MARGIN * shortfall, LEAST_GROWTH, MOST_GROWTH))
        pilots = self.units / self.design.pilot
        return FIRST_GROWTH if pilots < 1 else EARLY_GROWTH if pilots < EARLY_PILOTS else LEAST_GROWTH

    def shortfall(self, goal: Goal) -> float:
        errors = standard_error(self.summary.deviations)[: goal.n_values]
        if getattr(self.ledger.game, "rare_events", False) and shows_no_error(errors, self.summary.point):
            return inf
        # Each unit is a stream, and a design that cycles through all the streams can have missed none.
        streams = self.units if self.design.stride == 1 else inf
        return goal.shortfall(self.summary, self.ledger.spread, streams, self.ledger.game.n_replicates > 1)

    def tell_nothing(self, goal: Goal) -> bool:
        rows = slice(goal.n_values)
        return tells_nothing(self.summary.point[rows], standard_error(self.summary.deviations)[rows])

    def affordable(self) -> int:
        """How many units the next round may have; zero if it is not worth playing."""
        game, left = self.ledger.game, self.ledger.left
        certain = int(left / (game.max_cost * self.design.unit_rows) + 1e-9)
        if isclose(self.cost, self.units * self.design.unit_rows * game.max_cost):
            return max(certain - certain % self.design.stride, 0)
        units = left / self.unit_cost
        if self.ledger.hard_budget and units > 0:
            # Discarding a round wastes it and favours short rollouts, so leave each allowance ample room.
            rows = getattr(game, "pooled_rows", 0) / self.design.unit_rows
            sharing = max(min(rows, units / 2), units / self.design.groups)
            units /= 1.1 + 4 * self._cost_spread * np.sqrt(1 / sharing + 1 / self.units)
        units = max(int(units), certain)
        return units if units >= self.units / 10 else 0

    def play(self, units: int) -> int:
        """Play a round in waves of one bounded request per group, and return how many units were kept."""
        design, before = self.design, self.units
        while units:
            most = int(min(max(self.ledger.request_rows // design.unit_rows, 1), design.largest)) * design.groups
            wave = min(units, most)
            if not self._play_wave(wave, wave / units):
                break
            units -= wave
        return self.units - before

    def _play_wave(self, units: int, share: float) -> bool:
        design, ledger = self.design, self.ledger
        counts = np.bincount(np.arange(self.units, self.units + units) % design.groups)
        batches = {int(group): design.draw(int(counts[group]), ledger.rng) for group in np.flatnonzero(counts)}
        jobs = [(group % ledger.game.n_replicates, batch) for group, batch in batches.items()]
        if not self.units and ledger.hard_budget and units * design.unit_rows > ledger.affordable_rows:
            # The pilot may only just fit, so each request in turn gets all that is left.
            outcomes = [ledger.play([job])[0] for job in jobs]
        else:
            outcomes = ledger.play(jobs, share)
        tables = [outcome.values for outcome in outcomes if outcome.values is not None]
        if len(tables) < len(outcomes):
            self._cost_spread = 2 * self._cost_spread + 1
            return False
        for (group, batch), values, outcome in zip(batches.items(), tables, outcomes, strict=True):
            design.absorb(group, batch, values, outcome.costs)
        costs = np.array([outcome.costs.sum() for outcome in outcomes])
        rates = costs / counts[counts > 0]
        self._cost_spread = float(rates.std() / (rates.mean() or 1) * np.sqrt(units / len(rates)))
        self.units += units
        self.cost += float(costs.sum())
        return True
