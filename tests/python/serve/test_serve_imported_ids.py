"""Whatever ids go into a file are found by name, come back from every export and from SCAN, and
stay distinct. Other people's libraries write the files, and read the exports."""

import csv
import json
import random
import subprocess

import numpy as np
import pandas as pd
import polars as pl
import pytest
import redis
import safetensors.numpy
from gensim.models import KeyedVectors
from served import PROGRAM

import embtier

DIM = 3
USUAL = ["7", "007", "+7", "7.0", "-0", "0", "-1", str(2**64 - 1), str(2**63), "9" * 30, "1e3"]
USUAL += ["id", "NA", "null", "nan", "</s>", "10:30", "urn:li:1", "t:7", "é", "e\u0301", "*", "#"]
SPACED = ["Apollo 11", "a b", "a  b"]
AWKWARD = [" 7", "7 ", "", '"', '"a"', "a", "[1, 2]", "a\nb", "a\r\nb", "a\tb", 'a\\"', "\\"]
LETTERS = "0000123789:-_.,;|'\"[{aZéßЖ東京اב😀"


def make_ids(seed, extra, letters):
    generator = random.Random(seed)
    made = ["".join(generator.choices(letters, k=generator.randint(1, 9))) for _ in range(300)]
    ids = list(dict.fromkeys(USUAL + extra + made))
    generator.shuffle(ids)
    return ids


def any_ids(seed):
    return make_ids(seed, SPACED + AWKWARD, LETTERS + " \t\n")


def line_ids(seed):
    return make_ids(seed, [*SPACED, " 7", "7 ", '"', '"a"', "a"], LETTERS + " ")


def word_ids(seed):
    return make_ids(seed, ['"', '"a"', "a", ","], LETTERS)


def integer_ids(seed):
    numbers = np.random.default_rng(seed).integers(-(2**63), 2**63, 300) >> np.arange(300) % 64
    return list(dict.fromkeys(map(str, [-(2**63), 2**63 - 1, *numbers])))


def unsigned_ids(seed):
    return [str(int(id) % 2**64) for id in integer_ids(seed)][::-1]


# A writer saves the ids and rows at a path, and returns any further arguments of the import.
def pandas_columns(path, ids, rows):
    pd.DataFrame(rows, index=ids).to_csv(path, sep="\t" if ".tsv" in path.name else ",")


def pandas_lists(path, ids, rows):
    pd.DataFrame({"sku": ids, "embedding": rows.tolist()}).to_csv(path)


def csv_module(path, ids, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([id, *row] for id, row in zip(ids, rows.tolist(), strict=True))


def json_module(path, ids, rows):
    pairs = zip(ids, rows.tolist(), strict=True)
    path.write_text("".join(json.dumps({"vector": row, "id": id}) + "\n" for id, row in pairs))


def gensim(path, ids, rows):
    vectors = KeyedVectors(DIM)
    vectors.add_vectors(ids, rows)
    vectors.save_word2vec_format(
        path, binary=path.suffix == ".bin", write_header=path.suffix != ".txt"
    )


def projector(path, ids, rows):
    np.savetxt(path, rows, delimiter="\t")
    path.with_name("metadata.tsv").write_text("".join(id + "\n" for id in ids))
    return [path.with_name("metadata.tsv")]


def word_list(path, ids, rows):
    np.save(path, rows)
    path.with_name("words.txt").write_text("".join(id + "\n" for id in ids))
    return ["--words", path.with_name("words.txt")]


def pandas_parquet(path, ids, rows):
    frame = pd.DataFrame({"sku": ids, "embedding": list(rows), "day": np.arange(len(ids)) % 3})
    frame.to_parquet(path, partition_cols=["day"])


def polars_parquet(path, ids, rows):
    pl.DataFrame({"id": list(map(int, ids)), "vector": rows}).write_parquet(path)


def unsigned_parquet(path, ids, rows):
    pl.DataFrame({"id": np.uint64(ids), "vector": rows}).write_parquet(path)


def decimal_parquet(path, ids, rows):
    """Spark has no uint64, and writes such ids as decimals."""
    ids = pl.Series(ids).cast(pl.Decimal(20, 0))
    pl.DataFrame({"id": ids, "vector": rows}).write_parquet(path)


def unsigned_npz(path, ids, rows):
    np.savez(path, ids=np.uint64(ids), vectors=rows)


def compressed_npz(path, ids, rows):
    np.savez_compressed(path, ids=ids, vectors=rows)


def safetensors_parts(path, ids, rows):
    path.mkdir()
    for i in range(3):
        part = {"keys": np.int64(ids[i::3]), "rows": rows[i::3].copy()}
        safetensors.numpy.save_file(part, path / f"part-{i}.safetensors")


def read_parquet(path):
    frame = pl.read_parquet(path)
    return frame["keys"], frame["rows"].to_numpy()


def read_csv(path):
    with path.open(newline="") as file:
        _, *lines = csv.reader(file, delimiter="\t" if path.suffix == ".tsv" else ",")
    return [line[0] for line in lines], [line[1:] for line in lines]


def read_jsonl(path):
    records = [json.loads(line) for line in path.read_bytes().splitlines()]
    return [record["id"] for record in records], [record["vector"] for record in records]


def read_arrays(path):
    if path.suffix == ".npy":
        with path.open("rb") as file:
            records, _ = np.load(file), np.load(file)
            arrays = {name: records[name] for name in records.dtype.names}
            if "id_ends" in arrays:
                arrays["id_bytes"] = np.load(file)
    else:
        arrays = safetensors.numpy.load_file(path)
    if "id_ends" not in arrays:
        return arrays["keys"], arrays["rows"]
    pieces = np.split(arrays["id_bytes"], arrays["id_ends"][:-1])
    return [piece.tobytes().decode() for piece in pieces], arrays["rows"]


def read_gensim(path):
    vectors = KeyedVectors.load_word2vec_format(path, binary=path.suffix == ".bin")
    return vectors.index_to_key, vectors.vectors


def read_store(path):
    with embtier.open(path, readonly=True) as store:
        return store["t"].export()


# Each line has a file, its writer, the ids that it can hold, and an export with its reader.
CASES = [
    ("v.csv", pandas_columns, any_ids, "out.csv", read_csv),
    ("v.tsv.gz", pandas_columns, any_ids, "out.tsv", read_csv),
    ("v.csv", pandas_lists, any_ids, "out.safetensors", read_arrays),
    ("v.csv", csv_module, any_ids, "out.npy", read_arrays),
    ("v.csv", csv_module, integer_ids, "out.jsonl", read_jsonl),
    ("v.jsonl", json_module, any_ids, "out.jsonl", read_jsonl),
    ("v.vec", gensim, word_ids, "out.bin --format word2vec-binary", read_gensim),
    ("v.bin", gensim, word_ids, "out.vec --format word2vec", read_gensim),
    ("v.txt", gensim, word_ids, "out.csv", read_csv),
    ("v.vec", gensim, integer_ids, "out.safetensors", read_arrays),
    ("v.tsv", projector, line_ids, "out.tsv", read_csv),
    ("v.npy", word_list, line_ids, "out --format embtier", read_store),
    ("v", pandas_parquet, any_ids, "out.parquet", read_parquet),
    ("v.parquet", polars_parquet, integer_ids, "out.parquet", read_parquet),
    ("v.npz", compressed_npz, any_ids, "out.npy", read_arrays),
    ("v", safetensors_parts, integer_ids, "out.safetensors", read_arrays),
    ("v.parquet", unsigned_parquet, unsigned_ids, "out.parquet", read_parquet),
    ("v.parquet", decimal_parquet, unsigned_ids, "out.csv", read_csv),
    ("v.npz", unsigned_npz, unsigned_ids, "out.safetensors", read_arrays),
    ("v.npz", unsigned_npz, unsigned_ids, "out.npy", read_arrays),
    ("v.npz", unsigned_npz, unsigned_ids, "out --format embtier", read_store),
]


def command(*words):
    result = subprocess.run([PROGRAM, *map(str, words)], capture_output=True, timeout=100)
    assert result.returncode == 0, result.stderr


def pairs(ids, rows):
    return sorted(zip(map(str, ids), np.float32(rows).tolist(), strict=True))


@pytest.mark.parametrize("seed", range(len(CASES)), ids=lambda i: f"{CASES[i][1].__name__}-{i}")
def test_ids_are_found_come_back_and_stay_distinct(seed, tmp_path, serve):
    file, write, ids_for, export, read = CASES[seed]
    ids = ids_for(seed)
    rows = np.float32(np.random.default_rng(seed).normal(size=(len(ids), DIM)))
    store = tmp_path / "store"
    command("import", store, "t", tmp_path / file, *(write(tmp_path / file, ids, rows) or []))

    with embtier.open(store, readonly=True) as opened:
        assert len(opened["t"]) == len(ids)
        np.testing.assert_array_equal(opened["t"].lookup(ids), rows)
    assert pairs(*read_store(store)) == pairs(ids, rows)

    names = [f"t:{id}".encode() for id in ids]
    with redis.Redis("127.0.0.1", serve(store).port) as client:
        assert client.mget(names) == [row.tobytes() for row in rows]
        assert sorted(client.scan_iter(count=100)) == sorted(names)

    out, *flags = export.split()
    command("export", store, "t", tmp_path / out, *flags)
    assert pairs(*read(tmp_path / out)) == pairs(ids, rows)
    if read is not read_store:
        command("import", tmp_path / "again", "t", tmp_path / out)
        assert pairs(*read_store(tmp_path / "again")) == pairs(ids, rows)


def test_a_uint64_table_replaces_an_int64_one_and_gives_unsigned_ids(tmp_path, serve):
    ids, rows, store = np.uint64([7, 2**64 - 1]), np.eye(2, dtype=np.float32), tmp_path / "store"
    unsigned_npz(tmp_path / "v.npz", ids, rows)
    command("import", store, "t", tmp_path / "v.npz", "--key-type", "int64")
    assert read_store(store)[0].tolist() == [-1, 7]
    command("import", store, "t", tmp_path / "v.npz", "--replace")
    command("export", store, "t", tmp_path / "folder", "--format", "tfra")
    command("import", tmp_path / "again", "t", tmp_path / "folder")
    with embtier.connect(port=serve(store).port) as remote, embtier.open(tmp_path / "again") as own:
        for table in remote["t"], own["t"], own.create_table("copy", source=own["t"]):
            assert table.key_type == "uint64"
            assert table.export()[0].tolist() == ids.tolist()
            assert table.topk([0, 1], 1)[0].tolist() == [2**64 - 1]
            assert table.lookup(ids).tolist() == rows.tolist()


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_NONNUMERIC])
@pytest.mark.parametrize("odd", ["\t,,|7.", ",0;;2|2", "a\t7", "a;7", "\t|", "\nb\n-\t"])
@pytest.mark.parametrize("plain", [0, 1, 8])
def test_another_separator_inside_an_id_does_not_split_the_file(tmp_path, plain, odd, quoting):
    ids = [*(f"a{i}" for i in range(plain)), odd, "z"]
    rows = np.float32(np.random.default_rng(0).normal(size=(len(ids), DIM)))
    pd.DataFrame(np.float64(rows), pd.Index(ids, name="id"), ["v0", "v1", "v2"]).to_csv(
        tmp_path / "v.csv", quoting=quoting
    )
    command("import", tmp_path / "store", "t", tmp_path / "v.csv")
    assert pairs(*read_store(tmp_path / "store")) == pairs(ids, rows)
