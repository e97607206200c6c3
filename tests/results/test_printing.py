import dataclasses
import io
import sys

import numpy as np
import pytest

from sverl_gym.results import Explanation
from sverl_gym.results.summary import NumberFormat
from tests.results import samples
from tests.results.samples import ACTIONS

RESULTS = samples.one_of_each()


def sentences(result):
    return " ".join(str(result).split())


def local(values, stderr, **fields):
    names = [f"f{index}" for index in range(len(values))]
    fields = {"kind": "performance", "scope": "local", "method": "sampled", **fields}
    ends = {"base_value": 100, "full_value": 100 + sum(values)}
    return Explanation(values=values, stderr=stderr, feature_names=names, **ends, **fields)


def test_the_printed_form():
    result = local([2.0, -30.5], [0.25, 1.5], feature_values=[7, 0.125], diagnostics={"main_error": "sampling"})
    assert str(result).splitlines()[:9] == [
        "What is each feature worth at this state, in return?",
        "",
        "Each value is a feature's share of the expected return.",
        "",
        "  feature   reading    value   std. error",
        "  f1          0.125   -30.50         1.50",
        "  f0              7    +2.00         0.25",
        "",
        "With no feature seen at this state, the expected return is 100.0; with all seen, 71.5. The values",
    ]
    assert "raise `budget`" in sentences(result)


@pytest.mark.parametrize("name", RESULTS)
def test_names_stay_text_in_every_display(name):
    result = RESULTS[name]
    assert repr(result) == str(result) and str(result).isascii()
    assert samples.AWKWARD[0] in str(result)
    assert "<script>" not in result._repr_html_() and "&lt;script&gt;" in result._repr_html_()


def test_a_console_without_utf8(monkeypatch):
    console = io.TextIOWrapper(io.BytesIO(), encoding="cp1252")
    monkeypatch.setattr(sys, "stdout", console)
    print(samples.explanation(2, feature_names=["角度", "vitesse_é"]), flush=True)
    assert b"\\u89d2\\u5ea6" in console.buffer.getvalue() and b"vitesse_\xe9" in console.buffer.getvalue()


def test_control_characters_in_names_are_shown_not_obeyed():
    text = str(samples.explanation(2, feature_names=["two\nlines", "\x1b[32mgreen"]))
    assert r"two\nlines" in text and r"\x1b[32mgreen" in text


def test_many_features_and_outputs_stay_short():
    for result in (samples.explanation(111, effects=True), samples.continuous(111, 17), samples.many(111)):
        assert len(str(result).splitlines()) < 55 and "other features" in str(result)


def test_actions_are_named():
    result = samples.explanation(outputs=ACTIONS, action=2)
    assert str(result).startswith("Why does the agent choose 'right' at this state?")
    assert str(result.contrast("left", "stay")).startswith("Why 'left' rather than 'stay' at this state?")
    assert "the Q-value of 'right'" in str(dataclasses.replace(result, kind="q"))
    assert "torque_0 torque_1 torque_2" in sentences(samples.continuous())


@pytest.mark.parametrize(
    ("result", "is_zero"),
    [
        (local([2.5], [1.0]), False),
        (local([2.5] + [0.0] * 30, [1.0] * 31), True),
        (local([2.5] + [0.0] * 30, [1.0] + [0.0] * 30), False),
        (local([1e-14, 0.0], 0, method="exact", scope=3), True),
        (local([1e-4, 0.0], 0, method="exact"), False),
        (local([0.1], [1.0], scope="global"), False),
    ],
)
def test_saying_that_no_value_differs_from_zero(result, is_zero):
    text = sentences(result)
    assert ("No value differs from zero" in text) == ("`scope`" in text and "`horizon`" in text) == is_zero


def test_rounding_error_is_shown_as_zero():
    result = local([3e-15, -1e-15], 0, method="exact")
    assert "e-15" not in str(result) and result.values[0] == 3e-15


def test_numbers_keep_their_meaning():
    write = NumberFormat([238.4, np.nan])
    assert [write(-0.001), write(1.0, 0.002), write(np.inf)] == ["0.0", "1.0 +/- 0.1", "inf"]
    assert NumberFormat(2e-7)(2e-7) == "2.000e-07"
    assert "is 100.000; with all seen, 100.012." in sentences(local([0.012], [0.001]))


def test_an_episode_names_its_key_steps_and_the_faulty_sensor():
    text = sentences(samples.episode())
    assert "lasted 40 steps and earned 20.00" in text and "8 right 50.00 +/- 5.00" in text
    assert "sensor_3 50.0% 20" in text
