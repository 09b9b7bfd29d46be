"""How far `tierbench plan` is from `tierbench run`, as the table of docs/planning.md.

Each workload is planned once, on a fresh probe, and then run at every size and policy. The real
traces are looked for in --data.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Workload = tuple[str, list[str], str]  # Its name, its flags, and the sizes to try.


def workloads(data: Path | None, scratch: Path) -> Iterator[Workload]:
    if data:
        small = ["--dim=64", "--batch=1024"]
        criteo = [f"--trace={data / 'criteo_8k_train.tsv'}", "--columns=15-40"]
        yield "Criteo", criteo + small, "1MiB,4MiB,16MiB"
        lines = (data / "movietweetings_100k_ratings.dat").read_text().splitlines()
        by_time = scratch / "ratings.dat"
        by_time.write_text("\n".join(sorted(lines, key=lambda line: int(line.split("::")[3]))))
        yield "MovieTweetings", [f"--trace={by_time}", "--columns=1,2", *small], "1MiB,4MiB,16MiB"
        yield "CloudPhysics", [f"--trace={data / 'cloudPhysicsIO.txt'}", *small], "1MiB,4MiB,16MiB"
    for exponent in (0.8, 1.0, 1.2):
        flags = ["--keys=2M", f"--zipf={exponent}", "--dim=64", "--batch=4096"]
        yield f"Zipf {exponent}", flags, "8MiB,64MiB,512MiB"
    flags = ["--keys=4M", "--zipf=1.05", "--dim=16", "--batch=16384", "--batches=1250"]
    yield "Zipf 1.05, sampled", flags, "16MiB,128MiB"


def tierbench(program: Path, *flags: str) -> dict[str, Any]:
    done = subprocess.run([program, *flags, "--json"], stdout=subprocess.PIPE, check=True)
    report: dict[str, Any] = json.loads(done.stdout)
    return report


def errors(point: dict[str, Any], runs: list[dict[str, Any]]) -> tuple[float, ...]:
    """Of the hit rate in points; of memory, SSD reads and speed in percent."""

    def median(field: str) -> float:
        return float(statistics.median(run[field] for run in runs))

    return (
        100 * (point["hit_rate"] - median("hit_rate")),
        100 * (point["ram_bytes"] / median("peak_rss_bytes") - 1),
        100 * (point["ssd_reads"] / median("ssd_reads") - 1),
        100 * (point["ids_per_s"] / median("ids_per_s") - 1),
    )


def measure(options: argparse.Namespace, workload: Workload, mode: str) -> str:
    name, flags, sizes = workload
    flags = [*flags, f"--mode={mode}", "--optimizer=adagrad", f"--dir={options.dir}"]
    plan = tierbench(options.tierbench, "plan", *flags, f"--dram={sizes}")
    found = []
    for policy in options.policies.split(","):
        for point in plan["policies"][policy]:
            at = [f"--dram={point['dram_bytes']}", f"--policy={policy}"]
            runs = [tierbench(options.tierbench, "run", *flags, *at) for _ in range(options.runs)]
            found.append(errors(point, runs))
            print(name, mode, *at, *(f"{e:+.2f}" for e in found[-1]), file=sys.stderr)
    hits, memory, reads, speed = ([*column] for column in zip(*found, strict=True))
    return (
        f"| {name} | {mode} | {max(hits, key=abs):+.2f} | {max(memory, key=abs):+.0f}% | "
        f"{max(reads, key=abs):+.0f}% | {min(speed):+.0f}% to {max(speed):+.0f}% |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tierbench", type=Path, default=Path("build/bin/tierbench"))
    parser.add_argument("--data", type=Path)
    parser.add_argument("--dir", type=Path, default=Path(), help="on the disk to measure")
    parser.add_argument("--runs", type=int, default=3, help="at each point; the median counts")
    parser.add_argument("--policies", default="lfu,lru,timestamp")
    parser.add_argument("--only", default="", help="the workloads whose name has this")
    options = parser.parse_args()
    print("| Workload | Mode | Hit rate, points | RAM | SSD reads | Ids a second |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory(dir=options.dir) as scratch:
        for workload in workloads(options.data, Path(scratch)):
            for mode in ("lookup", "train") if options.only in workload[0] else ():
                print(measure(options, workload, mode), flush=True)


if __name__ == "__main__":
    main()
