"""embtier export, read back by NumPy, safetensors and embtier import."""

import json
import os
import resource
import shutil
import stat

import numpy as np
import pytest
import safetensors.numpy
from test_formats_tools import assert_same, attempt, read, refused, rows_of, run

import embtier

RANDOM = np.random.default_rng(2)
KEYS = RANDOM.integers(-(2**63), 2**63, 20000)

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def train(keys=KEYS[:500], dtype="float32", **options):
    """The dim is odd, so that narrow rows have padding."""
    with embtier.open("s") as store:
        table = store.create_table("t", dim=5, dtype=dtype, **options)
        rows = RANDOM.normal(size=(len(keys), 5)) * 100
        table.upsert(keys, rows.astype(dtype if dtype in ("int32", "int64", "float64") else "f4"))
        for step in range(3 if dtype in ("float32", "float16", "bfloat16") else 0):
            table.apply(keys[step::2], RANDOM.normal(size=(len(keys[step::2]), 5)).astype("f4"))
    return read("s")


@pytest.mark.parametrize("file", ["out.npy", "out.safetensors"])
@pytest.mark.parametrize(
    "dtype", ["float32", "float16", "bfloat16", "int8", "int32", "int64", "float64"]
)
def test_a_file_imports_back_as_the_same_table(file, dtype):
    options = {}
    if dtype in ("float32", "float16", "bfloat16"):
        options = {
            "optimizer": embtier.AdamW(lr=0.1 / 3, weight_decay=0, amsgrad=True),
            "initializer": embtier.Uniform(0, 2),
            "seed": 2**64 - 1,
            "max_batch": 64,
            "admit_after": 2,
            "max_rows": 10**9,
            "expire_after": 1000,
        }
    table = train(KEYS, dtype, **options)
    run("export", "s", "t", file)
    assert run("import", "back", "t", file)["notes"] == ""
    back = read("back")
    assert back.options == table.options
    assert_same((back.keys, back.state), table.keys, table.state)


def test_an_empty_table_imports_back():
    table = train(KEYS[:0], optimizer=embtier.Adam())
    for name in "npy", "safetensors", "tfra", "dynamicemb":
        run("export", "s", "t", name, "--format", name)
        run("import", "back", "t", name, "--replace", "--force")
        assert read("back").options == table.options


def test_numpy_and_safetensors_read_the_export():
    table = train(optimizer=embtier.Adam())
    run("export", "s", "t", "out.npy")
    run("export", "s", "t", "out")
    names = {"rows": "weights", "slots": "slots", "counts": "count", "timestamps": "timestamp"}
    for arrays in np.load("out.npy", mmap_mode="r"), safetensors.numpy.load_file("out"):
        order = np.argsort(arrays["keys"])
        np.testing.assert_array_equal(arrays["keys"][order], table.keys)
        for name, field in names.items():
            np.testing.assert_array_equal(arrays[name][order], table.state[field])
    run("export", "s", "t", "out.npy", "--no-state")
    assert np.load("out.npy").dtype.names == ("keys", "rows")


def test_narrow_rows_are_rounded_as_documented():
    table = train(KEYS, optimizer=embtier.Adagrad())
    rows = table.state["weights"]
    run("export", "s", "t", "out.npy", "--dtype", "float16")
    out = np.load("out.npy")
    assert_same((out["keys"], out["rows"]), table.keys, rows.astype(np.float16))
    assert_same((out["keys"], out["slots"]), table.keys, table.state["slots"])

    run("export", "s", "t", "out.safetensors", "--dtype", "int8")
    out = safetensors.numpy.load_file("out.safetensors")
    assert set(out) == {"keys", "rows", "scale", "bias"}
    bias = rows.min(axis=1, keepdims=True)
    scale = (rows.max(axis=1, keepdims=True) - bias) / np.float32(255)
    levels = np.rint((rows - bias) / scale).astype(np.uint8)
    assert_same((out["keys"], out["rows"]), table.keys, levels)
    run("import", "wide", "t", "out.safetensors", "--dtype", "float32")
    assert_same(rows_of("wide"), table.keys, levels * scale + bias)

    run("export", "s", "t", "serving", "--format", "embtier", "--dtype", "int8")
    assert_same(rows_of("serving"), table.keys, levels * scale + bias)
    assert read("serving").state["slots"].size == 0
    assert read("serving").options["seed"] == table.options["seed"]
    refused("exists", "export", "s", "t", "serving", "--format", "embtier")
    run("export", "s", "t", "copy", "--format", "embtier")
    assert_same((read("copy").keys, read("copy").state), table.keys, table.state)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_dense_matrix_has_key_i_in_row_i(dtype):
    train(RANDOM.permutation(20000)[:19000], dtype)
    with embtier.open("s", readonly=True) as store:
        expected = store["t"].lookup(np.arange(20010)).astype(dtype)
        count = store["t"].export()[0][-1] + 1
    assert "initial values" in run("export", "s", "t", "out.npy", "--dense")["notes"]
    assert np.load("out.npy").tobytes() == expected[:count].tobytes()
    run("export", "s", "t", "out", "--rows", 20010)
    assert safetensors.numpy.load_file("out")["rows"].tobytes() == expected.tobytes()
    refused("no row number", "export", "s", "t", "out.npy", "--rows", 100)


def raw(keys_path, rows_path, dtype="f4"):
    keys = np.fromfile(keys_path, np.int64)
    return keys, np.fromfile(rows_path, dtype).reshape(len(keys), -1)


def test_folders_are_laid_out_as_their_owners_read_them():
    table = train(dtype="float16", optimizer=embtier.Adam(lr=0.25))
    rows, slots = table.state["weights"], table.state["slots"]
    assert "left out" in run("export", "s", "t", "h", "--format", "hugectr")["notes"]
    assert_same(raw("h/key", "h/emb_vector"), table.keys, rows)
    run("import", "back", "t", "h")
    assert_same(rows_of("back"), table.keys, rows)
    os.truncate("h/emb_vector", 500 * 4 * 4)
    refused("cut short", "import", "new", "t", "h")

    run("export", "s", "t", "d", "--format", "dynamicemb", "--name", "item")
    path = "d/item_emb_{}.rank_0.world_size_1".format
    assert_same(raw(path("keys"), path("values")), table.keys, rows)
    assert_same(raw(path("keys"), path("opt_values")), table.keys, slots)
    # DynamicEmb subtracts each score from the present time, so the newest rows must have 0.
    ages = 3 - table.state["timestamp"][:, None]
    assert ages.min() == 0 < ages.max()
    assert_same(raw(path("keys"), path("scores"), "u8"), table.keys, ages)
    with open("d/item_opt_args.json") as file:
        meta = json.load(file)
    wanted = {"opt_type": "adam", "lr": 0.25, "iters": 3, "beta1": 0.9, "beta2": 0.999}
    assert meta["evict_strategy"] == "EvictStrategy.KLru"
    assert meta.items() >= (wanted | {"eps": 1e-8, "weight_decay": 0, "embedding_dim": 5}).items()

    run("export", "s", "t", "f", "--format", "tfra", "--name", "a/b", "--slot-prefix", "a/b/Adam")
    path = "f/a_b_Adam_v_mht_1of1_rank0_size1-{}".format
    assert_same(raw(path("keys"), path("values")), table.keys, slots[:, 5:])

    run("export", "s", "t", "half", "--format", "tfra", "--dtype", "float16")
    path = "half/t_mht_1of1_rank0_size1-{}".format
    assert_same(raw(path("keys"), path("values"), "f2"), table.keys, rows.astype("f2"))
    run("import", "back", "t", "half", "--replace")
    assert_same(rows_of("back"), table.keys, rows)


@pytest.mark.parametrize(
    "name, optimizer",
    [
        ("tfra", embtier.AdamW(amsgrad=True)),
        ("tfra", embtier.Ftrl(l1_regularization_strength=0.5)),
        ("tfra", embtier.RMSprop(lr=0.25, momentum=0.5, centered=True)),
        ("tfra", embtier.SGD(lr=0.5, momentum=0.5)),
        ("dynamicemb", embtier.RowWiseAdagrad()),
        ("dynamicemb", embtier.SGD(lr=0.5)),
        ("dynamicemb", embtier.Ftrl(l2_regularization_strength=0.5)),
    ],
)
def test_a_folder_imports_back_with_its_slots_and_step(name, optimizer):
    table = train(optimizer=optimizer)
    for _ in range(2):
        run("export", "s", "t", "out", "--format", name)
    assert run("import", "back", "t", "out")["notes"] == ""
    back = read("back")
    assert back.options == table.options
    for field in "weights", "slots":
        assert_same((back.keys, back.state[field]), table.keys, table.state[field])


def test_a_step_is_not_taken_from_an_export_that_tfra_saved_over():
    table = train(optimizer=embtier.Adam(lr=0.5))
    run("export", "s", "t", "d", "--format", "tfra")
    rows = "d/t_mht_1of1_rank0_size1-values"
    (np.fromfile(rows, "f4") + 1).tofile(rows)
    refused("saved again since their export at step 3", "import", "back", "t", "d")
    run("import", "back", "t", "d", "--step", 90)
    assert read("back").options == table.options | {"step": 90}
    run("import", "weights", "t", "d", "--no-state")


@pytest.mark.parametrize("name", ["tfra", "hugectr", "dynamicemb"])
def test_an_export_that_stops_among_its_renames_leaves_no_mix_that_loads(name):
    """A folder in a file's place stops the renames there, as a crash would."""
    old = train(optimizer=embtier.Adam())
    run("export", "s", "t", "old", "--format", name)
    shutil.rmtree("s")
    new = train(KEYS[500:1000], optimizer=embtier.Adam())
    for file in os.listdir("old"):
        shutil.copytree("old", "d")
        os.remove(f"d/{file}")
        os.mkdir(f"d/{file}")
        assert attempt(["export", "s", "t", "d", "--format", name]).returncode == 1
        os.rmdir(f"d/{file}")
        shutil.copy(f"old/{file}", "d")
        if attempt(["import", "back", "t", "d", "--replace"]).returncode == 0:
            assert_same(rows_of("back"), old.keys, old.state["weights"])
        run("export", "s", "t", "d", "--format", name)
        run("import", "back", "t", "d", "--replace")
        assert_same(rows_of("back"), new.keys, new.state["weights"])
        shutil.rmtree("d")


def test_an_export_beside_the_writer_is_the_last_commit():
    table = train()
    with embtier.open("s", dram="1MiB") as store:
        store["t"].upsert(KEYS, np.zeros((len(KEYS), 5), np.float32))
        run("export", "s", "t", "out.npy")
    out = np.load("out.npy")
    assert_same((out["keys"], out["rows"]), table.keys, table.state["weights"])


def test_a_failed_export_spoils_nothing():
    train(KEYS, optimizer=embtier.Adagrad())

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**17, 2**17))

    for name in "npy", "safetensors", "parquet", "tfra", "hugectr", "dynamicemb":
        run("export", "s", "t", name, "--format", name)
        for path in name, "new/path":
            refused("too large", "export", "s", "t", path, "--format", name, preexec_fn=limit)
    refused("too large", "export", "s", "t", "new", "--format", "embtier", preexec_fn=limit)
    refused(
        "'t_accumulator' from another save",
        "export",
        "s",
        "t",
        "tfra",
        "--format=tfra",
        "--no-state",
    )
    refused("no table 'u'", "export", "s", "u", "npy")
    refused("absent", "export", "absent", "t", "npy")
    refused("no row number", "export", "s", "t", "npy", "--dense")
    refused("or give --format", "export", "s", "t", "out.vec", status=2)
    os.mkfifo("pipe")
    refused("not a regular file", "export", "s", "t", "pipe")

    with embtier.open("s") as store:
        store["t"].upsert([77], np.full((1, 5), 1e6, np.float32))
    refused("key 77", "export", "s", "t", "npy", "--dtype", "float16")


def test_a_replaced_file_keeps_its_link_and_mode():
    train()
    with open("old.npy", "w") as file:
        os.chmod(file.name, 0o600)
    os.symlink("old.npy", "link.npy")
    run("export", "s", "t", "link.npy")
    assert os.path.islink("link.npy") and len(np.load("old.npy")) == 500
    assert stat.S_IMODE(os.stat("old.npy").st_mode) == 0o600


def test_a_target_that_cannot_be_reached_is_not_said_to_exist():
    train()
    os.symlink("loop", "loop")
    refused("symbolic links", "export", "s", "t", "loop/new", "--format", "embtier")
