"""Carrying what the plain loop showed over to a later stage of the same agent's training."""

from contextlib import closing
from dataclasses import replace

import numpy as np

from sverl_gym.judging.routes import candidates
from sverl_gym.judging.subject import Subject
from sverl_gym.rollouts.occupancy import play_episodes
from sverl_gym.rollouts.world import World
from sverl_gym.simulator import Copies
from sverl_gym.simulator.freezing import freeze
from sverl_gym.simulator.stack import time_limits
from sverl_gym.simulator.units import SensorUnits


def carried_over(world: World, subject: Subject) -> World | None:
    """The world with the agent and the env as they now stand, or None if they must be examined anew."""
    policies = subject.policies(world.features.layout, world.policy.actions)
    policy = next((one for one in policies if one.route == world.policy.route), None)
    limit = min((one._max_episode_steps for one in time_limits(subject.template)), default=None)
    if policy is None or world.policy.opaque or world.profile.time_limit not in (None, limit):
        return None
    if (simulator := _copied_again(world, subject)) is None:
        return None
    world = replace(world, policy=policy, simulator=simulator)
    with closing(simulator):
        length = float(play_episodes(world, np.arange(4)).lengths.mean())
    return replace(world, profile=replace(world.profile, episode_length=length))


def _copied_again(world: World, subject: Subject) -> Copies | None:
    """The same route, from the env's present settings: a normaliser learns, and a curriculum may have moved on."""
    old, env = world.simulator, subject.template
    if not isinstance(old, Copies) or old.cycle or not old.blueprint:
        return None
    routes = candidates(subject, env, old.layout)
    if not (frozen := next((one.copies.blueprint for one in routes if one.words == world.profile.simulator), None)):
        return None
    copies = replace(old, blueprint=replace(frozen, share_arrays=old.blueprint.share_arrays))
    if old.placement is None:
        return copies
    with closing(copies):
        after_reset = freeze(copies.begin(0)[0], ours=True)
    units = SensorUnits(env, old.layout)
    placement = after_reset and replace(old.placement, units=units, after_reset=after_reset)
    return replace(copies, placement=placement) if placement else None
