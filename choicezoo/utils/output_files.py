"""Atomic writes that replace only a file of the same kind. Imports no numerical library."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4


class FileKind(NamedTuple):
    """A kind of output file: its name in messages, and a predicate on an existing file."""

    name: str
    matches: Callable[[Path], bool]


def validate_output_path(path: Path, kind: FileKind) -> None:
    """Raise `OSError` unless `path` is writable, and is new, empty or a file of this `kind`."""
    target = path.resolve()
    prefix = f"Cannot write {str(path)!r}"
    if not target.parent.is_dir() or target.is_dir():
        raise FileNotFoundError(f"{prefix}. Name a file in a directory that exists.")
    if not os.access(target.parent, os.W_OK):
        raise PermissionError(f"{prefix}: its directory is read-only. Name another path.")
    if not target.exists():
        return
    if not target.is_file() or (target.stat().st_size > 0 and not kind.matches(target)):
        raise FileExistsError(
            f"{prefix}: it exists and is not {kind.name}, so it was not replaced. Name another "
            "path, or delete that file first."
        )
    if not os.access(target, os.W_OK):
        raise PermissionError(f"{prefix}: the file is read-only. Name another path.")


@contextmanager
def write_atomically(path: Path, kind: FileKind) -> Iterator[Path]:
    """Yield a temporary path to write, and rename it to `path` if the block succeeds.

    On any failure `path` is unchanged and the temporary file is deleted. An existing file keeps
    its permissions, and a symbolic link keeps pointing to it.
    """
    validate_output_path(path, kind)
    target = path.resolve()
    temporary_path = target.with_name(f".{uuid4().hex}.tmp")
    try:
        temporary_path.touch()
        if target.exists():
            shutil.copymode(target, temporary_path)
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        temporary_path.replace(target)
    except OSError as error:
        if error.errno is None:
            raise
        message = f"{error.strerror}. Nothing was written, and any earlier file is unchanged"
        raise OSError(error.errno, message, str(path)) from error
    finally:
        temporary_path.unlink(missing_ok=True)
