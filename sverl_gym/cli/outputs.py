"""The files that commands write, whose endings choose their format."""

import os
from collections.abc import Sequence
from pathlib import Path

lazy from matplotlib.figure import Figure

from sverl_gym.errors import InputError
from sverl_gym.files import replacing
from sverl_gym.reporting import report
from sverl_gym.results import Result
from sverl_gym.results.summary import printable
lazy from sverl_gym import plots

DOCUMENTS = (".json", ".html")
PICTURES = (".png", ".svg", ".pdf")


def writable(names: Sequence[str], endings: Sequence[str] = DOCUMENTS + PICTURES) -> list[Path]:
    """The names as paths, once it is known that they can be written. Call this before the long work."""
    paths = [Path(name).expanduser() for name in names]
    for path in paths:
        if path.is_dir():
            raise InputError(f"Cannot write {path}: it is a folder. Name a file.")
        if path.suffix.lower() not in endings:
            raise InputError(f"Cannot tell what to write to {path}. End its name in one of {', '.join(endings)}.")
        folder = path.resolve().parent
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            problem = "is read-only" if folder.is_dir() else "does not exist"
            raise InputError(f"Cannot write {path}: the folder {folder} {problem}.")
    return paths


def show(result: Result, paths: Sequence[Path]) -> None:
    """Print the result, then write it to each path."""
    print(result)
    for path in paths:
        if path.suffix.lower() == ".json":
            result.save(path)
        elif path.suffix.lower() == ".html":
            report(path, result)
        else:
            save_picture(plots.figure(result), path)
    announce(paths)


def save_picture(figure: Figure, path: Path) -> None:
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=150)


def announce(paths: Sequence[Path]) -> None:
    if paths:
        print("\n" + printable(f"Wrote {' and '.join(map(str, paths))}."))
