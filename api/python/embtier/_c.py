"""The C library and its ctypes bindings, which are made at import from the library's own header.

A declaration in embtier.h is an attribute of this module, without its prefix:

    embtier_lookup()          lookup
    embtier_store_options     StoreOptions, a subclass of Struct
    EMBTIER_NOT_FOUND         NOT_FOUND, like every constant of an enum
    void (*on_damage)(...)    OnDamage, the callback's type
"""

import ctypes
import itertools
import os
import sys
from typing import TYPE_CHECKING, Any

from ._header import Header


class Struct(ctypes.Structure):
    """The base of the header's structs."""

    def as_dict(self) -> dict[str, Any]:
        """Return all fields except the first, `size`, with strings decoded."""
        values = {field[0]: getattr(self, field[0]) for field in self._fields_[1:]}
        return {name: text(v) if isinstance(v, bytes) else v for name, v in values.items()}


def text(value: bytes) -> str:
    """Decode a name from C, which need not be UTF-8, so that it encodes back to the same bytes."""
    return value.decode(errors="surrogateescape")


def installed_file(relative: str) -> str:
    """Find a file that CMake made: in the package, or in the build that EMBTIER_BUILD names."""
    build = os.environ.get("EMBTIER_BUILD")
    # An editable install spreads the package over two directories.
    roots = [build] if build else list(sys.modules["embtier"].__path__)
    for root in roots:
        if os.path.isfile(path := os.path.join(root, relative)):
            return os.path.abspath(path)
    raise ImportError(
        f"embtier found no {relative} in {' or '.join(roots)}; run 'pip install .' in the "
        "checkout, or run 'make' there and set EMBTIER_BUILD to its build directory"
    )


def _class_name(name: str) -> str:
    return name.title().replace("_", "")


def _bind() -> dict[str, Any]:
    """Return the module's attribute for each declaration in the header."""
    bound = {_class_name(name): callback for name, callback in header.callbacks.items()}
    for constants in header.enums.values():
        bound |= constants
    for name, fields in header.structs.items():
        bound[_class_name(name)] = type(_class_name(name), (Struct,), {"_fields_": fields})
    for name, signature in header.functions.items():
        function = bound[name] = getattr(_library, f"embtier_{name}")
        function.restype, function.argtypes = signature
    return bound


def _names(constant: str) -> tuple[str, ...]:
    """Return the library's names for the values of an enum, indexed by value."""
    listing = header.enums["list"][constant]
    array = ctypes.cast(_library.embtier_names(listing), ctypes.POINTER(ctypes.c_char_p))
    return tuple(map(text, itertools.takewhile(bool, (array[i] for i in itertools.count()))))


def _constants(enum: str, prefix: str = "") -> tuple[str, ...]:
    """Return names for an enum that embtier_names does not list: its constants, in lower case."""
    by_value = {value: name for name, value in header.enums[enum].items()}
    return tuple(by_value[i].removeprefix(prefix).lower() for i in range(len(by_value)))


_library = ctypes.CDLL(installed_file("lib/libembtier.so"))
with open(installed_file("include/embtier.h"), encoding="utf-8") as _file:
    header = Header(_file.read())
globals().update(_bind())

POLICIES = _names("LIST_POLICIES")
OPTIMIZERS = _names("LIST_OPTIMIZERS")
INITIALIZERS = _names("LIST_INITIALIZERS")
ROW_TYPES = _names("LIST_ROW_TYPES")
IO_PATHS = _names("LIST_IO_PATHS")
SIMD_PATHS = _names("LIST_SIMD_PATHS")
PMEM_KINDS = _names("LIST_PMEM_KINDS")
KEY_TYPES = _names("LIST_KEY_TYPES")
ENCODINGS = _names("LIST_ENCODINGS")
TIERS = _constants("tier", "TIER_")
MISSING = _constants("missing", "MISSING_")
COMBINERS = _constants("combiner")
RANKINGS = _constants("ranking", "BY_")

if TYPE_CHECKING:
    # A type checker cannot see the bound names. test_header.py checks each use of them instead.
    def __getattr__(name: str) -> Any: ...
