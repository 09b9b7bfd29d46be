"""The bindings that the package makes from embtier.h, checked by the C compiler and the linker."""

import ast
import ctypes
import re
import subprocess
import sysconfig
from pathlib import Path

import pytest

import embtier
from embtier import _c, _errors, _optimizers
from embtier._header import Header

ROOT = Path(__file__).parents[2]
HEADER = ROOT / "api/c/embtier.h"
STRUCTS = {f"embtier_{name}": getattr(_c, _c._class_name(name)) for name in _c.header.structs}
C_TYPES = {
    None: "void",
    ctypes.c_bool: "bool",
    ctypes.c_int: "unsigned",  # The type that GCC and Clang give an enum with no negative value.
    ctypes.c_uint32: "uint32_t",
    ctypes.c_uint64: "uint64_t",
    ctypes.c_int64: "int64_t",
    ctypes.c_double: "double",
    ctypes.c_char_p: "const char *",
    ctypes.c_void_p: "void *",
}


@pytest.fixture
def compiles(tmp_path):
    def compiles(lines, *flags):
        assert lines
        (tmp_path / "check.c").write_text("\n".join(lines))
        command = ["cc", "-fsyntax-only", "-Werror", *flags, "-include", HEADER, "check.c"]
        compiled = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert compiled.returncode == 0, compiled.stderr

    return compiles


def asserted(condition):
    return f'_Static_assert({condition}, "{condition}");'


def test_structs_have_the_compilers_layout(compiles):
    assert len(STRUCTS) == HEADER.read_text().count("struct {")
    lines = []
    for name, struct in STRUCTS.items():
        lines.append(asserted(f"sizeof({name}) == {ctypes.sizeof(struct)}"))
        # This finds a missing field even where it would fit into padding.
        lines.append(f"{name} a_{name} = {{{', '.join('0' for _ in struct._fields_)}}};")
        for field, ctype in struct._fields_:
            member, ours = f"(({name} *)0)->{field}", getattr(struct, field)
            lines.append(asserted(f"offsetof({name}, {field}) == {ours.offset}"))
            lines.append(asserted(f"sizeof({member}) == {ours.size}"))
            if C_TYPES.get(ctype, "void *") == "void *":
                same = f"__builtin_classify_type({member}) == __builtin_classify_type((void *)0)"
            else:
                same = f"_Generic({member}, {C_TYPES[ctype]}: 1, default: 0)"
            lines.append(asserted(same))
    compiles(lines, "-Wmissing-field-initializers")


def test_no_struct_ends_in_padding():
    """Its size would not reveal a field that a later release adds there."""
    for name, struct in STRUCTS.items():
        last = getattr(struct, struct._fields_[-1][0])
        assert last.offset + last.size == ctypes.sizeof(struct), name


def test_calls_and_callbacks_have_the_compilers_signatures(compiles):
    """The compiler warns of a cast between function types that differ in the ABI."""

    def cast(value, result, parameters):
        listed = ", ".join(C_TYPES[each] for each in parameters) or "void"
        return f"(void)({C_TYPES[result]} (*)({listed})){value};"

    lines = []
    for name in _c.header.functions:
        lines.append(cast(f"embtier_{name}", getattr(_c, name).restype, getattr(_c, name).argtypes))
    for name, struct in STRUCTS.items():
        for field, ctype in struct._fields_:
            if ctype not in C_TYPES:
                lines.append(cast(f"(({name} *)0)->{field}", ctype._restype_, ctype._argtypes_))
    flags = "-Wcast-function-type", "-Wno-cast-function-type-strict"
    compiles(["void check(void) {", *lines, "}"], *flags)


def test_enums_have_the_compilers_values(compiles):
    lines = []
    for enum, constants in _c.header.enums.items():
        lines += [asserted(f"EMBTIER_{name} == {getattr(_c, name)}") for name in constants]
        cases = " ".join(f"case EMBTIER_{name}:" for name in constants)
        lines.append(f"void all_{enum}(embtier_{enum} value) {{ switch (value) {{ {cases}; }} }}")
    compiles(lines, "-Wswitch")


def test_the_extension_declares_pythons_names_as_python_does(compiles):
    include = Path(sysconfig.get_path("include"))
    if not (include / "Python.h").exists():
        pytest.skip("this Python has no headers")
    ours = ROOT / "api/python/extension/stable_abi.h"
    # The types and constants get other names. A function declared in two ways is an error.
    source = ours.read_text().partition("#ifndef Py_PYTHON_H")[2].partition("#endif")[0]
    lines = ["#include <stddef.h>", "#include <Python.h>", f'#include "{ours}"']
    lines.append(re.sub(r"METH_|PyBUF_|PyMethodDef|Py_buffer", r"our_\g<0>", source))
    lines += [asserted(f"{name} == our_{name}") for name in re.findall(r"#define (\w+)", source)]
    for body, name in re.findall(r"\{(.*?)\} (\w+);", source, re.DOTALL):
        lines.append(asserted(f"sizeof({name}) == sizeof(our_{name})"))
        for field in re.findall(r"(\w+)(?:[,;]|\)\()", body):
            lines.append(asserted(f"offsetof({name}, {field}) == offsetof(our_{name}, {field})"))
    compiles(lines, f"-I{include}")


def test_every_exported_call_is_bound():
    command = ["nm", "--dynamic", "--defined-only", _c.installed_file("lib/libembtier.so")]
    words = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    exported = {word.removeprefix("embtier_") for word in words if word.startswith("embtier_")}
    assert exported == set(_c.header.functions)


@pytest.mark.parametrize("field", ["long double x", "uint64_t hits[4]", "uint32_t bit : 1"])
def test_the_parser_refuses_a_field_that_it_cannot_lay_out(field):
    with pytest.raises(ImportError, match="embtier.h"):
        Header(f"typedef struct {{ size_t size; {field}; }} embtier_new;")


def test_the_package_uses_only_names_that_are_bound():
    """mypy accepts any attribute of _c."""
    sources = Path(embtier.__file__).parent.rglob("*.py")
    used = {
        node.attr
        for source in sources
        for node in ast.walk(ast.parse(source.read_text()))
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "_c"
    }
    assert "lookup" in used and used - set(vars(_c)) == set()


def test_each_status_has_its_exception():
    for constant, value in _c.header.enums["status"].items():
        if constant not in ("OK", "INTERRUPTED"):
            wanted = constant.replace("IO", "DISK").title().replace("_", "") + "Error"
            assert _errors.BY_STATUS[value].__name__ == wanted


def test_each_optimizer_and_initializer_has_a_public_class_with_the_engines_defaults():
    for names, classes, struct, init in (
        (_c.OPTIMIZERS, _optimizers.OPTIMIZERS, _c.Optimizer(), _c.optimizer_init),
        (_c.INITIALIZERS, _optimizers.INITIALIZERS, _c.Initializer(), _c.initializer_init),
    ):
        for kind, name in enumerate(names):
            assert kind in classes, f"add a class for {name} to _optimizers.py"
            assert classes[kind].__name__.lower() == name.replace("_", "")
            assert classes[kind].__name__ in embtier.__all__, f"export {name} from __init__.py"
            init(ctypes.byref(struct), ctypes.sizeof(struct), kind)
            assert _optimizers.from_c(struct) == classes[kind]()


def test_the_package_has_the_librarys_version():
    assert f'\nversion = "{embtier.__version__}"' in (ROOT / "pyproject.toml").read_text()
