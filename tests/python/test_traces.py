"""The trace reader, on files that pandas, NumPy, pyarrow and Polars write, and on their frames."""

import base64
import gzip
import json
import subprocess
from collections import OrderedDict

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import embtier
from embtier import _c

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# The cache holds about 240 of these rows, so the hit rate depends on the order of the ids.
SETTINGS = {"dim": 1024, "batch": 1, "dram": "1MiB", "policy": "lru"}
RANDOM = np.random.default_rng(7)


def skewed(count):
    return (3000 ** RANDOM.random(count)).astype(np.int64)


HISTORIES = [skewed(length) for length in RANDOM.integers(0, 20, 400)]
LOG = pd.DataFrame({"user": skewed(400), "item": skewed(400), "past": HISTORIES, "price": 0.5})
ROWS = list(LOG.itertuples())
PAST = [int(id) for history in HISTORIES for id in history]
USERS_AND_ITEMS = [id for row in ROWS for id in (("user", row.user), row.item)]
WHOLE = [id for row in ROWS for id in (("user", row.user), row.item, *row.past)]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "profile").write_text("{}")


def tierbench(command, *words, text=None):
    if text is not None:
        with open("t", "w", encoding="utf-8", newline="") as file:
            file.write(text)
        words = "--trace", "t", *words
    flags = [f"--{name}={value}" for name, value in SETTINGS.items()]
    flags += ["--profile=profile"] * (command == "plan")
    program = _c.installed_file("bin/tierbench")
    done = subprocess.run([program, command, "--json", *flags, *words], capture_output=True)
    return json.loads(done.stdout) | {"notes": done.stderr.decode()}


def plan(*words, text=None):
    return tierbench("plan", *words, text=text)


def plan_frame(ids, **options):
    return embtier.plan(ids, profile="profile", **SETTINGS, **options)


def expect(result, ids):
    assert "error" not in result, result["error"]
    assert (result["ids"], result["distinct_ids"]) == (len(ids), len(set(ids)))
    point, cache, hits = result["points"][0], OrderedDict(), 0
    for id in ids:
        hits += cache.pop(id, False)
        cache[id] = True
        if len(cache) > point["dram_rows"]:
            cache.popitem(last=False)
    assert point["hit_rate"] == pytest.approx(hits / len(ids), abs=0.01)


def joined(separator, spell=str):
    return lambda ids: separator.join(map(spell, ids))


LISTS = {
    **{separator: joined(separator) for separator in ["|", " ", "^", ";", ",", ", ", "\x02"]},
    "codes": joined(" ", "N{}".format),
    "hashes": joined(",", lambda id: f"{id * 2654435761 % 2**32:08x}"),
    "words": joined("|", lambda id: "Film " + "".join(chr(49 + ord(d)) for d in str(id))),
    "python": lambda ids: str(ids.tolist()),
    "strings": lambda ids: str([f"it's, {id}]" for id in ids]),
    "json": lambda ids: json.dumps([f"café {id}" for id in ids]),
    "scalars": lambda ids: str(list(ids)),
    "numpy": str,
    "numpy floats": lambda ids: np.array2string(ids.astype(float), suppress_small=True),
    "numpy strings": lambda ids: str(ids.astype(str)),
    "repr": lambda ids: repr(ids.astype(np.int32)),
    "r": lambda ids: f"c({', '.join(map(str, ids))})" if len(ids) else "integer(0)",
    "postgres": lambda ids: "{" + ",".join(map(str, ids)) + "}",
}


@pytest.mark.parametrize("form", LISTS, ids=repr)
def test_a_list_in_a_cell_is_its_ids(form):
    frame = LOG.assign(past=LOG.past.map(LISTS[form]))
    expect(plan("--columns=past", text=frame.to_csv()), PAST)
    expect(plan("--columns=3", text=frame.to_csv(sep="\t", header=False, index=False)), PAST)
    expect(plan("--columns=past", text=frame[["past"]].to_csv(index=False)), PAST)
    expect(plan(text=frame[["past"]].to_csv(index=False, header=form != "words")), PAST)
    expect(plan_frame(frame, columns="past"), PAST)


@pytest.mark.parametrize(
    "spell",
    [
        "Toy Story {} (1995)".format,
        "Smith{}, John".format,
        "({0}) Days of Summer ({0})".format,
        "urn:li:{}".format,
        lambda id: base64.b64encode(np.random.default_rng(id).bytes(90)).decode(),
        "https://a.example/b,c;d?e={}".format,
        lambda id: str(pd.Timestamp(id, unit="s")),
    ],
)
def test_an_id_that_holds_a_separator_stays_whole(spell):
    names = LOG.assign(item=LOG.item.map(spell))
    expect(plan("--columns=item", text=names.to_csv()), list(LOG.item))


@pytest.mark.parametrize(
    ("spell", "separator"),
    [
        (lambda row: f"{row.item * 1001:,}", ","),
        (lambda row: f"auth0|{row.item}", "|"),
        (lambda row: f"SW{row.user} {row.item}AA", "space"),
        (lambda row: ":".join(map(str, row.past)), ":"),
        (lambda row: "#".join(f"item_{id % 90}" for id in row.past), "#"),
        (lambda row: " ".join("w" + chr(97 + id % 26) * (id % 3) for id in row.past), "space"),
    ],
)
def test_a_cell_that_may_be_one_id_or_a_list_needs_the_flag(spell, separator):
    cells = list(map(spell, ROWS))
    text = LOG.assign(past=cells).to_csv()
    assert f"--list-separator 'past={separator}'" in plan("--columns=past", text=text)["error"]
    pieces = [id for cell in cells if cell for id in cell.split(separator.replace("space", " "))]
    for given, ids in (separator, pieces), ("none", list(filter(None, cells))):
        flags = "--columns=past", "--ids=text", f"--list-separator=past={given}"
        expect(plan(*flags, text=text), ids)
    with pytest.raises(ValueError, match="list_separator=.'past': 'none'"):
        plan_frame({"past": cells})
    expect(plan_frame({"p": cells}, list_separator={"p": separator}, key_type="text"), pieces)


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        (str(np.arange(2000)), "was shortened"),
        ("7:0.5 8:0.25", "an id and a weight"),
        ("[0.5, 0.25]", "no id"),
        ('[{"id": 7}]', "holds objects"),
        ("[1.23457E+18]", "rounded"),
        ("9007199254740993.0", "rounded"),
    ],
)
def test_a_cell_that_has_lost_its_ids_is_refused(cell, words):
    assert words in plan("--columns=a", text=pd.DataFrame({"a": [cell]}).to_csv())["error"]


def spark_json(frame, path):
    with gzip.open(path, "wt") as file:
        for row in frame.itertuples():
            record = {"item": row.item, "user": str(row.user), "past": row.past.tolist()}
            print(json.dumps({k: v for k, v in record.items() if v != []}), file=file)


WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path),
    "tsv": lambda frame, path: frame.iloc[:, ::-1].to_csv(path, sep="\t", index=False),
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "jsonl.gz": spark_json,
    "parquet": lambda frame, path: frame.astype({"user": "category"}).to_parquet(path),
    "polars.parquet": lambda frame, path: pl.from_pandas(frame).write_parquet(path),
}


def test_files_of_every_format_are_one_trace_in_the_order_given(tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/_SUCCESS").touch()
    (tmp_path / "parts/README.txt").write_text("Clicks")
    paths = [f"parts/day{8 + i}.{ending}" for i, ending in enumerate(WRITERS)]
    for i, write in enumerate(WRITERS.values()):
        write(LOG[70 * i : 70 * (i + 1)], paths[i])
    LOG[:0].to_csv("parts/day1.csv")
    LOG[:0].to_parquet("parts/day2.parquet")
    (tmp_path / "parts/day3.csv").touch()
    expect(plan("--trace", *paths[:2], "--columns=user,item+past", "--trace", *paths[2:]), WHOLE)
    in_order = plan("--trace", *paths, "--columns=user,item+past")["points"]
    assert plan("--trace=parts", "--columns=user,item+past")["points"] == in_order
    ran = tierbench("run", "--trace=parts", "--columns=user,item+past")
    assert (ran["ids"], ran["distinct_ids"]) == (len(WHOLE), len(set(WHOLE)))
    for path in paths[0], paths[2], paths[4]:
        assert f"{path}" in (error := plan("--trace", path, "--columns=itme")["error"])
        assert "no column is named 'itme'" in error
    # A number stands for the name that the first file has there.
    expect(plan("--trace", *paths[:2], "--columns=3"), list(LOG.item[:140]))


@pytest.mark.parametrize("copy", ["day1.csv.gz", "day1.parquet", "latest.csv"])
def test_a_folder_that_has_a_log_twice_is_refused(copy, tmp_path):
    (tmp_path / "logs").mkdir()
    LOG[:200].to_csv("logs/day1.csv")
    LOG[200:].to_csv("logs/day1.late.csv")
    expect(plan("--trace=logs", "--columns=user,item"), USERS_AND_ITEMS)
    if copy == "latest.csv":
        (tmp_path / "logs" / copy).symlink_to("day1.csv")
    else:
        WRITERS["parquet" if "parquet" in copy else "csv"](LOG[:200], f"logs/{copy}")
    assert f"{copy}' seem to be the same log" in plan("--trace=logs", "--columns=user")["error"]


def test_parquet_of_every_type_of_id():
    ids = [2**62, None, 2**62 + 1, 2**62]
    columns = {
        "int": ids,
        "unsigned": pa.array([2**64 - 1, None, 2**64 - 2, 2**64 - 1], pa.uint64()),
        "float": [1.0, np.nan, 2.0, 1.0],
        "text": pa.array(["a", None, "NA", "a"]).dictionary_encode(),
        "bytes": [b"1|2", None, b"\xff\0", b"1|2"],
        "decimal": pa.array(ids, pa.decimal128(38)),
        "lists": [["a b", None], None, [], ["c", "a b"]],
        "nested": [[[1], []], None, [None], [[2, 1]]],
        "fixed": pa.array([[1], [None], [2], [1]], pa.list_(pa.int8(), 1)),
        "in": [{"struct": id} for id in ids],
        "price": [0.5] * 4,
        "time": pa.array([1] * 4, pa.timestamp("s")),
    }
    pq.write_table(table := pa.table(columns), "t.parquet", row_group_size=3)
    for name in *list(columns)[:-3], "in.struct":
        expect(plan("--trace=t.parquet", "--columns", name), [1, 2, 1])
    for name in list(columns)[:-3]:
        expect(plan_frame(table, columns=name), [1, 2, 1])
    assert (
        "row 1: column 'price' holds 0.5" in plan("--trace=t.parquet", "--columns=price")["error"]
    )
    assert "timestamp" in plan("--trace=t.parquet", "--columns=time")["error"]
    assert "pick the ids with --columns" in plan("--trace=t.parquet")["error"]


@pytest.mark.parametrize(
    "convert", [lambda frame: frame, pa.table, pl.from_pandas, lambda frame: frame.to_dict("list")]
)
def test_a_frames_list_columns_can_be_one_table_with_others(convert):
    expect(plan_frame(convert(LOG), columns=["user", ["item", "past"]]), WHOLE)


def test_a_range_of_columns_can_be_one_table():
    matrix = skewed(4000).reshape(-1, 10)
    text = pd.DataFrame(matrix).add_prefix("h").to_csv(index=False)
    expect(plan("--columns=h0+2-10", text=text), list(matrix.ravel()))
    apart = [pair for row in matrix for pair in enumerate(row)]
    expect(plan("--columns=h0,2-10", text=text), apart)


def test_joined_files_and_unnamed_indexes_are_read_as_one_clean_file():
    log = LOG[["user", "item", "price"]]
    top, rest = log[:30].to_csv(index=False), log[30:]
    for text in (
        top + rest.to_csv(index=False),
        f"\ufeff{top}\ufeff{rest.iloc[:, ::-1].to_csv(index=False, quoting=2)}",
        f"Clicks\n{top}Clicks\n{rest.to_csv(index=False)}",
        f"Clicks,,\n,,\n{top}{rest.to_csv(index=False, header=False)}",
        log.to_csv(index_label=False),
        log.to_csv(index_label=False, sep=" ", quoting=2),
        log[:30].to_csv(index_label=False) + rest.to_csv(index_label=False),
    ):
        for columns in "user,item", "1,2":
            expect(plan("--columns", columns, text=text), USERS_AND_ITEMS)
    expect(plan("--columns=1,2", "--skip=1", text=top + rest.to_csv(index=False)), USERS_AND_ITEMS)
    expect(plan("--columns=item", text=log[["item"]].to_csv(index_label=False)), list(log.item))
    expect(plan("--columns=user,item", text=top + rest.to_csv()), USERS_AND_ITEMS)
    expect(plan("--columns=sku", text="sku\nA1\nA2\nsku\nA1\n"), [1, 2, 1])
    expect(plan("--columns=word", text="word\na\nword\na\n"), [1, 2, 1])


@pytest.mark.parametrize("spell", [lambda id: id + 2, "sku{}".format])
def test_the_header_that_pandas_numbers_is_no_row(spell):
    frame = pd.DataFrame(LOG[["user", "item"]].to_numpy()).map(spell)
    parts = frame[:30], frame[30:]
    for columns, text in (
        ("1,2", frame.to_csv(index=False)),
        ("1,2", "Clicks\n" + frame.to_csv(index=False, sep="\t")),
        ("1,2", "Clicks,\n" + frame.to_csv(index=False, lineterminator=",\n")),
        ("1,2", frame.to_csv(index_label=False)),
        ("1,2", frame.assign(rating=0.5).to_csv(index=False)),
        ("2,3", frame.to_csv()),
        ("2,3", frame.to_csv(index_label="row")),
        ("2,3", "".join(part.to_csv() for part in parts)),
    ):
        expect(result := plan("--columns", columns, text=text), USERS_AND_ITEMS)
        assert "is read as a header" in result["notes"]
    expect(plan("--columns=2", text=frame[0].to_csv()), list(LOG.user))
    for i, part in enumerate(parts):
        part.to_csv(f"{i}.csv", index=False)
    expect(plan("--trace", "0.csv", "1.csv", "--columns=1,2"), USERS_AND_ITEMS)


def test_ids_that_look_like_a_numbered_header_are_kept():
    expect(pairs := plan("--columns=1+2", text="0 1\n0 5\n1 0\n0 1\n"), [0, 1, 0, 5, 1, 0, 0, 1])
    expect(lone := plan(text="0\n70\n0\n"), [0, 70, 0])
    for result in pairs, lone:
        assert "is read as a row of ids; if it is not, add --skip 1" in result["notes"]
    expect(plan("--columns=1+2", text="0,1\n7,5\n1,0\n0,1\n"), [7, 5, 1, 0, 0, 1])
    expect(plan("--columns=1+2", text="a,b\n0,1\n7,5\n"), [0, 1, 7, 5])
    expect(plan("--columns=1+2", "--skip=0", text="0,1\n7,5\n"), [0, 1, 7, 5])


@pytest.mark.parametrize("units", ["id,id,ms", "[-],[id],[ms]", ",,(ms)", "who,what,1/s"])
@pytest.mark.parametrize("spell", [str, "sku{}".format])
def test_a_row_of_units_is_no_row_of_ids(units, spell):
    frame = LOG[["user", "item"]].map(spell).assign(dwell=0.25)
    top = f"user,item,dwell\n{units}\n"
    parts = [top + part.to_csv(index=False, header=False) for part in (frame[:30], frame[30:])]
    for columns in "user,item", "1,2":
        expect(plan("--columns", columns, text="".join(parts)), USERS_AND_ITEMS)
    assert "line 2: left out as a row of units" in plan("--columns=user", text=parts[0])["notes"]


def test_a_first_row_of_words_is_kept_beside_a_number_or_with_skip():
    rows = "u1,4\nu2,5\nu1,6\n"
    expect(plan("--columns=1", text="user,dwell\nu0,#DIV/0!\n" + rows), [0, 1, 2, 1])
    expect(plan("--columns=user", text="user,item\nguest,3\n" + rows), [0, 1, 2, 1])
    expect(plan("--columns=user", "--skip=0", text="user,item\nguest,\n" + rows), [0, 1, 2, 1])


def test_lists_of_one_length_are_not_taken_for_columns():
    rows = "1 1|2|3\n2 4|5|1\n3 1|2|3\n4 1|2|3\n"
    ids = [1, 2, 3, 4, 5, 1, 1, 2, 3, 1, 2, 3]
    expect(plan("--columns=2", text="user past\n" + rows), ids)
    expect(plan("--columns=2", "--list-separator=|", text=rows.replace(" ", ",")), ids)
    assert "--list-separator" in plan(text="1|2|3\n4|5|1\n")["error"]
    assert "by its name" in plan("--columns=1", text="past\n1|2|3\n4|5|1\n7|8|9\n")["error"]
    assert "could be one id" in plan(text="(1, 2)\n(3, 4)\n")["error"]


def test_punctuation_among_words_is_no_list():
    words = ["Version", "3,", "()", "(1)", "1", "2,000", *["of", "the"] * 20]
    expect(plan("--columns=word", text=pd.DataFrame({"word": words}).to_csv()), words)


def test_a_title_above_a_table_that_begins_with_words():
    expect(plan("--columns=2", text="Clicks,\ncity,item\nOslo,1\nRome,2\nOslo,1\n"), [1, 2, 1])


def test_numbers_and_gaps_as_r_and_numpy_write_them():
    expect(plan("--columns=a", text="a,b\nNA,1\n1e+05,1\n100000,1\n\\N,1\n2,1\n"), [1, 1, 2])
    np.savetxt("saved", PAST)
    expect(plan("--trace=saved"), PAST)
    np.savetxt("saved", LOG[["user", "item"]], "%d", header="user item")
    for columns in "user,item", "1,2":
        expect(plan("--trace=saved", "--columns", columns), USERS_AND_ITEMS)


def test_a_table_as_hive_writes_it():
    frame = LOG.assign(past=LOG.past.map(LISTS["\x02"]), price="2024-01-01 10:30")
    text = frame.to_csv(sep="\x01", header=False, index=False)
    expect(plan("--columns=1,2+3", text=text), WHOLE)
    assert "has several fields" in plan(text=text)["error"]


def test_a_member_of_a_list_of_objects_is_a_column():
    events = [[{"at": 0.5, "Item": {"id": int(id)}} for id in ids] + [None] for ids in HISTORIES]
    frame = LOG.assign(past=events)
    frame.to_json("t.jsonl", orient="records", lines=True)
    frame.to_parquet("t.parquet")
    for path in "t.jsonl", "t.parquet":
        expect(plan("--trace", path, "--columns=user,item+past.item.id"), WHOLE)
        assert "no column is named" in plan("--trace", path, "--columns=past.id")["error"]
    text = '{"past": [{"id": 1}, 2]}'
    assert "needs a list of objects" in plan("--columns=past.id", text=text)["error"]


def test_a_column_without_ids_is_named():
    assert "'price' holds fractions" in plan("--columns=price", text=LOG.to_csv())["notes"]
    result = plan("--columns=user,item", text=LOG.assign(item=None).to_csv())
    assert "column 'item' holds no ids" in result["notes"]


def test_a_feather_file_is_refused_by_name():
    LOG.to_feather("t.arrow")
    assert "save it as Parquet" in plan("--trace=t.arrow")["error"]
    expect(plan(text="ARROW1\nARROW12\nARROW1\n"), [1, 2, 1])


@pytest.mark.parametrize("line", ['"{0}" {1}', "time={0} level=info item={1}", "10:00:{0} get {1}"])
def test_a_line_of_several_fields_is_not_taken_for_one_id(line):
    lines = [line.format(row.Index, row.item) for row in ROWS]
    assert "pick the ids with --columns" in plan(text="\n".join(lines))["error"]
    expect(plan("--ids=text", text="\n".join(lines)), lines)
    expect(plan(text="".join(f"Toy Story {item}\n" for item in LOG.item)), list(LOG.item))


def test_a_text_table_keeps_007_and_7_apart_in_every_format():
    frame = pd.DataFrame({"id": ["007", "7", "007"]})
    frame.to_json("t.jsonl", orient="records", lines=True)
    frame.to_parquet("t.parquet")
    np.save("t.npy", [7])
    paths = "--trace", "t.jsonl", "t.parquet", "t.npy"
    expect(plan(*paths, "--ids=text"), ["007", "7", "007"] * 2 + ["7"])
    expect(as_numbers := plan(*paths), [7] * 7)
    assert "'007' is the same id as without its zeros" in as_numbers["notes"]
    expect(plan_frame(frame, key_type="text"), list(frame.id))


def test_a_log_of_redis_monitor_is_the_keys_that_were_read():
    lines = ["OK"]
    for row in ROWS:
        start = f"1700000000.{row.Index:06} [0 [::1]:5{row.Index}] "
        lines += [f'{start}"get" "users:{row.user}"', f'{start}"SET" "a" "\\x00\\" \\\\"']
        lines += [start + '"MGET"' + "".join(f' "items:{id}"' for id in (row.item, *row.past))]
    text = "\n".join(lines)
    expect(result := plan(text=text), WHOLE)
    assert "400 of the 1,200 commands" in result["notes"]
    expect(plan("--columns=users", text=text), list(LOG.user))
    expect(plan("--columns=users:,items:", text=text), WHOLE)
    assert "has the prefix 'item'" in plan("--columns=users,item", text=text)["error"]
    stored = start + '"SET" "a" "' + "\\x00" * 2_000_000 + '"'
    expect(plan(text="\n".join([*lines[:9], stored, *lines[9:]])), WHOLE)
    assert "longer than 1 MiB" in plan(text=text + "\n" + stored.replace("SET", "MGET"))["error"]
    assert "line 1201: its command is cut short" in plan(text=text[:-1])["error"]


def test_a_web_servers_log_is_no_list_of_ids():
    line = '10.0.0.1 - - [01/Jan/2024:10:{:02}:00 +0000] "GET /item/{} HTTP/1.1" 200 512\n'
    text = "".join(line.format(row.Index % 60, row.item) for row in ROWS)
    assert "could be one id or a list" in plan(text=text)["error"]
