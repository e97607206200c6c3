"""The observation that `--state` gives, however it was typed, pasted or saved."""

import ast
import re
from pathlib import Path
from typing import Any

import numpy as np
lazy from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sverl_gym.errors import InputError
from sverl_gym.features import Layout, read_state

_FILES = (".npy", ".json", ".txt", ".csv")
_GAP = re.compile(r"(?<=[\d.\])])(?:\s*;\s*|\s+)(?=[-+\d.\[(])")
"""Spaces or a semicolon between two items, where Python wants a comma."""
_DRESSING = re.compile(r",\s*dtype=[\w.]+|\b(?:np\.|numpy\.|torch\.)?(?:array|tensor|(?:float|u?int)\d+)(?=\()")
"""What NumPy and torch print around the numbers."""
_EMPTY_ROW = re.compile(r"^[,;\s]+$", re.MULTILINE)
_BRACKETED = re.compile(r"(?<![\w.])\(\s*[\d.][\d.eE+-]*\s*\)")
"""One unsigned number in round brackets of its own, which is how accountants write a negative one."""


def parse_state(text: str) -> Any:
    """Numbers, nested lists or a dict, from Python, JSON or NumPy's printed form, or from a file that holds one."""
    if text.lower().endswith(_FILES):
        file = Path(text).expanduser()
        try:
            if file.suffix.lower() == ".npy":
                return np.load(file, allow_pickle=False)
            text = file.read_text("utf-8-sig")
        except (OSError, ValueError, EOFError) as error:
            raise InputError(f"--state names the file {file}, which cannot be read: {error}") from error
    if bracketed := _BRACKETED.search(text):
        number = bracketed[0][1:-1].strip()
        raise InputError(
            f"--state holds {bracketed[0]}, which is how accountants and spreadsheets write a negative number. Write "
            f"-{number} or {number}, without the brackets."
        )
    plain = _DRESSING.sub("", _EMPTY_ROW.sub("", text).strip().replace("\N{MINUS SIGN}", "-"))
    if re.search(r"\d,\d", plain) and re.search(r"\d[\s;]+[-+\d]", plain):
        raise InputError(f"In --state {text[:60]!r}, a comma could be a decimal mark. Write decimals with a point.")
    if "..." in plain:
        raise InputError("--state has numbers left out as '...'. Save it with numpy.save and name the file.")
    try:
        return ast.literal_eval(" ".join(_GAP.sub(",", plain).split()))
    except ValueError, SyntaxError, TypeError:
        raise InputError(
            f"--state {text[:60]!r} is not an observation. Give finite numbers such as 0,0,0.1,0.5, a quoted list or "
            f"dict, or a file that ends in {', '.join(_FILES)}."
        ) from None


def normalized(state: Any, env: Any) -> Any:
    """A state in the sensor's units, as the env would return it: normalised, if it has a `VecNormalize`."""
    normalizer = unwrap_vec_normalize(env) if isinstance(env, VecEnv) else None
    if normalizer is None:
        return state
    frame = Layout(normalizer.venv.observation_space)
    layout = frame if env is normalizer else Layout(env.observation_space)
    # Checked first, because normalising would broadcast a state of the wrong shape into a right one.
    row = read_state(layout, state).astype(float)
    for columns in _frames(layout, frame):
        observation = normalizer.normalize_obs(frame.decode(row[columns]))
        if not np.allclose(frame.encode(normalizer.unnormalize_obs(observation)), row[columns], rtol=1e-3, atol=1e-3):
            raise InputError(
                "--state lies so far from the states of training that VecNormalize would clip it. Give it in the "
                "sensor's own units, not normalised."
            )
        row[columns] = np.hstack([np.ravel(leaf.pick(observation)) for leaf in frame.leaves])
    return Layout(env.observation_space).decode(row)


def _frames(layout: Layout, frame: Layout) -> np.ndarray:
    """The columns `(n_frames, n)` of each observation that a `VecFrameStack` has joined."""
    count, blocks = layout.n_columns // frame.n_columns, []
    for stacked, single in zip(layout.leaves, frame.leaves, strict=True):
        columns = np.arange(layout.n_columns)[stacked.columns].reshape(stacked.shape or (1,))
        axis = 0 if stacked.shape[:1] != single.shape[:1] else -1
        blocks.append(np.reshape(np.split(columns, count, axis), (count, -1)))
    return np.hstack(blocks)
