"""Envs and agents built from random mixes of the traits that users' code has, with values known in closed form.

Each step shows two fresh normal readings, and pays a weight for naming the sign of the first. So the first is worth
`(accuracy - 1/2)` times the weights that are still to come, and the second nothing.

`python -m tests.judging.mixes FIRST LAST` tries that range of seeds, and prints each refusal and wrong number.
"""

import itertools
import os
import random
import sqlite3
import sys
import threading
import warnings
from collections import Counter
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
lazy from stable_baselines3.common.monitor import Monitor
lazy from stable_baselines3.common.vec_env import DummyVecEnv

import sverl_gym as sv

MODULE_GENERATOR = np.random.default_rng(1)
TRAITS = {
    "noise": ["np_random", "np_random", "helper", "closure", "numpy", "python", "module", "entropy", "seeds numpy"],
    "storage": ["plain", "plain", "view", "view made at reset", "class"],
    "holds": [None, None, None, "lock", "log", "connection"],
    "days": [None, None, None, "wraps", "counts", "iterator", "pointer", "bookkeeping"],
    "rush": [False, True],
    "ending": ["own", "limit"],
    "repeat": [1, 1, 3],
    "readings": ["float32", "float32", "whole space", "epoch"],
    "actions": ["discrete", "discrete", "from 5", "order", "masked"],
    "wrapper": [None, None, "monitor", "bonus from statistics", "normalised reward", "vec", "vector"],
    "passed": ["instance", "function"],
    "agent": ["function", "predict", "predict one", "probabilities"],
    "memory": [False, False, True],
    "slips": [None, None, "own", "global"],
    "start": ["initial", "occupancy"],
}
PERIOD, SLIPS = 20, 0.3


def draw_mix(seed):
    rng = random.Random(seed)
    mix = SimpleNamespace(**{name: rng.choice(options) for name, options in TRAITS.items()}, steps=rng.randint(3, 7))
    if mix.holds == "connection" or mix.days == "iterator":
        mix.passed = "function"
    if mix.agent == "probabilities" and mix.actions == "order":
        mix.agent = "function"
    if mix.wrapper in ("vec", "vector") and (mix.readings != "float32" or mix.storage == "class"):
        mix.wrapper = None  # their buffers have the space's type, so the plain loop itself would lose the reading
    if mix.days == "pointer":
        mix.ending = "own"
    return mix


class Market(gym.Env):
    shared = [0.0, 0.0]  # noqa: RUF012

    def __init__(self, mix):
        self.mix = mix
        dtype = np.int32 if mix.readings == "whole space" else np.float32
        self.observation_space = gym.spaces.Box(-2e9, 2e9, (2,), dtype)
        self.action_space = {
            "discrete": gym.spaces.Discrete(2),
            "from 5": gym.spaces.Discrete(2, start=5),
            "order": gym.spaces.Box(0, 10, (1,)),
            "masked": gym.spaces.Discrete(3),
        }[mix.actions]
        if mix.actions == "masked":
            self.action_masks = lambda: np.array([True, True, False])
        self.helpers = {"demand": [SimpleNamespace(rng=np.random.RandomState(5))]}
        rng = np.random.default_rng(6)
        self.sample = lambda: rng.standard_normal(2)
        self.x = np.zeros(2)
        self.first = self.x[:1]
        makers = {
            "lock": threading.Lock,
            "log": partial(open, os.devnull, "w"),
            "connection": lambda: sqlite3.connect(":memory:"),
        }
        self.held = makers[mix.holds]() if mix.holds else None
        self.day, self.count, self.pointer = -1, 0, 0
        self.days = itertools.cycle(range(PERIOD)) if mix.days == "iterator" else None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        mix, self.t, self.before = self.mix, 0, None
        if mix.noise == "seeds numpy" and seed is not None:
            np.random.seed(seed)  # noqa: NPY002
        if mix.storage == "view made at reset":
            self.x = np.zeros(2)
            self.first = self.x[:1]
        self.count += mix.days in ("counts", "bookkeeping")
        self.day = {
            "wraps": lambda: (self.day + 1) % PERIOD,
            "counts": lambda: self.count % PERIOD,
            "iterator": lambda: next(self.days),
            "pointer": lambda: self.pointer // (mix.steps * mix.repeat),
        }.get(mix.days, lambda: -1)()
        return self.show(fresh=True), {}

    def step(self, action):
        mix, decision = self.mix, self.t // self.mix.repeat
        if mix.actions == "masked" and action == 2:
            raise ValueError("illegal move")
        says_up = action[0] > 0 if mix.actions == "order" else action % 5 == 1
        reading = self.before if mix.memory else self.reading()
        reward = 0.0 if reading is None else weight(mix, decision) * (says_up == (reading > 0)) / mix.repeat
        self.t += 1
        if mix.days == "pointer":
            self.pointer = (self.pointer + 1) % (PERIOD * mix.steps * mix.repeat)
        if mix.holds == "log":
            self.held.write("step")
        if fresh := self.t % mix.repeat == 0:
            self.before = self.reading()
        over = mix.ending == "own" and self.t >= mix.steps * mix.repeat
        return self.show(fresh), reward * (3 if self.day >= 15 else 1), False, over, {}

    def reading(self):
        return float(
            self.shared[0]
            if self.mix.storage == "class"
            else self.first[0]
            if "view" in self.mix.storage
            else self.x[0]
        )

    def show(self, fresh):
        if fresh:
            self.x[:] = {
                "np_random": lambda: self.np_random.standard_normal(2),
                "helper": lambda: self.helpers["demand"][0].rng.standard_normal(2),
                "closure": self.sample,
                "python": lambda: [random.gauss(), random.gauss()],
                "module": lambda: MODULE_GENERATOR.standard_normal(2),
                "entropy": lambda: np.random.default_rng().standard_normal(2),
            }.get(self.mix.noise, lambda: np.random.standard_normal(2))()  # noqa: NPY002
            self.shared[:] = self.x
        return self.x + 1.7e9 if self.mix.readings == "epoch" else self.x.astype(np.float32)

    def close(self):
        if self.mix.holds == "connection":
            self.held.close()


def weight(mix, decision):
    return 4.0 if mix.rush and decision % mix.steps == 1 else 1.0 + (mix.rush and decision >= mix.steps)


class Repeat(gym.Wrapper):
    def step(self, action):
        total = 0.0
        for _ in range(self.unwrapped.mix.repeat):
            observation, reward, terminated, truncated, info = self.env.step(action)
            total += reward
        return observation, total, terminated, truncated, info


class Bonus(gym.Wrapper):
    """Pays 2 when a wrapper beneath reports the end of an episode."""

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward + 2 * ("episode" in info), terminated, truncated, info


def make_env(mix):
    def single():
        env = Market(mix)
        env = gym.wrappers.TimeLimit(env, mix.steps * mix.repeat) if mix.ending == "limit" else env
        return Repeat(env) if mix.repeat > 1 else env

    return {
        "monitor": lambda: Monitor(single()),
        "bonus from statistics": lambda: Bonus(gym.wrappers.RecordEpisodeStatistics(single())),
        "normalised reward": lambda: gym.wrappers.NormalizeReward(single()),
        "vec": lambda: DummyVecEnv([single, single]),
        "vector": lambda: gym.vector.SyncVectorEnv([single] * 3),
    }.get(mix.wrapper, single)()


class Controller:
    def __init__(self, mix):
        self.mix, self.last, self.rng = mix, False, np.random.default_rng(7)

    def says_up(self, observation):
        up = bool(observation[0] > (1.7e9 if self.mix.readings == "epoch" else 0))
        if self.mix.memory:
            up, self.last = self.last, up
        if self.mix.slips and (self.rng.random() if self.mix.slips == "own" else random.random()) < SLIPS:
            return not up
        return up

    def act(self, observation):
        up = self.says_up(observation)
        return np.float32([4.0 * up]) if self.mix.actions == "order" else up + 5 * (self.mix.actions == "from 5")


class Batched(Controller):
    def predict(self, observation, state=None, episode_start=None, deterministic=True):
        return np.array([self.act(one) for one in observation]) if np.ndim(observation) > 1 else self.act(
            observation
        ), None


class Single(Controller):
    def predict(self, observation, deterministic=True):
        return self.act(observation), None


class Probabilities(Controller):
    def action_probs(self, observations):
        return np.eye(3 if self.mix.actions == "masked" else 2)[[int(self.says_up(one)) for one in observations]]


def make_agent(mix):
    forms = {"predict": Batched, "predict one": Single, "probabilities": Probabilities}
    if mix.agent in forms:
        return forms[mix.agent](mix)
    controller = Controller(mix)
    return lambda observation: controller.act(observation)


def truth(mix):
    """The first feature's value, and v(all)."""
    accuracy, level = 1 - SLIPS * bool(mix.slips), 1.5 if mix.days not in (None, "bookkeeping") else 1.0
    values, fulls = [], []
    for first in range(mix.steps if mix.start == "occupancy" else 1):
        decisions = range(first, mix.steps + first * (mix.ending == "limit"))
        # With a memory, the first decision of an episode pays nothing, and that of a rollout rests on what was seen.
        values.append((accuracy - 0.5) * sum(weight(mix, one) for one in decisions[mix.memory :]))
        fulls.append(accuracy * sum(weight(mix, one) for one in decisions if one or not mix.memory))
    return level * np.mean(values), level * np.mean(fulls) + 2 * (mix.wrapper == "bonus from statistics")


def try_mix(seed):
    """The word "right", or what went wrong."""
    mix = draw_mix(seed)
    env = make_env(mix) if mix.passed == "instance" else lambda: make_env(mix)
    try:
        with warnings.catch_warnings(action="ignore"):
            options = {"n_states": 1000, "budget": 5000, "tolerance": 0, "seed": seed, "n_jobs": 1, "progress": False}
            result = sv.explain(make_agent(mix), env, start=mix.start, **options)
    except sv.SverlError as error:
        return f"refused: {error} {vars(mix)}"
    value, full = truth(mix)
    found, errors = np.append(result.values, result.full_value), np.append(result.stderr, result.full_stderr)
    # Student's t with 15 degrees of freedom passes 5.5 once in 16,000 times.
    right = np.abs(found - [value, 0, full]) <= 5.5 * errors + 1e-6
    if right.all() and errors.max() < 0.25 * full:
        return "right"
    return f"wrong: {found} +/- {errors}, not {value, 0, full} {vars(mix)}"


if __name__ == "__main__":
    tally = Counter()
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        outcome = try_mix(seed)
        tally[outcome.partition(":")[0]] += 1
        if outcome != "right":
            print(seed, outcome, flush=True)
    print(dict(tally))
