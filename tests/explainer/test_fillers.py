import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.vec_env import DummyVecEnv

import sverl_gym as sv
from tests.toys import Signals, plain_return


class Gauges(Signals):
    """Shows x, x cubed, noise and a constant, and pays for naming the sign of x."""

    def __init__(self):
        super().__init__(width=4, steps=10, constants=1)

    def _draw(self):
        super()._draw()
        self.state[1] = self.state[0] ** 3 + self.state[0]
        return self.state.copy()


def both(observation):
    """It needs the two gauges to agree."""
    return int(min(observation[:2]) > 0)


@pytest.fixture(scope="module")
def choice():
    return sv.Explainer(both, Gauges(), seed=0, n_jobs=1, progress=False).select_features(fill="learned", episodes=40)


def test_one_gauge_is_enough_by_a_plain_loop_with_nan_in_the_others(choice):
    assert choice.kept in (("obs_0",), ("obs_1",))
    gone = ~np.isin(["obs_0", "obs_1", "obs_2", "obs_3"], choice.kept)
    assert plain_return(lambda seen: both(choice.filler(np.where(gone, np.nan, seen))), Gauges(), 100) > 9.75
    assert plain_return(both, choice.filler.wrap(Gauges()), 100) > 9.75


def test_it_shows_the_worst_episodes_a_constant_fill_and_what_was_turned_down(choice):
    assert len(choice.returns) == 160 and (choice.full_returns == 10).all() and choice.mean == choice.returns.mean()
    assert len(choice.rejected[0].hidden) == 4 and choice.rejected[0].mean == pytest.approx(5, abs=1)
    assert all(words in " ".join(repr(choice).split()) for words in ("worst of 160", "their means", "turned down"))


def test_the_filler_saves_exports_and_wraps_batches(choice, tmp_path):
    choice.save(tmp_path / "choice.json")
    choice.filler.save(tmp_path / "filler.json")
    states = DummyVecEnv([Gauges] * 3).reset()
    filled = choice.filler(states)
    assert filled.dtype == np.float32 and (filled[:, 3] == 7).all()
    for filler in (sv.Filler.load(tmp_path / "filler.json"), sv.Selection.load(tmp_path / "choice.json").filler):
        np.testing.assert_array_equal(filler(states), filled)
    np.testing.assert_allclose(choice.filler.to_torch()(torch.tensor(states)), filled, atol=1e-4)
    shown = [choice.filler.wrap(DummyVecEnv([Gauges] * 3)).reset()]
    shown.append(choice.filler.wrap(gym.vector.SyncVectorEnv([Gauges] * 3)).reset(seed=0)[0])
    for batch in shown:
        np.testing.assert_allclose(choice.filler(batch), batch, atol=1e-5)


def test_bad_input_is_named(choice):
    with pytest.raises(sv.InputError, match=f"{choice.kept[0]} is NaN"):
        choice.filler(np.full(4, np.nan))
    with pytest.raises(sv.InputError, match=r"shape \(1,\)"):
        choice.filler([0.5])
    with pytest.raises(sv.InputError, match="fill must be one of"):
        sv.Explainer(both, Gauges()).select_features(fill="mean")
