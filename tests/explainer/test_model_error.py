import gymnasium as gym
import numpy as np
import pytest

import sverl_gym as sv
from sverl_envs import shapes
from sverl_gym.conditionals import Fitted, Marginal
from tests.toys import Signals, SignReader

QUICK = {"seed": 0, "n_jobs": 1, "progress": False, "n_states": 4_000}


@pytest.fixture
def doubtful(monkeypatch):
    """The second conditional ignores that the two sensors are twins, so it gives (2.5, 0) and not (1.25, 1.25)."""
    monkeypatch.setattr(Fitted, "alternatives", property(lambda self: [Marginal(part.rows) for part in self.visits]))
    return sv.Explainer(SignReader(), Signals(2, copies=1), **QUICK)


def test_it_is_the_change_under_the_second_conditional_and_widens_the_interval(doubtful):
    result = doubtful.explain(start="initial", budget=20_000, tolerance=0)
    assert result.values == pytest.approx([1.25, 1.25], abs=0.1)
    assert result.model_shift == pytest.approx([1.25, -1.25], abs=0.2)
    assert (result.interval()[0] < 0).all() and not result.significant().any() and "model error" in repr(result)


def test_sampling_stops_once_the_model_error_is_much_the_larger(doubtful):
    usual, strict = (doubtful.explain(start="initial", tolerance=tolerance) for tolerance in (0.02, 0.019))
    assert usual.diagnostics["stopped_by"] == "model_error" and "stopped_by" not in strict.diagnostics
    assert usual.cost["env_steps"] < strict.cost["env_steps"] / 2
    assert (usual.error < 1.04 * usual.model_error).all()


def test_a_conditional_that_is_right_has_next_to_none():
    result = sv.explain(SignReader(), Signals(2, copies=1), start="initial", budget=20_000, tolerance=0, **QUICK)
    assert result.model_error.max() < 0.1
    lake = gym.make("FrozenLake-v1")
    assert not sv.explain(np.zeros(16, int), lake).model_error.any()


def test_intervals_cover_the_policy_values_beside_hard_edges():
    env = gym.make("sverl/Shapes-v0", shape="islands")
    states = np.array([env.reset(seed=seed)[0] for seed in range(60)])
    explainer = sv.Explainer(shapes.ShapesAgent("islands"), env, n_states=70_000, seed=0, n_jobs=1)
    low, high = explainer.explain_many(states, kind="policy", budget=8000).interval()
    truth = shapes.policy_values("islands", states)
    assert ((low <= truth) & (truth <= high)).mean() > 0.87
