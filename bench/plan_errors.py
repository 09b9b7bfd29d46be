"""How far `tierbench plan` is from `tierbench run`, as the table of docs/guide/planning.md.

Each workload is planned for each policy, on a fresh probe, and then run at every size. The real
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

POLICIES = ("lfu", "lru", "timestamp")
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


def errors(point: dict[str, Any], run: dict[str, Any]) -> tuple[float, ...]:
    """Of the hit rate in points; of memory, SSD reads and speed in percent."""
    return (
        100 * (point["hit_rate"] - run["hit_rate"]),
        100 * (point["ram_bytes"] / run["peak_rss_bytes"] - 1),
        100 * (point["ssd_reads"] / run["ssd_reads"] - 1),
        100 * (point["ids_per_s"] / run["ids_per_s"] - 1),
    )


def measure(options: argparse.Namespace, workload: Workload, mode: str) -> str:
    name, flags, sizes = workload
    found = []
    for policy in POLICIES:
        at = [*flags, f"--mode={mode}", "--optimizer=adagrad", f"--policy={policy}"]
        at.append(f"--dir={options.dir}")
        for point in tierbench(options.tierbench, "plan", *at, f"--dram={sizes}")["points"]:
            run = tierbench(options.tierbench, "run", *at, f"--dram={point['dram_bytes']}")
            found.append(errors(point, run))
            figures = (f"{error:+.2f}" for error in found[-1])
            print(name, mode, policy, point["dram_bytes"], *figures, file=sys.stderr)
    hits, memory, reads, speed = ([*column] for column in zip(*found, strict=True))
    size_count = len(found) // len(POLICIES)
    medians = [statistics.median(speed[size::size_count]) for size in range(size_count)]
    return (
        f"| {name} | {mode} | {max(hits, key=abs):+.2f} | {max(memory, key=abs):+.0f}% | "
        f"{max(reads, key=abs):+.0f}% | {max(medians, key=abs):+.0f}% | "
        f"{min(speed):+.0f}% to {max(speed):+.0f}% |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tierbench", type=Path, default=Path("build/bin/tierbench"))
    parser.add_argument("--data", type=Path)
    parser.add_argument("--dir", type=Path, default=Path(), help="on the disk to measure")
    parser.add_argument("--only", default="", help="the workloads whose name has this")
    options = parser.parse_args()
    print("| Workload | Mode | Hit rate, points | RAM | SSD reads | Speed | Speed, single runs |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory(dir=options.dir) as scratch:
        for workload in workloads(options.data, Path(scratch)):
            for mode in ("lookup", "train") if options.only in workload[0] else ():
                print(measure(options, workload, mode), flush=True)


if __name__ == "__main__":
    main()
