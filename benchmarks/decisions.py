"""Whether the answers lead to a decision: planted mistakes, values at a state, and sensors removed for real."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from scipy.linalg import solve_discrete_are
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

import sverl_gym as sv
from benchmarks.harness import Settings, shared_agents, timed

QUIET: dict[str, Any] = {"seed": 0, "progress": False}
MOTION, PUSH = np.array([[1, 0.2], [0, 0.9]]), np.array([[0], [0.5]])


class Regulator(gym.Env):
    """A noisy mass to hold near zero, at a quadratic cost. `regulate` is optimal."""

    observation_space, action_space = gym.spaces.Box(-np.inf, np.inf, (2,)), gym.spaces.Box(-5, 5, (1,))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.state = self.np_random.standard_normal(2).astype("f")
        return self.state.copy(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        reward = -float(self.state @ self.state + action @ action)
        self.state = np.float32(MOTION @ self.state + PUSH @ action + 0.3 * self.np_random.standard_normal(2))
        return self.state.copy(), reward, False, False, {}


COST = solve_discrete_are(MOTION, PUSH, np.eye(2), np.eye(1))
GAIN = np.linalg.solve(1 + PUSH.T @ COST @ PUSH, PUSH.T @ COST @ MOTION)


def regulate(seen: np.ndarray) -> np.ndarray:
    return np.float32(-GAIN @ seen)


class MuddyField(gym.Env):
    """Walk to the origin. One step in five slips, and each costs about 1. `walk` is optimal."""

    observation_space, action_space = gym.spaces.Box(-99, 99, (2,)), gym.spaces.Discrete(4)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.place = self.np_random.integers(6, 12, 2) * self.np_random.choice([-1, 1], 2)
        return self.place.astype("f"), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        if self.np_random.random() > 0.2:
            self.place[action // 2] += 1 - 2 * (action % 2)
        return self.place.astype("f"), -1.0 + 0.5 * self.np_random.standard_normal(), not self.place.any(), False, {}


def walk(seen: np.ndarray) -> int:
    axis = int(abs(seen[1]) > abs(seen[0]))
    return 2 * axis + int(seen[axis] > 0)


def run(settings: Settings) -> None:
    episodes = 4 if settings.quick else 20
    rows = [
        ("Muddy field", *_mistakes(lambda: gym.wrappers.TimeLimit(MuddyField(), 100), walk, lambda a: a ^ 1, episodes)),
        ("Regulator", *_mistakes(lambda: gym.wrappers.TimeLimit(Regulator(), 20), regulate, lambda a: a + 2, episodes)),
    ]
    header = ["Env", "Episodes", "Planted step comes first", "Optimal episodes with any", "Seconds each"]
    settings.table("Mistakes", header, rows)
    _at_states(settings)
    _fillers(settings)


def _mistakes(make: Callable[[], gym.Env], agent: Callable, spoil: Callable, episodes: int) -> tuple:
    explainer, found, alarms, seconds = sv.Explainer(agent, make(), n_states=8_000, **QUIET), 0, 0, 0.0
    for seed in range(episodes):
        env, planted, over = sv.Recorder(make()), 1 + seed % 10, False
        observation, _ = env.reset(seed=seed)
        while not over:
            action = agent(observation)
            observation, _, *ends, _ = env.step(spoil(action) if len(env.tapes[0].actions) == planted else action)
            over = any(ends)
        episode, took = timed(explainer.explain_episode, env, budget=500)
        found += [mistake.step for mistake in episode.mistakes[:1]] == [planted]
        alarms += bool(explainer.explain_episode(seed=100 + seed, budget=500).mistakes)
        seconds += took / episodes
    return episodes, found, alarms, seconds


def _at_states(settings: Settings) -> None:
    rows = []
    names = ["ppo-CartPole", "ppo-LunarLander-v3", "trpo-Hopper"][: 1 if settings.quick else 3]
    for pretrained in shared_agents(settings, *names):
        explainer = sv.Explainer(pretrained.agent, pretrained.env, **QUIET)
        explainer.fitted  # noqa: B018 - fitting is timed elsewhere
        results = [explainer.explain(explainer.record(seed)[10 + 25 * seed]) for seed in range(5)]
        telling = sum(bool((result.wider or result).significant().any()) for result in results)
        stretches = ", ".join(str(result.wider.scope if result.wider else 1) for result in results)
        rows.append((pretrained.name, telling, stretches, float(np.mean([one.cost["seconds"] for one in results]))))
        sv.plots.figure(results[1]).savefig(settings.out / f"wider-{pretrained.name}.png", dpi=90)
    header = ["Agent", "States of 5 with a value that differs from zero", "Blind steps", "Seconds each"]
    settings.table("The default call at a state", header, rows)


def _fillers(settings: Settings) -> None:
    rows = []
    for pretrained in shared_agents(settings, "ppo-CartPole" if settings.quick else "trpo-Hopper"):
        explainer = sv.Explainer(pretrained.agent, pretrained.env, **QUIET)
        choice, seconds = timed(explainer.select_features, fill="learned")
        gone = np.isin(explainer.feature_names, choice.hidden)
        whole = _plain_loop(pretrained.agent, pretrained.env, lambda seen: seen)
        blind = _plain_loop(
            pretrained.agent, pretrained.env, lambda seen, g=gone, f=choice.filler: f(np.where(g, np.nan, seen))
        )
        rows.append((pretrained.name, len(choice.hidden), seconds, whole, blind, 100 * blind / whole))
        sv.plots.figure(choice).savefig(settings.out / "filler.png", dpi=90)
    header = ["Agent", "Sensors gone", "Seconds", "Return with all", "With NaN in their place", "Kept, %"]
    settings.table("A learned filler, in a plain loop over 30 fresh episodes", header, rows)


def _plain_loop(agent: Any, env: Any, show: Callable) -> float:
    vec = env if isinstance(env, VecEnv) else DummyVecEnv([lambda: env])
    vec.seed(1_000_000)
    observation, total, episodes = vec.reset(), 0.0, 0
    while episodes < 30:
        observation, rewards, dones, _ = vec.step(agent.predict(show(observation), deterministic=True)[0])
        total, episodes = total + float(rewards[0]), episodes + int(dones[0])
    return total / episodes
