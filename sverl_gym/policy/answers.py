"""Checking what a user's agent hands back."""

import reprlib
from typing import Any

import numpy as np

from sverl_gym.errors import InputError
from sverl_gym.features import Actions, as_array
from sverl_gym.policy.distributions import Choices, Chosen, blocks

_SUM_TOLERANCE = 1e-4


def read_numbers(answers: Any, count: int, width: int, what: str) -> np.ndarray:
    """An agent's answers about `count` observations as an array `(count, width)`."""
    try:
        array = as_array(answers)
    except ValueError, TypeError:
        try:  # a function may give an array for one observation and a plain number for the next
            array = np.stack([as_array(answer).ravel() for answer in answers])
        except ValueError, TypeError:
            got = reprlib.repr(answers[0] if isinstance(answers, list) and answers else answers)
            hint = " SB3's predict returns (action, state): keep the action." if got.endswith("None)") else ""
            raise InputError(f"The agent must give {what}; it gave {got}.{hint}") from None
    if array.size != count * width or (array.shape[:1] != (count,) and count > 1):
        raise InputError(
            f"The agent must give {what}. For {count} observations its answers have shape {array.shape}. "
            "Check that the agent belongs to this env."
        )
    return array.reshape(count, width)


def read_actions(actions: Actions, answers: Any, count: int) -> Chosen:
    """`count` actions. One outside a Box goes to the env as it is, as it would in the caller's own loop."""
    space = actions.space
    chosen = read_numbers(answers, count, actions.size, f"one action of {space} for each observation")
    _refuse(chosen, ~np.isfinite(chosen), "action", "holds NaN or infinity. Check the agent's weights and inputs")
    if actions.continuous:
        return Chosen(actions, chosen.astype(space.dtype))
    index = chosen - np.asarray(actions.start, dtype=np.int64)
    wrong = (index < 0) | (index >= actions.counts) | (index % 1 != 0)
    _refuse(chosen, wrong, "action", f"is not in {space}. Check that the agent belongs to this env")
    return Chosen(actions, chosen.astype(np.int64))


def read_probabilities(actions: Actions, answers: Any, count: int) -> Choices:
    """`count` rows of probabilities: one per choice, or for a MultiBinary one per switch."""
    what = f"{actions.n_outputs} probabilities for each observation, as the env's actions are {actions.space}"
    given = read_numbers(answers, count, actions.n_outputs, what).astype(float)
    advice = "For logits apply a softmax, and for Q-values take the best action"
    _refuse(given, np.isnan(given), "probabilities", "hold NaN. Check the agent's weights and inputs")
    _refuse(given, (given < 0) | (given > 1 + _SUM_TOLERANCE), "probabilities", f"are not all from 0 to 1. {advice}")
    probs = np.stack([np.maximum(1 - given, 0), given], axis=2).reshape(count, -1) if actions.binary else given
    for block in blocks(actions.counts):
        total = probs[:, block].sum(axis=1, keepdims=True)
        _refuse(given, np.abs(total - 1) > _SUM_TOLERANCE, "probabilities", f"do not sum to 1. {advice}")
        probs[:, block] /= total
    return Choices(actions, probs)


def _refuse(answers: np.ndarray, wrong: np.ndarray, noun: str, complaint: str) -> None:
    if wrong.any():
        example = answers[wrong.any(axis=1).argmax()].squeeze()
        raise InputError(f"The agent's {noun} {np.array2string(example, precision=4, threshold=12)} {complaint}.")
