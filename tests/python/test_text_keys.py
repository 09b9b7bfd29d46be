"""Strings as ids. The oracles are a dict by id, and the xxhash package."""

import json
import re
import subprocess

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xxhash

import embtier

IDS = ["7", "007", "", " 7", "-1", "urn:li:1", "10:30", "猫", "é", "a b", "tab\t", "x" * 3000]
SNOWFLAKE = 1234567890123456789


def hashed(text):
    data = text.encode(errors="surrogateescape")
    return int(np.uint64(xxhash.xxh3_64_intdigest(data)).view(np.int64))


def rows_for(count):
    return np.arange(2 * count, dtype=np.float32).reshape(count, 2) + 1


@pytest.fixture
def table(store):
    return store.create_table("t", 2, embtier.SGD(lr=1), embtier.Constant(0), key_type="text")


def chunked(ids):
    return pa.chunked_array([["skipped", *ids[:3]], [], ids[3:]], pa.string())[1:]


FORMS = {
    "list": list,
    "tuple": tuple,
    "bytes": lambda ids: [each.encode() for each in ids],
    "numpy": np.array,
    "numpy of bytes": lambda ids: np.array([each.encode() for each in ids]),
    "numpy of objects": lambda ids: np.array(ids, object),
    "numpy StringDType": lambda ids: np.array(ids, "T"),
    "arrow": pa.array,
    "arrow slice": lambda ids: pa.array([None, "skipped", *ids, "skipped"])[2:-1],
    "arrow large slice": lambda ids: pa.array(["skipped", *ids], pa.large_string())[1:],
    "arrow views": lambda ids: pa.array(ids, pa.string_view()),
    "arrow binary": lambda ids: pa.array(ids, pa.binary()),
    "arrow chunks": chunked,
    "arrow dictionary": lambda ids: chunked(ids).dictionary_encode(),
    "pandas": lambda ids: pd.Series(ids, range(len(ids), 0, -1)),
    "pandas objects": lambda ids: pd.Series(ids, dtype=object),
    "pandas categories": lambda ids: pd.Series(ids, dtype="category"),
    "pandas index": pd.Index,
    "polars": lambda ids: pl.concat([pl.Series(["skipped", *ids[:3]]), pl.Series(ids[3:])])[1:],
    "polars categories": lambda ids: pl.Series(ids, dtype=pl.Categorical),
    "polars binary": lambda ids: pl.Series([each.encode() for each in ids]),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_ids_is_found_by_name_and_comes_back(table, form):
    ids, rows = FORMS[form](IDS), rows_for(len(IDS))
    table.upsert(ids, rows)
    assert table.key_type == table.info()["key_type"] == "text"
    assert embtier.hash_strings(ids).tolist() == [hashed(each) for each in IDS]
    for keys in ids, IDS, [hashed(each) for each in IDS]:
        assert np.array_equal(table.lookup(keys), rows)
    texts, exported = table.export()
    assert texts.tolist() == sorted(IDS)
    assert np.array_equal(exported, rows[[IDS.index(each) for each in sorted(IDS)]])
    assert table.lookup(ids[:0]).shape == (0, 2)


def test_the_bytes_of_an_arrow_column_are_not_copied():
    column = pa.array(IDS)[2:]
    data = embtier._columns.texts("keys", column).data
    assert np.shares_memory(data, np.frombuffer(column.buffers()[2], np.uint8))


def test_random_calls_match_a_dict(tmp_path):
    random, oracle = np.random.default_rng(1), {}
    names = [*IDS, "nul\0", "nul", "bad\udcff", *(f"{i:03}" for i in range(200))]
    with embtier.open(tmp_path, dram="1MiB") as store:
        table = store.create_table("t", 2, embtier.SGD(lr=1), embtier.Constant(0), key_type="text")
        for call in random.integers(5, size=150):
            ids = [names[i] for i in random.integers(len(names), size=8)]
            rows = random.integers(9, size=(8, 2)).astype(np.float32)
            if call == 0:
                table.upsert(ids, rows)
                oracle.update(zip(ids, rows, strict=True))
            elif call == 1:
                table.insert(ids, rows)
                oracle = dict(zip(ids[::-1], rows[::-1], strict=True)) | oracle
            elif call == 2:
                assert table.remove(ids) == len(oracle.keys() & ids)
                oracle = {name: row for name, row in oracle.items() if name not in ids}
            else:
                table.apply(ids, rows) if call == 3 else store.apply_many({"t": (ids, rows)})
                for name, row in zip(ids, rows, strict=True):
                    oracle[name] = oracle.get(name, 0) - row
            table.prefetch(ids)
            assert table.contains(names).tolist() == [name in oracle for name in names]
    with embtier.open(tmp_path, readonly=True) as store:
        scanned = [pair for batch in store["t"].scan(7) for pair in zip(*batch, strict=True)]
        assert {name: row.tolist() for name, row in scanned} == {
            name: row.tolist() for name, row in oracle.items()
        }


def test_ids_of_any_shape_and_a_padding_id(table):
    table.load([(["a", "b"], [[1, 2], [3, 4]]), ([""], [[5, 6]])])
    assert table.export()[0].tolist() == ["", "a", "b"]
    grid = [["a", ""], ["b", "a"]]
    for ids in grid, np.array(grid), np.array(grid).T.copy().T, [np.array(row) for row in grid]:
        assert table.lookup(ids, padding_key="")[..., 0].tolist() == [[1, 0], [3, 1]]
    assert table.lookup("b").tolist() == [3, 4]
    assert "a" in table and b"a" in table and "A" not in table
    pooled = table.lookup_pooled(["a", "", "b"], [0, 2, 3], "mean", padding_key="")
    assert pooled.tolist() == [[1, 2], [3, 4]]
    table.apply_pooled(["new", "pad"], [0, 2], [[1, 1]], padding_key="pad")
    assert table.export()[0].tolist() == ["", "a", "b", "new"]


def test_topk_and_a_copy_give_the_ids(store, table):
    table.upsert(IDS, rows_for(len(IDS)))
    with pytest.raises(ValueError, match="leave key_type out"):
        store.create_table("copy", source=table, key_type="int64")
    copy = store.create_table("copy", source=table)
    for each in table, copy:
        texts, _ = each.topk([[1, 0], [-1, 0]], k=2)
        assert texts.tolist() == [IDS[:-3:-1], IDS[:2]]


def test_a_row_written_by_its_hash_survives_export_and_later_gets_its_name(store, table):
    table.upsert(embtier.hash_strings(["cat"]), [[1, 2]])
    other = store.create_table("other", 2, key_type="text")
    other.upsert(*table.export())
    assert other.lookup("cat").tolist() == table.lookup("cat").tolist() == [1, 2]
    table.upsert(["cat"], [[3, 4]])
    assert table.export()[0].tolist() == ["cat"]


@pytest.mark.parametrize(
    "ids",
    [
        [7],
        np.array([0, 1001], np.int32),
        pa.array([7]),
        7,
        [-3],
        [2**63, 7],
        np.array([2**64 - 2**50], np.uint64),
        [SNOWFLAKE + 1, SNOWFLAKE],
        [SNOWFLAKE + i for i in range(400, -1, -1)],
        embtier.hash_strings(["7"]) * 0 + SNOWFLAKE,
    ],
)
def test_plain_numbers_on_a_text_table_raise(store, table, ids):
    table.upsert(["7", str(SNOWFLAKE), str(2**64 - 2**50)], rows_for(3))
    rows = np.ones((*np.shape(ids), 2))
    for call in (
        lambda: table.lookup(ids),
        lambda: table.upsert(ids, rows),
        lambda: table.remove(ids),
        lambda: table.contains(ids),
        lambda: store.apply_many({"t": (ids, rows)}),
    ):
        with pytest.raises(ValueError, match="plain numbers.*as strings"):
            call()
    assert len(table) == 3


def test_hashes_may_be_padded_with_a_number(table):
    table.upsert(["a"], [[1, 2]])
    assert table.lookup([0, hashed("a")]).tolist() == [[0, 0], [1, 2]]
    assert not table.lookup([0, 0], padding_key=0).any()
    with pytest.raises(ValueError, match="plain numbers"):
        table.lookup([-(2**62), 7], padding_key=-(2**62))


@pytest.mark.parametrize(
    "ids",
    [
        ["a", None],
        ["a", 7],
        [7, "a"],
        [None, "a"],
        [["a"], ["b", "c"]],
        pa.array(["a", None]),
        pd.Series(["a", None]),
        pd.Series(["a", np.nan], dtype=object),
        pl.Series(["a", None]),
    ],
)
def test_an_id_that_is_missing_or_no_string_raises(table, ids):
    with pytest.raises((TypeError, ValueError), match="drop or fill|none missing"):
        table.upsert(ids, np.ones((2, 2)))
    assert len(table) == 0


def test_an_int64_table_reads_digits_as_numbers_and_keeps_the_bits_of_a_uint64(store):
    table = store.create_table("numbers", 2)
    table.upsert(["007", "-5", "cat", str(2**64 - 1), str(2**64)], rows_for(5))
    keys = [7, -5, hashed("cat"), -1, hashed(str(2**64))]
    assert table.key_type == "int64"
    assert table.export()[0].tolist() == sorted(keys)
    assert np.array_equal(table.lookup(keys), rows_for(5))
    for ids in [2**64 - 1, 7], np.array([2**64 - 1, 7], np.uint64), pa.array([2**64 - 1, 7], "u8"):
        assert np.array_equal(table.lookup(ids), rows_for(5)[[3, 0]])
    assert table.lookup([2**64 - 1, -5], padding_key="-5").tolist() == [[7, 8], [0, 0]]
    assert 2**64 - 1 in table and "7" in table


def test_digits_name_their_hash_if_only_that_has_a_row(store):
    table = store.create_table("numbers", 1, initializer=embtier.Constant(0))
    table.upsert([hashed("7"), hashed("8"), 8, hashed("0")], [[1], [2], [3], [4]])
    assert table.lookup(["7", "007", "8", "0"], padding_key="0").tolist() == [[1], [0], [3], [0]]
    table.upsert(["7", "9"], [[5], [6]])
    assert table.lookup([hashed("7"), 7, hashed("9"), 9]).tolist() == [[5], [0], [0], [6]]
    assert table.remove(["7"]) == 1 and hashed("7") not in table


def check_pairs(ids, texts, rows):
    assert rows.tolist() == [[ids.index(text)] * 2 for text in texts]


def numbered(path, ids, packed, **options):
    store = embtier.open(path)
    table = store.create_table("t", 2, key_type="text", **options)
    table.upsert(ids, np.arange(len(ids)).repeat(2).reshape(-1, 2))
    store.pack() if packed else store.commit()
    return store


@pytest.mark.parametrize("packed", [False, True])
def test_a_scan_leaves_out_the_ids_that_were_removed_under_it(tmp_path, packed):
    ids = [f"id {i}" for i in range(2000)]
    with numbered(tmp_path, ids, packed, dtype="float16", optimizer=embtier.Adagrad()) as store:
        table = store["t"]
        records = table.export(state=True)[1]
        for field in "slots", "count", "timestamp":
            records[field].T[:] = records["weights"][:, 0]
        table.upsert(sorted(ids), records, state=True)
        store.pack() if packed else store.commit()
        scan = table.scan(10, state=True)
        first = next(scan)[0].tolist()
        table.remove(ids[1::10] + ids[300:])
        store.commit()
        batches = list(scan)
    assert all(len(texts) for texts, _ in batches)
    texts, records = map(np.concatenate, zip(*batches, strict=True))
    assert sorted([*first, *texts]) == sorted({*first, *set(ids[:300]).difference(ids[1::10])})
    check_pairs(ids, texts, records["weights"])
    check_pairs(ids, texts, records["slots"])
    check_pairs(ids, texts, np.stack([records["count"], records["timestamp"]], 1))


@pytest.mark.parametrize("packed", [False, True])
def test_skipping_damage_leaves_out_the_rows_whose_texts_are_damaged(tmp_path, packed):
    ids, path = [f"the id numbered {i:04}" for i in range(2000)], tmp_path / "store"
    numbered(path, ids, packed).close()
    for file in path.iterdir():  # This damages three texts, since one might straddle two pages.
        file.write_bytes(re.sub(rb"numbered (000[012])", rb"NUMBERED \1", file.read_bytes()))
    with embtier.open(path, readonly=True) as store:
        with pytest.raises(embtier.CorruptError):
            store["t"].export()
        texts, rows = store["t"].export(skip_damaged=True)
    assert 1000 < len(texts) < 2000
    check_pairs(ids, texts, rows)

    program = embtier._c.installed_file("bin/embtier")
    export = [program, "export", path, "t", tmp_path / "t.csv", "--json"]
    assert "--skip-damaged" in subprocess.run(export, capture_output=True, text=True).stderr
    report = json.loads(subprocess.check_output([*export, "--skip-damaged"]))
    assert report["damaged_rows"] == len(ids) - len(texts)
    assert sorted(pd.read_csv(export[4]).iloc[:, 0]) == texts.tolist()


def test_long_numbers_make_no_rows_in_a_text_table(store, table):
    ids, rows = np.array([SNOWFLAKE, -SNOWFLAKE]), rows_for(2)
    for call in (
        table.upsert,
        table.insert,
        table.apply,
        lambda ids, rows: table.apply_pooled(ids, [0, 1, 2], rows),
        lambda *batch: table.load([batch]),
        lambda *batch: store.apply_many({"t": batch}),
    ):
        with pytest.raises(ValueError, match=f"would miss the row '{SNOWFLAKE}'"):
            call(ids, rows)
    assert len(table) == 0 and not table.contains(ids).any()


def test_hashes_are_known_by_their_array_or_by_one_row(table):
    hashes = embtier.hash_strings([f"id {i}" for i in range(400)])
    assert type(hashes) is np.ndarray
    assert not table.lookup(hashes.tolist()).any()
    table.upsert(hashes.reshape(2, -1)[1, -1:], [[9, 9]])
    table.upsert(hashes.tolist(), rows_for(400))
    assert np.array_equal(table.lookup([f"id {i}" for i in range(400)]), rows_for(400))
