"""The lifetime of a C store, and Ctrl-C during long calls.

No call may reach a store after it is freed, and no store may be freed during a call. This module
also warns of a store that is never closed.
"""

import _thread
import atexit
import functools
import os
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Callable
from ctypes import Structure, c_uint64, c_void_p
from threading import get_ident
from typing import TypeVar

from . import _c
from ._errors import AbandonedWarning, ClosedError, Error, check

Result = TypeVar("Result")

DISCARDED = "all since its last commit is discarded"


class Gate(Structure):
    """What `closed` and `_calls` are to a Handle's calls, for the compiled ones of `_lookups`."""

    _fields_ = (("closed", c_uint64), ("lookups", c_uint64))


class Handle:
    """The owner of an embtier_store pointer. Every C call on the store goes through it or its gate.

    A call first registers in `_calls`, then reads `closed`. `free` first sets `closed`, then waits
    for `_calls` to empty. Calls therefore take no lock, and no fork or signal can leave one held.
    """

    def __init__(self, label: str, durable: bool, opened_at: tuple[str, int]) -> None:
        self.pointer = c_void_p()
        self.closed = False
        self.gate = Gate()
        self._label = label
        self._durable = durable
        self._opened_at = opened_at
        self._warned = False
        self._process = os.getpid()
        self._calls: dict[object, int] = {}  # Maps each running call to its thread's id.
        # Maps each running `pinned` to its thread's id.
        self._pins: dict[object, int] = {}
        self._freeing = threading.RLock()
        _handles.add(self)
        if durable:
            _warn_at_worker_exit(self._process)

    @property
    def inherited(self) -> bool:
        """Whether this process is a forked child of the one that opened the store."""
        return os.getpid() != self._process

    def is_in_a_call(self) -> bool:
        """Return whether this thread is inside a call on the store."""
        return get_ident() in self._calls.copy().values()

    def check_open(self) -> None:
        if self.closed:
            raise ClosedError(f"{self._label} is closed; open it again")

    def call(self, function: Callable[..., int | None], *arguments: object) -> None:
        """Call a C function on the open store, and raise if it returns a failure."""
        calls, token = self._calls, object()
        try:
            calls[token] = get_ident()
            if self.closed:
                self.check_open()
            status = function(*arguments)
        finally:
            calls.pop(token, None)
        if status:
            check(status)

    def call_long(self, function: Callable[..., int | None], *arguments: object) -> None:
        """Make a `call` that Ctrl-C can interrupt."""
        interruptibly(lambda: self.call(function, *arguments))

    def pinned(self, read: Callable[[], Result]) -> Result:
        """Run `read`, which follows pointers into the store, while the store cannot be freed."""
        token = object()
        try:
            self._pins[token] = get_ident()
            self.check_open()
            return read()
        finally:
            self._pins.pop(token, None)

    def free(self, function: Callable[[c_void_p], int | None]) -> None:
        """Wait for other threads' calls, then free the store with _c.close or _c.abandon."""
        if self.inherited:
            self.closed = self.gate.closed = True
            return
        me = get_ident()
        if me in self._pins.copy().values():
            raise Error(f"{self._label} cannot be closed from inside one of its own calls")
        self.closed = self.gate.closed = True
        with self._freeing:
            # This thread's own calls are not awaited. One can be registered only if this is a
            # signal handler, which Python runs after the C function has returned.
            while self._pins or self.gate.lookups or set(self._calls.copy().values()) - {me}:
                time.sleep(0.001)
            pointer, self.pointer = self.pointer, c_void_p()
            check(function(pointer))

    def warn_if_open(self) -> None:
        if not self.pointer or self._warned or self.inherited:
            return
        self._warned = True
        message = f"{self._label} was not closed"
        if self._durable:
            message += f", so {DISCARDED}; use close() or 'with'"
        category = AbandonedWarning if self._durable else ResourceWarning
        warnings.warn_explicit(message, category, *self._opened_at)

    def warn_of_failure(self, cause: str) -> None:
        """Warn that an exception discards uncommitted changes. This never raises in its place."""
        if not self._durable or self._warned:
            return
        message = f"{cause} left the 'with' block of {self._label}, so {DISCARDED}"
        message += "; its versions stay, and so saved checkpoints still load"
        try:
            warnings.warn_explicit(message, AbandonedWarning, *self._opened_at)
        # A warnings filter has turned the warning into an error.
        except AbandonedWarning as warning:
            warnings.showwarning(warning, AbandonedWarning, *self._opened_at)

    def __del__(self) -> None:
        try:
            self.warn_if_open()
        finally:
            # At exit, a daemon thread may be inside a call from which it will never return.
            if self.pointer and not (self._calls or self._pins or self.gate.lookups):
                self.free(_c.abandon)


_handles: "weakref.WeakSet[Handle]" = weakref.WeakSet()


@atexit.register
def _warn_at_exit() -> None:
    """Warn of each store that is still open, since Python may not finalize it at exit.

    This does not commit: an exit handler is not told the exit status, so it could keep half of a
    failed step.
    """
    for handle in list(_handles):
        handle.warn_if_open()


@functools.cache
def _warn_at_worker_exit(_process: int) -> None:
    """Register the warning with multiprocessing, whose forked workers skip atexit handlers.

    The argument makes the cache run this once in each process.
    """
    package, util = sys.modules.get("multiprocessing"), sys.modules.get("multiprocessing.util")
    if package and util and package.parent_process() and package.get_start_method() != "spawn":
        util.Finalize(None, _warn_at_exit, exitpriority=-sys.maxsize)


# Python hides a ResourceWarning by default, but AbandonedWarning means that work was lost. It is
# therefore shown, unless -W or PYTHONWARNINGS has a filter (action:message:category) that covers
# it.
if not any(
    not message and category in ("", "Warning", "ResourceWarning")
    for _, message, category, *_ in (f"{option}::".split(":") for option in sys.warnoptions)
):
    warnings.filterwarnings("default", category=AbandonedWarning)


def interruptibly(
    work: Callable[[], object],
    failures: list[BaseException] | None = None,
    errands: list[Callable[[], object]] | None = None,
) -> None:
    """Run long C calls so that Ctrl-C stops them.

    A callback can also stop them by appending an exception to `failures`, which is then raised.
    If it is not on the caller's thread, it can append a function to `errands` for that thread to
    run. The function is removed once it has returned, and what it raises is a failure.

    Python runs signal handlers on the main thread, and ctypes would swallow what they raise inside
    a callback. So the work runs on another thread, while the main thread waits in Python. This uses
    bare threads and locks, since an exception at the wrong moment can leave an Event locked.
    """
    raised = [] if failures is None else failures
    working, done = threading.Lock(), threading.Lock()
    done.acquire()

    def run() -> None:
        should_stop = _c.ShouldStop(lambda _: bool(raised))
        with working:
            try:
                _c.set_interrupt_check(should_stop, None)
                if not raised:
                    work()
            except BaseException as failure:
                raised.append(failure)
            finally:
                _c.set_interrupt_check(None, None)
        done.release()

    try:
        if get_ident() != threading.main_thread().ident or not _started(run):
            run()
        # The wait polls, because a signal that another thread receives does not wake it.
        while not done.acquire(timeout=0.05 if errands is None else 0.005):
            if errands:
                errands[0]()
                del errands[0]
    except BaseException as failure:
        raised.insert(0, failure)
        with working:
            pass
    if raised:
        try:
            raise raised[0]
        finally:
            # The traceback refers back to this list, and that cycle would keep the store alive. The
            # list stays non-empty, so that a worker that has not yet started skips the work.
            raised[:] = [Error()]


def _started(function: Callable[[], None]) -> bool:
    """Start the function on a new thread, or return False if Python refuses."""
    try:
        _thread.start_new_thread(function, ())
    except RuntimeError:  # Python 3.12 and later refuse in an atexit handler.
        return False
    return True
