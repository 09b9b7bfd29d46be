"""Checks that calls and includes between modules point down the list in layers.txt.

Usage: python3 tests/layers.py BUILD

Calls are read from the symbols of the built objects, so a hand-written prototype hides none.
Includes are read from the sources, because inline functions, macros and types leave no symbol.
CUDA sources have only their includes checked, since not every build compiles them.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LIST = Path("tests/layers.txt")
PUBLIC_HEADER = Path("api/c/embtier.h")
SUFFIXES = {".c", ".cc", ".cu", ".cuh", ".def", ".h"}
INCLUDE = re.compile(r'\s*#\s*include\s*(["<])([^">]+)')


@dataclass
class Module:
    name: str
    section: str
    first_line: int
    last_line: int

    def holds(self, source: Path) -> bool:
        if self.name.endswith("/**"):
            return source.is_relative_to(self.name.removesuffix("/**"))
        return source.parent == Path(self.name)

    def may_use(self, other: "Module") -> bool:
        below = self.section == other.section and self.last_line < other.first_line
        return below or self is other or other.section == "shared"


# The module of each source file, by its path from the root.
Owners = dict[Path, Module]
# A pattern of headers, and the folders that may include them.
Private = dict[str, list[str]]


def read_list() -> tuple[list[Module], Private]:
    modules: dict[str, Module] = {}
    private: Private = {}
    section = ""
    for number, line in enumerate(LIST.read_text().splitlines()):
        if not (words := line.partition("#")[0].split()):
            continue
        if line.startswith("["):
            section = words[0].strip("[]")
        elif section == "private":
            private[words[0]] = words[1:]
        else:
            for name in words:
                modules.setdefault(name, Module(name, section, number, number)).last_line = number
    return list(modules.values()), private


def find_sources() -> Iterator[Path]:
    """Yields every source file outside the tests, the builds and the Python environments."""
    for folder, subfolders, files in os.walk("."):
        generated = folder.startswith("./build") or {"CMakeCache.txt", "pyvenv.cfg"} & set(files)
        if generated or folder == "./tests":
            subfolders.clear()
            continue
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        yield from (Path(folder, name) for name in sorted(files) if Path(name).suffix in SUFFIXES)


def check_includes(owners: Owners, private: Private) -> Iterator[str]:
    for source, module in owners.items():
        for number, line in enumerate(source.read_text().splitlines(), 1):
            if not (match := INCLUDE.match(line)):
                continue
            where = f"{source}:{number} includes"
            folders = source.parent, Path(), PUBLIC_HEADER.parent
            candidates = (Path(os.path.normpath(folder / match[2])) for folder in folders)
            header = next((path for path in candidates if path.is_file()), None)
            if header == PUBLIC_HEADER or (header is None and match[1] == "<"):
                continue
            if header not in owners:
                yield f"{where} {match[2]}, which is in no layer"
                continue
            users = next(
                (users for name, users in private.items() if fnmatch(str(header), name)), [""]
            )
            if header.name == "internal.h":
                users = [str(header.parent)]
            if not module.may_use(owners[header]):
                yield f"{where} {header}, but {module.name} may not use {owners[header].name}"
            elif not any(source.is_relative_to(folder) for folder in users):
                yield f"{where} {header}, which is private to {' and '.join(users)}"


def find_objects(build: Path, owners: Owners) -> dict[Path, Path]:
    """Returns the object of each C or C++ source of the build, leaving out the tests' copies."""
    objects = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        words = shlex.split(entry["command"])
        built = Path(entry["directory"], words[words.index("-o") + 1]).resolve()
        source = Path(os.path.relpath(Path(entry["file"]).resolve()))
        if (
            source in owners
            and source.suffix != ".cu"
            and not built.is_relative_to(build / "tests")
        ):
            objects[source] = built
    return objects


def read_symbols(objects: dict[Path, Path], which: str) -> Iterator[tuple[Path, str]]:
    """Yields a source and a symbol for each symbol of the objects that the nm flag selects."""
    sources = {str(built): source for source, built in objects.items()}
    command = ["nm", "--extern-only", "--portability", "--print-file-name", which, *sources]
    for line in subprocess.check_output(command, text=True).splitlines() if sources else []:
        built, _, rest = line.rpartition(": ")
        yield sources[built], rest.split()[0]


def check_calls(build: Path, owners: Owners) -> Iterator[str]:
    expected = find_objects(build, owners)
    objects = {source: built for source, built in expected.items() if built.exists()}
    if unbuilt := sorted(expected.keys() - objects.keys()):
        yield f"{len(unbuilt)} sources have no object yet, such as {unbuilt[0]}: build them first"

    # Separate programs may define the same name.
    definers = defaultdict(list)
    for source, symbol in read_symbols(objects, "--defined-only"):
        definers[symbol].append(source)

    calls = 0
    for source, symbol in read_symbols(objects, "--undefined-only"):
        module, callees = owners[source], definers[symbol]
        if not callees or any(owners[callee] is module for callee in callees):
            continue
        calls += 1
        public = module.section != "library" and symbol.startswith("embtier_")
        if not public and not any(module.may_use(owners[callee]) for callee in callees):
            yield (
                f"{source} uses {symbol} of {callees[0]}, "
                f"but {module.name} may not use {owners[callees[0]].name}"
            )
    print(f"Read {calls} calls between modules from {len(objects)} objects.")
    if not calls:
        yield f"{build} has no calls between modules, so this run shows nothing"


def check(build: Path) -> Iterator[str]:
    modules, private = read_list()
    sources = list(find_sources())
    owners = {source: module for source in sources for module in modules if module.holds(source)}
    for folder in sorted({source.parent for source in sources if source not in owners}):
        yield f"{folder} is in no layer: add it to {LIST}"
    for module in modules:
        if module not in owners.values():
            yield f"{LIST} names {module.name}, which has no sources"
    yield from check_includes(owners, private)
    yield from check_calls(build, owners)


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    build = Path(sys.argv[1]).resolve()
    os.chdir(ROOT)
    if problems := list(check(build)):
        sys.exit("\n".join([*problems, f"{len(problems)} problems: {LIST} has the rules."]))


if __name__ == "__main__":
    main()
