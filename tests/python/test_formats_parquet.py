"""Parquet, as pyarrow, pandas, Polars and DuckDB write and read it, and as Spark lays it out."""

import os
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from test_formats import KEYS, RANDOM, ROWS, imports_as, keys_of
from test_formats_export import train
from test_formats_tools import PROGRAM, assert_same, read, refused, rows_of, run, write

import embtier

pytestmark = pytest.mark.usefixtures("in_tmp_path")

IDS = [f"{i:03}" for i in range(300)]
TEXT_KEYS = keys_of(IDS)
WHOLE = np.rint(ROWS * 20) + 0


def save(path, **columns):
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    pq.write_table(pa.table(columns), path, row_group_size=7, write_page_checksum=True)
    return path


def test_a_folder_of_parts_whose_types_differ():
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(WHOLE[:20].astype("f4"))
    lists = [pa.list_(pa.float16()), pa.large_list(pa.float64()), pa.list_(pa.float32(), 6)]
    lists += [pa.list_(pa.int8()), pa.large_list(pa.int64()), pa.list_(pa.decimal128(9, 2))]
    texts = [pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.binary(3)]
    save("d/day=1/part-0.parquet", sku=pa.array(IDS[:20]).dictionary_encode(), vector=tensors)
    for i, first in enumerate(range(20, 260, 40)):
        part = slice(first, first + 40)
        vectors = pa.array(list(WHOLE[part].astype("f8"))).cast(lists[i])
        ids = pa.array(IDS[part], texts[i % 5])
        save(f"d/day=2/hour={i}/part-{i}.snappy.parquet", vector=vectors, sku=ids)
    save("d/day=3/000000_0", sku=range(260, 300), vector=list(WHOLE[260:]))
    save("d/day=3/part-empty.parquet", sku=[], vector=[])
    write("d/_SUCCESS", b"")
    write("d/day=1/.part-0.parquet.crc", b"crc")
    report = imports_as(TEXT_KEYS, WHOLE, "d")
    assert (report["format"], report["key_type"], report["dtype"]) == ("parquet", "text", "float32")


def test_what_pandas_writes():
    frame = pd.DataFrame({"item": KEYS, "embedding": list(ROWS), "price": ROWS[:, 0]})
    frame.iloc[RANDOM.permutation(300)].to_parquet("shuffled.parquet")
    assert imports_as(KEYS, ROWS, "shuffled.parquet")["key_type"] == "int64"

    pd.DataFrame(ROWS, index=IDS).rename(columns=str).to_parquet("wide.parquet", compression="zstd")
    imports_as(TEXT_KEYS, ROWS, "wide.parquet")

    frame = pd.DataFrame({"good": IDS, "shop_id": KEYS % 3, "day": "Monday", "v": list(ROWS)})
    frame.iloc[RANDOM.permutation(300)].to_parquet("shuffled.parquet")
    imports_as(TEXT_KEYS, ROWS, "shuffled.parquet")
    frame[["shop_id", "good", "v"]].to_parquet("shops.parquet")
    refused("'shop_id', 'good'; pick one", "import", "s", "t", "shops.parquet")

    # The first part's index is only in the metadata.
    frame = pd.DataFrame({"v": list(ROWS)}, pd.RangeIndex(1000, 1600, 2, name="user"))
    frame[:100].to_parquet("a.parquet")
    frame[100:].to_parquet("b.parquet", index=True)
    assert pq.read_schema("a.parquet").names == ["v"]
    imports_as(np.arange(1000, 1600, 2), ROWS, "a.parquet", "b.parquet")
    imports_as(np.arange(300), ROWS, "a.parquet", "b.parquet", "--dense")


def test_what_polars_and_duckdb_write():
    pl.DataFrame({"id": KEYS.view(np.uint64), "vector": ROWS}).write_parquet("polars.parquet")
    imports_as(KEYS.view(np.uint64), ROWS, "polars.parquet")
    digits = [str(key) for key in KEYS.view(np.uint64)]
    imports_as(keys_of(digits), ROWS, "polars.parquet", "--key-type", "text")

    name = str(uuid.UUID(int=2**100 + 5))
    duckdb.sql(f"COPY (SELECT '{name}'::UUID AS doc, [0.5, -2.25] AS v) TO 'duck.parquet'")
    imports_as(keys_of([name]), np.float32([[0.5, -2.25]]), "duck.parquet")


def test_spark_ml_vectors_dense_and_sparse():
    dense = {"type": 1, "size": None, "indices": None, "values": [1.0, 2.0, 3.0]}
    sparse = {"type": 0, "size": 3, "indices": [1], "values": [5.0]}
    save("d/part-0.parquet", id=[7], features=[dense])
    save("d/part-1.parquet", id=[8, 9], features=[sparse, dense])
    imports_as(np.array([7, 8, 9]), np.float32([[1, 2, 3], [0, 5, 0], [1, 2, 3]]), "d")


def test_columns_are_chosen_where_several_fit():
    save("f.parquet", owner=KEYS, thing=IDS, a=list(ROWS), b=[{"values": row} for row in -ROWS])
    refused("--name", "import", "s", "t", "f.parquet", "--keys", "owner")
    refused("--keys", "import", "s", "t", "f.parquet", "--name", "a")
    imports_as(TEXT_KEYS, -ROWS, "f.parquet", "--keys", "thing", "--name", "b.values")

    save("f.parquet", id=KEYS, embedding=[str(row) for row in ROWS], score=ROWS[:, 0])
    refused("no column holds lists", "import", "n", "t", "f.parquet")
    save("f.parquet", product=np.arange(300.0), embedding=list(ROWS))
    refused("name one with --keys", "import", "n", "t", "f.parquet")
    refused("it has no rows", "import", "n", "t", save("f.parquet", id=[], embedding=[]))


GOOD = [[1.0, 2.0]] * 9


@pytest.mark.parametrize(
    "cause, columns",
    [
        ("row 8 (counting from 0) has a null in 'id'", {"id": [*range(8), None], "v": GOOD}),
        ("row 8 (counting from 0) has a null in 'v'", {"v": [*GOOD[1:], None]}),
        ("row 8 (counting from 0) has a null among", {"v": [*GOOD[1:], [1.0, None]]}),
        ("row 7 (counting from 0) has 3 values", {"v": [*GOOD[2:], [1.0, 2, 3], [1.0]]}),
        ("row 1 (counting from 0) has a float", {"id": [1, 2.0**53] + [3] * 7, "v": GOOD}),
        ("it lacks the column 'id'", {"id": None, "v": GOOD}),
    ],
)
def test_a_bad_part_is_named_with_its_row(cause, columns):
    save("d/a.parquet", id=range(9), v=GOOD)
    save("d/b.parquet", **{k: v for k, v in ({"id": range(9)} | columns).items() if v is not None})
    refused(f"d/b.parquet: {cause}", "import", "s", "t", "d")


def test_damaged_files_and_unfinished_folders_are_refused():
    whole = Path(save("d/a.parquet", id=KEYS, v=list(ROWS))).read_bytes()
    refused("b.parquet: pyarrow cannot read", "import", "s", "t", write("b.parquet", whole[:-9]))
    flipped = whole.replace(ROWS[200, :1].tobytes(), b"1234")
    refused("checksum", "import", "s", "t", write("b.parquet", flipped))

    for folder, cause in {"_temporary": "has not finished", "_delta_log": "Delta Lake"}.items():
        os.mkdir(f"d/{folder}")
        refused(cause, "import", "s", "t", "d")
        os.rmdir(f"d/{folder}")
    for table in "users", "items":
        write(f"model/{table}/part-0.parquet", whole)
        write(f"model/{table}/_SUCCESS", b"")
    refused("several data sets", "import", "s", "t", "model")
    for number in 0, 2:
        write(f"set/train-0000{number}-of-00003.parquet", whole)
    refused("2 of the 3", "import", "s", "t", "set")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int8", "int64"])
def test_an_export_imports_back_as_the_same_table(dtype):
    options = {"optimizer": embtier.Adam(lr=0.1 / 3), "seed": 2**64 - 1} if "16" in dtype else {}
    table = train(RANDOM.integers(-(2**63), 2**63, 40000), dtype, **options)
    run("export", "s", "t", "out.parquet")
    assert run("import", "back", "t", "out.parquet")["notes"] == ""
    back = read("back")
    assert back.options == table.options
    assert_same((back.keys, back.state), table.keys, table.state)


def test_others_read_an_export():
    run("import", "s", "t", save("in.parquet", id=IDS, v=list(ROWS)))
    run("export", "s", "t", "out.parquet")
    expected = sorted(zip(IDS, ROWS.tolist(), strict=True))
    assert duckdb.sql("SELECT keys, rows FROM 'out.parquet' ORDER BY keys").fetchall() == expected
    assert pl.read_parquet("out.parquet").sort("keys").select("keys", "rows").rows() == expected


def test_ids_that_are_not_utf8_make_a_column_of_bytes():
    ids = [str(i) for i in range(5000)]
    with embtier.open("s") as store:
        table = store.create_table("t", 1024, key_type="text")
        table.upsert([b"\xff"], np.zeros((1, 1024), np.float32))
        store.pack()
        table.upsert(ids, np.ones((5000, 1024), np.float32))
    run("export", "s", "t", "out.parquet")
    # The odd id comes late, so the first group had been written with strings.
    assert b"\xff" not in pq.ParquetFile("out.parquet").read_row_group(0)["keys"].to_pylist()
    exported = pq.read_table("out.parquet", columns=["keys"])["keys"].to_pylist()
    assert sorted(exported) == sorted([*map(str.encode, ids), b"\xff"])
    run("import", "back", "t", "out.parquet")
    assert_same(rows_of("back"), *rows_of("s"))


def test_an_empty_table_imports_back():
    table = train(KEYS[:0], optimizer=embtier.Adam())
    run("export", "s", "t", "out.parquet")
    run("import", "back", "t", "out.parquet")
    assert read("back").options == table.options


def test_without_pyarrow_the_message_says_what_to_install(monkeypatch):
    train()
    path = save("f.parquet", id=KEYS, v=list(ROWS))
    bare = write("bare", f'#!/bin/sh\nexec "{sys.executable}" -I -S "$@"\n'.encode())
    os.chmod(bare, 0o755)
    for python in "./bare", "./absent":
        monkeypatch.setenv("EMBTIER_PYTHON", python)
        refused("pip install 'embtier[parquet]'", "import", "new", "t", path)
        refused("pip install 'embtier[parquet]'", "export", "s", "t", path)


def test_the_wheels_command_uses_its_own_python(monkeypatch, run_script):
    train()
    monkeypatch.delenv("EMBTIER_PYTHON")
    monkeypatch.setenv("PATH", "")
    run_script("""
        import sys, embtier._programs
        sys.argv[1:] = "export", "s", "t", "out.parquet"
        embtier._programs.embtier()""")
    assert pq.read_metadata("out.parquet").num_rows == 500


def test_modules_in_the_current_folder_are_not_imported():
    for module in "json", "pyarrow", "linecache", "socket", "sitecustomize":
        write(f"{module}.py", b"import os; os._exit(9)")
    imports_as(KEYS, ROWS, save("f.parquet", id=KEYS, v=list(ROWS)))


def child_of(process):
    """Return the pid of the program's Python, once the result is being staged."""
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children")
    while not (any(Path().glob("embtier-partial-*/new")) and children.read_text()):
        assert process.poll() is None
        time.sleep(0.002)
    return int(children.read_text())


def test_a_large_table_streams_and_a_killed_python_leaves_nothing():
    values = pa.array(np.zeros(60_000 * 1024, np.float32))
    vectors = pa.FixedSizeListArray.from_arrays(values, 1024)
    table = pa.table({"id": np.arange(60_000), "v": vectors})
    pq.write_table(table, "f.parquet", compression=None, use_dictionary=False)
    # A process of this one's own would start with this one's peak.
    measure = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True);"
    measure += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    for command in "import", "export":
        arguments = [sys.executable, "-c", measure, PROGRAM, command, "s", "t", "f.parquet"]
        assert int(subprocess.check_output(arguments).split()[-1]) * 1024 < values.nbytes

    for command in ["import", "new", "t", "f.parquet"], ["export", "s", "t", "new.parquet"]:
        with subprocess.Popen([PROGRAM, *command], stderr=subprocess.PIPE) as process:
            os.kill(child_of(process), signal.SIGKILL)
            assert b"ended with signal 9" in process.stderr.read() and process.wait() == 1
        assert sorted(os.listdir()) == ["f.parquet", "s"]
    os.remove("f.parquet")
