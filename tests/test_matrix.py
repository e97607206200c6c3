"""Algorithms by spaces, through `sv.explain`, on agents that read one of several independent features and no other."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from gymnasium import spaces

import sverl_gym as sv

QUIET = {"seed": 0, "n_jobs": 1, "progress": False}
STEPS = 2
TOSSES = list(itertools.product([0, 1], repeat=3))

# How each space shows three coin tosses. The last toss is the last feature, and the last input of an SB3 network.
OBSERVATIONS = {
    "Box": (spaces.Box(0, 1, (3,)), np.float32),
    "table": (spaces.Box(0, 1, (3, 1), np.float64), lambda tosses: np.float64(tosses)[:, None]),
    "Discrete": (spaces.Discrete(2), lambda tosses: tosses[2]),
    "MultiDiscrete": (spaces.MultiDiscrete([2, 2, 2]), np.int64),
    "MultiBinary": (spaces.MultiBinary(3), np.int8),
    "Dict": (
        spaces.Dict({"a": spaces.Box(0, 1, (2,)), "b": spaces.Discrete(2)}),
        lambda tosses: {"a": np.float32(tosses[:2]), "b": tosses[2]},
    ),
    "Tuple": (spaces.Tuple([spaces.Discrete(2)] * 3), tuple),
    "nested": (
        spaces.Dict({"a": spaces.Tuple([spaces.Discrete(2, start=4)] * 2), "b": spaces.Dict(c=spaces.MultiBinary(1))}),
        lambda tosses: {"a": (4 + tosses[0], 4 + tosses[1]), "b": {"c": np.int8(tosses[2:])}},
    ),
}
ACTIONS = {
    "Discrete": spaces.Discrete(3),
    "Discrete from -1": spaces.Discrete(3, start=-1),
    "Box": spaces.Box(np.float32([-2, 0]), np.float32([1, 3])),
    "MultiDiscrete": spaces.MultiDiscrete([2, 3]),
    "MultiBinary": spaces.MultiBinary(2),
}
CHOICES, FACTORS = ["Discrete", "Discrete from -1"], ["MultiDiscrete", "MultiBinary"]
ALGORITHMS = {
    **{name: list(ACTIONS) for name in ("PPO", "A2C", "TRPO", "RecurrentPPO")},
    **{name: ["Box"] for name in ("SAC", "TQC", "CrossQ", "TD3", "DDPG")},
    "DQN": CHOICES,
    "QRDQN": CHOICES,
    "ARS": ["Discrete", "Box"],
    "MaskablePPO": CHOICES + FACTORS,
}
# What SB3 cannot build, besides any agent for a Tuple or a nested Dict.
NOT_IN_SB3 = {("ARS", "Dict"), ("CrossQ", "Dict"), ("RecurrentPPO", "MultiDiscrete")}
PAIRS = [(name, action) for name, actions in ALGORITHMS.items() for action in actions]
MATRIX = [
    (name, observation, action)
    for name, action in PAIRS
    for observation in list(OBSERVATIONS)[:6]
    if (name, observation) not in NOT_IN_SB3
]
CASES_BY_PAIR = [[case for case in MATRIX if case[::2] == pair] for pair in PAIRS]
# Rollouts cost more, so there each algorithm and action space gets one of its observation spaces, in turn.
ONE_PER_PAIR = [cases[turn % len(cases)] for turn, cases in enumerate(CASES_BY_PAIR)]


class Coins(gym.Env):
    """Tosses three coins at each step, and pays 1 for the action in `wanted` that belongs to the last of them."""

    def __init__(self, observation, action):
        self.observation_space, self.show = OBSERVATIONS[observation]
        self.action_space = ACTIONS[action]
        self.wanted = None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.toss(), {}

    def step(self, action):
        reward = float(np.abs(action - self.wanted[self.tosses[2]]).max() < 0.01)
        self.time += 1
        return self.toss(), reward, self.time == STEPS, False, {}

    def toss(self):
        self.tosses = TOSSES[self.np_random.integers(8)]
        return self.show(self.tosses)


def reader_of_the_last_toss(name, env):
    """An SB3 agent that is blind to all inputs but one, and whose action depends on that one."""
    recurrent, nested = name == "RecurrentPPO", isinstance(env.observation_space, spaces.Dict)
    kind = ("MultiInput" if nested else "Mlp") + ("Lstm" if recurrent else "") + "Policy"
    algorithm = getattr(sb3, name, None) or getattr(sb3_contrib, name)
    settings = {"buffer_size": 1} if issubclass(algorithm, sb3.common.off_policy_algorithm.OffPolicyAlgorithm) else {}
    options = {"net_arch": [8], "lstm_hidden_size": 8} if recurrent else {"net_arch": [8]}
    model = algorithm(kind, env, policy_kwargs=options, seed=0, **settings)
    model.exploration_rate = 0.25
    n_inputs = spaces.flatdim(env.observation_space)
    while True:
        for key, weights in model.policy.named_parameters():
            weights.data.normal_(0, 0.7)
            if weights.ndim == 2 and weights.shape[1] == n_inputs + 2 * key.startswith("critic"):
                weights.data[:, : n_inputs - 1] = 0
            if "weight_hh" in key:  # no memory: nothing feeds back, and the forget gate stays shut
                weights.data.zero_()
            if "bias_hh" in key:
                weights.data[8:16] = -50
        env.wanted = [model.predict(env.show((0, 0, toss)), deterministic=True)[0] for toss in (0, 1)]
        if np.abs(env.wanted[0] - env.wanted[1]).max() > 0.1:
            return model


def as_outputs(space, action):
    return np.asarray(spaces.flatten(space, np.asarray(action, space.dtype)), float)


def from_zero(space):
    """SB3 counts actions from 0, whatever the space says."""
    return spaces.Discrete(space.n) if isinstance(space, spaces.Discrete) else space


def explain_from_log(agent, env, kind, **options):
    log = [env.show(tosses) for tosses in TOSSES]
    return sv.explain(agent, env, log[-1], kind=kind, states=log, **QUIET, **options)


def assert_last_toss_gets_all_credit(result, tails, heads, tolerance=1e-5):
    """Seeing heads moves the expected output from halfway between the two to `heads`."""
    expected = np.zeros_like(result.values)
    expected[-1] = (heads - tails) / 2
    np.testing.assert_allclose(result.values, expected, atol=tolerance)
    np.testing.assert_allclose(result.full_value, heads, atol=2 * tolerance)


def assert_last_toss_earns_half_the_return(agent, env):
    """Blind to the last toss, the agent is right half of the time."""
    result = sv.explain(agent, env, start="initial", n_states=1000, tolerance=0.06, **QUIET)
    expected = np.zeros_like(result.values)
    expected[-1] = STEPS / 2
    assert result.full_value == pytest.approx(STEPS)
    assert (result.stderr < 0.08).all()
    assert (np.abs(result.values - expected) <= 5 * result.stderr + 1e-9).all()


@pytest.mark.parametrize(("name", "observation", "action"), MATRIX)
def test_policy(name, observation, action):
    env = Coins(observation, action)
    result = explain_from_log(reader_of_the_last_toss(name, env), env, "policy")
    assert_last_toss_gets_all_credit(
        result, *(as_outputs(from_zero(env.action_space), wanted) for wanted in env.wanted)
    )


@pytest.mark.parametrize(("name", "action"), [pair for pair in PAIRS if pair[1] != "Discrete from -1"])
def test_stochastic_policy(name, action):
    env = Coins("Box", action)
    model = reader_of_the_last_toss(name, env)
    result = explain_from_log(model, env, "policy", deterministic=False)
    means = []
    for toss in (0, 1):
        same = np.float32([[0, 0, toss]] * 4000)
        taken = (model.policy if "DQN" in name else model).predict(same, deterministic=False)[0]
        means.append(np.mean([as_outputs(env.action_space, action) for action in taken], axis=0))
    if "DQN" in name:
        means = [0.75 * greedy + 0.25 / 3 for greedy in means]
    assert_last_toss_gets_all_credit(result, *means, tolerance=0.05 if action == "Box" else 0.02)


@pytest.mark.parametrize("name", [name for name in ALGORITHMS if name != "ARS"])
def test_value(name):
    env = Coins("Box", ALGORITHMS[name][0])
    model = reader_of_the_last_toss(name, env)
    network, both = model.policy, torch.tensor([[0.0, 0, 0], [0, 0, 1]])
    if name == "RecurrentPPO":
        values = network.predict_values(both, (torch.zeros(1, 2, 8),) * 2, torch.ones(2))
    elif "DQN" in name:
        values = (network.q_net(both) if name == "DQN" else network.quantile_net(both).mean(1)).max(1).values
    elif hasattr(network, "predict_values"):
        values = network.predict_values(both)
    else:
        q = network.critic(both, torch.tensor(network.scale_action(np.array(env.wanted))))
        values = q.mean((1, 2)) if name == "TQC" else torch.minimum(*q) if name in ("SAC", "CrossQ") else q[0]
    assert_last_toss_gets_all_credit(explain_from_log(model, env, "value"), *values.ravel().tolist(), tolerance=1e-4)


@pytest.mark.parametrize(("name", "observation", "action"), ONE_PER_PAIR)
def test_performance(name, observation, action):
    env = Coins(observation, action)
    model = reader_of_the_last_toss(name, env)
    assert_last_toss_earns_half_the_return(model, env)


@pytest.mark.parametrize("action", ACTIONS)
@pytest.mark.parametrize("observation", OBSERVATIONS)
def test_a_plain_function_in_every_space(observation, action):
    env = Coins(observation, action)
    env.action_space.seed(0)
    env.wanted = list(np.unique([env.action_space.sample() for _ in range(10)], axis=0)[[0, -1]])

    def agent(seen):
        last = spaces.flatten(env.observation_space, seen)[-1]
        return env.wanted[int(last)]

    result = explain_from_log(agent, env, "policy")
    assert_last_toss_gets_all_credit(result, *(as_outputs(env.action_space, wanted) for wanted in env.wanted))
    if observation == "nested":
        assert_last_toss_earns_half_the_return(agent, env)
