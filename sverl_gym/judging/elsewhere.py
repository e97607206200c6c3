"""Whether another process plays as this one does. It imports modules afresh, and misses what was changed in them."""

import numpy as np

from sverl_gym.judging.routes import follow
from sverl_gym.randomness import private_globals
from sverl_gym.rollouts.occupancy import play_episodes
from sverl_gym.rollouts.world import World
from sverl_gym.simulator import Start

_STEPS, _CHAOTIC_STEPS = 600, 20

type Sample = list[tuple[int, np.ndarray, np.ndarray]]
"""For some episodes: the seed, the actions, and what came of them."""


def sample_of(world: World) -> Sample:
    """A chaotic env magnifies rounding, which differs between machines, so it is followed only a few steps."""
    cut = _CHAOTIC_STEPS if world.profile.jitter else _STEPS
    count = int(np.clip(cut / world.profile.episode_length, 1, min(8, world.simulator.most_lanes)))
    with private_globals(0):
        played = play_episodes(world, np.arange(count), cut=cut)
    scripts = np.split(played.actions, played.firsts[1:])
    return [(seed, script, _outcomes(world, seed, script)) for seed, script in enumerate(scripts)]


def plays_alike(world: World, sample: Sample) -> bool:
    pairs = ((_outcomes(world, seed, script), expected) for seed, script, expected in sample)
    return all(one.shape == other.shape and np.allclose(one, other, rtol=1e-4, atol=1e-5) for one, other in pairs)


def _outcomes(world: World, seed: int, script: np.ndarray) -> np.ndarray:
    """What the env does under the actions, and what the agent makes of each state on the way."""
    with private_globals(seed), world.simulator.open([Start()], [seed]) as fleet:
        fleet.forgiving, masked = True, fleet.legal() is not None
        steps = [fleet.rows[0], *follow(fleet, script)]
    rows = np.array([step[: len(steps[0])] for step in steps[:-1]], steps[0].dtype)
    outputs = np.zeros(0) if world.profile.random_agent or masked else world.policy.outputs(rows)
    return np.concatenate([*steps, outputs.ravel()], dtype=float)
