"""The rules for which exits from a store's `with` block are clean, and therefore commit."""

import ctypes
import functools
import sys
from typing import Any


def is_clean(cause: BaseException | None) -> bool:
    """Return whether a block that raised `cause` (or None) ended as the program intended."""
    if isinstance(cause, SystemExit):
        # Python prints any other code, even 0.0, and exits with status 1.
        return cause.code is None or (isinstance(cause.code, int) and cause.code == 0)
    if isinstance(cause, GeneratorExit):
        # __context__ is the exception that was being handled when the generator was closed. A
        # generator that is still suspended when Python shuts down may have outlived a crash.
        return not sys.is_finalizing() and is_clean(cause.__context__)
    if type(cause).__name__ == "Exit":  # Click and Typer raise this, and later call sys.exit.
        return getattr(cause, "exit_code", None) == 0
    return cause is None


def describe(cause: BaseException | None) -> str:
    """Name the exception that ended a block, for a warning."""
    if isinstance(cause, GeneratorExit) and cause.__context__:
        return describe(cause.__context__)
    return f"sys.exit({cause.code!r})" if isinstance(cause, SystemExit) else type(cause).__name__


def fail_process_if_ignored(error: BaseException) -> None:
    """Make the process exit with status 1 if no caller gets the chance to catch this error.

    Python closes a dropped generator in a finalizer, which only prints an exception and continues.
    """
    vars(error)["_fails_process"] = True
    _watch_ignored_errors()


@functools.cache
def _watch_ignored_errors() -> None:
    previous = sys.unraisablehook

    def hook(ignored: Any) -> None:
        if getattr(ignored.exc_value, "_fails_process", False):
            # Python's exit handlers cannot set the status. A C exit handler can, and it runs after
            # all of Python's cleanup.
            libc = ctypes.CDLL(None)
            libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
        previous(ignored)

    sys.unraisablehook = hook
