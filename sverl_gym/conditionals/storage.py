"""Fitted models as named arrays, so that they can be saved without pickle."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Self

import numpy as np

from sverl_gym.errors import InputError
from sverl_gym.files import stored_fields


@dataclass(frozen=True, eq=False)
class Stored:
    """A dataclass of arrays, JSON values and other such dataclasses. What it caches is neither saved nor pickled.

    `tag` is the class's name in files, and never changes. A field that is added needs a default, for older files.
    """

    _known: ClassVar[dict[str, type[Stored]]] = {}

    _tag: ClassVar[str]

    def __init_subclass__(cls, tag: str) -> None:
        cls._tag, Stored._known[tag] = tag, cls

    def __reduce__(self) -> tuple[type, tuple]:
        return type(self), tuple(getattr(self, field.name) for field in fields(self))

    def equals(self, other: Stored) -> bool:
        ours, theirs = self.to_arrays(), other.to_arrays()
        return ours.keys() == theirs.keys() and all(ours[key].tobytes() == theirs[key].tobytes() for key in ours)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Plain arrays for `numpy.savez`. The one called "tree" says in JSON how the others fit together."""
        arrays: dict[int, np.ndarray] = {}
        tree = json.dumps(_pack(self, arrays, {}))
        return {"tree": np.frombuffer(tree.encode(), np.uint8)} | {str(key): array for key, array in arrays.items()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Undo `to_arrays`."""
        try:
            stored = _unpack(json.loads(arrays["tree"].tobytes()), dict(arrays))
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise InputError(f"The saved conditional is damaged ({error!r}). Fit and save it again.") from error
        if not isinstance(stored, cls):
            raise InputError(f"The arrays hold a {type(stored).__name__}, not a {cls.__name__}.")
        return stored


def _pack(value: Any, arrays: dict[int, np.ndarray], keys: dict[int, int]) -> Any:
    if isinstance(value, np.ndarray):
        key = keys.setdefault(id(value), len(keys))  # Replicates share arrays, which are then saved once.
        arrays[key] = value
        return {"array": str(key)}
    if isinstance(value, Stored):
        parts = {name: _pack(getattr(value, field.name), arrays, keys) for name, field in stored_fields(value).items()}
        return {"class": value._tag, "fields": parts}
    if isinstance(value, list):
        return [_pack(item, arrays, keys) for item in value]
    if value is None or isinstance(value, str | int | float | dict):
        return {"value": value}
    raise InputError(
        "A conditional of your own cannot be saved, because that would need pickle. Use a built-in conditional, or "
        "keep the fitted object yourself."
    )


def _unpack(tree: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    if isinstance(tree, list):
        return [_unpack(item, arrays) for item in tree]
    if "array" in tree:
        return arrays[tree["array"]]
    if "class" in tree:
        kind = Stored._known[tree["class"]]
        known = stored_fields(kind)
        return kind(**{known[name].name: _unpack(part, arrays) for name, part in tree["fields"].items()})
    return tree["value"]
