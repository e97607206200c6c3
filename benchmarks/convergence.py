"""Sampled against exact: how the error falls as the visited states and the budget grow together."""

from collections import defaultdict

import joblib
import numpy as np

from benchmarks.harness import Settings, timed
from benchmarks.known import QUESTIONS, known

GROWTH = (1, 4, 16)
ESTIMATORS = ("enumerate", "permutation", "regression")
# For each domain: its first n_states, its first budget in env steps, and the questions.
DOMAINS = {
    "Gridworld-D": (4_000, 6_000, tuple(QUESTIONS)),
    "FrozenLake": (4_000, 6_000, tuple(QUESTIONS)),
    "Taxi": (16_000, 12_000, tuple(QUESTIONS)),
    "Tic-Tac-Toe": (8_000, 1_500, ("local", "3 steps", "global", "policy", "q")),
    "Minesweeper": (12_000, 2_000, ("local", "policy")),
    "Linear control": (4_000, 4_000, ("local", "3 steps", "global at a state", "global", "policy")),
}
WITH_EACH_ESTIMATOR = {"Gridworld-D": "global", "Linear control": "policy", "Tic-Tac-Toe": "global at a state"}


def run(settings: Settings) -> None:
    domains = ["FrozenLake"] if settings.quick else list(DOMAINS)
    seeds = range(2 if settings.quick else 6)
    jobs = [(name, growth, seed) for name in domains for growth in GROWTH for seed in seeds]
    runs = defaultdict(list)
    for (name, growth, _), found in zip(
        jobs, joblib.Parallel(-1)(joblib.delayed(_measure)(*j) for j in jobs), strict=True
    ):
        for question, measured in found.items():
            runs[name, question, growth].append(measured)
    rows, by_cost, by_seconds = [], defaultdict(dict), defaultdict(dict)
    for name, question in dict.fromkeys(key[:2] for key in runs):
        squares, costs, seconds = np.array([np.mean(runs[name, question, growth], axis=0) for growth in GROWTH]).T
        errors = np.sqrt(squares)
        rows.append(
            (name, question, *map(float, 100 * errors), float(np.polyfit(np.log(GROWTH), np.log(errors), 1)[0]))
        )
        by_cost[name][question], by_seconds[name][question] = (costs, errors), (seconds, errors)
    header = ["Domain", "Question", *(f"Error at {growth}x, %" for growth in GROWTH), "Slope"]
    settings.table("Sampled against exact", header, rows)
    slopes = {name: [row[-1] for row in rows if row[0] == name] for name in domains}
    summary = [(name, len(s), float(np.median(s)), max(s), min(s)) for name, s in slopes.items()]
    settings.table(
        "Slope of log error against log cost", ["Domain", "Curves", "Median", "Flattest", "Steepest"], summary
    )
    settings.plot("Error by env steps", by_cost, cost="env steps, collecting included", error="relative error")
    settings.plot("Error by seconds", by_seconds, cost="seconds, fitting included", error="relative error")


def _measure(name: str, growth: int, seed: int) -> dict[str, tuple[float, float, float]]:
    """For each question: the squared error over the truth's squared norm, the env steps and the seconds."""
    problem, (states, steps, questions) = known(name), DOMAINS[name]
    conditional = "auto" if name == "Linear control" else "empirical"
    explainer = problem.explainer(1000 * growth + seed, n_states=states * growth, conditional=conditional)
    _, fitting = timed(getattr, explainer, "fitted")
    asked = [(question, "auto") for question in questions]
    if question := WITH_EACH_ESTIMATOR.get(name):
        asked += [
            (question, estimator) for estimator in ESTIMATORS if (name, estimator) != ("Tic-Tac-Toe", "enumerate")
        ]
    found = {}
    for question, estimator in asked:
        counted = "kind" in QUESTIONS[question][1] and explainer.fitted.name == "empirical"
        limit = {} if counted else {"budget": steps * growth, "tolerance": 0}
        result, truth = problem.ask(explainer, question, estimator=estimator, **limit), problem.truth(question)
        found[question if estimator == "auto" else f"{question}, {estimator}"] = (
            np.square(result.values - truth).sum() / np.square(truth).sum(),
            result.settings["n_states"] + result.cost["env_steps"],
            fitting + result.cost["seconds"],
        )
    return found
