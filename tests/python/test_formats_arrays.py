"""embtier import of arrays that are sharded, compressed, or keyed by strings."""

import io
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub import split_state_dict_into_shards_factory
from test_formats import KEYS, RANDOM, ROWS, imports_as, keys_of
from test_formats_tools import refused, write

pytestmark = pytest.mark.usefixtures("in_tmp_path")

TOKENS = "model.embed_tokens.weight"


def save_model(tensors):
    """Shard a model as Hugging Face does, and return the file of each tensor."""
    split = split_state_dict_into_shards_factory(
        tensors,
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=ROWS.nbytes + 100,
    )
    write("m/config.json", b"{}")
    for file, names in split.filename_to_tensors.items():
        safetensors.numpy.save_file({name: tensors[name] for name in names}, f"m/{file}")
    index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
    write("m/model.safetensors.index.json", json.dumps(index).encode())
    return {name: f"m/{file}" for name, file in split.tensor_to_filename.items()}


def test_a_sharded_model():
    tensors = {"layer.weight": ROWS + 1, "norm.weight": ROWS[0], TOKENS: ROWS, "head": ROWS + 2}
    files, numbers = save_model(tensors), np.arange(len(ROWS))
    index = "m/model.safetensors.index.json"
    assert len(set(files.values())) == 3
    write("m/2_Dense/model.safetensors", safetensors.numpy.save({TOKENS: -ROWS}))
    for paths in [index], ["m"], sorted(set(files.values())):
        imports_as(numbers, ROWS, *paths)
        imports_as(numbers, ROWS + 2, *paths, "--name", "head")

    shutil.copy(files["head"], files[TOKENS])
    refused("which lacks it", "import", "s", "u", index)
    os.remove(files[TOKENS])
    refused("00002-of-00003.safetensors: cannot open it", "import", "s", "u", index)
    for text in b'{"weight_map": {"a": 1}}', b'{"weight_map": {', b"{}":
        write(index, text)
        refused(index, "import", "s", "u", index)


def test_safetensors_parts_with_keys():
    for i, rows in enumerate([slice(100), slice(0), slice(100, None)]):
        part = safetensors.numpy.save({"ids": KEYS[rows], "vectors": ROWS[rows]})
        write(f"d/part-{i}-of-3.safetensors", part)
    imports_as(KEYS, ROWS, "d")
    os.remove("d/part-0-of-3.safetensors")
    refused("only 2 of the 3 parts", "import", "s", "u", "d")
    imports_as(KEYS[100:], ROWS[100:], *sorted(Path("d").iterdir()))


class Pipe(io.RawIOBase):
    """A file that cannot seek, so that a zip archive's checksums follow their members."""

    def __init__(self, file):
        self.write = file.write


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_npz_however_it_was_packed(save):
    keys = np.arange(30000) * 7
    rows = np.asfortranarray(RANDOM.normal(size=(30000, 5)).astype(np.float32))
    save("a.npz", ids=keys, vectors=rows, title="Items")
    with open("piped.npz", "wb") as file:
        save(Pipe(file), ids=keys, vectors=rows)
    for path in "a.npz", "piped.npz":
        imports_as(keys, rows, path)


def test_a_damaged_compressed_npz_is_refused():
    np.savez_compressed("a.npz", keys=KEYS, rows=ROWS)
    whole = Path("a.npz").read_bytes()
    for at in 100, 1000, 5000:
        flipped = whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :]
        refused("damaged", "import", "s", "t", write("a.npz", flipped))
        refused("cut short", "import", "s", "t", write("a.npz", whole[:at]))


def test_numpy_strings_are_text_ids():
    ids = ["7", "007", "", "a b", "\u6771\u4eac", "\U0001f600:1", "a\0b"]
    rows, strings = ROWS[:7], np.array(ids)
    np.save("rows.npy", rows)
    for keys in strings, strings.astype(">U9")[:, None], np.char.encode(strings):
        np.save("ids.npy", keys)
        assert imports_as(keys_of(ids), rows, "rows.npy", "--keys", "ids.npy")["key_type"] == "text"
    np.savez_compressed("both.npz", vocabulary=strings, vectors=rows)
    np.save("records.npy", np.array([*zip(rows, ids, strict=True)], [("v", "f4", 6), ("id", "U4")]))
    for path in "both.npz", "records.npy":
        imports_as(keys_of(ids), rows, path)

    for cause, keys in {"astype(str)": strings.astype(object), "row 0": ["\ud800"] * 7}.items():
        np.save("ids.npy", keys)
        refused(cause, "import", "n", "t", "rows.npy", "--keys", "ids.npy")
