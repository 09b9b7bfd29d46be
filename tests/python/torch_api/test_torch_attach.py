"""store.attach and embtier attach, on files that safetensors, gguf and NumPy wrote.

PyTorch and the gguf package decode the expected rows.
"""

import json
import os
import re
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from test_formats_tools import refused, run

import embtier

# The environment of the oldest PyTorch has neither this package nor all the float8 types.
pytest.importorskip("gguf")
import gguf
from safetensors.torch import load_file, save_file

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with embtier.open("store", dram="4MiB") as store:
        yield store


def assert_reads(store, expected, path, tensor=None, **options):
    table = store.attach("t", path, tensor, **options)
    expected = torch.as_tensor(expected).float()
    keys = torch.randperm(len(expected))
    assert len(table) == len(expected)
    for _ in "cold", "cached":
        rows = torch.from_numpy(table.lookup(keys))
        assert torch.equal(rows.isnan(), expected[keys].isnan())
        finite = ~rows.isnan()
        assert torch.equal(rows.view(torch.int32)[finite], expected[keys].view(torch.int32)[finite])
    store.drop_table("t")


def assert_refuses(store, words, path, tensor=None, **options):
    with pytest.raises(embtier.Error, match=re.escape(words)):
        store.attach("t", path, tensor, **options)
    assert "t" not in store


def saved(tensors, path="m.safetensors"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    save_file({name: each.clone() for name, each in tensors.items()}, path)
    return path


def saved_model(tensors, folder="model", files=3):
    """Deal the tensors out over several files, and write their index."""
    names = [f"model-{i + 1:05}-of-{files:05}.safetensors" for i in range(files)]
    weight_map = {key: names[i % files] for i, key in enumerate(tensors)}
    for name in names:
        saved({key: tensors[key] for key in tensors if weight_map[key] == name}, f"{folder}/{name}")
    Path(folder, "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder


def every_value(dtype, dim=48):
    """Return a matrix with every bit pattern of an 8-bit or 16-bit type."""
    bits = torch.arange(3 << 8 * dtype.itemsize).to([torch.int8, torch.int16][dtype.itemsize - 1])
    return bits.view(dtype).reshape(-1, dim)


def scaled(weights, scales, block_rows, block_columns):
    rows, columns = torch.arange(len(weights)), torch.arange(weights.shape[1])
    return weights.float() * scales.float()[rows // block_rows][:, columns // block_columns]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, E4M3, E5M2])
def test_every_value_decodes_as_in_pytorch(store, dtype):
    weights = every_value(dtype)
    path = saved({"odd": torch.ones(3, dtype=torch.uint8), "w": weights})
    if dtype.itemsize == 1:
        assert_refuses(store, 'set the scales to "none" if it was saved unscaled', path)
    assert_reads(store, weights, path, scales="none" if dtype.itemsize == 1 else None)


@pytest.mark.parametrize(
    ("name", "dtype", "shape", "block"),
    [
        ("e.weight_scale", torch.bfloat16, (1,), (300, 160)),
        ("e.weight_scale", torch.float32, (), (300, 160)),
        ("e.weight_scale", torch.float32, (300, 1), (1, 160)),
        ("e.weight_scale", torch.float16, (300,), (1, 160)),
        ("e.weight_scale_inv", torch.float32, (3, 2), (128, 128)),
        ("e.weight_scale_inv", torch.float32, (10, 5), (32, 32)),
        ("e.scale", torch.float8_e8m0fnu, (300, 5), (1, 32)),
    ],
)
def test_float8_scales_are_found(store, name, dtype, shape, block):
    weights, scales = torch.randn(300, 160).to(E4M3), (torch.rand(shape) + 0.1).to(dtype)
    expected = scaled(weights, scales.reshape(-(-300 // block[0]), -1), *block)
    assert_reads(store, expected, saved({"e.weight": weights, name: scales}))
    if dtype == torch.float8_e8m0fnu:
        assert_reads(store, expected, saved({"e.weight": weights, name: scales.view(torch.uint8)}))


def test_doubtful_scales_are_refused_until_the_user_settles_them(store):
    weights, scales = torch.randn(30, 160).to(E5M2), torch.rand(30, 2)
    path = saved({"e.weight": weights, "e.weight_scale": scales})
    assert_refuses(store, "does not settle the block", path)
    assert_refuses(store, "where 30 rows need 30 x 5", path, block=(1, 32))
    assert_reads(store, scaled(weights, scales, 1, 80), path, block=(1, 80))
    config = {"quantization_config": {"weight_block_size": [1, 128]}}
    Path("config.json").write_text(json.dumps(config))
    assert_reads(store, scaled(weights, scales, 1, 128), path)

    scales = torch.rand(30, 1)
    for name in "e.factor", "row_scales", "e.scale_weight", "s":
        path = saved({"e.weight": weights, name: scales})
        assert_refuses(store, "no scales under a usual name", path, "e")
        assert_reads(store, weights.float() * scales, path, "e", scales=name)
        assert_reads(store, weights, path, "e", scales="none")
    tensors = {"e.weight": weights, "e.weight_scale": scales}
    assert_refuses(store, "could be the scales", saved(tensors | {"e.scale": scales}))
    assert_refuses(store, "e.weight_scale_2", saved(tensors | {"e.weight_scale_2": torch.ones(1)}))
    assert_refuses(store, "only float8", saved(tensors | {"e.weight": weights.bfloat16()}))

    model = saved_model(tensors, files=2)
    assert_reads(store, weights.float() * scales, model, "e.weight")
    assert_refuses(store, "other files", f"{model}/model-00001-of-00002.safetensors")
    model = saved_model({"e.weight": weights, "table_scales": scales}, "far", files=2)
    assert_refuses(store, "no scales under a usual name", model, "e.weight")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_wider_rows_beside_scales_are_refused(store, dtype):
    weights, scales = torch.randn(30, 8).to(dtype), torch.rand(30)
    parts = {"e.shard_0.weight": weights[:20], "e.shard_1.weight": weights[20:]}
    for name in "e.scale", "e.scales", "e.weight_scale", "e.scale_weight", "e.weight.scale":
        for tensors in {"e.weight": weights}, parts:
            path = saved(tensors | {name: scales})
            assert_refuses(store, f"scales such as '{name}'", path, "e.weight")
            assert_reads(store, weights, path, "e.weight", scales="none")
    others = {"e.norm.scale": scales, "e2.scale": scales, "e.bias": scales}
    assert_reads(store, weights, saved({"e.weight": weights} | others), "e.weight")


@pytest.mark.parametrize("scales_for", [None, "the table", "each row", "each part's rows"])
def test_a_table_that_is_split_over_tensors_and_files(store, scales_for):
    stem, expected = "model.layers.1.ple.ngram_embedding", torch.randn(125, 32).to(E4M3).float()
    weights = expected.to(E4M3 if scales_for else torch.bfloat16)
    tensors = {f"{stem}.shard_{i}.weight": part for i, part in enumerate(weights.chunk(12))}
    scales = torch.rand(1) if scales_for == "the table" else torch.rand(125, 1)
    if scales_for == "each part's rows":
        tensors |= {f"{stem}.shard_{i}.weight_scale": s for i, s in enumerate(scales.chunk(12))}
    elif scales_for:
        tensors[f"{stem}.weight_scale"] = scales
    expected = expected * scales if scales_for else expected
    model = saved_model(tensors)
    for name in None, f"{stem}.weight", "ngram_embedding", f"{stem}.shard_*.weight":
        assert_reads(store, expected, model, name)
    assert_reads(store, expected, f"{model}/model.safetensors.index.json")
    assert_refuses(store, "is split", f"{model}/model-00001-of-00003.safetensors")

    os.remove(f"{model}/model.safetensors.index.json")
    assert_reads(store, expected, model)
    os.remove(f"{model}/model-00003-of-00003.safetensors")
    assert_refuses(store, "is split", model)
    lone = saved({f"{stem}.shard_1.weight": weights}, "lone-00002-of-00002.safetensors")
    assert_refuses(store, "is split", lone)
    del tensors[f"{stem}.shard_4.weight"]
    assert_refuses(store, "but not part 4", saved(tensors), "ngram_embedding")


def test_the_choice_of_a_tensor(store):
    small, tokens, large = torch.randn(4, 8), torch.randn(50, 8), torch.randn(90, 8)
    tensors = {"a.weight": small, "lm_head.weight": tokens + 1, "m.embed_tokens.weight": tokens}
    assert_reads(store, tokens, saved(tensors))
    path = saved(tensors | {"b.a.weight": large, "norm": small[0], "p0": small, "p1": tokens})
    assert_refuses(store, "as one of 'b.a.weight' (90 x 8), 'lm_head.weight' (50 x 8)", path)
    assert_refuses(store, "no tensor 'tokens'; its matrices are 'b.a.weight'", path, "tokens")
    assert_refuses(store, "2 matrices could be", path, "a")
    assert_refuses(store, "has 1 dimension", path, "norm")
    assert_reads(store, small, path, "a.weight")
    assert_reads(store, torch.cat([small, tokens]), path, "p*")
    assert_refuses(store, "attach each", saved({"p0": small, "p1": tokens.half()}), "p*")
    assert_refuses(store, "is U8", saved({"w": small.to(torch.uint8)}))
    assert_refuses(store, "is F8_E4M3FNUZ", saved({"w": small.to(torch.float8_e4m3fnuz)}))


def test_a_folder_of_the_hugging_face_cache(store):
    weights = torch.randn(20, 8)
    tensors = {"e.shard_0.weight": weights[:7], "e.shard_1.weight": weights[7:]}
    snapshot = Path(saved_model(tensors, "models--a--b/snapshots/0abc", files=2))
    for folder in "blobs", "refs":
        Path("models--a--b", folder).mkdir()
    Path("models--a--b/refs/main").write_text("0abc")
    for number, file in enumerate(sorted(snapshot.iterdir())):
        file.rename(f"models--a--b/blobs/{number}")
        file.symlink_to(f"../../blobs/{number}")
    for path in "models--a--b", snapshot, snapshot / "model.safetensors.index.json":
        assert_reads(store, weights, path)


def saved_gguf(path, tensors, alignment=None, **options):
    """Write (values, type) pairs by name, and return what the gguf package decodes them to."""
    writer, decoded = gguf.GGUFWriter(path, "llama", **options), {}
    if alignment:
        writer.add_custom_alignment(alignment)
    writer.add_token_list(["a", "", "b" * 1000])
    writer.add_array("nested", [[1, 2], [3]])
    for name, (values, kind) in tensors.items():
        data = gguf.quantize(values, kind := gguf.GGMLQuantizationType[kind])
        writer.add_tensor(name, data, raw_dtype=kind)
        decoded[name] = gguf.dequantize(data, kind).copy()
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return decoded


def test_gguf_decodes_as_in_its_own_package(store):
    values = torch.randn(201, 160).numpy()
    tensors = {kind: (values, kind) for kind in ("Q4_0", "Q5_1", "Q8_0", "F16", "BF16", "F32")}
    expected = saved_gguf("m.gguf", tensors, alignment=128)
    Path("split").mkdir()
    saved_gguf("split/m.gguf", tensors, split_max_tensors=2)
    for path in "m.gguf", "split", "split/m-00002-of-00003.gguf":
        for kind in expected.keys() - {"Q5_1"}:
            assert_reads(store, expected[kind], path, kind)
        assert_refuses(store, "is Q5_1, and embtier attaches only", path, "Q5_1")
    os.remove("split/m-00003-of-00003.gguf")
    assert_refuses(store, "m-00003-of-00003.gguf: cannot open it", "split", "Q4_0")
    os.rename("split/m-00001-of-00003.gguf", "lone.gguf")
    assert_refuses(store, "it is one of 3 files", "lone.gguf", "Q4_0")
    saved_gguf("big.gguf", {"w": (values, "F32")}, endianess=gguf.GGUFEndian.BIG)
    assert_refuses(store, "big-endian", "big.gguf")


def test_every_gguf_type_is_named(store):
    saved_gguf("m.gguf", {"the-table": (np.ones((1, 256), np.float32), "F32")})
    data = bytearray(Path("m.gguf").read_bytes())
    for kind in gguf.GGMLQuantizationType:
        data[data.index(b"the-table") + len("the-table") + 4 + 16] = kind.value
        Path("m.gguf").write_bytes(data)
        if kind.name not in ("F32", "F16", "BF16", "Q8_0", "Q4_0"):
            assert_refuses(store, f"is {kind.name},", "m.gguf")


def test_npy_and_files_that_cannot_be_attached(store):
    values = torch.randn(70, 5).numpy()
    for dtype in np.float16, np.float32:
        np.save("a.npy", values.astype(dtype))
        assert_reads(store, values.astype(dtype), "a.npy")
    for words, array in [
        ("Fortran order", np.asfortranarray(values)),
        ("big-endian", values.astype(">f4")),
        ("is F64", values.astype(np.float64)),
        ("is 0 x 5", values[:0]),
    ]:
        np.save("b.npy", array)
        assert_refuses(store, words, "b.npy")
    np.savez("c.npz", values)
    assert_refuses(store, "zip archive", "c.npz")
    assert_refuses(store, "No such file", "absent")
    assert_refuses(store, "holds both a.npy and b.npy", ".")
    os.mkfifo("pipe")
    assert_refuses(store, "not a regular file", "pipe")

    saved_gguf("m.gguf", {"w": (np.ones((4, 32), np.float32), "F32")})
    for path in "a.npy", "m.gguf", saved({"w": torch.ones(9, 9)}):
        whole = Path(path).read_bytes()
        for size in 0, 10, 40, len(whole) - 1:
            Path("cut").write_bytes(whole[:size])
            assert_refuses(store, "cut short", "cut")


def test_a_terabyte_attaches_without_being_read(store):
    rows = (1 << 40) // 320
    header = json.dumps(
        {"w": {"dtype": "BF16", "shape": [rows, 160], "data_offsets": [0, rows * 320]}}
    )
    last = torch.randn(160).bfloat16()
    with open("huge.safetensors", "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header.encode())
        file.seek((rows - 1) * 320, os.SEEK_CUR)
        file.write(last.view(torch.int16).numpy().tobytes())
    table = store.attach("t", "huge.safetensors")
    assert len(table) == rows
    assert torch.equal(torch.from_numpy(table.lookup(rows - 1)), last.float())
    os.remove("huge.safetensors")


@pytest.mark.parametrize("dim", [5, 160, 16384])
def test_lookups_into_bfloat16(store, dim):
    weights, keys = torch.randn(100, dim), torch.randint(100, (1 + 100_000 // dim,))
    table, wider = store.attach("t", saved({"w": weights})), torch.zeros(len(keys), dim + 3)
    table.lookup(keys[:2])  # The next call has both hits and misses.
    out = wider.bfloat16()[:, 1:-2]
    assert table.lookup(keys, out=out) is out
    wider[:, 1:-2] = weights[keys]
    assert torch.equal(out._base, wider.bfloat16())
    pooled = table.lookup_pooled(keys[:4], [0, 2, 4], out=torch.empty(2, dim).bfloat16())
    assert torch.equal(pooled, weights[keys[:4]].view(2, 2, dim).sum(1).bfloat16())


@pytest.mark.parametrize("optimizer", [embtier.RowWiseAdagrad(), embtier.Adam()])
def test_training_gives_the_bits_of_a_float32_copy(store, optimizer):
    weights = torch.randn(40_000, 64).bfloat16()
    path = saved({"w": weights})
    before = Path(path).read_bytes()
    table, copy = store.attach("t", path, None, optimizer), store.create_table("c", 64, optimizer)
    copy.upsert(everything := torch.arange(len(weights)), weights.float())
    batches = torch.randint(len(weights), (200, 128))
    for keys in batches:
        for each in table, copy:
            each.apply(keys, each.lookup(keys) * 1e-3)
    assert table.lookup(everything).tobytes() == copy.lookup(everything).tobytes()
    keys, rows = table.export(only_changed=True)
    assert keys.tolist() == batches.unique().tolist() and np.array_equal(rows, copy.lookup(keys))
    assert Path(path).read_bytes() == before


def test_another_checkpoint_does_not_pass_for_a_moved_one(store):
    weights = np.zeros((40_000, 64), np.float32)
    os.mkdir("a")
    np.save("a/m.npy", weights)
    store.attach("t", "a/m.npy").upsert([5], weights[:1] + 1)
    os.rename("a", "b")
    assert store.attach("t", "b/m.npy", exist_ok=True).attached["file"].endswith("b/m.npy")

    np.save("copy.npy", weights)
    weights[1234] = 2  # No sample has this row.
    np.save("b.npy", weights)
    with pytest.raises(embtier.ExistsError, match="may be another checkpoint"):
        store.attach("t", "b.npy", exist_ok=True)
    assert store.attach("t", "copy.npy", moved=True).lookup([5, 1234])[:, 0].tolist() == [1, 0]


@pytest.mark.parametrize("way", ["in place", "rename"])
def test_a_large_file_that_is_replaced_unseen_is_refused_until_it_is_called_moved(store, way):
    def save(path, value):
        weights[1234] = value  # No sample has this row.
        time.sleep(0.02)  # A file's times advance only every few milliseconds.
        np.save(path, weights)
        os.utime(path, (1000, 1000))

    weights = np.zeros((40_000, 64), np.float32)
    save("m.npy", 1)
    store.attach("t", "m.npy")
    store.close()
    save("m.npy" if way == "in place" else "new.npy", 2)
    if way == "rename":
        os.rename("new.npy", "m.npy")
    for readonly in False, True:
        reopened = embtier.open("store", "4MiB", readonly=readonly)
        with reopened, pytest.raises(embtier.CorruptError, match="may have been replaced.*'moved'"):
            reopened["t"].lookup(1234)
    with embtier.open("store", "4MiB", readonly=True, moved=True) as reader:
        assert reader["t"].lookup(1234)[0] == 2
        save("m.npy", 3)
        with pytest.raises(embtier.CorruptError, match="may have been replaced"):
            reader["t"].lookup(1235)
    run("attach", "store", "t", "m.npy", "--moved")
    with embtier.open("store", "4MiB", readonly=True) as reader:
        assert reader["t"].lookup(1234)[0] == 3


def test_an_overwrite_that_keeps_the_time_is_noticed_and_a_chmod_is_harmless(store):
    def save(value):
        np.save("a.npy", np.full((9, 4), value, np.float32))
        os.utime("a.npy", (1000, 1000))
        time.sleep(0.02)  # A file's times advance only every few milliseconds.

    save(1)
    table = store.attach("t", "a.npy")
    os.chmod("a.npy", 0o600)
    time.sleep(0.02)
    assert table.lookup(0)[0] == 1
    save(2)
    with pytest.raises(embtier.CorruptError, match="was replaced"):
        table.lookup(1)


def test_the_commands_attach_describe_export_and_follow_a_move(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    weights = torch.randn(500, 24).bfloat16()
    path = saved({"a.weight": weights, "b.weight": weights + 1})
    refused("'a.weight' (500 x 24), 'b.weight'", "attach", "s", "t", path)
    report = run("attach", "s", "t", path, "--tensor=a", "--optimizer=adagrad,lr=0.5")
    attached = {"file": str(tmp_path / path), "rows": 500, "encoding": "bfloat16"}
    assert report.items() >= attached.items()
    assert run("info", "s")["tables"][0]["attached"] == attached
    with embtier.open("s") as store:
        assert store["t"].attached == attached
        store["t"].apply([7, 499], np.ones((2, 24), np.float32))
    expected = weights.float()
    expected[[7, 499]] -= 0.5

    os.rename(path, "moved.safetensors")
    refused(path, "export", "s", "t", "out.safetensors", "--dense")
    run("attach", "s", "t", "moved.safetensors", "--tensor=a", "--moved")
    os.symlink("moved.safetensors", "link.safetensors")
    for target in "moved.safetensors", "link.safetensors":
        refused("would lose them", "export", "s", "t", target, "--dense")
    run("export", "s", "t", "out.safetensors", "--dense", "--dtype=bfloat16", "--tensor=a.weight")
    assert torch.equal(load_file("out.safetensors")["a.weight"], expected.bfloat16())
    assert run("export", "s", "t", "changed.safetensors", "--only-changed")["rows"] == 2
    changed = load_file("changed.safetensors")
    assert torch.equal(changed["rows"], expected[changed["keys"]])
    refused("come with keys", "attach", "s", "u", "changed.safetensors", "--tensor=rows")

    run("attach", "other", "t", "moved.safetensors", "--tensor=a", "--optimizer=adagrad,lr=0.5")
    run("import", "other", "t", "changed.safetensors", "--merge")
    with embtier.open("other") as store:
        assert torch.equal(torch.from_numpy(store["t"].lookup(np.arange(500))), expected)
