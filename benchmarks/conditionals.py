"""Every conditional, by error and CPU time: against known values, on held-out states, and on pure noise."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

import sverl_gym as sv
from benchmarks.harness import Settings, shared_agents
from sverl_agents import OptimalAgent
from sverl_envs import drawn_maze, linear_values, shapes
from sverl_envs.linear_control import LinearAgent
from sverl_gym.conditionals import Source
from sverl_gym.conditionals.choice import ConditionalSelector
from sverl_gym.conditionals.coding import Kinds
from sverl_gym.conditionals.learning import fit_surrogate

QUIET: dict[str, Any] = {"n_jobs": 1, "progress": False}
ROUNDING = 1e-9
NETWORKS = ("vae", "surrogate")


@dataclass(frozen=True)
class Problem:
    name: str
    agent: Any
    env: gym.Env
    policy_values: Callable[[Any], np.ndarray]
    global_values: np.ndarray | None
    rivals: tuple[str, ...]


def run(settings: Settings) -> None:
    for part in (known_values, held_out_errors, pure_noise):
        began = time.process_time()
        part(settings)
        print(f"[{time.process_time() - began:.0f} CPU seconds]\n", flush=True)


def known_values(settings: Settings) -> None:
    """Relative errors at default settings, sampling noise included: the norm of the error over that of the truth."""
    rows, panels = [], {}
    for problem in _problems(settings.quick):
        states = [problem.env.reset(seed=seed)[0] for seed in range(3 if settings.quick else 20)]
        truths = np.array([problem.policy_values(state) for state in states])
        curves = {}
        for conditional in ("auto", *problem.rivals):
            explainer = sv.Explainer(
                problem.agent, problem.env, method="sampled", conditional=conditional, seed=1, **QUIET
            )
            began = time.process_time()
            result = explainer.explain_many(states, kind="policy")
            seconds, values, (low, high) = time.process_time() - began, result.values, result.interval()
            covered = float(100 * np.mean((low - ROUNDING <= truths) & (truths <= high + ROUNDING)))
            typical = float(np.median([_relative(*pair) for pair in zip(values, truths, strict=True)]))
            asked = problem.global_values is not None and conditional == "auto"
            overall = _relative(explainer.explain().values, problem.global_values) if asked else ""
            label = f"auto ({explainer.fitted.name})" if conditional == "auto" else conditional
            rows.append([problem.name, label, _relative(values, truths), typical, covered, overall, seconds])
            curves[label] = ([seconds], [_relative(values, truths)])
        panels[problem.name] = curves
    header = ["problem", "conditional", "policy, all states", "median state", "covered, %", "global", "CPU s"]
    settings.table("Conditionals: relative error against known values", header, rows)
    settings.plot("Conditionals: error against time", panels, cost="CPU seconds", error="relative error, policy")


def held_out_errors(settings: Settings) -> None:
    """One replicate of each conditional, fitted on the same states and scored on queries that `auto` did not see."""
    names = ["mixture", "neighbours", "marginal", *([] if settings.quick else NETWORKS)]
    rows = []
    for entry in shared_agents(settings, *(["ppo-CartPole"] if settings.quick else [])):
        explainer = sv.Explainer(entry.agent, entry.env, n_states=32_000, seed=1, **QUIET)
        fitted, problem = explainer.fitted, explainer._problem
        source = Source(problem.layout.columns, problem.features.owner, problem.policy.outputs, None, 0)
        selector = ConditionalSelector(source, fitted.visits, seed=2, device="cpu")
        errors, cells = [], []
        for name in names:
            began = time.process_time()
            if name == "surrogate":
                kinds, discrete = Kinds.find(source.columns, fitted.visits[0].rows), problem.policy.actions.discrete
                model = fit_surrogate(kinds, source.owner, source.outputs, discrete, "cpu", fitted.visits[0], 2)
                errors.append(selector.scorer.errors_of_means(model.expect).mean())
            else:
                errors.append(getattr(selector, name)().score)
            cells.append(f"{errors[-1]:.3f} ({time.process_time() - began:.1f} s)")
        auto = float(selector.scorer.errors(fitted.replicates[0]).mean())
        rows.append([entry.name, f"{auto:.3f} ({fitted.name})", *cells, float(auto / min(auto, *errors))])
    if rows:
        settings.table("Conditionals: held-out error (and CPU time)", ["agent", "auto", *names, "auto / best"], rows)


def pure_noise(settings: Settings) -> None:
    """The value of a feature that is fresh noise at every step, which is zero in truth."""
    rows = []
    names = ["ppo-CartPole"] if settings.quick else ["ppo-CartPole", "sac-Pendulum", "ppo-LunarLander-v3"]
    for entry in shared_agents(settings, *names):
        env = WithNoise(gym.make(entry.name.split("-", 1)[1]))
        explainer = sv.Explainer(IgnoringNoise(entry.agent), env, seed=1, **QUIET)
        questions = [("policy", env.reset(seed=0)[0]), ("performance", None)]
        for kind, state in questions[: 1 if settings.quick else 2]:
            result = explainer.explain(state, kind=kind, budget=1_000_000)
            values, stderr = (np.reshape(array, (len(array), -1)) for array in (result.values, result.stderr))
            share = np.abs(values[-1]).sum() / np.abs(values).sum()
            # An output that no draw changed has a value and an error of zero, up to rounding.
            distance = np.max(np.abs(values[-1]) / (stderr[-1] + 1e-9))
            rows.append([entry.name, "policy" if kind == "policy" else "global", float(100 * share), float(distance)])
    if rows:
        settings.table(
            "Conditionals: a feature of pure noise", ["agent", "kind", "% of total", "standard errors"], rows
        )


class WithNoise(gym.ObservationWrapper):
    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        low, high = [*env.observation_space.low, -np.inf], [*env.observation_space.high, np.inf]
        self.observation_space = gym.spaces.Box(np.float32(low), np.float32(high))

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return np.append(observation, np.float32(self.np_random.standard_normal()))


@dataclass(frozen=True)
class IgnoringNoise:
    agent: Any

    def predict(
        self, observation: np.ndarray, state: Any = None, episode_start: Any = None, deterministic: bool = True
    ) -> Any:
        return self.agent.predict(observation[..., :-1], deterministic=deterministic)


def _problems(quick: bool) -> Iterator[Problem]:
    """The networks take a minute a problem, so they get one continuous problem and one tabular."""
    networks = () if quick else NETWORKS
    yield Problem(
        "warped linear control, 8 features",
        LinearAgent(8, warped=True),
        gym.make("sverl/LinearControl-v0", n_features=8, warped=True),
        lambda state: linear_values.policy_values(state, warped=True),
        None if quick else linear_values.performance_values(8),
        ("marginal",) if quick else ("neighbours", "marginal", *networks),
    )
    for shape in ("ring",) if quick else shapes.SHAPES:
        yield Problem(
            shape,
            shapes.ShapesAgent(shape),
            gym.make("sverl/Shapes-v0", shape=shape),
            lambda state, shape=shape: shapes.policy_values(shape, state[None])[0],
            shapes.global_values(shape),
            ("neighbours", "marginal"),
        )
    if not quick:
        yield Problem(
            "drawn maze",
            drawn_maze.MazeAgent(),
            gym.make("sverl/DrawnMaze-v0"),
            lambda state: drawn_maze.policy_values(state[None])[0],
            drawn_maze.global_values(),
            ("marginal",),
        )
    for name in () if quick else ("Taxi-v4", "sverl/TicTacToe-v0"):
        agent, env = OptimalAgent(name, gamma=0.99), gym.make(name)
        exact = sv.Explainer(agent, env, method="exact", **QUIET)
        yield Problem(
            name,
            agent,
            env,
            lambda state, exact=exact: exact.explain(state, kind="policy").values,
            None,
            ("mixture", "neighbours", "marginal", *(networks if name == "Taxi-v4" else ())),
        )


def _relative(values: np.ndarray, truth: np.ndarray) -> float:
    return float(np.linalg.norm(values - truth) / np.linalg.norm(truth))
