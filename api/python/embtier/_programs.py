"""The console scripts `embtier` and `tierbench`, which exec the C programs inside the package."""

import os
import signal
import sys
from typing import NoReturn

from ._c import installed_file


def _exec(name: str) -> NoReturn:
    program = installed_file(f"bin/{name}")
    # Python ignores these signals, and the program would inherit that across exec.
    for number in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(number, signal.SIG_DFL)
    # The program reads and writes Parquet through the pyarrow of this environment.
    os.environ.setdefault("EMBTIER_PYTHON", sys.executable)
    os.execv(program, [name, *sys.argv[1:]])


def embtier() -> NoReturn:
    _exec("embtier")


def tierbench() -> NoReturn:
    _exec("tierbench")
