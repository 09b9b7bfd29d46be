"""The tables of the docs are filled from what the benchmarks really print."""

import json
import re
import subprocess

import performance_page
from manual import BUILD, ROOT

PAGE = "Before.\n<!-- figures: {} -->\nOld.\n<!-- end -->\nAfter.\n"


def test_each_table_of_the_docs_has_one_place():
    text = (ROOT / "README.md").read_text() + (ROOT / "docs/performance.md").read_text()
    assert sorted(re.findall(r"<!-- figures: (\S+) -->", text)) == sorted(performance_page.TABLES)


def test_a_run_replaces_its_own_table_and_no_other(tmp_path):
    flags = "compare --json --cases serve --keys 2K --batch 512 --threads 1 --rounds 1"
    output = subprocess.check_output([BUILD / "bin/tierbench", *flags.split()], cwd=tmp_path)
    result = json.loads(output)
    result["cases"][0] |= {"target": 1e6}
    page = performance_page.fill(
        PAGE.format("peers") + PAGE.format("costs"), {"peers": {"": result}}
    )

    assert page.startswith("Before.\n") and page.endswith("After.\n" + PAGE.format("costs"))
    assert page.count("Old.") == 1
    name, peer, ours, theirs, ratio, verdict = page.splitlines()[4].strip("| ").split(" | ")
    assert (name, peer) == ("`serve`", "redis") and "missed" in verdict
    assert abs(float(ours) / float(theirs) / float(ratio) - 1) < 0.02
