"""How far `tierbench plan` is from `tierbench run`, as the table of docs/guide/planning.md.

Each row plans one workload on a fresh probe, and then runs it at each size. The click logs and the
ratings are looked for in --data. The n-grams are made from --text, and kept in --dir.
"""

import argparse
import dataclasses
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import plan_traces

# A table is large if it has this share of the distinct ids, or this many.
LARGE_SHARE, LARGE_IDS = 0.05, 10_000
# A run is repeated, for its median speed, until it has taken this long or has run that often.
ENOUGH_S, MOST_RUNS = 4, 5


@dataclasses.dataclass
class Row:
    name: str
    mode: str
    flags: list[str]
    sizes: str
    policy: str = "lfu"


def with_tables(trace: Path, tables: plan_traces.Tables, scratch: Path) -> list[str]:
    described = scratch / f"{trace.stem}.json"
    described.write_text(json.dumps(tables))
    return [f"--trace={trace}", f"--tables={described}"]


def rows(part: str, options: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    if part == "criteo":
        trace = scratch / "criteo.tsv"
        flags = with_tables(trace, plan_traces.criteo(options.data, trace), scratch)
        yield Row("Criteo, 26 tables", "lookup", [*flags, "--batch=3328"], "2MiB,6MiB,32MiB")
        yield Row("Criteo, 26 tables", "train", [*flags, "--batch=3328"], "4MiB,12MiB,64MiB")
    if part == "movies":
        trace = scratch / "movies.csv"
        flags = with_tables(trace, plan_traces.movies(options.data, trace), scratch)
        name = "MovieTweetings with histories, 2 tables"
        yield Row(name, "lookup", [*flags, "--batch=1024"], "1MiB,3MiB,16MiB")
        yield Row(name, "train", [*flags, "--batch=1024"], "2MiB,4MiB,16MiB", "lru")
    if part == "blocks":
        flags = [f"--trace={options.data / 'cloudPhysicsIO.txt'}", "--dim=64", "--batch=1024"]
        yield Row("CloudPhysics", "lookup", flags, "1MiB,4MiB,16MiB", "lru")
        yield Row("CloudPhysics", "train", flags, "2MiB,8MiB,32MiB", "timestamp")
    if part == "zipf":
        flags = ["--keys=2M", "--zipf=1.0", "--dim=64", "--batch=4096"]
        yield Row("Zipf 1.0", "lookup", flags, "8MiB,128MiB")
        yield Row("Zipf 1.0", "train", flags, "64MiB")
        yield Row("Zipf 1.0, packing itself", "train", [*flags, "--pack-above-rows=200K"], "64MiB")
    if part == "ngrams":
        trace = options.dir / "ngrams.npy"
        flags = with_tables(trace, plan_traces.ngrams(options.text, trace), scratch)
        yield Row("N-grams, 3 tables", "lookup", [*flags, "--batch=12288"], "128MiB")


def tierbench(options: argparse.Namespace, *flags: str) -> dict[str, Any]:
    command = [options.tierbench, *flags, f"--dir={options.dir}", "--json"]
    report: dict[str, Any] = json.loads(subprocess.check_output(command))
    return report


def repeated_run(options: argparse.Namespace, *flags: str) -> dict[str, Any]:
    runs, start = [], time.monotonic()
    while len(runs) < MOST_RUNS and time.monotonic() < start + ENOUGH_S:
        runs.append(tierbench(options, "run", *flags))
    return runs[0] | {"ids_per_s": statistics.median(run["ids_per_s"] for run in runs)}


def errors(point: dict[str, Any], run: dict[str, Any]) -> list[float]:
    """Of the hit rate and the worst large table's, in points; and of the rest, in percent."""
    large = min(LARGE_SHARE * run["distinct_ids"], LARGE_IDS)
    tables = [
        point["tables"][name]["hit_rate"] - table["hit_rate"]
        for name, table in run["tables"].items()
        if table["distinct_ids"] >= large
    ]
    return [
        100 * (point["hit_rate"] - run["hit_rate"]),
        100 * max(tables, key=abs),
        100 * (point["ram_bytes"] / run["peak_rss_bytes"] - 1),
        100 * (point["ssd_reads"] / run["ssd_reads"] - 1),
        100 * (point["ids_per_s"] / run["ids_per_s"] - 1),
    ]


def measure(options: argparse.Namespace, row: Row) -> str:
    flags = [*row.flags, f"--mode={row.mode}", "--optimizer=adagrad", f"--policy={row.policy}"]
    profile = [f"--profile={options.profile}"] if options.profile else []
    plan, found = tierbench(options, "plan", *flags, *profile, f"--dram={row.sizes}"), []
    for point in plan["points"]:
        run = repeated_run(options, *flags, f"--dram={point['dram_bytes']}")
        found.append(errors(point, run))
        figures = (f"{error:+.2f}" for error in found[-1])
        print(" ", point["dram_bytes"], *figures, f"{run['ids_per_s']:,.0f} ids/s", file=sys.stderr)
    hits, table, memory, reads, speed = (max(each, key=abs) for each in zip(*found, strict=True))
    return (
        f"| {row.name} | {row.mode} | {plan['ids']:,} | {hits:+.2f} | {table:+.2f} | "
        f"{memory:+.0f}% | {reads:+.0f}% | {speed:+.0f}% |"
    )


def main() -> None:
    parts = ["criteo", "movies", "ngrams", "blocks", "zipf"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tierbench", type=Path, default=Path("build/bin/tierbench"))
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--text", type=Path, default=Path("/usr/src/linux-source-6.1.tar.xz"))
    parser.add_argument("--dir", type=Path, default=Path(), help="on the disk to measure")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--profile", type=Path, help="plan with this, and do not probe")
    options = parser.parse_args()
    print(
        "| Workload | Mode | Ids | Hit rate, points | Worst large table | RAM | SSD reads | Speed |"
    )
    print("|---|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory(dir=options.dir) as scratch:
        for part in options.only:
            for row in rows(part, options, Path(scratch)):
                print(measure(options, row), flush=True)


if __name__ == "__main__":
    main()
