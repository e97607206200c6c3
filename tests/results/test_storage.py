import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sverl_gym.errors import InputError, SverlError, TooLargeError
from sverl_gym.results import Explanation, Result, Selection, storage
from tests.results import samples

RESULTS = samples.one_of_each()
VERSION_1 = Path(__file__).parents[1] / "data" / "v1" / "first.json"


def assert_same(first, second):
    assert type(first) is type(second)
    if dataclasses.is_dataclass(first):
        assert_same(vars(first), vars(second))
    elif isinstance(first, dict | frozendict):
        assert first.keys() == second.keys()
        for key in first:
            assert_same(first[key], second[key])
    elif isinstance(first, np.ndarray):
        np.testing.assert_array_equal(first, second, strict=True)
    else:
        np.testing.assert_equal(first, second)


def round_trip(result, path):
    result.save(path)
    json.loads(path.read_text("ascii"), parse_constant=lambda word: pytest.fail(f"{word} is not strict JSON"))
    assert_same(type(result).load(path), result)


@pytest.mark.parametrize("name", RESULTS)
def test_every_result_comes_back_whole(name, tmp_path):
    round_trip(RESULTS[name], tmp_path / "result.json")


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.floats(), min_size=2, max_size=2), st.floats(), st.text() | st.just("NaN"))
def test_any_number_and_name_comes_back(tmp_path_factory, values, number, text):
    fields = {"values": values, "base_value": number, "feature_names": (text, "b"), "settings": {text: [number, text]}}
    result = dataclasses.replace(samples.explanation(2), **fields)
    round_trip(result, tmp_path_factory.getbasetemp() / "any.json")


def test_a_version_1_file_opens():
    result = Explanation.load(VERSION_1)
    assert result.values.tolist() == [[0.25, -0.25], [-0.5, 0.5]] and np.isnan(result.feature_values[1])
    assert result.settings["budget"] == np.inf and str(result).startswith("Why does the agent choose 'right'")
    np.testing.assert_allclose(result.contrast("right", "left").stderr, [0.1, 0.2])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": "other"}, "not a saved result"),
        ({"version": 3}, "Upgrade"),
        ({"version": "1"}, "damaged: its version"),
        ({"type": "Popen"}, "damaged: its type"),
        ({"extra": 1}, "'extra' is unknown"),
        ({"values": [[1, 2], [3]]}, "in 'values'.*not a number"),
        ({"values": [[1, "2,5"], [3, 4]]}, "'2,5' is not a number"),
        ({"values": [1, 2]}, "shape"),
        ({"action": 2}, "not an index"),
        ({"feature_names": "ab"}, "in 'feature_names'"),
        ({"deviations": {"dtype": "<f8", "shape": [2], "zlib": "AAAA"}}, "damaged"),
        ({"deviations": {"dtype": "O", "shape": [2], "zlib": ""}}, "damaged"),
    ],
)
def test_a_wrong_file_is_refused(change, message, tmp_path):
    path = tmp_path / "wrong.json"
    path.write_text(json.dumps(json.loads(VERSION_1.read_text()) | change))
    with pytest.raises(InputError, match=message):
        Explanation.load(path)


def test_any_field_of_the_wrong_type_is_refused_or_harmless(tmp_path):
    path, document = tmp_path / "wrong.json", json.loads(VERSION_1.read_text())
    for key in document:
        for junk in (None, "text", -3, 1.5, [], [[]], {}):
            path.write_text(json.dumps(document | {key: junk}))
            try:
                result = Result.load(path)
            except SverlError:
                continue
            assert "-0.25" in str(result), (key, junk)


@pytest.mark.parametrize(
    "content", [b"", b"[1]", b"\x80\x04pickle", VERSION_1.read_bytes()[:200], b"[" * 10**5], ids=len
)
def test_other_content_is_refused(content, tmp_path):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(InputError, match="`save` wrote"):
        Explanation.load(tmp_path / "file")


def test_the_wrong_loader_names_the_right_one():
    with pytest.raises(InputError, match=r"Explanation\.load"):
        Selection.load(VERSION_1)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "result.json"
    RESULTS["evaluation"].save(path)
    monkeypatch.setattr(storage, "MOST_BYTES", 1000)
    with pytest.raises(TooLargeError):
        RESULTS["episode"].save(path)
    assert Result.load(path) == RESULTS["evaluation"] and list(tmp_path.iterdir()) == [path]
