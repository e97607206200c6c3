"""The caller's agent and env, read into the library's own terms."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from sverl_gym.conditionals.empirical import distinct
from sverl_gym.errors import InputError
from sverl_gym.explainer.options import Options
from sverl_gym.features import Layout, find_actions, find_features, find_layout, read_states
from sverl_gym.games.returns import discounted_sums, padded_rewards
from sverl_gym.games.setting import RolloutSettings
from sverl_gym.judging import Subject, examine
from sverl_gym.judging.agent import remembers
from sverl_gym.judging.elsewhere import plays_alike, sample_of
from sverl_gym.judging.training import carried_over
from sverl_gym.policy import is_sb3
from sverl_gym.randomness import derive_seed, private_globals
from sverl_gym.rollouts.occupancy import Occupancy
from sverl_gym.rollouts.world import World
from sverl_gym.run import Run
from sverl_gym.simulator.stack import env_name, kept_layers, mask_method
from sverl_gym.simulator.units import SensorUnits, fewest_states_seen, is_normalized, reward_scales
from sverl_gym.workers import Broadcast, Workers, one_thread

_STATES_TO_SEE_REPEATS = 2000
_STATES_A_NORMALISER_NEEDS = 50


class Problem:
    """At first it knows only the env's spaces. `examine` plays the plain loop, and corrects what those suggested."""

    world: World
    shared_world: Broadcast
    occupancy: Occupancy
    exploration: Occupancy
    """Episodes of random actions, which stand in for all the states that can be reached."""

    def __init__(self, agent: Any, env: Any, options: Options) -> None:
        self.options, self.examined = options, False
        self.subject = Subject.read(agent, env, options.deterministic, options.device, options.max_envs)
        self.env = self.subject.template
        self.name, self.layers = env_name(self.env), kept_layers(self.env)
        self.features = find_features(self.env, find_layout(self.env), options.features)
        self._actions = find_actions(self.env)
        self.policy = next(self.subject.policies(self.layout, self._actions))
        self._require_normalization()
        self.units = SensorUnits(self.env, self.layout)
        self.has_masks = mask_method(self.env) is not None
        self.logged = None if options.states is None else read_states(self.layout, self.features, options.states)
        self.workers = Workers(options.n_jobs if self.policy.portable and not options.max_envs else 1)

    @property
    def layout(self) -> Layout:
        return self.features.layout

    def seed(self, *labels: int | str) -> int:
        return derive_seed(self.options.seed, *labels)

    @contextmanager
    def running(self, max_seconds: float | None) -> Iterator[Run]:
        """One public call. It leaves the global generators as it found them, and no env open."""
        with private_globals(self.options.seed), Run(max_seconds, self.options.progress).active() as run:
            try:
                yield run
            finally:
                if self.examined:
                    self.world.simulator.close()

    def examine(self, needs_env: bool = True, known: tuple[World, float] | None = None) -> None:
        """Find the fastest way to play that the plain loop bears out. A question on logged states may need none.

        `known` is what an earlier stage of this agent's training showed: its world, and the seconds of a step.
        """
        if self.examined or not (needs_env or self.logged is None or self.has_masks or self._remembers):
            return
        with private_globals(self.seed("examining")), one_thread():
            if known and (world := carried_over(known[0], self.subject)):
                self.world, seconds = world, known[1]
            else:
                self.world, seconds = examine(self.subject, self.features, self._actions, self.policy)
        widened = self.world.features.layout is not self.layout
        self.features, self.policy = self.world.features, self.world.policy
        self.has_masks &= self.world.simulator.masks
        if widened and self.options.states is not None:
            self.logged = read_states(self.layout, self.features, self.options.states)
        self.shared_world = Broadcast(self.world)
        # Where episodes cannot be repeated, there is no telling whether a worker plays alike.
        self.workers = self.workers if self.world.profile.repeatable else Workers(1)
        self.workers.vetting = plays_alike, self.shared_world, partial(sample_of, self.world)
        self.occupancy = Occupancy(self.shared_world, self.workers, self.seed("occupancy"), seconds)
        self.exploration = Occupancy(self.shared_world, self.workers, self.seed("exploration"), seconds, at_random=True)
        self.examined = True

    def regroup(self, names: tuple[str, ...], owner: np.ndarray) -> None:
        """Take on the features of a saved explainer, before anything has been played."""
        self.features = replace(self.features, names=names, owner=owner)

    def rollout_settings(self, gamma: float, horizon: int | None) -> RolloutSettings:
        occupancy = self.occupancy
        return RolloutSettings(
            self.shared_world, self.workers, gamma, horizon, occupancy.mean_length, occupancy.step_seconds
        )

    @cached_property
    def observations_recur(self) -> bool:
        """Whether observations are discrete, in whatever units: the agent then meets the same ones again and again."""
        rows = self.occupancy.pilot.rows
        if np.array_equal(rows, np.round(rows)):
            return True
        rows = self.occupancy.at_least(min(_STATES_TO_SEE_REPEATS, self.occupancy.most_states)).rows
        return len(distinct(rows)[0]) < len(rows) / 2

    @cached_property
    def critic_scale(self) -> float:
        """What turns the critic's units into reward units. Where the env leaves it open, the returns decide."""
        scales = reward_scales(self.env)
        if len(scales) == 1 or self.logged is not None or not self.policy.has_value:
            return scales[0]
        episodes = self.occupancy.pilot
        table, places = padded_rewards(episodes)
        returns = discounted_sums(table, self.policy.gamma or 1.0)[places]
        values = self.policy.value(episodes.rows, episodes.masks)
        ratio = np.abs(returns).mean() / max(np.abs(values).mean(), 1e-12)
        return min(scales, key=lambda scale: abs(np.log(max(ratio, 1e-12) / scale)))

    @cached_property
    def _remembers(self) -> bool:
        assert self.logged is not None
        return remembers(self.subject, self.layout, self.policy, self.logged[:32])

    def _require_normalization(self) -> None:
        agent, expected = self.subject.agent, self.policy.expects_normalization
        cure = "VecNormalize.load('vecnormalize.pkl', DummyVecEnv([lambda: env])), or use --vecnormalize."
        if expected and not is_normalized(self.env):
            raise InputError(
                f"The agent ({self.policy.name}) was trained under VecNormalize, and the env arrived without it. The "
                f"agent would see observations in the wrong units and fail. Pass the normalised env, as in {cure}"
            )
        trained = getattr(agent, "num_timesteps", 0) if is_sb3(agent) else 0
        if (seen := fewest_states_seen(self.env)) < min(_STATES_A_NORMALISER_NEEDS, trained / 2):
            raise InputError(
                f"The agent ({self.policy.name}) was trained for {trained:,} steps, and the env's normaliser has seen "
                f"{seen:.0f} states, so it lacks the statistics of training. Load those, as in {cure} If the agent was "
                "trained without a normaliser, leave it out."
            )
