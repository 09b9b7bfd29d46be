"""The checks and conversions of scalar arguments.

Without them, ctypes would silently wrap an integer around, and cut a string at a NUL.
"""

import ctypes
import math
import operator
import os
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from . import _c
from ._errors import check

Size: TypeAlias = int | float | str
Path: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]


def _wrong_type(name: str, wanted: str, value: object) -> TypeError:
    return TypeError(f"{name} must be {wanted}, not {type(value).__name__}")


def integer(name: str, value: Any, low: int = 0, high: int = 2**64 - 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise _wrong_type(name, "an integer", value)
    number = operator.index(value)
    if not low <= number <= high:
        limit = f"at least {low:,}" if number < low else f"at most {high:,}"
        raise ValueError(f"{name} is {number:,}; it must be {limit}")
    return number


def key(name: str, value: Any) -> int:
    """Return an int64 key. A uint64 keeps its bits."""
    number = integer(name, value, -(2**63), 2**64 - 1)
    return number if number < 2**63 else number - 2**64


def real(name: str, value: Any) -> float:
    if isinstance(value, bool | str | bytes) or not hasattr(value, "__float__"):
        raise _wrong_type(name, "a number", value)
    number = float(value)
    if math.isnan(number):
        raise ValueError(f"{name} is NaN; it must be a number")
    return number


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise _wrong_type(name, "True or False", value)
    return bool(value)


def choice(name: str, value: object, names: Sequence[str]) -> int:
    """Return the index of `value` in `names`, which is its value in the C enum."""
    if not isinstance(value, str) or value not in names:
        raise ValueError(f"{name} is {value!r}; it must be one of {', '.join(map(repr, names))}")
    return names.index(value)


def _without_nul(name: str, value: bytes) -> bytes:
    if b"\0" in value:
        raise ValueError(f"{name} {value!r} holds a NUL byte")
    return value


def text(name: str, value: object) -> bytes:
    if not isinstance(value, str):
        raise _wrong_type(name, "a str", value)
    return _without_nul(name, value.encode(errors="surrogateescape"))


def path(name: str, value: Path) -> bytes:
    """Encode a path, and make it absolute so that a later chdir does not change its meaning."""
    if not isinstance(value, str | bytes | os.PathLike):
        raise _wrong_type(name, "a path", value)
    encoded = _without_nul(name, os.fsencode(value))
    if not encoded:
        raise ValueError(f"{name} is empty; name a file or directory")
    return encoded if os.path.isabs(encoded) else os.path.join(os.getcwdb(), encoded)


def size(name: str, value: Size) -> int:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not isinstance(value, str):
        return integer(name, value)
    parsed = ctypes.c_uint64()
    check(_c.parse_size(text(name, value), ctypes.byref(parsed)))
    return parsed.value
