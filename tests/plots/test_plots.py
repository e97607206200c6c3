import dataclasses
import io

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.container import BarContainer
from matplotlib.figure import Figure
from matplotlib.text import Text

from sverl_gym import plots
from sverl_gym.errors import InputError
from sverl_gym.results import Explanation
from tests.results import samples
from tests.results.samples import ACTIONS, AWKWARD


@pytest.fixture
def ax():
    return Figure().add_subplot()


def row_names(ax):
    return [label.get_text() for label in ax.get_yticklabels()]


def gridworld():
    places = [(1, 5), (2, 5), (2, 6), (2, 6)]
    return Explanation.stack(
        [samples.explanation(2, seed=i, feature_names=["x", "y"], feature_values=xy) for i, xy in enumerate(places)]
    )


@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")  # those come from collecting other tests' garbage
@pytest.mark.parametrize("n", [2, 111])
@pytest.mark.parametrize(
    ("kind", "make"),
    [
        ("bars", lambda n: samples.explanation(n, effects=True)),
        ("bars", samples.continuous),
        ("waterfall", lambda n: samples.explanation(n, AWKWARD, action=1)),
        ("interactions", lambda n: samples.explanation(n, effects=True)),
        ("beeswarm", samples.many),
        ("timeline", samples.episode),
        ("curve", samples.selection),
    ],
)
def test_plots_render_with_names_as_text_and_touch_nothing_global(kind, make, n):
    before, windows = dict.copy(matplotlib.rcParams), pyplot.get_fignums()
    figure = plots.figure(make(n), kind)
    figure.savefig(io.BytesIO(), format="png", dpi=40)  # As a formula, the awkward name would raise here.
    assert any(AWKWARD[1] in text.get_text() for text in figure.findobj(Text))
    assert figure.get_figheight() < 12
    assert dict.copy(matplotlib.rcParams) == before and pyplot.get_fignums() == windows


def test_bars_show_the_action_taken_in_order_with_intervals(ax):
    result = samples.explanation(outputs=ACTIONS, action=2)
    assert result.plot(ax=ax) is ax and "'right'" in ax.get_title()
    (bars,) = (container for container in ax.containers if isinstance(container, BarContainer))
    order = np.argsort(-np.abs(result.values[:, 2]))
    assert row_names(ax) == [result.feature_names[index] for index in order]
    np.testing.assert_allclose(bars.datavalues, result.values[order, 2])
    whiskers = np.array(bars.errorbar.lines[2][0].get_segments())[..., 0]
    np.testing.assert_allclose(whiskers.T, np.array(result.interval())[:, order, 2])


def test_a_waterfall_runs_from_none_to_all(ax):
    result = samples.explanation(111)
    bars = result.plot("waterfall", ax, top=5).patches
    assert len(bars) == 5 and row_names(ax)[-2] == "107 other features"
    assert bars[0].get_x() == pytest.approx(result.base_value)
    assert bars[-1].get_x() + bars[-1].get_width() == pytest.approx(result.full_value)


def test_a_beeswarm_has_a_dot_for_each_state(ax):
    result = samples.many()
    result.plot(ax=ax)
    for row, (name, dots) in enumerate(zip(row_names(ax), ax.collections, strict=True)):
        x, y = dots.get_offsets().T
        np.testing.assert_allclose(x, result.for_action().values[:, result.feature_names.index(name)])
        assert (np.abs(y - row) < 0.5).all()


def test_overlays_put_each_value_on_its_cells_and_zero_in_the_middle():
    for result, layer in ((samples.board(), lambda ax: ax.collections[0]), (samples.image(), lambda ax: ax.images[1])):
        drawn = layer(result.plot(ax=Figure().add_subplot()))
        np.testing.assert_array_equal(drawn.get_array(), result.values[result.cells])
        assert drawn.norm(0) == 0.5 and drawn.norm.vmax == np.abs(result.values).max()


def test_a_grid_averages_the_states_in_a_cell(ax):
    result = gridworld()
    mesh = result.plot("grid", ax, feature="y").collections[0]
    first, second, *rest = result.values[:, 1]
    np.testing.assert_allclose(mesh.get_array().filled(np.nan), [[first, second], [np.nan, np.mean(rest)]])
    assert ax.get_xlim() == (0.5, 2.5) and ax.get_ylim() == (4.5, 6.5)


def test_interactions_sit_under_their_names(ax):
    result = samples.explanation(effects=True)
    image = result.plot("interactions", ax).images[0].get_array()
    row, column = (result.feature_names.index(name) for name in (row_names(ax)[2], ax.get_xticklabels()[1].get_text()))
    assert image[2, 1] == result.effects.interactions[row, column]


def test_a_timeline_smooths_and_keeps_a_faulty_sensor_however_small():
    result, ax = samples.episode(111), Figure().add_axes((0.1, 0.1, 0.8, 0.8))
    assert result.plot(ax=ax, smooth=3) is ax and row_names(ax)[-1] == "sensor_110"
    feature = result.feature_names.index(row_names(ax)[0])
    taken = [result.values[step, feature, result.actions[step]] for step in (9, 10, 11)]
    assert ax.images[0].get_array()[0, 10] == pytest.approx(np.mean(taken))


def test_a_timeline_of_continuous_actions_shares_out_their_distance_from_blind(ax):
    steps = Explanation.stack([samples.continuous(seed=seed) for seed in range(40)])
    result = dataclasses.replace(samples.episode(), explanation=steps, actions=steps.full_value)
    drawn = result.plot(ax=ax).images[0].get_array()
    np.testing.assert_allclose(drawn.sum(axis=0), np.linalg.norm(steps.full_value - steps.base_value, axis=1))


def test_without_axes_a_plot_makes_a_pyplot_figure():
    pyplot.switch_backend("agg")
    ax = samples.selection().plot()
    assert ax.figure is pyplot.gcf()
    pyplot.close(ax.figure)


@pytest.mark.parametrize(
    ("result", "kind", "message"),
    [
        (samples.explanation(), "pie", "Choose from bars"),
        (samples.explanation(), "beeswarm", "explain_many"),
        (samples.explanation(), "overlay", "not a board"),
        (samples.explanation(), "interactions", "effects=True"),
        (samples.explanation(), "timeline", "explain_episode"),
        (samples.many(), "waterfall", r"result\[i\]"),
        (samples.many(), "grid", "position="),
        (samples.continuous(), "waterfall", r"for_action\('torque_0'\)"),
        (samples.evaluation(), None, "no plot"),
    ],
)
def test_a_plot_that_does_not_fit_says_what_would(result, kind, message, ax):
    with pytest.raises(InputError, match=message):
        result.plot(kind, ax)
