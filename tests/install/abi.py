"""Checks the library's ABI against that of the last release, with libabigail.

    abi.py check|record LIBRARY

abidiff could excuse a struct that grew, but would then excuse its other changes too. So what a
release may add is cut off first, and any difference that is left is a break.
"""

import subprocess
import sys
from pathlib import Path
from tempfile import NamedTemporaryFile
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

BASELINE = Path(__file__).parent / "baselines/libembtier.abi"
HEADERS = Path(__file__).parents[2] / "api/c"
# The baseline has only what embtier.h declares, and nothing of the machine or the build.
ABIDW_FLAGS = """--drop-private-types --exported-interfaces-only --drop-undefined-syms
    --no-architecture --no-corpus-path --no-comp-dir-path --no-elf-needed --no-show-locs
    --short-locs --no-parameter-names --type-id-style hash"""


def read_abi(library: str) -> Element:
    command = ["abidw", "--headers-dir", str(HEADERS), *ABIDW_FLAGS.split(), library]
    abi = ElementTree.fromstring(subprocess.check_output(command))
    symbols = {symbol.get("name") for symbol in abi.iter("elf-symbol")}
    if untyped := symbols - {each.get("elf-symbol-id") for each in abi.iter("function-decl")}:
        sys.exit(f"{library} has no debug information for {sorted(untyped)}; build it with -g")
    return abi


def cut_additions(abi: Element, baseline: Element) -> None:
    """Removes what a release may add: fields at the end of a sized struct, and new enum values."""
    sizes = {
        struct.get("name"): int(struct.attrib["size-in-bits"])
        for struct in baseline.iter("class-decl")
        if struct.find("data-member[@layout-offset-in-bits='0']/var-decl[@name='size']") is not None
    }
    for struct in abi.iter("class-decl"):
        size = sizes.get(struct.get("name"))
        if size and int(struct.get("size-in-bits", 0)) > size:
            struct.set("size-in-bits", str(size))
            for field in struct.findall("data-member"):
                if int(field.attrib["layout-offset-in-bits"]) >= size:
                    struct.remove(field)
    lasts = {
        enum.get("name"): max(int(each.attrib["value"]) for each in enum.iter("enumerator"))
        for enum in baseline.iter("enum-decl")
    }
    for enum in abi.iter("enum-decl"):
        for each in enum.findall("enumerator"):
            if int(each.attrib["value"]) > lasts.get(enum.get("name"), sys.maxsize):
                enum.remove(each)


def text_of(abi: Element) -> str:
    """Writes the XML with single quotes, without which abidiff does not recognize the format."""
    ElementTree.indent(abi)
    return ElementTree.tostring(abi, "unicode").replace('"', "'") + "\n"


def check(abi: Element) -> None:
    cut_additions(abi, ElementTree.parse(BASELINE).getroot())
    with NamedTemporaryFile("w") as file:
        print(text_of(abi), file=file, flush=True)
        # A renamed field or enum value is "harmless" to binaries, but not to sources.
        flags = "--no-default-suppression", "--no-added-syms", "--harmless"
        if subprocess.run(["abidiff", *flags, BASELINE, file.name]).returncode:
            sys.exit(
                "This breaks programs that were written for a release; add, and change nothing."
            )
    print("The library keeps the ABI of the last release.")


if __name__ == "__main__":
    match sys.argv[1:]:
        case "check", library:
            check(read_abi(library))
        case "record", library:
            BASELINE.write_text(text_of(read_abi(library)))
        case _:
            sys.exit(__doc__)
