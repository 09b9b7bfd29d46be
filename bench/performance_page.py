"""Writes the benchmarks' results into the tables and the chart of the manual.

Each table is between the lines <!-- figures: NAME --> and <!-- end -->. The pages are the only
record of the figures, so a run keeps those that it did not measure, and the chart is drawn from
the tables.
"""

import re
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from markdown_table import Rows, cells_of, joined_rows, parse, text_of

Results = dict[str, Any]  # By part, then by the label of each of its commands.

PAGES = (
    "README.md",
    "docs/guide/serving.md",
    "docs/internals/benchmarks.md",
    "docs/reference/performance.md",
)
TABLE = re.compile(r"<!-- figures: (\S+) -->(.*?)<!-- end -->", re.DOTALL)

HEADLINES = {
    "hot-lookup": ("Lookup, in DRAM", "libcuckoo, TFRA's table"),
    "hot-train": ("Lookup and Adagrad, in DRAM", "libcuckoo"),
    "cold-lookup": ("Lookup, a tenth of the rows cached", "RocksDB"),
    "cold-train": ("Lookup and Adagrad, a tenth of the rows cached", "RocksDB"),
    "load": ("Loading a table", "RocksDB's bulk load"),
    "torch-train": ("A PyTorch training step, in DRAM", "`nn.EmbeddingBag(sparse=True)`"),
    "tfra-train": ("A Keras training step, in DRAM", "TFRA"),
    "serve": ("Serving `MGET` to 16 clients, from DRAM", "Redis"),
    "cold-mmap-256": ("Looking up 256 ids, none of them cached", "`mmap` with batched readahead"),
    "fbgemm-train": ("A PyTorch training step over 26 tables, in DRAM", "FBGEMM's CPU kernel"),
    "small-calls": ("A small PyTorch forward pass, in DRAM, at worst", "`torch.nn`'s layers"),
    "warm": ("Warming the cache after a restart", "The page cache"),
    "server-writes": ("Durable `SET`s, from one client", "Redis"),
}
BAR_LABELS = {
    "hot-lookup": "Lookup in DRAM, vs libcuckoo",
    "hot-limit": "Lookup in DRAM, vs a plain array",
    "hot-train": "Training in DRAM, vs libcuckoo",
    "train-limit": "Training in DRAM, vs a plain array",
    "cold-lookup": "Lookup, a tenth cached, vs RocksDB",
    "cold-limit": "SSD reads, vs fio",
    "cold-mmap": "Lookup from the SSD, vs mmap",
    "cold-mmap-256": "Lookup of 256 ids from the SSD, vs mmap",
    "cold-train": "Training, a tenth cached, vs RocksDB",
    "load": "Bulk load, vs RocksDB",
    "serve": "MGET, vs Redis",
    "serve-text": "MGET by text ids, vs Redis",
    "serve-packed": "EMB.LOOKUP, vs Redis's MGET",
    "torch-train": "PyTorch step, vs nn.EmbeddingBag",
    "fbgemm-train": "PyTorch step, vs FBGEMM",
    "tfra-train": "Keras step, vs TFRA",
}
MIB = 2**20
# Each row's label, the case of "tierbench costs", the figure in its JSON, and the unit.
COSTS = (
    ("SSD index bytes per key, at worst", "memory", "index_bytes_per_key_worst", 1),
    ("Peak resident MiB, with 50M keys of dim 16", "memory", "peak_resident_bytes", MIB),
    (
        "Space amplification at the worst commit, Zipf ids",
        "overwrite-zipf",
        "disk_over_live_worst",
        1,
    ),
    ("Space amplification, uniform ids", "overwrite-uniform", "disk_over_live_worst", 1),
    ("Write amplification, Zipf ids", "overwrite-zipf", "written_over_dirty_second_half", 1),
    ("Write amplification, uniform ids", "overwrite-uniform", "written_over_dirty_second_half", 1),
    ("Time to open: 10× the keys / 1×", "scale", "open_ratio", 1),
    ("Memory that opening adds: 10× the keys / 1×", "scale", "resident_ratio", 1),
    ("Time to commit 10,000 rows: 10× the keys / 1×", "scale", "commit_ratio", 1),
    ("Lookup p99 latency: during a commit and compaction / idle", "latency", "p99_ratio", 1),
    ("The worst lookup during a commit and compaction / the idle p99", "latency", "worst_ratio", 1),
    ("Time to reload a hot set / to read as much into the page cache", "warm", "time_ratio", 1),
    ("Time per id: pooled lookup in bags of 1 / plain lookup", "pooled", "bags_of_1_ratio", 1),
    ("Time per id: pooled lookup in bags of 20 / plain lookup", "pooled", "bags_of_20_ratio", 1),
    ("Step time with `prefetch` / the longer of reads and compute", "prefetch", "step_ratio", 1),
)


def short(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def joined(values: Iterable[float]) -> str:
    return ", ".join(map(short, values))


def cases(results: Results, *parts: str) -> list[Any]:
    runs = [run for part in parts for run in results.get(part, {}).values()]
    return [case for run in runs for case in run["cases"]]


def rates(results: Results, part: str) -> Rows:
    yield "Case", "Peer", "embtier (M/s)", "Peer (M/s)", "Ratio"
    for case in cases(results, part):
        runs = case["runs"]
        sides = (joined(run[side]["rate"] / 1e6 for run in runs) for side in ("embtier", "peer"))
        ratios = joined(run["ratio"] for run in runs)
        yield f"`{case['name']}`", case["peer"], *sides, ratios


def shapes(results: Results) -> Rows:
    rows: dict[str, list[Any]] = {}
    for part in "hot-shapes", "cold-shapes":
        for label, run in results.get(part, {}).items():
            rows.setdefault(label, []).extend(run["cases"])
    yield "Change", *(f"`{case['name']}`" for case in next(iter(rows.values())))
    for label, row in rows.items():
        yield label, *(short(case["ratio"]) for case in row)


def steps(results: Results) -> Rows:
    yield "Case", "Bags × ids", "embtier (ms)", "Peer (ms)", "Ratio"
    for case in cases(results, "torch", "keras"):
        for bags, length in dict.fromkeys((r["bags"], r["bag_length"]) for r in case["runs"]):
            runs = [r for r in case["runs"] if (r["bags"], r["bag_length"]) == (bags, length)]
            figures = (joined(r[key] for r in runs) for key in ("embtier_ms", "peer_ms", "ratio"))
            yield f"`{case['name']}`", f"{bags:,} × {length}", *figures


def small_calls(results: Results) -> Rows:
    yield "Call", "Ids", "Peer", "embtier (µs)", "Peer (µs)", "Ratio"
    for case in cases(results, "small-calls"):
        runs, ids = case["runs"], " × ".join(map(str, case["shape"]))
        times = (joined(1000 * run[key] for run in runs) for key in ("embtier_ms", "peer_ms"))
        ratios = joined(run["ratio"] for run in runs)
        yield f"`{case['name']}`", ids, f"`{case['peer']}`", *times, ratios


def big_table(results: Results) -> Rows:
    run = results["big-table"][""]
    yield "Table", "Training throughput", "Peak resident size"
    size, peak = run["table_bytes"] / 2**30, run["peak_rss_bytes"] / 2**30
    yield f"{size:.0f} GiB", f"{round(run['ids_per_s'], -3):,.0f} ids/s", f"{peak:.2f} GiB"


def serving(results: Results) -> Rows:
    yield "Load", "Requests/s", "Rows checked", "p50", "p99", "p99.9", "Resident MiB"
    for label, run in results["serving"].items():
        value = {name: figure["value"] for name, figure in run["cases"][0]["figures"].items()}
        times = (f"{short(value[f'p{share}_ms'])} ms" for share in (50, 99, 99.9))
        ends = (short(value[f"resident_bytes_at_{end}"] / MIB) for end in ("start", "end"))
        checked = f"{value['rows_checked'] / 1e6:.0f}M"
        yield label, short(value["requests_per_s"]), checked, *times, " to ".join(ends)


def server_writes(results: Results) -> Rows:
    yield "A write is durable", "Clients", "embtier", "Writes per commit", "Redis", "Ratio"
    for run in results["server-writes"][""]["runs"]:
        keys = "embtier_per_s", "writes_per_commit", "redis_per_s", "ratio"
        yield run["durable"], run["clients"], *(short(run[key]) for key in keys)


def costs(results: Results) -> Rows:
    figures = {case["name"]: case["figures"] for case in cases(results, "costs")}
    yield "Cost", "Measured"
    for label, case, name, unit in COSTS:
        yield label, short(figures[case][name]["value"] / unit)


def by_trace(table: dict[str, Any], heading: Callable[[str], str], style: str) -> Rows:
    yield "Trace", *map(heading, next(iter(table.values())))
    for name, row in table.items():
        yield name, *(format(value, style) for value in row.values())


def locality(results: Results) -> Rows:
    shares = {
        trace: {order: count / reads["random"] for order, count in list(reads.items())[1:]}
        for trace, reads in results["locality"][""].items()
    }
    return by_trace(shares, str.capitalize, ".0%")


def headlines(results: Results) -> Rows:
    ratios = {case["name"]: case["ratio"] for case in cases(results, "peers", "torch", "keras")}
    if layers := [case for case in cases(results, "small-calls") if case["peer"].startswith("nn.")]:
        ratios["small-calls"] = min(case["ratio"] for case in layers)
    for case in cases(results, "costs"):
        if case["name"] == "warm":
            ratios["warm"] = 1 / case["figures"]["time_ratio"]["value"]
    for result in results.get("server-writes", {}).values():
        ratios["server-writes"] = result["runs"][0]["ratio"]
    yield "Workload", "Peer", "Throughput, embtier / peer"
    for name, words in HEADLINES.items():
        if name in ratios:
            yield *words, f"{ratios[name]:.1f}×"


def reads(results: Results) -> Rows:
    yield "Threads", "Rows read per second"
    for label, run in results["reads"].items():
        yield label, f"{round(run['ssd_rows_read'] / run['engine_s'], -3):,.0f}"


def packing(results: Results) -> Rows:
    yield "The table", "Ids per second", "A batch's p99", "Written in training", "Index", "The fill"
    for label, run in results["packing"].items():
        rate, p99 = f"{round(run['ids_per_s'], -3):,.0f}", f"{run['p99_ms']:.0f} ms"
        written, index = run["ssd_bytes_written"] / 2**30, run["ssd_index_bytes"] / MIB
        yield label, rate, p99, f"{written:.1f} GiB", f"{index:.0f} MiB", f"{run['load_s']:.0f} s"


def remote(results: Results) -> Rows:
    yield "A step is durable", "Ids in a bag", "embtier (ms)", "TFRA on Redis (ms)", "Ratio"
    for runs in zip(*(case["runs"] for case in cases(results, "remote")), strict=True):
        run = min(runs, key=lambda each: each["ratio"])
        figures = (short(run[key]) for key in ("embtier_ms", "peer_ms", "ratio"))
        yield run["durable"], run["bag_length"], *figures


def printed(part: str, results: Results) -> Rows:
    return joined_rows(*map(parse, results[part].values()))


def after_move(cachefuls: str) -> str:
    return f"After {cachefuls} cachefuls" if int(cachefuls) else "Steady"


# The parts whose commands print their own table, or some of its rows or columns.
PRINTED = (
    "versions",
    "packed-costs",
    "packed-serve",
    "packed-train",
    "packed-follow",
    "attached",
    "attached-train",
    "text-keys",
    "scaling",
)
# For each table, the benchmark parts that it needs and the function that yields its rows.
TABLES: dict[str, tuple[set[str], Callable[[Results], Rows]]] = {
    "machine": ({"machine"}, lambda r: [["Figures", "Machine"], *r["machine"].items()]),
    "peers": ({"peers"}, lambda r: rates(r, "peers")),
    "one-client": ({"one-client"}, lambda r: rates(r, "one-client")),
    "shapes": ({"hot-shapes", "cold-shapes"}, shapes),
    "steps": ({"torch", "keras"}, steps),
    "small-calls": ({"small-calls"}, small_calls),
    "big-table": ({"big-table"}, big_table),
    "serving": ({"serving"}, serving),
    "server-writes": ({"server-writes"}, server_writes),
    "costs": ({"costs"}, costs),
    "leads": (
        {"hit-rates"},
        lambda r: by_trace(r["hit-rates"][""]["leads"], lambda s: f"{float(s):.0%}", "+.1f"),
    ),
    "moves": ({"hit-rates"}, lambda r: by_trace(r["hit-rates"][""]["moves"], after_move, ".1f")),
    "locality": ({"locality"}, locality),
    "reads": ({"reads"}, reads),
    "packing": ({"packing"}, packing),
    "remote": ({"remote"}, remote),
    "headlines": ({"peers", "torch", "keras", "small-calls", "costs", "server-writes"}, headlines),
} | {part: ({part}, partial(printed, part)) for part in PRINTED}
# The tables of which a run may measure only some rows or columns.
PIECEWISE = {"machine", "peers", "shapes", "steps", "headlines"}


def fill(page: str, results: Results, keep: bool = True) -> str:
    """Return the page with the new figures. Unless keep is set, those not measured are dropped."""

    def replace(match: re.Match[str]) -> str:
        parts, rows_of = TABLES[match[1]]
        fresh = cells_of(rows_of(results)) if parts & results.keys() else {}
        if not fresh:
            return match[0]
        old = parse(match[2]) if keep and match[1] in PIECEWISE else {}
        header, first, *rest = joined_rows(old, fresh)
        if match[1] == "machine":  # Figures need a row of their own only on another machine.
            rest = [row for row in rest if row[1] != first[1]]
        return f"<!-- figures: {match[1]} -->\n{text_of([header, first, *rest])}\n<!-- end -->"

    return TABLE.sub(replace, page)


def lowest_ratios(page: str) -> dict[str, float]:
    """Return each case's lowest ratio in the page's tables, over all shapes and thread counts."""
    tables = dict(TABLE.findall(page))
    ratios: dict[str, list[float]] = {}
    for row in [*parse(tables["peers"]).values(), *parse(tables["steps"]).values()]:
        ratios.setdefault(row["Case"].strip("`"), []).extend(map(float, row["Ratio"].split(", ")))
    return {name: min(values) for name, values in ratios.items()}


def save_chart(figure: Any, file: Path | str) -> None:
    """Save an SVG whose text stays searchable, and whose bytes change only with the figures."""
    from matplotlib import rc_context

    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "embtier"}):
        figure.savefig(file, metadata={"Date": None, "Creator": None})


def chart(ratios: dict[str, float], file: Path) -> None:
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(8, 4), layout="constrained")
    values = list(ratios.values())
    colors = ["#2a6fb0" if ratio >= 1 else "#d9822b" for ratio in values]
    bars = axes.barh([BAR_LABELS[name] for name in ratios], values, 0.7, color=colors)
    backing = {"facecolor": "white", "edgecolor": "none", "pad": 0}
    axes.bar_label(bars, [f"{short(ratio)}×" for ratio in values], padding=3, bbox=backing)
    axes.axvline(1, color="gray", lw=1, ls=":")
    axes.set_xlabel("Throughput, embtier / peer (below 1, the peer is faster)")
    axes.margins(x=0.1, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    axes.invert_yaxis()
    save_chart(figure, file)


def write(results: Results, root: Path, keep: bool = True) -> None:
    page = root / "docs/reference/performance.md"
    for file in (root / name for name in PAGES):
        file.write_text(fill(file.read_text(), results, keep))
    if {"peers", "torch", "keras"} & results.keys():
        chart(lowest_ratios(page.read_text()), root / "docs/reference/ratios.svg")
