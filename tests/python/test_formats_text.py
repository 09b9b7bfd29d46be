"""CSV, TSV, JSON Lines and lists of words, as other programs write them and as people save them."""

import gzip
import io
import json
import os

import numpy as np
import pandas as pd
import pytest
from test_formats_tools import assert_same, refused, rows_of, run, write

import embtier

IDS = ["007", "7", "a b", 'x,"y"', "é:1"]
ROWS = np.float32(np.random.default_rng(1).normal(size=(5, 3)))
TWO = np.float32([[0.5, 1.5], [2.5, -3.5]])

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def imports_as(ids, rows, *arguments, **options):
    """Integers must make an int64 table, and strings a text table."""
    table = f"t{len(os.listdir('.'))}"
    report = run("import", table, "t", *arguments, **options)
    keys = np.array(ids, object if isinstance(ids[0], str) else np.int64)
    assert report["key_type"] == ("text" if keys.dtype == object else "int64")
    assert_same(rows_of(table), keys, np.float32(rows))
    return report


def test_an_id_may_begin_as_an_arrow_file_does():
    imports_as(["ARROW12", "b"], TWO, write("ids.csv", "ARROW12,0.5,1.5\nb,2.5,-3.5\n"))
    refused("Arrow or Feather", "import", "s", "t", write("table", b"ARROW1\0\0\xff\xff"))


def test_data_frames_in_each_usual_shape():
    wide = pd.DataFrame(ROWS, index=pd.Index(IDS, name="sku"))
    lists = pd.DataFrame({"id": IDS, "price": ROWS[:, 0], "embedding": ROWS.tolist()})
    texts = [
        wide.to_csv(),
        wide.to_csv(sep="\t", header=False),
        wide.to_csv(sep=";", decimal=","),
        wide.to_csv(index_label=False, quoting=2),
        wide.reset_index().to_csv(),
        wide.rename_axis(None).to_csv(lineterminator="\r\n"),
        wide.add_prefix("e").reset_index()[["e2", "e0", "sku", "e1"]].to_csv(index=False),
        wide.set_axis(list("xyz"), axis=1).to_csv(sep="|"),
        wide.rename_axis(None).to_csv(sep=" "),
        wide.rename_axis("good").reset_index().set_axis([0, 1, 4, 5, 9]).to_csv(),
        lists.rename(columns={"id": "good"}).assign(shop_id=3, day="Monday").to_csv(),
        "Item vectors, v2\n\n" + wide.to_csv(),
        wide[:2].to_csv() + wide[2:].to_csv(),
        lists.to_csv(),
        lists.assign(embedding=[list(row) for row in ROWS]).to_csv(index=False),
        lists.to_json(orient="records", lines=True, double_precision=15),
        lists.to_json(orient="records", indent=2, double_precision=15),
    ]
    for text in texts:
        imports_as(IDS, ROWS, "-", input=text.encode())
    imports_as(IDS, ROWS, write("v.csv.gz", gzip.compress(texts[0].encode("utf-16"))))


def test_lists_as_other_programs_print_them():
    rows = np.arange(80).reshape(2, 40) / 4
    spellings = [
        str,
        repr,
        lambda row: repr(np.float32(row)),
        lambda row: "{" + ",".join(map(str, row)) + "}",
        lambda row: "WrappedArray(" + ", ".join(map(str, row)) + ")",
        lambda row: " ".join(map(str, row)),
    ]
    for spell in spellings:
        frame = pd.DataFrame({"item_id": [5, -9], "v": [spell(row) for row in rows]})
        imports_as([5, -9], rows, write("v.csv", frame.to_csv(index=False)))
    spark = [{"id": i, "features": {"type": 1, "values": rows[i].tolist()}} for i in (0, 1)]
    imports_as([0, 1], rows, write("v.jsonl", "\n".join(map(json.dumps, spark))))


@pytest.mark.parametrize(
    "name, content, ids",
    [
        ("v.tsv", "id\t0\t1\n1001\t0.5\t1.5\n1002\t2.5\t-3.5\n", [1001, 1002]),
        ("v.txt", "word 0 1\na 0.5 1.5\nb 2.5 -3.5\n", ["a", "b"]),
        ("v.csv", "0,1,2\n8,0.5,1.5\n9,2.5,-3.5\n", [8, 9]),
        ("v.csv", "# id,x,y\n8.0,0.5,1.5,\n9.0,2.5,-3.5,\n", [8, 9]),
        ("v.csv", 'id, x, y\n"a", 0.5, 1.5\nb , 2.5, -3.5\n', ["a", "b"]),
        ("v.csv", '"a\\"b",0.5,1.5\n"\\"",2.5,-3.5\n', ['a"b', '"']),
        ("v.csv", '"a\\\\\\"",0.5,1.5\nb\\\\,2.5,-3.5\n', ['a\\"', "b\\\\"]),
        ("v.csv", "1|2,0.5,1.5\n3|4,2.5,-3.5\n", ["1|2", "3|4"]),
        ("v.csv", ",0,1\n1.5,0.5,1.5\n1.50,2.5,-3.5\n", ["1.5", "1.50"]),
        ("v.csv", '"id","x","y"\n7,0.5,1.5\n1e+05,2.5,-3.5\n', [7, 100000]),
        ("v.txt", "V1 V2\na 0.5 1.5\nb 2.5 -3.5\n", ["a", "b"]),
        ("v.csv", "a,0.5;1.5\nb,2.5;-3.5\n", ["a", "b"]),
        ("v.txt", "a|0.5,1.5\nb|2.5,-3.5\n", ["a", "b"]),
        ("v.tsv", "a 0.5\t1.5\nb 2.5\t-3.5\n", ["a", "b"]),
        ("v.txt", "Web 2.0\t0.5\t1.5\nb\t2.5\t-3.5\n", ["Web 2.0", "b"]),
        ("v.csv", "0.5,1.5\n2.5,-3.5\n", [0, 1]),
        ("v.tsv", 'a\t0.5\t1.5\n"\t2.5\t-3.5\n', ["a", '"']),
        ("v.txt", "Alpha 1995\t0.5\t1.5\nBeta 2\t2.5\t-3.5\n", ["Alpha 1995", "Beta 2"]),
        ("v.vec", "2 2\nWeb 2.0\t0.5\t1.5\n7\t2.5\t-3.5\n", ["Web 2.0", "7"]),
        ("v.txt", "Apollo 11 0.5 1.5\nb 2.5 -3.5\n", ["Apollo 11", "b"]),
        ("v.txt", '"V1" "V2"\n"the" 0.5 1.5\n"a b" 2.5 -3.5\n', ["the", "a b"]),
        ("v.txt", '"the" 0.5 1.5\n"of" 2.5 -3.5\n', ["the", "of"]),
        ("v.txt", "the 0.5 1.5\n, 2.5 -3.5\n", ["the", ","]),
        ("v.txt", "8\t0.5\t1.5\n9\t2.5\t-3.5\n", ["8", "9"]),
        ("v.csv", f"-1,0.5,1.5\n{2**64 - 1},2.5,-3.5\n", ["-1", str(2**64 - 1)]),
    ],
)
def test_headers_quotes_and_names_with_numbers(name, content, ids):
    imports_as(ids, TWO, write(name, content))


@pytest.mark.parametrize(
    "name, content, cause",
    [
        (
            "v.csv",
            "user_id,item_id,e0,e1\n1,2,0.5,1\n",
            "'user_id', 'item_id'; pick one with --keys",
        ),
        ("v.csv", 'id,a,b\nx,"[1, 2]","[3, 4]"\n', "'a', 'b'; pick one with --name"),
        ("v.csv", "".join(f"w{i},{i * 7},.{i}1,.{i}2,.{i}3\n" for i in range(9)), "only integers"),
        ("v.csv", "id,x,y\na,NA,NA\nb,1,2\n", "line 2: column 'x' has 'NA'"),
        ("v.csv", "id,x,y\na,1,2\nb,3\nc,4,5\n", "line 3: it has 2 cells"),
        ("v.csv", "a,1\nb,3,4\nc,4,5\n", "line 1: it has 2 cells"),
        ("v.csv", "id,x,y\n1,1,2\n,3,4\n", "line 3: it has no id"),
        ("v.csv", "id,x,y\n1.23457E+18,1,2\n", "has lost digits"),
        ("v.csv", b"id,x,y\ncaf\xe9,1,2\n", "is not UTF-8"),
        ("v.csv", "id,x\na,1\nb,2\nc,4\nTotal,7\n", "line 5: it is the total"),
        ("v.csv", "id,v\na,[0.1 0.2 ... 0.9]\n", "shortened to '...'"),
        ("v.csv", 'id,v\na,"[1,2,3]"\nb,"(3,[0],[1.0])"\n', "not a list of 3 numbers"),
        ("v.csv", "id,x\n" + "a" * 65536 + ",1\n", "the limit is 65,535"),
        ("v.csv", "a 0.5,1.5\nb 2.5,3.5\n", "its first weight"),
        ("v.tsv", "item\tn/a\t1\t2\n7\t0.5\t1.5\t2.5\n", "may or may not belong"),
        ("v.csv", "(0.5),1.5-\n(2.5),3.5\n", "line 1: column 1 has '(0.5)'"),
        ("v.csv", "shop_id,good,x\n3,a,.5\n3,b,.5\n3,c,.5\n", "'shop_id', 'good'; pick one"),
        ("v.json", '{"a": [1, 2], "b": [3, 4]}', "map ids to vectors"),
        ("v.tsv", "a\t1,2\n", "one number or two"),
        (
            "v.jsonl",
            '{"id":1,"v":[1,2]}\n{"id":2,"v":[1]}\n',
            "line 2: the list in column 'v' has 1",
        ),
        (
            "v.jsonl",
            '{"id":1,"v":[1,2]}\n{"id":null,"v":[1,2]}\n',
            "line 2: it has no value for 'id'",
        ),
        ("v.jsonl", '{"id":1,"v":[1,2]}\n{"id":2,"v":[1,', "cut short"),
        ("v.json", '[{"id":1,"v":[1,2]},', "cut short"),
    ],
    ids=range(23),
)
def test_what_is_unclear_or_damaged_is_refused_with_its_cause(name, content, cause):
    refused(cause, "import", "s", "t", write(name, content))


def test_flags_pick_the_columns_and_the_key_type():
    write("v.csv", "user,item,a0,a1,b0,b1\n1,007,0.5,1.5,0,0\n2,8,2.5,-3.5,0,0\n")
    imports_as([1, 2], TWO, "v.csv", "--keys", "user", "--name", "a")
    imports_as(["1", "2"], TWO, "v.csv", "--keys", 1, "--name", "3:4", "--key-type", "text")
    imports_as([7, 8], TWO[:, ::-1], "v.csv", "--keys=item", "--name=a1,a0", "--key-type=int64")
    imports_as([0, 1], TWO, "v.csv", "--dense", "--name", "a0:a1")
    refused("its columns are 'user', 'item'", "import", "s", "t", "v.csv", "--keys", "sku")
    np.savetxt("bare.txt", TWO)
    imports_as([0, 1], TWO, "bare.txt", "--dense")
    write("v.csv", "a,0,1\nb,2.5,-3.5\n")
    assert "--header no" in imports_as(["b"], TWO[1:], "v.csv")["notes"]
    imports_as(["a", "b"], [[0, 1], TWO[1]], "v.csv", "--header", "no")


def test_a_first_word_that_could_name_a_column_keeps_its_row():
    imports_as(["word", "cat"], [[1, 2], [3, 4]], write("v.txt", "word 1 2\ncat 3 4\n"))


@pytest.mark.parametrize("bar", "|,;")
def test_a_word_that_ends_in_a_separator_and_an_integer_stays_whole(bar):
    ids = [f"1{bar}2", f"a{bar}4"]
    imports_as(ids, TWO, write("v.txt", f"1{bar}2 0.5 1.5\na{bar}4 2.5 -3.5\n"))
    imports_as([1, 3], TWO, write("v.txt", f"1{bar}0.5 1.5\n3{bar}2.5 -3.5\n"))
    refused(
        "title",
        "import",
        "s",
        "t",
        write("v.txt", f"Pairs\n1{bar}2 0.5 1\n3{bar}4 2 3.5\n5{bar}6 1 0.5\n"),
    )
    write("v.txt", f"1{bar}2 5 6\na{bar}4 7 8\n")
    refused("give --format glove", "import", "s", "t", "v.txt")
    for flags in ("--format", "glove"), ("--dim", 2):
        imports_as(ids, [[5, 6], [7, 8]], "v.txt", *flags)
    imports_as(["1", "a"], [[2, 5, 6], [4, 7, 8]], "v.txt", "--format", "csv")


@pytest.mark.parametrize("bar", "|,;")
def test_a_word_that_ends_in_a_separator_keeps_it(bar):
    text = f"1{bar} 0.5 1.5\n3{bar} 2.5 -3.5\n"
    refused(f"the '{bar}' may be part of the id", "import", "s", "t", write("v.txt", text))
    imports_as([f"1{bar}", f"3{bar}"], TWO, "v.txt", "--format", "glove")
    imports_as([1, 3], TWO, "v.txt", "--format", "csv")
    imports_as([1, 3], TWO, write("v.csv", text))
    imports_as([1, 3], TWO, write("v.txt", text.replace(bar, f" {bar}")))
    for word in "3", f"3{bar}4", f"a{bar}b":
        imports_as([f"1{bar}", word], TWO, write("v.txt", text.replace(f"3{bar}", word)))


@pytest.mark.parametrize(
    "name, gap, top",
    [("v.txt", " ", 1), ("v.txt", "\t", 1), ("v.txt", " ", 0.25), ("v.csv", ",", 0.25)],
)
def test_a_first_line_that_may_be_a_header_or_a_row_is_refused(name, gap, top):
    write(name, f"item {top} 2\n7 0.5 1.5\n8 2.5 -3.5\n".replace(" ", gap))
    refused("give --header yes or --header no", "import", "s", "t", name)
    imports_as([7, 8], TWO, name, "--header", "yes")
    imports_as(["item", "7", "8"], [[top, 2], *TWO], name, "--header", "no")


def test_a_word_after_many_integers_loses_and_merges_no_row():
    ids = [str(i) for i in range(-20000, 20000)] + ["007", "word", "7"]
    text = "".join(f"{id},{i}\n" for i, id in enumerate(ids))
    last = dict(zip(ids, range(len(ids)), strict=True))
    rows = np.array(list(last.values()))[:, None]
    report = imports_as(list(last), rows, "-", "--step", 3, input=text.encode())
    assert (report["duplicates"], report["step"]) == (1, 3) and "'007'" in report["notes"]
    assert [table["name"] for table in run("info", report["store"])["tables"]] == ["t"]


def test_the_key_type_of_a_table_that_exists_rules():
    run("import", "s", "t", write("words.csv", "a,1\n007,2\n"))
    run("import", "s", "t", write("digits.csv", "7,3\n"), "--merge")
    np.savez("integers.npz", keys=[8], rows=[[4.0]])
    run("import", "s", "t", "integers.npz", "--merge")
    assert_same(
        rows_of("s"), np.array(["a", "007", "7", "8"], object), np.float32([[1, 2, 3, 4]]).T
    )
    np.savez("hashes.npz", keys=embtier.hash_strings(["a"]), rows=[[5.0]])
    run("import", "s", "t", "hashes.npz", "--merge", "--key-type", "int64")
    assert dict(zip(*rows_of("s"), strict=True))["a"] == 5
    assert run("import", "s", "t", "digits.csv", "--replace")["key_type"] == "text"
    refused("has text keys", "import", "s", "t", "digits.csv", "--merge", "--key-type", "int64")

    run("import", "n", "t", "digits.csv")
    assert (
        "not kept as they are written" in run("import", "n", "t", "words.csv", "--merge")["notes"]
    )
    keys = np.array([embtier.hash_strings(["a"])[0], 7])
    assert_same(rows_of("n"), keys, np.float32([[1], [2]]))
    refused("key", "import", "n", "t", "words.csv", "--replace")
    assert run("import", "n", "t", write("words.txt", "a 1\n"), "--replace")["key_type"] == "text"


def test_several_files_and_folders_of_parts_are_one_table():
    write("parts/_SUCCESS", "")
    write("parts/.part-0.csv.crc", b"\0")
    write("parts/day=1/part-0.csv", "")
    write("parts/day=1/part-2.csv", "id,x,y\n1,9,9\n")
    write("parts/day=1/part-3.csv", "id,x,y\n")
    write("parts/day=1/part-10.csv.gz", gzip.compress(b"id,x,y\n1,0.5,1.5\n"))
    assert imports_as([1], TWO[:1], "parts")["files"] == 4
    imports_as(["1", "b"], TWO, "parts", write("more.csv", "b,2.5,-3.5\n"))
    refused("files before it have 2", "import", "s", "t", "parts", write("wide.csv", "c,1,2,3\n"))
    refused("kind of keys", "import", "s", "t", "parts", write("bare.csv", "0.5,1.5\n"))
    np.save("m.npy", TWO)
    imports_as([0, 1, 2, 3], np.vstack([TWO, TWO]), "m.npy", "m.npy")


def test_lists_of_words_may_hold_more_than_the_word():
    np.save("m.npy", TWO)
    lists = {
        "vocab.txt": ["the\t100\nof\t7\n", "the 100\nof 7\n", "0\tthe\n1\tof\n", '"the"\n"of"\n'],
        "vocab": ["My words\nword\tn\nthe\t9\nof\t4\n", "id;n\nthe;1\nof;4\n", "the \nof \n"],
        "vocab.csv": [",word\n0,the\n1,of\n", "count,token\n9,the\n4,of\n", "word\nthe\nof\n"],
    }
    for name, texts in lists.items():
        for text in texts:
            imports_as(["the", "of"], TWO, "m.npy", "--words", write(name, text))
    imports_as(
        ["Apollo 11", "Luna 24"], TWO, "m.npy", "--words", write("w", "Apollo 11\nLuna 24\n")
    )
    pd.Series(["", "a\nb"]).to_csv("w.csv", index=False)
    imports_as(["", "a\nb"], TWO, "m.npy", "--words", "w.csv")


def test_the_projectors_two_files():
    write("log/vectors.tsv", "0.5\t1.5\n2.5\t-3.5\n")
    for text in "word\n7\n", "Word\tFrequency\nword\t9\n7\t4\n", "word\t9\n7\t4\n":
        imports_as(["word", "7"], TWO, os.path.dirname(write("log/metadata.tsv", text)))
    os.rename("log/metadata.tsv", "ids.tsv")
    for arguments in ["ids.tsv"], ["--words", "ids.tsv"], ["--keys", "ids.tsv"]:
        imports_as(["word", "7"], TWO, "log/vectors.tsv", *arguments)
    for cause, text in ("it has 1 words", "a\n"), ("more words than the 2 rows", "a\nb\nc\n"):
        refused(cause, "import", "s", "t", "log/vectors.tsv", write("ids.tsv", text))


def test_numbers_round_as_in_python_even_beside_a_tie():
    random = np.random.default_rng(2)
    floats = np.float32(random.normal(size=3000) * 10.0 ** random.integers(-8, 8, 3000))
    ties = (np.float64(floats) + np.nextafter(floats, np.float32(9e9))) / 2
    values = np.stack([np.nextafter(ties, -9e9), ties, np.nextafter(ties, 9e9), floats], axis=1)
    text = io.StringIO()
    np.savetxt(text, values, ["%.17g", "%.18e", "%.17g", "%.12f"], ",")
    parsed = [[float(cell) for cell in line.split(",")] for line in text.getvalue().split()]
    imports_as(range(3000), parsed, write("v.csv", text.getvalue()))
    run("import", "s", "t", "v.csv", "--dtype", "float64")
    assert_same(rows_of("s"), np.arange(3000), np.array(parsed))


def test_absent_keys_read_as_zeros_unless_an_initializer_is_given():
    write("v.csv", "0,1,2\n5,3,4\n")
    run("import", "s", "plain", "v.csv", "--max-rows", 100, "--expire-after", 9)
    run("import", "s", "given", "v.csv", "--initializer", "normal")
    run("export", "s", "given", "given.safetensors")
    run("import", "s", "described", "given.safetensors")
    with embtier.open("s", readonly=True) as store:
        assert store["plain"].lookup([3]).tolist() == [[0, 0]]
        assert store["given"].lookup([3]).all()
        assert store["described"].lookup([3]).tolist() == store["given"].lookup([3]).tolist()
    tables = {table["name"]: table for table in run("info", "s")["tables"]}
    assert (tables["plain"]["max_rows"], tables["plain"]["expire_after"]) == (100, 9)


def test_an_export_that_cannot_keep_the_ids_says_so():
    run("import", "s", "t", write("v.csv", "a b,0.5,1.5\n7,2.5,-3.5\n"))
    report = run("export", "s", "t", "d", "--format", "hugectr")
    assert not report["ids"] and "hashes" in report["notes"]
    assert sorted(np.fromfile("d/key", np.int64)) == sorted(embtier.hash_strings(["a b", "7"]))
    run("import", "back", "t", "d")
    with embtier.open("back", readonly=True) as store:
        np.testing.assert_array_equal(store["t"].lookup(["a b", "7"]), TWO)
    assert "without their ids" in run("export", "back", "t", "back.npy")["notes"]
    refused("cannot hold the id", "export", "back", "t", "back.csv")
    refused("cannot hold the id 'a b'", "export", "s", "t", "v.vec", "--format", "word2vec")
    refused("no row numbers", "export", "s", "t", "m.npy", "--dense")


@pytest.mark.parametrize("ids", [["1.0", "2.0"], ["", "007"], ["=1+1", "@a"]])
def test_a_csv_export_keeps_ids_that_look_like_numbers_or_formulas(ids):
    np.savez("v.npz", ids=ids, rows=TWO)
    run("import", "s", "t", "v.npz")
    assert "spreadsheet" in run("export", "s", "t", "v.csv")["notes"]
    assert sorted(pd.read_csv("v.csv", dtype=str, keep_default_na=False)["id"]) == ids
    imports_as(ids, TWO, "v.csv")
