"""What sampled mode collects and fits, each thing once and only when it is first needed."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sverl_gym.arrays import thin
from sverl_gym.conditionals import Conditional, Ensemble, Fitted, Source, Visits, fit_conditional
from sverl_gym.conditionals.surrogate import Surrogate, fit_surrogates
from sverl_gym.errors import InputError, TooLargeError
from sverl_gym.explainer.locating import Locator, State
from sverl_gym.explainer.problem import Problem
from sverl_gym.features import Columns
from sverl_gym.games.returns import regress_returns
from sverl_gym.games.setting import Models
from sverl_gym.games.targets import AgentTarget, Target
from sverl_gym.rollouts.acting import View
from sverl_gym.rollouts.masking import split_masks, with_masks
from sverl_gym.rollouts.occupancy import MOST_BYTES, Episodes
from sverl_gym.run import OutOfTime, current_run
from sverl_gym.shapley.design import FEWEST_GROUPS, GROUPS
from sverl_gym.workers import Broadcast

_EXPLORED_FOR_CONSTANTS = 1000
_SHARES_OF_TIME = (0.45, 0.45, 0.45, 1.0)
"""Of the time left, for each attempt to collect and fit."""
_COLLECTING_SHARE = 0.5
_SURROGATE_MICROSECONDS = 1.5


@dataclass(frozen=True)
class _OnMaskedRows:
    """A target as conditionals call it: on rows that carry their action masks. An illegal action has no q."""

    target: Target
    n_columns: int

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        view = View(*split_masks(rows, self.n_columns))
        current_run().check()
        values = self.target(0, view, None)
        return values if view.legal is None or self.target.kind != "q" else np.where(view.legal, values, np.nan)


class FitCache:
    """The visited states, the conditional, and the functions of a state that are explained."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.fitted: Fitted | None = None
        self.states_in_time: int | None = None
        """The `n_states` that there was time for, if that was less than wanted."""
        self._seconds_given, self._asked_for = 0.0, 0
        self.surrogates: dict[str, list[Surrogate]] = {}
        self._surrogate_models: dict[str, Models] = {}
        self._targets: dict[str, Broadcast] = {}
        n_states, row_bytes = problem.options.n_states, problem.layout.n_columns * problem.layout.dtype.itemsize
        if n_states and n_states * (row_bytes + 32) > MOST_BYTES:
            raise TooLargeError(
                f"n_states={n_states:,} would take {n_states * (row_bytes + 32) >> 20:,} MB, and the limit is "
                f"{MOST_BYTES >> 20:,} MB. Use at most {MOST_BYTES // (row_bytes + 32):,}."
            )

    def fit(self, later_seconds: float = 0.0) -> Fitted:
        """Collect and fit, unless that is done. With too little time it takes fewer states, and notes how many.

        `later_seconds` is a guess at the work that will follow, for the progress bar.
        """
        run, problem = current_run(), self.problem
        if self.fitted and (self.states_in_time is None or run.max_seconds <= self._seconds_given):
            return self.fitted
        run.later_seconds = later_seconds
        size = problem.options.n_states
        for share in _SHARES_OF_TIME if problem.logged is None else (1.0,):
            try:
                with run.limited(share):
                    self.adopt(self._fit(size, share < 1))
                break
            except OutOfTime:
                if share == 1:
                    raise
                occupancy = problem.occupancy
                affordable = (
                    occupancy.collected + _COLLECTING_SHARE * share * run.seconds_left / occupancy.step_seconds / 1.5
                )
                size = max(int(min(affordable, self._asked_for / 2)), 1)
        self.states_in_time = None if size == problem.options.n_states else size
        self._seconds_given, run.later_seconds = run.max_seconds, 0.0
        return self.conditional

    def adopt(self, fitted: Fitted) -> None:
        """Take on a fit, and forget whatever followed from an earlier one."""
        if self.fitted:
            vars(self).update(vars(FitCache(self.problem)))
            for name in [name for name in vars(self) if isinstance(getattr(FitCache, name, None), cached_property)]:
                del vars(self)[name]
        self.fitted = fitted

    @property
    def conditional(self) -> Fitted:
        assert self.fitted, "fit() comes first"
        return self.fitted

    def _fit(self, n_states: int | None, may_give_up: bool) -> Fitted:
        problem, options = self.problem, self.problem.options
        collecting, collected = problem.logged is None, 0

        def collect(count: int, states: int) -> list[Visits]:
            nonlocal collected
            self._asked_for = count * states
            if n_states:  # each group needs a whole episode
                count = min(count, max(int(n_states / problem.world.profile.episode_length), FEWEST_GROUPS))
            with current_run().limited(_COLLECTING_SHARE if may_give_up else 1):
                groups = problem.occupancy.groups(count, self._asked_for // count)
            collected = sum(len(group.rows) for group in groups)
            return [group.visits() for group in groups]

        source = Source(
            *self._columns,
            outputs=_OnMaskedRows(AgentTarget(problem.policy, "policy"), problem.layout.n_columns),
            collect=collect if collecting else None,
            most_states=problem.occupancy.most_states if collecting else 0,
            logged=None if collecting else self._logged(),
            explored=(lambda: problem.exploration.distinct_states(collected)) if collecting else None,
        )
        return fit_conditional(
            options.conditional,
            source,
            n_states=n_states,
            seed=problem.seed("conditional"),
            workers=problem.workers,
            device=options.device,
        )

    @cached_property
    def samplers(self) -> Models:
        return self._as_models(self.conditional.replicates)

    @cached_property
    def episode_samplers(self) -> Models:
        return self._as_models(self.conditional.for_episodes) if self.conditional.retraces else self.samplers

    @cached_property
    def _state_samplers(self) -> Models:
        return self._as_models(found) if (found := self.conditional.sharpened) else self.samplers

    def alternative_to(self, models: Models) -> Models | None:
        """The second conditional, by which the error of the first is measured. Counting and the like have none."""
        return self._coarser if models is self.samplers else self.samplers

    @cached_property
    def _coarser(self) -> Models | None:
        return self._as_models(found) if (found := self.conditional.alternatives) else None

    def _as_models(self, replicates: list[Conditional]) -> Models:
        return Models(Broadcast(Ensemble(replicates)), self.conditional.cost)

    def models(self, kind: str, at_states: bool = False) -> Models:
        """What stands in for the hidden features in a question of this kind, at given states or all over."""
        problem, actions = self.problem, self.problem.policy.actions
        if problem.options.conditional != "surrogate":
            if kind == "performance":
                return self.samplers if at_states else self.episode_samplers
            return self._state_samplers if at_states else self.samplers
        if problem.policy.memory_size or (kind in ("performance", "q") and not actions.discrete):
            raise InputError(
                f"conditional='surrogate' gives only expected outputs, and kind={kind!r} with this agent needs drawn "
                "states. Use conditional='auto' or 'vae'."
            )
        kind = "policy" if kind == "performance" else kind
        if kind not in self.surrogates:
            self.surrogates[kind] = fit_surrogates(
                self.conditional.visits,
                _OnMaskedRows(self.target(kind).value, problem.layout.n_columns),
                *self._columns,
                probabilities=kind == "policy" and actions.discrete,
                seed=problem.seed("surrogate", kind),
                workers=problem.workers,
                device=problem.options.device,
            )
        if kind not in self._surrogate_models:
            self._surrogate_models[kind] = Models(Broadcast(Ensemble(self.surrogates[kind])), _SURROGATE_MICROSECONDS)
        return self._surrogate_models[kind]

    def target(self, kind: str) -> Broadcast:
        if kind not in self._targets:
            self._targets[kind] = Broadcast(self._target(kind))
        return self._targets[kind]

    def value_source(self, kind: str) -> str:
        own = isinstance(self.target(kind).value, AgentTarget)
        return "the agent's critic" if own else "the policy's value, regressed on Monte Carlo returns"

    @cached_property
    def n_states(self) -> int:
        return sum({id(part.rows): len(part) for part in self.conditional.visits}.values())

    @cached_property
    def episodes(self) -> list[Episodes]:
        """The agent's own episodes, in one independent group for each replicate."""
        occupancy, count = self.problem.occupancy, self.samplers.groups
        states = self.n_states if self.problem.logged is None else min(GROUPS * 2000, occupancy.most_states)
        return occupancy.groups(count, states // count)

    @cached_property
    def repeatable(self) -> bool:
        """Whether the agent always gives the same answer at a state."""
        policy, rows = self.problem.policy, self.conditional.visits[0].rows
        if self.problem.examined and self.problem.world.profile.random_agent:
            return not policy.opaque
        return not policy.opaque or not policy.varies(*split_masks(thin(rows, 500), self.problem.layout.n_columns))

    def varying(self, rows: np.ndarray | None, rollouts: bool) -> np.ndarray:
        """The features that take more than one value: in the visited states, in `rows`, or under random actions."""
        problem = self.problem
        reference, varies = self._first_row, self._varies_in_visits
        if rows is not None:
            varies = varies | (rows != reference).any(axis=0)
        counted = self.conditional.name == "empirical" and problem.logged is None
        if not varies.all() and (rollouts or counted):
            explored = problem.exploration.at_least(
                min(_EXPLORED_FOR_CONSTANTS, problem.occupancy.most_states // 8, self.n_states)
            )
            varies = varies | (explored.rows != reference).any(axis=0)
        return np.bincount(problem.features.owner, varies) > 0

    @cached_property
    def _first_row(self) -> np.ndarray:
        return self.conditional.visits[0].rows[0, : self.problem.layout.n_columns]

    @cached_property
    def _varies_in_visits(self) -> np.ndarray:
        parts = {id(part.rows): part.rows[:, : len(self._first_row)] for part in self.conditional.visits}.values()
        return np.any([(rows != self._first_row).any(axis=0) for rows in parts], axis=0)

    @cached_property
    def _columns(self) -> tuple[Columns, np.ndarray]:
        """The columns that a conditional sees, and the feature that owns each."""
        problem = self.problem
        flags = sum(problem.policy.actions.counts) if problem.has_masks else 0
        return problem.layout.columns.with_flags(flags), np.pad(problem.features.owner, (0, flags), constant_values=-1)

    def _target(self, kind: str) -> Target:
        problem, options = self.problem, self.problem.options
        if kind == "policy":
            return AgentTarget(problem.policy, kind)
        if problem.policy.has_q if kind == "q" else problem.policy.has_value:
            return AgentTarget(problem.policy, kind, problem.critic_scale)
        if problem.logged is not None:
            raise InputError(
                f"The agent ({problem.policy.name}) has no critic for kind={kind!r}, and states= holds no rewards to "
                "learn one from. Leave out states= so that the agent can be run, or use kind='policy'."
            )
        recur = self.conditional.name == "empirical"
        settings = problem.rollout_settings(options.gamma, options.horizon)
        return regress_returns(settings, self.episodes, kind, recur, problem.seed("returns"))

    def _logged(self) -> Visits:
        rows = self.problem.logged
        assert rows is not None
        if self.problem.has_masks:
            locator = Locator(self.problem)
            distinct, which = np.unique(rows, axis=0, return_inverse=True)
            rows = with_masks(rows, locator.masks([locator.checked(State(row)) for row in distinct])[which.ravel()])
        return Visits(rows, np.zeros(len(rows), np.int64))
