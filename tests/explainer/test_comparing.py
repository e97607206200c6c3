import csv
import warnings

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import A2C, DQN, PPO
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import sverl_gym as sv
from sverl_gym.explainer import problem
from tests.toys import Signals, SignReader, assert_near

QUICK = {"seed": 0, "n_jobs": 1, "progress": False, "n_states": 2_000, "budget": 8_000, "start": "initial"}


class Distracted:
    """Reads the sign half of the time."""

    def action_probs(self, observations):
        return 0.5 * SignReader().action_probs(observations) + 0.25


def test_values_can_differ_where_shares_do_not(tmp_path):
    both = sv.compare({"$old$": Distracted(), "<new>": SignReader()}, Signals(2), **QUICK)
    assert_near(both.results["<new>"], [2.5, 0])
    assert_near(change := both.difference("<new>", "$old$"), [1.25, 0], base=0, full=1.25)
    assert change.significant().tolist() == [True, False] and "<new> minus $old$" in repr(change)
    assert not both.difference("<new>", "$old$", shares=True).significant().any()
    assert both.shares["<new>"] == pytest.approx([1, 0], abs=0.1) and len(both.to_frame()) == 4
    both.save(tmp_path / "both.json")
    assert repr(sv.Comparison.load(tmp_path / "both.json")) == repr(both)
    page = sv.report(tmp_path / "page.html", both, change).read_text()
    assert "&lt;new&gt;" in page and "<new>" not in page


def test_an_agent_does_not_differ_from_itself():
    both = sv.compare({"a": Distracted(), "b": (Distracted(), Signals(2))}, Signals(2), **QUICK | {"seed": None})
    assert not both.difference("a", "b").values.any() and "no value or share differs" in repr(both)


def test_policies_are_compared_by_the_size_of_their_values():
    options = QUICK | {"budget": 40_000, "start": None}
    both = sv.compare({"a": Distracted(), "b": SignReader()}, Signals(2), kind="policy", **options)
    assert both.difference("b", "a").values == pytest.approx([0.25, 0], abs=0.04)


def test_what_cannot_be_compared():
    with pytest.raises(sv.InputError, match="two or more agents by name"):
        sv.compare([SignReader(), SignReader()], Signals())
    with pytest.raises(sv.InputError, match="mean size"):
        sv.compare({"a": SignReader(), "b": SignReader()}, Signals(), kind="policy", **QUICK)
    scaled = VecNormalize(DummyVecEnv([Signals]))
    scaled.obs_rms.mean += 1
    with pytest.raises(sv.InputError, match="normalise differently"):
        sv.compare({"a": SignReader(), "b": (SignReader(), scaled)}, Signals(), [1, 0, 0])
    with pytest.raises(sv.InputError, match="different features"):
        sv.compare({"a": SignReader(), "": (SignReader(), Signals(4))}, Signals())


def trained(algorithm, callback, normalise=False, folder=None, **options):
    env = DummyVecEnv([lambda: gym.wrappers.TransformObservation(Signals(2), lambda seen: 50 * seen + 9, None)] * 2)
    model = algorithm("MlpPolicy", VecNormalize(env) if normalise else env, seed=0, **options)
    model.set_logger(configure(str(folder), ["csv"]) if folder else configure(None, []))
    return model.learn(1_200, callback=callback)


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [(PPO, {"n_steps": 100, "batch_size": 100, "learning_rate": 3e-3}), (DQN, {"learning_rate": 3e-3})],
)
def test_the_callback_logs_and_leaves_the_training_as_it_was(algorithm, options, tmp_path, monkeypatch):
    examined, examine = [], problem.examine
    monkeypatch.setattr(problem, "examine", lambda *given: examined.append(1) or examine(*given))
    callback = sv.ExplainCallback(every=400, **QUICK)
    model = trained(algorithm, callback, True, tmp_path, **options)
    plain = trained(algorithm, None, True, **options)
    np.testing.assert_array_equal(model.policy.parameters_to_vector(), plain.policy.parameters_to_vector())
    assert list(callback.history.results) == [400, 800, 1200] and not callback.errors and len(examined) == 1
    logged = [
        row for row in csv.DictReader((tmp_path / "progress.csv").read_text().splitlines()) if row["sverl/share/obs_0"]
    ]
    assert [float(row["sverl/share/obs_0"]) for row in logged] == [one[0] for one in callback.history.shares.values()]
    assert callback.history.shares[1200][0] > 0.7 and len(sv.plots.figure(callback.history).axes) == 2


def test_the_callback_follows_the_normaliser():
    class Shifted(sv.ExplainCallback):
        def _on_step(self):
            self.training_env.obs_rms.mean[0] = 9 if self.num_timesteps <= 800 else 1e4
            return super()._on_step()

    history = trained(A2C, callback := Shifted(every=400, **QUICK), True, learning_rate=1e-2) and callback.history
    assert history.results[800].values[0] > 1.5 and abs(history.results[1200].values[0]) < 0.1


def test_a_failure_does_not_end_the_training():
    callback = sv.ExplainCallback(every=600, budget=3, n_states=200)
    with pytest.warns(UserWarning, match="too small"):
        assert trained(A2C, callback).num_timesteps == 1_200
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert trained(A2C, callback).num_timesteps == 1_200
    assert list(callback.errors) == [600, 1200] and not len(callback.history)
    with pytest.raises(sv.InputError, match="Did you mean 'budget'"):
        sv.ExplainCallback(budgett=3)


def test_the_callback_follows_a_curriculum():
    class Longer(sv.ExplainCallback):
        def _on_step(self):
            for env in self.training_env.envs:
                env.unwrapped.steps = 5 if self.num_timesteps <= 600 else 10
            return super()._on_step()

    trained(A2C, callback := Longer(every=600, **QUICK))
    assert [one.base_value for one in callback.history.explanations] == pytest.approx([2.5, 5], abs=0.4)
