"""Records that cannot change, down to the arrays and mappings inside them."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

_PLAIN = frozenset({type(None), bool, int, float, str})


@dataclass(frozen=True, eq=False, repr=False)
class Frozen:
    """Base of dataclasses whose fields are read-only copies of what was passed."""

    def __post_init__(self) -> None:
        self._store(**{name: value for name, value in vars(self).items() if type(value) not in _PLAIN})

    def _fields(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def _store(self, **values: Any) -> None:
        for name, value in values.items():
            object.__setattr__(self, name, _freeze(value))

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Arrays come out of pickle and deepcopy writeable.
        self._store(**state)

    def __getstate__(self) -> dict[str, Any]:
        return self._fields()  # and nothing that was cached


def _freeze(value: Any) -> Any:
    if type(value) in _PLAIN:
        return value
    if isinstance(value, (np.ndarray, np.generic)):
        if value.ndim == 0:
            return value.item()
        copy = np.array(value)
        copy.flags.writeable = False
        return copy
    if isinstance(value, (list, tuple)):
        return tuple(map(_freeze, value))
    if isinstance(value, Mapping):
        return frozendict(zip(map(_freeze, value), map(_freeze, value.values()), strict=True))
    return value
