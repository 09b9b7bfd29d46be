"""embtier import, against gensim, NumPy and safetensors, and files laid out as their owners do."""

import gzip
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from gensim.models import KeyedVectors
from test_formats_tools import PROGRAM, assert_same, files_in, read, refused, rows_of, run, write

import embtier

RANDOM = np.random.default_rng(1)
KEYS = RANDOM.integers(-(2**63), 2**63, 300)
ROWS = RANDOM.normal(size=(300, 6)).astype(np.float32)

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def keys_of(words):
    return np.array(list(words), object)


def imports_as(keys, rows, *arguments, **options):
    report = run("import", "s", "t", "--replace", "--force", *arguments, **options)
    assert_same(rows_of("s"), keys, rows)
    return report


def imports_as_gensim(path, *arguments, **gensim_options):
    vectors = KeyedVectors.load_word2vec_format(path, **gensim_options)
    words = [word for word in vectors.index_to_key if word is not None]
    return imports_as(keys_of(words), vectors[words], path, *arguments)


def test_real_vector_files_import_to_what_gensim_reads(data):
    glove, binary = data / "glove_76x50.txt", data / "word2vec_2747x10.bin"
    assert imports_as_gensim(glove, no_header=True)["format"] == "glove"
    assert imports_as_gensim(binary, binary=True)["format"] == "word2vec-binary"
    assert (
        imports_as_gensim(binary, "--format", "word2vec", "--dim", 10, binary=True)["rows"] == 2747
    )
    KeyedVectors.load_word2vec_format(binary, binary=True).save_word2vec_format("text.vec.gz")
    assert imports_as_gensim("text.vec.gz")["format"] == "word2vec-text"


def test_real_vector_files_are_refused_when_cut(data):
    for name in "glove_76x50.txt", "word2vec_2747x10.bin":
        whole = (data / name).read_bytes()
        for cut in 7, 12, 100, len(whole) // 2:
            refused("cut short", "import", "s", "t", write("cut", whole[:-cut]))
        refused("cut short", "import", "s", "t", write("cut", gzip.compress(whole)[:-4]))
        refused("but --dim is 9", "import", "s", "t", data / name, "--dim", 9)


def test_a_real_model_imports_bit_for_bit():
    from huggingface_hub import hf_hub_download

    try:
        path = hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
    except OSError:
        if os.environ.get("EMBTIER_DATA"):
            raise
        pytest.skip("the model cannot be downloaded")
    tensors = safetensors.numpy.load_file(path)
    matrix = tensors["embeddings.word_embeddings.weight"]
    assert matrix.shape == (30522, 384)
    imports_as(np.arange(len(matrix)), matrix, path)
    name = "embeddings.position_embeddings.weight"
    imports_as(np.arange(512), tensors[name], path, "--name", name)


def test_numbers_round_as_in_gensim():
    values = RANDOM.normal(size=4000) * 10.0 ** RANDOM.integers(-9, 9, 4000)
    spellings = ["%.3f", "%.6f", "%.9f", "%.13f", "%g", "%.17g", "%+.8E", "%.0f."]
    lines = [f"w{i} " + " ".join(s % x for s in spellings) for i, x in enumerate(values)]
    lines.append("odd -0 -0.0 .5 -.5 1e-45 007 nan -inf")
    path = write("v.txt", "\n".join(lines).encode() + b"\n")
    report = imports_as_gensim(path, no_header=True)
    assert report["nonfinite_rows"] == 1 and "NaN or infinity" in report["notes"]


@pytest.mark.parametrize(
    "content",
    [
        b"2 2\na 1 2 \n\xc3\xa9 3 4 \n",
        b"\xef\xbb\xbf2 2\r\na 1 2\r\n\r\n\xc3\xa9 3 4",
        b"\n  a\t1\t2\r\xc3\xa9   3.0  4e0\r\r",
        "a 1 2\né 3 4\n".encode("utf-16"),
        gzip.compress("a 1 2\né 3 4\n".encode()),
        b"2 2\na "
        + np.float32([1, 2]).tobytes()
        + b"\n\xc3\xa9 "
        + np.float32([3, 4]).tobytes()
        + b"\n",
    ],
    ids=range(6),
)
def test_word_vectors_as_people_save_them(content):
    expected = keys_of(["a", "é"]), np.float32([[1, 2], [3, 4]])
    imports_as(*expected, write("v", content))
    imports_as(*expected, "-", input=content)


def test_words_may_hold_spaces_and_look_like_numbers():
    words = ["1999", ". . .", "at name@domain.com", "nan", "a\u00a0b", "-0.5", ""]
    text = "".join(f"{word} {i} 0.5\n" for i, word in enumerate(words))
    rows = np.float32([[i, 0.5] for i in range(7)])
    report = imports_as(keys_of(words), rows, write("v", text.encode()))
    assert "spaces are in 3 of the words" in report["notes"]
    write("v", b"7 1 2\n-9 3 4\n")
    imports_as(np.array([7, -9]), np.float32([[1, 2], [3, 4]]), "v", "--integer-words")


def test_the_first_of_a_repeated_word_stays_as_in_gensim(caplog):
    caplog.set_level("ERROR")
    lines = [f"w{i % 20000} {i} 1\n" for i in [0, 20000, *range(1, 30000)]]
    path = write("v", f"{len(lines)} 2\n{''.join(lines)}".encode())
    assert imports_as_gensim(path)["duplicates"] == 10001


@pytest.mark.parametrize(
    "content, cause",
    [
        (b"", "it is empty"),
        (b"a 1 2\nb 3\n", "line 2: it has 1 number after 'b'"),
        (b"a 1 2\nb 3 4 5\n", "line 2: it has 3 numbers"),
        (b"a 1 2\n3 4\n", "line 2: it has 1 number"),
        (b"a 1 2\nb x 4\n", "line 2: it has 1 number after 'x'"),
        (b"a NA 2\nb 3 4\nc 5 6\n", "line 1: it has 1 number after 'NA'"),
        (b"0.5 1 2\n1.5 3 4\n", "for a bare matrix give --dense"),
        (b"a 0,1 0,2\n", "a point before decimals"),
        (b"My word vectors\na 1 2\n", "line 1: it ends in 'vectors'"),
        (b"3 2\na 1 2\nb 3 4\n", "cut short after 2 of 3"),
        (b"1 2\na 1 2\nb 3 4\n", "line 3: more follows"),
        (b"1 99999\na 1\n", "1 to 16,384"),
        (b"\xba\x16\x4f\x2f\x0c\0\0\0", "fastText model"),
        (b"\x80\x04\x95", "pickle"),
    ],
)
def test_bad_text_is_refused_with_its_cause(content, cause):
    refused(cause, "import", "new/s", "t", write("v", content))


@pytest.mark.parametrize("dtype", ["<f2", ">f2", "<f4", ">f4", "<f8", ">f8", "<i4", ">i8"])
@pytest.mark.parametrize("order", "CF")
def test_a_matrix_of_any_type_and_order_is_keyed_by_row(dtype, order):
    matrix = np.array(RANDOM.normal(size=(20000, 3)) * 100, dtype, order=order)
    np.save("m.npy", matrix)
    native = matrix.astype(np.float32 if "f" in dtype else dtype[1:])
    report = imports_as(np.arange(20000), native, "m.npy")
    assert report["dtype"] == np.dtype(dtype).name.replace("float64", "float32")
    imports_as(np.arange(20000), matrix.astype(np.float64), "m.npy", "--dtype", "float64")


def test_every_half_precision_value_is_widened_exactly():
    bits = np.arange(65536, dtype=np.uint16)
    halves = bits.view(np.float16)[~np.isnan(bits.view(np.float16))].reshape(-1, 2)
    np.save("m.npy", halves)
    imports_as(np.arange(len(halves)), halves.astype(np.float32), "m.npy", "--dtype", "float32")

    wide = (bits.astype(np.uint32) << 16).view(np.float32)
    bits, wide = bits[~np.isnan(wide)].reshape(-1, 2), wide[~np.isnan(wide)].reshape(-1, 2)
    entry = {"dtype": "BF16", "shape": bits.shape, "data_offsets": [0, bits.nbytes]}
    header = json.dumps({"w": entry}).encode()
    write("m", len(header).to_bytes(8, "little") + header + bits.tobytes())
    assert imports_as(np.arange(len(bits)), wide, "m")["dtype"] == "bfloat16"


def test_keys_come_with_the_rows_in_each_usual_way():
    np.save("rows.npy", ROWS)
    for keys in KEYS, KEYS.astype(">i4"), KEYS.astype(np.uint32), KEYS.view(np.uint64):
        np.save("keys.npy", keys)
        imports_as(
            keys if keys.itemsize == 8 else keys.astype(np.int64),
            ROWS,
            "rows.npy",
            "--keys",
            "keys.npy",
        )

    records = np.zeros(300, np.dtype([("tag", "U3"), ("id", "i8"), ("v", "f4", 6)], align=True))
    records["id"], records["v"] = KEYS, ROWS
    np.save("records.npy", records)
    np.savez("both.npz", keys=KEYS, rows=ROWS)
    with open("two.npy", "wb") as file:
        np.save(file, KEYS)
        np.save(file, ROWS)
    safetensors.numpy.save_file({"users": KEYS, "vectors": ROWS}, "both.safetensors")
    for path in "records.npy", "both.npz", "two.npy", "both.safetensors":
        imports_as(KEYS, ROWS, path)
    imports_as(np.arange(300), ROWS, "both.npz", "--dense")

    words = [f"word {i}" for i in range(300)]
    imports_as(keys_of(words), ROWS, "rows.npy", "--words", write("w", "\n".join(words).encode()))
    refused("2 words, for 300", "import", "n", "t", "rows.npy", "--words", write("w", b"a\nb\n"))


def test_arrays_that_are_unclear_or_damaged_are_refused():
    cases = {
        "choose one with --name: 'a', 'b'": {"a": ROWS, "b": ROWS},
        "299 keys for 300 rows": {"keys": KEYS[1:], "rows": ROWS},
        "not a list of integers": {"keys": ROWS[:, 0].copy(), "rows": ROWS},
        "may be the keys": {"users": KEYS, "ages": KEYS, "rows": ROWS},
        "3 dimensions": {"a": ROWS.reshape(100, 3, 6)},
        "its rows are int8": {"a": ROWS.astype(np.int8)},
        "name the --optimizer": {"rows": ROWS, "slots": ROWS},
    }
    for cause, tensors in cases.items():
        safetensors.numpy.save_file(tensors, "f")
        refused(cause, "import", "s", "t", "f")

    np.save("a.npy", ROWS)
    np.savez("a.npz", keys=KEYS, rows=ROWS)
    safetensors.numpy.save_file({"a": ROWS}, "a.safetensors")
    for path in "a.npy", "a.npz", "a.safetensors":
        refused("6 values, but --dim is 3", "import", "s", "t", path, "--dim", 3)
        refused("int64 or text does not apply", "import", "s", "t", path, "--key-type", "int32")
        for size in 7200, 40:
            os.truncate(path, size)
            refused("cut short", "import", "s", "t", path)


def test_hugectr():
    write("m/key", KEYS)
    write("m/emb_vector", ROWS)
    imports_as(KEYS, ROWS, "m", "--format", "hugectr", "--dim", 6)
    assert "a dim of 6" in imports_as(KEYS, ROWS, "m")["notes"]
    for dim in 3, 12:
        refused(f"where the dim is {dim}", "import", "s", "u", "m", "--dim", dim)
    write("m/emb_vector", ROWS[:-1])
    refused("cut short", "import", "s", "u", "m")
    write("m/key", KEYS.tobytes()[:-1])
    refused("cut short", "import", "s", "u", "m")
    os.remove("m/key")
    refused("m/key: cannot open it", "import", "s", "u", "m")


def write_collection(tables, key_type, computes_in_half=False):
    """Write tables, each its keys and rows by its number, as HugeCTR's embedding_dump does."""
    folder = "m/embedding_collection_0/"
    lists = [
        np.int32([len(tables), key_type == np.int64, computes_in_half, 0, 0, *tables]),
        np.uint64([len(keys) for keys, _ in tables.values()]),
        np.int32([rows.shape[1] for _, rows in tables.values()]),
    ]
    write(folder + "meta_data", b"".join(map(bytes, lists)))
    for number, (keys, rows) in tables.items():
        for kind, name, array in (1, "key", keys.astype(key_type)), (2, "weight", rows):
            header = np.int32([kind, number] + [0] * 30)
            write(f"{folder}{name}{number}", header.tobytes() + array.tobytes())
    return folder


def test_a_hugectr_embedding_collection():
    keys = np.arange(300) + 2**31
    write_collection({0: (keys, ROWS)}, np.uint32, computes_in_half=True)
    assert imports_as(keys, ROWS, "m")["notes"] == ""
    tables = {0: (KEYS, ROWS), 1: (KEYS[:9], ROWS[:9, :4]), 10: (KEYS[9:], -ROWS[9:])}
    folder = write_collection(tables, np.int64)
    refused("choose one with --name: '0', '1', '10'", "import", "s", "u", "m")
    run("import", "narrow", "t", "m", "--name", 1, "--format", "hugectr")
    assert_same(rows_of("narrow"), *tables[1])
    imports_as(*tables[10], folder + "weight10")

    os.truncate(folder + "key0", 128 + 8 * 150)
    os.truncate(folder + "weight0", 128 + 24 * 150)
    refused("cut short", "import", "s", "u", "m", "--name", 0)
    shutil.copy(folder + "key1", folder + "key10")
    refused("keys of table 10", "import", "s", "u", "m", "--name", 10)
    write_collection({0: (KEYS, ROWS)}, np.int64)
    refused("does not list table 1", "import", "s", "u", "m", "--name", 1)


def write_tfra(name, keys, rows, shards=2, ranks=2):
    for i in range(shards * ranks):
        start = f"d/{name}_mht_{i % shards + 1}of{shards}_rank{i // shards}_size{ranks}"
        write(start + "-keys", keys[i :: shards * ranks])
        write(start + "-values", rows[i :: shards * ranks])


def test_tfra_slots_are_joined_by_key_and_start_afresh_where_absent():
    order = RANDOM.permutation(300)[:280]
    write_tfra("t", KEYS, ROWS)
    write_tfra("t_Ftrl_accum", np.append(KEYS[order], 5), np.vstack([ROWS[order] ** 2, ROWS[:1]]))
    write_tfra("t_Ftrl_linear", KEYS[::-1], -ROWS[::-1], shards=3, ranks=1)
    write_tfra("t_other", KEYS, ROWS + 1)
    write_tfra("t_other_accumulator", KEYS, ROWS + 2)
    imports_as(KEYS, ROWS, "d", "--optimizer", "ftrl,initial_accumulator=0.5,l1=2", "--step", 9)

    sums = np.full_like(ROWS, 0.5)
    sums[order] = ROWS[order] ** 2
    table = read("s")
    assert_same((table.keys, table.state["slots"]), KEYS, np.hstack([sums, -ROWS]))
    assert table.options["step"] == 9 and table.options["optimizer"]["l1"] == 2
    assert len(run("info", "s")["tables"]) == 1

    for path in "d/t_other", "d/t_other_mht_2of2_rank0_size2-values":
        assert imports_as(KEYS, ROWS + 1, path)["optimizer"] == "adagrad"
    assert "state was left out" in imports_as(KEYS, ROWS, "d", "--optimizer", "adam")["notes"]
    refused("choose one with --name: 't', 't_other'", "import", "s", "u", "d")


def test_tfra_tables_and_slots_are_told_apart_and_none_is_lost_in_silence():
    keys, rows = np.arange(8), np.ones((8, 2), np.float32)
    for name in "t", "t_m", "t_v", "t_vhat", "t_linear", "t_linear_m", "t_linear_v", "u", "u_odd":
        write_tfra(name, keys, rows)
    assert run("import", "wide", "t_linear", "d")["optimizer"] == "adam"
    assert "u_odd" in run("import", "odd", "u", "d")["notes"]
    run("import", "s", "t", "d", "--optimizer", "adamw")
    options = read("s").options["optimizer"]
    assert (options["kind"], options["amsgrad"], options["eps"]) == ("adamw", True, 1e-7)
    dropped = run("import", "less", "t", "d", "--optimizer", "adam,amsgrad=0")
    assert "'vhat' is left out" in dropped["notes"]
    fresh = run("import", "more", "t_linear", "d", "--optimizer", "adam,amsgrad")
    assert "'vhat', so it starts afresh" in fresh["notes"]


def test_keys_are_never_passed_over_in_silence():
    keys, rows = np.array([100, 200, 300]), np.eye(3, dtype=np.float32)
    np.savez("floats.npz", user_ids=keys.astype(float), emb=rows)
    refused("'user_ids' may be the keys", "import", "s", "t", "floats.npz")
    np.savez("column.npz", user_ids=keys[:, None], emb=rows)
    imports_as(keys, rows, "column.npz")
    write("nodes.txt", b"2 1\n7 0.5\n8 1.5\n")
    assert "--integer-words" in run("import", "nodes", "t", "nodes.txt")["notes"]


def test_tfra_files_that_are_missing_or_mixed_are_refused():
    write_tfra("v", KEYS.astype(np.int32), ROWS.astype(np.float16))
    types = "--key-type", "int32", "--value-type", "float16"
    imports_as(KEYS.astype(np.int32), ROWS.astype(np.float16).astype(np.float32), "d", *types)
    refused("--key-type", "import", "s", "u", "d", "--dim", 6)
    write_tfra("v", KEYS, ROWS)
    write_tfra("v_Adam_m", KEYS, ROWS)
    refused("not those of one known optimizer", "import", "s", "u", "d")
    imports_as(KEYS, ROWS, "d", "--no-state")
    os.remove("d/v_mht_2of2_rank0_size2-keys")
    refused("2of2_rank0_size2-keys: cannot open", "import", "s", "u", "d")
    os.remove("d/v_mht_2of2_rank0_size2-values")
    refused("shard 2of2_rank0 of 'v' is missing", "import", "s", "u", "d")
    write_tfra("v", KEYS, ROWS, shards=1)
    refused("two saves", "import", "s", "u", "d")


@pytest.mark.parametrize("largest", [1000, 2**31])
def test_int32_keys_do_not_pass_for_half_as_many_int64_keys(largest):
    keys = np.random.default_rng(3).choice(largest, 300, replace=False)
    write_tfra("t", keys.astype(np.int32), ROWS, shards=1, ranks=1)
    refused("give --key-type int32", "import", "s", "t", "d")
    imports_as(keys, ROWS, "d", "--key-type", "int32")
    imports_as(keys.astype(np.int32).view(np.int64), ROWS.reshape(150, 12), "d", "--dim", 12)


def test_usual_int64_keys_are_not_taken_for_int32():
    ids = np.arange(300)
    for keys in ids, -ids, ids + 10**12, ids % 26 << 32 | ids + 99, KEYS, KEYS >> 24, KEYS[:2]:
        write_tfra("t", keys, ROWS[: len(keys)], shards=1, ranks=1)
        imports_as(keys, ROWS[: len(keys)], "d")


def write_dynamicemb(meta, rows, state):
    folder = "dump/model.embeddings/item_"
    write(folder + "opt_args.json", json.dumps(meta).encode())
    for item, array in {"keys": KEYS, "values": rows, "scores": KEYS, "opt_values": state}.items():
        for rank, part in enumerate([array[:0], array[:100], array[100:]]):
            write(f"{folder}emb_{item}.rank_{rank}.world_size_3", part)


def test_dynamicemb_brings_its_optimizer():
    state = np.hstack([ROWS * 2, ROWS**2])
    options = {"lr": 0.02, "beta1": 0.8, "beta2": 0.9, "eps": 1e-6, "weight_decay": 0.1}
    write_dynamicemb(options | {"opt_type": "adam", "iters": 41}, ROWS, state)
    imports_as(KEYS, ROWS, "dump")
    table = read("s")
    assert_same((table.keys, table.state["slots"]), KEYS, state)
    assert table.options["optimizer"] == options | {"kind": "adamw"}
    assert table.options["step"] == 41

    meta = {"opt_type": "exact_row_wise_adagrad", "lr": 1, "embedding_dtype": "float16"}
    half = ROWS.astype(np.float16)
    for width in 1, 4:
        write_dynamicemb(meta | {"embedding_dim": 6}, half, state[:, 6 : 6 + width])
        imports_as(KEYS, half.astype(np.float32), "dump/model.embeddings")
        table = read("s")
        assert_same((table.keys, table.state["slots"]), KEYS, state[:, 6:7])

    write_dynamicemb(meta, half, state)
    refused("rowwise_adagrad state of 100 keys", "import", "s", "u", "dump")
    write_dynamicemb(meta | {"dist_type": "continuous"}, half, state)
    refused("numbers its keys anew", "import", "s", "u", "dump")
    write_dynamicemb({"opt_type": "lamb"}, ROWS, state)
    refused("--no-state", "import", "s", "u", "dump")
    imports_as(KEYS, ROWS, "dump", "--no-state")


def test_dynamicemb_ftrl_trains_on_by_its_rule():
    linear, sums = ROWS * 2, ROWS**2 + 1
    meta = {"opt_type": "ftrl", "lr": 0.5, "learning_rate_power": -0.5, "ftrl_beta": 0.25}
    meta |= {"initial_accumulator_value": 0.0, "l1_reg": 0.125, "l2_reg": 3.0}
    write_dynamicemb(meta, ROWS, np.hstack([linear, sums]))
    imports_as(KEYS, ROWS, "dump")
    run("export", "s", "t", "out", "--format", "dynamicemb")
    assert json.loads(Path("out/t_opt_args.json").read_text()).items() >= meta.items()
    keys = np.fromfile("out/t_emb_keys.rank_0.world_size_1", np.int64)
    state = np.fromfile("out/t_emb_opt_values.rank_0.world_size_1", np.float32).reshape(-1, 12)
    assert_same((keys, state), KEYS, np.hstack([linear, sums]))

    # This is Algorithm 1 of McMahan et al. (2013), with a gradient of ones.
    linear += 1 - (np.sqrt(sums + 1) - np.sqrt(sums)) / 0.5 * ROWS
    rows = (np.clip(linear, -0.125, 0.125) - linear) / ((0.25 + np.sqrt(sums + 1)) / 0.5 + 3)
    with embtier.open("s") as store:
        store["t"].apply(KEYS, np.ones_like(ROWS))
        np.testing.assert_allclose(store["t"].lookup(KEYS), rows, atol=1e-6)

    write_dynamicemb(meta | {"learning_rate_power": -0.3}, ROWS, np.hstack([linear, sums]))
    refused("--no-state", "import", "s", "u", "dump")
    imports_as(KEYS, ROWS, "dump", "--no-state")


@pytest.mark.parametrize("name", ["*/*.json", "*/*opt_values*", "*"])
def test_a_file_or_folder_that_cannot_be_reached_is_not_taken_for_absent(name):
    write_dynamicemb({"opt_type": "adam"}, ROWS, np.hstack([ROWS, ROWS]))
    for path in list(Path("dump").glob(name)):
        path.rename(f"away-{path.name}")
        path.symlink_to(path.name)
    refused("symbolic links", "import", "s", "u", "dump")


def test_flags_choose_the_options_that_python_would():
    np.savez("f.npz", keys=KEYS, rows=ROWS)
    flags = "--optimizer Adam,amsgrad,eps=1e-6 --lr 0.5 --initializer uniform,low=-1 --seed 0"
    flags += " --dtype bfloat16 --max-batch 1M --admit-after 2"
    run("import", "s", "t", "f.npz", *flags.split())
    with embtier.open("s") as store:
        optimizer = embtier.Adam(lr=0.5, eps=1e-6, amsgrad=True)
        options = {"seed": 0, "dtype": "bfloat16", "max_batch": 10**6, "admit_after": 2}
        initializer = embtier.Uniform(-1, 0.05)
        table = store.create_table(
            "t", dim=6, optimizer=optimizer, initializer=initializer, exist_ok=True, **options
        )
        assert len(table) == 300
    for bad in "--optimizer=lion", "--optimizer=adam,rho=1", "--optimizer=sgd,lr", "--format=xls":
        refused(bad[2:8], "import", "n", "t", "f.npz", bad, status=2)
    refused("beta1", "import", "n", "t", "f.npz", "--optimizer=sgd,beta1=0.5")
    refused("int32", "import", "n", "t", "f.npz", "--dtype=int32")


def test_an_import_says_what_max_rows_pruned():
    np.savez("f.npz", keys=KEYS, rows=ROWS)
    with embtier.open("s") as store:
        store.create_table("t", dim=6, max_rows=100)
    result = run("import", "s", "t", "f.npz")
    assert (result["table_rows"], result["duplicates"]) == (90, 0)
    assert "210 rows were pruned" in result["notes"]
    assert run("info", "s")["tables"][0]["max_rows"] == 100


def test_a_store_that_exists_keeps_what_it_has():
    with embtier.open("s") as store:
        store.create_table("t", dim=6, optimizer=embtier.Adagrad(lr=0.25))
        store.create_table("other", dim=1).upsert([1], [[2.0]])
        store.commit(b"position")
        refused("writer", "import", "s", "t", write("v", b"a 1\n"))
    refused("has a dim of 6", "import", "s", "t", "v")

    np.savez("f.npz", keys=KEYS[:200], rows=ROWS[:200] + 1)
    refused("keeps its options", "import", "s", "t", "f.npz", "--lr", 1)
    assert run("import", "s", "t", "f.npz")["optimizer"] == "adagrad"
    refused("--replace", "import", "s", "t", "f.npz")
    np.savez("f.npz", keys=np.append(KEYS[100], KEYS[100:]), rows=ROWS[99:])
    report = run("import", "s", "t", "f.npz", "--merge")
    assert (report["rows"], report["duplicates"], report["table_rows"]) == (200, 1, 300)
    assert_same(rows_of("s"), KEYS, np.vstack([ROWS[:100] + 1, ROWS[100:]]))
    with embtier.open("s", readonly=True) as store:
        assert store.meta == b"position" and store["other"].lookup([1]).tolist() == [[2.0]]
        assert store.stats()["tables"] == 2


def test_an_empty_folder_becomes_the_store_and_any_other_is_left_alone():
    os.mkdir("s")
    inode = os.stat("s").st_ino
    refused("line 2", "import", "s", "t", write("v", b"a 1 2\nb\n"))
    imports_as(keys_of("a"), np.float32([[1, 2]]), write("v", b"a 1 2\n"))
    assert os.stat("s").st_ino == inode
    run("import", "new/folders/s", "t", "v")
    refused("new", "import", "new", "t", "v")


def big_vectors(count):
    """More than an import caches, so that rows reach the disk before the end."""
    row = np.ones(4096, np.float32).tobytes()
    return b"%d 4096\n" % count + b"".join(b"%d " % i + row for i in range(5000))


def test_a_late_failure_or_a_full_disk_leaves_the_store_as_it_was():
    run("import", "s", "t", write("small", b"a 1 2\n"))

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**17, 2**17))

    for store in "s", "new":
        arguments = "import", store, "t", "-", "--replace"
        refused("cut short after 5,000", *arguments, input=big_vectors(5001))
        refused("too large", *arguments, input=big_vectors(5000), preexec_fn=limit)


@pytest.mark.parametrize("store", ["s", "new"])
def test_ctrl_c_leaves_the_store_as_it_was(store):
    run("import", "s", "t", write("small", b"a 1 2\n"))
    before = files_in(".")
    command = [PROGRAM, "import", store, "t", "-", "--replace"]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as process:
        process.stdin.write(big_vectors(5001))
        process.stdin.flush()
        process.send_signal(signal.SIGINT)
        assert process.wait() == -signal.SIGINT
    # The next writer removes what was never committed, as after a crash.
    embtier.open("s").abandon()
    assert files_in(".") == before


def test_memory_does_not_follow_the_size_of_the_table():
    np.lib.format.open_memmap("m.npy", "w+", np.float32, (100_000, 1024))
    # A process of this one's own would start with this one's peak.
    measure = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True);"
    measure += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    for command in "import", "export":
        output = subprocess.check_output(
            [sys.executable, "-c", measure, PROGRAM, command, "s", "t", "m.npy"]
        )
        assert b"100,000 rows" in output and int(output.split()[-1]) < 160 * 1024
    os.remove("m.npy")
    shutil.rmtree("s")


def test_the_widest_rows_go_out_and_in():
    rows = RANDOM.normal(size=(20, 16384)).astype(np.float16)
    np.save("m.npy", np.asfortranarray(rows.astype(">f8")))
    run("import", "wide", "t", "m.npy", "--optimizer", "adam,amsgrad")
    for name in "tfra", "npy":
        run("export", "wide", "t", name, "--format", name, *["--dtype=float16"] * (name == "npy"))
        assert imports_as(np.arange(20), rows.astype(np.float32), name)["slots"]
