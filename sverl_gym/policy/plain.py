"""Agents that are the user's own code: a function, an object with `predict`, or an object with `action_probs`."""

import os
import reprlib
import zlib
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from sverl_gym.arrays import in_chunks
from sverl_gym.copying import Frozen
from sverl_gym.errors import InputError
from sverl_gym.features import Actions, Layout
from sverl_gym.policy.answers import read_actions, read_numbers, read_probabilities
from sverl_gym.policy.calling import (
    Caller,
    PrivateAgent,
    acting,
    blaming_the_agent,
    evaluating,
    predict_options,
    split_state,
)
from sverl_gym.policy.distributions import Choices, Chosen
from sverl_gym.policy.policy import MaybeArray, Policy
from sverl_gym.policy.tables import Table

_NUMBERS_PER_CHUNK = 2**21
_MOST_ROWS_PER_CHUNK = 8192
_ONE_BY_ONE = "one observation at a time"
_FORMS = (
    "an SB3 model or policy, an object with SB3's predict, a function from one observation to an action, an object "
    "with action_probs(observations), or a table of actions or probabilities"
)


def plain_policies(agent: Any, layout: Layout, actions: Actions, deterministic: bool) -> Iterator[Policy]:
    """The ways to ask any agent that is not SB3's: in batches, one observation at a time, and with a memory."""
    _refuse_non_agents(agent, actions)
    if is_table(agent):
        yield Policy(actions, "table", 0.5, Table(agent, layout, actions))
        return
    code, gamma = UserCode(PrivateAgent(agent), layout, actions, deterministic), getattr(agent, "gamma", None)
    opaque = not hasattr(agent, "action_probs")
    policy = Policy(
        actions,
        getattr(agent, "__name__", type(agent).__name__).replace("<lambda>", "function"),
        10.0 if opaque else 2.0,
        code.action_probs if not opaque else code.predict if hasattr(agent, "predict") else code.one_by_one,
        code.value if callable(getattr(agent, "value", None)) else None,
        code.q_values if callable(getattr(agent, "q_values", None)) else None,
        opaque=opaque,
        portable=code.private.frozen is not None,
        gamma=float(gamma) if isinstance(gamma, int | float) else None,
        route="in batches" if hasattr(agent, "predict") or not opaque else _ONE_BY_ONE,
    )
    yield policy
    if policy.route != _ONE_BY_ONE:
        yield replace(policy, actor=code.one_by_one, route=_ONE_BY_ONE)
    if policy.portable:
        yield replace(policy, actor=code.remembering, memory_size=1, copies=True, route="a copy for each rollout")


def is_table(agent: Any) -> bool:
    return not callable(agent) and not hasattr(agent, "action_probs") and not hasattr(agent, "predict")


def chunk_size(layout: Layout) -> int:
    """How many rows to give a network at once, so that memory stays bounded for images too."""
    return min(max(_NUMBERS_PER_CHUNK // layout.n_columns, 1), _MOST_ROWS_PER_CHUNK)


@dataclass
class UserCode:
    """Calls the user's agent on observations in the env's own format, and checks its answers."""

    private: PrivateAgent
    layout: Layout
    actions: Actions
    deterministic: bool
    _batching: str | None = None
    _only_batches: bool | None = None

    def one_by_one(self, rows: np.ndarray, legal: MaybeArray, memory: MaybeArray, seed: int | None) -> tuple[Any, None]:
        wrap = self._takes_only_batches(rows, legal)
        with self.private.seeded(_seed_of(rows, seed)) as agent, self._blaming(rows):
            if not hasattr(agent, "predict") and not hasattr(agent, "action_probs"):
                return self._read([_own(agent(one)) for one in self.layout.decode_each(rows)]), None
            return self._ask_each([Caller(agent, self.deterministic, wrap) for _ in rows], rows, legal), None

    def remembering(
        self, rows: np.ndarray, legal: MaybeArray, memory: MaybeArray, seed: int | None
    ) -> tuple[Any, np.ndarray]:
        """Each row has an agent of its own: a new one, a copy of a frozen one, or a live one, which moves on."""
        seed, wrap, cells = _seed_of(rows, seed), self._takes_only_batches(rows, legal), np.full((len(rows), 1), None)
        assert self.private.frozen
        with acting(seed), self._blaming(rows):
            for lane, cell in enumerate(cells[:, 0] if memory is None else memory[:, 0]):
                if cell is None:
                    cell = Caller(evaluating(self.private.frozen.thaw(seed + lane)), self.deterministic, wrap)
                    cell.begin()
                cells[lane, 0] = cell.thaw(seed + lane) if isinstance(cell, Frozen) else cell
            return self._ask_each(cells[:, 0], rows, legal), cells

    def _ask_each(self, callers: Any, rows: np.ndarray, legal: MaybeArray) -> Chosen | Choices:
        masks = [None] * len(rows) if legal is None else legal
        observations = self.layout.decode_each(rows)
        return self._read([caller(*given) for caller, *given in zip(callers, observations, masks, strict=True)])

    def _read(self, answers: list[Any]) -> Chosen | Choices:
        read = read_probabilities if hasattr(self.private.agent, "action_probs") else read_actions
        return read(self.actions, answers, len(answers))

    def _takes_only_batches(self, rows: np.ndarray, legal: MaybeArray) -> bool:
        if self._only_batches is None:
            self._only_batches = takes_only_batches(self.private, self.layout, self.actions, rows[0], legal)
        return self._only_batches

    def predict(self, rows: np.ndarray, legal: MaybeArray, memory: MaybeArray, seed: int | None) -> tuple[Chosen, None]:
        if self._batching is None:
            self._batching = self._find_batching(rows, legal)
        return Chosen(self.actions, self._run(partial(self._predict, self._batching), seed, rows, legal)), None

    def action_probs(self, rows: np.ndarray, *_: Any) -> tuple[Choices, None]:
        def ask(agent: Any, rows: np.ndarray) -> np.ndarray:
            return read_probabilities(self.actions, agent.action_probs(self._batch(rows)), len(rows)).probs

        return Choices(self.actions, self._run(ask, None, rows)), None

    def value(self, rows: np.ndarray, *_: Any) -> np.ndarray:
        def ask(agent: Any, rows: np.ndarray) -> np.ndarray:
            return read_numbers(agent.value(self._batch(rows)), len(rows), 1, "one value for each observation")

        return self._run(ask, None, rows)[:, 0]

    def q_values(self, rows: np.ndarray, memory: MaybeArray, taken: MaybeArray) -> np.ndarray:
        width = 1 if self.actions.continuous else self.actions.n_outputs

        def ask(agent: Any, rows: np.ndarray, taken: MaybeArray) -> np.ndarray:
            space = self.actions.space
            extra = [] if taken is None else [taken.astype(space.dtype).reshape(len(rows), *space.shape)]
            answers = agent.q_values(self._batch(rows), *extra)
            return read_numbers(answers, len(rows), width, f"{width} Q-values for each observation")

        return self._run(ask, None, rows, taken if self.actions.continuous else None)

    def _batch(self, rows: np.ndarray) -> Any:
        return self.layout.decode_batch(rows.copy())  # the agent may write into what it is given

    def _run(self, ask: Any, seed: int | None, rows: np.ndarray, *others: MaybeArray) -> np.ndarray:
        with self.private.seeded(_seed_of(rows, seed)) as agent, self._blaming(rows):
            return in_chunks(lambda *chunk: (ask(agent, *chunk),), chunk_size(self.layout), rows, *others)[0]

    def _blaming(self, rows: np.ndarray) -> AbstractContextManager[None]:
        return blaming_the_agent(self.layout.space, lambda: self.layout.decode(rows[0]))

    def _predict(self, batching: str, agent: Any, rows: np.ndarray, legal: MaybeArray) -> np.ndarray:
        options = predict_options(agent, self.deterministic, legal)

        def call(observation: Any, part: Any) -> Any:
            masks = {"action_masks": options["action_masks"][part]} if "action_masks" in options else {}
            return _own(split_state(agent.predict(observation, **options | masks))[0])

        if batching == "batch":
            answers = call(self._batch(rows), slice(None))
        elif batching == "single":
            answers = [call(observation, i) for i, observation in enumerate(self.layout.decode_each(rows))]
        else:
            answers = [call(self._batch(rows[i : i + 1]), slice(i, i + 1)) for i in range(len(rows))]
        return read_actions(self.actions, answers, len(rows)).chosen

    def _find_batching(self, rows: np.ndarray, legal: MaybeArray) -> str:
        """SB3's `predict` takes a batch, but its imitations often take one observation, or a batch of just one."""
        failures = {}
        for batching in ("batch", "single", "batch of one"):
            try:
                for count in (5, 7):  # an answer of some fixed length cannot fit both
                    picks = np.arange(count) % len(rows)
                    self._run(partial(self._predict, batching), 0, rows[picks], None if legal is None else legal[picks])
            except InputError as error:
                failures[batching] = error
            else:
                return batching
        raise failures["batch" if failures["single"].__cause__ else "single"]


def _own(answer: Any) -> Any:
    """An agent may hand back the same array each time, with new contents."""
    return answer.copy() if isinstance(answer, np.ndarray) else answer


def _seed_of(rows: np.ndarray, seed: int | None) -> int:
    """Without a seed, any randomness depends on the rows alone, and so not on which worker is asked."""
    return zlib.crc32(rows.tobytes()) if seed is None else seed


def takes_only_batches(
    private: PrivateAgent, layout: Layout, actions: Actions, row: np.ndarray, legal: MaybeArray
) -> bool:
    """Whether the agent has a `predict` that fails on a single observation."""
    if not hasattr(private.agent, "predict") or hasattr(private.agent, "action_probs"):
        return False
    try:
        with private.seeded(0) as agent:
            read_actions(actions, [Caller(agent, True)(layout.decode(row), None if legal is None else legal[0])], 1)
    except Exception:  # the user's code can raise anything
        return True
    return False


def _refuse_non_agents(agent: Any, actions: Actions) -> None:
    if isinstance(agent, str | os.PathLike):
        raise InputError(
            f"The agent is the path {os.fspath(agent)!r}. Load it first, as in agent, env = sv.load(path)."
        )
    if isinstance(agent, type):
        raise InputError(f"The agent is the class {agent.__name__}. Pass an instance of it.")
    if hasattr(agent, "action_probs") and actions.continuous:
        raise InputError(
            f"The agent has action_probs, and the env's actions are continuous ({actions.space}). Give it a method "
            "predict(observations) that returns (actions, None) instead."
        )
    if hasattr(agent, "action_probs") or hasattr(agent, "predict"):
        return
    if hasattr(agent, "named_parameters"):
        raise InputError(
            f"The agent is a bare torch module ({type(agent).__name__}), which does not say what its outputs mean. "
            "Give it a method action_probs(observations), or predict(observations) for continuous actions."
        )
    if not (callable(agent) or isinstance(agent, Mapping | list | tuple) or hasattr(agent, "__array__")):
        hint = " The agent comes first, then the env." if hasattr(agent, "observation_space") else ""
        raise InputError(f"The agent must be {_FORMS}; got {reprlib.repr(agent)}.{hint}")
