"""The lookups in one table, from the compiled extension in api/python/extension.

Each function first takes the address of the store's `Gate`, and the table's pointer. It returns the
engine's status, or DECLINED if it did not call the engine, as for a closed store. An array is an
address unless said otherwise, and 0 stands for NULL.
"""

import ctypes
from collections.abc import Callable
from typing import Any

from . import _c
from ._arrays import Array

DECLINED = -1

_make = ctypes.PyDLL(_c.installed_file("lib/embtier_python.so")).embtier_python_function
_make.restype, _make.argtypes = ctypes.py_object, [ctypes.c_size_t, *2 * [ctypes.c_void_p]]


def _function(number: int) -> Any:
    return _make(number, _c.lookup, _c.lookup_pooled)


# Takes the other arguments of embtier_lookup: keys, key_count, rows_out and options.
lookup: Callable[[int, int, int, int, int, int], int] = _function(0)

# Takes a NumPy array of int64 keys, and a new one for their rows. It declines keys that are not
# contiguous and aligned.
lookup_arrays: Callable[[int, int, Array, Array], int] = _function(1)

# Takes the arguments of `lookup`, then where each bag starts, the number of bags, and the weights.
# The last bag ends with the keys. With no starts, the bags have equal sizes. It needs options.
lookup_bags: Callable[[int, int, int, int, int, int, int, int, int], int] = _function(2)
