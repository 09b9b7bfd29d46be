"""The parser that turns embtier.h into ctypes declarations.

It reads only the forms that the header uses: enums with explicit values, typedefs of structs, and
prototypes. tests/python/test_header.py has the C compiler check the result.

`const char *` becomes bytes. Every other data pointer becomes c_void_p, because most callers pass
the address of an array, as an int.
"""

import ctypes
import re
from typing import Any

_TYPES: dict[str, Any] = {
    "void": None,
    "bool": ctypes.c_bool,
    "uint32_t": ctypes.c_uint32,
    "int64_t": ctypes.c_int64,
    "uint64_t": ctypes.c_uint64,
    "size_t": ctypes.c_size_t,
    "double": ctypes.c_double,
    "const char *": ctypes.c_char_p,
}


class Header:
    """The declarations of embtier.h, by their names without the prefix embtier_ or EMBTIER_."""

    def __init__(self, source: str) -> None:
        self.enums: dict[str, dict[str, int]] = {}
        self.structs: dict[str, list[tuple[str, Any]]] = {}  # The value is ctypes' _fields_.
        self.functions: dict[str, tuple[Any, list[Any]]] = {}  # The result and the parameters.
        self.callbacks: dict[str, Any] = {}  # By the name of the field or parameter.

        code = re.sub(r"/\*.*?\*/|\n#[^\n]*", " ", source, flags=re.S)
        code = " ".join(code.split())
        for body, name in re.findall(r"typedef enum \{([^}]*)\} embtier_(\w+);", code):
            constants = re.findall(r"EMBTIER_(\w+) = (\d+)", body)
            self.enums[name] = {constant: int(value) for constant, value in constants}
        for body, name in re.findall(r"typedef struct \{([^}]*)\} embtier_(\w+);", code):
            self.structs[name] = [each for line in body.split(";") for each in self._declared(line)]
        for result, name, parameters in re.findall(r"; ([\w *]+?)embtier_(\w+)\(([^;]*)\)", code):
            self.functions[name] = self._ctype(result), self._parameters(parameters)

    def _ctype(self, spelling: str) -> Any:
        spelling = spelling.strip()
        if spelling in _TYPES:
            return _TYPES[spelling]
        if spelling.endswith("*"):
            return ctypes.c_void_p
        if spelling.removeprefix("embtier_") in self.enums:
            return ctypes.c_int
        raise ImportError(f"embtier.h uses the type {spelling!r}; add it to _TYPES in {__file__}")

    def _declared(self, declaration: str) -> list[tuple[str, Any]]:
        """Return each name and type in `double low, high` or `void (*callback)(int value)`."""
        if match := re.fullmatch(r"(.+?)\(\*(\w+)\)\((.*)\)", declaration):
            result, name, parameters = match.groups()
            callback = ctypes.CFUNCTYPE(self._ctype(result), *self._parameters(parameters))
            self.callbacks[name] = callback
            return [(name, callback)]
        if match := re.fullmatch(r"(.*?\w[ *]+)(\w+(?:, \w+)*)", declaration):
            return [(name, self._ctype(match[1])) for name in match[2].split(", ")]
        if declaration.strip() not in ("", "void"):
            raise ImportError(f"{__file__} cannot parse {declaration!r} in embtier.h")
        return []

    def _parameters(self, parameters: str) -> list[Any]:
        declarations = re.split(r", (?![^()]*\))", parameters)  # Not at a callback's own commas.
        declared = [each for declaration in declarations for each in self._declared(declaration)]
        # ctypes refuses None for a parameter that has a callback's type, but C allows NULL there.
        return [ctypes.c_void_p if name in self.callbacks else ctype for name, ctype in declared]
