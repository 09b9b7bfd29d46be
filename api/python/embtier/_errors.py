"""The package's exceptions, and the mapping to them from the C library's statuses."""

from collections.abc import Sequence
from dataclasses import dataclass

from . import _c


@dataclass(frozen=True)
class Damage:
    """One finding of `verify`. Upserting or removing `keys` repairs their rows."""

    file: str
    table: str | None
    cause: str
    keys: tuple[int, ...]
    unnamed_rows: int


class Error(Exception):
    """The base of the engine's errors. embtier.h describes the state after each failed call."""


class InvalidError(Error, ValueError):
    """A bad argument, such as a gradient that is not finite."""


class NoMemoryError(Error, MemoryError):
    """The system refused memory or a thread."""


class FullError(Error):
    """The rows do not fit the memory budget, and cannot be evicted to an SSD."""


class DiskError(Error, OSError):
    """The file system failed, now or in an earlier write."""


class UnsavedError(DiskError):
    """A server made the write, but could not commit it. Sending it again would repeat it."""


class CorruptError(Error):
    """A file is damaged, cut short or missing. From `verify`, `damage` lists the findings."""

    damage: Sequence[Damage] = ()


class NotFoundError(Error, KeyError):
    """There is no such store, table or file."""

    __str__ = Exception.__str__  # KeyError would quote the message.


class ExistsError(Error):
    """The table's name is taken, or the directory holds something other than a store."""


class LockedError(Error):
    """Another writer has the store open."""


class ReadOnlyError(Error):
    """The call would write, but the store was opened read-only."""


class UnsupportedError(Error):
    """The files have a newer format, or this machine or build lacks the tier or path."""


class ForkedError(Error):
    """The store belongs to the parent process."""


class MismatchError(Error):
    """A delta or snapshot belongs to another state or store."""


class ClosedError(Error, ValueError):
    """The store is closed."""


class AbandonedWarning(ResourceWarning):
    """A writer failed or was never closed, so its changes since the last commit were discarded."""


BY_STATUS: dict[int, type[Error]] = {
    _c.INVALID: InvalidError,
    _c.NO_MEMORY: NoMemoryError,
    _c.FULL: FullError,
    _c.IO: DiskError,
    _c.CORRUPT: CorruptError,
    _c.NOT_FOUND: NotFoundError,
    _c.EXISTS: ExistsError,
    _c.LOCKED: LockedError,
    _c.READ_ONLY: ReadOnlyError,
    _c.UNSUPPORTED: UnsupportedError,
    _c.FORKED: ForkedError,
    _c.MISMATCH: MismatchError,
}


def check(status: int | None) -> None:
    """Raise the exception for a failed status.

    The C library keeps its message per thread, so call this on the thread that made the call.
    """
    if status:
        raise BY_STATUS.get(status, Error)(_c.last_error().decode(errors="backslashreplace"))
