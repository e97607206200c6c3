"""Action masks, and envs that reject an action."""

import gymnasium as gym
import numpy as np
import pytest

import sverl_gym as sv
from tests.toys import Signals, assert_near, sign

QUIET = {"seed": 0, "n_jobs": 1, "progress": False}
QUICK = QUIET | {"n_states": 1600}


class Cards(gym.Env):
    """One of three prizes is off limits, which the observation does not show. Taking it is an error."""

    observation_space, action_space = gym.spaces.Box(0, 1, (3,)), gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.prizes, self.legal = self.np_random.random(3).astype("f"), np.arange(3) != self.np_random.integers(3)
        return self.prizes.copy(), {}

    def action_masks(self):
        return self.legal

    def step(self, action):
        if not self.legal[action]:
            raise ValueError("illegal move")
        return self.prizes.copy(), float(self.prizes[action]), True, False, {}


class Greedy:
    def predict(self, seen, action_masks):
        return np.where(action_masks, seen, -1).argmax(axis=-1), None


def test_a_bare_state_whose_mask_is_unknown_is_refused_and_a_recorded_one_has_its_own():
    env = sv.Recorder(Cards())
    explainer = sv.Explainer(Greedy(), env, **QUICK)
    with pytest.raises(sv.RestoreError, match="which actions are legal"):
        explainer.explain([0.1, 0.2, 0.3], kind="policy")
    for seed in range(3):
        result = explainer.explain(env.reset(seed=seed)[0], kind="policy", budget=2000)
        assert result.full_value[~env.unwrapped.legal].sum() == 0
        assert result.action == Greedy().predict(env.unwrapped.prizes, env.unwrapped.legal)[0]
    assert explainer.explain(budget=4000).diagnostics["outside_share"] < 0.1


def test_random_probes_may_be_rejected():
    class Unannounced(Signals):
        def step(self, action):
            if action != (self.state[0] > 0):
                raise ValueError("illegal move")
            return super().step(action)

        def noise(self, size):
            return self.np_random.integers(2, size=size) - 0.5

    assert_near(
        sv.explain(sign, Unannounced(), [0.5] * 3, kind="policy", **QUICK).for_action(), [0.5, 0, 0], slack=0.02
    )


def test_masks_that_the_agent_ignores_and_the_env_does_not_enforce_are_left_out():
    env = Signals()
    env.action_masks = lambda: [True, False]
    assert sv.Explainer(sign, env, **QUICK).evaluate(budget=1000).mean == 5
