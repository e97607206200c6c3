"""What the callback costs and shows, and whether a comparison's intervals cover an exact difference."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import PPO

import sverl_gym as sv
from benchmarks.harness import Settings, timed
from sverl_agents import OptimalAgent


class Leaky(gym.Env):
    """Name the sign of a number, from a noisy gauge. A fourth reading leaks the answer, but faintly."""

    observation_space, action_space = gym.spaces.Box(-np.inf, np.inf, (4,)), gym.spaces.Discrete(2)
    feature_names = ("gauge", "noise_1", "noise_2", "leak")

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.t = 0
        return self._show(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.t, reward = self.t + 1, float(action == (self.sign > 0))
        return self._show(), reward, False, self.t >= 10, {}

    def _show(self) -> np.ndarray:
        self.sign, noise = self.np_random.choice([-1, 1]), self.np_random.standard_normal(4)
        return np.float32(noise * [1, 1, 1, 0.01] + self.sign * np.array([0.5, 0, 0, 0.05]))


class Timed(sv.ExplainCallback):
    seconds = 0.0

    def _on_step(self) -> bool:
        going, seconds = timed(super()._on_step)
        self.seconds += seconds
        return going


class Sloppy:
    """The agent, but one action in five is random."""

    def __init__(self, agent: Any) -> None:
        self.agent = agent

    def action_probs(self, observations: Any) -> np.ndarray:
        probs = self.agent.action_probs(observations)
        return 0.8 * probs + 0.2 / probs.shape[1]


def run(settings: Settings) -> None:
    torch.set_num_threads(1)
    steps = 20_000 if settings.quick else 100_000
    callback = Timed(every=steps // 5, seed=0)
    plain, alone = timed(PPO("MlpPolicy", "CartPole-v1", seed=0).learn, steps)
    watched, both = timed(PPO("MlpPolicy", "CartPole-v1", seed=0).learn, steps, callback=callback)
    same = np.array_equal(plain.policy.parameters_to_vector(), watched.policy.parameters_to_vector())
    row = (
        alone,
        both,
        callback.seconds,
        100 * callback.seconds / (both - callback.seconds),
        len(callback.history),
        same,
    )
    header = ["Seconds alone", "With it", "Inside it", "Adds, %", "Checkpoints", "Same weights"]
    settings.table(f"PPO on CartPole for {steps:,} steps, with the callback", header, [row])
    sv.plots.figure(callback.history).savefig(settings.out / "training.png", dpi=90)

    callback = sv.ExplainCallback(every=5_000, seed=0)
    PPO("MlpPolicy", Leaky(), seed=0).learn(30_000, callback=callback)
    rows = [(step, *map(float, shares)) for step, shares in callback.history.shares.items()]
    settings.table("Shares while PPO finds a planted leak", ["Step", *Leaky.feature_names], rows)
    sv.plots.figure(callback.history).savefig(settings.out / "leak.png", dpi=90)
    _coverage(settings)


def _coverage(settings: Settings) -> None:
    env = gym.make("FrozenLake-v1")
    agents = {"sloppy": Sloppy(OptimalAgent(env, 0.99)), "best": OptimalAgent(env, 0.99)}
    truth = sv.compare(agents, env, method="exact").difference("best", "sloppy").values
    options: dict[str, Any] = {"method": "sampled", "n_states": 8_000, "budget": 20_000, "n_jobs": 1, "progress": False}
    covered, seeds = [], range(10 if settings.quick else 60)
    for seed in seeds:
        low, high = sv.compare(agents, env, seed=seed, **options).difference("best", "sloppy").interval()
        covered.append((low <= truth) & (truth <= high))
    twins = sv.compare({"a": agents["sloppy"], "b": agents["sloppy"]}, env, **options).difference("a", "b")
    row = (len(seeds), 100 * float(np.mean(covered)), float(np.abs(twins.values).max()))
    settings.table("Differences on FrozenLake", ["Seeds", "Covered, %", "An agent less itself"], [row])
