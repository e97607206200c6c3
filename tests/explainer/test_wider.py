import gymnasium as gym
import numpy as np
import pytest

import sverl_gym as sv
from tests.toys import Signals, SignReader, assert_near

QUICK = {"seed": 0, "n_jobs": 1, "progress": False, "n_states": 4_000}


class Patient(gym.Env):
    """Shows two fresh numbers. Naming the first one's sign wrongly on `slack` + 1 steps in all costs 100."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (2,)), gym.spaces.Discrete(2)

    def __init__(self, slack):
        self.slack = slack

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.misses, self.state = 0, 0, self.np_random.uniform(-1, 1, 2).astype("f")
        return self.state.copy(), {}

    def step(self, action):
        self.t, self.misses = self.t + 1, self.misses + (action != (self.state[0] > 0))
        self.state, failed = self.np_random.uniform(-1, 1, 2).astype("f"), self.misses > self.slack
        return self.state.copy(), self.np_random.normal(-100.0 * failed), failed, self.t >= 16, {}


def test_where_one_step_is_free_the_shortest_costly_stretch_is_explained(tmp_path):
    explainer = sv.Explainer(SignReader(), Patient(slack=2), **QUICK)
    result = explainer.explain(explainer.record(0)[0], budget=60_000)
    wider, binomial = result.wider, {4: 5 / 16, 6: 42 / 64, 8: 219 / 256}
    assert not result.significant().any() and wider.scope in binomial
    assert_near(wider, [100 * binomial[wider.scope], 0])
    assert wider.cost["env_steps"] < result.cost["env_steps"] <= 60_000
    assert f"{wider.scope} steps" in repr(result) and len(sv.plots.figure(result).axes) == 2
    result.save(tmp_path / "result.json")
    np.testing.assert_array_equal(sv.Explanation.load(tmp_path / "result.json").wider.values, wider.values)


def test_there_is_none_where_one_step_matters_or_no_stretch_does():
    explainer = sv.Explainer(SignReader(), Patient(slack=0), **QUICK)
    assert explainer.explain(explainer.record(0)[0], budget=20_000).wider is None
    explainer = sv.Explainer(SignReader(), Patient(slack=20), **QUICK)
    result = explainer.explain(explainer.record(0)[0], budget=40_000)
    assert result.wider is None and "no loss of return shows" in result.notes[-1]


def test_exact_mode_finds_the_very_shortest_stretch():
    class Corridor(gym.Env):
        """Five steps. The third pays for naming the side that has been shown all along."""

        observation_space, action_space = gym.spaces.MultiDiscrete([6, 2]), gym.spaces.Discrete(2)

        def initial_states(self):
            return [(0.5, (0, 0)), (0.5, (0, 1))]

        def transitions(self, observation, action):
            place, side = map(int, observation)
            return [(1.0, (place + 1, side), float(place == 2 and action == side), place == 4)]

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.state = (0, int(self.np_random.integers(2)))
            return np.array(self.state), {}

        def step(self, action):
            ((_, self.state, reward, over),) = self.transitions(self.state, action)
            return np.array(self.state), reward, over, False, {}

    result = sv.explain(lambda seen: int(seen[1]), Corridor(), [0, 1], method="exact")
    assert (result.wider.scope, result.wider.method) == (3, "exact")
    assert result.wider.values == pytest.approx([0, 0.5])


def test_a_policy_without_a_state_leads_with_mean_sizes():
    result = sv.explain(SignReader(), Signals(), kind="policy", budget=60_000, **QUICK)
    sizes = np.abs(result.at_states.focused().values).mean(axis=0)
    assert sizes == pytest.approx([0.5, 0, 0], abs=0.05) and np.abs(result.values).max() < 0.1
    assert result.cost["evaluations"] <= 60_000
    assert repr(result).index("mean |value|") < repr(result).index("cancel")
