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
from sverl_gym.simulator.units import SensorUnits, is_normalized


def carried_over(world: World, subject: Subject) -> World | None:
    """The world with the agent's present weights and normaliser, or None if it must be examined anew."""
    policies = subject.policies(world.features.layout, world.policy.actions)
    policy = next((one for one in policies if one.route == world.policy.route), None)
    simulator = _with_new_statistics(world, subject) if is_normalized(subject.template) else world.simulator
    if policy is None or simulator is None or world.policy.opaque:
        return None
    world = replace(world, policy=policy, simulator=simulator)
    with closing(simulator):
        length = float(play_episodes(world, np.arange(4)).lengths.mean())
    return replace(world, profile=replace(world.profile, episode_length=length))


def _with_new_statistics(world: World, subject: Subject) -> Copies | None:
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
