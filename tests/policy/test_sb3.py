import subprocess
import sys

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sverl_gym.errors import InputError
from sverl_gym.features import Actions, Layout
from sverl_gym.policy import make_policy
from sverl_gym.policy.numpy_heads import NumpyHeads
from sverl_gym.randomness import global_state

VECTOR = spaces.Box(-2, 2, (3,))
BOX = spaces.Box(np.float32([-2, 0]), np.float32([1, 3]))
CHOICE, FACTORS, SWITCHES = spaces.Discrete(3), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)
IMAGE = spaces.Box(0, 255, (36, 40, 3), np.uint8)
SDE = {"use_sde": True}
AGENTS = [
    *((name, space, {}) for name in ("PPO", "RecurrentPPO") for space in (CHOICE, BOX, FACTORS, SWITCHES)),
    *(("MaskablePPO", space, {}) for space in (CHOICE, FACTORS, SWITCHES)),
    *((name, CHOICE, {}) for name in ("A2C", "DQN", "QRDQN", "ARS")),
    *((name, BOX, {}) for name in ("TRPO", "SAC", "TQC", "CrossQ", "TD3", "DDPG", "ARS")),
    *((name, BOX, SDE) for name in ("A2C", "SAC", "TQC", "CrossQ")),
    ("PPO", BOX, {**SDE, "squash_output": True, "full_std": False, "use_expln": True}),
    ("ARS", BOX, {"squash_output": False}),
    *(("PPO", CHOICE, {"activation_fn": fn}) for fn in (torch.nn.ELU, torch.nn.LeakyReLU)),
]


def label(value):
    return value if isinstance(value, str) else "-".join(value) if isinstance(value, dict) else type(value).__name__


def build(name, action_space, options=(), observation_space=VECTOR, policy=None):
    """An untrained agent whose weights and statistics are large enough to matter."""
    env = gym.Env()
    env.observation_space, env.action_space = observation_space, action_space
    options = {"net_arch": [8], **dict(options)}
    settings = {"use_sde": True} if options.pop("use_sde", False) else {}
    settings |= {"buffer_size": 1} if name in ("DQN", "QRDQN", "SAC", "TQC", "CrossQ", "TD3", "DDPG") else {}
    options |= {"lstm_hidden_size": 4, "n_lstm_layers": 2} if name == "RecurrentPPO" else {}
    algorithm = getattr(sb3, name, None) or getattr(sb3_contrib, name)
    policy = policy or ("MlpLstmPolicy" if name == "RecurrentPPO" else "MlpPolicy")
    model = algorithm(policy, env, policy_kwargs=options, seed=0, device="cpu", **settings)
    for key, tensor in model.policy.state_dict().items():
        if tensor.is_floating_point():
            spread = min(0.5, 2 / tensor[0].numel() ** 0.5) if tensor.ndim else 0.5
            tensor.uniform_(0.5, 2) if key.endswith("ra_var") else tensor.normal_(0, spread)
    return model


def read(model, observation_space=VECTOR, count=50, **options):
    layout = Layout(observation_space)
    actions = Actions(model.action_space)
    return make_policy(model, layout, actions, **options), layout.random_rows(count, np.random.default_rng(5))


def act(policy, rows, **options):
    return policy.act(rows, np.random.default_rng(0), **options)[0]


def as_outputs(space, taken):
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        return taken.astype(float)
    return np.array([spaces.flatten(space, action) for action in taken], float)


@pytest.mark.parametrize("hooked", [False, True], ids=["standard", "custom"])
@pytest.mark.parametrize(("name", "space", "options"), AGENTS, ids=label)
def test_both_routes_act_as_predict_does(name, space, options, hooked):
    model = build(name, space, options)
    if hooked:
        model.policy.register_forward_hook(lambda *_: None)
    policy, rows = read(model)
    expected = model.predict(rows, deterministic=True)[0]

    assert not policy.opaque
    assert isinstance(policy.actor.__self__.heads, NumpyHeads) == (not hooked and name != "RecurrentPPO")
    assert act(policy, rows).dtype == space.dtype
    np.testing.assert_allclose(act(policy, rows), expected, atol=1e-5)
    np.testing.assert_allclose(policy.outputs(rows), as_outputs(space, expected), atol=1e-5)


@pytest.mark.parametrize(("name", "space", "options"), [a for a in AGENTS if "DQN" not in a[0]], ids=label)
def test_stochastic_actions_are_distributed_as_predicts(name, space, options):
    model, count = build(name, space, options), 4000
    policy, rows = read(model, deterministic=False)
    same = rows[:1].repeat(count, axis=0)
    if model.use_sde:
        model.policy.reset_noise(count)
    theirs = as_outputs(space, model.predict(same, deterministic=False)[0])
    ours = as_outputs(space, act(policy, same))

    error = 4.5 * theirs.std(axis=0) / np.sqrt(count) + 1e-3
    assert (np.abs(policy.outputs(rows[:1])[0] - theirs.mean(axis=0)) < error).all()
    assert (np.abs(ours.mean(axis=0) - theirs.mean(axis=0)) < error * np.sqrt(2)).all()
    np.testing.assert_allclose(ours.std(axis=0), theirs.std(axis=0), atol=0.05)


@pytest.mark.parametrize("name", ["DQN", "QRDQN"])
def test_each_row_tosses_its_own_epsilon_coin(name):
    model = build(name, CHOICE)
    model.exploration_rate = 0.3
    policy, rows = read(model, deterministic=False)
    expected = 0.1 + 0.7 * np.eye(3)[model.predict(rows[0], deterministic=True)[0]]
    np.testing.assert_allclose(policy.outputs(rows[:1])[0], expected)
    np.testing.assert_allclose(np.bincount(act(policy, rows[:1].repeat(4000, axis=0))) / 4000, expected, atol=0.03)
    assert read(model.policy, deterministic=False)[0].outputs(rows).max(axis=1).min() == 1


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("name", ["SAC", "CrossQ", "TQC", "TD3", "DDPG"])
def test_critics_take_actions_in_the_envs_units(name, hooked):
    model = build(name, BOX)
    if hooked:
        model.policy.register_forward_hook(lambda *_: None)
    policy, rows = read(model)
    own = model.predict(rows, deterministic=True)[0]

    def q(actions):
        estimates = model.critic(torch.tensor(rows), torch.tensor(model.policy.scale_action(actions)))
        if name == "TQC":
            return estimates.mean(dim=(1, 2)).detach()
        return torch.cat(estimates[:1] if name == "TD3" else estimates, dim=1).min(dim=1).values.detach()

    np.testing.assert_allclose(policy.value(rows), q(own), atol=1e-4)
    np.testing.assert_allclose(policy.q_values(rows)[:, 0], q(own), atol=1e-4)
    np.testing.assert_allclose(policy.q_values(rows, actions=own[::-1])[:, 0], q(own[::-1]), atol=1e-4)


def test_values_of_discrete_agents():
    ppo, dqn, qrdqn = (build(name, CHOICE) for name in ("PPO", "DQN", "QRDQN"))
    policy, rows = read(ppo)
    observations = torch.tensor(rows)
    assert not policy.has_q and not read(build("ARS", CHOICE))[0].has_value
    np.testing.assert_allclose(policy.value(rows), ppo.policy.predict_values(observations).detach()[:, 0], atol=1e-5)
    for model, q in [(dqn, dqn.q_net(observations)), (qrdqn, qrdqn.quantile_net(observations).mean(dim=1))]:
        policy, q = read(model)[0], q.detach().numpy()
        np.testing.assert_allclose(policy.q_values(rows), q, atol=1e-5)
        np.testing.assert_allclose(policy.value(rows), q.max(axis=1), atol=1e-5)
        np.testing.assert_allclose(policy.value(rows, np.tile([False, True, False], (50, 1))), q[:, 1], atol=1e-5)


@pytest.mark.parametrize(("space", "width"), [(CHOICE, 3), (FACTORS, 5), (SWITCHES, 4)])
def test_maskable_ppo_uses_each_rows_own_mask(space, width):
    model = build("MaskablePPO", space)
    policy, rows = read(model)
    legal = np.random.default_rng(0).random((50, width)) < 0.5
    legal[:, [0, -1]] = True
    expected = model.predict(rows, action_masks=legal, deterministic=True)[0]
    np.testing.assert_array_equal(act(policy, rows, legal=legal), expected)
    assert (expected != act(policy, rows)).any()


@pytest.mark.parametrize(
    "options", [{}, {"shared_lstm": True, "enable_critic_lstm": False}, {"enable_critic_lstm": False}]
)
def test_each_row_carries_its_own_memory(options):
    from sb3_contrib.common.recurrent.type_aliases import RNNStates

    network = build("RecurrentPPO", BOX, options).policy
    policy, rows = read(network, count=12)
    blank = (torch.zeros(2, 3, 4),) * 2
    memory, states = None, RNNStates(blank, blank)
    for step in rows.reshape(4, 3, 3):
        with torch.no_grad():
            actions, values, _, states = network(torch.tensor(step), states, torch.zeros(3), deterministic=True)
        np.testing.assert_allclose(policy.value(step, memory=memory), values[:, 0], atol=1e-5)
        taken, memory = policy.act(step, np.random.default_rng(0), memory=memory)
        np.testing.assert_allclose(taken, actions.numpy().clip(BOX.low, BOX.high), atol=1e-5)
    assert memory.shape == (3, policy.memory_size)


@pytest.mark.parametrize(
    ("kind", "space"),
    [
        ("MlpPolicy", spaces.Discrete(5)),
        ("MlpPolicy", spaces.MultiDiscrete([3, 4])),
        ("MlpPolicy", spaces.MultiBinary(4)),
        ("MlpPolicy", spaces.Box(-1, 1, (2, 3), np.float64)),
        ("MultiInputPolicy", spaces.Dict(z=spaces.Discrete(3), a=VECTOR)),
        ("MultiInputPolicy", spaces.Dict(z=IMAGE, a=VECTOR)),
        ("CnnPolicy", IMAGE),
    ],
)
def test_observations_of_every_kind_reach_the_network_as_in_predict(kind, space):
    model = build("PPO", BOX, observation_space=space, policy=kind)
    policy, rows = read(model, space, count=600)
    expected = model.predict(Layout(space).decode_batch(rows), deterministic=True)[0]
    assert isinstance(policy.actor.__self__.heads, NumpyHeads) != Layout(space).columns.pixel.any()
    np.testing.assert_allclose(policy.outputs(rows), expected, atol=1e-4)


def test_a_discrete_spaces_start_is_not_added_as_sb3_never_adds_it():
    model = build("PPO", spaces.Discrete(3, start=-1))
    policy, rows = read(model)
    np.testing.assert_array_equal(act(policy, rows), model.predict(rows, deterministic=True)[0])


def test_an_override_is_obeyed_even_where_probes_would_miss_it():
    class Guarded(ActorCriticPolicy):
        def _predict(self, observation, deterministic=False):
            return torch.where(observation[:, 0] > 10, 2, super()._predict(observation, deterministic) % 2)

    policy, rows = read(build("PPO", CHOICE, policy=Guarded))
    assert policy.opaque and policy.has_value
    assert (act(policy, rows + 20) == 2).all() and (act(policy, rows) < 2).all()


def test_the_callers_agent_and_the_global_generators_are_untouched():
    model = build("CrossQ", BOX)
    model.policy.set_training_mode(True)
    model.policy.register_forward_hook(lambda *_: None)
    weights = {key: tensor.clone() for key, tensor in model.policy.state_dict().items()}
    generators = global_state(), torch.get_rng_state()
    policy, rows = read(model, deterministic=False)
    act(policy, rows), policy.value(rows)

    assert all(module.training for module in model.policy.modules())
    assert all(torch.equal(weights[key], tensor) for key, tensor in model.policy.state_dict().items())
    assert global_state() == generators[0] and torch.equal(torch.get_rng_state(), generators[1])


def test_a_worker_runs_a_standard_agent_without_torch(tmp_path):
    policy, rows = read(build("SAC", BOX, SDE), deterministic=False)
    (tmp_path / "policy").write_bytes(cloudpickle.dumps((policy, rows, act(policy, rows))))
    script = (
        "import pickle, sys, numpy; policy, rows, expected = pickle.load(open('policy', 'rb'));"
        "assert (policy.act(rows, numpy.random.default_rng(0))[0] == expected).all(); policy.value(rows);"
        "assert not {'torch', 'stable_baselines3', 'scipy.stats', 'pandas'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    ("observations", "actions", "message"),
    [
        (spaces.Box(-2, 2, (4,)), BOX, r"observations.*\(3,\).*\(4,\)"),
        (spaces.Box(-np.inf, np.inf, (3,)), BOX, "other bounds"),
        (VECTOR, spaces.Box(-1, 1, (2,)), "with actions"),
        (VECTOR, CHOICE, "with actions"),
    ],
)
def test_another_envs_spaces_are_refused(observations, actions, message):
    with pytest.raises(InputError, match=message):
        make_policy(build("PPO", BOX), Layout(observations), Actions(actions))


def test_whole_numbers_must_match_in_range_but_not_in_type():
    model = build("PPO", FACTORS)
    assert make_policy(model, Layout(VECTOR), Actions(spaces.MultiDiscrete([2, 3], np.int32))).actions.n_outputs == 5
    for other in (spaces.MultiDiscrete([3, 2]), SWITCHES, BOX):
        with pytest.raises(InputError, match="with actions"):
            make_policy(model, Layout(VECTOR), Actions(other))


def test_nan_is_refused_where_dqn_would_quietly_take_action_zero():
    model = build("DQN", CHOICE)
    policy, rows = read(model)
    with pytest.raises(InputError, match="NaN at the observation"):
        act(policy, rows * np.nan)
    next(model.q_net.parameters()).data[0, 0] = np.nan
    with pytest.raises(InputError, match="weights hold NaN"):
        read(model)


@pytest.mark.parametrize(
    ("name", "normalized", "expected"),
    [("A2C", True, True), ("A2C", False, False), ("SAC", True, True), ("SAC", False, None)],
)
def test_a_saved_model_shows_whether_it_was_trained_under_vecnormalize(name, normalized, expected, tmp_path):
    env = DummyVecEnv([lambda: gym.make("Hopper-v5")])
    options = {"buffer_size": 20} if name == "SAC" else {}
    algorithm = getattr(sb3, name)
    model = algorithm("MlpPolicy", VecNormalize(env) if normalized else env, policy_kwargs={"net_arch": []}, **options)
    model.learn(5).save(tmp_path / "model")
    assert read(algorithm.load(tmp_path / "model"), env.observation_space)[0].expects_normalization is expected
