"""Run the benchmarks, then rewrite the tables and charts of the manual and the README.

"make performance" builds and installs what this needs, and runs it. A run of some parts, or of
single cases, changes only their figures. The full results are left in the build directory.
"""

import argparse
import json
import os
import platform
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import performance_page
from traces import FILES

ROOT = Path(__file__).resolve().parents[1]
COMPARE, COSTS = (f"{{tierbench}} {name} --json --dir {{dir}}" for name in ("compare", "costs"))
IN_MEMORY = f"{COMPARE} --cases hot-lookup,hot-train,serve --keys 2M"
ON_DISK = f"{COMPARE} --cases cold-lookup,cold-train,load --keys 1M"
# Each shape's flags, and the number of batches that makes a turn on the SSD 131,072 ids.
SHAPES = {
    "Dim 16": ("--dim 16", 8),
    "Dim 128": ("--dim 128", 8),
    "Uniform ids": ("--zipf 0", 8),
    "Zipf 0.8": ("--zipf 0.8", 8),
    "Batches of 64": ("--batch 64", 2048),
}
CASES = (
    "hot-lookup hot-limit hot-train train-limit cold-lookup cold-limit cold-mmap cold-mmap-256"
    " cold-train load serve serve-text serve-packed"
)
RUN = "{tierbench} run --json --dim 64"
READS = f"{RUN} --keys 2M --zipf 0 --batch 4096 --batches 400 --dram 8MiB --dir /dev/shm"
PACKING = (
    f"{RUN} --keys 50M --zipf 1.05 --batch 16384 --batches 10000 --mode train --optimizer adagrad"
    " --dram 2700MiB --dir {dir}"
)
PACKED = "{python} bench/packed.py --dir {dir} --program {embtier}"
REMOTE = "{tfra_python} bench/keras/remote_step.py {embtier} --json --dir {dir}"

# Each part's commands, keyed by the label under which their results are kept.
PARTS = {
    "peers": {name: f"{COMPARE} --cases {name}" for name in CASES.split()},
    "hot-shapes": {name: f"{IN_MEMORY} {flags}" for name, (flags, _) in SHAPES.items()},
    "cold-shapes": {
        name: f"{ON_DISK} {flags} --batches {n}" for name, (flags, n) in SHAPES.items()
    },
    "torch": {
        "torch-train": "{python} bench/torch/torch_train.py --json",
        "fbgemm-train": "{python} bench/torch/fbgemm_train.py --json",
    },
    "keras": {"tfra-train": "{tfra_python} bench/keras/tfra_train.py --json"},
    "small-calls": {"": "{python} bench/torch/small_calls.py --json --dir {dir}"},
    "big-table": {"": "{python} bench/torch/big_table.py --json --dir {dir}"},
    "one-client": {"": f"{COMPARE} --peers redis --clients 1 --threads 1"},
    "serving": {
        "As fast as it answers, for 300 s": f"{COSTS} --cases serving --keys 10M",
        "`--rate 1000`, for 100 s": f"{COSTS} --cases serving --keys 10M --rate 1000 --seconds 100",
    },
    "server-writes": {"": "{python} bench/serve_writes.py {embtier} --json --dir {dir}"},
    "costs": {
        "2M": f"{COSTS} --cases overwrite-zipf,overwrite-uniform,scale,latency,pooled,prefetch",
        "8M": f"{COSTS} --cases warm --keys 8M",
        "50M": f"{COSTS} --cases memory --keys 50M --dim 16",
    },
    "hit-rates": {
        "": "{python} bench/hit_rates.py --data {data} --dir {dir}"
        " --plot docs/reference/hit-rates.svg"
    },
    "locality": {"": "{python} bench/page_locality.py --data {data} --dir {dir}"},
    "reads": {n: f"{READS} --threads {n}" for n in "12"},
    "versions": {"": "{python} bench/versions.py --rounds 9 --dir {dir}"},
    "packed-costs": {
        dim: f"{PACKED} costs --dim {dim} --rows {rows}"
        for dim, rows in (("4", 20e6), ("64", 4e6), ("512", 1e6))
    },
    "packed-serve": {"": f"{PACKED} serve --dim 1 --rows 1e9"},
    "packed-train": {"": f"{PACKED} train --dim 4 --rows 300e6"},
    "packed-follow": {"": f"{PACKED} follow --dim 4 --rows 24e6"},
    "packing": {"Packs itself": PACKING, "Stays in the log": f"{PACKING} --pack-above-rows 100M"},
    "attached": {"": "{python} bench/attached.py read --dir {dir}"},
    "attached-train": {"": "{python} bench/attached.py train --dir {dir}"},
    "text-keys": {"": "{python} bench/text_keys.py --dir {dir} --cases load look_up scan"},
    "remote": {n: f"{REMOTE} --io-threads {n}" for n in "12"},
    "scaling": {"": "{python} bench/scaling.py {embtier} --rounds 1 --dir {dir}"},
}
# These cases can be run alone. Each maps to the part that it belongs to.
PART_OF = {case: part for part in ("peers", "torch", "keras") for case in PARTS[part]}


def machine(directory: Path) -> str:
    facts = dict(re.findall(r"^(.+?)\t+: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    cpu = facts.get("model name", platform.machine())
    if "cpu family" in facts:  # In a virtual machine, one name covers several generations.
        cpu += f" (family {facts['cpu family']}, model {facts['model']})"
    ram = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    disk = subprocess.check_output(["findmnt", "-no", "FSTYPE", "-T", directory], text=True)
    kernel = platform.release().split("-")[0]
    return f"{os.cpu_count()} × {cpu}, {ram:.0f} GiB of RAM, Linux {kernel}, {disk.split()[-1]}"


def run(command: str, values: dict[str, object], parent: Path) -> str:
    """Run a command with an empty directory of its own, and return its output."""
    with tempfile.TemporaryDirectory(dir=parent.absolute()) as folder:
        words = [word.format(**values, dir=folder) for word in command.split()]
        print(shlex.join(words), flush=True)
        done = subprocess.run(words, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode:
        sys.exit("That command failed. The parts before it are kept: name the rest to go on.")
    return done.stdout


def result_of(output: str) -> object:
    result = json.loads(output)
    if result.get("skipped"):
        sys.exit(
            "The page needs every case. Add the missing peer, and name the parts that are left."
        )
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True)
    parser.add_argument("--dir", type=Path, required=True, help="on the SSD")
    parser.add_argument("--data", default="", help="the directory of the real traces")
    parser.add_argument("--tfra-python", type=Path, required=True)
    names = [*PARTS, *PART_OF]
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(names)}; by default all")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(names):
        parser.error(f"{', '.join(sorted(unknown))}: the parts are {', '.join(names)}")
    if not options.dir.is_dir():
        parser.error(f"{options.dir} is not a directory")
    if lacking := [
        name for name in FILES if options.data and not Path(options.data, name).exists()
    ]:
        parser.error(f"{options.data} lacks {', '.join(lacking)}; add them, or unset EMBTIER_DATA")
    values = {
        "tierbench": options.build.absolute() / "bin/tierbench",
        "embtier": options.build.absolute() / "bin/embtier",
        "python": sys.executable,
        "tfra_python": options.tfra_python.absolute(),
        "data": Path(options.data).absolute(),
    }
    kept = options.build / "performance"
    kept.mkdir(exist_ok=True)
    host = machine(options.dir)
    results: performance_page.Results = {}
    for name in options.parts or PARTS:
        part = PART_OF.get(name, name)
        commands = {name: PARTS[part][name]} if name in PART_OF else PARTS[part]
        if not options.data and any("{data}" in command for command in commands.values()):
            print(f"Skipping {part}, which needs the real traces: set EMBTIER_DATA.")
            continue
        read = str if part in performance_page.PRINTED else result_of
        fresh = {label: read(run(each, values, options.dir)) for label, each in commands.items()}
        (kept / f"{name}.json").write_text(json.dumps(fresh, indent=2))
        results.setdefault(part, {}).update(fresh)
        measured = [f"`{each}`" for each in (commands if name in PART_OF.values() else [name])]
        performance_page.write({part: fresh, "machine": dict.fromkeys(measured, host)}, ROOT)
    if not results:
        sys.exit("Nothing was measured.")
    if not options.parts:
        results["machine"] = {"All that have no row of their own": host}
        performance_page.write(results, ROOT, keep=False)


if __name__ == "__main__":
    main()
