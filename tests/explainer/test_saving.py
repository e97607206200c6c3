from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import sverl_gym as sv
from sverl_agents import OptimalAgent
from tests.toys import Balancer, Signals, SignReader, assert_near

QUICK = {"seed": 0, "n_jobs": 1, "progress": False, "n_states": 2_000}
VERSION_1 = Path(__file__).parents[1] / "data" / "v1" / "first.npz"


@pytest.fixture
def saved(tmp_path):
    explainer = sv.Explainer(Balancer(), "CartPole-v1", features={"cart": [0, 1]}, horizon=30, **QUICK)
    explainer.save(tmp_path / "fit")
    return explainer, tmp_path / "fit"


def test_a_loaded_explainer_gives_the_same_numbers_without_fitting(saved, monkeypatch):
    explainer, path = saved
    monkeypatch.delattr("sverl_gym.explainer.fitting.fit_conditional")
    loaded = sv.Explainer.load(path, Balancer(), "CartPole-v1", n_jobs=1)
    assert loaded.feature_names == explainer.feature_names
    for state, kind in [(None, "performance"), ([0, 0, 0.1, 0], "policy")]:
        ours, theirs = (one.explain(state, kind=kind, budget=3_000) for one in (explainer, loaded))
        assert np.array_equal(ours.values, theirs.values)


def test_another_agent_or_env_is_refused(saved):
    _, path = saved
    heavy = gym.make("CartPole-v1")
    heavy.unwrapped.gravity = 20.0
    with pytest.raises(sv.InputError, match="another agent"):
        sv.Explainer.load(path, SignReader(), "CartPole-v1")
    for env in (heavy, Signals(4), gym.make("CartPole-v1", max_episode_steps=100)):
        with pytest.raises(sv.InputError, match="another env"):
            sv.Explainer.load(path, Balancer(), env)


def test_a_failed_save_leaves_the_old_file_whole(saved, monkeypatch):
    explainer, path = saved
    before = path.read_bytes()

    def run_out_of_space(file, **_):
        file.write(b"half")
        raise OSError("no space left")

    monkeypatch.setattr(np, "savez_compressed", run_out_of_space)
    with pytest.raises(OSError, match="no space"):
        explainer.save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: b"", lambda data: b"{}"])
def test_a_damaged_file_is_refused(saved, damage):
    _, path = saved
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(sv.InputError, match="not a whole file"):
        sv.Explainer.load(path, Balancer(), "CartPole-v1")


def test_exact_and_logged_explainers_are_saved_too(tmp_path):
    env = gym.make("sverl/GridworldB-v0")
    sv.Explainer(OptimalAgent(env), env).save(tmp_path / "exact")
    assert sv.Explainer.load(tmp_path / "exact", OptimalAgent(env), env).explain().values == pytest.approx(
        [6 / 7, 5 / 14]
    )
    sv.Explainer(SignReader(), Signals(2), states=[[1, 0], [-1, 1]], conditional="marginal").save(tmp_path / "logged")
    result = sv.Explainer.load(tmp_path / "logged", SignReader(), Signals(2)).explain([1, 1], kind="policy")
    assert result.values[:, 1] == pytest.approx([0.5, 0])


def test_a_file_of_format_version_1_opens():
    explainer = sv.Explainer.load(VERSION_1, SignReader(), Signals(), n_jobs=1)
    assert_near(explainer.explain([1, 0, 0], kind="policy"), [[-0.5, 0.5], [0, 0], [0, 0]])
