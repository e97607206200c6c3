"""A quick look at what the library makes of an agent and its env."""

import time
from typing import Any

import numpy as np

from sverl_gym.explainer.explainer import Explainer
from sverl_gym.explainer.problem import Problem
from sverl_gym.randomness import private_globals
from sverl_gym.results import CheckReport
from sverl_gym.rollouts.starts import revisit

_TIMED_STEPS = 20


def check(agent: Any, env: Any, **options: Any) -> CheckReport:
    """Report the features, how states are restored and at what cost, exact or sampled, and the agent's mean return.

    It takes the options of `Explainer`, and raises the errors that `explain` would, but fits nothing.
    """
    explainer = Explainer(agent, env, **options)
    problem = explainer._problem
    with private_globals(explainer.seed):
        returns = problem.occupancy.pilot.returns
        method, reason = explainer._method()
        restore, restoring, stepping = _time_a_restore(problem)
    return CheckReport(
        agent=problem.policy.name,
        env=problem.name,
        feature_names=problem.features.names,
        action_names=problem.policy.actions.output_names,
        restore=restore,
        restore_microseconds=restoring,
        step_microseconds=stepping,
        method=method,
        method_reason=reason,
        mean_return=float(returns.mean()),
        return_stderr=float(returns.std(ddof=1) / np.sqrt(len(returns))),
        episodes=len(returns),
        notes=_notes(problem),
    )


def _time_a_restore(problem: Problem) -> tuple[str, float, float]:
    """The method, and the microseconds to restore a mid-episode state and to take a step from it."""
    simulator, pilot = problem.simulator, problem.occupancy.pilot
    middle, end = pilot.lengths[0] // 2, pilot.lengths[0]
    (start,) = revisit(problem.world.value, pilot, np.array([middle]))[0]
    began = time.perf_counter()
    env = simulator.open(start, 0)
    opened, steps = time.perf_counter(), 0
    for steps, action in enumerate(pilot.actions[middle:end][:_TIMED_STEPS].copy(), start=1):  # noqa: B007
        if any(env.step(action)[2:4]):
            break
    return start.how, 1e6 * (opened - began), 1e6 * (time.perf_counter() - opened) / steps


def _notes(problem: Problem) -> tuple[str, ...]:
    simulator, notes = problem.simulator, []
    if not simulator.placement and not problem.layout.columns.discrete.all():
        notes.append("An observation does not determine the state here. To explain past states, use sv.Recorder(env).")
    if simulator.clocks.limit:
        notes.append(simulator.clocks.rule)
    else:
        notes.append("The env has no time limit. If a masked agent can loop for ever, pass horizon or gamma.")
    return tuple(notes)
