"""The caller's agent and env, read once into the library's own terms."""

import pickle
from dataclasses import replace
from functools import cached_property
from typing import Any

import gymnasium as gym
import numpy as np

from sverl_gym.conditionals.empirical import distinct
from sverl_gym.errors import InputError
from sverl_gym.explainer.options import Options
from sverl_gym.features import find_actions, find_features, find_layout, read_states
from sverl_gym.games.returns import discounted_sums, padded_rewards
from sverl_gym.pickling import dumps
from sverl_gym.policy import Policy, make_policy
from sverl_gym.randomness import derive_seed
from sverl_gym.rollouts.engine import World
from sverl_gym.rollouts.occupancy import Occupancy
from sverl_gym.simulator import Simulator, prove
from sverl_gym.simulator.cost import python_microseconds
from sverl_gym.simulator.freezing import Factory
from sverl_gym.simulator.probing import Player
from sverl_gym.simulator.stack import env_name, kept_layers, mask_method
from sverl_gym.simulator.units import SensorUnits, is_normalized, reward_scales
from sverl_gym.simulator.vec_envs import plain_env
from sverl_gym.workers import Parcel, Workers

_STATES_TO_SEE_REPEATS = 2000


class Problem:
    """Nothing here steps an env until `simulator` is first used."""

    def __init__(self, agent: Any, env: Any, features: Any, states: Any, options: Options, n_jobs: int | None) -> None:
        self.options = options
        self._given, self._factory = _make(env)
        self.env = plain_env(self._given)
        self.name, self.layers = env_name(self.env), kept_layers(self.env)
        self.layout = find_layout(self.env)
        self.features = find_features(self.env, self.layout, features)
        self._policy = make_policy(
            agent,
            self.layout,
            find_actions(self.env),
            deterministic=options.deterministic,
            device=options.device,
            declared_space=self._given.observation_space,
        )
        self.agent_name = self._policy.name
        self._require_normalization()
        self.units = SensorUnits(self.env, self.layout)
        self.has_masks = mask_method(self.env) is not None
        self.logged = None if states is None else read_states(self.layout, self.features, states)
        self.workers = Workers(n_jobs if self._policy.portable else 1)

    def live_env(self) -> gym.Env:
        """The caller's env as it stands now. It is only ever read."""
        return plain_env(self._given)

    def regroup(self, names: tuple[str, ...], owner: np.ndarray) -> None:
        """Take on the features of a saved explainer."""
        self.features = replace(self.features, names=names, owner=owner)
        for stale in ("world", "occupancy"):
            vars(self).pop(stale, None)

    def seed(self, *labels: int | str) -> int:
        return derive_seed(self.options.seed, *labels)

    @cached_property
    def policy(self) -> Policy:
        """The agent. If it is the user's own function, its cost is found by watching it decide."""
        policy = self._policy
        if not policy.opaque:
            return policy
        known = self.simulator.sample_rows if self.logged is None else self.logged[:64]
        rows = np.resize(known, (64, self.layout.n_columns))
        _refuse_hidden_memory(policy, rows[:61])
        policy.outputs(rows[:1])  # the first call may do more
        return replace(policy, cost=python_microseconds(lambda: policy.outputs(rows)) / len(rows) + 0.5)

    @cached_property
    def simulator(self) -> Simulator:
        return prove(self.env, self.layout, self._factory, lambda: self.player(0))

    def player(self, seed: int) -> Player:
        """The agent for one episode, one step at a time."""
        rng, memory = np.random.default_rng(seed), None

        def act(row: np.ndarray, legal: np.ndarray | None) -> Any:
            nonlocal memory
            actions, memory = self._policy.act(row[None], rng, None if legal is None else legal[None], memory)
            return actions[0]

        return act

    @cached_property
    def observations_recur(self) -> bool:
        """Whether observations are discrete, in whatever units: the agent then meets the same ones again and again."""
        rows = self.simulator.sample_rows
        if np.array_equal(rows, np.round(rows)):
            return True
        rows = self.occupancy.at_least(min(_STATES_TO_SEE_REPEATS, self.occupancy.most_states)).rows
        return len(distinct(rows)[0]) < len(rows) / 2

    @cached_property
    def world(self) -> Parcel:
        return Parcel(World(self.simulator, self.policy, self.features))

    @cached_property
    def occupancy(self) -> Occupancy:
        return Occupancy(self.world, self.workers, self.seed("occupancy"), self.options.progress)

    @cached_property
    def exploration(self) -> Occupancy:
        """Episodes of random actions, which stand in for all the states that can be reached."""
        return Occupancy(self.world, self.workers, self.seed("exploration"), self.options.progress, at_random=True)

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

    def _require_normalization(self) -> None:
        if self._policy.expects_normalization and not is_normalized(self.env):
            raise InputError(
                f"The agent ({self._policy.name}) was trained under VecNormalize, and the env arrived without it. The "
                "agent would see observations in the wrong units and fail. Pass the normalised env, as in "
                "VecNormalize.load('vecnormalize.pkl', DummyVecEnv([lambda: env])), or use --vecnormalize."
            )


def _refuse_hidden_memory(policy: Policy, rows: np.ndarray) -> None:
    """An agent has a memory if a second asking changes its answers, and does so in the same way for each new copy."""
    if not policy.portable:
        return
    copies = (pickle.loads(dumps(policy)) for _ in range(2))
    one, other = (np.array([copy.outputs(rows) for _ in range(2)]) for copy in copies)
    if np.array_equal(one, other) and not np.array_equal(*one):
        raise InputError(
            f"The agent ({policy.name}) remembers something between calls, as a controller with an integral term "
            "does. Many episodes are played at once, which would mix their memories. Move the memory into the "
            "observation with a wrapper, so that the action depends on the observation alone."
        )


def _make(env: Any) -> tuple[Any, Factory | None]:
    """The env, made first if it is an id or a function, and that function."""
    if isinstance(env, str | gym.envs.registration.EnvSpec):
        try:
            return gym.make(env), None
        except gym.error.Error as error:
            raise InputError(
                f"Gymnasium cannot make {env!r}: {error} If it is your own, import its module first."
            ) from error
    if (callable(env) and not hasattr(env, "observation_space")) or isinstance(env, type):
        made = env()
        return made, env if isinstance(made, gym.Env) else None
    return env, None
