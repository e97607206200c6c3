"""What every result can do: print, show in a notebook, plot, save and load."""

import os
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

lazy from matplotlib.axes import Axes

from sverl_gym.errors import InputError
from sverl_gym.results import storage
from sverl_gym.results.frozen import Frozen
from sverl_gym.results.summary import Summary
lazy from sverl_gym.plots import plot


class Result(Frozen, ABC):
    """Base of the library's results.

    `tag` is the type's name in files, and never changes. A field that is added needs a default, for older files.
    """

    _known: ClassVar[dict[str, type[Result]]] = {}
    _tag: ClassVar[str]

    def __init_subclass__(cls, tag: str | None = None) -> None:
        if tag:
            cls._tag, Result._known[tag] = tag, cls

    @abstractmethod
    def summary(self) -> Summary:
        """The result in plain words and tables, as the console, notebooks and the report show it."""

    def __repr__(self) -> str:
        return self.summary().text()

    def _repr_html_(self) -> str:
        return self.summary().html()

    def plot(self, kind: str | None = None, ax: Axes | None = None, **options: Any) -> Axes:
        """Draw the result on `ax`, or on a new pyplot figure, and return the axes.

        `kind` names a function of `sverl_gym.plots`, which receives the options: "bars", "waterfall", "beeswarm",
        "overlay", "interactions", "timeline", "curve", "comparison" or "map". The default suits the result.
        """
        return plot(self, kind, ax, **options)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the whole result as versioned JSON. If that fails, an older file at `path` stays whole."""
        storage.write(self, self._tag, path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read what `save` wrote, running no code from the file. `Result.load` opens a result of any type."""
        result = storage.read(path, Result._known)
        if not isinstance(result, cls):
            found = type(result).__name__
            raise InputError(f"{path} holds a result of type {found}, not {cls.__name__}. Open it with {found}.load.")
        return result
