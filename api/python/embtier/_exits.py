"""Which ways out of a `with` block are clean, and so commit."""

import ctypes
import functools
import sys
from typing import Any


def is_clean(cause: BaseException | None) -> bool:
    """Whether a block that this exception leaves has ended as its program meant it to."""
    if isinstance(cause, SystemExit):
        # Python prints any other code, even 0.0, and exits with status 1.
        return cause.code is None or (isinstance(cause.code, int) and cause.code == 0)
    if isinstance(cause, GeneratorExit):
        # The context is the exception that is being handled where the generator is closed. One that
        # is still suspended when Python shuts down may have outlived a crash.
        return not sys.is_finalizing() and is_clean(cause.__context__)
    if type(cause).__name__ == "Exit":  # Click and Typer turn this into sys.exit further out.
        return getattr(cause, "exit_code", None) == 0
    return cause is None


def describe(cause: BaseException | None) -> str:
    if isinstance(cause, GeneratorExit) and cause.__context__:
        return describe(cause.__context__)
    return f"sys.exit({cause.code!r})" if isinstance(cause, SystemExit) else type(cause).__name__


def fail_process_if_ignored(error: BaseException) -> None:
    """Have the process end with status 1, if no caller gets the chance to catch this error.

    Python closes a dropped generator in a finalizer, where it prints an exception and goes on.
    """
    vars(error)["_fails_process"] = True
    _watch_ignored_errors()


@functools.cache
def _watch_ignored_errors() -> None:
    previous = sys.unraisablehook

    def hook(ignored: Any) -> None:
        if getattr(ignored.exc_value, "_fails_process", False):
            # Python's own exit handlers cannot set the status. This runs after all its cleanup.
            libc = ctypes.CDLL(None)
            libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
        previous(ignored)

    sys.unraisablehook = hook
