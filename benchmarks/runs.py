"""A natively batched env against single copies, and a slow agent against the clock."""

import time
from typing import Any

import gymnasium as gym
import numpy as np

import sverl_gym as sv
from benchmarks.harness import Settings, timed

QUIET: dict[str, Any] = {"seed": 0, "n_jobs": 1, "progress": False}
STEPS, LANES = 50, 512


def drift(state: np.ndarray, push: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """A noisy mass on a line, beside two readings of noise. It works on one state or on a batch."""
    noise = rng.standard_normal(state.shape)
    speed = 0.9 * state[..., 1] + 0.2 * (push - 1) + 0.1 * noise[..., 1]
    place = 0.98 * state[..., 0] + 0.2 * speed
    return np.stack([place, speed, noise[..., 2], noise[..., 3]], axis=-1).astype("f"), -np.abs(place)


class Drift(gym.Env):
    observation_space, action_space = gym.spaces.Box(-np.inf, np.inf, (4,)), gym.spaces.Discrete(3)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.t, self.state = 0, self.np_random.standard_normal(4).astype("f")
        return self.state.copy(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.t += 1
        self.state, reward = drift(self.state, action, self.np_random)
        return self.state.copy(), float(reward), False, self.t >= STEPS, {}


class BatchedDrift(gym.vector.VectorEnv):
    num_envs, single_observation_space, single_action_space = LANES, Drift.observation_space, Drift.action_space
    observation_space = gym.vector.utils.batch_space(Drift.observation_space, LANES)
    action_space = gym.vector.utils.batch_space(Drift.action_space, LANES)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.t, self.state = 0, self.np_random.standard_normal((LANES, 4)).astype("f")
        return self.state.copy(), {}

    def step(self, actions: np.ndarray) -> tuple:
        self.t += 1
        self.state, rewards = drift(self.state, actions, self.np_random)
        return self.state.copy(), rewards, np.zeros(LANES, bool), np.full(LANES, self.t >= STEPS), {}


class Centring:
    def action_probs(self, seen: np.ndarray) -> np.ndarray:
        return np.eye(3)[1 - np.sign(np.round(2 * (seen[:, 0] + seen[:, 1]))).astype(int)]


def slow_balancer(seen: np.ndarray) -> int:
    time.sleep(0.001)
    return int(seen @ [0.1, 0.5, 10, 2] > 0)


def run(settings: Settings) -> None:
    rows, budget = [], 500_000 if settings.quick else 3_000_000
    for name, env in (("single copies", Drift()), (f"a batch of {LANES}", BatchedDrift())):
        explainer = sv.Explainer(Centring(), env, **QUIET)
        explainer.fitted  # noqa: B018 - fitting is not what is timed
        result = explainer.explain(start="initial", budget=budget, tolerance=0)
        values = ", ".join(
            f"{value:.2f} ± {error:.2f}" for value, error in zip(result.values, result.stderr, strict=True)
        )
        rows.append((name, values, round(result.cost["env_steps"] / result.cost["seconds"])))
    settings.table("A natively batched env", ["Played as", "Values", "Env steps a second"], rows)

    result, seconds = timed(sv.explain, slow_balancer, "CartPole-v1", max_seconds=30, seed=0, progress=False)
    sizes = {name: result.settings[name] for name in ("n_states", "budget")}
    again = sv.explain(slow_balancer, "CartPole-v1", max_seconds=None, seed=0, progress=False, **sizes)
    row = (seconds, *sizes.values(), float(result.stderr.max()), np.array_equal(result.values, again.values))
    header = ["Seconds", "n_states", "budget", "Largest stderr", "Repeats"]
    settings.table("A 1 ms agent on CartPole, with max_seconds=30", header, [row])
