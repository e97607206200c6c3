"""What the saved formats share: writes that leave the old file whole if they fail, and the names of fields."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import Field, fields
from pathlib import Path
from typing import Any, BinaryIO


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A binary file that takes the place of `path` only once the block has finished."""
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the folder {target.parent} does not exist.")
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}.part")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def stored_fields(record: Any) -> dict[str, Field]:
    """A dataclass's fields by their names in a file. A field that is renamed keeps its old name as `stored_as`."""
    return {field.metadata.get("stored_as", field.name): field for field in fields(record)}
