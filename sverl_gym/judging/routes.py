"""Choosing how to make envs: the fastest route that plays the plain loop's episodes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from sverl_gym.errors import RestoreError
from sverl_gym.features import Features, Layout
from sverl_gym.judging.comparing import first_difference
from sverl_gym.judging.plain_loop import Episode, Transcript
from sverl_gym.judging.subject import Subject
from sverl_gym.simulator import Copies, Start
from sverl_gym.simulator.fleet import EnvFleet
from sverl_gym.simulator.freezing import freeze, freeze_as_new, freeze_for_reset
from sverl_gym.simulator.generators import OwnGenerators
from sverl_gym.simulator.stack import env_name, is_stock, renew_world

WITH_STATISTICS = "copies, with the wrappers that keep statistics"
ONE_AT_A_TIME = "one env at a time"


class Route(NamedTuple):
    words: str
    copies: Copies
    repeatable: bool = False
    seed_decides: bool = False
    """Whether a seed gives the same episode in the caller's env, whatever came before."""


def candidates(subject: Subject, env: gym.Env, layout: Layout) -> list[Route]:
    """The routes for an env that has not been played, from the fastest to the safest."""
    factory, most = subject.factory, subject.max_envs
    plain = Copies(env_name(env), layout, None, factory)
    plain = replace(plain, most_lanes=min(most or plain.most_lanes, plain.most_lanes))
    if most and factory:
        routes = [Route(f"from the function, at most {most} at a time", replace(plain, reusable=True))]
    else:
        frozen = {"copies": (whole := freeze(env))}
        if not (whole and is_stock(env)):
            frozen[WITH_STATISTICS] = whole and freeze(env, statistics=True)
            maker = factory if isinstance(subject.given, gym.Env) else None
            anew = freeze_as_new(env, None) or freeze_as_new(env, maker or (type(env.unwrapped) if whole else None))
            frozen["built anew, with the same settings"] = anew
        routes = [Route(words, replace(plain, blueprint=one)) for words, one in frozen.items() if one]
        routes += [Route("made by the function", plain)] if factory else []
    if not routes:
        freeze_for_reset(env)  # raises, and says what cannot be copied
    return routes + [Route(ONE_AT_A_TIME, replace(one.copies, most_lanes=1, reusable=True)) for one in reversed(routes)]


def choose_route(
    routes: Sequence[Route],
    transcript: Transcript,
    features: Features,
    by_distribution: Callable[[Route], str | None],
    same_twice: Callable[[], bool],
) -> Route:
    """The first route that agrees: step by step or, where the env's randomness cannot be repeated, by distribution.

    `same_twice` says whether the plain loop, run again from the start, plays the same.
    """
    first = None
    for route in routes:
        try:
            judged, difference = _step_by_step(route, transcript, features)
            if difference and not transcript.repeats and not (judged.repeatable and same_twice()):
                difference = by_distribution(judged)
        except Exception as error:  # a copy that came out broken can raise anything
            difference = f"it raised {type(error).__name__}: {error}"
        finally:
            route.copies.close()
        if difference is None:
            return judged
        first = first or difference
    raise RestoreError(
        f"No copy of {routes[0].copies.name} plays as the env itself does, not even one at a time. In the first one, "
        f"{first}. Pass a function that makes the env, with all its settings, in place of the env itself."
    )


def _step_by_step(route: Route, transcript: Transcript, features: Features) -> tuple[Route, str | None]:
    copies, difference = route.copies, None
    if transcript.repeats and not (difference := in_lockstep(copies, transcript.episodes, features)):
        return route._replace(repeatable=True, seed_decides=True), None
    copies.close()
    # Generators or counts may run on from one episode to the next, so let one copy play them all in turn.
    if not (in_turn := _in_turn(copies, transcript.episodes, features)):
        return route._replace(repeatable=_repeats_itself(copies, transcript.episodes)), None
    return route._replace(repeatable=_repeats_itself(copies, transcript.episodes)), difference or in_turn


def in_lockstep(copies: Copies, episodes: Sequence[Episode], features: Features) -> str | None:
    """Each episode in a copy of its own, several at once."""
    for first in range(0, len(episodes), copies.most_lanes):
        some = episodes[first : first + copies.most_lanes]
        with copies.open([Start()] * len(some), [episode.seed for episode in some]) as fleet:
            if difference := first_difference(fleet, some, features):
                return difference
    return None


def _in_turn(copies: Copies, episodes: Sequence[Episode], features: Features) -> str | None:
    bare = replace(copies, draws_globally=(False, False))
    try:
        env, other = bare.new(None), bare.new(1) if copies.most_lanes > 1 else None
        for episode in episodes:
            renew_world(env.unwrapped)
            own = OwnGenerators(env, episode.seed, python=True) if any(copies.draws_globally) else env
            own = _Beside(own, other) if other else own
            rows = copies.layout.encode(own.reset(seed=episode.seed)[0])[None]
            if difference := first_difference(EnvFleet([own], rows, copies.layout, copies.masks), [episode], features):
                return difference
    except Exception as error:  # once the two have parted, the env may reject the recorded actions
        return f"it raised {type(error).__name__}: {error}"
    finally:
        bare.close()
    return None


class _Beside(gym.Wrapper):
    """Plays another copy between the env's own steps, so that anything which the two share will show."""

    def __init__(self, env: gym.Env, other: gym.Env) -> None:
        super().__init__(env)
        self._other = other

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        outcome = self.env.reset(seed=seed)
        self._other.reset(seed=(seed or 0) + 5000)
        return outcome

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        with suppress(Exception):  # the action may be illegal there
            if any(self._other.step(np.copy(action)[()])[2:4]):
                self._other.reset()
        return self.env.step(action)


def _repeats_itself(copies: Copies, episodes: Sequence[Episode]) -> bool:
    def outcomes(episode: Episode) -> np.ndarray:
        with copies.open([Start()], [episode.seed]) as fleet:
            fleet.forgiving = True
            return np.concatenate([fleet.rows[0], *follow(fleet, episode.actions)])

    return all(np.array_equal(outcomes(episode), outcomes(episode)) for episode in episodes[:4])


def follow(fleet: Any, actions: Sequence[Any]) -> Iterator[np.ndarray]:
    """For a fleet of one: after each action, its row, mask, reward and whether it has ended, side by side."""
    for action in actions:
        rows, rewards, ended = fleet.step(np.array([action]))
        legal = None if ended[0] else fleet.legal()
        yield np.concatenate([rows[0], () if legal is None else legal[0], rewards, ended], dtype=float)
        if ended[0]:
            return


def alone(copies: Copies, env: gym.Env, row: np.ndarray) -> EnvFleet:
    """One of our envs as a fleet, in which a rejected action ends the episode."""
    fleet = EnvFleet([env], row[None], copies.layout, copies.masks)
    fleet.forgiving = True
    return fleet
