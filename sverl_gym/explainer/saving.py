"""An explainer as a NumPy `.npz` file of plain arrays, with evidence of the agent and env that it was fitted for."""

import json
import os
import zipfile
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from sverl_gym.conditionals import Fitted
from sverl_gym.conditionals.interface import thin
from sverl_gym.conditionals.surrogate import Surrogate
from sverl_gym.errors import InputError
from sverl_gym.explainer.fitting import Fits
from sverl_gym.explainer.problem import Problem
from sverl_gym.files import replacing
from sverl_gym.randomness import private_globals
from sverl_gym.rollouts.masking import split_masks
from sverl_gym.simulator.probing import side_by_side

FORMAT, VERSION = "sverl_gym.Explainer", 1

_OPTIONS = ("method", "conditional", "n_states", "gamma", "horizon", "deterministic", "seed")
_TRAJECTORY = ("seeds", "lengths", "actions", "outcomes", "limit")
_EVIDENCE_NUMBERS = 2**15


def save(path: str | os.PathLike[str], problem: Problem, fits: Fits | None) -> None:
    """`fits` is None for an explainer that works exactly, and so has nothing fitted."""
    if not isinstance(problem.options.conditional, str):
        raise InputError("An explainer with your own conditional cannot be saved: that would need pickle.")
    arrays: dict[str, Any] = {"owner": problem.features.owner}
    if problem.logged is not None:
        arrays["logged"] = problem.logged
    else:
        arrays |= _prefixed("env/", _trajectory(problem))
    if fits:
        arrays |= _prefixed("conditional/", fits.conditional.to_arrays())
        if problem.options.conditional == "surrogate" and not fits.surrogates:
            fits.models("policy")
        for kind, models in fits.surrogates.items():
            for index, model in enumerate(models):
                arrays |= _prefixed(f"surrogate/{kind}/{index}/", model.to_arrays())
    seen = fits.conditional.visits[0].rows if fits else problem.occupancy.pilot.visits().rows
    arrays["agent/rows"] = thin(seen, max(_EVIDENCE_NUMBERS // seen.shape[1], 8))
    arrays |= _prefixed("agent/", _behaviour(problem, arrays["agent/rows"]))
    header = {
        "format": FORMAT,
        "version": VERSION,
        "agent": problem.policy.name,
        "env": problem.name,
        "options": {name: getattr(problem.options, name) for name in _OPTIONS},
        "feature_names": problem.features.names,
        "surrogates": {kind: len(models) for kind, models in fits.surrogates.items()} if fits else {},
    }
    with replacing(path) as file:
        np.savez_compressed(file, header=np.array(json.dumps(header)), **arrays)


@dataclass(frozen=True)
class Saved:
    path: str
    header: dict[str, Any]
    arrays: dict[str, np.ndarray]

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Saved:
        try:
            with open(os.path.expanduser(path), "rb") as file, np.load(file, allow_pickle=False) as archive:
                arrays = dict(archive)
            header = json.loads(str(arrays.pop("header")))
            if header["format"] != FORMAT:
                raise ValueError(f"it holds a {header['format']}")
            if header["version"] <= VERSION:
                _require_entries(header, arrays)
        except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(
                f"{path} is not a whole file from Explainer.save ({error!r}). Fit and save it again."
            ) from error
        if header["version"] > VERSION:
            raise InputError(
                f"{path} has format version {header['version']}, and this release reads up to {VERSION}. Upgrade it."
            )
        return cls(str(path), header, arrays)

    def restore(self, problem: Problem, fits: Fits) -> None:
        """Check that the problem is the one that was saved, and hand it the saved features, states and fits."""
        problem.logged = self.arrays.get("logged")
        self._require_same_env(problem)
        saved = self._under("agent/")
        if not _alike(_behaviour(problem, saved.pop("rows")), saved):
            raise InputError(
                f"{self.path} was fitted for another agent (a {self.header['agent']}): this one acts or values "
                "differently on the same states. Pass the original agent, or make a new Explainer."
            )
        problem.regroup(tuple(self.header["feature_names"]), self.arrays["owner"])
        if conditional := self._under("conditional/"):
            fits.conditional = Fitted.from_arrays(conditional)
        for kind, count in self.header["surrogates"].items():
            fits.surrogates[kind] = [Surrogate.from_arrays(self._under(f"surrogate/{kind}/{i}/")) for i in range(count)]

    def _require_same_env(self, problem: Problem) -> None:
        saved = self._under("env/")
        same = problem.name == self.header["env"] and len(self.arrays["owner"]) == problem.layout.n_columns
        if not same or (saved and not _alike(_trajectory(problem, saved), saved)):
            how = "with other settings or wrappers" if same else f"and this one is {problem.name}"
            raise InputError(
                f"{self.path} was fitted for another env ({self.header['env']}, {how}). Pass the original env, or "
                "make a new Explainer."
            )

    def _under(self, prefix: str) -> dict[str, np.ndarray]:
        return {name.removeprefix(prefix): array for name, array in self.arrays.items() if name.startswith(prefix)}


def _require_entries(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
    """Raise KeyError or ValueError if the file lacks anything that loading reads. A fit checks its own arrays."""
    wanted = {"owner", "agent/rows", "agent/actions"}
    wanted |= set() if "logged" in arrays else {f"env/{name}" for name in _TRAJECTORY}
    lacking = (wanted - arrays.keys()) | ({"agent", "env", "surrogates"} - header.keys())
    if lacking := lacking | (set(_OPTIONS) ^ set(header["options"])):
        raise KeyError(min(lacking))
    if set(arrays["owner"].tolist()) != set(range(len(header["feature_names"]))):
        raise ValueError("its columns do not match its features")


def _prefixed(prefix: str, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {prefix + name: array for name, array in arrays.items()}


def _behaviour(problem: Problem, rows: np.ndarray) -> dict[str, np.ndarray]:
    """What the agent does and predicts at some visited states."""
    policy, (rows, legal) = problem.policy, split_masks(rows, problem.layout.n_columns)
    with private_globals(0):
        actions = policy.act(rows, np.random.default_rng(0), legal)[0] if policy.opaque else policy.outputs(rows, legal)
        return {"actions": actions} | ({"values": policy.value(rows, legal)} if policy.has_value else {})


def _trajectory(problem: Problem, saved: dict[str, np.ndarray] | None = None) -> dict[str, np.ndarray]:
    """What the env does under the first actions of some of the agent's episodes, or under those that were saved."""
    simulator = problem.simulator
    if saved is None:
        pilot = problem.occupancy.pilot
        # A chaotic env magnifies rounding, which differs between machines, so only discrete envs are followed far.
        steps = 200 if problem.layout.columns.discrete.all() else 8
        steps = int(np.clip(_EVIDENCE_NUMBERS // problem.layout.n_columns // len(pilot.seeds), 1, steps))
        saved = {
            "seeds": pilot.seeds,
            "lengths": np.minimum(pilot.lengths, steps),
            "actions": pilot.actions[pilot.step_of < steps],
        }
    scripts = np.split(saved["actions"], saved["lengths"].cumsum()[:-1])
    outcomes = [
        side_by_side([simulator.begin(int(seed))[0]], script, problem.layout)[0]
        for seed, script in zip(saved["seeds"], scripts, strict=True)
    ]
    return saved | {"outcomes": np.concatenate(outcomes), "limit": np.array(simulator.clocks.limit or 0)}


def _alike(found: dict[str, np.ndarray], saved: dict[str, np.ndarray]) -> bool:
    return found.keys() == saved.keys() and all(
        found[name].shape == array.shape and np.allclose(found[name], array, rtol=1e-3, atol=1e-4)
        for name, array in saved.items()
    )
