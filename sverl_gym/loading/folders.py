"""Finding the files of a training run, and what they say about its env."""

import os
import reprlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from sverl_gym.errors import InputError
from sverl_gym.loading.settings import PythonName, Settings

type WrapperCall = tuple[str, dict[str, Any]]
"""A wrapper's dotted name, and its arguments."""

_STATISTICS = ("vecnormalize.pkl", "vec_normalize.pkl")
_MOST_LISTED = 8


@dataclass(frozen=True)
class Run:
    """What is known of a training run. Outside an RL Zoo folder, that is only its files."""

    model: Path
    statistics: Path | None = None
    algo: str | None = None
    env_id: str | None = None
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    packages: tuple[str, ...] = ()
    wrappers: tuple[WrapperCall, ...] = ()
    vec_wrappers: tuple[WrapperCall, ...] = ()
    frame_stack: int = 0
    notes: tuple[str, ...] = ()


def find_run(path: str | os.PathLike[str], statistics: str | os.PathLike[str] | None) -> Run:
    """The run that a model's file or a folder belongs to. `statistics` takes the place of the run's own file.

    RL Zoo writes `RUN/ENV.zip`, with `args.yml`, `config.yml` and `vecnormalize.pkl` in `RUN/ENV/`. On the Hugging
    Face hub they all lie side by side.
    """
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"The path must name a model's zip file or an RL Zoo folder; got {reprlib.repr(path)}.")
    given = None if statistics is None else _existing(statistics, "VecNormalize", ".pkl")
    folder, model = Path(path).expanduser(), None
    # `model.save("run")` writes run.zip, which may lie beside a folder of that name.
    if not folder.is_dir() or (not any(folder.glob("*.zip")) and Path(f"{folder}.zip").is_file()):
        model = _existing(folder, "model", ".zip")
        folder = model.parent
    elif not any(folder.glob("*.zip")) and (folder / "args.yml").is_file():
        folder = folder.resolve().parent
    if home := _home_of_settings(folder, model):
        return _zoo_run(folder, home, model, given)
    run = Run(model or _model_in(folder, []), given)
    if given or len(list(folder.glob("*.zip"))) > 1 or not (found := _statistics_in(folder)):
        return run
    notes = (f"The agent plays under the statistics in {found}, which lies beside it.",) if model else ()
    return replace(run, statistics=found, notes=notes)


def _existing(path: str | os.PathLike[str], what: str, suffix: str) -> Path:
    file = Path(path).expanduser()
    for candidate in (file, Path(f"{file}{suffix}")):
        if candidate.is_file():
            return candidate
    problem = f"is a folder. Name the {suffix} file in it" if file.is_dir() else "does not exist"
    raise InputError(f"The {what} file {file} {problem}.")


def _home_of_settings(folder: Path, model: Path | None) -> Path | None:
    """Where the zoo's YAML files of this folder lie. Other programs use the same names for theirs."""
    inner = {file.parent for name in ("args.yml", "config.yml") for file in folder.glob(f"*/{name}")}
    homes = [home for home in sorted(inner) if not any(home.glob("*.zip")) and _is_the_zoos(home)]
    if len(homes) > 1:
        homes = [home for home in homes if model and home.name == model.stem]
    if homes:
        return homes[0]
    args = Settings(folder / "args.yml")
    return folder if "env" in args and ("algo" in args or model is None) else None


def _is_the_zoos(home: Path) -> bool:
    """The zoo names the inner folder after the env, as it does the final model and the run."""
    return Path(f"{home}.zip").is_file() or home.resolve().parent.name.startswith(f"{home.name}_") or _names_env(home)


def _names_env(home: Path) -> bool:
    env_id = Settings(home / "args.yml").get("env", object, "")
    return isinstance(env_id, str) and env_id.replace("/", "-") == home.name


def _model_in(folder: Path, stems: list[str]) -> Path:
    """The first of the files with these names, or else the only one."""
    files = sorted(file for file in folder.glob("*.zip") if file.name != "train_eval_metrics.zip")
    chosen = [file for stem in stems for file in files if file.stem == stem][:1] or files
    if len(chosen) == 1:
        return chosen[0]
    if files:
        raise InputError(f"{folder} holds several models. Name one of {_listed(files)}.")
    below = sorted({file.parent for pattern in ("*/*.zip", "*/*/*.zip") for file in folder.glob(pattern)})
    cure = f"Name one of the folders {_listed(below)}" if below else "Name the file that model.save wrote"
    raise InputError(f"{folder} holds no model's zip file. {cure}.")


def _listed(paths: list[Path]) -> str:
    more = f" and {len(paths) - _MOST_LISTED} more" if len(paths) > _MOST_LISTED else ""
    return ", ".join(map(str, paths[:_MOST_LISTED])) + more


def _statistics_in(folder: Path) -> Path | None:
    return next((folder / name for name in _STATISTICS if (folder / name).is_file()), None)


def _zoo_run(folder: Path, home: Path, model: Path | None, statistics: Path | None) -> Run:
    args, config = Settings(home / "args.yml"), Settings(home / "config.yml")
    algo, env_id = args.get("algo", str, "ppo"), args.get("env", str, "CartPole-v1") or home.name
    name = env_id.replace("/", "-")
    model = model or _model_in(folder, [name, f"{algo}-{name}", "best_model"])
    if not config.exists:
        raise InputError(f"{config.file} is missing. It lists the env's wrappers, so copy it from the training run.")
    if statistics is None and config.get("normalize", bool | str | dict, "true") not in (None, False):
        statistics = _statistics_in(home)
        if statistics is None:
            raise InputError(
                f"{config.file} says that the agent was trained under VecNormalize, and {home / _STATISTICS[0]} is "
                "missing. Copy it from the training run, or name it with vecnormalize= (--vecnormalize)."
            )
    kwargs = _env_kwargs(args) or _env_kwargs(config)  # as in training, the command line's replace the file's
    frames = config.get("frame_stack", int, "4") or 0
    if frames < 0:
        raise InputError(f"In {config.file}, frame_stack is {frames}. It should be like 4.")
    return Run(
        model,
        statistics,
        algo,
        env_id,
        env_kwargs={key: value for key, value in kwargs.items() if (key, value) != ("render_mode", "human")},
        packages=tuple(map(str, args.get("gym_packages", list, "[my_envs]") or ())),
        wrappers=_wrappers(config, "env_wrapper"),
        vec_wrappers=_wrappers(config, "vec_env_wrapper"),
        frame_stack=frames,
    )


def _env_kwargs(settings: Settings) -> dict[str, Any]:
    return settings.plain("env_kwargs", settings.get("env_kwargs", dict, "{g: 9.8}") or {})


def _wrappers(config: Settings, key: str) -> tuple[WrapperCall, ...]:
    """The zoo takes one wrapper or a list, and each as a name or as `{name: arguments}`."""
    listed = config.get(key, object, "")
    calls = []
    for entry in listed if isinstance(listed, list | tuple) else [] if listed is None else [listed]:
        name, arguments = next(iter(entry.items())) if isinstance(entry, dict) and len(entry) == 1 else (entry, None)
        name = name.dotted if isinstance(name, PythonName) else config.plain(key, name)
        if not isinstance(name, str) or not isinstance(arguments, dict | None):
            raise InputError(
                f"In {config.file}, {key} lists {reprlib.repr(entry)}. A wrapper is given as module.Class, or as "
                "{module.Class: {argument: value}}. Check the indentation."
            )
        calls.append((name, config.plain(key, arguments or {})))
    return tuple(calls)
