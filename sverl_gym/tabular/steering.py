"""Choosing actions that put a model to the test."""

import numpy as np

from sverl_gym.errors import TooLargeError
from sverl_gym.tabular.model import ENDED, Model
from sverl_gym.tabular.regions import explore

_MOST_PAIRS = 20_000
_MOST_TRIES = 30
_MOST_SWEEPS = 20_000


class Steering:
    """Leads the way to what has not been seen: each action in each state, with each of its rewards and endings.

    Random play would hardly ever reach the goal of a maze, so it would miss a wrapper that changes only that reward.
    """

    def __init__(self, model: Model) -> None:
        self._region = region = explore(model, model.starts, most_pairs=_MOST_PAIRS)
        self._places = {state: place for place, state in enumerate(region.states.tolist())}
        outcomes, counts = model.outcomes(region.states[region.origins], region.actions)
        kinds = list(zip(outcomes["reward"].tolist(), (outcomes["state"] == ENDED).tolist(), strict=True))
        self._unseen = [set(kinds[last - count : last]) for count, last in zip(counts, counts.cumsum(), strict=True)]
        self._tries_left = np.full(len(counts), _MOST_TRIES)
        self._sweeps_left = _MOST_SWEEPS
        self._nearness = np.zeros(len(region.states))
        self._plan = np.zeros(len(counts))
        self._hopeless = np.zeros(len(region.states), bool)
        self._pair = 0

    @classmethod
    def if_small(cls, model: Model) -> Steering | None:
        try:
            return cls(model)
        except TooLargeError:
            return None

    @property
    def finished(self) -> bool:
        return self._sweeps_left <= 0 or not self._tries_left.any()

    def choose(self, state: int) -> int | None:
        """The next action, or None if nothing new can be reached from here."""
        place = self._places[state]
        first, last = self._region.bounds[place : place + 2]
        scores = self._tries_left[first:last]
        if not scores.any():
            # The plan is stale if it does not cover this state, or still takes it for a target.
            if not self._hopeless[place] and self._nearness[place] in (0, 1):
                self._replan(place)
            if self._hopeless[place]:
                return None
            scores = self._plan[first:last]
        self._pair = first + scores.argmax()
        return int(self._region.actions[self._pair])

    def record(self, reward: float, ended: bool) -> None:
        """Note the outcome of the action last chosen."""
        self._unseen[self._pair].discard((reward, ended))
        left = self._tries_left[self._pair] if self._unseen[self._pair] else 0
        self._tries_left[self._pair] = max(left - 1, 0)

    def _replan(self, place: int) -> None:
        """Value iteration on the discounted chance of reaching a target, until the chance from `place` settles."""
        targets = self._region.max_by_state(self._tries_left) > 0
        self._nearness = targets.astype(float)
        while True:
            self._sweeps_left -= 1
            before, self._plan = self._nearness, 0.98 * (self._region.moves @ self._nearness)
            self._nearness = np.maximum(targets, self._region.max_by_state(self._plan))
            if 0 < self._nearness[place] < 1.01 * before[place]:
                return
            if not self._nearness[place] and np.count_nonzero(self._nearness) == np.count_nonzero(before):
                self._hopeless = self._nearness == 0
                return
