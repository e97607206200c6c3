"""Global SVERL-P of pretrained agents at default settings, against brute force on the definition of the conditional."""

import time
import zlib
from pathlib import Path

import numpy as np

import sverl_gym as sv
from benchmarks.brute_force import coalition_returns, shapley_values
from benchmarks.classic_control import TASKS, check_against_gymnasium
from benchmarks.harness import Pretrained, Settings, shared_agents

VISITED_STATES = 600_000
EFFORTS = {
    "dqn-MountainCar-v0": (3, 500),
    "ppo-CartPole-v1": (3, 500),
    "sac-Pendulum-v1": (8, 500),
    "qrdqn-Acrobot-v1": (3, 125),
}
"""For each agent, how many brute-force runs are averaged, and how many episodes each plays of each coalition."""


def run(settings: Settings) -> None:
    truths, rows = [], []
    for pretrained in shared_agents(settings, *list(EFFORTS)[: 1 if settings.quick else None]):
        truth, truth_error = reference(pretrained, settings.out / "references")
        truths.append([pretrained.name, _listed(truth), _listed(truth_error)])
        trials = np.array([_trial(pretrained, truth, seed) for seed in range(2 if settings.quick else 5)])
        errors = 100 * trials[:, 0]
        covered, width, states, fitting, playing = trials[:, 1:].mean(axis=0).tolist()
        figures = [float(errors.mean()), _listed(errors), 100 * covered, 100 * width, round(states), fitting, playing]
        rows.append([pretrained.name, *figures])
    if rows:
        settings.table("References: brute force", ["agent", "values", "standard errors"], truths)
        header = ["agent", "error, %", "by seed", "covered, %", "half-width, % of largest", "states"]
        settings.table("References: the default", [*header, "CPU s, collect and fit", "CPU s, play"], rows)


def reference(pretrained: Pretrained, cache: Path) -> tuple[np.ndarray, np.ndarray]:
    """The true values and their standard errors. Each run is kept in `cache`, under a checksum of the agent."""

    def act(observations: np.ndarray) -> np.ndarray:
        return pretrained.agent.predict(observations, deterministic=True)[0]

    env_id, (runs, episodes) = pretrained.name.split("-", 1)[1], EFFORTS[pretrained.name]
    check_against_gymnasium(env_id, act)
    checksum = zlib.crc32(pretrained.agent.policy.parameters_to_vector().tobytes())
    cache.mkdir(exist_ok=True)
    values = []
    for seed in range(runs):
        path = cache / f"{pretrained.name}-{checksum:08x}-{VISITED_STATES}-{episodes}-{seed}.npy"
        if not path.exists():
            np.save(path, coalition_returns(TASKS[env_id], act, VISITED_STATES, episodes, seed))
        values.append(shapley_values(np.load(path)))
    return np.mean(values, axis=0), np.std(values, axis=0, ddof=1) / np.sqrt(runs)


def _trial(pretrained: Pretrained, truth: np.ndarray, seed: int) -> list[float]:
    began = time.process_time()
    explainer = sv.Explainer(pretrained.agent, pretrained.env, seed=seed, n_jobs=1, progress=False)
    states, fitted = sum(map(len, explainer.fitted.visits)), time.process_time()
    result = explainer.explain(start="initial")
    low, high = result.interval()
    return [
        np.linalg.norm(result.values - truth) / np.linalg.norm(truth),
        np.mean((low <= truth) & (truth <= high)),
        np.median(high - low) / 2 / np.abs(truth).max(),
        states,
        fitted - began,
        time.process_time() - fitted,
    ]


def _listed(values: np.ndarray) -> str:
    return ", ".join(f"{value:.1f}" for value in values)
