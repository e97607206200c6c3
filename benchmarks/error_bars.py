"""Whether the standard errors can be trusted: their coverage of the truth, and the real spread across seeds."""

import joblib
import numpy as np

from benchmarks.harness import Settings
from benchmarks.known import known

# For each domain: the seeds, n_states, and each question's tolerance. Runs stop by it, or at the default cap.
DOMAINS = {
    "FrozenLake": (60, 32_000, {"local": 0.1, "global": 0.05, "policy": 0.02}),
    "Taxi": (12, 128_000, {"local": 0.05, "global": 0.1, "policy": 0.02}),
    "Linear control": (30, 32_000, {"global": 0.1, "policy": 0.02}),
    "Warped linear control": (30, 32_000, {"global": 0.1, "policy": 0.02}),
    "CartPole": (20, 64_000, {"global": 0.03, "policy": 0.02}),
}


def run(settings: Settings) -> None:
    rows = []
    for name in ["FrozenLake"] if settings.quick else DOMAINS:
        seeds = range(10 if settings.quick else DOMAINS[name][0])
        runs = joblib.Parallel(-1)(joblib.delayed(_answers)(name, seed) for seed in seeds)
        for question in DOMAINS[name][2]:
            values, stderr, low, high = np.array([one[question] for one in runs]).swapaxes(0, 1)
            rows.append((name, question, len(seeds), *_judge(values, stderr, low, high, known(name).truth(question))))
    header = [
        "Domain",
        "Question",
        "Seeds",
        "Covered, %",
        "Spread over stderr",
        "Bias, %",
        "Noise in that, %",
    ]
    settings.table("Error bars", header, rows)


def _answers(name: str, seed: int) -> dict[str, np.ndarray]:
    problem, (_, n_states, questions) = known(name), DOMAINS[name]
    explainer = problem.explainer(seed, n_states=n_states)
    results = {
        question: problem.ask(explainer, question, tolerance=tolerance) for question, tolerance in questions.items()
    }
    return {
        question: np.array([result.values, result.stderr, *result.interval()]) for question, result in results.items()
    }


def _judge(
    values: np.ndarray, stderr: np.ndarray, low: np.ndarray, high: np.ndarray, truth: np.ndarray | None
) -> tuple:
    """Values that are always exact are left out, as they would flatter the coverage."""
    sampled, spread = stderr.max(axis=0) > 1e-12, values.var(axis=0, ddof=1).sum()
    ratio = float(np.sqrt(spread / np.square(stderr).mean(axis=0).sum()))
    if truth is None:
        return "", ratio, "", ""
    covered = ((low <= truth) & (truth <= high))[:, sampled].mean()
    size = np.linalg.norm(truth) / 100
    return (
        100 * float(covered),
        ratio,
        float(np.linalg.norm(values.mean(0) - truth) / size),
        float(np.sqrt(spread / len(values)) / size),
    )
