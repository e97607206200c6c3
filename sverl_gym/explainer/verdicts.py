"""What the actions tried along an episode show: key steps, mistakes, and what the outcome came from."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from sverl_gym.explainer.trying import Trial, apart
from sverl_gym.results import Explanation, Mistake, Outcome
from sverl_gym.results.uncertainty import critical_value
from sverl_gym.shapley.estimates import mean_and_error

MOST_MISTAKES = 10
_FALSE_ALARMS = 0.01
_SMALLEST_REGRET = 0.01
"""As a share of the largest stake. An agent that is optimal up to rounding or its discount makes no mistakes."""


def tables(trials: list[Trial], rewards: np.ndarray, key_steps: int) -> dict[str, Any]:
    """The fields of an `EpisodeExplanation` that have a row for each step tried, and the key steps."""
    steps, width = [trial.step for trial in trials], max(len(trial.actions) for trial in trials)
    stakes, errors = np.array([mean_and_error(trial.stakes) for trial in trials]).T
    sure = (stakes - 2 * errors) * [_is_settled(trial) for trial in trials]
    actions = np.full((len(trials), width, *trials[0].actions.shape[1:]), np.nan)
    returns = np.full((2, len(trials), width), np.nan)
    for place, trial in enumerate(trials):
        count = len(trial.actions)
        actions[place, :count], returns[:, place, :count] = trial.actions, mean_and_error(trial.returns[:, :count])
    rest, rest_errors = np.array([mean_and_error(trial.rest[:, trial.own]) for trial in trials]).T
    return {
        "stakes_steps": steps,
        "stakes": np.maximum(stakes, 0),
        "stakes_stderr": errors,
        "key_steps": tuple(sorted(steps[place] for place in apart(steps, sure, key_steps) if sure[place] > 1e-9)),
        "tried_actions": actions,
        "tried_returns": returns[0],
        "tried_stderr": returns[1],
        "expected_returns": np.append(0, rewards.cumsum())[steps] + rest,
        "expected_stderr": rest_errors,
    }


def mistakes(
    trials: list[Trial], start: Any, policy_at: Callable[[int], Explanation | None], timed: bool
) -> tuple[Mistake, ...]:
    """The steps at which another action was surely better, worst first.

    `start` is the first discrete action. `timed` says that only a TimeLimit sets the trials' returns apart from what
    the episode had left.
    """
    settled = [trial for trial in trials if _is_settled(trial)]
    scale = max(trial.stakes.mean() for trial in settled)
    smallest = max(_SMALLEST_REGRET * scale, 1e-9 * max(np.abs(trial.returns).max() for trial in settled))
    found = []
    for trial in settled:
        regret, error = mean_and_error(trial.regrets)
        reach = critical_value(1 - 2 * _FALSE_ALARMS / (len(settled) + 1), len(trial.regrets) - 1) if error else 0
        if regret > max(reach * error, smallest):
            found.append((trial, float(regret), float(error)))
    # Of equal regrets the later step comes first: the earlier ones only offered a way to avoid it.
    found.sort(key=lambda entry: (-round(entry[1] / smallest, 4), -entry[0].step))
    worst = [(_mistake(*entry, start, policy_at(entry[0].step)), entry[0]) for entry in found[:MOST_MISTAKES]]
    return tuple(replace(mistake, regret_in_episode=trial.loss if timed else None) for mistake, trial in worst)


def _mistake(trial: Trial, regret: float, error: float, start: Any, policy: Explanation | None) -> Mistake:
    action, better = trial.actions[0], trial.actions[trial.better]
    own = bool(trial.own == 0 or trial.own == len(trial.actions))
    if policy and policy.action is not None:
        direction = np.zeros(policy.values.shape[1])
        direction[[action - start, better - start]] = 1, -1
    elif policy and action.size == policy.values.shape[1]:
        direction = (action.astype(float) - better).ravel()
        direction /= np.linalg.norm(direction)
    else:
        return Mistake(trial.step, action, better, regret, error, own)
    spread = 0 if policy.deviations is None else np.linalg.norm(policy.deviations @ direction, axis=0)
    pushes, errors = policy.values @ direction, np.hypot(spread, policy.model_shift @ direction)
    return Mistake(trial.step, action, better, regret, error, own, pushes, errors)


def outcome(trials: list[Trial], rewards: np.ndarray, episodes: np.ndarray, random_env: bool) -> Outcome:
    """`episodes` are returns of the agent's other episodes. What start and choices leave unexplained is luck."""
    (typical, typical_error), first = mean_and_error(episodes), trials[0]
    expected, expected_error = mean_and_error(first.rest[:, first.own])
    left, (choices, choices_error) = rewards.sum() - expected, _choices([trial for trial in trials if trial.own])
    luck_error = np.hypot(expected_error, choices_error)
    if not random_env and any(trial.own for trial in trials):
        choices, choices_error, luck_error = left, expected_error, 0
    parts = (typical, expected - typical, choices, left - choices)
    errors = (typical_error, np.hypot(typical_error, expected_error), choices_error, luck_error)
    return replace(Outcome(*np.array([*parts, *errors]).tolist()), as_usual=not any(trial.own for trial in trials))


def _choices(trials: list[Trial]) -> tuple[float, float]:
    """The gain over the agent's usual actions, summed over all the steps that these are a sample of."""
    if not trials:
        return 0.0, 0.0
    gains, errors = np.array([mean_and_error(trial.rest[:, 0] - trial.rest[:, trial.own]) for trial in trials]).T
    weight = trials[0].stands_for
    unseen = len(gains) * mean_and_error(gains)[1] * np.sqrt(1 - 1 / weight)
    return weight * gains.sum(), weight * np.hypot(np.linalg.norm(errors) / np.sqrt(weight), unseen)


def _is_settled(trial: Trial) -> bool:
    """Whether the trial's numbers are free of the bias that picking large ones brings."""
    return bool(trial.fresh) or len(trial.returns) == 1
