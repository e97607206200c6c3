"""Holding a model against the live env before it is trusted."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import wrappers
lazy from scipy.special import gammaln

from sverl_gym.errors import ModelError, SverlError
from sverl_gym.features.layout import Layout
from sverl_gym.features.tracing import layers
from sverl_gym.randomness import private_globals
from sverl_gym.simulator.stack import mask_method
from sverl_gym.tabular.model import ENDED, Model
from sverl_gym.tabular.rules import Rules
from sverl_gym.tabular.steering import Steering

_HARMLESS_WRAPPERS = (wrappers.TimeLimit, wrappers.OrderEnforcing, wrappers.PassiveEnvChecker)
_PLAY_BY_THEIR_MODEL = ("gymnasium.envs.toy_text.", "sverl_envs.")
_FALSE_ALARM = 1e-8
_CONCENTRATIONS = np.array([1, 10, 100, 1_000, 10_000])[:, None]


def find_model(new_env: Callable[[], gym.Env], layout: Layout) -> Model:
    """The env's model, if play in a live copy bears it out. Otherwise a `ModelError` says why not.

    `new_env` gives a private copy, wrappers included. Envs that are known to play by their model get a short check.
    Any other class or wrapper is steered through every transition that it can, and then played at random.
    """
    with private_globals(0):
        env = new_env()
        if getattr(env.unwrapped, "fickle_passenger", False):
            raise ModelError("A fickle passenger changes destination, which Taxi's table `P` leaves out.")
        try:
            model = Model(Rules(env, layout))
            trial = _Trial(model, new_env())
            if _is_familiar(env):
                trial.wander(200)
            else:
                trial.restart(2_000)
                trial.steer(15_000)
                trial.wander(10_000 if trial.met_chance else 3_000)
            trial.compare_frequencies()
        except ModelError:
            raise
        except SverlError as error:
            raise ModelError(str(error)) from error
        except Exception as error:
            raise ModelError(f"Checking the env's model raised {type(error).__name__}: {error}") from error
    return model


def _is_familiar(env: gym.Env) -> bool:
    *outer, inner = stack = layers(env)
    return (
        all(type(layer) in _HARMLESS_WRAPPERS for layer in outer)
        and type(inner).__module__.startswith(_PLAY_BY_THEIR_MODEL)
        and not any(callable(value) for layer in stack for value in vars(layer).values())
    )


@dataclass
class _Tally:
    """What the model allows at one point, and how often the env did each."""

    outcomes: list[tuple[int, float]]
    """Distinct pairs of next state and reward."""
    probs: list[float]
    counts: list[int]

    @classmethod
    def of(cls, outcomes: list[tuple[float, int, float]]) -> _Tally:
        merged: dict[tuple[int, float], float] = {}
        for probability, state, reward in outcomes:
            merged[state, reward] = merged.get((state, reward), 0) + probability
        return cls(list(merged), list(merged.values()), [0] * len(merged))

    def count(self, state: int | None, reward: float) -> float | None:
        """Count an outcome and return the model's own reward for it, or None if the model does not allow it."""
        gaps = [abs(listed - reward) if after == state else math.inf for after, listed in self.outcomes]
        place = gaps.index(min(gaps))
        if not gaps[place] <= 1e-6 * abs(reward) + 1e-12:
            return None
        self.counts[place] += 1
        return self.outcomes[place][1]


class _Trial:
    """Plays a live env, and raises `ModelError` at the first thing that the model rules out."""

    def __init__(self, model: Model, env: gym.Env) -> None:
        self._model, self._env = model, env
        self._masks = mask_method(env)
        limits = [layer._max_episode_steps for layer in layers(env) if isinstance(layer, wrappers.TimeLimit)]
        self._time_limit = min(limits, default=None)
        self._rng = np.random.default_rng(0)
        self._starts = _Tally(
            [(s, 0.0) for s in model.starts.tolist()], list(model.start_probs), [0] * len(model.starts)
        )
        self._start_places = {state: place for place, state in enumerate(model.starts.tolist())}
        self._tallies: dict[tuple[int, int], _Tally] = {}
        self._state = self._clock = self._episodes = 0
        self._reset(seed=0)

    def restart(self, times: int) -> None:
        for _ in range(times):
            self._reset()

    def steer(self, steps: int) -> None:
        """Seek out the transitions not yet seen, if the model is small enough to plan in."""
        steering = Steering.if_small(self._model)
        for _ in range(steps):
            if steering is None or steering.finished:
                break
            if (action := steering.choose(self._state)) is None:
                self._reset()
            else:
                steering.record(*self._step(action))

    def wander(self, steps: int) -> None:
        """Play at random. Every other episode avoids ending, to meet whatever happens only in long ones."""
        for _ in range(steps):
            legal = np.flatnonzero(self._model.masks[self._state])
            drawn = legal[self._rng.integers(len(legal), size=4 if self._episodes % 2 else 1)].tolist()
            self._step(next((action for action in drawn if not self._may_end(action)), drawn[0]))

    def compare_frequencies(self) -> None:
        """Test the starts, each action in each state, and together the actions that have the same odds."""
        if _too_unlikely([(self._starts.probs, self._starts.counts)]):
            raise _mismatch("its start states do not occur as often as the model says")
        tallies = [(tally.probs, tally.counts) for tally in self._tallies.values() if len(tally.probs) > 1]
        pooled: dict[tuple[float, ...], Any] = {}
        for probs, counts in tallies:
            odds = tuple(float(f"{probability:.12g}") for probability in probs)
            pooled[odds] = np.add(pooled.get(odds, 0), counts)
        if _too_unlikely(tallies) or _too_unlikely(list(pooled.items())):
            raise _mismatch("its transitions do not occur as often as the model says")

    @property
    def met_chance(self) -> bool:
        return any(len(tally.probs) > 1 for tally in self._tallies.values())

    def _may_end(self, action: int) -> bool:
        return any(state == ENDED for state, _ in self._tally(action).outcomes)

    def _tally(self, action: int) -> _Tally:
        if (self._state, action) not in self._tallies:
            outcomes, _ = self._model.outcomes(np.array([self._state]), np.array([action]))
            self._tallies[self._state, action] = _Tally.of(outcomes.tolist())
        return self._tallies[self._state, action]

    def _reset(self, seed: int | None = None) -> None:
        observation, _ = self._env.reset(seed=seed)
        state = self._find(observation)
        if state is None or state not in self._start_places:
            raise _mismatch(f"it starts with the observation {observation}, which the model rules out")
        self._starts.counts[self._start_places[state]] += 1
        self._clock, self._episodes = 0, self._episodes + 1
        self._arrive(state)

    def _step(self, action: int) -> tuple[float, bool]:
        """Take an action, and start a new episode if this one ends. Returns the model's reward, and `terminated`."""
        tally, sent = self._tally(action), action + self._model.rules.first_action
        observation, reward, terminated, truncated, _ = self._env.step(sent)
        self._clock += 1
        state = ENDED if terminated else self._find(observation)
        listed = tally.count(state, float(reward))
        if listed is None or state is None:
            raise _mismatch(
                f"action {sent} in the state {self._model.describe(self._state)} gave the observation {observation}, "
                f"reward {reward} and terminated={bool(terminated)}, which the model rules out"
            )
        if not terminated and bool(truncated) != (self._clock == self._time_limit):
            raise _mismatch(f"at step {self._clock} it gave truncated={bool(truncated)}, which no TimeLimit explains")
        if terminated or truncated:
            self._reset()
        else:
            self._arrive(state)
        return listed, bool(terminated)

    def _find(self, observation: Any) -> int | None:
        return self._model.find(self._model.rules.layout.encode(observation))

    def _arrive(self, state: int) -> None:
        if self._masks and not np.array_equal(np.asarray(self._masks(), bool), self._model.masks[state]):
            raise _mismatch(f"its action mask in the state {self._model.describe(state)} is not the model's")
        self._state = state


def _too_unlikely(tallies: Sequence[tuple[Sequence[float], Sequence[int]]]) -> bool:
    """Whether counts refute their probabilities, in any one tally or in all together.

    The statistics are likelihood ratios: of Dirichlet priors around the model, from wide to tight, against the model.
    If the model is right they have mean 1, however the actions were chosen, and so pass x with probability below 1 / x.
    """
    if not tallies:
        return False
    probs, counts = (np.concatenate(part) for part in zip(*tallies, strict=True))
    first = np.cumsum([0, *(len(tally[0]) for tally in tallies[:-1])])
    prior, totals = _CONCENTRATIONS * probs, np.add.reduceat(counts, first)
    log_ratios = np.add.reduceat(gammaln(prior + counts) - gammaln(prior) - counts * np.log(probs), first, axis=1)
    log_ratios -= gammaln(_CONCENTRATIONS + totals) - gammaln(_CONCENTRATIONS)
    largest = max(log_ratios.max(), log_ratios.sum(1).max())
    return bool(largest > math.log(len(_CONCENTRATIONS) * (len(tallies) + 1) / _FALSE_ALARM))


def _mismatch(detail: str) -> ModelError:
    return ModelError(f"The env does not follow its model: {detail}. A wrapper or subclass may have changed the rules.")
