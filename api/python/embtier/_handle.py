"""The life of a C store: no call on it after it is freed, and no freeing under a call."""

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
from ctypes import c_void_p
from threading import get_ident
from typing import TypeVar

from . import _c
from ._errors import AbandonedWarning, ClosedError, Error, check

Result = TypeVar("Result")

DISCARDED = "all since its last commit is discarded"


class Handle:
    """Owns the pointer.

    A call first enters itself in `_calls`, then reads `closed`; `free` sets `closed`, then waits
    for `_calls` to empty. So calls take no lock, and no fork or signal can leave one held.
    """

    def __init__(self, label: str, durable: bool, opened_at: tuple[str, int]) -> None:
        self.pointer = c_void_p()
        self.closed = False
        self._label = label
        self._durable = durable
        self._opened_at = opened_at
        self._warned = False
        self._process = os.getpid()
        self._calls: dict[object, int] = {}  # The thread of each call under way.
        self._pins: dict[object, int] = {}
        self._freeing = threading.RLock()
        _handles.add(self)
        if durable:
            _warn_at_worker_exit(self._process)

    @property
    def inherited(self) -> bool:
        return os.getpid() != self._process

    def check_open(self) -> None:
        if self.closed:
            raise ClosedError(f"{self._label} is closed; open it again")

    def call(self, function: Callable[..., int | None], *arguments: object) -> None:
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
        interruptibly(lambda: self.call(function, *arguments))

    def pinned(self, read: Callable[[], Result]) -> Result:
        """Keeps the store alive while Python follows pointers into it."""
        token = object()
        try:
            self._pins[token] = get_ident()
            self.check_open()
            return read()
        finally:
            self._pins.pop(token, None)

    def free(self, function: Callable[[c_void_p], int | None]) -> None:
        """Wait for other threads' calls, then close or abandon."""
        if self.inherited:
            self.closed = True
            return
        me = get_ident()
        if me in self._pins.copy().values():
            raise Error(f"{self._label} cannot be closed from inside one of its own calls")
        self.closed = True
        with self._freeing:
            # A call on this thread means that we are a signal handler, run as that call returned.
            while self._pins or set(self._calls.copy().values()) - {me}:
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
        """Say that a failure discards work. This must not raise in that failure's place."""
        if not self._durable or self._warned:
            return
        message = f"{cause} left the 'with' block of {self._label}, so {DISCARDED}"
        try:
            warnings.warn_explicit(message, AbandonedWarning, *self._opened_at)
        except AbandonedWarning as warning:  # A filter has made warnings into errors.
            warnings.showwarning(warning, AbandonedWarning, *self._opened_at)

    def __del__(self) -> None:
        try:
            self.warn_if_open()
        finally:
            # At exit, a daemon thread may be inside a call from which it will never return.
            if self.pointer and not (self._calls or self._pins):
                self.free(_c.abandon)


_handles: "weakref.WeakSet[Handle]" = weakref.WeakSet()


@atexit.register
def _warn_at_exit() -> None:
    """Python does not promise to finalize what is alive at exit.

    Nor does it tell an exit handler the status, so a commit here could keep half of a failed step.
    """
    for handle in list(_handles):
        handle.warn_if_open()


@functools.cache
def _warn_at_worker_exit(_process: int) -> None:
    """A process that multiprocessing has forked ends without running the exit handlers."""
    package, util = sys.modules.get("multiprocessing"), sys.modules.get("multiprocessing.util")
    if package and util and package.parent_process() and package.get_start_method() != "spawn":
        util.Finalize(None, _warn_at_exit, exitpriority=-sys.maxsize)


# Python hides a ResourceWarning, but this one means that work was lost. So it is shown unless -W or
# PYTHONWARNINGS has a filter (action:message:category) that covers it.
if not any(
    not message and category in ("", "Warning", "ResourceWarning")
    for _, message, category, *_ in (f"{option}::".split(":") for option in sys.warnoptions)
):
    warnings.filterwarnings("default", category=AbandonedWarning)


def interruptibly(work: Callable[[], object], failures: list[BaseException] | None = None) -> None:
    """Run C calls that Ctrl-C should cut short. So does any entry in `failures`, which is raised.

    Python runs signal handlers on the main thread, and ctypes would swallow what they raise inside
    a callback. So the work runs on another thread, while the main one waits in Python. These are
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
        # A signal does not always wake the wait, as when another thread receives it.
        while not done.acquire(timeout=0.05):
            pass
    except BaseException as failure:
        raised.insert(0, failure)
        with working:
            pass
    if raised:
        try:
            raise raised[0]
        finally:
            # The traceback leads back to this list, and the cycle would keep the store alive.
            # It must not be left empty, in case the thread has yet to begin.
            raised[:] = [Error()]


def _started(function: Callable[[], None]) -> bool:
    try:
        _thread.start_new_thread(function, ())
    except RuntimeError:  # As in an atexit handler, from Python 3.12 on.
        return False
    return True
