import base64
import io
import json
import pickle
import sys
import types
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sverl_agents import cartpole_ppo
from sverl_agents.cartpole import MODEL_FILE
from sverl_agents.train_cartpole import episode_return, save, train
from sverl_gym.errors import InputError
from sverl_gym.loading import load
from sverl_gym.loading.models import ALGORITHMS
from sverl_gym.randomness import global_state

pytestmark = pytest.mark.filterwarnings("error", "ignore::ResourceWarning")


def generators():
    return global_state(), torch.get_rng_state().tolist()


def rewritten(tmp_path, **pickles):
    """The shipped agent's file, with some of its settings replaced by these pickles."""
    with zipfile.ZipFile(MODEL_FILE) as source, zipfile.ZipFile(tmp_path / "old.zip", "w") as target:
        settings = json.loads(source.read("data"))
        for key, data in pickles.items():
            settings[key] = {":type:": "<class 'gym.spaces'>", ":serialized:": base64.b64encode(data).decode()}
        for name in source.namelist():
            target.writestr(name, json.dumps(settings) if name == "data" else source.read(name))
    return tmp_path / "old.zip"


@pytest.fixture
def gym_era(monkeypatch):
    """Pickles `wrap(space)`, where the space is of a class of the package `gym`, which is gone again afterwards."""

    def dumps(name, wrap=lambda space: space, **state):
        with monkeypatch.context() as patch:
            module = types.ModuleType("gym")
            patch.setitem(sys.modules, "gym", module)
            setattr(module, name, type(name, (), {"__module__": "gym"}))
            space = getattr(module, name)()
            vars(space).update(state, _np_random=np.random.RandomState(0))
            return pickle.dumps(wrap(space))

    return dumps


def unbounded(size, dtype="float32"):
    return {"low": np.full(size, -np.inf, dtype), "high": np.full(size, np.inf, dtype), "dtype": np.dtype(dtype)}


@pytest.mark.parametrize("name", ALGORITHMS.values())
def test_the_file_tells_its_algorithm(name, tmp_path):
    env_id = "CartPole-v1" if name in ("DQN", "QRDQN", "MaskablePPO") else "Pendulum-v1"
    algorithm = getattr(sb3, name, None) or getattr(sb3_contrib, name)
    kind = "MlpLstmPolicy" if name == "RecurrentPPO" else "MlpPolicy"
    original = algorithm(kind, gym.make(env_id), policy_kwargs={"net_arch": [4]}, seed=3)
    original.save(tmp_path / "model")
    before = generators()

    model, env = load(tmp_path / "model", env_id)
    assert generators() == before
    assert type(model) is algorithm and getattr(model, "buffer_size", 1) == 1
    observation = env.reset(seed=0)[0]
    assert model.predict(observation, deterministic=True)[0] == original.predict(observation, deterministic=True)[0]


def test_a_file_from_the_days_of_gym_loads_without_warnings(gym_era, tmp_path):
    spaces = {"observation_space": gym_era("Box", **unbounded(4)), "action_space": gym_era("Discrete", n=2)}
    model, _ = load(rewritten(tmp_path, **spaces, lr_schedule=b"junk", clip_range=b"junk"), "CartPole-v1")
    assert episode_return(model, seed=0) == 500


@pytest.mark.parametrize(("box", "n_actions"), [(unbounded(5), 2), (unbounded(4, "float64"), 2), (unbounded(4), 3)])
def test_an_old_file_is_still_checked_against_the_env(box, n_actions, gym_era, tmp_path):
    file = rewritten(tmp_path, observation_space=gym_era("Box", **box), action_space=gym_era("Discrete", n=n_actions))
    with pytest.raises(InputError, match="do not match"):
        load(file, "CartPole-v1")


def test_tensors_in_torchs_first_format_load(tmp_path):
    original = sb3.SAC("MlpPolicy", "Pendulum-v1", buffer_size=1, policy_kwargs={"net_arch": [4]}, seed=0)
    original.actor.optimizer.param_groups[0]["lr"] = np.float64(1e-3)
    original.save(tmp_path / "new.zip")
    with zipfile.ZipFile(tmp_path / "new.zip") as source, zipfile.ZipFile(tmp_path / "old.zip", "w") as target:
        for name in source.namelist():
            content = io.BytesIO(source.read(name))
            if name.endswith(".pth"):
                state, content = torch.load(content, weights_only=False), io.BytesIO()
                torch.save(state, content, _use_new_zipfile_serialization=False)
            target.writestr(name, content.getvalue())
    model, _ = load(tmp_path / "old.zip", "Pendulum-v1")
    assert model.policy.parameters_to_vector().tolist() == original.policy.parameters_to_vector().tolist()


def test_an_n_step_model_leaves_nothing_behind_for_the_next(tmp_path):
    for steps in (3, 1):
        sb3.DQN("MlpPolicy", "CartPole-v1", buffer_size=10, n_steps=steps).save(tmp_path / "model")
        model, _ = load(tmp_path / "model", "CartPole-v1")
        assert model.replay_buffer_kwargs.get("n_steps", 1) == model.n_steps == steps


def test_a_bare_assert_in_a_constructor_is_quoted(monkeypatch):
    def make(size=0):
        if size < 3:
            raise AssertionError

    monkeypatch.setitem(gym.registry, "Picky-v0", gym.envs.registration.EnvSpec("Picky-v0", make))
    with pytest.raises(InputError, match=r"AssertionError in .*test_models.py, line \d+: raise AssertionError"):
        load(MODEL_FILE, "Picky-v0")


@pytest.mark.parametrize("old", [False, True])
def test_vecnormalize_arrives_frozen_with_its_statistics(old, gym_era, tmp_path):
    saved = VecNormalize(make_vec_env("CartPole-v1"), clip_obs=3.0)
    saved.obs_rms.mean[:], saved.obs_rms.var[:], saved.ret_rms.var = 1.0, 4.0, 9.0

    def holding(space):
        saved.observation_space = space
        return saved

    file = tmp_path / "statistics.pkl"
    file.write_bytes(gym_era("Box", holding, **unbounded(4)) if old else pickle.dumps(saved))
    _, env = load(MODEL_FILE, "CartPole-v1", vecnormalize=file)
    assert not env.training and not env.norm_reward and env.ret_rms.var == 9
    np.testing.assert_allclose(env.normalize_obs(np.array([1.0, 3, 5, 100])), [0, 1, 2, 3], atol=1e-6)
    with pytest.raises(InputError, match="holds statistics for"):
        load(MODEL_FILE, "Acrobot-v1", vecnormalize=file)


@pytest.mark.parametrize(
    ("path", "env_id", "options", "message"),
    [
        ("absent.zip", "CartPole-v1", {}, "does not exist"),
        (Path(__file__).parent, "CartPole-v1", {}, "holds no model's zip file"),
        (3, "CartPole-v1", {}, "got 3"),
        (MODEL_FILE, None, {}, "does not say which env"),
        (MODEL_FILE, 3, {}, "Pass an id"),
        (MODEL_FILE, gym.make("CartPole-v1"), {"env_kwargs": {"wind": 1}}, "needs env to be an id"),
        (__file__, "CartPole-v1", {}, "not a Stable-Baselines3 model"),
        (MODEL_FILE, "CartPol-v1", {}, "does not know the env.*CartPole"),
        (MODEL_FILE, "absent_package:Env-v0", {}, "not installed"),
        (MODEL_FILE, "CartPole-v1", {"env_kwargs": {"wind": 1}}, "could not be made.*wind"),
        (MODEL_FILE, "Acrobot-v1", {}, "do not match"),
        (MODEL_FILE, "CartPole-v1", {"algo": "dqn"}, "holds a PPO agent"),
        (MODEL_FILE, "CartPole-v1", {"algo": "sarsa"}, "no algorithm called"),
        (MODEL_FILE, "CartPole-v1", {"vecnormalize": MODEL_FILE}, "not a file that VecNormalize.save wrote"),
    ],
)
def test_faults_are_named(path, env_id, options, message):
    with pytest.raises(InputError, match=message):
        load(path, env_id, **options)


def test_an_unknown_policy_asks_for_the_algorithm_and_a_missing_one_names_its_module(tmp_path):
    with pytest.raises(InputError, match="Give --algo"):
        load(rewritten(tmp_path, policy_class=pickle.dumps(torch.nn.Module)), "CartPole-v1")
    with pytest.raises(InputError, match="my_policies"):
        load(rewritten(tmp_path, policy_class=b"cmy_policies\nMine\n."), "CartPole-v1")


def test_the_shipped_agent_balances_on_fresh_seeds_and_leaves_the_generators_alone():
    before = generators()
    model = cartpole_ppo()
    assert generators() == before
    assert [episode_return(model, seed) for seed in range(7000, 7020)] == [500] * 20


def test_the_recipe_writes_what_is_shipped_no_code_and_no_paths(tmp_path):
    save(train(steps=1), tmp_path / "new.zip")
    for file in (tmp_path / "new.zip", MODEL_FILE):
        assert file.stat().st_size < 50_000
        with zipfile.ZipFile(file) as archive:
            settings = json.loads(archive.read("data")).values()
        pickles = b"".join(base64.b64decode(s[":serialized:"]) for s in settings if ":serialized:" in str(s))
        assert b"cloudpickle" not in pickles and b".py" not in pickles
