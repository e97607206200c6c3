"""The same numbers wherever the work runs, and nothing of the caller's is disturbed."""

import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import joblib
import numpy as np
import psutil
import pytest
import torch
from distributed import Client, LocalCluster

import sverl_agents
import sverl_gym as sv
from sverl_gym import run, workers
from sverl_gym.workers import Broadcast, Workers
from tests.explainer.tasks import Tally, die_once, fail
from tests.toys import Signals, SignReader

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def eager_workers(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setattr(workers, "_SECONDS_TO_START_WORKERS", -1)
    monkeypatch.setattr(workers, "_SECONDS_TO_SHARE_OUT", -1)


def answers(n_jobs, seed=3, order=1):
    env = gym.wrappers.ClipReward(gym.make("CartPole-v1", max_episode_steps=50), 0, 1)  # which has no vector form
    explainer = sv.Explainer(sverl_agents.cartpole_ppo(), env, seed=seed, n_jobs=n_jobs, n_states=2_000)
    state = [0, 0, 0.05, 0.5]
    questions = [(None, {}), (state, {}), (state, {"kind": "policy"})][::order]
    results = [explainer.explain(at, budget=8_000, **options) for at, options in questions][::order]
    return [(result.values.tolist(), result.stderr.tolist()) for result in results]


@pytest.fixture(scope="module")
def alone():
    return answers(n_jobs=1)


def test_the_seed_alone_decides_the_numbers(alone):
    assert answers(n_jobs=2, order=-1) == alone
    assert answers(n_jobs=1, seed=4) != alone


def test_a_fresh_seed_is_recorded():
    first = sv.explain(SignReader(), Signals(), n_states=1_000, budget=1_000, n_jobs=1)
    again = sv.explain(SignReader(), Signals(), n_states=1_000, budget=1_000, n_jobs=1, seed=first.settings["seed"])
    assert np.array_equal(first.values, again.values)


def test_the_callers_env_and_generators_carry_on_as_if_nothing_had_happened():
    def carry_on(interrupt):
        np.random.seed(0), random.seed(0), torch.manual_seed(0)  # noqa: NPY002
        env = gym.make("FrozenLake8x8-v1")
        state, _ = env.reset(seed=0)
        env.action_space.seed(0)
        if interrupt:
            agent = lambda seen: int(np.random.randint(4))  # noqa: E731, NPY002
            assert sv.explain(agent, env, state, n_states=1_000, budget=5_000, n_jobs=1).method == "sampled"
        future = [env.step(env.action_space.sample())[:4] for _ in range(10)]
        return future, np.random.rand(), random.random(), torch.rand(1).item(), torch.get_num_threads()  # noqa: NPY002

    assert carry_on(True) == carry_on(False)


def test_workers_that_miss_a_change_to_a_module_are_not_used(monkeypatch):
    monkeypatch.setattr(Signals, "noise", lambda self, size: 1 + self.np_random.standard_normal(size))
    with pytest.warns(UserWarning, match="behaves differently in a worker"):
        found = sv.Explainer(SignReader(), Signals(), n_states=2000, seed=0, n_jobs=2).evaluate("obs_0", budget=4000)
    assert abs(found.mean - 5 * (0.8413**2 + 0.1587**2)) < 4.5 * found.stderr


def test_a_worker_does_not_confuse_two_explainers_with_the_same_seed():
    def earned(sign):
        env = gym.wrappers.TransformObservation(Signals(), lambda seen: seen * sign, None)
        return sv.explain(SignReader(), env, n_states=1000, budget=3000, seed=0, n_jobs=2).full_value

    assert (earned(1), earned(-1)) == (pytest.approx(3, abs=0.5), 0)


def test_an_exception_in_a_worker_arrives_with_its_cause():
    with pytest.raises(ZeroDivisionError) as caught:
        Workers(2).map(fail, [], [0, 1], seconds=9)
    assert str(os.getpid()) not in str(caught.value)
    assert "in fail" in str(caught.value.__cause__)


def test_a_dask_cluster_gives_the_same_numbers_and_outlives_a_killed_worker(alone, tmp_path, monkeypatch):
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(**options, silence_logs=50) as cluster, Client(cluster) as client, joblib.parallel_config("dask"):
        (tmp_path / "unpacked").mkdir()
        pool, parcel = Workers(), Broadcast(Tally(tmp_path / "unpacked"))
        for _ in range(3):
            assert pool.map(die_once, [parcel], range(12), seconds=9) == [task**2 for task in range(12)]
        unpackers = [path.name.split("-")[0] for path in (tmp_path / "unpacked").iterdir()]
        assert (tmp_path / "died").exists()
        assert len(unpackers) == len(set(unpackers))

        client.wait_for_workers(2)
        victims, dispatch = [min(client.run(os.getpid).values())], workers._dispatch

        def dispatch_and_kill(calls, n_jobs):
            for reply in dispatch(calls, n_jobs):
                if victims and calls[0][1][0].__name__ == "play_jobs":
                    os.kill(victims.pop(), signal.SIGKILL)
                yield reply

        monkeypatch.setattr(workers, "_dispatch", dispatch_and_kill)
        assert answers(n_jobs=None) == alone
        assert not victims


INTERRUPTED = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
import sverl_gym as sv
from tests.toys import Signals, SignReader
sv.explain(SignReader(), Signals(), budget=10**9, tolerance=0, n_states=1000, n_jobs=2, progress=False)
"""


def test_ctrl_c_stops_and_leaves_no_workers():
    parent = subprocess.Popen([sys.executable, "-c", INTERRUPTED], cwd=ROOT, stderr=subprocess.PIPE, text=True)
    try:
        children = []
        while parent.poll() is None and sum(sum(child.cpu_times()[:2]) > 1 for child in children) < 2:
            time.sleep(0.1)
            children = psutil.Process(parent.pid).children(recursive=True)
        parent.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in parent.communicate(timeout=60)[1]
        _, alive = psutil.wait_procs(children, timeout=10)
        assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []
    finally:
        parent.kill()


def test_importing_the_package_or_asking_for_help_loads_no_torch():
    code = "import sys, sverl_gym.cli as c, sverl_gym as sv; sv.Explainer; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_bar_shows_on_long_work_only(capsys, monkeypatch):
    def explain(**options):
        sv.explain(SignReader(), Signals(), n_states=500, budget=2_000, n_jobs=1, **options)
        return capsys.readouterr().err

    monkeypatch.setattr(run, "_SECONDS_BEFORE_A_BAR", 10**6)
    assert explain() == ""
    monkeypatch.setattr(run, "_SECONDS_BEFORE_A_BAR", 0)
    assert "Playing episodes" in explain()
    assert explain(progress=False) == ""


def test_an_agent_that_draws_on_a_gpu_follows_the_seed_and_leaves_its_generator_alone(monkeypatch):
    monkeypatch.setattr(torch.cuda, "default_generators", (torch.Generator(),))  # in the place of a device's

    def agent(seen):
        return int(torch.rand(1, generator=torch.cuda.default_generators[0]) < 0.2 + 0.6 * (seen[0] > 0))

    before = torch.cuda.default_generators[0].get_state()
    options = {"kind": "policy", "n_states": 500, "budget": 2000, "seed": 0, "n_jobs": 1}
    one, other = (sv.explain(agent, Signals(), [1, 0, 0], **options).values for _ in range(2))
    assert np.array_equal(one, other) and torch.equal(before, torch.cuda.default_generators[0].get_state())
