"""Times embtier import and export beside other programs' loaders, on files that it makes.

python bench/import_speed.py build/bin/embtier [DIR]
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet as pq
import safetensors.numpy
from gensim.models import KeyedVectors

ROUNDS, WORDS, SKUS, KEYS = 3, 50_000, 200_000, 2_000_000


def make_files(folder: Path) -> None:
    random = np.random.default_rng(0)
    vectors = KeyedVectors(300)
    rows = random.normal(0, 0.4, (WORDS, 300)).round(5)
    vectors.add_vectors([f"word{i}" for i in range(WORDS)], rows)
    vectors.save_word2vec_format(folder / "words.vec")
    vectors.save_word2vec_format(folder / "words.bin", binary=True)
    skus = pd.Index([f"sku-{i}" for i in range(SKUS)], name="id")
    frame = pd.DataFrame(random.standard_normal((SKUS, 64), np.float32), index=skus)
    frame.to_csv(folder / "skus.csv")
    lists = pd.DataFrame({"id": skus, "vector": list(frame.to_numpy())})
    lists.to_json(folder / "skus.jsonl", orient="records", lines=True)
    keys = random.integers(-(2**63), 2**63, KEYS)
    tensors = {"keys": keys, "rows": random.standard_normal((KEYS, 64), np.float32)}
    safetensors.numpy.save_file(tensors, folder / "table.safetensors")
    vectors = pyarrow.FixedSizeListArray.from_arrays(tensors["rows"].ravel(), 64)
    for name, ids in {"integers": keys, "strings": [f"sku-{i}" for i in range(KEYS)]}.items():
        table = pyarrow.table({"id": ids, "vector": vectors})
        pq.write_table(table, folder / f"{name}.parquet", use_dictionary=False)


def copy_parquet(source: Path, target: Path) -> None:
    """Decode the file with pyarrow, and write its arrays durably."""
    file = pq.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
    with target.open("wb") as out:
        with pyarrow.ipc.new_stream(out, file.schema_arrow) as stream:
            for batch in file.iter_batches(8192):
                stream.write(batch)
        out.flush()
        os.fsync(out.fileno())


def command(*words: object) -> Callable[[], object]:
    return partial(subprocess.run, list(map(str, words)), check=True, capture_output=True)


def seconds(work: Callable[[], object], out: Path) -> float:
    out.mkdir()
    start = time.perf_counter()
    work()
    elapsed = time.perf_counter() - start
    shutil.rmtree(out)
    return elapsed


def compare(program: str, folder: Path) -> None:
    make_files(folder)
    out, table = folder / "out", folder / "table.safetensors"
    command(program, "import", folder / "store", "t", table)()
    importer = partial(command, program, "import", out / "store", "t")
    load = KeyedVectors.load_word2vec_format
    copy = command("dd", f"if={table}", f"of={out}/copy", "bs=2M", "oflag=direct", "conv=fsync")
    export = command(program, "export", folder / "store", "t", out / "t.safetensors", "--no-state")
    text, binary = folder / "words.vec", folder / "words.bin"
    csv, jsonl = folder / "skus.csv", folder / "skus.jsonl"
    floats = dict.fromkeys(map(str, range(64)), "float32")
    typed = pyarrow.csv.ConvertOptions(column_types=floats)
    read_arrow = partial(pyarrow.csv.read_csv, csv, convert_options=typed)
    integers, strings = folder / "integers.parquet", folder / "strings.parquet"
    decode = partial(partial, copy_parquet, target=out / "copy")
    cases = [
        ("import text", importer(text), "gensim", partial(load, text)),
        ("import binary", importer(binary), "gensim", partial(load, binary, binary=True)),
        ("import CSV", importer(csv), "pandas", partial(pd.read_csv, csv, dtype=floats)),
        ("import CSV", importer(csv), "pyarrow", read_arrow),
        ("import JSON Lines", importer(jsonl), "pyarrow", partial(pyarrow.json.read_json, jsonl)),
        ("import Parquet", importer(integers), "pyarrow", decode(integers)),
        ("same, string ids", importer(strings), "pyarrow", decode(strings)),
        ("import safetensors", importer(table), "dd", copy),
        ("export safetensors", export, "dd", copy),
    ]
    for name, ours, peer, theirs in cases:
        pairs = [(seconds(ours, out), seconds(theirs, out)) for _ in range(ROUNDS)]
        our_s, their_s = (statistics.median(side) for side in zip(*pairs, strict=True))
        print(f"{name:20}{our_s:6.2f} s   {peer:8}{their_s:6.2f} s   {their_s / our_s:5.2f}x")


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    os.environ["EMBTIER_PYTHON"] = sys.executable
    with tempfile.TemporaryDirectory(dir=sys.argv[2] if sys.argv[2:] else ".") as scratch:
        compare(sys.argv[1], Path(scratch))
