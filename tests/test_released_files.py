"""Files that a released version wrote open whole, and give the answers that they gave then."""

import json
from pathlib import Path

import numpy as np
import pytest

import sverl_gym as sv
from sverl_gym.results import Result
from tests.released import EXPLAINERS, question

FOLDER = Path(__file__).parent / "data" / "v1"
TAGS = "Visits Fitted Empirical Marginal Mixture Stack Components Coding Warp Neighbours Summary Network Vae Surrogate"


def load(name, path=None):
    agent, env, _ = EXPLAINERS[name]()
    return sv.Explainer.load(path or FOLDER / f"{name}.npz", agent, env, n_jobs=1, progress=False)


def test_the_files_hold_every_stored_class_and_result_type():
    trees = b""
    for path in FOLDER.glob("*.npz"):
        with np.load(path) as archive:
            trees += b"".join(archive[name].tobytes() for name in archive if name.endswith("tree"))
    assert [tag for tag in TAGS.split() if f'"class": "{tag}"'.encode() not in trees] == []
    types = {json.loads(path.read_text())["type"] for path in FOLDER.glob("*.json")}
    assert types == {"Explanation", "EpisodeExplanation", "Evaluation", "Selection", "CheckReport"}


@pytest.mark.parametrize("name", EXPLAINERS)
def test_an_explainer_gives_the_answer_that_it_gave(name):
    now, then = load(name).explain(question(name), kind="policy"), sv.Explanation.load(FOLDER / f"{name}.json")
    assert (now.method, now.feature_names) == (then.method, then.feature_names)
    assert all(now.settings.get(key) == then.settings.get(key) for key in ("conditional", "n_states", "seed"))
    assert np.all(np.abs(now.values - then.values) <= 4 * np.hypot(now.stderr, then.stderr) + 1e-9)


def assert_holds(new, old):
    if isinstance(old, dict):
        for key in old.keys() - {"zlib"}:
            assert_holds(new[key], old[key])
    else:
        assert new == old


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.json")), ids=lambda path: path.stem)
def test_a_result_keeps_every_field(path, tmp_path):
    result = Result.load(path)
    result.save(tmp_path / "again.json")
    assert_holds(json.loads((tmp_path / "again.json").read_text()), json.loads(path.read_text()) | {"version": 2})
    assert result.summary().text()


def test_a_field_with_a_default_may_be_absent_and_no_other(tmp_path):
    document, path = json.loads((FOLDER / "check.json").read_text()), tmp_path / "check.json"
    path.write_text(json.dumps({key: value for key, value in document.items() if key != "notes"}))
    assert sv.CheckReport.load(path).notes == ()
    path.write_text(json.dumps({key: value for key, value in document.items() if key != "agent"}))
    with pytest.raises(sv.InputError, match="'agent' is missing"):
        sv.CheckReport.load(path)


def test_an_explainer_without_one_of_its_entries_is_refused(tmp_path):
    with np.load(FOLDER / "marginal.npz") as archive:
        arrays = dict(archive)
    header = json.loads(str(arrays["header"]))
    damaged = [{name: array for name, array in arrays.items() if name != lost} for lost in arrays]
    damaged += [arrays | {"header": json.dumps({k: v for k, v in header.items() if k != lost})} for lost in header]
    for entries in damaged:
        np.savez(tmp_path / "damaged.npz", **entries)
        with pytest.raises(sv.InputError, match=r"damaged \(|not a whole file"):
            load("marginal", tmp_path / "damaged.npz")
