"""Measures an attached n-gram table that is larger than RAM, read by the n-grams of real text.

It generates the table and the row numbers in --dir, and keeps both for the next run.
  read    times embtier, mmap and pread in turns, from C
  train   times the attach, then trains, and prints the peak resident size
"""

import argparse
import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from markdown_table import text_of

import embtier
from embtier._c import installed_file

DIM, HEADS, PROMPT = 160, 16, 4096
ROW_BYTES = 2 * DIM


def generate_table(path: Path, rows: int) -> None:
    """Write a bfloat16 matrix in which no two rows are alike."""
    entry = {"dtype": "BF16", "shape": [rows, DIM], "data_offsets": [0, rows * ROW_BYTES]}
    header = json.dumps({"ngram_embedding.weight": entry}).encode().ljust(120)
    values = np.random.default_rng(0).normal(0, 0.02, (1 << 17, DIM)).astype(np.float32)
    block = (values.view(np.uint32) >> 16).astype(np.uint16)
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for number, start in enumerate(range(0, rows, len(block))):
            block[:, :3] = 0x3C00 + (number >> np.array([0, 7, 14]) & 127)
            file.write(block[: rows - start].data)
            os.fdatasync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    partial.rename(path)


def tokenize(folder: Path, count: int) -> np.ndarray:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download("openai-community/gpt2", "tokenizer.json"))
    files = sorted(each for each in folder.rglob("*.rst*") if "translations" not in each.parts)
    tokens: list[int] = []
    # In their own order, neighbouring documents would repeat each other, and flatter any cache.
    for number in np.random.default_rng(0).permutation(len(files)):
        data = files[number].read_bytes()
        data = gzip.decompress(data) if files[number].suffix == ".gz" else data
        tokens += tokenizer.encode(" ".join(data.decode(errors="replace").split())).ids
        if len(tokens) >= count:
            return np.array(tokens[:count], np.uint64)
    sys.exit(f"{folder} has {len(tokens):,} tokens in .rst files; install linux-doc")


def ngram_rows(tokens: np.ndarray, rows: int) -> np.ndarray:
    """Hash each token's 2-gram and 3-gram to a row in each of eight heads, as Qwen's layer does."""
    factors = np.random.default_rng(0).integers(1 << 44, size=3, dtype=np.uint64) | np.uint64(1)
    bigrams = tokens * factors[0] ^ np.roll(tokens, 1) * factors[1]
    trigrams = bigrams ^ np.roll(tokens, 2) * factors[2]
    heads, size = [], rows // HEADS
    for head in range(HEADS):
        grams = bigrams if head < HEADS // 2 else trigrams
        heads.append(grams % np.uint64(size - head) + np.uint64(head * size))
    return np.stack(heads, 1).astype(np.int64)


def train(table_path: Path, keys_path: Path, options: argparse.Namespace) -> None:
    keys = np.memmap(keys_path, np.int64, "r").reshape(-1, options.batch * HEADS)
    with (
        tempfile.TemporaryDirectory(dir=options.dir) as folder,
        embtier.open(folder, dram=options.dram) as store,
    ):
        start = time.perf_counter()
        table = store.attach("ngrams", table_path, optimizer=embtier.RowWiseAdagrad())
        attach_ms = 1000 * (time.perf_counter() - start)
        start = time.perf_counter()
        for step in range(options.steps):
            batch = np.array(keys[step % len(keys)])
            table.apply(batch, table.lookup(batch) - 0.01)
        store.commit()
        seconds = time.perf_counter() - start
        changed = sum(len(keys) for keys, _ in table.scan(only_changed=True))
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
    figures = {
        "Attaching": f"{attach_ms:.0f} ms",
        f"{options.steps:,} steps of {options.batch:,} tokens": f"{seconds:.0f} s",
        "Rows changed": f"{changed / 1e6:.1f}M",
        "Peak resident size": f"{peak:,.0f} MiB",
    }
    print(text_of([list(figures), list(figures.values())]))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=["generate", "read", "train"])
    parser.add_argument("--dir", type=Path, default=Path())
    parser.add_argument("--rows", type=int, default=88_000_000, help="of 320 bytes each")
    parser.add_argument("--text", type=Path, default="/usr/share/doc/linux-doc/Documentation")
    parser.add_argument("--dram", default="256MiB", help="each side's cache")
    parser.add_argument("--warm", type=int, default=200_000, help="read: tokens that warm a cache")
    parser.add_argument("--rounds", type=int, default=9, help="read: prompts for each figure")
    parser.add_argument("--steps", type=int, default=1000, help="train: the number of steps")
    parser.add_argument("--batch", type=int, default=512, help="train: tokens in a step")
    options = parser.parse_args()

    table = options.dir / f"ngrams-{options.rows}.safetensors"
    keys = options.dir / f"ngrams-{options.rows}.keys"
    if not table.exists():
        generate_table(table, options.rows)
    if not keys.exists():
        ngram_rows(tokenize(options.text, 256 * PROMPT), options.rows).tofile(keys)
    if options.what == "train":
        train(table, keys, options)
    elif options.what == "read":
        flags = [f"--{name}={getattr(options, name)}" for name in ("dram", "warm", "rounds", "dir")]
        sys.exit(subprocess.call([installed_file("bin/attached_bench"), table, keys, *flags]))


if __name__ == "__main__":
    main()
