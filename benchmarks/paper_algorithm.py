"""Against the approximation algorithm of the paper's Section 6, written out literally, with the same conditional."""

import time
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

import sverl_gym as sv
from benchmarks.harness import Pretrained, Settings, shared_agents
from benchmarks.known import known
from sverl_gym.features import find_layout, read_state

LOCAL_BUDGETS = (5_000, 20_000)
LOCAL_AGENTS = ("qrdqn-Acrobot", "ppo-LunarLander-v3")
# For each agent: our budget in env steps, and the seconds given to the paper's algorithm.
GLOBAL = {"ppo-CartPole": (300_000, 6), "ppo-LunarLander-v3": (400_000, 12)}


def run(settings: Settings) -> None:
    seeds = range(1 if settings.quick else 3)
    _local(settings, seeds)
    _global(settings, seeds)


class Literal:
    """Each sample is one feature's marginal gain: the difference of two returns, with a random coalition."""

    def __init__(self, explainer: sv.Explainer, env: gym.Env, act: Callable[[Any], Any], seed: int) -> None:
        self.env, self.act, self.rng = env, act, np.random.default_rng(seed)
        self.layout, self.conditionals = find_layout(env), explainer.fitted.replicates
        self.n, self.steps = len(explainer.feature_names), 0

    def gains(self, restore: Callable[[], Callable[[], Any]], local: bool) -> np.ndarray:
        """One sample for each feature. `restore()` picks a start, and gives a function that puts the env in it."""
        gains = np.zeros(self.n)
        for feature in range(self.n):
            place, start = self.rng.permutation(self.n), restore()
            with_it, without = (self._return(start(), place < place[feature] + own, local) for own in (1, 0))
            gains[feature] = with_it - without
        return gains

    def _return(self, observation: Any, coalition: np.ndarray, local: bool) -> float:
        first, total, over = self.layout.encode(observation), 0.0, False
        conditional = self.conditionals[self.rng.integers(len(self.conditionals))]
        while not over:
            row = self.layout.encode(observation)
            if not local or np.array_equal(row, first):
                observation = self.layout.decode(conditional.sample(row[None], coalition[None], self.rng)[0])
            observation, reward, terminated, truncated, _ = self.env.step(self.act(observation))
            total, over, self.steps = total + reward, terminated or truncated, self.steps + 1
        return total


def _local(settings: Settings, seeds: range) -> None:
    rows, panels = [], {}
    for name in ["FrozenLake"] if settings.quick else ["Gridworld-D", "Taxi", "FrozenLake"]:
        ours, theirs = np.mean([_local_errors(name, seed) for seed in range(2 * len(seeds))], axis=0)
        rows += [
            (name, steps, *map(float, (a, b, b / a))) for steps, a, b in zip(LOCAL_BUDGETS, ours, theirs, strict=True)
        ]
        panels[name] = {"sverl_gym": (LOCAL_BUDGETS, ours), "Section 6": (LOCAL_BUDGETS, theirs)}
    rows += [] if settings.quick else _local_on_pretrained(settings, seeds)
    header = ["Domain", "Env steps", "Squared error, ours", "Section 6", "Ratio"]
    settings.table("Local SVERL-P against the paper's algorithm", header, rows)
    settings.plot("Local SVERL-P against the paper's algorithm", panels, cost="env steps", error="squared error")


def _local_errors(name: str, seed: int) -> np.ndarray:
    problem, rng = known(name), np.random.default_rng(seed)
    explainer, env, truth = problem.explainer(seed), problem.env, problem.truth("local")
    layout = find_layout(env)
    state = layout.decode(read_state(layout, problem.state))

    def act(observation: Any) -> int:
        return int(problem.agent.action_probs(np.asarray(observation)[None])[0].cumsum().searchsorted(rng.random()))

    def place() -> Any:
        env.reset(seed=int(rng.integers(2**31)))
        base = env.unwrapped
        base.start_from(state) if hasattr(base, "start_from") else setattr(base, "s", state)
        return state

    literal, samples, errors = Literal(explainer, env, act, seed), [], []
    for steps in LOCAL_BUDGETS:
        while literal.steps < steps:
            samples.append(literal.gains(lambda: place, local=True))
        ours = explainer.explain(state, budget=steps, tolerance=0).values
        errors.append([np.square(values - truth).sum() for values in (ours, np.mean(samples, axis=0))])
    return np.transpose(errors)


def _local_on_pretrained(settings: Settings, seeds: range) -> list[tuple]:
    """With no exact values to compare with, each side's squared error is its variance. Ours includes the fit's."""
    rows, steps = [], 60_000
    for pretrained in shared_agents(settings, *LOCAL_AGENTS):
        ours, theirs = [], []
        for seed in seeds:
            explainer, literal = _sides(pretrained, seed)
            episode = explainer.record(seed)
            state, samples = episode[min(len(episode) // 2, 60)], []
            while literal.steps < steps:
                samples.append(literal.gains(_starts_among([state], literal), local=True))
            ours.append(np.square(explainer.explain(state, budget=steps, tolerance=0).stderr).sum())
            theirs.append(np.var(samples, axis=0, ddof=1).sum() / len(samples) * literal.steps / steps)
        rows.append(
            (pretrained.name, steps, *map(float, (np.mean(ours), np.mean(theirs), np.mean(theirs) / np.mean(ours))))
        )
    return rows


def _sides(pretrained: Pretrained, seed: int) -> tuple[sv.Explainer, Literal]:
    explainer = sv.Explainer(pretrained.agent, pretrained.env, seed=seed, n_jobs=1, progress=False)
    return explainer, Literal(
        explainer, pretrained.env, lambda seen: pretrained.agent.predict(seen, deterministic=True)[0], seed
    )


def _global(settings: Settings, seeds: range) -> None:
    """The paper's samples are independent, so its time to any error follows from their variance and their cost."""
    rows = []
    for pretrained in shared_agents(settings, *list(GLOBAL)[: 1 if settings.quick else None]):
        budget, seconds = next(limits for name, limits in GLOBAL.items() if pretrained.name.startswith(name))
        ours, samples, spent = [], [], 0.0
        for seed in seeds:
            explainer, literal = _sides(pretrained, seed)
            restore = _starts_among([state for start in range(20) for state in explainer.record(start)], literal)
            result = explainer.explain(budget=budget, tolerance=0)
            ours.append((np.square(result.stderr).sum(), result.cost["seconds"]))
            began = time.perf_counter()
            while time.perf_counter() - began < seconds:
                samples.append(literal.gains(restore, local=False))
            spent += time.perf_counter() - began
        square, our_seconds = map(float, np.mean(ours, axis=0))
        needed = float(np.var(samples, axis=0, ddof=1).sum() / square * spent / len(samples))
        rows.append((pretrained.name, float(np.sqrt(square / literal.n)), our_seconds, needed, needed / our_seconds))
    header = ["Agent", "Standard error", "Seconds, ours", "Section 6", "Ratio"]
    settings.table("Global SVERL-P against the paper's algorithm, one core", header, rows)


def _starts_among(states: list[sv.Snapshot], literal: Literal) -> Callable[[], Callable[[], Any]]:
    env = literal.env

    def restore() -> Callable[[], Any]:
        state = states[literal.rng.integers(len(states))]

        def start() -> Any:
            env.reset(seed=state.tape.seed)
            if np.shape(getattr(env.unwrapped, "state", None)) == state.observation.shape:
                env.unwrapped.state = state.observation.astype(float)
            else:
                for action in state.tape.actions[: state.step]:
                    env.unwrapped.step(action)
                literal.steps += state.step
                env.unwrapped.np_random = np.random.default_rng(literal.rng.integers(2**31))
            return state.observation

        return start

    return restore
