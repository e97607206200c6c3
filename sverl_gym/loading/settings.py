"""RL Zoo's YAML files, read as data. The zoo writes Python objects into them, and none of those is built here."""

import reprlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from sverl_gym.errors import InputError

_PYTHON = "tag:yaml.org,2002:python/"


@dataclass(frozen=True)
class PythonName:
    """A class or function that the file mentions."""

    dotted: str


@dataclass(frozen=True)
class _PythonObject:
    tag: str


class _Loader(yaml.SafeLoader):
    """Also reads tuples and ordered dicts, and leaves a marker for any other Python object."""


def _ordered_dict(loader: _Loader, node: Any) -> dict[Any, Any]:
    return dict(*loader.construct_sequence(node, deep=True))


_Loader.add_constructor(f"{_PYTHON}object/apply:collections.OrderedDict", _ordered_dict)
_Loader.add_constructor(f"{_PYTHON}tuple", lambda loader, node: tuple(loader.construct_sequence(node, deep=True)))
_Loader.add_multi_constructor(f"{_PYTHON}name:", lambda _, dotted, __: PythonName(dotted))
_Loader.add_multi_constructor(_PYTHON, lambda _, tag, __: _PythonObject(tag))


class Settings:
    """The keys and values of one file, which need not exist."""

    def __init__(self, file: Path) -> None:
        self.file, self.exists = file, file.is_file()
        try:
            values = yaml.load(file.read_bytes(), _Loader) if self.exists else {}
        except (yaml.YAMLError, OSError, TypeError, ValueError) as error:
            raise InputError(f"{file} cannot be read as YAML: {' '.join(str(error).split())}") from error
        if not isinstance(values, dict):
            raise InputError(f"{file} holds {reprlib.repr(values)}, where RL Zoo writes keys and their values.")
        self._values: dict[str, Any] = values

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def get(self, key: str, kind: Any, example: str) -> Any:
        """The key's value, which must be of this type, or None if it has none."""
        value = self._values.get(key)
        if not isinstance(value, kind | None):
            raise InputError(f"In {self.file}, {key} is {reprlib.repr(value)}. It should be like {example}.")
        return value

    def plain(self, key: str, value: Any) -> Any:
        """`value`, a part of this key's, once it is known to hold no Python object."""
        if isinstance(value, PythonName | _PythonObject):
            tag = f"name:{value.dotted}" if isinstance(value, PythonName) else value.tag
            raise InputError(
                f"In {self.file}, {key} holds !!python/{tag}, and building that would run code. Write a plain "
                "value in its place."
            )
        if isinstance(value, dict | list | tuple):
            for part in value.values() if isinstance(value, dict) else value:
                self.plain(key, part)
        return value
