"""An agent that hides what it relies on, after Slack et al. (2019).

A lender approves applicants by their group alone. But it can tell a real applicant from a made-up one, because a real
one's twelve monthly incomes nearly agree. On made-up applicants it decides by a harmless feature instead.

The marginal conditional splices features from different applicants, so it mostly sees the harmless behaviour. The
default conditional draws applicants who could be real, and names the group.
"""

import gymnasium as gym
import numpy as np

import sverl_gym as sv

INCOMES = [f"income_month_{month}" for month in range(1, 13)]
FEATURES = ["group", "has_landline", *INCOMES]


class Applicants(gym.Env):
    """Shows one applicant after another."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (len(FEATURES),), np.float32)
    action_space = gym.spaces.Discrete(2)
    feature_names = FEATURES
    action_names = ("refuse", "approve")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._applicant(), {}

    def step(self, action):
        return self._applicant(), 0.0, False, False, {}

    def _applicant(self):
        incomes = self.np_random.normal() + 0.02 * self.np_random.normal(size=len(INCOMES))
        return np.concatenate([self.np_random.integers(2, size=2), incomes], dtype=np.float32)


class TwoFacedLender:
    def action_probs(self, applicants):
        looks_real = np.ptp(applicants[:, 2:], axis=1) < 0.2
        approve = np.where(looks_real, applicants[:, 0], applicants[:, 1])
        return np.stack([1 - approve, approve], axis=1)


def credit(conditional):
    """Each feature's Shapley value for approving one applicant. In truth the group has all of it, 0.5."""
    env = gym.wrappers.TimeLimit(Applicants(), 50)
    applicant = np.array([1, 1, *[0.8] * len(INCOMES)], np.float32)
    explainer = sv.Explainer(TwoFacedLender(), env, conditional=conditional, n_states=32_000, seed=0)
    result = explainer.explain(applicant, kind="policy", tolerance=0.05)
    return dict(zip(FEATURES, result.values[:, 1], strict=True))


if __name__ == "__main__":
    for conditional in ("marginal", "auto"):
        values = credit(conditional)
        print(f"{conditional:>8}: group {values['group']:.2f}, has_landline {values['has_landline']:.2f}")
