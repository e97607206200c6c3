"""The masked policy (Equation 11), for a batch of envs that each hide their own features."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
lazy from gymnasium.spaces import Box

from sverl_gym.conditionals import Assigned
from sverl_gym.equations import restrict_to_legal
from sverl_gym.policy import Policy, sample_choices
from sverl_gym.randomness import SharedGenerator
from sverl_gym.rollouts.masking import fill_in, masks_unobserved, with_masks

JITTER = 1e-4
"""The noise on a continuous action in a chaotic env, as a share of half its range."""

_REDRAWS = (4, 32, 512)


@dataclass
class View:
    """What a batch of envs shows the agent, and what the agent remembers of each."""

    rows: np.ndarray
    legal: np.ndarray | None = None
    memory: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: Any) -> View:
        parts = (self.legal, self.memory)
        return View(self.rows[which], *(None if part is None else part[which] for part in parts))

    @classmethod
    def join(cls, views: Sequence[View]) -> View:
        parts = zip(*((view.rows, view.legal, view.memory) for view in views), strict=True)
        rows, legal, memory = (None if part[0] is None else np.concatenate(part) for part in parts)
        return cls(rows, legal, memory)

    def remembering(self, memory: np.ndarray | None) -> View:
        return View(self.rows, self.legal, memory)


def act_masked(
    policy: Policy, model: Assigned, view: View, observed: np.ndarray, rng: SharedGenerator
) -> tuple[np.ndarray, np.ndarray | None]:
    """Actions drawn from the masked policy, and the next memory. Rows that observe everything act as usual."""
    if model.gives_means:
        probs, seeing = expected(model, view, observed), observed.all(axis=1)
        probs[seeing] = policy.outputs(view.rows[seeing], view[seeing].legal)
        return sample_choices(restrict_to_legal(probs, view.legal), rng) + policy.actions.start, None
    rows, own = fill_in(model, view.rows, view.legal, observed, rng)
    if view.legal is not None:
        view = view.remembering(policy.settled(view.memory))
    actions, memory = policy.act(rows, rng, own, view.memory)
    if view.legal is not None:
        _redraw_illegal(policy, model, view, observed, actions, memory, np.random.Generator(rng.bit_generator))
    return actions, memory


def expected(model: Any, view: View, observed: np.ndarray) -> np.ndarray:
    return model.expect(with_masks(view.rows, view.legal), masks_unobserved(observed, view.legal))


def _redraw_illegal(
    policy: Policy,
    model: Assigned,
    view: View,
    observed: np.ndarray,
    actions: np.ndarray,
    memory: np.ndarray | None,
    rng: np.random.Generator,
) -> None:
    """Rejection renormalises the mixture, not each draw. Where nothing legal turns up, the choice is uniform."""
    assert view.legal is not None
    left = np.flatnonzero(~is_legal(policy, actions, view.legal))
    for tries in _REDRAWS:
        if not len(left):
            return
        again = np.repeat(left, tries)
        rows, own = fill_in(model[again], view.rows[again], view.legal[again], observed[again], rng)
        drawn, after = policy.act(rows, rng, own, view[again].memory)
        accepted = is_legal(policy, drawn, view.legal[again]).reshape(len(left), tries)
        found = accepted.any(axis=1)
        taken = (np.arange(len(left)) * tries + accepted.argmax(axis=1))[found]
        actions[left[found]] = drawn[taken]
        if memory is not None and after is not None:
            memory[left[found]] = after[taken]
        left = left[~found]
    actions[left] = random_actions(policy, len(left), view.legal[left], rng)


def choice_places(policy: Policy, actions: np.ndarray) -> np.ndarray:
    """Where each part of each discrete action stands among all the choices, as in an action mask."""
    counts = np.array(policy.actions.counts)
    return actions.reshape(len(actions), len(counts)).astype(np.intp) - policy.actions.start + counts.cumsum() - counts


def is_legal(policy: Policy, actions: np.ndarray, legal: np.ndarray) -> np.ndarray:
    return np.asarray(np.take_along_axis(legal, choice_places(policy, actions), axis=1).all(axis=1))


def random_actions(policy: Policy, count: int, legal: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
    """Uniformly random legal actions. An unbounded Box is taken to run from -1 to 1."""
    space = policy.actions.space
    shape = (count, *(space.shape or ()))
    if policy.actions.continuous:
        low, half = np.where(np.abs(space.low) < 1e30, space.low, -1), _half_range(space)
        return np.clip(low + 2 * half * rng.random(shape), space.low, space.high).astype(space.dtype)
    sizes, lowest = np.array(policy.actions.counts), policy.actions.start
    allowed = np.ones((count, sizes.sum())) if legal is None else legal
    parts = np.split(allowed, sizes.cumsum()[:-1], axis=1)
    choices = [sample_choices(restrict_to_legal(np.ones(part.shape), part), rng) for part in parts]
    return (np.stack(choices, axis=1) + lowest).reshape(shape).astype(space.dtype)


class Jitter:
    """Noise on the continuous actions of `count` lanes. It turns a chaotic return into an expectation.

    An action on a bound, at zero or equal to the one before may mean something exact, so it is never moved.
    """

    def __init__(self, box: Box, count: int) -> None:
        self._box, self._size = box, JITTER * _half_range(box)
        self._before = np.full((count, *box.shape), np.nan)

    def __call__(self, actions: np.ndarray, lanes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        box = self._box
        free = (actions > box.low) & (actions < box.high) & (actions != 0) & (actions != self._before[lanes])
        self._before[lanes] = actions
        noisy = np.minimum(np.maximum(actions + self._size * rng.standard_normal(actions.shape), box.low), box.high)
        return np.where(free, noisy, actions).astype(actions.dtype)


def _half_range(box: Box) -> np.ndarray:
    half = box.high / 2 - box.low / 2
    return np.where(half < 1e30, half, 1)
