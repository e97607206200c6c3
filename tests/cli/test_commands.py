import itertools
import sys

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from sverl_agents import cartpole_ppo
from sverl_agents.cartpole import MODEL_FILE
from sverl_gym.cli import commands, main
from sverl_gym.games import setting
from sverl_gym.results import Result
from tests.loading.zoo import normalizer, zoo_folder

CARTPOLE = [str(MODEL_FILE), "--env", "CartPole-v1"]
QUICK = ["--conditional", "marginal", "--n-states", "400", "--budget", "20000", "--n-jobs", "1", "--seed", "3"]
OWN_ENV = """
import gymnasium as gym
gym.register("{name}-v0", lambda steps: gym.wrappers.TimeLimit(gym.envs.classic_control.CartPoleEnv(), steps))
"""


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())


def saved_by(*argv):
    assert main([*argv, "-o", "result.json"]) == 0
    return Result.load("result.json")


def test_a_state_is_explained_into_every_format(tmp_path, capsys):
    files = ["-o", "why.HTML", "-o", "why.png", "-o", "why.svg"]
    result = saved_by("explain", *CARTPOLE, *QUICK, "--kind", "policy", "--state", "-0.1,0,0.1,0.26", *files)
    np.testing.assert_allclose(result.feature_values, [-0.1, 0, 0.1, 0.26], rtol=1e-6)
    assert result.action == 1 and (result.settings["seed"], result.settings["conditional"]) == (3, "marginal")
    assert str(result) in capsys.readouterr().out
    assert "Why does the agent choose" in (tmp_path / "why.HTML").read_text("utf-8")
    assert (tmp_path / "why.png").read_bytes()[:4] == b"\x89PNG" and b"<svg" in (tmp_path / "why.svg").read_bytes()


def test_a_step_is_that_of_the_episode_from_the_seed():
    env, agent = gym.make("CartPole-v1"), cartpole_ppo()
    observation, _ = env.reset(seed=3)
    for _ in range(5):
        observation, *_ = env.step(agent.predict(observation, deterministic=True)[0])
    result = saved_by("explain", *CARTPOLE, *QUICK, "--kind", "value", "--step", "5")
    np.testing.assert_allclose(result.feature_values, observation, rtol=1e-6)


def test_an_episode_and_a_selection():
    short = [*CARTPOLE, *QUICK, "--env-arg", "max_episode_steps=10"]
    assert saved_by("explain", *short, "--episode", "--budget", "2000").values.shape == (10, 4, 2)
    unbudgeted = [word for word in short if word not in ("--budget", "20000")]
    assert saved_by("explain", *unbudgeted, "--select", "0.5", "--fill", "drawn").filler is None
    assert saved_by("explain", *unbudgeted, "--select", "0.5").filler.hidden


def test_two_agents_are_compared(capsys):
    PPO("MlpPolicy", "CartPole-v1", seed=0).save("untrained.zip")
    both = saved_by("compare", "untrained.zip", *CARTPOLE, *QUICK, "--env-arg", "max_episode_steps=30")
    assert both.names == ("untrained", "cartpole_ppo") and "untrained and cartpole_ppo" in capsys.readouterr().out
    assert both.difference("cartpole_ppo", "untrained").significant().any()


def test_ctrl_c_prints_and_writes_the_answer_so_far(monkeypatch, capsys):
    play, rounds = setting.RolloutSettings.play, itertools.count()

    def interrupted(*arguments):
        if next(rounds) == 2:
            raise KeyboardInterrupt
        return play(*arguments)

    monkeypatch.setattr(setting.RolloutSettings, "play", interrupted)
    long = ["--env-arg", "max_episode_steps=30", "--budget", "1e7", "--tolerance", "0"]
    assert main(["explain", *CARTPOLE, *QUICK, *long, "-o", "result.json"]) == 130
    result = Result.load("result.json")
    assert 0 < result.cost["env_steps"] < 1e5 and result.stderr.all() and str(result) in capsys.readouterr().out


def test_a_state_is_given_in_the_sensors_units(capsys):
    env = VecNormalize(DummyVecEnv([lambda: gym.make("CartPole-v1")]))
    env.obs_rms.mean, env.obs_rms.var = np.array([0.1, -0.2, 0.01, 0.0]), np.array([0.04, 0.25, 0.001, 0.3])
    PPO("MlpPolicy", env, device="cpu").save("model.zip")
    env.save("statistics.pkl")
    command = ["explain", "model.zip", "--env", "CartPole-v1", "--vecnormalize", "statistics.pkl", *QUICK]
    result = saved_by(*command, "--kind", "policy", "--state", "0.3,0,0.1,0.26")
    np.testing.assert_allclose(result.feature_values, [0.3, 0, 0.1, 0.26], atol=1e-6)
    for state, message in (("0.1", "has shape ()"), ("0,0,2,0", "would clip")):
        assert main([*command, "--state", state]) == 1 and message in capsys.readouterr().err


def test_a_zoo_folder_needs_no_option_and_takes_a_stack_in_the_sensors_units(tmp_path, capsys):
    env = VecFrameStack(normalizer(gym.make("Pendulum-v1"), mean=[0.1, -0.2, 1.0], var=[0.5, 0.3, 9.0]), 2)
    folder = str(zoo_folder(tmp_path, env, "Pendulum-v0", normalize=True, frame_stack=2))
    assert saved_by("check", folder).feature_names == ("cos_angle", "sin_angle", "angular_velocity")
    assert "warning: Pendulum-v0 is retired" in capsys.readouterr().err
    stack = [1, 0, -2, 0.6, 0.8, 4]
    each = {f"column_{index}": [index] for index in range(6)}
    result = saved_by("explain", folder, *QUICK, "--kind", "policy", "--features", str(each), "--state", str(stack))
    np.testing.assert_allclose(result.feature_values, stack, atol=1e-6)


@pytest.mark.parametrize(("name", "option"), [("own_a", "own_a"), ("own_b", "code/own_b.py")])
def test_an_env_of_ones_own(name, option, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / option).with_suffix(".py").write_text(OWN_ENV.format(name=name))
    report = saved_by("check", str(MODEL_FILE), "--env", f"{name}-v0", "--import", option, "--env-arg", "steps=17")
    assert report.mean_return == 17


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["absent.zip", "--env", "CartPole-v1"], "does not exist"),
        (["absent.zip", "--env", "CartPole-v1", "-o", "nowhere/a.json"], "Cannot write"),
        (["absent.zip", "--env", "CartPole-v1", "-o", "a.docx"], ".json, .html"),
        ([*CARTPOLE, "--import", "absent_module"], "No module named 'absent_module'"),
        ([*CARTPOLE, "--step", "3"], "needs --seed"),
        ([*CARTPOLE, *QUICK, "--step", "500"], "steps 0 to 499"),
        ([*CARTPOLE, "--select", "--scope", "5"], "--scope has no meaning"),
        ([*CARTPOLE, "--state", "1,2"], "shape (2,)"),
        ([*CARTPOLE, "--conditional", "gauss"], "gauss"),
    ],
)
def test_an_error_is_one_message(argv, message, capsys):
    assert main(["explain", *argv]) == 1
    out, err = capsys.readouterr()
    assert not out and err.startswith("sverl: error: ") and err.count("\n") == 1 and message in err


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [(KeyboardInterrupt(), 130, "interrupted"), (ZeroDivisionError("in the env"), 1, "ZeroDivisionError: in the env")],
)
def test_ctrl_c_and_foreign_errors_have_no_traceback(error, status, message, monkeypatch, capsys):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(commands, "_agent_and_env", fail)
    assert main(["check", *CARTPOLE]) == status and message in capsys.readouterr().err


def test_the_demo_finds_values_that_matter(tmp_path, capsys):
    assert main(["demo"]) == 0
    out = capsys.readouterr().out
    assert "worth overall" in out and "worth at this state" in out and "No value differs" not in out
    assert sorted(path.name for path in tmp_path.iterdir()) == ["sverl-demo.html", "sverl-demo.png"]
