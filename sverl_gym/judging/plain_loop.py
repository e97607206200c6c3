"""The plain loop: the caller's own agent in the caller's own env, one step after another.

It runs in a forked process, so that neither is copied and neither is changed.
"""

import copy
import time
from collections.abc import Callable
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from sverl_gym.errors import EndlessError, InputError
from sverl_gym.features import Layout, as_array
from sverl_gym.forking import ForkError, in_fork
from sverl_gym.judging.subject import Subject
from sverl_gym.policy import Policy, is_sb3
from sverl_gym.policy.answers import read_actions, read_probabilities
from sverl_gym.policy.calling import Caller, PrivateAgent, acting, blaming_the_agent, evaluating
from sverl_gym.policy.plain import is_table, takes_only_batches
from sverl_gym.rollouts.acting import is_legal, random_actions
from sverl_gym.run import current_run
from sverl_gym.simulator.freezing import freeze_for_reset
from sverl_gym.simulator.generators import OwnGenerators
from sverl_gym.simulator.stack import env_name, is_stock, legal_actions, read_reward, renew_world
from sverl_gym.simulator.vec_envs import as_it_plays
from sverl_gym.workers import one_thread

LONGEST_EPISODE = 60_000
"""An episode that takes more steps than this is taken never to end."""
_MOST_NUMBERS = 2**28
_RANDOM_STEPS = 100


@dataclass
class Episode:
    """`observations[t]` and `masks[t]` came before `actions[t]`. Random and repeated episodes have no `answers`."""

    seed: int
    observations: list[Any] = field(default_factory=list)
    masks: list[np.ndarray | None] = field(default_factory=list)
    answers: list[Any] = field(default_factory=list)
    """What the agent returned, where that was taken as it came."""
    actions: list[Any] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    ended: bool = False
    rows: np.ndarray = field(default_factory=lambda: np.empty(0))

    def __len__(self) -> int:
        return len(self.actions)


@dataclass(frozen=True)
class Transcript:
    """The episodes in the order played: the agent's, a repeat of the first one's seed and actions, and random ones."""

    episodes: list[Episode]
    repeats: bool
    """Whether the repeat came out the same."""
    draws_globally: tuple[bool, bool]
    breaks_masks: bool
    """Whether the agent played actions that the env's mask rules out, and the env took them."""
    step_seconds: float
    played_on: str = "the agent and env themselves"

    @property
    def agents(self) -> list[Episode]:
        return [episode for episode in self.episodes if episode.answers]

    def encoded(self, layout: Layout) -> Transcript:
        return replace(self, episodes=[replace(e, rows=layout.encode_many(e.observations)) for e in self.episodes])


def play(subject: Subject, env: Any, layout: Layout, policy: Policy, forkable: bool, more: bool = False) -> Transcript:
    """Play `env`, which `subject.opened()` gave. With `more`, play enough episodes to compare their distribution."""

    def loop(agent: Any, env: Any, beat: Callable[[], object]) -> Transcript:
        player = _Player(subject, agent, as_it_plays(env), layout, policy, beat)
        with one_thread():
            try:
                return player.play(more)
            except _IllegalError:
                player.legalise = True
                return player.play(more)

    run = current_run()
    if forkable:
        with suppress(ForkError):
            return in_fork(partial(loop, subject.agent, env), run.check)
    agent = subject.agent if is_sb3(subject.agent) else PrivateAgent(subject.agent).agent
    if subject.factory:
        return replace(loop(agent, env, run.check), played_on="a new env from the function")
    twin = (frozen := freeze_for_reset(subject.live())).thaw()
    with closing(twin) if not frozen.whole else nullcontext():
        return replace(loop(agent, twin, run.check), played_on="copies, as the originals cannot be forked")


class _IllegalError(Exception):
    """The env rejected an action that its mask rules out."""


class _Player:
    def __init__(
        self, subject: Subject, agent: Any, env: gym.Env, layout: Layout, policy: Policy, beat: Callable[[], object]
    ) -> None:
        self.subject, self.env, self.layout, self.policy, self.beat = subject, env, layout, policy, beat
        self.name, self.stock = env_name(subject.template), is_stock(subject.template)
        self.agent = agent if is_sb3(agent) else evaluating(agent)
        self.caller: Caller | None = None
        self._illegal = self._agent_failed = False
        self.rng, self.legalise, self.breaks_masks, self.drew = (
            np.random.default_rng(0),
            False,
            False,
            np.zeros(2, bool),
        )

    def play(self, more: bool) -> Transcript:
        """Gymnasium's own envs hold few surprises. Any other may do something new in any episode."""
        steps, most = (6000, 200) if more else (500, 8) if self.stock else (1000, 24)
        if self.subject.max_envs and not more:
            steps = 200
        began, episodes = time.perf_counter(), list[Episode]()
        while len(episodes) < (12 if more else 1 if self.stock else 2) or (
            len(episodes) < most and sum(map(len, episodes)) < steps
        ):
            try:
                episodes.append(self._episode(len(episodes), self._ask, LONGEST_EPISODE))
            except InputError:
                if not episodes or not self._agent_failed:
                    raise
                break  # an agent that counts its calls may need making anew for each episode
            if not episodes[-1].ended:
                raise EndlessError(
                    f"An episode of {self.name} had not ended after {len(episodes[-1]):,} steps, so there is no "
                    "telling which states the agent visits. Give the env a time limit: "
                    "gymnasium.wrappers.TimeLimit(env, steps)."
                )
        seconds, first = (time.perf_counter() - began) / sum(map(len, episodes)), episodes[0]
        repeated = min(len(first), _RANDOM_STEPS) if self.stock else len(first)
        again = self._episode(0, lambda episode: first.actions[len(episode)], repeated, forgiving=True)
        exact = self.layout.fitting(first.observations)
        rows = (exact.encode_many(episode.observations[:repeated]) for episode in (first, again))
        repeats = again.rewards == first.rewards[:repeated] and np.array_equal(*rows)
        episodes.append(again)
        for seed in range(1000, 1000 + (0 if self.subject.max_envs else 2 if self.stock else 6)):
            if not (episodes[-1].ended or len(episodes[-1]) >= _RANDOM_STEPS):
                break  # the env rejected an action, and may have been left in any state
            episodes.append(self._episode(seed, self._at_random, _RANDOM_STEPS, forgiving=True))
        drew = (bool(self.drew[0]), bool(self.drew[1]))
        return Transcript([episode for episode in episodes if len(episode)], repeats, drew, self.breaks_masks, seconds)

    def _episode(self, seed: int, choose: Callable[[Episode], Any], most: int, forgiving: bool = False) -> Episode:
        episode, env = Episode(seed), self.env
        renew_world(env.unwrapped)
        own = None if self.stock else OwnGenerators(env, seed, python=True)
        with acting(seed):
            observation, _ = (own or env).reset(seed=seed)
            for _ in range(min(most, max(_MOST_NUMBERS // self.layout.n_columns, 10_000))):
                self.beat()
                episode.observations.append(copy.deepcopy(self._checked(observation)))
                episode.masks.append(legal_actions(env))
                self._illegal = False
                action = choose(episode)
                try:
                    observation, reward, terminated, truncated, _ = (own or env).step(copy.deepcopy(action))
                except Exception as error:
                    if forgiving:
                        del episode.observations[-1], episode.masks[-1]
                        break
                    if self._illegal:
                        raise _IllegalError from error
                    raise
                self.breaks_masks |= self._illegal
                episode.actions.append(action)
                episode.rewards.append(read_reward(self.subject.template, reward))
                if terminated or truncated:
                    episode.ended = True
                    break
        self.drew |= own.drawn_from() if own else False
        return episode

    def _ask(self, episode: Episode) -> Any:
        """The agent's own action, unless it is a matter of probabilities or the env would reject it."""
        observation, mask, actions = copy.deepcopy(episode.observations[-1]), episode.masks[-1], self.policy.actions
        legal, self._agent_failed = None if mask is None else mask[None], True
        if is_table(self.agent):
            answer = action = self.policy.act(self.layout.encode(observation)[None], self.rng, legal)[0][0]
        else:
            with blaming_the_agent(self.layout.space, lambda: observation):
                answer = action = self._caller(episode, legal)(observation, mask)
            if hasattr(self.agent, "action_probs"):
                choices = read_probabilities(actions, [answer], 1)
                drawn = (choices if legal is None else choices.restricted(legal)).sample(self.rng)
                action = drawn.reshape(1, *actions.space.shape).astype(actions.space.dtype)[0]
            else:
                chosen = read_actions(actions, [answer], 1).chosen
                action = as_array(answer) if hasattr(answer, "detach") else answer
                self._illegal = legal is not None and not is_legal(self.policy, chosen, legal)[0]
                if not actions.continuous and not (type(answer) is int and actions.discrete):  # as a VecEnv hands it on
                    action = chosen.reshape(1, *actions.space.shape).astype(actions.space.dtype)[0]
                if self._illegal and self.legalise:
                    self._illegal, action = False, self._at_random(episode)
        episode.answers.append(answer)
        self._agent_failed = False
        return action

    def _caller(self, episode: Episode, legal: np.ndarray | None) -> Caller:
        if self.caller is None:
            row, agent = self.layout.encode(episode.observations[0]), self.agent
            asked = hasattr(agent, "predict") and not is_sb3(agent)
            wrap = asked and takes_only_batches(PrivateAgent(agent), self.layout, self.policy.actions, row, legal)
            self.caller = Caller(agent, self.subject.deterministic, wrap)
        if not len(episode):
            self.caller.begin()
        return self.caller

    def _at_random(self, episode: Episode) -> Any:
        mask = episode.masks[-1]
        return random_actions(self.policy, 1, None if mask is None else mask[None], self.rng)[0]

    def _checked(self, observation: Any) -> Any:
        self._agent_failed = False
        try:
            (row,) = self.layout.encode_many([observation])
        except (ValueError, TypeError, KeyError, IndexError) as error:
            raise InputError(
                f"{self.name} returned the observation {observation!r:.200}, which does not fit its observation "
                f"space {self.layout.space}. Correct the space, or the wrapper that changes observations."
            ) from error
        if not np.isfinite(row).all():
            raise InputError(f"{self.name} returned an observation that holds NaN or infinity. They must be finite.")
        return observation
