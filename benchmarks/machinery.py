"""What each piece of speed machinery gains: the same job with it, and with it switched off."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import gymnasium as gym
import numpy as np
from joblib.externals.loky import get_reusable_executor

import sverl_gym as sv
from benchmarks.harness import Settings, timed
from sverl_agents import cartpole_ppo
from sverl_gym.conditionals.mixture import Mixture
from sverl_gym.rollouts.world import World
from sverl_gym.simulator.fleet import CartPoleFleet

QUIET: dict[str, Any] = {"seed": 0, "n_jobs": 1, "progress": False}
WEIGHTS = np.random.default_rng(0).standard_normal((17, 32))


def run(settings: Settings) -> None:
    pieces: dict[str, tuple[str, Callable[[], float], AbstractContextManager]] = {
        "Replicates in one fleet": (
            "CartPole overall, s",
            _cartpole,
            mock.patch.object(World, "lanes_together", return_value=1),
        ),
        "One mixture for all replicates": (
            "the same",
            _cartpole,
            mock.patch.object(Mixture, "join", return_value=None),
        ),
        "Gymnasium's vector CartPole": (
            "the same",
            _cartpole,
            mock.patch.object(CartPoleFleet, "suits", return_value=False),
        ),
        "SB3 networks in NumPy": (
            "a whole call with two workers, s",
            _cartpole_in_workers,
            mock.patch("sverl_gym.policy.sb3.translate", return_value=None),
        ),
        "A marginal background in turns": (
            "17 features, squared error",
            _marginal,
            mock.patch("sverl_gym.games.predictions.takes_turns", return_value=False),
        ),
        "The Gaussian process": (
            "a 16-player game, squared error",
            _game,
            mock.patch("sverl_gym.shapley.choice.MOST_KERNEL_PLAYERS", 0),
        ),
    }
    rows, usual = [], {job: job() for job in dict.fromkeys(job for _, job, _ in pieces.values())}
    for name, (measure, job, switched_off) in pieces.items():
        with switched_off:
            without = job()
        rows.append((name, measure, usual[job], without, without / usual[job]))
    settings.table("Speed machinery", ["Piece", "Job", "With", "Without", "Gain"], rows)


def _cartpole() -> float:
    explainer = sv.Explainer(cartpole_ppo(), "CartPole-v1", n_states=32_000, **QUIET)
    explainer.fitted  # noqa: B018 - fitting is the same either way
    return timed(explainer.explain, tolerance=0.1)[1]


def _cartpole_in_workers() -> float:
    get_reusable_executor().shutdown()
    return timed(sv.explain, cartpole_ppo(), "CartPole-v1", **QUIET | {"n_jobs": 2})[1]


class _Wide(gym.Env):
    observation_space, action_space = gym.spaces.Box(-np.inf, np.inf, (17,), np.float64), gym.spaces.Box(-99, 99, (1,))


class _Network:
    def predict(self, seen: np.ndarray) -> tuple[np.ndarray, None]:
        return np.tanh(seen @ WEIGHTS / 4).sum(axis=-1, keepdims=True), None


def _marginal() -> float:
    *states, state = np.random.default_rng(1).standard_normal((101, 17))
    options: dict[str, Any] = {"kind": "policy", "conditional": "marginal", "budget": 50_000, "tolerance": 0}
    return float(np.square(sv.explain(_Network(), _Wide(), state, states=states, **options, **QUIET).stderr).sum())


def _game() -> float:
    def game(coalitions: np.ndarray) -> np.ndarray:
        return np.tanh(coalitions @ (WEIGHTS[:16, :4] * 0.8 ** np.arange(16)[:, None])).sum(axis=1)

    truth = sv.shapley_values(game, 16, budget=2**16).values
    found = [sv.shapley_values(game, 16, budget=512, seed=seed).values for seed in range(5)]
    return float(np.square(found - truth).sum(axis=1).mean())
