"""Making files durable."""

from __future__ import annotations

import os


def sync(path: str | os.PathLike[str]) -> None:
    """Flush a file's bytes, or a directory's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
