"""Envs whose episodes depend on earlier ones, as when `reset` walks through a year of data."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import count, islice
from types import ModuleType
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from sverl_gym.features.tracing import layers
from sverl_gym.judging.plain_loop import Episode
from sverl_gym.judging.routes import alone, follow
from sverl_gym.randomness import SharedGenerator
from sverl_gym.rollouts.acting import View
from sverl_gym.rollouts.engine import lockstep
from sverl_gym.rollouts.world import World
from sverl_gym.run import current_run
from sverl_gym.simulator import Copies
from sverl_gym.simulator.copies import Cycle
from sverl_gym.simulator.fleet import EnvFleet
from sverl_gym.simulator.freezing import fingerprints
from sverl_gym.simulator.generators import reseed
from sverl_gym.simulator.stack import keeps_statistics

MOST_RESETS = 16_384
_RESETS_TO_SEE_AN_EFFECT, _STEPS_TO_SEE_AN_EFFECT = 2048, 20_000
_MOST_STEPS, _FEWEST_EPISODES = 60_000, 256
_MOST_OBJECTS, _MOST_PARTS = 500, 200
_MOST_CHECKPOINTS, _MOST_BYTES = 512, 2**26


class Carried(NamedTuple):
    """What an env carries from one episode to the next."""

    anything: bool
    matters: bool = False
    by_resets: bool = False
    """Whether it moves on with each reset, whatever is played in between."""
    seeded: bool = True
    """Whether its resets need a seed in order to repeat. If not they get none, as a seed might rewind the env."""


def find_carried(world: World, episodes: Sequence[Episode], repeatable: bool) -> Carried:
    """Whether an episode comes out differently after others, with the same seed, actions and random numbers."""
    copies, last, other = world.copies, episodes[0], episodes[1 % len(episodes)]

    def after(*earlier: Episode, seeded: bool) -> tuple[bytes, dict]:
        env = _started(copies, 0)
        for episode in earlier:
            _play(copies, env, episode, seeded)
        return _play(copies, env, last, seeded), fingerprints(env)

    if not repeatable:  # no two episodes can be compared, so any number that keeps counting is taken to matter
        by_resets = _keeps_counting(partial(_resets, copies, False))
        counting = by_resets or _keeps_counting(partial(_episodes, world, False))
        return Carried(counting, counting, by_resets, False)
    seeded = after(seeded=False) != after(seeded=False)
    fresh, played = after(seeded=seeded), after(other, last, seeded=seeded)
    if fresh == played:
        return Carried(False)
    by_resets = played == after(*(replace(episode, actions=[]) for episode in (other, last)), seeded=seeded)
    return Carried(True, fresh[0] != played[0] or _ever_matters(copies, episodes, by_resets, seeded), by_resets, seeded)


def _started(copies: Copies, seed: int) -> gym.Env:
    env = copies.new(seed)
    env.reset(seed=seed)
    return env


def _play(copies: Copies, env: gym.Env, episode: Episode, seeded: bool) -> bytes:
    current_run().check()
    reseed(env, episode.seed)
    row = copies.layout.encode(env.reset(seed=episode.seed if seeded else None)[0])
    return np.concatenate([row, *follow(alone(copies, env, row), episode.actions)], dtype=float).tobytes()


def _ever_matters(copies: Copies, episodes: Sequence[Episode], by_resets: bool, seeded: bool) -> bool:
    """A count of episodes may be mere bookkeeping, or may pick a level much later. Only a long run tells."""
    episodes = episodes[:8]
    fresh = [_play(copies, _started(copies, 0), episode, seeded) for episode in episodes]
    env, rng = _started(copies, 0), np.random.default_rng(0)
    affordable = _STEPS_TO_SEE_AN_EFFECT / np.mean([len(episode) for episode in episodes])
    for number in range(_RESETS_TO_SEE_AN_EFFECT if by_resets else int(min(affordable, _RESETS_TO_SEE_AN_EFFECT)) + 1):
        if by_resets and rng.random() > affordable / _RESETS_TO_SEE_AN_EFFECT:
            env.reset(seed=number if seeded else None)
        elif _play(copies, env, episodes[number % len(episodes)], seeded) != fresh[number % len(episodes)]:
            return True
    return False


def find_cycle(world: World, carried: Carried) -> tuple[Cycle, str]:
    """Play a long run of episodes in one env, keeping copies of it, and weigh the episodes so that all count alike."""
    copies, length, by_resets = world.copies, world.profile.episode_length, carried.by_resets
    most = MOST_RESETS if by_resets else int(np.clip(_MOST_STEPS / length, _FEWEST_EPISODES // 8, MOST_RESETS))
    begin = partial(_resets, copies, carried.seeded) if by_resets else partial(_episodes, world, carried.seeded)
    assert copies.blueprint
    position, seen = _position(begin), dict[tuple, int]()
    room = int(np.clip(_MOST_BYTES // len(copies.blueprint.data), 16, _MOST_CHECKPOINTS))

    def period_at(number: int, env: gym.Env) -> int:
        place = tuple(vars(layers(env)[depth]).get(name) for depth, name in position)
        return number - seen.setdefault(place, number) if position and number else 0

    def run(weights: np.ndarray, watching: bool) -> Cycle | int:
        """The cycle with these weights for the episodes or, if `watching` finds one first, a period."""
        stride = -(-len(weights) // room)
        kept = np.arange(0, len(weights), stride)
        if not by_resets:  # resets lead nowhere, so a random episode of each stride stands for it
            kept = np.minimum(kept + np.random.default_rng(0).integers(stride, size=len(kept)), len(weights) - 1)
        checkpoints, wanted = [], set(kept.tolist())
        for number, env in zip(range(len(weights)), begin(0), strict=False):
            if watching and (period := period_at(number, env)):
                return period
            checkpoints += [copies.capture(env, np.empty(0)).frozen] if number in wanted else []
        weights = weights if by_resets else weights[kept]
        return Cycle(tuple(filter(None, checkpoints)), stride if by_resets else 1, weights.cumsum() / weights.sum())

    # A taper gives each phase of any shorter cycle its share, although the cycle's length is unknown.
    if isinstance(found := run(np.hanning(most + 2)[1:-1], watching=True), Cycle):
        return (
            found,
            f"Episodes depend on earlier ones, with no cycle to be seen. They are drawn from the first {most:,}.",
        )
    cycle = run(np.ones(found * -(-min(_FEWEST_EPISODES, most) // found)), watching=False)
    assert isinstance(cycle, Cycle)
    return cycle, f"Episodes go round a cycle of {found:,}, and are drawn from all of it."


def _resets(copies: Copies, seeded: bool, seed: int) -> Iterator[gym.Env]:
    """One env, before each reset of an endless run."""
    env = _started(copies, seed)
    for number in count(seed):
        yield env
        current_run().check()
        env.reset(seed=number if seeded else None)


def _episodes(world: World, seeded: bool, seed: int) -> Iterator[gym.Env]:
    """One env, before each of the agent's episodes in an endless run."""
    copies, rng = world.copies, SharedGenerator(np.random.PCG64(seed), np.zeros(1, int))
    env = _started(copies, seed)

    def choose(step: int, lanes: np.ndarray, view: View, rng: SharedGenerator) -> tuple[np.ndarray, np.ndarray | None]:
        return world.policy.act(view.rows, rng, view.legal, view.memory)

    for number in count(seed):
        yield env
        fleet = EnvFleet(
            [env],
            copies.layout.encode(env.reset(seed=number if seeded else None)[0])[None],
            copies.layout,
            copies.masks,
        )
        deque(lockstep(world, fleet, choose, rng, world.profile.patience), maxlen=0)


def _keeps_counting(begin: Callable[[int], Iterator[gym.Env]]) -> bool:
    """Whether some number moves on from episode to episode: alike for all seeds, or nearly always the same way."""
    runs = [_watch(begin, seed, _all_numbers) for seed in (0, 10**6)]
    tables = (np.array([[state.get(key, 0) for state in run] for run in runs], float) for key in runs[0][0])
    return bool(_seedless(*runs)) or any(abs(np.sign(np.diff(one)).mean()) >= 0.8 for one in tables)


def _position(begin: Callable[[int], Iterator[gym.Env]]) -> list[tuple[int, str]]:
    """The whole numbers in the env that do not depend on the seeds. When they come round again, so has the env."""
    return _seedless(*(_watch(begin, seed, _whole_numbers) for seed in (0, 10**6)))


def _watch(begin: Callable[[int], Iterator[gym.Env]], seed: int, read: Callable[[gym.Env], dict]) -> list[dict]:
    return [read(env) for _, env in zip(range(12), begin(seed), strict=False)][1:]


def _seedless(one: list[dict], other: list[dict]) -> list[Any]:
    """The keys on which two runs agree throughout, if any of them changes."""
    shared = [key for key in one[-1] if all(a.get(key) == b.get(key) for a, b in zip(one, other, strict=True))]
    return shared if any(len({state.get(key) for state in one}) > 1 for key in shared) else []


def _whole_numbers(env: gym.Env) -> dict[tuple[int, str], int]:
    return {
        (depth, name): value
        for depth, layer in enumerate(layers(env))
        for name, value in vars(layer).items()
        if isinstance(value, int | np.integer) and name != "_np_random_seed" and not keeps_statistics(layer)
    }


def _all_numbers(env: gym.Env) -> dict[tuple, Any]:
    """The numbers in the env and in what it holds, such as a data feed or the envs inside a vector env."""
    found, seen, queue = dict[tuple, Any](), set[int](), deque[tuple[tuple, Any]]([((), env)])
    while queue and len(seen) < _MOST_OBJECTS:
        path, value = queue.popleft()
        if isinstance(value, int | float | np.integer | np.floating):
            found[path] = value
        elif id(value) not in seen and not callable(value) and not isinstance(value, ModuleType | gym.Space):
            seen.add(id(value))
            if isinstance(value, gym.Wrapper) and keeps_statistics(value):
                parts: Any = [("env", value.env)]
            elif isinstance(value, np.ndarray | list | tuple):
                parts = enumerate(value.flat if isinstance(value, np.ndarray) else value)
            else:
                parts = (value if isinstance(value, dict) else getattr(value, "__dict__", {})).items()
            queue += (((*path, name), part) for name, part in islice(parts, _MOST_PARTS) if name != "_np_random_seed")
    return found
