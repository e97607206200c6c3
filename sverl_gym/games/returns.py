"""Values for an agent without a critic, regressed on Monte Carlo returns."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
lazy from scipy.signal import lfilter
lazy from sklearn.ensemble import HistGradientBoostingRegressor

from sverl_gym.arrays import thin
from sverl_gym.features.layout import row_bytes
from sverl_gym.games.setting import RolloutSettings
from sverl_gym.policy import Policy
from sverl_gym.randomness import derive_seed, private_globals
from sverl_gym.rollouts.acting import View
from sverl_gym.rollouts.engine import Plan, Played, finite_returns, roll_out
from sverl_gym.rollouts.occupancy import Episodes
from sverl_gym.rollouts.starts import revisit, view_at
from sverl_gym.rollouts.world import World
from sverl_gym.run import current_run
from sverl_gym.workers import one_thread

_TRIAL_WORK = 8e6
_MOST_FITTED_ROWS = 8000


def discounted_sums(rewards: np.ndarray, gamma: float) -> np.ndarray:
    """For rewards `(episodes, T)`, the discounted sum from each step to the end."""
    return lfilter([1], [1, -gamma], rewards[:, ::-1], axis=1)[:, ::-1]


def padded_rewards(episodes: Episodes, extra: int = 0) -> tuple[np.ndarray, tuple[np.ndarray, np.ndarray]]:
    """The rewards with a row for each episode, and the index of each decision in that table."""
    table = np.zeros((len(episodes.lengths), episodes.lengths.max() + extra))
    places = episodes.episode_of, episodes.step_of
    table[places] = episodes.rewards
    return table, places


class _Regression:
    """Inputs that recur get their own mean. The rest get gradient-boosted trees."""

    def __init__(self, inputs: np.ndarray, outputs: np.ndarray, recur: bool, seed: int) -> None:
        self._keys, which = np.unique(_keys(inputs if recur else inputs[:0]), return_inverse=True)
        self._means = np.bincount(which, outputs) / np.bincount(which) if recur else outputs[:0]
        fitted = thin(np.arange(len(inputs)), _MOST_FITTED_ROWS)
        trees = HistGradientBoostingRegressor(max_iter=60, max_leaf_nodes=12, early_stopping=False, random_state=seed)
        with one_thread():  # scikit-learn's own threads exist only now that it has been imported
            self._trees = trees.fit(inputs[fitted], outputs[fitted])

    @one_thread()
    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        if not len(self._keys):
            return self._trees.predict(inputs)
        keys = _keys(inputs)
        places = np.minimum(self._keys.searchsorted(keys), len(self._keys) - 1)
        values, new = self._means[places], self._keys[places] != keys
        if new.any():
            values[new] = self._trees.predict(inputs[new])
        return values


def _keys(inputs: np.ndarray) -> np.ndarray:
    return row_bytes(inputs.astype(np.float32))


@dataclass(frozen=True)
class RegressedTarget:
    """Each replicate's value function and, for q, its advantage of an action over the policy's own choice."""

    policy: Policy
    kind: str
    fits: Sequence[tuple[_Regression, _Regression | None]]

    @property
    def n_replicates(self) -> int:
        return len(self.fits)

    @property
    def cost(self) -> float:
        listed = self.policy.actions.n_outputs if self.policy.actions.discrete else 1
        return 2.0 * (1 + listed * (self.kind == "q"))

    def __call__(self, replicate: int, view: View, actions: np.ndarray | None) -> np.ndarray:
        value, advantage = self.fits[replicate % len(self.fits)]
        values = value(view.rows)[:, None]
        if advantage is None:
            return values
        if actions is not None:
            return values + advantage(np.hstack([view.rows, actions]))[:, None]
        choices = self.policy.actions.start + np.arange(self.policy.actions.n_outputs)
        pairs = np.column_stack([np.repeat(view.rows, len(choices), axis=0), np.tile(choices, len(view))])
        return values + advantage(pairs).reshape(len(view), -1)


def regress_returns(
    settings: RolloutSettings, groups: Sequence[Episodes], kind: str, recur: bool, seed: int
) -> RegressedTarget:
    """Fit on each group of episodes. `recur` says that states come back exactly, as discrete ones do."""
    world: World = settings.world.value
    tried = world.policy.actions.n_outputs if world.policy.actions.discrete else 2
    states = int(world.steps(_TRIAL_WORK) / (len(groups) * tried * (settings.typical + 5)))
    plan = Plan(np.arange(0), seed, settings.gamma, settings.horizon)
    tasks = [
        (group, plan, derive_seed(seed, index), recur, min(max(states, 16), len(group.rows) // 2) * (kind == "q"))
        for index, group in enumerate(groups)
    ]
    current_run().stage("Learning values", 0.2)
    current_run().expect(len(tasks))
    fits = settings.workers.map(_fit, [settings.world], tasks, seconds=0.2 * len(tasks), units=lambda _: 1)
    return RegressedTarget(world.policy, kind, fits)


def _fit(world: World, task: tuple[Episodes, Plan, int, bool, int]) -> tuple[_Regression, _Regression | None]:
    episodes, plan, seed, recur, trials = task
    with private_globals(seed):
        value = _Regression(episodes.rows, _returns(world, episodes, plan, seed), recur, seed % 2**32)
        if not trials:
            return value, None
        return value, _Regression(*_advantages(world, episodes, plan, seed, recur, trials), recur, seed % 2**32)


def _play(world: World, episodes: Episodes, places: np.ndarray, plan: Plan) -> Played:
    starts, _ = revisit(world, episodes, places)
    played = roll_out(world, None, starts, plan)
    finite_returns(world, played)
    return played


def _returns(world: World, episodes: Episodes, plan: Plan, seed: int) -> np.ndarray:
    """The return from each decision, with the clock restarted there: episodes that timed out are played on."""
    limit, window = world.profile.time_limit, world.longest(plan.horizon) or 0
    cut = np.flatnonzero(episodes.lengths == limit) if world.profile.restarts else np.arange(0)
    table, places = padded_rewards(episodes, extra=1 + window * bool(len(cut)))
    for part in np.array_split(cut, len(cut) // world.most_lanes + 1) if len(cut) else ():
        onward = Plan(np.arange(len(part)), derive_seed(seed, part[0]), 1.0, window, keep_rewards=True)
        rewards = _play(world, episodes, episodes.firsts[part] + episodes.lengths[part] - 1, onward).rewards
        assert rewards is not None and limit
        table[part, limit - 1 : limit - 1 + rewards.shape[1]] = rewards
    sums = discounted_sums(table, plan.gamma)
    beyond = np.minimum(places[1] + window, table.shape[1] - 1)
    return sums[places] - (plan.gamma**window * sums[places[0], beyond] if window else 0)


def _advantages(
    world: World, episodes: Episodes, plan: Plan, seed: int, recur: bool, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """States with actions, and how much more each action earns there than the policy does."""
    rng, policy = np.random.default_rng(seed), world.policy
    order = rng.permutation(len(episodes.rows))
    if recur:  # every state gets its turn, however seldom it is visited
        order = order[np.unique(_keys(episodes.rows[order]), return_index=True)[1]]
    places = np.resize(rng.permutation(order), count)
    if policy.actions.discrete:
        choices = policy.actions.start + np.arange(policy.actions.n_outputs)
        tried = np.broadcast_to(choices, (count, len(choices)))
        allowed = np.ones(tried.shape, bool) if episodes.masks is None else episodes.masks[places]
        view = view_at(policy, episodes, places)
        weights = policy.outputs(view.rows, view.legal, view.memory)
    else:
        tried = np.stack([episodes.actions[places], episodes.actions[rng.choice(len(episodes.rows), count)]], axis=1)
        allowed, weights = np.ones((count, 2), bool), np.tile([1.0, 0.0], (count, 1))
    returns, step = np.zeros(allowed.shape), max(world.most_lanes // allowed.shape[1], 1)
    for first in range(0, count, step):
        part = slice(first, first + step)
        streams, actions = np.nonzero(allowed[part])[0], tried[part][allowed[part]]
        trial = Plan(streams, derive_seed(seed, "q", first), plan.gamma, plan.horizon, first_actions=actions)
        returns[part][allowed[part]] = _play(world, episodes, places[part], trial).returns
    advantages = returns - (weights * returns).sum(axis=1, keepdims=True)
    states = episodes.rows[places[np.nonzero(allowed)[0]]]
    return np.column_stack([states, tried[allowed].reshape(len(states), -1)]), advantages[allowed]
