"""Pickling users' agents and envs, to copy them and to send them to workers."""

import io
import types
from typing import Any

import cloudpickle


class Pickler(cloudpickle.Pickler):
    """cloudpickle, which also takes functions whose `lazy import` has not run yet."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, types.LazyImportType):
            return super().reducer_override(value)
        try:
            return identity, (value.resolve(),)
        except ImportError as error:  # an optional package, which the copy may never ask for
            return _Missing, (str(error),)


class _Missing:
    """Stands in for a lazy import that cannot be resolved, and fails where that would."""

    def __init__(self, message: str) -> None:
        self.message = message

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise ImportError(self.message)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise ImportError(self.message)


def identity[T](value: T) -> T:
    return value


def dumps(value: Any) -> bytes:
    file = io.BytesIO()
    Pickler(file).dump(value)
    return file.getvalue()
