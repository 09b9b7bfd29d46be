"""The entry points of the C programs, which lie inside the package, next to the library."""

import os
import signal
import sys
from typing import NoReturn

from ._c import installed_file


def _exec(name: str) -> NoReturn:
    program = installed_file(f"bin/{name}")
    # Python ignores these, and a program would inherit that.
    for number in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(number, signal.SIG_DFL)
    os.execv(program, [name, *sys.argv[1:]])


def embtier() -> NoReturn:
    _exec("embtier")


def tierbench() -> NoReturn:
    _exec("tierbench")
