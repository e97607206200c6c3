"""Estimators on local SVERL-P games of 9 to 36 features, at equal evaluations, against exact values and shapiq.

Set SHAPIQ_PYTHON to a Python that has shapiq 1.8, xgboost and lightgbm. Each rival runs at several settings, and the
table gives its best for each game and budget.
"""

from __future__ import annotations

import json
import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

import sverl_envs  # noqa: F401 (registers the domains)
from benchmarks.harness import Settings
from sverl_agents import ConsistentAgent, OptimalAgent
from sverl_gym.features import find_actions, find_features, find_layout
from sverl_gym.policy import make_policy
from sverl_gym.shapley import Game, estimate_function
from sverl_gym.tabular import Solver, find_model

OURS = ("permutation", "regression", "auto")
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


class Rivals:
    """A conversation with shapiq_rivals.py."""

    def __init__(self, process: subprocess.Popen) -> None:
        self._process = process
        self.settings: dict[str, int] = self._receive()

    def values(self, name: str, setting: int, case: Case, budget: int) -> np.ndarray:
        self._send([name, setting, len(case.exact), budget, case.seed])
        while "values" not in (message := self._receive()):
            self._send(case.game(np.array(message["coalitions"], bool)).ravel().tolist())
        return np.array(message["values"])

    def _send(self, message: Any) -> None:
        print(json.dumps(message), file=self._process.stdin, flush=True)

    def _receive(self) -> Any:
        for line in self._process.stdout or ():
            if line.startswith("JSON "):
                return json.loads(line[5:])
        raise RuntimeError("shapiq's process ended early; its error is above.")


def run(settings: Settings) -> None:
    rows, checks, panels = [], [], {}
    with _rivals() as rivals:
        names = list(rivals.settings) if rivals else []
        for domain, (env_id, options, agent, budgets) in DOMAINS.items():
            budgets = budgets[:2] if settings.quick else budgets
            every_case = _cases(env_id, options, agent, *((2, 1) if settings.quick else (5, 2)))
            errors = []
            for budget in budgets:
                cases = every_case if budget < SLOW_BUDGET else every_case[::2]
                ours = [_ours(estimator, cases, budget) for estimator in OURS]
                theirs = [_theirs(rivals, name, cases, budget) for name in names if rivals]
                errors.append([*theirs, *(error for error, _, _ in ours)])
                rows.append([domain, budget, *errors[-1], ours[-1][0] / min(theirs) if theirs else ""])
                checks.append([domain, budget, *(f"{coverage:.0%}" for _, coverage, _ in ours), ours[-1][2]])
            panels[domain] = {
                name: (budgets, curve) for name, curve in zip([*names, *OURS], np.transpose(errors), strict=True)
            }
    title = "Estimators: relative squared error, geometric mean"
    settings.table(title, ["Game (features)", "Evaluations", *names, *OURS, "auto / best rival (target 0.5)"], rows)
    header = ["Game (features)", "Evaluations", *OURS, "Seconds for auto"]
    settings.table("Coverage of the estimators' 95% intervals", header, checks)
    settings.plot("Estimators", panels, cost="evaluations", error="relative squared error")


@contextmanager
def _rivals() -> Iterator[Rivals | None]:
    if not (python := os.environ.get("SHAPIQ_PYTHON")):
        print("shapiq is left out: set SHAPIQ_PYTHON to a Python with shapiq 1.8, xgboost and lightgbm.")
        yield None
        return
    # Isolated mode keeps this folder's scripts from shadowing the packages that shapiq imports.
    command = [python, "-I", str(Path(__file__).with_name("shapiq_rivals.py"))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield Rivals(process)


def _cases(env_id: str, options: dict[str, int], agent: Any, states: int, seeds: int) -> list[Case]:
    """Games at random visited states where the features matter."""
    env = gym.make(env_id, **options)
    layout, actions = find_layout(env), find_actions(env)
    model = find_model(lambda: gym.make(env_id, **options), layout, actions)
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


def _theirs(rivals: Rivals, name: str, cases: list[Case], budget: int) -> float:
    return min(
        _geometric_mean([case.error(rivals.values(name, setting, case, budget)) for case in cases])
        for setting in range(rivals.settings[name])
    )


def _geometric_mean(errors: list[float]) -> float:
    return float(np.exp(np.mean(np.log(errors))))
