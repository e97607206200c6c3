import subprocess
import sys

SCRIPT = """
import os
lazy import fractions
lazy import not_installed
lazy from statistics import fmean

import gymnasium as gym
import numpy as np
import sverl_gym as sv
from sverl_gym.workers import Workers


class Coins(gym.Env):
    observation_space, action_space = gym.spaces.Box(-1, 1, (2,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-1, 1, 2).astype("f")
        return self.x.copy(), {}

    def step(self, action):
        return self.x.copy(), float(fractions.Fraction(int(action == (self.x[0] > 0)))), True, False, {}

    def render(self):
        return not_installed.draw(self.x)


def agent(observation):
    if os.getpid() != PARENT and not os.path.exists("worked") and "loky" in " ".join(__import__("sys").orig_argv):
        open("worked", "w").close()
    return int(fmean(observation[:1].tolist()) > 0)


PARENT = os.getpid()
Workers._pays = lambda self, *_: self.n_jobs != 1
result = sv.explain(agent, Coins(), start="initial", n_states=1000, budget=4000, n_jobs=2, seed=0, progress=False)
assert np.allclose(result.values, [0.5, 0], atol=0.1), result
"""


def test_a_script_with_unresolved_lazy_imports_runs_in_workers(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    subprocess.run([sys.executable, "script.py"], cwd=tmp_path, check=True)
    assert (tmp_path / "worked").exists()
