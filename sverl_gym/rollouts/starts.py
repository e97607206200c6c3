"""Where rollouts begin: at one state, at resets, or at states that the agent visited."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from sverl_gym.errors import RestoreError
from sverl_gym.policy import Policy
from sverl_gym.rollouts.acting import View
from sverl_gym.rollouts.occupancy import Episodes
from sverl_gym.rollouts.world import World
from sverl_gym.simulator import Replay, Start

_LONG_EPISODE, _MOST_STARTS_PER_REPLAY = 100, 8


class Starts(Protocol):
    @property
    def single(self) -> bool:
        """Whether every rollout begins in the same state."""

    def draw(
        self, world: World, replicate: int, count: int, rng: np.random.Generator, allowance: float = np.inf
    ) -> tuple[list[Start], int]:
        """`count` starts, and the env steps spent on reaching them. No starts if that would pass the allowance."""

    def replay_steps(self, world: World) -> tuple[float, float]:
        """The env steps that a rollout spends on reaching its start: usually, and at most."""

    def how(self, world: World) -> str:
        """The method of restoring, in words."""


@dataclass(frozen=True)
class OneOf:
    """Each rollout begins at one of the given starts."""

    starts: Sequence[Start]

    @property
    def single(self) -> bool:
        return len(self.starts) == 1

    def draw(
        self, world: World, replicate: int, count: int, rng: np.random.Generator, allowance: float = np.inf
    ) -> tuple[list[Start], int]:
        return [self.starts[index] for index in rng.integers(len(self.starts), size=count)], 0

    def replay_steps(self, world: World) -> tuple[float, float]:
        steps = [start.steps for start in self.starts]
        return float(np.mean(steps)), max(steps)

    def how(self, world: World) -> str:
        return self.starts[0].how


@dataclass(frozen=True)
class Resets:
    """Each rollout begins a new episode."""

    single = False

    def draw(
        self, world: World, replicate: int, count: int, rng: np.random.Generator, allowance: float = np.inf
    ) -> tuple[list[Start], int]:
        return [Start()] * count, 0

    def replay_steps(self, world: World) -> tuple[float, float]:
        return 0, 0

    def how(self, world: World) -> str:
        return "reset"


@dataclass(frozen=True)
class Visited:
    """Each rollout begins at a decision of its replicate's own episodes: any, or one of `candidates`."""

    groups: Sequence[Episodes]
    candidates: Sequence[np.ndarray] | None = None
    single = False

    @property
    def token(self) -> tuple:
        """What tells these starts from others of the same agent, without the bulk of the episodes."""
        return [(group.seeds, group.lengths) for group in self.groups], self.candidates

    def pick(self, replicate: int, count: int, rng: np.random.Generator) -> tuple[Episodes, np.ndarray]:
        group = replicate % len(self.groups)
        episodes = self.groups[group]
        return episodes, rng.choice(len(episodes.rows) if self.candidates is None else self.candidates[group], count)

    def draw(
        self, world: World, replicate: int, count: int, rng: np.random.Generator, allowance: float = np.inf
    ) -> tuple[list[Start], int]:
        episodes, places = self.pick(replicate, count, rng)
        if world.profile.restore == "played from a reset" and self.candidates is None:
            return [Start(lead=self._longest)] * count, 0
        if self.candidates is None and (size := _starts_per_replay(world)) > 1:
            places = rng.permutation(_clustered(episodes, places[::size], size, rng))[:count]
        return revisit(world, episodes, places, allowance)

    def view(self, policy: Policy, replicate: int, count: int, rng: np.random.Generator) -> View:
        """What the agent saw and remembered at `count` of the decisions."""
        return view_at(policy, *self.pick(replicate, count, rng))

    def sample(self, policy: Policy, count: int, rng: np.random.Generator) -> View:
        """`view`, over all the replicates."""
        shares = np.bincount(np.arange(count) % len(self.groups))
        return View.join([self.view(policy, group, share, rng) for group, share in enumerate(shares.tolist())])

    def replay_steps(self, world: World) -> tuple[float, float]:
        if world.profile.restore == "set from the observation":
            return 0, 0
        steps = np.concatenate([group.step_of for group in self.groups])
        if world.profile.restore == "played from a reset":
            return max(self._longest - float(steps.mean()), 0), math.inf
        sharing = max(_starts_per_replay(world), 2) if world.profile.restore == "copy" else 1
        return float(steps.mean()) / sharing, float(steps.max())

    @property
    def _longest(self) -> int:
        return max(int(group.lengths.max()) for group in self.groups)

    def how(self, world: World) -> str:
        return world.profile.restore


def _starts_per_replay(world: World) -> int:
    """Starts from one episode are alike. The more features there are, the less of the error is due to that."""
    if world.profile.restore != "copy" or world.profile.episode_length < _LONG_EPISODE:
        return 1
    return min(len(world.features) // 2 + 1, _MOST_STARTS_PER_REPLAY)


def _clustered(episodes: Episodes, places: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    """For each place, `size` evenly spaced ones in its episode. Each of them is as fair a draw as it was."""
    which = episodes.episode_of[places, None]
    shares = (np.arange(size) + rng.random(which.shape)) / size
    return (episodes.firsts[which] + (shares * episodes.lengths[which]).astype(int)).ravel()


def revisit(world: World, episodes: Episodes, places: np.ndarray, allowance: float = np.inf) -> tuple[list[Start], int]:
    """Starts at the given decisions, and the env steps spent. An env that can be copied replays each episode once."""
    if (how := world.profile.restore) == "played from a reset":
        raise RestoreError(
            f"This question needs rollouts from particular states, and a state of {world.name} cannot be reached twice "
            f"({world.profile.simulator}). Overall values, evaluate and policy values need no such thing. For one "
            "state of an env that can be copied, pass sv.snapshot(env, observation)."
        )
    simulator, which = world.copies, episodes.episode_of[places]
    firsts = episodes.firsts[which]
    spent = 0
    if how == "set from the observation" and simulator.placement and simulator.placement.knows(episodes.rows[places]):
        starts = [Start(episodes.rows[place]) for place in places]
    elif how == "replay":
        replays = (
            Replay(int(episodes.seeds[episode]), None, episodes.actions[first:place])
            for episode, first, place in zip(which, firsts, places, strict=True)
        )
        starts = [Start(episodes.rows[place], replay=replay) for place, replay in zip(places, replays, strict=True)]
    else:
        spent = sum(int((places - firsts)[which == episode].max()) for episode in np.unique(which))
        if spent > allowance:
            return [], 0
        copies = {}
        for episode in np.unique(which):
            (env, observation), reached = simulator.begin(int(episodes.seeds[episode])), episodes.firsts[episode]
            for place in np.unique(places[which == episode]):
                onward = Replay(None, None, episodes.actions[reached:place])
                simulator.advance(env, observation, onward, episodes.rows[place])
                copies[place], reached = simulator.capture(env, episodes.rows[place]), place
        starts = [copies[place] for place in places]
    if (memories := _memories_at(world.policy, episodes, places)) is not None:
        starts = [replace(start, memory=memory) for start, memory in zip(starts, memories, strict=True)]
    return starts, spent


def view_at(policy: Policy, episodes: Episodes, places: np.ndarray) -> View:
    return View(episodes.rows, episodes.masks)[places].remembering(_memories_at(policy, episodes, places))


def _memories_at(policy: Policy, episodes: Episodes, places: np.ndarray) -> np.ndarray | None:
    return recall(policy, View(episodes.rows, episodes.masks), episodes.firsts[episodes.episode_of[places]], places)


def recall(policy: Policy, seen: View, firsts: np.ndarray, places: np.ndarray) -> np.ndarray | None:
    """The agent's memory on arriving at each of `seen[places]`, in episodes that began at `seen[firsts]`."""
    if not policy.memory_size:
        return None
    beginnings, lanes = np.unique(firsts, return_inverse=True)
    steps, rng, lasts = places - firsts, np.random.default_rng(0), np.zeros(len(beginnings), int)
    np.maximum.at(lasts, lanes, steps)
    found, memory = policy.blank_memory(len(places)), policy.blank_memory(len(beginnings))
    for step in range(steps.max()):
        view, arriving = seen[beginnings[lasts > step] + step], steps == step + 1
        memory[lasts > step] = policy.act(view.rows, rng, view.legal, memory[lasts > step])[1]
        found[arriving] = policy.settled(memory[lanes[arriving]])
    return found
