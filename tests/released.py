"""The agents, envs and options behind the files in `tests/data/v1`, which format version 1 wrote.

`python -m tests.released FOLDER` writes such a set with the library that is installed.
"""

import sys
from pathlib import Path

import gymnasium as gym
import numpy as np

import sverl_gym as sv
from sverl_agents import OptimalAgent
from tests.toys import Balancer, Signals, SignReader


class OwnGenerator(Signals):
    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(3)

    def noise(self, size):
        return self.rng.standard_normal(size)


class GlobalGenerator(Signals):
    def noise(self, size):
        return np.random.standard_normal(size)  # noqa: NPY002


class Levels(Signals):
    level = 0

    def reset(self, *, seed=None, options=None):
        self.level = (self.level + 1) % 3
        return super().reset(seed=seed)

    def noise(self, size):
        return super().noise(size) + np.array([0, self.level, 0])


def signals(env=Signals, **options):
    return lambda: (SignReader(), env(), {"n_states": 1600} | options)


def gridworld(**options):
    return lambda: (OptimalAgent(env := gym.make("sverl/GridworldB-v0")), env, options)


EXPLAINERS = {
    "marginal": signals(conditional="marginal"),
    "neighbours": signals(conditional="neighbours"),
    "vae": signals(conditional="vae"),
    "surrogate": signals(conditional="surrogate"),
    "logged": signals(states=np.random.default_rng(0).standard_normal((400, 3)), n_states=None),
    "own-generator": signals(OwnGenerator),
    "global-generator": signals(GlobalGenerator),
    "levels": signals(Levels),
    "mixture": lambda: (Balancer(), gym.make("CartPole-v1", max_episode_steps=50), {"n_states": 1600}),
    "empirical": gridworld(method="sampled", n_states=1600),
    "exact": gridworld(),
}
QUIET = {"seed": 0, "n_jobs": 1, "progress": False}


def question(name):
    """A state of the named explainer's env."""
    agent, env, _ = EXPLAINERS[name]()
    return [1, 0, 0] if isinstance(agent, SignReader) else env.reset(seed=0)[0]


def write(folder):
    for name, make in EXPLAINERS.items():
        agent, env, options = make()
        explainer = sv.Explainer(agent, env, **options, **QUIET)
        explainer.save(folder / f"{name}.npz")
        explainer.explain(question(name), kind="policy").save(folder / f"{name}.json")
    env = gym.make("CartPole-v1", max_episode_steps=12)
    explainer = sv.Explainer(Balancer(), env, n_states=1600, **QUIET)
    results = {
        "explanation": explainer.explain(budget=8000, effects=True),
        "episode": explainer.explain_episode(seed=0, budget=2000),
        "evaluation": explainer.evaluate("pole_angle", budget=2000),
        "selection": explainer.select_features(episodes=8),
        "check": sv.check(Balancer(), env, **QUIET),
    }
    for name, result in results.items():
        result.save(folder / f"{name}.json")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
