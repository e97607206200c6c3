"""From an agent and its env to a `World` that plays as the plain loop does."""

from contextlib import closing
from dataclasses import replace
from functools import cache

import numpy as np

from sverl_gym.errors import InputError
from sverl_gym.features import Actions, Features
from sverl_gym.judging import plain_loop
from sverl_gym.judging.agent import choose_policy, fitting_actions
from sverl_gym.judging.comparing import as_episodes, differing_statistic
from sverl_gym.judging.cycles import find_carried, find_cycle
from sverl_gym.judging.plain_loop import Episode, Transcript
from sverl_gym.judging.restoring import Survey
from sverl_gym.judging.routes import ONE_AT_A_TIME, WITH_STATISTICS, Route, candidates, choose_route, in_lockstep
from sverl_gym.judging.subject import Subject
from sverl_gym.policy import Policy
from sverl_gym.rollouts.occupancy import Episodes, play_episodes
from sverl_gym.rollouts.world import Profile, Restore, World
from sverl_gym.simulator import Copies
from sverl_gym.simulator.batches import Batches
from sverl_gym.simulator.fleet import CartPoleFleet
from sverl_gym.simulator.generators import generators
from sverl_gym.simulator.lanes import FirstLane
from sverl_gym.simulator.stack import env_name, is_stock, package
from sverl_gym.simulator.vec_envs import plain_env

_LEAST_PATIENCE = 10_000
_VECTOR_LANES = 1024
_JITTERED_EPISODES, _STOCK_STEPS = 8, 200


def examine(subject: Subject, features: Features, actions: Actions, policy: Policy) -> tuple[World, float]:
    """The fastest world that the plain loop bears out, and the seconds that one of its steps took.

    The arguments are read from the env's spaces, and `policy` is the fastest way to ask the agent.
    """
    name, layout = env_name(subject.template), features.layout
    with subject.opened() as env:
        plain = plain_env(env)
        routes = candidates(subject, plain, layout)
        # What cannot be pickled may hold a connection to another program, which a fork would share.
        box2d = package(getattr(plain.unwrapped, "world", None)) == "Box2D"
        forkable = policy.portable and (routes[0].words == "copies" or box2d or is_stock(plain))
        transcript = plain_loop.play(subject, env, layout, policy, forkable)

    features = replace(features, layout=layout.fitting([one for e in transcript.episodes for one in e.observations]))
    transcript = transcript.encoded(features.layout)
    policy, random_agent, proved = choose_policy(
        subject, features.layout, fitting_actions(actions, transcript), transcript
    )
    for episode in transcript.episodes:
        space = policy.actions.space
        episode.actions = list(np.array([np.reshape(action, space.shape) for action in episode.actions], space.dtype))
    drew, masks = transcript.draws_globally, not transcript.breaks_masks
    routes = [
        route._replace(copies=replace(route.copies, layout=features.layout, draws_globally=drew, masks=masks))
        for route in routes
    ]
    lengths = [len(episode) for episode in transcript.agents]
    patience = max(_LEAST_PATIENCE, 2 * max(lengths))
    profile = Profile("", "", float(np.mean(lengths)), patience, random_agent=random_agent)

    @cache
    def again() -> list[Episode]:
        with subject.opened() as env:
            return plain_loop.play(subject, env, layout, policy, forkable, more=True).encoded(features.layout).agents

    def same_twice() -> bool:
        pairs = zip(transcript.agents, again(), strict=False)
        return all(np.array_equal(one.rows, other.rows) and one.rewards == other.rewards for one, other in pairs)

    def by_distribution(route: Route) -> str | None:
        theirs = as_episodes(again())
        with closing(route.copies):
            ours = _episodes(World(name, route.copies, policy, features, profile), len(theirs.lengths))
        return differing_statistic(ours, theirs, features)

    route = choose_route(routes, transcript, features, by_distribution, same_twice)
    if not proved and (difference := by_distribution(route)):
        raise InputError(
            f"Copies of the agent ({policy.name}) do not play as the agent does: {difference}. If it keeps a memory in "
            "a class attribute or in another module, keep that on the instance. It must not read the env itself."
        )
    how = "step by step" if route.repeatable and proved else "by their distribution"
    judge = f"{len(lengths)} episodes of {transcript.played_on}, compared {how}"
    world = World(
        name,
        route.copies,
        policy,
        features,
        replace(profile, judge=judge, simulator=route.words, needs_statistics=route.words == WITH_STATISTICS),
    )
    world = _with_restoring(_with_history(world, route, transcript, subject), transcript, subject)
    if isinstance(subject.template, FirstLane):
        world = _as_batches(world, subject.template)
    with closing(world.simulator):
        return replace(
            world, profile=replace(world.profile, jitter=_needs_jitter(world, is_stock(subject.template)))
        ), transcript.step_seconds


def _some(transcript: Transcript) -> list[Episode]:
    """A few of the agent's episodes, and a few random ones."""
    return transcript.agents[:6] + transcript.episodes[len(transcript.agents) + 1 :][:3]


def _with_history(world: World, route: Route, transcript: Transcript, subject: Subject) -> World:
    """Follow what the env carries from one episode to the next. If nothing, used envs can be played again."""
    copies, seeded = route.copies, route.seed_decides and not any(route.copies.draws_globally)
    profile = replace(world.profile, repeatable=route.repeatable, seed_decides=seeded)
    whole = bool(copies.blueprint and copies.blueprint.whole)
    if copies.reusable:  # a few long-lived envs, which move on by themselves
        return replace(world, simulator=replace(copies, seeds_resets=False), profile=replace(profile, repeatable=False))
    with closing(copies):
        if is_stock(subject.template):
            return replace(world, simulator=replace(copies, reusable=whole and route.seed_decides), profile=profile)
        carried = find_carried(world, _some(transcript), route.repeatable)
        if not carried.matters:
            reusable = whole and route.seed_decides and not carried.anything and len(generators(copies.new())) <= 1
            return replace(world, simulator=replace(copies, reusable=reusable), profile=profile)
        if whole:
            cycle, words = find_cycle(world, carried)
            copies = replace(copies, cycle=cycle, seeds_resets=carried.seeded)
            return replace(world, simulator=copies, profile=replace(profile, cycle=words))
    words = "Episodes depend on earlier ones, and the env cannot be copied, so one env plays them in turn."
    profile = replace(profile, simulator=ONE_AT_A_TIME, repeatable=False, cycle=words)
    return replace(world, simulator=replace(copies, most_lanes=1, reusable=True, seeds_resets=False), profile=profile)


def _with_restoring(world: World, transcript: Transcript, subject: Subject) -> World:
    copies, profile, episodes = world.copies, world.profile, _some(transcript)
    if copies.blueprint and copies.blueprint.arrays and not copies.cycle and profile.repeatable:
        copies = _sharing_arrays(copies, episodes)
    with closing(copies):
        survey = Survey(copies, episodes[: 2 if subject.max_envs else None], profile.repeatable)
        counters, clock, restarts = survey.counters, None, True
        if survey.shows_time or survey.outruns_data:
            clock, restarts = (
                "Time is part of the observation" if survey.shows_time else "The env reads a series that has an end",
                False,
            )
        elif counters:
            clock = f"The env's own count of steps ({', '.join(dict.fromkeys(name for _, name in counters))}) runs on"
        copies = replace(copies, placement=survey.placement() if restarts else None)
        if copies.placement and CartPoleFleet.suits(copies.new()):
            vector = replace(copies, vector_form=True, most_lanes=_VECTOR_LANES)
            copies = copies if in_lockstep(vector, transcript.episodes, world.features) else vector
        restore: Restore = "copy" if survey.copyable else "replay"
        if copies.placement and not copies.placement.counters:
            restore = "set from the observation"
        # A random agent's memory cannot be rebuilt from what it saw.
        if not profile.repeatable or subject.max_envs or (profile.random_agent and world.policy.copies):
            restore = "played from a reset"
        profile = replace(
            profile,
            restore=restore,
            copyable=survey.copyable,
            rebuilds_observations=survey.rebuilds_observations,
            random_steps=survey.drew or not profile.repeatable,
            random_resets=survey.resets_differ,
            time_limit=survey.limit if survey.counts_decisions else None,
            patience=max(profile.patience, 2 * (survey.limit or 0)),
            restarts=restarts,
            clock=clock,
        )
    return replace(world, simulator=copies, profile=profile)


def _as_batches(world: World, lane: FirstLane) -> World:
    """What was found for the first lane holds for a vector env, but each lane has to play its way to a start."""
    words = f"{world.profile.simulator}, of a vector env with {lane.vector.num_envs} lanes"
    clock = world.profile.clock or (None if lane.has_time_limits else "A batched env keeps its own clocks")
    profile = replace(world.profile, simulator=words, restore="played from a reset", clock=clock)
    return replace(world, simulator=Batches(world.copies, lane.vector.num_envs), profile=profile)


def _sharing_arrays(copies: Copies, episodes: list[Episode]) -> Copies:
    """Let copies share large arrays, such as a price history, if the env only reads them."""
    assert copies.blueprint
    sharing = replace(copies, blueprint=replace(copies.blueprint, share_arrays=True))
    try:
        for episode in episodes:
            env, _ = sharing.begin(episode.seed)
            for action in episode.actions:
                if any(env.step(np.copy(action)[()])[2:4]):
                    break
    except Exception:  # it wrote to one, or rejected an action
        return copies
    finally:
        sharing.close()
    return sharing


def _episodes(world: World, count: int, jitter: bool = False, cut: int | None = None) -> Episodes:
    return play_episodes(world, np.arange(2000, 2000 + count), jitter=jitter, cut=cut)


def _needs_jitter(world: World, stock: bool) -> bool:
    """Whether a tiny change of the actions leads to quite other episodes, and yet to the same mean return."""
    if world.policy.actions.space.dtype.kind != "f" or not world.profile.repeatable or world.profile.random_agent:
        return False
    for count in (2, _JITTERED_EPISODES):
        # Gymnasium's own envs give no action an exact meaning, so the start of an episode tells enough.
        cut = _STOCK_STEPS * _JITTERED_EPISODES // max(count, 4) if stock else None
        still, shaken = (_episodes(world, count, jitter, cut) for jitter in (False, True))
        scale, parted = still.rows.std(axis=0, dtype=float) + 1e-30, 0
        for one, other, length in zip(
            still.firsts, shaken.firsts, np.minimum(still.lengths, shaken.lengths), strict=True
        ):
            gaps = (still.rows[one : one + length] - shaken.rows[other : other + length].astype(float)) / scale
            parted += bool(np.sqrt(np.square(gaps[length // 2 :]).mean()) > 0.1)
        if count == 2 and not parted:
            return False
    changes = shaken.returns - still.returns
    return bool(abs(changes.mean()) <= 3.5 * changes.std(ddof=1) / np.sqrt(len(changes)))
