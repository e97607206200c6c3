"""A quick look at what the library makes of an agent and its env."""

import time
from typing import Any, Unpack

import numpy as np

from sverl_gym.explainer.explainer import Explainer
from sverl_gym.explainer.options import ExplainerOptions
from sverl_gym.explainer.problem import Problem
from sverl_gym.results import CheckReport
from sverl_gym.rollouts.acting import JITTER
from sverl_gym.rollouts.starts import Visited

_TIMED_STEPS = 20
_STATES_PLAYED = 8000


def check(agent: Any, env: Any, **options: Unpack[ExplainerOptions]) -> CheckReport:
    """Report the features, what the plain loop showed, exact or sampled, and the agent's mean return.

    It takes the options of `Explainer`, and raises the errors that `explain` would, but fits nothing.
    """
    explainer = Explainer(agent, env, **options)
    problem = explainer._problem
    with problem.running(problem.options.max_seconds):
        problem.examine()
        returns = problem.occupancy.at_least(min(_STATES_PLAYED, int(16 * problem.occupancy.mean_length))).returns
        method, reason = explainer._exact.usual_method()
        restoring, stepping = _time_a_restore(problem)
        findings = _findings(problem)
    return CheckReport(
        agent=problem.policy.name,
        env=problem.name,
        feature_names=problem.features.names,
        action_names=problem.policy.actions.output_names,
        restore=problem.world.profile.restore,
        restore_microseconds=restoring,
        step_microseconds=stepping,
        method=method,
        method_reason=reason,
        mean_return=float(returns.mean()),
        return_stderr=float(returns.std(ddof=1) / np.sqrt(len(returns))),
        episodes=len(returns),
        notes=_notes(problem),
        findings=findings,
    )


def _time_a_restore(problem: Problem) -> tuple[float | None, float]:
    """The microseconds to restore a mid-episode state, and to take a step from it."""
    world, pilot = problem.world, problem.occupancy.pilot
    restorable = world.profile.restore != "played from a reset"
    middle = pilot.lengths[0] // 2 * restorable
    starts, _ = Visited([pilot], [np.array([middle])] if restorable else None).draw(
        world, 0, 1, np.random.default_rng(0)
    )
    began, steps = time.perf_counter(), 0
    with world.simulator.open(starts, [0]) as fleet:
        opened, fleet.forgiving = time.perf_counter(), True
        for action in pilot.actions[middle : pilot.lengths[0]][:_TIMED_STEPS].copy():
            steps += 1
            if fleet.step(np.array([action]))[2][0]:
                break
        return 1e6 * (opened - began) if restorable else None, 1e6 * (time.perf_counter() - opened) / steps


def _findings(problem: Problem) -> dict[str, str]:
    profile, policy = problem.world.profile, problem.policy
    limit = f"{profile.time_limit} steps" if profile.time_limit else "no TimeLimit that counts decisions"
    memory = "a" if policy.memory_size else "no"
    restarts = profile.time_limit and profile.restarts
    found = {
        "Plain loop": profile.judge,
        "Envs": profile.simulator,
        "Env's steps": "random" if profile.random_steps else "not random",
        "Time limit": limit + (", restarted at the explained state" if restarts else ""),
        "Asking the agent": policy.route,
        "Agent": ("random" if profile.random_agent else "not random") + f", with {memory} memory",
    }
    if policy.actions.continuous:
        found["Jitter"] = f"{JITTER:g} of half the range, as the env is chaotic" if profile.jitter else "none"
    if policy.has_value:
        found["Critic's units"] = f"multiplied by {problem.critic_scale:.4g} to give rewards"
    if not problem.world.simulator.masks:
        found["Action masks"] = "left out, as the agent plays against them and the env lets it"
    return found


def _notes(problem: Problem) -> tuple[str, ...]:
    profile, notes = problem.world.profile, []
    if profile.restore != "set from the observation" and not problem.layout.columns.discrete.all():
        notes.append("An observation does not determine the state here. To explain past states, use sv.Recorder(env).")
    if profile.clock:
        notes.append(profile.clock_note)
    elif not profile.time_limit:
        notes.append("If a masked agent can loop for ever, pass horizon or gamma.")
    return (*notes, *filter(None, [profile.cycle]))
