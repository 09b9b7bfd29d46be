"""embtier.plan, against an exact LRU, the real engine, and the same ids in other forms."""

import signal
from collections import OrderedDict

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import embtier

pytestmark = pytest.mark.filterwarnings("ignore:The workload is too short")


@pytest.fixture
def plan(tmp_path):
    (tmp_path / "profile.json").write_text("{}")
    defaults = {"dim": 64, "batch": 256, "dram": "1MiB", "profile": tmp_path / "profile.json"}
    return lambda ids, **options: embtier.plan(ids, **defaults | {"dir": tmp_path} | options)


def skewed(count, keys, seed=1):
    return (keys ** np.random.default_rng(seed).random(count)).astype(np.int64)


def exact_lru_hit_rate(ids, rows):
    cache, hits = OrderedDict(), 0
    for key in ids:
        hits += cache.pop(key, False)
        cache[key] = True
        if len(cache) > rows:
            cache.popitem(last=False)
    return hits / len(ids)


def test_lru_agrees_with_an_exact_one_on_a_real_trace(plan, data):
    ids = np.loadtxt(data / "cloudPhysicsIO.txt", np.int64)
    assert exact_lru_hit_rate(ids.tolist(), 4897) == 22215 / 113872
    result = plan(ids, batch=1, dram=["1MiB", "2MiB", "8MiB"], policy="lru")
    assert (result["ids"], result["distinct_ids"]) == (113872, 48974)
    for point in result["points"]:
        exact = exact_lru_hit_rate(ids.tolist(), point["dram_rows"])
        assert point["hit_rate"] == pytest.approx(exact, abs=0.01)


def test_a_sampled_plan_agrees_with_the_engine(plan):
    result = plan(skewed(8_000_000, 1e6), dim=4, batch=4096, dram="8MiB", policy="lfu", verify=True)
    point, measured = result["points"][0], result["measured"]
    assert point["sampled_one_in"] > 1
    assert point["hit_rate"] == pytest.approx(measured["hit_rate"], abs=0.01)
    assert result["distinct_ids"] == pytest.approx(measured["distinct_ids"], rel=0.02)
    assert point["ram_bytes"] == pytest.approx(measured["peak_rss_bytes"], rel=0.2)


def test_a_file_in_user_order_is_flagged_until_sorted_by_time(plan, data, recwarn):
    lines = (data / "movietweetings_100k_ratings.dat").read_text().split()
    names = ["user", "movie", "rating", "time"]
    frame = pd.DataFrame([line.split("::") for line in lines], columns=names)
    result = plan(frame.sort_values("time", kind="stable"), columns=["movie", "user"])
    assert (result["ids"], result["distinct_ids"]) == (200_000, 27_060)
    assert "sorted" not in [warning["kind"] for warning in result["warnings"]]
    with pytest.warns(UserWarning, match="sorted by column 'user'"):
        plan(frame, columns=["movie", "user"])


def test_every_form_of_the_same_ids_gives_the_same_plan(plan, tmp_path):
    matrix = np.stack([skewed(30_000, 1e5, seed) for seed in (1, 2)], axis=1)
    columns = {"user": matrix[:, 0], "item": matrix[:, 1]}
    frame = pd.DataFrame(columns | {"label": 0.5}, index=np.arange(30_000)[::-1] / 2)
    pq.write_table(pa.table(columns), tmp_path / "ids.parquet")
    expected = plan(columns)
    assert expected["distinct_ids"] == sum(len(set(column)) for column in columns.values())
    assert plan(np.asfortranarray(matrix, np.uint32), columns=[0, 1]) == expected
    assert plan(frame, columns=["user", "item"]) == expected
    assert plan(frame.astype(float).to_records(), columns=["user", "item"]) == expected
    assert plan(pq.read_table(tmp_path / "ids.parquet")) == expected
    assert plan(pq.ParquetFile(tmp_path / "ids.parquet").iter_batches(777)) == expected
    assert plan([frame[:100], frame[100:]], columns=["user", "item"]) == expected

    stream = plan(matrix.ravel())
    assert stream["distinct_ids"] == len(np.unique(matrix))
    assert plan(matrix) == plan(matrix.ravel().tolist()) == plan(np.split(matrix, 3)) == stream


BIG = 2**62  # As floats, its neighbours are all one number.


@pytest.mark.parametrize(
    "column",
    [
        pd.array([BIG, None, BIG + 1, BIG], dtype="Int64"),
        pa.array([BIG, None, BIG + 1, BIG]),
        pa.chunked_array([["a", None], ["b", "a"]]),
        pa.chunked_array([pa.array([1, None, 2, 1]).dictionary_encode()]),
        pd.Series([7, None, "word", " 007"]),
        pd.Series(["a", "", "b", "a"]),
        pd.Series(["a", None, "b", "a"], dtype="category"),
        np.array([1.0, np.nan, 2.0, 1.0]),
        np.ma.masked_equal([1, 9, 2, 1], 9),
        [2**64 - 1, None, 2**64 - 2, 2**64 - 1],
    ],
    ids=lambda column: type(column).__name__,
)
def test_gaps_are_left_out_and_ids_stay_exact(plan, column):
    for ids in column, {"id": column}:
        result = plan(ids)
        assert (result["ids"], result["distinct_ids"]) == (3, 2)


def test_padding_is_left_out(plan):
    assert plan(np.array([[4, -1], [5, 6]]), padding=-1)["ids"] == 3
    assert plan(["4", "-1", "a"], padding=-1)["ids"] == 2


def test_a_saved_index_is_no_id_column(plan, tmp_path):
    pd.DataFrame({"user": [1, 1, 2]}, index=[5, 9, 4]).to_parquet(tmp_path / "ids.parquet")
    assert plan(pq.ParquetFile(tmp_path / "ids.parquet").iter_batches())["ids"] == 3


def test_arguments_take_the_forms_of_the_flags(plan):
    result = plan([(1, 1), (2, 1)], columns=1, prices="dram=4", target_ids_per_s="1K")
    assert (result["distinct_ids"], result["profile"]["price_dram"]["value"]) == (1, 4)
    assert plan([1], prices={"ssd": 2}, target_ids_per_s=1e12)["recommendation"] is None


@pytest.mark.parametrize(
    ("ids", "options", "error", "words"),
    [
        ({"a": [1.53e19]}, {}, ValueError, "column 'a' holds 1.53e.19.*rounded"),
        ({"a": ["1", "1.53E+19"]}, {}, ValueError, "'1.53E.19' in column 'a'.*rounded"),
        ([{"a": 1}], {}, TypeError, "single value"),
        (np.array([2**24], np.float32), {}, ValueError, "rounded"),
        ({"a": [1], "label": [0.5]}, {}, ValueError, "column 'label' holds 0.5"),
        (pd.DataFrame({"a": [pd.Timestamp(0)]}), {}, ValueError, "column 'a'.*datetime64"),
        ({"a": [1]}, {"columns": "b"}, ValueError, "no column 'b'; it has 'a'"),
        ({"a": [1], "b": [1, 2]}, {}, ValueError, "one length"),
        ([{"a": [1]}, {"b": [1]}], {}, ValueError, "a later one"),
        ("clicks.csv", {}, TypeError, "reads files"),
        ([], {}, embtier.Error, "no ids"),
        (np.arange(10**6), {"target_hit_rate": 95}, ValueError, "^target_hit_rate is above 0"),
        ([1], {"mode": "serve"}, ValueError, "lookup"),
        ([1], {"profile": "missing.json"}, embtier.Error, "missing.json"),
    ],
)
def test_bad_input_names_its_cause(plan, ids, options, error, words):
    with pytest.raises(error, match=words):
        plan(ids, **options)


def test_an_interrupt_leaves_no_files(plan, tmp_path):
    def parts():
        yield np.arange(10**6)
        assert len(list(tmp_path.iterdir())) == 2
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        plan(parts(), verify=True)
    assert [path.name for path in tmp_path.iterdir()] == ["profile.json"]


def test_tables_come_from_a_dict_or_a_store(plan, tmp_path):
    ids = {"user": skewed(3000, 50), "item": skewed(3000, 900), "seen": skewed(3000, 900, 2)}
    optimizer = embtier.SGD(momentum=0.9)
    items = {"columns": ("item", "seen"), "dim": np.int64(16), "optimizer": optimizer}
    tables = {"user": {"dim": 8, "dtype": "float16"}, "items": items}
    result = plan(pd.DataFrame(ids | {"price": 0.5}), tables=tables, dim=None, verify=True)
    for name, columns in ("user", ["user"]), ("items", ["item", "seen"]):
        assert result["tables"][name]["rows"] == len(np.unique([ids[each] for each in columns]))
        measured = result["measured"]["tables"][name]["hit_rate"]
        assert result["points"][0]["tables"][name]["hit_rate"] == pytest.approx(measured)

    by_index = {"user": tables["user"] | {"columns": 0}, "items": items | {"columns": [1, 2]}}
    assert (
        plan(np.stack(list(ids.values()), 1), tables=by_index, dim=None)["points"]
        == result["points"]
    )
    with embtier.open(tmp_path / "store") as store:
        store.create_table("user", dim=8, dtype="float16")
        store.create_table("items", dim=16, optimizer=optimizer)
    stored = plan(
        ids, tables=[tmp_path / "store", {"items": {"columns": ["item", "seen"]}}], dim=None
    )
    assert stored["points"] == result["points"]
    with pytest.raises(embtier.InvalidError, match=r"'items'.*give the table of that name its"):
        plan(ids, tables=tmp_path / "store", dim=None)
    with pytest.warns(UserWarning) as notes:
        own = {"user": {"dim": 8, "dtype": np.float16, "optimizer": "sgd"}, "items": items}
        assert plan(ids, tables=own, dim=99, optimizer="adam")["points"] == result["points"]
    unused = [str(note.message).partition(" is not used")[0] for note in notes]
    assert unused[:2] == ["dim 99", "optimizer adam"]
    with pytest.raises(embtier.InvalidError, match=r"^tables: table 'user' has the key 'dims'"):
        plan(ids, tables={"user": {"dims": 8}})
