"""Agents that are the user's own code: a function, an object with `predict`, or an object with `action_probs`."""

import inspect
import os
import reprlib
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from sverl_gym.errors import InputError, SverlError
from sverl_gym.features import Actions, Layout
from sverl_gym.policy.answers import read_actions, read_numbers, read_probabilities
from sverl_gym.policy.distributions import Choices, Chosen
from sverl_gym.policy.policy import MaybeArray, Policy, in_chunks
from sverl_gym.policy.private import PrivateAgent
from sverl_gym.policy.tables import Table

_NUMBERS_PER_CHUNK = 2**21
_MOST_ROWS_PER_CHUNK = 8192
_FORMS = (
    "an SB3 model or policy, an object with SB3's predict, a function from one observation to an action, an object "
    "with action_probs(observations), or a table of actions or probabilities"
)


def plain_policy(agent: Any, layout: Layout, actions: Actions, deterministic: bool) -> Policy:
    """The policy of any agent that is not SB3's."""
    _refuse_non_agents(agent, actions)
    if not callable(agent) and not hasattr(agent, "action_probs") and not hasattr(agent, "predict"):
        return Policy(actions, "table", 0.5, Table(agent, layout, actions))
    code = UserCode(PrivateAgent(agent), layout, actions, deterministic)
    actor: Any
    if hasattr(agent, "action_probs"):
        actor, cost = code.action_probs, 2.0
    else:
        actor, cost = (code.predict if hasattr(agent, "predict") else code.function), 10.0
    gamma = getattr(agent, "gamma", None)
    return Policy(
        actions,
        getattr(agent, "__name__", type(agent).__name__).replace("<lambda>", "function"),
        cost,
        actor,
        code.value if callable(getattr(agent, "value", None)) else None,
        code.q_values if callable(getattr(agent, "q_values", None)) else None,
        opaque=not hasattr(agent, "action_probs"),
        portable=code.private.is_copy,
        gamma=float(gamma) if isinstance(gamma, int | float) else None,
    )


def chunk_size(layout: Layout) -> int:
    """How many rows to give a network at once, so that memory stays bounded for images too."""
    return int(np.clip(_NUMBERS_PER_CHUNK // layout.n_columns, 1, _MOST_ROWS_PER_CHUNK))


@dataclass
class UserCode:
    """Calls the user's agent on observations in the env's own format, and checks its answers."""

    private: PrivateAgent
    layout: Layout
    actions: Actions
    deterministic: bool
    _batching: str | None = None

    def function(
        self, rows: np.ndarray, legal: MaybeArray, memory: MaybeArray, seed: int | None
    ) -> tuple[Chosen, None]:
        def ask(agent: Any, rows: np.ndarray) -> np.ndarray:
            answers = [_own(agent(observation)) for observation in self.layout.decode_each(rows)]
            return read_actions(self.actions, answers, len(rows)).chosen

        return Chosen(self.actions, self._run(ask, seed, rows)), None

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
        """Without a seed, any randomness depends on the rows alone, and so not on which worker is asked."""
        with self.private.seeded(zlib.crc32(rows.tobytes()) if seed is None else seed) as agent:
            try:
                return in_chunks(lambda *chunk: (ask(agent, *chunk),), chunk_size(self.layout), rows, *others)[0]
            except SverlError:
                raise
            except Exception as error:
                raise InputError(
                    f"The agent raised {type(error).__name__}: {error}. It was given observations of "
                    f"{self.layout.space}, such as {reprlib.repr(self.layout.decode(rows[0]))}. Check that it "
                    "belongs to this env."
                ) from error

    def _predict(self, batching: str, agent: Any, rows: np.ndarray, legal: MaybeArray) -> np.ndarray:
        accepted = inspect.signature(agent.predict).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values())
        options = {"deterministic": self.deterministic} if takes_any or "deterministic" in accepted else {}
        masked = legal is not None and "action_masks" in accepted

        def call(observation: Any, part: Any) -> Any:
            masks = {"action_masks": legal[part]} if masked and legal is not None else {}
            return _own(_without_state(agent.predict(observation, **options, **masks)))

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


def _without_state(answer: Any) -> Any:
    if not isinstance(answer, tuple) or len(answer) != 2:
        return answer
    action, state = answer
    if state is not None and not (hasattr(state, "__len__") and len(state) == 0):
        raise InputError(
            f"The agent's predict returned the recurrent state {reprlib.repr(state)}. Memory is supported only for "
            "sb3-contrib's RecurrentPPO. If this agent has none, return (action, None)."
        )
    return action


def _refuse_non_agents(agent: Any, actions: Actions) -> None:
    if isinstance(agent, str | os.PathLike):
        raise InputError(f"The agent is the path {os.fspath(agent)!r}. Load it first, as in PPO.load(path).")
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
