"""What the agent does in a model when it sees everything: its occupancy, its values and its excursions."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial

import numpy as np
from scipy import sparse

from sverl_gym.equations import Excursions, local_returns, restrict_to_legal, unlimited_returns
from sverl_gym.errors import InputError, ModelError
from sverl_gym.run import current_run
from sverl_gym.tabular.chains import MOST_SWEEPS, Chain, sweeps
from sverl_gym.tabular.model import Growing, Model, too_large
from sverl_gym.tabular.regions import Region, explore
lazy from sverl_gym.policy import Policy

type Returns = Callable[[np.ndarray], np.ndarray]
"""From probabilities `(m, L)` of the L legal actions at the explained state to expected returns `(m,)`."""

CELLS_PER_BATCH = 1_000_000
_ROWS_PER_CALL = 8_192
_MOST_RENEWAL_WORK = 2e10
_REPEATS, _FIRST_CALLS = 12, 2_000


class Behaviour:
    """A policy in a model. States are the model's numbers, and a return that diverges is NaN."""

    def __init__(
        self, model: Model, policy: Policy, gamma: float, horizon: int | None, time_limit: int | None, most_visited: int
    ) -> None:
        self.model, self.policy = model, policy
        self.gamma, self.horizon = gamma, horizon
        self._time_limit, self._most_visited = time_limit, most_visited
        self._probs = Growing(float, model.n_actions)
        self._asked = Growing(bool)

    @cached_property
    def occupancy(self) -> tuple[np.ndarray, np.ndarray]:
        """The visited states, and each one's expected share of an episode's decisions."""
        model = self.model
        region = explore(model, model.starts, self._taken, steps=self._time_limit, most_states=self._most_visited)
        start = np.pad(model.start_probs, (0, len(region.states) - len(model.starts)))
        counts = region.chain(self._pair_probs(region)[None]).visits(start, self._time_limit)
        # All these states can be visited, even those whose share is lost to underflow or rounding.
        return region.states, np.maximum(counts / counts.sum(), 1e-250)

    @cached_property
    def reachable(self) -> np.ndarray:
        """The non-terminal states that any legal play can reach."""
        return explore(self.model, self.model.starts).states

    def locate(self, rows: np.ndarray) -> np.ndarray:
        """The states that show these rows."""
        for known in (lambda: self.occupancy[0], lambda: self.reachable):
            members = known()
            found = np.array([-1 if (state := self.model.find(row)) is None else state for row in rows])
            if (valid := np.isin(found, members, kind="table")).all():
                return found
        raise InputError(
            f"The state {rows[~valid][0].tolist()} is terminal, or no play can reach it. Explain a state in which the "
            "agent can have to act."
        )

    def ask(self, method: Callable[..., np.ndarray], states: np.ndarray) -> np.ndarray:
        """Call a method of the policy on states, each with its own mask."""
        batches = current_run().in_time(np.array_split(states, 1 + len(states) // _ROWS_PER_CALL))
        return np.concatenate([method(self.model.rows[b], self.model.env_masks(b)) for b in batches]).astype(float)

    def probs(self, states: np.ndarray) -> np.ndarray:
        """The policy `(m, A)`. The agent is asked about each state once."""
        self._ask_about(states)
        return self._probs.data[states]

    def values(self, states: np.ndarray) -> np.ndarray:
        """The true value `(m,)` of distinct states."""
        region = explore(self.model, states, self._taken, steps=self.horizon)
        return self._returns(region, self.horizon)[: len(states)]

    def action_values(self, states: np.ndarray, horizon: int | None) -> np.ndarray:
        """The true value `(m, A)` of each action in distinct states; 0 for an illegal one."""
        region = self._explore_all_actions(states)
        later = region.moves @ self._returns(region, horizon and horizon - 1)
        return region.by_action(region.rewards + self.gamma * later, len(states), self.model.n_actions)

    def local_returns(self, states: np.ndarray) -> Iterator[Returns]:
        """For each of the distinct states, the return of acting differently on every visit to it (Equation 10)."""
        region = self._explore_all_actions(states)
        probs = self._pair_probs(region)
        cells = region.moves.nnz + len(probs) + min(self.horizon or 0, MOST_SWEEPS) * self.model.n_actions
        for homes in np.array_split(
            np.arange(len(states)), min(len(states), 1 + len(states) * cells // CELLS_PER_BATCH)
        ):
            # One copy of the chain for each explained state, which stops on coming back to it.
            away = region.chain(probs * (region.origins != homes[:, None]))
            home = (np.arange(len(region.states)) == homes[:, None]).ravel()
            bounds = region.bounds[homes[0] : homes[-1] + 2]
            pairs = slice(bounds[0], bounds[-1])
            moves = region.moves[pairs].tocoo()
            columns = moves.col + (region.origins[pairs][moves.row] - homes[0]) * len(region.states)
            first_moves = sparse.csr_array((moves.data, (moves.row, columns)), (moves.shape[0], len(home)))

            follow = self._follow_unlimited if self.horizon is None else self._follow_limited
            parts = np.split(follow(away, home, first_moves, region.rewards[pairs]), bounds[1:-1] - bounds[0])
            yield from (partial(self._renew, part) for part in parts)

    def _follow_unlimited(
        self, away: Chain, home: np.ndarray, moves: sparse.sparray, rewards: np.ndarray
    ) -> np.ndarray:
        """`(P, 3)`: for each first action, the three sums that `unlimited_returns` takes."""
        later = Chain(away.moves, np.column_stack([away.rewards, np.abs(away.rewards), home])).returns(self.gamma, None)
        sums = np.column_stack([rewards, np.abs(rewards), np.zeros(len(rewards))]) + self.gamma * (moves @ later)
        sums[:, 2] = np.nan_to_num(sums[:, 2])
        return sums

    def _follow_limited(self, away: Chain, home: np.ndarray, moves: sparse.sparray, rewards: np.ndarray) -> np.ndarray:
        """`(P, 2, T)`: for each first action, the two series of `Excursions`, up to where nothing more happens."""
        ahead = np.column_stack([away.rewards, home])
        negligible = 1e-20 * np.abs(ahead).max(0)
        series = []
        for step in sweeps(self.horizon or 0, away.moves):
            following, returns = (moves @ ahead).T
            series.append(np.column_stack([rewards, returns]))
            if step % 4 == 0 and (np.abs(ahead) <= negligible).all():
                break
            rewards, ahead = following, away.moves @ ahead
        return np.stack(series, axis=2)

    def _renew(self, excursions: np.ndarray, probs: np.ndarray) -> np.ndarray:
        if self.horizon is None:
            return unlimited_returns(probs, *excursions.T)
        rewards, returns = excursions.transpose(1, 0, 2)
        work = len(probs) * self.horizon * returns.shape[1]
        if returns.any() and (self.horizon > MOST_SWEEPS or work > _MOST_RENEWAL_WORK):
            raise too_large(f"it follows {len(probs):,} coalitions for {self.horizon:,} steps", "a shorter horizon")
        return local_returns(probs, Excursions(rewards, returns), self.gamma, self.horizon)

    def _ask_about(self, states: np.ndarray) -> None:
        unknown = len(self.model) - len(self._asked.data)
        self._probs.extend(np.zeros((unknown, self.model.n_actions)))
        self._asked.extend(np.zeros(unknown, bool))
        if len(new := states[~self._asked.data[states]]):
            if self.policy.opaque:
                self._require_same_answers(new)
            self._probs.data[new] = restrict_to_legal(self.ask(self.policy.outputs, new), self.model.masks[new])
            self._asked.data[new] = True

    def _require_same_answers(self, states: np.ndarray) -> None:
        """An agent that hands back only actions has known probabilities only if it never chooses at random."""
        repeats = _REPEATS if self._asked.data.any() else max(_FIRST_CALLS // len(states), _REPEATS)
        answers = self.ask(self.policy.outputs, np.repeat(states, repeats)).reshape(len(states), repeats, -1)
        if (answers != answers[:, :1]).any():
            raise ModelError(
                "The agent gives different actions in the same state, and does not tell their probabilities. Give it "
                "a method action_probs(observations) to solve exactly."
            )

    def _taken(self, states: np.ndarray) -> np.ndarray:
        return self.probs(states) > 0

    def _explore_all_actions(self, starts: np.ndarray) -> Region:
        """Every legal action in `starts`, and the agent's own choices elsewhere."""

        def choose(states: np.ndarray) -> np.ndarray:
            return np.where(np.isin(states, starts)[:, None], self.model.masks[states], self._taken(states))

        return explore(self.model, starts, choose, steps=self.horizon)

    def _pair_probs(self, region: Region) -> np.ndarray:
        self._ask_about(region.states)
        return self._probs.data[region.states[region.origins], region.actions]

    def _returns(self, region: Region, horizon: int | None) -> np.ndarray:
        return region.chain(self._pair_probs(region)[None]).returns(self.gamma, horizon)
