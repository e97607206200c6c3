import copy
import dataclasses
import json
import pickle

import numpy as np
import pytest
from scipy import stats

from sverl_gym.errors import InputError
from sverl_gym.results import Effects, Explanation, shapley_values
from sverl_gym.results.ranking import rank
from sverl_gym.shapley import Estimate
from tests.results import samples
from tests.results.samples import ACTIONS


def from_replicates(replicates, **fields):
    """The mean of independent estimates `(g, n, k)` of a game with v(none) = 0."""
    g, n, k = replicates.shape
    rows = np.concatenate([replicates, np.zeros((g, 1, k)), replicates.sum(axis=1, keepdims=True)], axis=1)
    mean = rows.mean(axis=0)
    deviations = (rows - mean) / np.sqrt(g * (g - 1))
    estimate = Estimate(mean[:n], mean[n], mean[n + 1], deviations, np.zeros((n, k)), "test", 0, 0.0, True)
    fields = {"kind": "q", "feature_names": [f"f{index}" for index in range(n)], **fields}
    return Explanation.from_estimate(estimate, scalar=k == 1, **fields)


@pytest.mark.parametrize("duplicate", [lambda r: r, copy.deepcopy, lambda r: pickle.loads(pickle.dumps(r))])
def test_results_and_their_copies_are_frozen(duplicate):
    result = duplicate(samples.explanation(effects=True))
    assert type(result.base_value) is float and type(result.full_stderr) is float
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.method = "exact"
    for array in (result.values, result.deviations, result.effects.loss_alone):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 1
    with pytest.raises(TypeError, match="item assignment"):
        result.diagnostics["conditional_scores"]["vae"] = 0
    assert json.loads(json.dumps(result.cost)) == {"env_steps": 12345, "seconds": 1.5}


def test_the_callers_arrays_are_copied_not_frozen():
    values = np.array([1.0, 2.0])
    result = Explanation(
        values=values, stderr=0, base_value=0, full_value=3, feature_names=["a", "b"], method="exact", kind="game"
    )
    values[0] = 9
    assert result.values.tolist() == [1, 2] and result.stderr.tolist() == [0, 0]
    with pytest.raises(InputError, match="shape"):
        dataclasses.replace(result, feature_names=("a",))


def test_a_contrast_has_the_error_of_the_difference():
    rng = np.random.default_rng(0)
    replicates = 10 * rng.normal(size=(16, 4, 1)) + rng.normal(size=(16, 4, 3))
    result = from_replicates(replicates, output_names=ACTIONS, action=1)
    gap, contrast = replicates[..., 2] - replicates[..., 0], result.contrast("right", 0)
    np.testing.assert_allclose(contrast.values, gap.mean(axis=0))
    np.testing.assert_allclose(contrast.stderr, stats.sem(gap))
    assert contrast.full_stderr == pytest.approx(stats.sem(gap.sum(axis=1)))
    assert (contrast.stderr < result.stderr[:, 0] / 3).all()
    assert contrast.values.sum() == pytest.approx(contrast.full_value - contrast.base_value)


def test_for_action_takes_a_name_an_index_or_the_action_taken():
    result = samples.explanation(outputs=ACTIONS, action=2, effects=True)
    for one in (result.for_action(), result.for_action("right"), result.for_action(np.int64(2))):
        np.testing.assert_array_equal(one.values, result.values[:, 2])
        np.testing.assert_array_equal(one.effects.interactions, result.effects.interactions[..., 2])
        assert one.base_value == result.base_value[2] and one.outputs_chosen == ("right",)
    for wrong in ("up", 3, -1, 0.5):
        with pytest.raises(InputError, match="left, stay and right"):
            result.for_action(wrong)
    with pytest.raises(InputError, match="one output"):
        samples.explanation().for_action(0)


def test_stacked_states_come_back_one_by_one():
    ones = [samples.explanation(3, ACTIONS, seed, effects=True, action=seed) for seed in range(3)]
    stacked = Explanation.stack(ones)
    assert stacked.values.shape == (3, 3, 3) and len(stacked[1:]) == 2
    for one, back, taken in zip(ones, stacked, stacked.for_action(), strict=True):
        assert back.summary().blocks == one.summary().blocks
        np.testing.assert_array_equal(back.contrast(0, 1).stderr, one.contrast(0, 1).stderr)
        np.testing.assert_array_equal(taken.deviations, one.deviations[..., one.action])
        np.testing.assert_array_equal(taken.effects.gain_alone, one.effects.gain_alone[:, one.action])
    with pytest.raises(InputError, match="same kind"):
        Explanation.stack([ones[0], samples.explanation(3)])


def test_the_folded_row_has_the_error_of_the_sum():
    replicates = np.random.default_rng(1).normal(size=(16, 1, 1)) + np.array([9.0, 50, 2, 30, 1])[:, None]
    ranking = rank(from_replicates(replicates), top=3)
    rest = replicates[:, [0, 2, 4], 0].sum(axis=1)
    assert ranking.names == ["f1", "f3", "3 other features"]
    assert (ranking.values[-1], ranking.stderr[-1]) == pytest.approx((rest.mean(), stats.sem(rest)))


def test_intervals_cover_and_false_alarms_are_rare():
    weights, covered, alarms = np.zeros(12), [], []
    for seed in range(60):
        noise = np.random.default_rng(seed)
        result = shapley_values(
            lambda c, noise=noise: c @ weights + noise.normal(size=len(c)), 12, 2000, estimator="regression", seed=seed
        )
        low, high = result.interval()
        covered += list((low < 0) & (high > 0))
        alarms.append(result.significant().any())
    assert 0.92 < np.mean(covered) < 0.98
    assert sum(alarms) <= 8  # 3 expected; without the correction for 12 comparisons, 27
    with pytest.raises(InputError, match=r"level=0\.95"):
        result.interval(95)


@pytest.mark.parametrize(("kind", "sign"), [("performance", 1), ("value", 1), ("value", -1)])
def test_pairs_are_named_only_when_significant(kind, sign):
    pairs = sign * np.array([[0, -5, 0.1], [-5, 0, 3], [0.1, 3, 0]])
    effects = Effects(*np.zeros((4, 3)), pairs, np.full((3, 3), 0.2))
    result = dataclasses.replace(samples.explanation(3), values=sign * np.ones(3), kind=kind, effects=effects)
    assert [(abs(pair.value), pair.relation) for pair in result.pairs()] == [
        (5, "redundant"),
        (3, "complementary"),
        (0.1, "unclear"),
    ]
    assert "unclear" not in str(result)


def test_the_voting_game():
    result = shapley_values(lambda c: 100.0 * (c @ [40, 30, 15, 15] > 50), 4, names=["A", "B", "C", "D"])
    np.testing.assert_allclose(result.values, [50, 50 / 3, 50 / 3, 50 / 3])
    assert (result.method, result.base_value, result.full_value) == ("exact", 0, 100)
    assert shapley_values(lambda c: c[:, :1] * 2.0, 3).values.tolist() == [[2], [0], [0]]
    with pytest.raises(InputError, match="3 different names"):
        shapley_values(lambda c: c.sum(axis=1), 3, names=["a", "a", "b"])


def test_frames_put_each_number_under_its_labels():
    result = samples.many()
    row = result.to_frame().loc[5, "sensor_2", "right"]
    assert (row.value, row.stderr, row.reading) == (
        result.values[5, 2, 2],
        result.stderr[5, 2, 2],
        result.feature_values[5, 2],
    )
    scalar = samples.explanation(effects=True)
    assert scalar.to_frame().loss_alone["sensor_3"] == scalar.effects.loss_alone[3]
    assert samples.episode().to_frame().index.names == ["step", "feature", "output"]
    assert samples.selection().to_frame()["mean"][0] == 20


@pytest.mark.filterwarnings("ignore")
def test_shap_draws_our_values_with_its_own_plots():
    shap = pytest.importorskip("shap")
    from matplotlib import pyplot

    pyplot.switch_backend("agg")
    names = ("a", "b", "c", "d")
    states = dataclasses.replace(samples.many(), feature_names=names)
    overall = samples.explanation(feature_names=names, feature_values=None)
    np.testing.assert_array_equal(states[4].to_shap().values, states.values[4, :, 1])
    for draw, result in [
        (shap.plots.waterfall, states[4].to_shap()),
        (shap.plots.waterfall, states.to_shap()[4]),
        (shap.plots.waterfall, overall.to_shap()),
        (shap.plots.bar, overall.to_shap()),
        (shap.plots.bar, states.to_shap()),
        (shap.plots.beeswarm, states.to_shap()),
    ]:
        draw(result, show=False)
        labels = {label.get_text().split()[-1] for label in pyplot.gcf().axes[0].get_yticklabels()}
        pyplot.close("all")
        assert labels == set(names)
