"""The tables of the docs are filled from what the benchmarks really print."""

import json
import re
import subprocess
import sys

import performance_page
from manual import BUILD, ROOT

PAGE = "Before.\n<!-- figures: {} -->\nOld.\n<!-- end -->\nAfter.\n"


def test_each_table_of_the_docs_has_one_place():
    text = "".join((ROOT / page).read_text() for page in performance_page.PAGES)
    assert sorted(re.findall(r"<!-- figures: (\S+) -->", text)) == sorted(performance_page.TABLES)


def test_a_run_replaces_its_own_table_and_no_other(tmp_path):
    flags = "compare --json --cases serve --keys 2K --batch 512 --threads 1 --rounds 1"
    output = subprocess.check_output([BUILD / "bin/tierbench", *flags.split()], cwd=tmp_path)
    result = json.loads(output)
    page = performance_page.fill(
        PAGE.format("peers") + PAGE.format("costs"), {"peers": {"": result}}
    )

    assert page.startswith("Before.\n") and page.endswith("After.\n" + PAGE.format("costs"))
    assert page.count("Old.") == 1
    name, peer, ours, theirs, ratio = page.splitlines()[4].strip("| ").split(" | ")
    assert (name, peer) == ("`serve`", "redis")
    assert abs(float(ours) / float(theirs) / float(ratio) - 1) < 0.02


def test_the_servers_writes_are_measured_with_and_without_a_commit_each(tmp_path):
    command = [sys.executable, ROOT / "bench/serve_writes.py", BUILD / "bin/embtier", "--json"]
    flags = "--keys", "100", "--rounds", "1", "--seconds", "0.01"
    result = json.loads(subprocess.check_output([*command, *flags], cwd=tmp_path))
    page = performance_page.fill(PAGE.format("server-writes"), {"server-writes": {"": result}})
    rows = [line.strip("| ").split(" | ") for line in page.splitlines()[4:-2]]
    assert [row[1] for row in rows] == ["1", "64"] * 2 and rows[0][3] == "1.00"
    assert float(rows[1][3]) > 1 and not list(tmp_path.iterdir())


def changed_lines(name, results):
    before = (ROOT / name).read_text().splitlines()
    after = performance_page.fill("\n".join(before), results).splitlines()
    return [new for old, new in zip(before, after, strict=True) if new != old]


def test_a_run_of_one_case_changes_its_own_figures_and_no_others():
    run = {"embtier": {"rate": 7e6}, "peer": {"rate": 1e5}, "ratio": 70}
    case = {"name": "load", "peer": "rocksdb", "ratio": 70, "runs": [run]}
    one = {"peers": {"load": {"cases": [case]}}}
    assert changed_lines("docs/reference/performance.md", one) == [
        "| `load` | rocksdb | 7.00 | 0.100 | 70.0 |"
    ]
    assert changed_lines("README.md", one) == ["| Loading a table | RocksDB's bulk load | 70.0× |"]

    (row,) = changed_lines(
        "docs/reference/performance.md", {"cold-shapes": {"Dim 16": {"cases": [case]}}}
    )
    assert row.startswith("| Dim 16 | ") and row.endswith(" | 70.0 |") and "|  |" not in row


def test_figures_from_another_machine_say_so():
    page = performance_page.fill(PAGE.format("machine"), {"machine": {"All": "A"}})
    both = performance_page.fill(page, {"machine": {"load": "B"}})
    assert "| All | A |\n| load | B |\n" in both
    assert performance_page.fill(both, {"machine": {"load": "A"}}) == page


def test_the_chart_and_the_readme_show_the_ratios_of_the_tables():
    ratios = performance_page.lowest_ratios((ROOT / "docs/reference/performance.md").read_text())
    labels = re.findall(r">([\d.]+)×<", (ROOT / "docs/reference/ratios.svg").read_text())
    assert ratios and list(map(float, labels)) == list(ratios.values())
    headlines = re.findall(r"\| ([\d.]+)× \|", (ROOT / "README.md").read_text())
    shown = dict(zip(performance_page.HEADLINES, map(float, headlines), strict=True))
    assert shown.keys() - ratios.keys() == {"small-calls", "warm", "server-writes"}
    for name in shown.keys() & ratios.keys():
        assert abs(shown[name] - ratios[name]) < 0.056, name


def test_the_headlines_show_the_worst_layer_and_a_time_as_a_throughput():
    peers = ("nn.Embedding", 0.8), ("nn.EmbeddingBag", 0.42), ("np.memmap", 0.1)
    results = {
        "small-calls": {"": {"cases": [{"peer": peer, "ratio": ratio} for peer, ratio in peers]}},
        "costs": {"": {"cases": [{"name": "warm", "figures": {"time_ratio": {"value": 4 / 3}}}]}},
    }
    assert [row[2] for row in performance_page.headlines(results)][1:] == ["0.4×", "0.8×"]


def test_tables_that_commands_print_are_joined_side_by_side(tmp_path):
    command = [sys.executable, ROOT / "bench/packed.py", "costs", "--rows", "2000", "--dim", "8"]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True)
    results = {"packed-costs": {"8": printed, "9": "A note.\n" + printed.replace("Dim 8", "Dim 9")}}
    lines = performance_page.fill(PAGE.format("packed-costs"), results).splitlines()
    assert lines[2:4] == ["| Cost | Dim 8, 0.002M rows | Dim 9, 0.002M rows |", "|---|---|---|"]
    rows = [line.strip("| ").split(" | ") for line in lines[4:-2]]
    assert len(rows) == 4 and all(first == second for _, first, second in rows)
