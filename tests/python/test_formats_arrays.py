"""embtier import of arrays that are sharded, compressed, or keyed by strings."""

import json
import os
import shutil

import numpy as np
import safetensors.numpy
from huggingface_hub import split_state_dict_into_shards_factory
from test_formats import KEYS, ROWS, imports_as, in_tmp_path, write  # noqa: F401
from test_formats_tools import refused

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
    index = "m/model.safetensors.index.json", "--format=safetensors"
    assert len(set(files.values())) == 3
    imports_as(numbers, ROWS, *index)
    imports_as(numbers, ROWS + 2, *index, "--name", "head")

    shutil.copy(files["head"], files[TOKENS])
    refused("which lacks it", "import", "s", "u", *index)
    os.remove(files[TOKENS])
    refused("00002-of-00003.safetensors: cannot open it", "import", "s", "u", *index)
    for text in b'{"weight_map": {"a": 1}}', b'{"weight_map": {', b"{}":
        write(index[0], text)
        refused(index[0], "import", "s", "u", *index)
