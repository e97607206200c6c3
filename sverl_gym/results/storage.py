"""Results as versioned, strict JSON. A record's type hints say how each of its fields is read back."""

import base64
import json
import math
import os
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import MISSING
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

import numpy as np

from sverl_gym.errors import InputError, TooLargeError
from sverl_gym.files import replacing, stored_fields
from sverl_gym.results.frozen import Frozen

FORMAT = "sverl-gym result"
VERSION = 2
MOST_BYTES = 2**30
"""The limit on a file, and on each packed array in it."""
PACKED = {"packed": True}
"""Metadata for a field of bulky arrays that nobody reads by eye, which are stored compressed."""

_NON_FINITE = ("NaN", "Infinity", "-Infinity")


def write(record: Frozen, tag: str, path: str | os.PathLike[str]) -> None:
    document = {"format": FORMAT, "version": VERSION, "type": tag, **_encode(record)}
    lines = (f"  {json.dumps(key)}: {json.dumps(value, allow_nan=False)}" for key, value in document.items())
    text = "{\n" + ",\n".join(lines) + "\n}\n"
    _check_size(len(text), "This result")
    with replacing(path) as file:
        file.write(text.encode())


def read(path: str | os.PathLike[str], types: Mapping[str, type[Frozen]]) -> Frozen:
    file = Path(path).expanduser()
    _check_size(file.stat().st_size, str(path))
    try:
        document = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). Pass a whole file that `save` wrote.") from error
    if not isinstance(document, dict) or document.pop("format", None) != FORMAT:
        raise InputError(f'{path} is not a saved result: it lacks "format": "{FORMAT}". Pass a file that `save` wrote.')
    version = document.pop("version", None)
    if isinstance(version, int) and version > VERSION:
        raise InputError(
            f"{path} has format version {version}, and this sverl-gym reads up to {VERSION}. Upgrade sverl-gym."
        )
    try:
        if type(version) is not int or version < 1:
            raise ValueError(f"its version is {version!r}")
        name = document.pop("type", None)
        if name not in types:
            raise ValueError(f"its type is {name!r}")
        return _decode(types[name], document)
    except (TypeError, ValueError, KeyError, OverflowError, RecursionError, zlib.error) as error:
        raise InputError(f"{path} is damaged: {str(error).rstrip('.')}. Save the result again.") from error


def _check_size(size: int, what: str) -> None:
    if size > MOST_BYTES:
        raise TooLargeError(f"{what} takes {size:,} bytes, over the limit of {MOST_BYTES:,}. Save fewer states a file.")


def _encode(value: Any, packed: bool = False) -> Any:
    if isinstance(value, Frozen):
        return {
            name: _encode(getattr(value, f.name), "packed" in f.metadata) for name, f in stored_fields(value).items()
        }
    if isinstance(value, Mapping):
        return {str(key): _encode(item, packed) for key, item in value.items()}
    if isinstance(value, tuple):
        return [_encode(item, packed) for item in value]
    if isinstance(value, np.ndarray):
        return _pack(value) if packed else _as_lists(value)
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": json.dumps(value)}
    return value


def _as_lists(array: np.ndarray) -> list[Any]:
    cells, odd = array.astype(object), ~np.isfinite(array)
    cells[odd] = [json.dumps(number) for number in cells[odd]]
    return cells.tolist()


def _pack(array: np.ndarray) -> dict[str, Any]:
    _check_size(array.nbytes, "An array of this result")
    data = base64.b64encode(zlib.compress(array.tobytes())).decode()
    return {"dtype": array.dtype.str, "shape": array.shape, "zlib": data}


def _decode(hint: Any, data: Any) -> Any:
    origin, args = get_origin(hint), get_args(hint)
    if origin is UnionType:
        for option in args:
            with suppress(TypeError):
                return _decode(option, data)
    elif isinstance(data, dict) and data.keys() == {"float"} and data["float"] in _NON_FINITE:
        return _decode(hint, float(data["float"]))
    elif isinstance(data, dict):
        if hint is np.ndarray:
            return _unpack(**data)
        if origin is Mapping or hint is Any:
            key_type, item_type = args or (str, Any)
            return {key_type(key): _decode(item_type, item) for key, item in data.items()}
        if origin is None and issubclass(hint, Frozen):
            return _decode_record(hint, data)
    elif isinstance(data, list):
        if hint is np.ndarray:
            return _from_lists(data)
        if origin is tuple or hint is Any:
            return tuple(_decode(args[0] if args else Any, item) for item in data)
    elif hint is Any or type(data) is hint or (hint is float and type(data) is int):
        return data
    raise TypeError(f"{str(data)[:40]!r} is not of the type {getattr(hint, '__name__', hint)}")


def _decode_record(kind: type[Frozen], data: dict[str, Any]) -> Frozen:
    hints, known, decoded = get_type_hints(kind), stored_fields(kind), {}
    if unknown := data.keys() - known.keys():
        raise ValueError(f"the field {min(unknown)!r} is unknown")
    for name, field in known.items():
        if name not in data:
            if field.default is MISSING and field.default_factory is MISSING:
                raise ValueError(f"the field {name!r} is missing")
            continue
        try:
            decoded[field.name] = _decode(hints[field.name], data[name])
        except (TypeError, ValueError) as error:
            raise ValueError(f"in {name!r}, {error}") from error
    return kind(**decoded)


def _from_lists(data: list[Any]) -> np.ndarray:
    cells = np.array(data, dtype=object)
    for cell in cells.flat:
        if not isinstance(cell, int | float) and cell not in _NON_FINITE:
            raise ValueError(f"{str(cell)[:40]!r} is not a number")
    return cells.astype(int if all(isinstance(cell, int) for cell in cells.flat) else float)


def _unpack(dtype: str, shape: list[int], **data: str) -> np.ndarray:
    if np.dtype(dtype).kind not in "biuf" or min(shape) < 0:
        raise ValueError(f"an array has the type {dtype!r} and the shape {shape}")
    size = math.prod(shape) * np.dtype(dtype).itemsize
    _check_size(size, "An array in this file")
    stream = zlib.decompressobj()
    raw = stream.decompress(base64.b64decode(data["zlib"], validate=True), size + 1)
    if not stream.eof:
        raise ValueError("a packed array does not end where it should")
    return np.frombuffer(raw, dtype).reshape(shape)
