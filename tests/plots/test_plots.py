import dataclasses
import io
import warnings

import matplotlib
import numpy as np
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import pyplot
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.container import BarContainer
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager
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
    table, image = (plots.figure(result).axes for result in (samples.board(), samples.image()))
    for result, drawn in ((samples.board(), table[0].collections[0]), (samples.image(), image[1].images[0])):
        np.testing.assert_array_equal(drawn.get_array(), result.values[result.cells])
        assert drawn.norm(0) == 0.5 and drawn.norm.vmax == np.abs(result.values).max()


def test_an_images_overlay_leaves_the_frames_own_colours_inside_the_largest_part():
    result = samples.image()
    figure = plots.figure(result)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    pixels = np.asarray(canvas.buffer_rgba())[::-1]
    places = np.argwhere(result.cells == np.abs(result.values).argmax())
    (top, left), (bottom, right) = places.min(axis=0) - 0.5, places.max(axis=0) + 0.5
    for row, column in np.mgrid[4:32:8, 3:48:8].reshape(2, -1).T:
        x, y = figure.axes[0].transData.transform((column, row)).astype(int)
        assert pixels[y, x, :3].tolist() == result.picture[row, column].tolist()
    corners = np.concatenate(figure.axes[0].collections[-1].get_segments())
    assert set(map(tuple, corners)) == {(x, y) for x in (left, right) for y in (top, bottom)}


def test_a_board_has_a_panel_for_its_totals_and_for_each_channel():
    cells, picture = np.arange(24).reshape(2, 4, 3), np.zeros((2, 4, 3))
    picture[1, 3, 2] = 1
    result = samples.explanation(24, cells=cells, picture=picture)
    total, *channels, _ = plots.figure(result).axes
    np.testing.assert_allclose(total.collections[0].get_array(), result.values[cells].sum(axis=2))
    for channel, panel in enumerate(channels):
        np.testing.assert_array_equal(panel.collections[0].get_array(), result.values[cells[..., channel]])
    assert [panel.collections[1].get_offsets().tolist() for panel in channels] == [[], [], [[3, 1]]]
    by_cell = samples.explanation(8, cells=cells // 3)
    np.testing.assert_allclose(plots.figure(by_cell).axes[0].collections[0].get_array().ravel(), by_cell.values)


def test_names_are_drawn_with_an_installed_font_that_has_their_glyphs(tmp_path, monkeypatch):
    pen, builder = TTGlyphPen(None), FontBuilder(1000)
    pen.moveTo((0, 0))
    pen.lineTo((0, 700))
    pen.lineTo((700, 0))
    pen.closePath()
    glyph = pen.glyph()
    builder.setupGlyphOrder([".notdef", "wedge"])
    builder.setupCharacterMap(dict.fromkeys(map(ord, "位置速度"), "wedge"))
    builder.setupGlyf({".notdef": glyph, "wedge": glyph})
    builder.setupHorizontalMetrics({".notdef": (800, 0), "wedge": (800, 0)})
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    builder.setupNameTable({"familyName": "Wedge", "styleName": "Regular"})
    builder.setupOS2()
    builder.setupPost()
    builder.save(tmp_path / "wedge.ttf")
    monkeypatch.setattr(fontManager, "ttflist", fontManager.ttflist.copy())
    fontManager.addfont(tmp_path / "wedge.ttf")
    before = dict.copy(matplotlib.rcParams)
    with warnings.catch_warnings(action="error", category=UserWarning):  # a missing glyph warns
        for kind in ("bars", "waterfall"):
            figure = plots.figure(samples.explanation(2, feature_names=["位置", "速度"]), kind)
            figure.savefig(io.BytesIO(), format="png", dpi=40)
            assert any("位置" in name for name in row_names(figure.axes[0]))
    assert dict.copy(matplotlib.rcParams) == before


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
