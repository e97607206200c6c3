"""An explainer as a NumPy `.npz` file of plain arrays, with evidence of the agent and env that it was fitted for."""

import json
import os
import zipfile
import zlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sverl_gym.arrays import thin
from sverl_gym.conditionals import Fitted, Visits
from sverl_gym.conditionals.surrogate import Surrogate
from sverl_gym.errors import InputError
from sverl_gym.explainer.fitting import FitCache
from sverl_gym.explainer.problem import Problem
from sverl_gym.files import replacing
from sverl_gym.judging.comparing import differing_statistic
from sverl_gym.judging.routes import follow
from sverl_gym.randomness import private_globals
from sverl_gym.rollouts.masking import split_masks
from sverl_gym.rollouts.occupancy import Episodes
from sverl_gym.simulator import Start

FORMAT, VERSION = "sverl_gym.Explainer", 2

_OPTIONS = ("method", "conditional", "n_states", "gamma", "horizon", "deterministic", "seed")
_TRAJECTORY = ("seeds", "lengths", "actions", "outcomes", "limit")
_STATES_COMPARED = 4000
_EVIDENCE_NUMBERS = 2**15


def save(path: str | os.PathLike[str], problem: Problem, fits: FitCache | None) -> None:
    """`fits` is None for an explainer that works exactly, and so has nothing fitted."""
    if not isinstance(problem.options.conditional, str):
        raise InputError("An explainer with your own conditional cannot be saved: that would need pickle.")
    if fits:
        fits.fit()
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

    def restore(self, problem: Problem, fits: FitCache) -> None:
        """Check that the problem is the one that was saved, and hand it the saved features, states and fits."""
        if problem.name != self.header["env"] or len(self.arrays["owner"]) != problem.layout.n_columns:
            raise self._another_env(f"and this one is {problem.name}")
        fitted = Fitted.from_arrays(conditional) if (conditional := self._under("conditional/")) else None
        problem.logged = self.arrays.get("logged")
        problem.regroup(tuple(self.header["feature_names"]), self.arrays["owner"])
        problem.examine(needs_env=False)
        if problem.logged is None and not _same_episodes(problem, self._under("env/")):
            raise self._another_env("with other settings or wrappers")
        saved = self._under("agent/")
        if not _alike(_behaviour(problem, saved.pop("rows")), saved):
            raise InputError(
                f"{self.path} was fitted for another agent (a {self.header['agent']}): this one acts or values "
                "differently on the same states. Pass the original agent, or make a new Explainer."
            )
        if fitted:
            fits.adopt(fitted)
            if problem.logged is None and (difference := _differing_states(problem, fits.conditional)):
                raise self._another_env(f"with other states: here against there, {difference}")
        for kind, count in self.header["surrogates"].items():
            fits.surrogates[kind] = [Surrogate.from_arrays(self._under(f"surrogate/{kind}/{i}/")) for i in range(count)]

    def _another_env(self, how: str) -> InputError:
        return InputError(
            f"{self.path} was fitted for another env ({self.header['env']}, {how}). Pass the original env, or make a "
            "new Explainer."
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


def _trajectory(problem: Problem) -> dict[str, np.ndarray]:
    """The first actions of some of the agent's episodes, and what the env does under them."""
    pilot = problem.occupancy.pilot
    # A chaotic env magnifies rounding, which differs between machines, so only discrete envs are followed far.
    steps = 200 if problem.layout.columns.discrete.all() else 8
    steps = int(np.clip(_EVIDENCE_NUMBERS // problem.layout.n_columns // len(pilot.seeds), 1, steps))
    scripts = {
        "seeds": pilot.seeds,
        "lengths": np.minimum(pilot.lengths, steps),
        "actions": pilot.actions[pilot.step_of < steps],
    }
    return scripts | {"outcomes": _outcomes(problem, scripts), "limit": np.array(problem.world.profile.time_limit or 0)}


def _outcomes(problem: Problem, scripts: dict[str, np.ndarray]) -> np.ndarray:
    """After each action: the row, the reward, and whether the episode ended."""
    steps = []
    for seed, actions in zip(
        scripts["seeds"].tolist(), np.split(scripts["actions"], scripts["lengths"].cumsum()[:-1]), strict=True
    ):
        with problem.world.simulator.open([Start()], [seed]) as fleet:
            fleet.forgiving = True
            steps += list(follow(fleet, actions))
    return np.array([np.delete(step, slice(problem.layout.n_columns, -2)) for step in steps])


def _same_episodes(problem: Problem, saved: dict[str, np.ndarray]) -> bool:
    """Whether the env does what it did, where a seed decides that. The saved limit may be an earlier one of its own."""
    profile = problem.world.profile
    if profile.time_limit and (
        not saved["limit"]
        or saved["limit"] > profile.time_limit
        or (saved["limit"] < profile.time_limit and not profile.clock)
    ):
        return False
    return (
        not profile.repeatable
        or bool(profile.cycle)
        or _alike({"outcomes": _outcomes(problem, saved)}, {"outcomes": saved["outcomes"]})
    )


def _differing_states(problem: Problem, fitted: Fitted) -> str | None:
    """How whole episodes here differ from those that were fitted on, if they do."""

    def states_alone(rows: np.ndarray, lengths: np.ndarray) -> Episodes:
        return replace(Episodes.of_states(rows[:, : problem.layout.n_columns], None), lengths=lengths)

    visits, here = Visits.pool(fitted.visits), problem.occupancy.at_least(_STATES_COMPARED)
    lengths = np.bincount(visits.episodes)
    lengths = lengths[: lengths.cumsum().searchsorted(4 * _STATES_COMPARED) + 1]
    return differing_statistic(
        states_alone(here.rows, here.lengths), states_alone(visits.rows[: lengths.sum()], lengths), problem.features
    )


def _alike(found: dict[str, np.ndarray], saved: dict[str, np.ndarray]) -> bool:
    return found.keys() == saved.keys() and all(
        found[name].shape == array.shape and np.allclose(found[name], array, rtol=1e-3, atol=1e-4)
        for name, array in saved.items()
    )
