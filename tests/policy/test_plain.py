import pickle
import random
from collections import defaultdict
from types import SimpleNamespace

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from sverl_gym.errors import InputError
from sverl_gym.features import Actions, Layout, find_layout
from sverl_gym.policy import make_policy
from sverl_gym.randomness import global_state

VECTOR = Layout(spaces.Box(-1, 1, (5,)))
ROWS = VECTOR.random_rows(40, np.random.default_rng(0))
SIGNS = (ROWS[:, 2] > 0).astype(int)
TWO = spaces.Discrete(2)
MODULE_GENERATOR = np.random.default_rng(0)


def read(agent, space=TWO, layout=VECTOR, **options):
    return make_policy(agent, layout, Actions(space), **options)


def act(policy, rows=ROWS, seed=0, **options):
    return policy.act(rows, np.random.default_rng(seed), **options)[0]


def predicting(function):
    return SimpleNamespace(predict=lambda observation, state=None, deterministic=False: (function(observation), state))


@pytest.mark.parametrize(
    "agent",
    [
        lambda o: o[2] > 0,
        lambda o: np.array([float(o[2] > 0)]),
        lambda o: torch.tensor(o)[2].gt(0).long(),
        predicting(lambda o: o[..., 2] > 0),
        predicting(lambda o: o[:, 2] > 0),
        predicting(lambda o: o[2] > 0),
        predicting(lambda o: [o[0][2] > 0]),
        SimpleNamespace(predict=lambda o: o[:, 2] > 0),
        SimpleNamespace(action_probs=lambda o: np.eye(2)[(o[:, 2] > 0).astype(int)]),
    ],
)
def test_every_form_of_one_rule_gives_the_same_policy(agent):
    policy = pickle.loads(cloudpickle.dumps(read(agent)))
    np.testing.assert_array_equal(act(policy, ROWS[:5]), SIGNS[:5])
    np.testing.assert_array_equal(policy.outputs(ROWS), np.eye(2)[SIGNS])
    assert not policy.varies(ROWS) and not policy.has_value


@pytest.mark.parametrize(
    ("space", "action", "outputs"),
    [
        (spaces.Discrete(3, start=-1), -1, [1, 0, 0]),
        (spaces.MultiDiscrete([2, 3], start=[5, 0]), [6, 0], [0, 1, 1, 0, 0]),
        (spaces.MultiBinary(3), [1, 0, 1], [1, 0, 1]),
        (spaces.Box(-2, 2, (2, 1)), [[0.5], [-2]], [0.5, -2]),
    ],
)
def test_actions_and_outputs_in_each_space(space, action, outputs):
    agents = [lambda o: action]
    if not isinstance(space, spaces.Box):
        agents.append(SimpleNamespace(action_probs=lambda o: [outputs] * len(o)))
    for policy in (read(agent, space) for agent in agents):
        assert policy.outputs(ROWS).tolist() == [outputs] * 40
        assert act(policy).tolist() == [action] * 40 and space.contains(act(policy)[0])


def test_an_agent_that_reuses_or_overwrites_arrays_is_read_rightly():
    buffer, rows = np.zeros(1), ROWS.copy()

    def agent(observation):
        buffer[0], observation[:] = observation[0], 0
        return buffer

    np.testing.assert_array_equal(read(agent, spaces.Box(-1, 1, (1,))).outputs(rows), ROWS[:, :1])
    np.testing.assert_array_equal(rows, ROWS)


def draws_from_its_module(observation):
    return MODULE_GENERATOR.random() < 0.5


def closing_over(source):
    return lambda o: source.sample() if isinstance(source, spaces.Space) else source.random() < 0.5


@pytest.mark.parametrize(
    "agent",
    [
        draws_from_its_module,
        closing_over(np.random.default_rng()),
        closing_over(random.Random()),
        closing_over(spaces.Discrete(2)),
        closing_over(np.random),
        closing_over(random),
        lambda o: torch.rand(()) < 0.5,
    ],
)
def test_secret_randomness_is_found_and_follows_the_seed_alone(agent):
    before = global_state(), MODULE_GENERATOR.bit_generator.state, torch.get_rng_state().tolist()
    policy = read(agent)
    first = act(policy)
    assert policy.opaque and policy.varies(ROWS[:1])
    assert (act(policy, seed=1) != first).any()
    np.testing.assert_array_equal(act(policy), first)
    np.testing.assert_array_equal(act(pickle.loads(cloudpickle.dumps(policy))), first)
    assert before == (global_state(), MODULE_GENERATOR.bit_generator.state, torch.get_rng_state().tolist())


def test_rare_exploration_is_found():
    assert read(lambda o: random.random() < 0.01).varies(ROWS)


def test_predict_gets_the_deterministic_flag_and_the_masks():
    flag = SimpleNamespace(predict=lambda o, deterministic: (np.full(len(o), deterministic), None))
    assert act(read(flag)).all() and not act(read(flag, deterministic=False)).any()
    last_legal = SimpleNamespace(predict=lambda o, action_masks: (2 - action_masks[:, ::-1].argmax(axis=1), None))
    assert (act(read(last_legal, spaces.Discrete(3)), legal=np.tile([True, True, False], (40, 1))) == 1).all()


def test_illegal_actions_are_removed_and_the_rest_renormalised():
    policy = read(SimpleNamespace(action_probs=lambda o: [[0.6, 0.3, 0.1, 0, 0]] * len(o)), spaces.Discrete(5))
    outputs = policy.outputs(ROWS[:2], np.array([[0, 1, 1, 1, 0], [0, 0, 0, 1, 1]]))
    np.testing.assert_allclose(outputs, [[0, 0.75, 0.25, 0, 0], [0, 0, 0, 0.5, 0.5]])


def test_a_torch_module_is_read_in_evaluation_mode_and_left_in_training_mode():
    class Agent(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Sequential(torch.nn.Linear(5, 2), torch.nn.Dropout())

        def q_values(self, observations):
            return self.net(torch.as_tensor(observations))

        def action_probs(self, observations):
            return self.q_values(observations).softmax(-1)

        def value(self, observations):
            return self.q_values(observations)[:, :1]

    agent = Agent()
    policy, q = read(agent), agent.net[0](torch.tensor(ROWS)).detach()
    np.testing.assert_allclose(policy.outputs(ROWS), q.softmax(-1), atol=1e-6)
    np.testing.assert_allclose(policy.q_values(ROWS), q, atol=1e-6)
    np.testing.assert_allclose(policy.value(ROWS), q[:, 0], atol=1e-6)
    assert agent.training


def test_a_function_around_a_model_and_its_normaliser_can_go_to_workers():
    from stable_baselines3 import DQN
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    env = VecNormalize(make_vec_env("CartPole-v1"))
    model, rows = DQN("MlpPolicy", env, seed=0), ROWS[:, :4]
    policy = read(
        lambda o: model.predict(env.normalize_obs(o), deterministic=True)[0], layout=Layout(env.observation_space)
    )
    packed = cloudpickle.dumps(policy)
    assert len(packed) < 500_000  # the replay buffer alone takes 50 MB
    np.testing.assert_array_equal(act(pickle.loads(packed), rows), model.predict(rows, deterministic=True)[0])


def test_an_agent_that_cannot_be_pickled_still_works_in_this_process():
    running = (step for step in range(3))
    policy = read(lambda o: o[2] > 0 or running.gi_running)
    assert not policy.portable and (act(policy) == SIGNS).all()
    with pytest.raises(InputError, match="n_jobs=1"):
        cloudpickle.dumps(policy)


def test_tables_of_every_form():
    layout = find_layout(gym.make("FrozenLake-v1"))
    rows, choices = layout.encode_many(range(16)), np.random.default_rng(0).integers(4, size=16)
    probs = np.eye(4)[choices]
    by_parts = {divmod(state, 4): choice for state, choice in enumerate(choices)}
    tables = [choices, choices.tolist(), choices.reshape(4, 4), probs, probs.reshape(4, 4, 4), torch.tensor(probs)]
    for table in [*tables, dict(enumerate(choices)), dict(enumerate(probs)), by_parts]:
        policy = read(table, spaces.Discrete(4), layout)
        assert not policy.opaque and (policy.outputs(rows) == probs).all() and (act(policy, rows) == choices).all()


def test_a_table_keyed_by_flattened_boards_may_hold_probabilities_of_switches():
    layout = Layout(spaces.Box(-1, 1, (2, 2), np.int8))
    policy = read({(0, 1, -1, 0): [0.2, 1], (0, 0, 0, 0): [0, 0]}, spaces.MultiBinary(2), layout)
    assert policy.outputs(layout.encode_many([[[0, 0], [0, 0]], [[0, 1], [-1, 0]]])).tolist() == [[0, 0], [0.2, 1]]


def test_states_missing_from_a_table_are_an_error_only_when_reached():
    layout = Layout(spaces.Discrete(3, start=1))
    for table in ({1: 1, 2: 0}, [[0, 1], [1, 0], [0, 0]], [1, 0, np.nan]):
        policy = read(table, layout=layout)
        assert act(policy, layout.encode_many([1, 2])).tolist() == [1, 0]
        with pytest.raises(InputError, match="no entry for the observation 3"):
            act(policy, layout.encode_many([3]))
    table = defaultdict(lambda: [0.5, 0.5], {1: [0, 1]})
    assert read(table, layout=layout).outputs(layout.encode_many([3])).tolist() == [[0.5, 0.5]]
    assert list(table) == [1]


@pytest.mark.parametrize(
    ("table", "message"),
    [([0, 1], r"needs \(3,\)"), ([0, 1, 2], "not in Discrete"), ([[3, -1]] * 3, "Q-values"), ({"a": 0}, "as keys")],
)
def test_bad_tables_are_refused_at_once(table, message):
    with pytest.raises(InputError, match=message):
        read(table, layout=Layout(spaces.Discrete(3)))


@pytest.mark.parametrize(
    ("agent", "space", "message"),
    [
        (lambda o: 2, TWO, r"action 2 is not in Discrete\(2\)"),
        (lambda o: 0.5, TWO, "not in Discrete"),
        (lambda o: [0.5, 0.5], TWO, "one action of Discrete"),
        (lambda o: None, TWO, "it gave None"),
        (lambda o: (0, None), TWO, "keep the action"),
        (lambda o: o[7], TWO, "raised IndexError"),
        (lambda o: [np.nan], spaces.Box(-1, 1, (1,)), "NaN"),
        (predicting(lambda o: np.full(np.shape(o)[:-1], 5)), TWO, "action 5"),
        (SimpleNamespace(action_probs=lambda o: [[0.5, 0.4]] * len(o)), TWO, r"\[0.5 0.4\] do not sum to 1"),
        (SimpleNamespace(action_probs=lambda o: [[1.5, -0.5]] * len(o)), TWO, "softmax"),
        (SimpleNamespace(action_probs=lambda o: np.full((2, len(o)), 0.5)), TWO, r"shape \(2, 40\)"),
        (torch.nn.Linear(5, 2), TWO, "bare torch module"),
        (np.zeros(5), TWO, "whole numbers"),
        ("model.zip", TWO, "Load it first"),
        (None, TWO, "must be an SB3 model"),
    ],
)
def test_bad_agents_are_refused_with_what_arrived(agent, space, message):
    with pytest.raises(InputError, match=message):
        act(read(agent, space))
