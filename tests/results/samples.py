"""Made-up results of every sort, for the tests of printing, saving, plots and the report."""

import numpy as np

from sverl_gym.results import CheckReport, CurvePoint, Effects, EpisodeExplanation, Evaluation, Explanation, Selection
from sverl_gym.shapley import Estimate

AWKWARD = ("<script>alert(1)</script>", r"cost in $ \oops{ and $")
ACTIONS = ("left", "stay", "right")


def explanation(n=4, outputs=None, seed=0, effects=False, **fields):
    """A sampled explanation whose values fall off in size. The first two features have awkward names."""
    rng, k = np.random.default_rng(seed), len(outputs or [0])
    values = rng.normal(size=(n, k)) * 0.8 ** np.arange(n)[:, None]
    base, noise = rng.random(k), 0.01 * rng.normal(size=(16, n + 2, k))
    estimate = Estimate(values, base, base + values.sum(0), noise, np.zeros((n, k)), "regression", 900, 900.0, True)
    if effects:
        upper = np.triu(np.ones((n, n)), 1)[..., None] * rng.normal(size=(n, n, k)) * 0.2
        errors = np.full((n, k), 0.03)
        pairs = upper + upper.swapaxes(0, 1)
        fields["effects"] = Effects(0.5 * values, errors, 1.3 * values, errors, pairs, np.full((n, n, k), 0.03))
    defaults = {
        "kind": "performance" if outputs is None else "policy",
        "scope": "local",
        "feature_names": [*AWKWARD, *(f"sensor_{index}" for index in range(2, n))][:n],
        "feature_values": values[:, 0] + rng.normal(size=n) * 0.3,
        "output_names": outputs,
        "settings": {"agent": "PPO", "env": "Toy-v0", "seed": seed, "conditional": "mixture", "budget": np.inf},
        "cost": {"env_steps": 12345, "seconds": 1.5},
        "diagnostics": {"main_error": "fitting", "outside_share": 0.125, "conditional_scores": {"mixture": 0.1}},
    }
    return Explanation.from_estimate(estimate, scalar=outputs is None, **defaults | fields)


def continuous(n=4, dimensions=3, **fields):
    names = [f"torque_{index}" for index in range(dimensions)]
    return explanation(n, names, settings={"action_space": "box"}, **fields)


def many(n=4, states=30):
    return Explanation.stack([explanation(n, ACTIONS, seed, action=seed % 3) for seed in range(states)])


def board():
    return explanation(9, cells=np.arange(9).reshape(3, 3), picture=np.arange(9.0).reshape(3, 3) % 3)


def image():
    picture = np.zeros((32, 48, 3), np.uint8)
    picture[5:20, 10:14], picture[25:, :] = (250, 200, 0), (0, 90, 200)
    return explanation(24, cells=np.kron(np.arange(24).reshape(4, 6), np.ones((8, 8), int)), picture=picture)


def episode(n=4, steps=40):
    """An episode whose last feature turns faulty half way."""
    rng, result = np.random.default_rng(0), many(n, steps)
    surprise = rng.normal(size=(steps, n)).clip(-3, 3)
    surprise[steps // 2 :, -1] += 9
    tried, frame = np.arange(0, steps, 4), rng.integers(256, size=(20, 30, 3), dtype=np.uint8)
    stakes = 50 * np.exp(-np.abs(tried - 8) / 4)
    rewards = np.full(steps, 0.5)
    return EpisodeExplanation(
        result, result.action, rewards, tried, stakes, stakes / 10, (8, 4), {8: frame, 4: frame}, surprise, 7
    )


def selection(n=4):
    names = explanation(n).feature_names
    curve = [CurvePoint(names[:size], 500 - 480 * 0.2**size, 3.0) for size in range(n + 1)]
    return Selection(names[:2], names[2:], 481.0, 2.5, 0.95, 476.0, 20.0, 500.0, tuple(curve))


def evaluation():
    return Evaluation(481.25, 2.5, AWKWARD, 100, "sampled")


def check_report():
    return CheckReport("PPO", "Toy-v0", AWKWARD, ACTIONS, "copy", 31.0, 9.0, "sampled", "No model.", 500.0, 0.0, 10, ())


def one_of_each():
    return {
        "performance": explanation(effects=True),
        "policy": explanation(outputs=ACTIONS, action=2),
        "continuous": continuous(),
        "many": many(),
        "board": board(),
        "image": image(),
        "episode": episode(),
        "selection": selection(),
        "evaluation": evaluation(),
        "check": check_report(),
    }
