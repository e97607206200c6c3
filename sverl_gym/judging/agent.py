"""Choosing how to ask the agent: the fastest way that gives the plain loop's actions."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sverl_gym.errors import InputError
from sverl_gym.features import Actions, Layout, as_array
from sverl_gym.judging.plain_loop import Episode, Transcript
from sverl_gym.judging.subject import Subject
from sverl_gym.policy import Policy, is_sb3
from sverl_gym.policy.answers import read_actions, read_probabilities
from sverl_gym.policy.calling import Caller, PrivateAgent, acting
from sverl_gym.policy.plain import is_table, takes_only_batches
from sverl_gym.run import current_run
from sverl_gym.simulator.freezing import fingerprint

_MOST_ROWS_ALONE = 1500


class Asked(NamedTuple):
    policy: Policy
    random: bool
    proved: bool
    """False if the agent's randomness cannot be repeated, so that only whole episodes can bear the policy out."""


def fitting_actions(actions: Actions, transcript: Transcript) -> Actions:
    """Continuous actions in the precision and shape in which the agent hands them to the env."""
    if not actions.continuous:
        return actions
    space, given = actions.space, [as_array(action) for episode in transcript.agents for action in episode.actions]
    dtype = np.result_type(*{action.dtype for action in given})
    shape = given[0].shape if all(action.shape == given[0].shape for action in given) else space.shape
    dtype = dtype if dtype.kind == "f" else space.dtype
    if (dtype, shape) == (space.dtype, space.shape):
        return actions
    low, high = (bound.reshape(shape).astype(dtype) for bound in (space.low, space.high))
    return Actions(spaces.Box(low, high, shape, dtype.type), actions.names)


def choose_policy(subject: Subject, layout: Layout, actions: Actions, transcript: Transcript) -> Asked:
    """An agent that gives the recorded answers in any order has no memory and no randomness, and needs no more."""
    trial, tried = _Trial(subject, layout, transcript), list[Policy]()
    for policy in subject.policies(layout, actions):
        tried.append(policy)
        if is_table(subject.agent):
            return Asked(policy, trial.is_uncertain(policy), True)
        if not policy.copies and trial.agrees(policy):
            return Asked(policy, trial.is_uncertain(policy), True)
        if policy.opaque and is_sb3(subject.agent) and not subject.deterministic:
            return Asked(policy, True, False)
    simple, last = [policy for policy in tried if not policy.copies][-1], tried[-1]
    if not last.copies:
        if trial.has_memory(simple):
            raise InputError(
                f"The agent ({last.name}) remembers something between calls, and cannot be pickled, so rollouts cannot "
                "each have their own copy. Keep connections and the like outside the object that holds its memory."
            )
        return Asked(simple, True, False)
    remembers, (one, other) = trial.has_memory(simple), (trial.in_order(last, seed) for seed in (1, 2))
    random = not trial.same(one, other)
    faithful = trial.same(trial.in_order(last, None), trial.expected(last)[: len(one)])
    if not faithful and not random:
        raise InputError(
            f"A copy of the agent ({last.name}) does not act as the agent does: {trial.difference}. If it keeps a "
            "memory in a class attribute or in another module, keep that on the instance. If it reads the env "
            "itself, put what it reads into the observation, or take action_masks in predict."
        )
    return Asked(
        last if remembers else simple if tried[0] is simple else trial.batched(tried[0], simple), random, faithful
    )


def remembers(subject: Subject, layout: Layout, policy: Policy, rows: np.ndarray) -> bool:
    """Whether the agent's answers about logged states depend on what it was asked before."""
    if is_sb3(subject.agent) or is_table(subject.agent):
        return bool(policy.memory_size)
    log = Episode(0, masks=[None] * len(rows), answers=[None] * len(rows), rows=rows)
    trial = _Trial(subject, layout, Transcript([log], False, (False, False), False, 0.0))
    return not trial.same(*trial.twice(policy)) and trial.has_memory(policy)


class _Trial:
    def __init__(self, subject: Subject, layout: Layout, transcript: Transcript) -> None:
        self.subject, self.layout, self.episodes, self.difference = subject, layout, transcript.agents, ""
        self.rows = np.concatenate([episode.rows for episode in self.episodes])
        self.answers = [answer for episode in self.episodes for answer in episode.answers]
        masks = [mask for episode in self.episodes for mask in episode.masks]
        self.legal = None if masks[0] is None else np.array(masks)
        self.order = np.random.default_rng(0).permutation(len(self.rows))
        self.elsewhere = [episode for episode in transcript.episodes if not episode.answers][1:3]

    def expected(self, policy: Policy) -> np.ndarray:
        return self._outputs(policy, self.answers)

    def agrees(self, policy: Policy) -> bool:
        """Whether the policy gives the recorded answers: in a shuffled batch or, with a recurrent state, in order."""
        expected, sb3 = self.expected(policy), is_sb3(self.subject.agent)
        try:
            if policy.memory_size:
                found = np.concatenate([self._recurrent(policy, episode.rows) for episode in self.episodes])
            else:
                for episode in self.elsewhere if policy.portable and not sb3 else ():
                    self._disturb(policy, episode)
                found = self._ask(policy, self.order, 1)[self.order.argsort()]
        except InputError:
            return False
        if sb3 and not self.subject.deterministic and not self.same(found, expected):
            gaps = found - expected
            return bool(
                (np.abs(gaps.mean(axis=0)) <= (6 * gaps.std(axis=0) + 6 / len(gaps) ** 0.5) / len(gaps) ** 0.5).all()
            )
        # Rounding can break a network's near tie either way.
        return self.same(found, expected, allowed=len(found) // 200 + 1 if sb3 else 0)

    def same(self, found: np.ndarray, expected: np.ndarray, allowed: int = 0) -> bool:
        slack = 1e-4 * np.abs(expected).max(axis=0) + 1e-6
        wrong = np.flatnonzero((np.abs(found - expected) > slack).any(axis=1))
        if len(wrong) > allowed:
            ours, theirs = (np.array2string(table[wrong[0]], precision=4, threshold=8) for table in (found, expected))
            self.difference = f"at decision {wrong[0]} its outputs were {ours}, against {theirs}"
        return len(wrong) <= allowed

    def twice(self, policy: Policy) -> tuple[np.ndarray, np.ndarray]:
        """The answers in order, and then in another."""
        return self._ask(policy, np.sort(self.order), 0), self._ask(policy, self.order, 0)[self.order.argsort()]

    def is_uncertain(self, policy: Policy) -> bool:
        if policy.actions.continuous:
            return is_sb3(self.subject.agent) and not self.subject.deterministic
        return not policy.opaque and not np.isin(self._ask(policy, self.order[:256], 0), (0, 1)).all()

    def has_memory(self, policy: Policy) -> bool:
        """Whether an answer depends on earlier calls, with the agent's random numbers the same each time.

        An agent whose random numbers cannot be held still counts as having one if calls change it.
        """
        places = np.arange(min(len(self.rows), _MOST_ROWS_ALONE // 3))

        def alone(order: np.ndarray) -> tuple[np.ndarray, PrivateAgent]:
            private, answers = PrivateAgent(self.subject.agent), {}
            caller = self._caller(policy, private)
            for place in order.tolist():
                current_run().check()
                with private.seeded(place):
                    answers[place] = caller(self.layout.decode(self.rows[place]), self._mask(place))
            return self._outputs(policy, [answers[place] for place in sorted(answers)]), private

        try:
            (first, used), (shuffled, _) = alone(places), alone(np.random.default_rng(0).permutation(places))
        except Exception:  # it could not go on past the end of one episode
            return True
        if self.same(first, shuffled):
            return False
        if self.same(first, alone(places)[0]):
            return True
        return fingerprint(used.agent) != fingerprint(PrivateAgent(self.subject.agent).agent)

    def in_order(self, policy: Policy, seed: int | None) -> np.ndarray:
        """The answers of one copy to the recorded observations. With no seed, it draws as the plain loop did."""
        private, answers = PrivateAgent(self.subject.agent), []
        caller = self._caller(policy, private)
        for episode in self.episodes:
            with acting(episode.seed) if seed is None else private.seeded(seed + 10 * episode.seed):
                caller.begin()
                for step, observation in enumerate(self.layout.decode_each(episode.rows)):
                    current_run().check()
                    answers.append(caller(observation, episode.masks[step]))
            if len(answers) > _MOST_ROWS_ALONE:
                break
        return self._outputs(policy, answers)

    def batched(self, policy: Policy, otherwise: Policy) -> Policy:
        """For a random agent: the batched form, if its answers have the recorded ones' mean and spread."""
        expected = self.expected(policy)
        try:
            found, again = (self._ask(policy, self.order, seed)[self.order.argsort()] for seed in (1, 2))
        except InputError:
            return otherwise
        # Both are zero on average only if all three are drawn alike.
        tests = np.hstack([found - expected, np.square(found - expected) - np.square(found - again)])
        alike = (np.abs(tests.mean(axis=0)) <= 4 * tests.std(axis=0) / np.sqrt(len(tests)) + 1e-9).all()
        return policy if alike else otherwise

    def _caller(self, policy: Policy, private: PrivateAgent) -> Caller:
        wrap = takes_only_batches(
            PrivateAgent(self.subject.agent), self.layout, policy.actions, self.rows[0], self.legal
        )
        return Caller(private.agent, self.subject.deterministic, wrap)

    def _mask(self, place: int) -> np.ndarray | None:
        return None if self.legal is None else self.legal[place]

    def _ask(self, policy: Policy, places: np.ndarray, seed: int) -> np.ndarray:
        """The actor's own outputs, before illegal actions are removed."""
        return policy.actor(self.rows[places], None if self.legal is None else self.legal[places], None, seed)[
            0
        ].outputs()

    def _disturb(self, policy: Policy, episode: Episode) -> None:
        """Show the agent states that it seldom meets, in case only those leave a mark."""
        try:
            policy.actor(episode.rows, None if self.legal is None else np.array(episode.masks), None, 0)
        except InputError:
            return

    def _recurrent(self, policy: Policy, rows: np.ndarray) -> np.ndarray:
        def each() -> Iterator[np.ndarray]:
            memory = None
            for row in rows:
                choice, memory = policy.actor(row[None], None, memory, 0)
                yield choice.outputs()[0]

        return np.array(list(each()))

    def _outputs(self, policy: Policy, answers: list[Any]) -> np.ndarray:
        read = read_probabilities if hasattr(self.subject.agent, "action_probs") else read_actions
        return read(policy.actions, answers, len(answers)).outputs()
