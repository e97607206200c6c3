"""The one interface through which the library reads any agent."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sverl_gym.errors import InputError
from sverl_gym.features import Actions
from sverl_gym.policy.calling import Caller, freeze_agent
from sverl_gym.policy.distributions import Choices, Chosen, Distribution

type MaybeArray = np.ndarray | None

_REPEATS = 12
_CALLS_TO_FIND_RANDOMNESS = 1000


type Actor = Callable[[np.ndarray, MaybeArray, MaybeArray, int | None], tuple[Distribution, MaybeArray]]
"""From rows, masks, memory and a seed for code with randomness of its own: what the agent may do, and its memory."""


@dataclass(frozen=True, eq=False)
class Policy:
    """An agent as batched functions of rows `(m, n_columns)`.

    `legal` is each row's own action mask, `(m, number of choices)`, or None. Illegal actions are removed and the rest
    renormalised. `memory` is a recurrent agent's state `(m, memory_size)`; None is the start of an episode.
    """

    actions: Actions
    name: str
    cost: float
    """Rough microseconds per row in a large batch, from the agent's size and not from a clock."""
    actor: Actor
    state_critic: Callable[[np.ndarray, MaybeArray, MaybeArray], np.ndarray] | None = None
    action_critic: Callable[[np.ndarray, MaybeArray, MaybeArray], np.ndarray] | None = None
    opaque: bool = False
    """The agent only hands back actions, so it may be random without saying so: see `varies`."""
    portable: bool = True
    """False if the agent cannot be pickled. It is then called as it is, and cannot be sent to workers."""
    memory_size: int = 0
    copies: bool = False
    """Whether a memory is a copy of the whole agent. Acting then moves it on: see `settled`."""
    route: str = "in batches"
    """How the agent is asked, in words."""
    gamma: float | None = None
    expects_normalization: bool | None = None
    """Whether the agent was trained under VecNormalize; None if nothing shows it either way."""

    @property
    def has_value(self) -> bool:
        return self.state_critic is not None

    @property
    def has_q(self) -> bool:
        return self.action_critic is not None

    def blank_memory(self, count: int) -> np.ndarray:
        return np.full((count, 1), None) if self.copies else np.zeros((count, self.memory_size), np.float32)

    def settled(self, memory: MaybeArray) -> MaybeArray:
        """A memory that can be acted on any number of times."""
        if memory is None or not self.copies:
            return memory
        return np.array(
            [[freeze_agent(cell) if isinstance(cell, Caller) else cell] for (cell,) in memory], object
        ).reshape(-1, 1)

    def outputs(self, rows: np.ndarray, legal: MaybeArray = None, memory: MaybeArray = None) -> np.ndarray:
        """Action probabilities, or for a Box the expected action that the env receives: `(m, n_outputs)`.

        An opaque agent is asked once per row, so for one that varies this is a draw and not an expectation.
        """
        if not len(rows):
            return np.zeros((0, self.actions.n_outputs))
        return self._decide(rows, legal, memory, None)[0].outputs()

    def act(
        self, rows: np.ndarray, rng: np.random.Generator, legal: MaybeArray = None, memory: MaybeArray = None
    ) -> tuple[np.ndarray, MaybeArray]:
        """Actions `(m, *space.shape)` as the env takes them, and the next memory. All randomness comes from `rng`."""
        space = self.actions.space
        if not len(rows):
            return np.zeros((0, *space.shape), space.dtype), memory
        seed = int(rng.random((len(rows),))[0] * 2**53) if self.opaque else None
        distribution, memory = self._decide(rows, legal, memory, seed)
        return distribution.sample(rng).astype(space.dtype, copy=False).reshape(len(rows), *space.shape), memory

    def value(self, rows: np.ndarray, legal: MaybeArray = None, memory: MaybeArray = None) -> np.ndarray:
        """The critic's value of each row `(m,)`, in its own units."""
        if self.state_critic is None:
            raise InputError(f"The agent ({self.name}) has no critic that values states.")
        return self._finite(self.state_critic(rows, legal, memory)) if len(rows) else np.zeros(0)

    def q_values(
        self, rows: np.ndarray, legal: MaybeArray = None, memory: MaybeArray = None, actions: MaybeArray = None
    ) -> np.ndarray:
        """The critic's value of every action `(m, A)`, legal or not.

        For a Box it is `(m, 1)`, at `actions` in the env's units: one per row, one for all, or else the agent's own.
        """
        if self.action_critic is None:
            raise InputError(f"The agent ({self.name}) has no critic that values actions.")
        if not len(rows):
            return np.zeros((0, 1 if self.actions.continuous else self.actions.n_outputs))
        if self.actions.continuous:
            taken = self.outputs(rows, legal, memory) if actions is None else np.asarray(actions)
            actions = np.broadcast_to(taken.reshape(-1, self.actions.size), (len(rows), self.actions.size))
        return self._finite(self.action_critic(rows, memory, actions))

    def varies(self, rows: np.ndarray, legal: MaybeArray = None) -> bool:
        """Whether an opaque agent answers differently when asked again about these rows.

        About a thousand answers are compared, so randomness much rarer than that can pass unseen.
        """
        if not self.opaque or not len(rows):
            return False
        picks = np.arange(max(len(rows), _CALLS_TO_FIND_RANDOMNESS // _REPEATS)) % len(rows)
        rows, legal = rows[picks], None if legal is None else legal[picks]
        repeats = max(2, _CALLS_TO_FIND_RANDOMNESS // len(rows))
        first = self._decide(rows, legal, None, 0)[0].outputs()
        others = (self._decide(rows, legal, None, seed)[0].outputs() for seed in range(1, repeats))
        return not all(np.array_equal(first, other) for other in others)

    def _decide(
        self, rows: np.ndarray, legal: MaybeArray, memory: MaybeArray, seed: int | None
    ) -> tuple[Distribution, MaybeArray]:
        if legal is None:
            return self.actor(rows, None, memory, seed)
        legal = np.asarray(legal, bool)
        if legal.shape != (len(rows), sum(self.actions.counts)):
            raise InputError(
                f"The env's action mask has shape {legal.shape[1:]}, and {self.actions.space} needs "
                f"({sum(self.actions.counts)},): one flag for each choice."
            )
        distribution, memory = self.actor(rows, legal, memory, seed)
        choices = distribution.as_choices() if isinstance(distribution, Chosen) else distribution
        assert isinstance(choices, Choices)
        return choices.restricted(legal), memory

    def _finite(self, values: np.ndarray) -> np.ndarray:
        if not np.isfinite(values).all():
            raise InputError(f"The critic of the agent ({self.name}) returned NaN or infinity. Check its weights.")
        return values.astype(float)
