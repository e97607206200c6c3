import subprocess
import sys

import numpy as np
import pytest

from sverl_gym.cli.arguments import parse
from sverl_gym.cli.state_option import parse_state
from sverl_gym.errors import InputError

EXPLAIN = ["explain", "model.zip", "--env", "Toy-v0"]
STATE = [-0.5, 0.0, 1e-3, -2.0]


@pytest.mark.parametrize(
    "words",
    [
        ["-0.5,0,1e-3,-2"],
        ["-0.5", "0", "1e-3", "-2"],
        ["[-.5,", "0,", "0.001,", "-2]"],
        ["-0.5; 0; 0.001; -2"],
        ["\N{MINUS SIGN}0.5, 0, 0.001, \N{MINUS SIGN}2"],
        [str(np.array(STATE))],
        [repr(np.array(STATE, np.float32))],
        [repr(list(np.array(STATE)))],
        [repr(tuple(np.array(STATE)))],
        ["tensor([-0.5000,  0.0000,\n  0.0010, -2.0000])"],
    ],
)
def test_states_as_people_type_them(words):
    arguments = parse(["explain", "--state", *words, "model.zip", "--env", "Toy-v0", "-o", "a.json"])
    assert list(parse_state(arguments.state)) == STATE
    assert (arguments.model, arguments.output) == ("model.zip", ["a.json"])


def test_nested_states_and_files(tmp_path):
    table = np.arange(6.0).reshape(2, 3)
    assert parse_state(str(table)) == table.tolist()
    assert parse_state('{"goal": [1,0], "cell": 3}') == {"goal": [1, 0], "cell": 3}
    assert parse_state("(14, 10, False)") == (14, 10, False)
    np.save(tmp_path / "state.npy", STATE)
    np.savetxt(tmp_path / "state.txt", STATE)
    (tmp_path / "state.json").write_text(str(STATE), encoding="utf-8-sig")
    (tmp_path / "state.csv").write_text("-0.5,0,0.001,-2\n,,,\n,,,\n")
    for name in ("state.npy", "state.txt", "state.json", "state.csv"):
        assert list(parse_state(str(tmp_path / name))) == STATE


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0,1 0,2", "decimal mark"),
        ("0,1;0,2", "decimal mark"),
        ("0,(1.5),2", "accountants.*-1.5 or 1.5"),
        ("(1.5)", "accountants"),
        ("0\t( .5 )", "accountants"),
        ("left", "not an observation"),
        ("", "not an observation"),
        ("0,nan", "finite"),
        ("[1 2 ... 9]", "left out"),
        ("missing.npy", "cannot be read"),
    ],
)
def test_unclear_states_are_refused(text, message):
    with pytest.raises(InputError, match=message):
        parse_state(text)


def test_values_take_their_types():
    pairs = ["is_slippery=false", "map_name=8x8", "g=9.8", "desc=['SF', 'FG']", "path=a=b"]
    options = ["--budget", "2e4", "--scope", "20", "--features", "a, b"]
    arguments = parse([*EXPLAIN, *options, *(f"--env-arg={pair}" for pair in pairs)])
    expected = {"is_slippery": False, "map_name": "8x8", "g": 9.8, "desc": ["SF", "FG"], "path": "a=b"}
    assert dict(arguments.env_arg) == expected
    assert (arguments.budget, arguments.scope, arguments.features) == (20000, 20, ["a", "b"])


@pytest.mark.parametrize(
    "wrong", ["--env-arg slippery", "--budget 1.5", "--seed -1", "--scope all", "--state 1 --step 2", "--state"]
)
def test_wrong_usage_exits_with_2(wrong, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse([*EXPLAIN, *wrong.split()])
    assert wrong.split()[0] in capsys.readouterr().err


def test_help_warns_of_pickles_and_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "sverl_gym", "explain", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "can run code when loaded" in " ".join(done.stdout.split())
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "sverl_gym.cli" in imported and not imported & {"torch", "matplotlib", "scipy", "pandas", "sklearn"}
