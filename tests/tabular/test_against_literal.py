import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sverl_gym.features import find_layout
from sverl_gym.shapley import all_coalitions, exact_values
from sverl_gym.tabular import Model, Rules, solver
from tests.tabular.literal import Literal, MaskedMDP, RandomAgent, RandomMDP
from tests.tabular.solving import solver_for

QUESTIONS = [("policy", "local"), ("value", "local"), ("q", "local")] + [
    ("performance", scope) for scope in ("local", 1, 2, 4, "global")
]


@st.composite
def problems(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    gamma = rng.choice([1.0, 1.0, 0.9, 0.5])
    horizon, time_limit = rng.choice([None, None, None, 1, 3, 30]), rng.choice([None, None, None, 2, 5, 70])
    ending = 0 if time_limit and rng.random() < 0.5 else 0.1
    sizes = rng.integers(1, 5), rng.integers(2, 11), rng.integers(2, 5)
    env = rng.choice([RandomMDP, MaskedMDP])(rng, *sizes, ending)
    agent = RandomAgent(rng, env)
    model = Model(Rules(env, find_layout(env)))
    fast = solver_for(agent, env, gamma=gamma, horizon=horizon, time_limit=time_limit, model=model)
    return fast, Literal(env, agent.probs, gamma, horizon, time_limit)


def assert_close(found, truth):
    np.testing.assert_allclose(found, truth, rtol=0, atol=1e-9)


def assert_equal(estimate, truth):
    assert_close(np.vstack([estimate.values, estimate.base, estimate.full]), truth)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(problems())
def test_every_kind_and_scope_matches_the_equations(problem):
    fast, literal = problem
    states = np.flatnonzero(literal.reachable)
    rows = np.array(literal.env.points, float)[states]
    coalitions = all_coalitions(rows.shape[1])
    for kind, scope in QUESTIONS:
        truths = np.array([literal.explain(state, kind, scope) for state in states])
        assert_equal(fast.explain(rows[-1:], kind, scope, "occupancy")[0], truths[-1])
        for estimate, truth in zip(fast.explain(rows, kind, scope, "occupancy"), truths, strict=True):
            assert_equal(estimate, truth)
        for start, weights in [("occupancy", literal.occupancy), ("initial", literal.env.start)]:  # Equation 13
            mean = np.tensordot(weights[states], truths, 1)
            assert_equal(fast.explain(None, kind, scope, start)[0], mean)
        assert_close(exact_values(fast.game(None, kind, scope, start)(coalitions)), mean[:-2])
        game = fast.game(rows[0], kind, scope, "occupancy")
        assert_close(exact_values(np.vstack([game(coalition[None]) for coalition in coalitions])), truths[0, :-2])


@settings(max_examples=25, derandomize=True, deadline=None)
@given(problems())
def test_counting_coalitions_matches_the_equations(problem):
    fast, literal = problem
    states = np.flatnonzero(literal.reachable)
    rows = np.array(literal.env.points, float)[states]
    for kind, scope in QUESTIONS[:5]:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(solver, "_MOST_TABLE_CELLS", 0)
            estimates = fast.explain(rows, kind, scope, "occupancy")
        for state, estimate in zip(states, estimates, strict=True):
            assert estimate.estimator == "counting"
            assert_equal(estimate, literal.explain(state, kind, scope))
