"""Agents that act on a table of action values: value iteration and Q-learning."""

import copy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sverl_gym.errors import EndlessError, InputError
from sverl_gym.features.layout import Layout
from sverl_gym.simulator.stack import mask_method
lazy from sverl_gym.tabular import Model, Rules, explore

_TIE = 1e-10
_SETTLED = 1e-14
_MOST_SWEEPS = 100_000
_MOST_WORK = 2e9


class QTableAgent:
    """Uniform over the best actions of a table. All methods take a batch of observations in the env's own format.

    An observation outside the table, such as a terminal or impossible one, gets uniform actions and the value 0.
    """

    def __init__(self, layout: Layout, rows: np.ndarray, q: np.ndarray, gamma: float) -> None:
        """`q` is `(N, A)` for the N rows, with minus infinity for illegal actions."""
        self.gamma, self._layout = gamma, layout
        self._places = {row.tobytes(): place for place, row in enumerate(rows)}
        self._q = np.vstack([q, np.zeros(q.shape[1])])
        self._tie = _TIE * np.abs(q[np.isfinite(q)]).max()

    def action_probs(self, observations: Any) -> np.ndarray:
        """`(m, A)`."""
        q = self._look_up(observations)
        best = q >= q.max(1, keepdims=True) - self._tie
        return best / best.sum(1, keepdims=True)

    def value(self, observations: Any) -> np.ndarray:
        """`(m,)`: the largest action value."""
        return self._look_up(observations).max(1)

    def q_values(self, observations: Any) -> np.ndarray:
        """`(m, A)`, with 0 for an illegal action."""
        return np.nan_to_num(self._look_up(observations), neginf=0)

    def _look_up(self, observations: Any) -> np.ndarray:
        parts = [leaf.flatten(leaf.pick(observations)) for leaf in self._layout.leaves]
        return self._q[[self._places.get(row.tobytes(), -1) for row in np.hstack(parts).astype(self._layout.dtype)]]


class OptimalAgent(QTableAgent):
    """The optimal policy for the discount `gamma`, by value iteration on the env's own model, uniform over ties.

    It knows nothing of a time limit, or of wrappers that change rewards or transitions.
    """

    def __init__(self, env: gym.Env | str, gamma: float = 1.0) -> None:
        env = _private_copy(env, gamma)
        layout = Layout(env.observation_space)
        model = Model(Rules(env, layout))
        region = explore(model, model.starts)
        values = np.zeros(len(region.states))
        for _ in range(int(min(_MOST_SWEEPS, _MOST_WORK / len(region.actions)))):
            q = region.rewards + gamma * (region.moves @ values)
            before, values = values, region.max_by_state(q)
            if np.abs(values - before).max() <= _SETTLED * np.abs(values).max():
                break
        else:
            raise EndlessError(
                f"Value iteration does not settle with gamma={gamma}: from some states, rewards add up for ever. "
                "Pass a smaller gamma."
            )
        table = np.where(model.masks[region.states], region.by_action(q, len(values), model.n_actions), -np.inf)
        super().__init__(layout, model.rows[region.states], table, gamma)


class QLearningAgent(QTableAgent):
    """The greedy policy after `steps` steps of tabular Q-learning in a copy of the env. It needs no model.

    While learning it takes a random legal action with probability `epsilon`. The step size for an action in a state
    is the number of its updates to the power -0.6.
    """

    def __init__(
        self, env: gym.Env | str, gamma: float = 0.99, *, steps: int = 100_000, epsilon: float = 0.2, seed: int = 0
    ) -> None:
        env = _private_copy(env, gamma)
        if not isinstance(env.action_space, spaces.Discrete):
            raise InputError(f"Tabular Q-learning needs Discrete actions; got {env.action_space}.")
        if steps < 1 or not 0 <= epsilon <= 1:
            raise InputError(f"steps must be at least 1 and epsilon from 0 to 1; got {steps} and {epsilon}.")
        layout, masks, rng = Layout(env.observation_space), mask_method(env), np.random.default_rng(seed)
        n_actions, first_action = int(env.action_space.n), int(env.action_space.start)
        table: dict[bytes, tuple[np.ndarray, np.ndarray]] = {}

        def entry(observation: Any) -> tuple[np.ndarray, np.ndarray]:
            """The action values at an observation, and how often each was updated."""
            if (key := layout.encode(observation).tobytes()) not in table:
                table[key] = np.where(masks() if masks else np.ones(n_actions), 0, -np.inf), np.zeros(n_actions)
            return table[key]

        q, updates = entry(env.reset(seed=int(rng.integers(2**31)))[0])
        for _ in range(steps):
            options = np.flatnonzero(q > -np.inf if rng.random() < epsilon else q == q.max())
            action = options[int(rng.random() * len(options))]
            observation, reward, terminated, truncated, _ = env.step(first_action + int(action))
            target = float(reward) + (0 if terminated else gamma * (following := entry(observation))[0].max())
            updates[action] += 1
            q[action] += (target - q[action]) * updates[action] ** -0.6
            q, updates = entry(env.reset()[0]) if terminated or truncated else following
        rows = np.frombuffer(b"".join(table), layout.dtype).reshape(len(table), -1)
        super().__init__(layout, rows, np.array([q for q, _ in table.values()]), gamma)


def _private_copy(env: gym.Env | str, gamma: float) -> gym.Env:
    if not 0 <= gamma <= 1:
        raise InputError(f"gamma must be from 0 to 1; got {gamma}.")
    return gym.make(env) if isinstance(env, str) else copy.deepcopy(env)
