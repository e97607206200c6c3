"""What either mode hands back for one state, and how that becomes an `Explanation`."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from sverl_gym.explainer.locating import Locator, State
from sverl_gym.explainer.options import Question
from sverl_gym.explainer.problem import Problem
from sverl_gym.features import Actions
from sverl_gym.results import Explanation
from sverl_gym.rollouts.acting import JITTER, View
from sverl_gym.shapley import Effects, Estimate


@dataclass(frozen=True)
class Answer:
    """The estimate for one or more states, whose outputs follow one another along its last axis."""

    estimate: Estimate
    method: str
    n_states: int = 1
    effects: Effects | None = None
    env_steps: float = 0
    settings: dict[str, Any] = field(default_factory=dict)
    diagnostics: dict[str, Any] = field(default_factory=dict)
    model_shift: np.ndarray | None = None


def to_explanation(
    locator: Locator,
    question: Question,
    answers: Sequence[Answer],
    states: list[State] | None,
    method: tuple[str, str | None],
    began: float,
) -> Explanation:
    """The answers as one result. `began` is when the work started, by `time.perf_counter`."""
    problem, many, why_sampled = locator.problem, locator.many, method[1]
    features, actions = problem.features, problem.policy.actions
    scalar = is_scalar(question, actions)
    taken = _actions_taken(problem, locator.view(states)) if states and actions.discrete and not scalar else None
    readings = features.values(problem.units(np.array([state.row for state in states]))) if states else None
    shared = {
        "kind": question.kind,
        "scope": question.scope if question.kind == "performance" else None,
        "feature_names": features.names,
        "output_names": actions.output_names,
    }
    whole = {
        "cells": features.cells,
        "settings": _settings(problem, question, answers[0], states is None),
        "diagnostics": _diagnostics(answers) | ({"method_reason": why_sampled} if why_sampled else {}),
        "notes": tuple(locator.notes),
    }

    def explain(index: int, answer: Answer, place: int, **fields: Any) -> Explanation:
        estimate, effects = _one_state(answer, place)
        return Explanation.from_estimate(
            estimate,
            scalar=scalar,
            method=answer.method,
            action=None if taken is None else taken[index],
            feature_values=None if readings is None else readings[index],
            picture=features.picture(states[index].row) if states else None,
            effects=effects,
            model_shift=_model_shift(answer, place, scalar),
            **shared,
            **fields,
        )

    if not many:
        return explain(0, answers[0], 0, cost=_cost(answers, began), **whole)
    places = [(answer, place) for answer in answers for place in range(answer.n_states)]
    each = [explain(index, *place) for index, place in enumerate(places)]
    return Explanation.stack(each, cost=_cost(answers, began), **whole)


def is_scalar(question: Question, actions: Actions) -> bool:
    """Whether a feature gets one value, and not one for each output of the policy."""
    return question.kind in ("performance", "value") or (question.kind == "q" and not actions.discrete)


def action_space_kind(actions: Actions) -> str:
    return "discrete" if actions.discrete else "box" if actions.continuous else "multi"


def _cost(answers: Sequence[Answer], began: float) -> dict[str, Any]:
    return {
        "env_steps": round(sum(answer.env_steps for answer in answers)),
        "evaluations": int(sum(answer.estimate.evaluations * answer.n_states for answer in answers)),
        "seconds": time.perf_counter() - began,
    }


def _actions_taken(problem: Problem, view: View) -> np.ndarray:
    """The agent's likeliest action."""
    return problem.policy.outputs(view.rows, view.legal, view.memory).argmax(axis=1)


def _model_shift(answer: Answer, place: int, scalar: bool) -> np.ndarray | float:
    if answer.model_shift is None:
        return 0.0
    by_state = answer.model_shift.reshape(len(answer.model_shift), answer.n_states, -1)
    return by_state[:, place, 0] if scalar else by_state[:, place]


def _one_state(answer: Answer, place: int) -> tuple[Estimate, Effects | None]:
    if answer.n_states == 1:
        return answer.estimate, answer.effects
    width = len(answer.estimate.base) // answer.n_states

    def part(whole: Any) -> Any:
        arrays = {name: value for name, value in vars(whole).items() if isinstance(value, np.ndarray)}
        return replace(
            whole, **{name: array[..., place * width : (place + 1) * width] for name, array in arrays.items()}
        )

    return part(answer.estimate), answer.effects and part(answer.effects)


def _settings(problem: Problem, question: Question, answer: Answer, averaged: bool) -> dict[str, Any]:
    options, actions = problem.options, problem.policy.actions
    settings = {
        "agent": problem.policy.name,
        "env": problem.name,
        "seed": options.seed,
        "estimator": answer.estimate.estimator,
        "gamma": options.gamma,
        "horizon": question.horizon or options.horizon,
        "deterministic": options.deterministic,
        "tolerance": question.tolerance,
        "budget": question.budget,
        "action_space": action_space_kind(actions),
    }
    if averaged:
        settings["start"] = question.start
    if question.kind == "performance" and problem.world.profile.jitter:
        settings["jitter"] = JITTER
    return settings | answer.settings


def _diagnostics(answers: Sequence[Answer]) -> dict[str, Any]:
    """The first answer's, with the shares and the errors taken over all of them."""
    found: dict[str, Any] = answers[0].diagnostics | {"converged": all(answer.estimate.converged for answer in answers)}
    if any("model_error" in answer.diagnostics for answer in answers):
        found["model_error"] = "not measured"
    if alike := [answer.diagnostics["alike_in"] for answer in answers if "alike_in" in answer.diagnostics]:
        found |= {"alike_in": min(alike), "converged": False}
    if "constant_features" in found:
        constant = [set(answer.diagnostics.get("constant_features", ())) for answer in answers]
        found["constant_features"] = [
            name for name in found["constant_features"] if all(name in one for one in constant)
        ]
    for name in ("outside_share", "unmatched_share"):
        if shares := [(a.diagnostics[name], a.n_states) for a in answers if name in a.diagnostics]:
            found[name] = sum(share * count for share, count in shares) / sum(count for _, count in shares)
    total = sum(np.square(answer.estimate.deviations[:, :-2]).sum() for answer in answers)
    if total > 0:
        sampling = sum(np.square(answer.estimate.sampling_stderr).sum() for answer in answers)
        found["main_error"] = "sampling" if sampling >= total / 2 else "fitting"
    return found
