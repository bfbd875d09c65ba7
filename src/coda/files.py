"""Writes a file so that a reader finds all of it or none of it."""

import os
from contextlib import suppress
from pathlib import Path

from coda.errors import UserError


def write_whole(path: Path, data: bytes) -> None:
    target = path.resolve()
    partial = target.parent / f".coda-{os.getpid()}.partial"
    try:
        if path.exists() and not path.is_file():  # Renaming would replace a device or a pipe.
            path.write_bytes(data)
        else:
            partial.write_bytes(data)
            partial.replace(target)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from None
    finally:
        with suppress(OSError):
            partial.unlink()
