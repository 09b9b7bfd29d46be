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
# A run is repeated, for its medians, until it has taken this long or has run that often.
ENOUGH_S, MOST_RUNS = 5, 9


@dataclasses.dataclass
class Row:
    name: str
    mode: str
    flags: list[str]
    sizes: str
    policy: str = "lfu"
    optimizer: str = "adagrad"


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
    if part.startswith("ngrams"):
        trace = options.dir / "ngrams.npy"
        flags = with_tables(trace, plan_traces.ngrams(options.text, trace), scratch)
        flags += ["--batch=12288", "--pack-above-rows=3M"]
        mode, size = ("train", "512MiB") if part == "ngrams-train" else ("lookup", "128MiB")
        yield Row("N-grams, 3 tables", mode, flags, size, optimizer="rowwise_adagrad")


def tierbench(options: argparse.Namespace, *flags: str) -> dict[str, Any]:
    command = [options.tierbench, *flags, f"--dir={options.dir}", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    report: dict[str, Any] = json.loads(done.stdout)
    return report


def repeated_runs(options: argparse.Namespace, *flags: str) -> list[dict[str, Any]]:
    runs: list[dict[str, Any]] = []
    start = time.monotonic()
    while len(runs) < MOST_RUNS and time.monotonic() < start + ENOUGH_S:
        runs.append(tierbench(options, "run", *flags))
    return runs


def errors(point: dict[str, Any], runs: list[dict[str, Any]]) -> list[float]:
    """Of the hit rate and the worst large table's, in points; and of the rest, in percent."""

    def median(field: str, table: str = "") -> float:
        return statistics.median(float((r["tables"][table] if table else r)[field]) for r in runs)

    large = min(LARGE_SHARE * median("distinct_ids"), LARGE_IDS)
    tables = [
        table["hit_rate"] - median("hit_rate", name)
        for name, table in point["tables"].items()
        if median("distinct_ids", name) >= large
    ]
    return [
        100 * (point["hit_rate"] - median("hit_rate")),
        100 * max(tables, key=abs),
        100 * (point["ram_bytes"] / median("peak_rss_bytes") - 1),
        100 * (point["ssd_reads"] / median("ssd_reads") - 1),
        100 * (point["ids_per_s"] / median("ids_per_s") - 1),
    ]


def measure(options: argparse.Namespace, row: Row) -> str:
    flags = [*row.flags, f"--mode={row.mode}", f"--policy={row.policy}"]
    flags.append(f"--optimizer={row.optimizer}")
    profile = [f"--profile={options.profile}"] if options.profile else []
    plan, found = tierbench(options, "plan", *flags, *profile, f"--dram={row.sizes}"), []
    for point in plan["points"]:
        runs = repeated_runs(options, *flags, f"--dram={point['dram_bytes']}")
        found.append(errors(point, runs))
        figures = (f"{error:+.2f}" for error in found[-1])
        print(" ", point["dram_bytes"], *figures, f"in {len(runs)} runs", file=sys.stderr)
    hits, table, memory, reads, speed = (max(each, key=abs) for each in zip(*found, strict=True))
    return (
        f"| {row.name} | {row.mode} | {plan['ids']:,} | {hits:+.2f} | {table:+.2f} | "
        f"{memory:+.0f}% | {reads:+.0f}% | {speed:+.0f}% |"
    )


def main() -> None:
    parts = ["criteo", "movies", "ngrams", "blocks", "zipf", "ngrams-train"]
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
