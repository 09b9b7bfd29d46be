"""Checks the programs' commands, flags and JSON fields against those of the last release.

Run as a program, it records them. The tests call `breaks`.
"""

import json
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from embtier._c import installed_file

BASELINE = Path(__file__).parent / "baselines/programs.txt"
WORKLOAD = "--keys 20K --zipf 1 --batches 20 --dim 8 --batch 64 --dram 1MiB"
# These run in order, in one directory. The tests of "probe" and "serve" check their own fields.
RUNS = [
    "embtier import store t rows.txt --format glove --initializer normal",
    "embtier export store t rows.safetensors",
    "embtier info store",
    "embtier verify store",
    "embtier compact store",
    "embtier snapshot store snapshot",
    "embtier restore snapshot restored",
    "embtier reshard store --into left right",
    f"tierbench run {WORKLOAD}",
    f"tierbench plan {WORKLOAD} --profile profile.json --policy lfu --target-hit-rate 0.1 --verify",
    "tierbench compare --cases serve --keys 2K --batch 512 --threads 1 --rounds 1",
    "tierbench costs --cases pooled --keys 2K --batch 512 --rounds 1",
]


def output(command: str, directory: Path | None = None) -> str:
    program, *words = command.split()
    return subprocess.check_output(
        [Path(installed_file(f"bin/{program}")).absolute(), *words], cwd=directory, text=True
    )


def flags() -> Iterator[str]:
    for program in "embtier", "tierbench":
        listed = output(f"{program} --help").split("Commands:")[1].split("\n\n")[0]
        for command in re.findall(r"^  (\S+)", listed, re.MULTILINE):
            text = output(f"{program} {command} --help")
            for flag, value in re.findall(r"^  (--\S+)( [A-Z])?", text, re.MULTILINE):
                yield f"{program} {command} {flag}{' VALUE' if value else ''}"


def fields(value: Any, path: str) -> Iterator[str]:
    if isinstance(value, dict):
        for name, each in value.items():
            yield from fields(each, f"{path}.{name}")
    elif isinstance(value, list) and value:
        yield from fields(value[0], f"{path}[]")
    else:
        yield path.removesuffix("[]")


def lines(directory: Path) -> Iterator[str]:
    yield from flags()
    (directory / "rows.txt").write_text("a 1 2\nb 3 4\n")
    (directory / "profile.json").write_text("{}")
    for run in RUNS:
        report = json.loads(output(f"{run} --json", directory))
        report.pop("warnings", None)  # They depend on the machine.
        yield from fields(report, " ".join(run.split()[:2]) + " ")


def breaks(directory: Path) -> list[str]:
    recorded = set(BASELINE.read_text().strip().splitlines())
    return sorted(recorded - set(lines(directory))) if recorded else ["the baseline is empty"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        BASELINE.write_text("\n".join(lines(Path(scratch))) + "\n")
