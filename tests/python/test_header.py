"""The ctypes declarations against embtier.h, as the C compiler reads it."""

import ctypes
import re
import subprocess
from pathlib import Path

import embtier
from embtier import _c, _errors, _optimizers

ROOT = Path(__file__).parents[2]
HEADER = ROOT / "api/c/embtier.h"
CODE = re.sub(r"/\*.*?\*/|^#[^\n]*", "", HEADER.read_text(), flags=re.S | re.M)
SCALARS = {
    ctypes.c_bool: "bool",
    ctypes.c_int: "enum",
    ctypes.c_uint32: "uint32_t",
    ctypes.c_uint64: "uint64_t",
    ctypes.c_int64: "int64_t",
    ctypes.c_double: "double",
    None: "void",
}
ENUMS = {
    name: re.findall(r"(EMBTIER_\w+) = (\d+)", body)
    for body, name in re.findall(r"typedef enum \{([^}]*)\} (\w+);", CODE)
}


def kind_in_c(declaration):
    if "*" in declaration:
        return "pointer"
    first = declaration.split()[0]
    return "enum" if first in ENUMS else {"size_t": "uint64_t"}.get(first, first)


def kind_in_python(ctype):
    return SCALARS.get(ctype, "pointer")


def fields_in_c(body):
    for declaration in body.split(";")[:-1]:
        callback = re.search(r"\(\*(\w+)\)", declaration)
        for name in callback.groups() if callback else re.findall(r"(\w+)(?:,|$)", declaration):
            yield name, kind_in_c(declaration)


def test_structs_have_the_compilers_layout(tmp_path):
    structs = re.findall(r"typedef struct \{([^}]*)\} embtier_(\w+);", CODE)
    assert len(structs) == len(_c.Struct.__subclasses__())
    ours = {}
    for body, name in structs:
        struct = getattr(_c, name.title().replace("_", ""))
        fields = _c.Struct._fields_ + struct._fields_
        assert [(f, kind_in_python(ctype)) for f, ctype in fields] == list(fields_in_c(body))
        ours[f"sizeof(embtier_{name})"] = ctypes.sizeof(struct)
        for field, _ in fields:
            ours[f"offsetof(embtier_{name}, {field})"] = getattr(struct, field).offset
            ours[f"sizeof(((embtier_{name} *)0)->{field})"] = getattr(struct, field).size
    source = tmp_path / "layout.c"
    source.write_text("".join(f'_Static_assert({c} == {n}, "{c}");\n' for c, n in ours.items()))
    compiled = subprocess.run(
        ["cc", "-fsyntax-only", "-include", HEADER, source], capture_output=True, text=True
    )
    assert compiled.returncode == 0, compiled.stderr


def test_no_struct_ends_in_padding():
    """Its size would not tell of a field that a later release adds there."""
    for struct in _c.Struct.__subclasses__():
        last = getattr(struct, struct._fields_[-1][0])
        assert last.offset + last.size == ctypes.sizeof(struct), struct.__name__


def test_every_call_is_bound_with_its_signature():
    calls = re.findall(r"^([\w ]+[ *])embtier_(\w+)\(([^;]*)\);", CODE, flags=re.M)
    assert len(calls) == len(re.findall(r"embtier_\w+\(", CODE))
    for result, name, parameters in calls:
        if name in ("hash_text", "try_lookup_many"):  # hash_texts and lookup_many serve for these.
            continue
        function = getattr(_c, name)
        listed = re.sub(r"\)\([^)]*\)", ")", parameters).split(",") if parameters != "void" else []
        assert list(map(kind_in_python, function.argtypes)) == list(map(kind_in_c, listed)), name
        assert kind_in_python(function.restype) == kind_in_c(result), name


def test_names_stand_at_their_enums_values():
    def plain(name):
        return name.lower().replace("_", "")

    for enum, names in {
        "embtier_policy": _c.POLICIES,
        "embtier_io_path": _c.IO_PATHS,
        "embtier_simd_path": _c.SIMD_PATHS,
        "embtier_row_type": _c.ROW_TYPES,
        "embtier_missing": _c.MISSING,
        "embtier_combiner": _c.COMBINERS,
        "embtier_ranking": _c.RANKINGS,
        "embtier_tier": _c.TIERS,
        "embtier_pmem_kind": _c.PMEM_KINDS,
        "embtier_optimizer_kind": [kind.__name__ for kind in _optimizers.OPTIMIZERS],
        "embtier_initializer_kind": [kind.__name__ for kind in _optimizers.INITIALIZERS],
    }.items():
        assert len(names) == len(ENUMS[enum])
        for constant, value in ENUMS[enum]:
            assert plain(constant).endswith(plain(names[int(value)]))
    for constant, value in ENUMS["embtier_status"]:
        if constant not in ("EMBTIER_OK", "EMBTIER_INTERRUPTED"):
            wanted = plain(constant.removeprefix("EMBTIER_").replace("IO", "DISK")) + "error"
            assert plain(_errors.BY_STATUS[int(value)].__name__) == wanted


def test_defaults_are_the_engines():
    for kinds, struct, init in (
        (_optimizers.OPTIMIZERS, _c.Optimizer(), _c.optimizer_init),
        (_optimizers.INITIALIZERS, _c.Initializer(), _c.initializer_init),
    ):
        for number, kind in enumerate(kinds):
            init(ctypes.byref(struct), ctypes.sizeof(struct), number)
            assert kind._kind == number
            assert _optimizers.from_c(struct) == kind()


def test_the_package_has_the_librarys_version():
    assert f'\nversion = "{embtier.__version__}"' in (ROOT / "pyproject.toml").read_text()
