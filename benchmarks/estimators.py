"""Estimators on local SVERL-P games of 9 to 36 features, at equal evaluations, against exact values and shapiq.

Each rival runs at several settings, and the
table gives its best for each game and budget.
"""

import time
import warnings
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
lazy from shapiq import approximator

import sverl_envs  # noqa: F401 (registers the domains)
from benchmarks.harness import Settings
from sverl_agents import ConsistentAgent, OptimalAgent
from sverl_gym.features import find_actions, find_features, find_layout
from sverl_gym.policy import make_policy
from sverl_gym.shapley import Game, estimate_function
from sverl_gym.tabular import Solver, find_model

OURS = ("permutation", "regression", "auto")
RIVALS = {
    "Kernel SHAP": [("KernelSHAP", {"pairing_trick": True})],
    "Leverage SHAP": [("LeverageSHAP", {})],
    "OddSHAP": [("OddSHAP", {"interaction_factor": factor, "tree_params": {"n_jobs": 1}}) for factor in (10, 5)],
    "Regression MSR": [
        ("RegressionMSR", {"index": "SV"}),
        ("RegressionMSR", {"index": "SV", "pairing_trick": False}),
        ("RegressionMSR", {"index": "SV", "proxy_model": "lightgbm"}),
    ],
}
SLOW_BUDGET = 4096
"""From here on, each state has one seed instead of two."""
DOMAINS = {
    "Tic-Tac-Toe (9)": ("sverl/TicTacToe-v0", {}, OptimalAgent, (80, 160, 320)),
    "Minesweeper (16)": ("sverl/Minesweeper-v0", {}, OptimalAgent, (320, 1024, 4096)),
    "Mastermind (24)": (
        "sverl/Mastermind-v0",
        {"length": 4, "guesses": 4, "colours": 3},
        ConsistentAgent,
        (320, 1024, 4096),
    ),
    "Mastermind (36)": (
        "sverl/Mastermind-v0",
        {"length": 4, "guesses": 6, "colours": 3},
        ConsistentAgent,
        (320, 1024, 4096),
    ),
}


@dataclass(frozen=True)
class Case:
    game: Game
    exact: np.ndarray
    seed: int

    def error(self, values: np.ndarray) -> float:
        """Squared error over the squared norm of the exact values. Rounding error counts as 1e-12."""
        return max(float(np.sum((values - self.exact) ** 2) / np.sum(self.exact**2)), 1e-12)


def run(settings: Settings) -> None:
    rows, checks, panels = [], [], {}
    for domain, (env_id, options, agent, budgets) in DOMAINS.items():
        budgets = budgets[:2] if settings.quick else budgets
        every_case = _cases(env_id, options, agent, *((2, 1) if settings.quick else (5, 2)))
        errors = []
        for budget in budgets:
            cases = every_case if budget < SLOW_BUDGET else every_case[::2]
            ours = [_ours(estimator, cases, budget) for estimator in OURS]
            theirs = [_theirs(name, cases, budget) for name in RIVALS]
            errors.append([*theirs, *(error for error, _, _ in ours)])
            rows.append([domain, budget, *errors[-1], ours[-1][0] / min(theirs)])
            checks.append([domain, budget, *(f"{coverage:.0%}" for _, coverage, _ in ours), ours[-1][2]])
        panels[domain] = {
            name: (budgets, curve) for name, curve in zip([*RIVALS, *OURS], np.transpose(errors), strict=True)
        }
    title = "Estimators: relative squared error, geometric mean"
    settings.table(title, ["Game (features)", "Evaluations", *RIVALS, *OURS, "auto / best rival (target 0.5)"], rows)
    header = ["Game (features)", "Evaluations", *OURS, "Seconds for auto"]
    settings.table("Coverage of the estimators' 95% intervals", header, checks)
    settings.plot("Estimators", panels, cost="evaluations", error="relative squared error")


def _cases(env_id: str, options: dict[str, int], agent: Any, states: int, seeds: int) -> list[Case]:
    """Games at random visited states where the features matter."""
    env = gym.make(env_id, **options)
    layout, actions = find_layout(env), find_actions(env)
    model = find_model(lambda: gym.make(env_id, **options), layout)
    policy = make_policy(agent(env), layout, actions)
    solver = Solver(model, policy, find_features(env, layout), gamma=1.0, horizon=None, time_limit=None)
    cases: list[Case] = []
    for row in np.random.default_rng(0).permutation(solver.occupancy()[0]):
        exact = solver.explain(row[None], "performance", "local", "occupancy")[0].values[:, 0]
        if np.abs(exact).max() > 1e-6:
            game = solver.game(row, "performance", "local", "occupancy")
            cases += [Case(game, exact, len(cases) + seed) for seed in range(seeds)]
        if len(cases) == states * seeds:
            break
    return cases


def _ours(estimator: str, cases: list[Case], budget: int) -> tuple[float, float, float]:
    """The error, the share of 95% intervals that cover, and the processor seconds of a run."""
    began, errors, covered = time.process_time(), [], []
    for case in cases:
        found = estimate_function(case.game, len(case.exact), budget=budget, estimator=estimator, seed=case.seed)
        errors.append(case.error(found.values[:, 0]))
        covered.append(np.abs(found.values[:, 0] - case.exact) <= 1.96 * found.stderr[:, 0] + 1e-9)
    return _geometric_mean(errors), float(np.mean(covered)), (time.process_time() - began) / len(cases)


def _theirs(name: str, cases: list[Case], budget: int) -> float:
    def error(case: Case, estimator: str, options: dict[str, Any]) -> float:
        n = len(case.exact)
        rival = getattr(approximator, estimator)(n, random_state=case.seed, **options)
        with warnings.catch_warnings(action="ignore"):
            found = rival.approximate(budget, lambda rows: case.game(np.atleast_2d(rows).astype(bool)).ravel())
        return case.error(np.array([found[(player,)] for player in range(n)]))

    return min(_geometric_mean([error(case, *setting) for case in cases]) for setting in RIVALS[name])


def _geometric_mean(errors: list[float]) -> float:
    return float(np.exp(np.mean(np.log(errors))))
