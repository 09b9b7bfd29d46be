"""What a release exported is imported whole.

`write` made the files of 0.1, and `write_texts` that of 0.2. They must never change.
"""

import json
import shutil
from pathlib import Path

import pytest
from test_formats_tools import read, refused, run

import embtier

SAVED = Path(__file__).parent / "saved/exports"
TEXTS = SAVED.parent / "0.2/texts.safetensors"
FILES = {"safetensors": "t.safetensors", "tfra": "tfra", "dynamicemb": "dynamicemb"}


def train(path):
    with embtier.open(path) as store:
        table = store.create_table("t", 2, embtier.Adam(lr=0.5), embtier.Uniform(1, 2), seed=3)
        table.apply([-5, 2**40], [[1.0, 2.0], [3.0, -4.0]])


def write(scratch):
    train(scratch)
    for name, file in FILES.items():
        run("export", scratch, "t", SAVED / file, "--format", name)


@pytest.mark.parametrize("file", FILES.values())
def test_an_old_export_gives_the_table_that_it_came_from(tmp_path, file):
    train(tmp_path / "now")
    run("import", tmp_path / "old", "t", SAVED / file)
    now, old = read(tmp_path / "now"), read(tmp_path / "old")
    assert (old.keys.tolist(), old.options) == ([-5, 2**40], now.options)
    for field in "weights", "slots":
        assert old.state[field].tobytes() == now.state[field].tobytes()


def write_texts(scratch):
    with embtier.open(scratch) as store:
        table = store.create_table("t", 1, key_type="text", max_rows=100, expire_after=9)
        table.upsert(["007", "7", "é"], [[1], [2], [3]])
    run("export", scratch, "t", TEXTS)


def test_an_old_export_of_a_text_table_has_its_ids_and_bounds(tmp_path):
    run("import", tmp_path, "t", TEXTS)
    old = read(tmp_path)
    assert dict(zip(old.keys, old.state["weights"].flat, strict=True)) == {"007": 1, "7": 2, "é": 3}
    assert (old.options["max_rows"], old.options["expire_after"]) == (100, 9)


@pytest.mark.parametrize("newer", [{"format": 2}, {"optimizer": {"kind": "adam", "next": 1}}])
def test_a_newer_description_is_refused(tmp_path, monkeypatch, newer):
    monkeypatch.chdir(tmp_path)
    file = Path(shutil.copytree(SAVED / "tfra", "tfra"), "t.embtier.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | newer))
    refused("newer embtier", "import", "store", "t", "tfra")
