"""What a release exported is imported whole. `write` made the files, which must never change."""

from pathlib import Path

import pytest
from test_formats_tools import read, run

import embtier

SAVED = Path(__file__).parent / "saved/exports"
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
