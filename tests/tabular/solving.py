"""Exact mode without the Explainer around it."""

import copy

import numpy as np

from sverl_gym.features import find_actions, find_features, find_layout
from sverl_gym.policy import make_policy
from sverl_gym.tabular import Solver, find_model


def model_of(env):
    return find_model(lambda: copy.deepcopy(env), find_layout(env))


def solver_for(agent, env, *, gamma=1.0, horizon=None, time_limit=None, features=None, **options):
    layout = find_layout(env)
    if env is not env.unwrapped:
        time_limit = env.spec.max_episode_steps
    return Solver(
        options.pop("model", None) or model_of(env),
        make_policy(agent, layout, find_actions(env)),
        find_features(env, layout, features),
        gamma=gamma,
        horizon=min(filter(None, [horizon, time_limit]), default=None),
        time_limit=time_limit,
        **options,
    )


def explain(solver, state=None, kind="performance", scope=None, start="occupancy"):
    rows = None if state is None else np.array([state], float)
    return solver.explain(rows, kind, scope or ("global" if state is None else "local"), start)[0]


class WithoutCritic:
    def __init__(self, agent):
        self.action_probs = agent.action_probs
