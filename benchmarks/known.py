"""Problems whose true Shapley values are known: by exact mode, or in closed form."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np

import sverl_gym as sv
from sverl_agents import OptimalAgent, cartpole_ppo
from sverl_envs import linear_values
from sverl_envs.linear_control import LinearAgent

QUESTIONS: dict[str, tuple[bool, dict[str, Any]]] = {
    "local": (True, {}),
    "3 steps": (True, {"scope": 3}),
    "global at a state": (True, {"scope": "global"}),
    "global": (False, {}),
    "policy": (True, {"kind": "policy"}),
    "value": (True, {"kind": "value"}),
    "q": (True, {"kind": "q"}),
}


@dataclass(frozen=True)
class Known:
    agent: Any
    env: gym.Env
    state: Any
    solve: Callable[..., np.ndarray] | None
    truths: dict[str, np.ndarray] = field(default_factory=dict)

    def explainer(self, seed: int, **options: Any) -> sv.Explainer:
        return sv.Explainer(self.agent, self.env, method="sampled", seed=seed, n_jobs=1, progress=False, **options)

    def ask(self, explainer: sv.Explainer, question: str, **options: Any) -> sv.Explanation:
        at_state, asked = QUESTIONS[question]
        return explainer.explain(self.state if at_state else None, **asked, **options)

    def truth(self, question: str) -> np.ndarray | None:
        at_state, asked = QUESTIONS[question]
        if self.solve and question not in self.truths:
            self.truths[question] = self.solve(self.state if at_state else None, **asked)
        return self.truths.get(question)


_TABULAR = {
    "Gridworld-D": ("sverl/GridworldD-v0", {"max_episode_steps": 50}, [7, 7]),
    "Taxi": ("Taxi-v4", {}, (2, 1, 0, 3)),
    "FrozenLake": ("FrozenLake-v1", {}, 8),
    "Tic-Tac-Toe": ("sverl/TicTacToe-v0", {}, [0, 0, 0, 0, 1, 0, 2, 0, 2]),
    "Minesweeper": ("sverl/Minesweeper-v0", {}, [0, 0, 1, -1, 0, 1, 2, -1, 0, 1, -1, -1, 0, 1, 1, 1]),
}


@functools.cache
def known(name: str) -> Known:
    """One of the tabular domains, "Linear control", "Warped linear control", or "CartPole", which has no truth."""
    if name == "CartPole":
        explainer = sv.Explainer(cartpole_ppo(), "CartPole-v1")
        return Known(cartpole_ppo(), gym.make("CartPole-v1"), explainer.record(0)[20].observation, None)
    if name in _TABULAR:
        env_id, arguments, state = _TABULAR[name]
        env = gym.make(env_id, **arguments)
        agent = OptimalAgent(env, 1.0 if name == "Minesweeper" else 0.99)
        exact = sv.Explainer(agent, env, method="exact")
        return Known(agent, env, state, lambda state, **asked: exact.explain(state, **asked).values)
    warped = name.startswith("Warped")
    env = gym.make("sverl/LinearControl-v0", n_features=4, warped=warped)

    def solve(state: Any, kind: str = "performance", scope: str | int | None = None) -> np.ndarray:
        if kind == "policy":
            return linear_values.policy_values(state, warped=warped)
        scope = scope or ("global" if state is None else "local")
        return linear_values.performance_values(4, state, warped=warped, scope=scope)

    return Known(LinearAgent(4, warped), env, env.reset(seed=11)[0], solve)
