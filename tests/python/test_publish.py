"""Publishing a build, and the guard that it shares with import --replace."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

import embtier

ROOT = Path(__file__).parents[2]
PROGRAM = os.path.abspath(Path(os.environ.get("EMBTIER_BUILD", ROOT / "build")) / "bin/embtier")
KEYS = np.arange(3000) * 7


def run(*words, status=0):
    done = subprocess.run([PROGRAM, *map(str, words), "--json"], capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout)


def rows(value, keys=KEYS, dim=2):
    return (np.asarray(keys)[:, None] % 997 + np.arange(dim) + 1000 * value).astype(np.float32)


def build(path, value, keys=KEYS, dim=2, name="t", **options):
    with embtier.open(path) as store:
        store.create_table(name, dim, **options).upsert(keys, rows(value, keys, dim))
        store.commit(meta=b"build %d" % value)
    return path


def contents(store):
    """Each table's keys, rows and optimizer state."""
    if not isinstance(store, embtier.Store):
        with embtier.open(store, readonly=True) as opened:
            return contents(opened)
    found = {}
    for name, table in store.tables.items():
        keys, records = table.export(state=True)
        found[name] = table.step, list(keys), records.tobytes()
    return found


def files(path):
    return {file.name: file.read_bytes() for file in path.iterdir()}


def test_publishing_and_rolling_back_from_the_shell(tmp_path):
    live, first, second = tmp_path / "a/live", build(tmp_path / "1", 1), tmp_path / "2"
    build(second, 2, KEYS[5:], optimizer=embtier.Adam(), dtype="float16")
    one, two, untouched = contents(first), contents(second), files(second)
    assert run("publish", first, live)["kept_version"] is None
    assert "no version 'previous'" in run("rollback", live, status=1)["error"]
    assert run("publish", second, live)["kept_version"] == "previous"
    assert files(second) == untouched
    shutil.rmtree(first), shutil.rmtree(second)
    assert contents(live) == two
    for _ in range(2):
        run("rollback", live)
        assert contents(live) == one
    assert run("verify", live)["ok"]
    assert "the store itself" in run("publish", live, live, status=1)["error"]
    assert "no store at" in run("publish", first, tmp_path / "new", status=1)["error"]
    assert sorted(os.listdir(tmp_path)) == ["a"]


def test_a_publish_names_the_tables_whose_rows_it_changed_in_number(tmp_path):
    live, source = tmp_path / "live", tmp_path / "b"
    for name in "same", "shrunk":
        build(live, 1, name=name)
    for name, keys in ("same", KEYS), ("shrunk", KEYS[:1]), ("misspelt", KEYS):
        build(source, 2, keys, name=name)
    lines = subprocess.check_output([PROGRAM, "publish", source, live], text=True).splitlines()
    assert {line for line in lines if "Table" in line} == {
        "  Table 'shrunk' has 1 row, and had 3,000.",
        "  Table 'misspelt' has 3,000 rows, and is new.",
    }


@pytest.mark.parametrize("change", [None, "build", "store"])
@pytest.mark.parametrize("keys", [KEYS, np.arange(70_000) * 3], ids=["linked", "packed"])
def test_only_a_publish_that_repeats_the_last_leaves_the_way_back(tmp_path, keys, change):
    source = build(tmp_path / "b", 2, keys)
    with embtier.open(build(tmp_path / "live", 1)) as live:
        if change is None:
            live.create_table("other", 1)
        expected = contents(live)
        live.publish(source)
        live.compact()
        if change == "build":
            with embtier.open(source) as store:
                store["t"].remove([0])
        elif change == "store":
            live["t"].remove([0])
        if change:
            expected = contents(live)
    run("publish", source, tmp_path / "live")
    assert contents(tmp_path / "live")["t"] == contents(source)["t"]
    run("rollback", tmp_path / "live")
    assert contents(tmp_path / "live") == expected


def test_other_tables_stay_and_hidden_tables_travel(tmp_path):
    with embtier.open(tmp_path / "b") as source:
        words = source.create_table("words", 2, key_type="text", admit_after=2)
        words.upsert(["007", "7"], [[1, 2], [3, 4]])
        words.apply(["waits"], [[1, 1]])
        source.commit(meta=b"theirs")
    with embtier.open(build(tmp_path / "live", 1)) as live:
        live["t"].upsert([-1], [[5, 5]])
        before = contents(live)
        live.publish(tmp_path / "b")
        assert contents(live) == before | contents(tmp_path / "b") and live.meta == b"build 1"
        live["words"].apply(["waits"], [[1, 1]])
        assert sorted(live["words"].export()[0]) == ["007", "7", "waits"]
        live.rollback()
        assert contents(live) == before
        live.publish(build(tmp_path / "whole", 2))
        assert live.meta == b"build 2"


def test_mistakes_are_refused_unless_forced(tmp_path):
    def make(name, values, dim=2, **options):
        with embtier.open(tmp_path / name) as store:
            store.create_table("fine", 1).upsert([1], [[1]])
            table = store.create_table("t", dim, **options)
            table.upsert([str(40 + i) for i in range(len(values))], np.reshape(values, (-1, dim)))
        return tmp_path / name

    embtier.open(tmp_path / "none").close()
    with embtier.open(make("packed", [[1, 2], [3, -np.inf]])) as store:
        store.pack()
    mistakes = {
        tmp_path / "none": "has no tables",
        tmp_path / "packed": "NaN or infinity in 1 of its rows, such as that of key 41",
        make("nan", [[np.nan, 2]]): "NaN or infinity",
        make("empty", []): "'t' is empty",
        make("dim", [[1, 2, 3]], dim=3): "dim of 3, but .* has 2",
        make("type", [[1, 2]], dtype="int32"): "int32 rows, but .* float32",
        make("text", [[1, 2]], key_type="text"): "text keys, but .* int64",
    }
    with embtier.open(build(tmp_path / "live", 1)) as live:
        before = contents(live)
        for path, cause in mistakes.items():
            names = set(os.listdir(live.path))
            with pytest.raises(embtier.MismatchError, match=cause + ".*--force"):
                live.publish(path)
            assert contents(live) == before and set(os.listdir(live.path)) == names
            live.publish(path, force=True)
            assert contents(live) == before | contents(path)
            live.rollback()
    with embtier.open(tmp_path / "new") as new, pytest.raises(embtier.MismatchError, match="NaN"):
        new.publish(make("doubles", [[1, np.nan]], dtype="float64"))
    assert "--force" in run("publish", tmp_path / "dim", tmp_path / "live", status=1)["error"]
    run("publish", tmp_path / "dim", tmp_path / "live", "--force")


@pytest.mark.parametrize(
    ("values", "flags", "cause"),
    [
        (np.zeros((0, 2), "f4"), [], "is empty"),
        (np.ones((3, 5), "f4"), [], "dim of 5"),
        (np.array([[1, np.inf]], "f4"), [], "NaN or infinity"),
        (np.ones((3, 2)), ["--dtype", "float64"], "float64 rows"),
    ],
)
def test_a_replacing_import_has_the_same_guard(tmp_path, values, flags, cause):
    before = contents(live := build(tmp_path / "live", 1))
    np.save(tmp_path / "rows.npy", values)
    command = "import", live, "t", tmp_path / "rows.npy", "--replace", *flags
    assert cause in run(*command, status=1)["error"]
    assert contents(live) == before and run("versions", live)["versions"] == []
    assert run(*command, "--force")["rows"] == len(values)
    run("rollback", live)
    assert contents(live) == before


def test_a_damaged_build_is_refused_even_if_forced(tmp_path):
    before = files(live := build(tmp_path / "live", 1))
    (segment,) = build(tmp_path / "b", 2).glob("*.segment")
    with open(segment, "r+b") as file:
        file.seek(1000)
        file.write(b"\xff\xfe")
    error = run("publish", tmp_path / "b", live, "--force", status=1)["error"]
    assert "not published" in error and segment.name in error and files(live) == before


def test_builds_that_share_files_in_any_order(tmp_path):
    """A trainer's log file grows, so its copies hold the same file at several lengths."""
    with embtier.open(tmp_path / "trainer") as trainer:
        table = trainer.create_table("t", 2)
        for i in range(3):
            table.upsert(KEYS[i * 500 :], rows(i, KEYS[i * 500 :]))
            trainer.commit()
            shutil.copytree(tmp_path / "trainer", tmp_path / str(i))
        embtier.restore(tmp_path / "trainer", tmp_path / "linked")
        with embtier.open(tmp_path / "live") as live:
            reader, last = embtier.open(tmp_path / "live", readonly=True), None
            for name in "0", "2", "1", "1", "linked", "0", "trainer", "trainer":
                live.publish(tmp_path / name)
                reader.refresh()
                assert contents(live) == contents(reader) == contents(tmp_path / name)
                assert not last or not embtier.verify(live.path, version="previous")
                last = name
            published = contents(live)
            reader.close()
        table.upsert(KEYS, rows(9))
    assert contents(tmp_path / "live") == published and not embtier.verify(tmp_path / "live")


def test_a_failed_publish_of_the_stores_own_copy_loses_no_later_write(tmp_path):
    """The copy has the file that the store is appending to, and fails only after the linking."""
    with embtier.open(tmp_path / "live", dram="1MiB") as live:
        live.create_table("t", 2).upsert(KEYS, rows(1))
        live.commit()
        shutil.copytree(live.path, tmp_path / "copy")
        build(tmp_path / "copy", 2, name="large batches", max_batch=10**6)
        names = set(tmp_path.glob("live/*.segment"))
        with pytest.raises(embtier.FullError):
            live.publish(tmp_path / "copy")
        assert set(tmp_path.glob("live/*.segment")) == names and not live.versions
        live["t"].upsert(KEYS, rows(3))
        live.commit()
        with embtier.open(live.path, readonly=True) as reader:
            assert (reader["t"].lookup(KEYS) == rows(3)).all()


def test_a_build_of_format_1_on_another_file_system(tmp_path):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as other:
        assert os.stat(other).st_dev != tmp_path.stat().st_dev
        old = shutil.copytree(ROOT / "tests/faults/fixtures/format-1/store", Path(other, "old"))
        expected, untouched = contents(old), files(old)
        run("publish", old, tmp_path / "live", "--force")
        assert files(old) == untouched
    assert contents(tmp_path / "live") == expected


def test_deltas_span_and_follow_a_publish(tmp_path):
    with embtier.open(build(tmp_path / "b", 2)) as source:
        for _ in range(9):  # Its records bear commit numbers that the store has yet to reach.
            source["t"].upsert(KEYS[:9], rows(3, KEYS[:9]))
            source.commit()
    with embtier.open(build(tmp_path / "live", 1)) as live:
        live.snapshot(tmp_path / "replica")
        changes = (
            lambda: live.publish(tmp_path / "b"),
            lambda: (live["t"].remove(KEYS[5:2500]), live.compact()),
            lambda: live["t"].upsert(KEYS[:3], rows(4, KEYS[:3])),
            live.rollback,
        )
        with embtier.open(tmp_path / "replica") as replica:
            for i, change in enumerate(changes):
                live.snapshot(tmp_path / f"base{i}")
                change()
                live.export_delta(tmp_path / "delta", since=tmp_path / f"base{i}")
                replica.apply_delta(tmp_path / "delta")
                assert contents(replica) == contents(live)


def test_a_build_with_many_keys_in_its_log_is_published_packed(tmp_path):
    keys = np.arange(70_000) * 3
    untouched = files(source := build(tmp_path / "b", 1, keys))
    for flags, packed_rows in ([], len(keys)), (["--no-pack"], 0):
        run("publish", source, tmp_path / "live", *flags)
        assert not list(tmp_path.glob("live/*.partial")) and files(source) == untouched
        with embtier.open(tmp_path / "live", readonly=True) as live:
            assert live.stats()["packed_rows"] == packed_rows
            assert (live["t"].lookup(keys) == rows(1, keys)).all()

    shutil.copytree(source, left := tmp_path / "live/00000000000000ab.partial")  # As by a crash.
    embtier.open(tmp_path / "live").close()
    assert not left.exists()


def test_the_origin_names_the_contents(tmp_path):
    def origin():
        return live.stats()["origin_commit"], live.stats()["origin_time_ns"]

    with embtier.open(build(tmp_path / "live", 1)) as live:
        first = origin()
        live.commit(meta=live.meta)
        assert origin() == first
        live.publish(build(tmp_path / "b", 2))
        assert origin()[0] == live.stats()["commit"] and origin()[1] > first[1] > 0
        live.rollback()
        assert origin() == first


def test_a_reader_takes_no_snapshot_of_the_store_that_took_its_path(tmp_path):
    with embtier.open(build(tmp_path / "live", 1), readonly=True) as reader:
        (tmp_path / "live").rename(tmp_path / "old")
        build(tmp_path / "live", 2)
        with pytest.raises(embtier.MismatchError, match="reopen"):
            reader.snapshot(tmp_path / "copy")
        reader.reopen()
        reader.snapshot(tmp_path / "copy")
    assert contents(tmp_path / "copy") == contents(tmp_path / "live")
