import shutil

import gymnasium as gym
import numpy as np
import pytest
import torch
from sb3_contrib.common.wrappers import TimeFeatureWrapper
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

import sverl_gym as sv
from sverl_gym.features import find_features, find_layout
from sverl_gym.loading.registry import successor
from tests.loading.zoo import agent_for, normalizer, zoo_folder

TIME = "sb3_contrib.common.wrappers.TimeFeatureWrapper"


def earned(agent, env):
    vec = DummyVecEnv([lambda: env]) if isinstance(env, gym.Env) else env
    vec.seed(0)
    return evaluate_policy(agent, vec, 2, warn=False)[0]


def pendulum():
    return gym.make("Pendulum-v1", g=4.0)


def full_stack():
    return VecFrameStack(normalizer(TimeFeatureWrapper(gym.wrappers.TimeLimit(pendulum(), 30))), 3)


@pytest.fixture
def folder(tmp_path):
    wrappers = [{"gym.wrappers.time_limit.TimeLimit": {"max_episode_steps": 30}}, "utils.wrappers.TimeFeatureWrapper"]
    config = {"env_wrapper": wrappers, "frame_stack": 3, "normalize": "dict(norm_obs=True)"}
    config["policy_kwargs"] = {"activation_fn": torch.nn.Tanh, "scale": np.float64(2), "sizes": (4, 4)}
    return zoo_folder(tmp_path, full_stack(), "Pendulum-v1", {"env_kwargs": {"g": 4.0}}, **config)


@pytest.fixture
def expected():
    env = full_stack()
    env.venv.norm_reward = False
    return earned(agent_for(env), env)


@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")
@pytest.mark.parametrize("part", [".", "Pendulum-v1", "Pendulum-v1.zip", "best_model.zip"])
def test_a_folder_earns_what_the_env_of_training_pays(part, folder, expected):
    shutil.copy(folder / "Pendulum-v1.zip", folder / "best_model.zip")
    agent, env = sv.load(folder / part)
    assert earned(agent, env) == expected
    assert [type(layer) for layer in (env, env.venv, env.venv.venv)] == [VecFrameStack, VecNormalize, DummyVecEnv]


def test_the_hubs_layout(folder, expected, tmp_path):
    hub = (folder / "Pendulum-v1").rename(tmp_path / "hub")
    (hub / "vecnormalize.pkl").rename(hub / "vec_normalize.pkl")
    (folder / "Pendulum-v1.zip").rename(hub / "ppo-Pendulum-v1.zip")
    (hub / "train_eval_metrics.zip").touch()
    assert earned(*sv.load(hub)) == expected


@pytest.mark.parametrize(
    "make",
    [
        lambda: "Pendulum-v1",
        lambda: pendulum,
        pendulum,
        lambda: TimeFeatureWrapper(gym.wrappers.TimeLimit(pendulum(), 30)),
        lambda: full_stack().venv.venv,
    ],
)
def test_a_given_env_gets_what_it_lacks(make, folder, expected):
    assert earned(*sv.load(folder, make())) == expected


def test_a_given_env_keeps_its_space_and_a_whole_stack_stays_as_it_is(tmp_path):
    folder, given = zoo_folder(tmp_path, TimeFeatureWrapper(pendulum()), "Pendulum-v1", env_wrapper=TIME), pendulum()
    _, env = sv.load(folder, given)
    assert given.observation_space.shape == (3,)
    assert find_features(env, find_layout(env)).names[-2:] == ("angular_velocity", "time_left")
    stack = full_stack()
    assert sv.load(zoo_folder(tmp_path / "b", stack, "Pendulum-v1", normalize=True, frame_stack=3), stack)[1] is stack


def test_arguments_come_from_the_config_then_the_command_line_then_the_caller(tmp_path):
    config = {"env_kwargs": {"g": 1.0, "render_mode": "human"}}
    first = zoo_folder(tmp_path / "a", pendulum(), "Pendulum-v1", **config)
    second = zoo_folder(tmp_path / "b", pendulum(), "Pendulum-v1", {"env_kwargs": {"g": 2.0}}, **config)
    envs = [sv.load(first)[1], sv.load(second)[1], sv.load(second, env_kwargs={"g": 3.0})[1]]
    assert [(env.unwrapped.g, env.render_mode) for env in envs] == [(1, None), (2, None), (3, None)]


def test_frames_can_be_stacked_beneath_the_statistics(tmp_path):
    env = VecNormalize(VecFrameStack(DummyVecEnv([pendulum]), 2), training=False, norm_reward=False)
    env.obs_rms.mean[:] = np.arange(6)
    listed = [f"stable_baselines3.common.vec_env.{name}" for name in ("VecMonitor", "VecFrameStack")]
    config = {"normalize": True, "vec_env_wrapper": [listed[0], {listed[1]: {"n_stack": 2}}], "env_kwargs": {"g": 4.0}}
    assert earned(*sv.load(zoo_folder(tmp_path, env, "Pendulum-v1", **config))) == earned(agent_for(env), env)


def test_a_lone_model_takes_the_statistics_beside_it_and_ignores_other_programs_settings(tmp_path):
    env = normalizer(pendulum())
    agent_for(env).save(tmp_path / "model")
    env.save(tmp_path / "vecnormalize.pkl")
    (tmp_path / "args.yml").write_text("epochs: 3")
    assert sv.load(tmp_path, "Pendulum-v1")[1].obs_rms.var.tolist() == [4, 4, 4]
    with pytest.warns(UserWarning, match="lies beside it"):
        assert isinstance(sv.load(tmp_path / "model.zip", "Pendulum-v1")[1], VecNormalize)
    shutil.copy(tmp_path / "model.zip", tmp_path / "other.zip")
    assert isinstance(sv.load(tmp_path / "model.zip", "Pendulum-v1")[1], gym.Env)
    with pytest.raises(sv.InputError, match=r"several models.*other\.zip"):
        sv.load(tmp_path, "Pendulum-v1")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("Pendulum-v0", "Pendulum-v1"),
        ("Hopper-v2", "Hopper-v4"),
        ("Pusher-v2", "Pusher-v5"),
        ("CartPole-v0", "CartPole-v0"),
        ("CartPole-v9", "CartPole-v9"),
    ],
)
def test_the_nearest_successor(old, new):
    assert successor(old) == new


@pytest.mark.filterwarnings("ignore:.*out of date")
@pytest.mark.parametrize("evidence", ["statistics", "last observation", "live"])
@pytest.mark.parametrize(("robot", "kwargs"), [("Ant", {"use_contact_forces": True}), ("Humanoid", {})])
def test_contacts_that_were_silent_in_training_stay_silent(robot, kwargs, evidence, tmp_path):
    pytest.importorskip("mujoco")
    env = gym.make(f"{robot}-v4", **kwargs)
    names = find_features(env, find_layout(env)).names
    silent = np.array(["contact" in name for name in names]) & (evidence != "live")
    if evidence == "statistics":
        env = normalizer(env, mean=np.where(silent, 0, 0.1), var=np.where(silent, 1e-8, 1))
    model = agent_for(env)
    model._last_obs = np.where(silent, 0.0, 1.0)[None]
    with pytest.warns(UserWarning) as told:
        _, env = sv.load(zoo_folder(tmp_path, env, f"{robot}-v3", model=model, normalize=evidence == "statistics"))
    assert f"nearest successor, {robot}-v4" in str(told[0].message)
    assert any("84 of" in str(warning.message) for warning in told) == silent.any()
    env = env if isinstance(env, gym.Env) else env.envs[0]
    env.reset(seed=0)
    seen = np.array([env.step(np.zeros(env.action_space.shape))[0] for _ in range(20)])
    assert seen[:, -84:].any() != silent.any() and seen[:, :20].all()
    assert find_features(env, find_layout(env)).names == names


def test_only_a_retired_envs_constant_readings_are_held(tmp_path):
    env = normalizer(pendulum(), mean=0, var=1)
    env.obs_rms.count = 1e-4
    env.obs_rms.update(np.random.default_rng(0).normal([0, 0.7, 0], [1, 0, 1], (5000, 3)))
    with pytest.warns(UserWarning) as told:
        _, old = sv.load(zoo_folder(tmp_path, env, "Pendulum-v0", normalize=True))
    _, new = sv.load(zoo_folder(tmp_path, env, "Pendulum-v1", normalize=True))
    held, live = (loaded.envs[0].reset(seed=0)[0] for loaded in (old, new))
    assert "1 of Pendulum-v0's 3 readings" in str(told[-1].message)
    assert held == pytest.approx([live[0], 0.7, live[2]]) and live[1] != pytest.approx(0.7)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("env_kwargs: {g: !!python/object/apply:os.mkdir [ran]}", "would run code"),
        ("env_wrapper: !!python/object/apply:os.mkdir [ran]", "would run code"),
        ("env_wrapper: {os.mkdir: {path: ran}}", "not a subclass"),
        ("normalize: __import__('os').mkdir('ran')", "vecnormalize.pkl is missing"),
        ("env_wrapper: absent.wrappers.Mine", "Install the package absent"),
        (f"env_wrapper: {{{TIME}: {{speed: 2}}}}", "could not be made.*speed"),
        (f"env_wrapper: [{{{TIME}: null, test_mode: true}}]", "indentation"),
        (f"env_wrapper: {TIME}", "do not match"),
        ("vec_env_wrapper: mine.VecNoise", "VecNoise, which is not known"),
        ("frame_stack: four", "frame_stack is 'four'"),
        ("a: [", "cannot be read as YAML.*line 1"),
        ("", "keys and their values"),
    ],
)
def test_faults_are_named_and_no_code_runs(text, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = zoo_folder(tmp_path, pendulum(), "Pendulum-v1")
    (folder / "Pendulum-v1" / "config.yml").write_text(text)
    with pytest.raises(sv.InputError, match=message):
        sv.load(folder)
    assert not (tmp_path / "ran").exists()


def test_a_folder_of_runs_lists_them_and_missing_parts_are_named(tmp_path):
    folder = zoo_folder(tmp_path, pendulum(), "Pendulum-v1", {"gym_packages": ["absent_envs"]})
    with pytest.raises(sv.InputError, match=r"Name one of the folders .*Pendulum-v1_1"):
        sv.load(tmp_path)
    with pytest.raises(sv.InputError, match="gym_packages lists absent_envs"):
        sv.load(folder)
    (folder / "Pendulum-v1" / "config.yml").unlink()
    with pytest.raises(sv.InputError, match=r"config\.yml is missing"):
        sv.load(folder)
