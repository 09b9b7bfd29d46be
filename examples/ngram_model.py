"""Trains a language model whose n-gram table stays in its checkpoint, and then generates with it.

The model is a small Qwen4-Exp with random weights, which reads bytes. Each byte's 2-gram and 3-gram
are hashed to 16 rows of one large table.
"""

import argparse
import tempfile
from pathlib import Path

import torch
import transformers
from flags import parse_flags

import embtier
import embtier.torch

TEXT = b"Rows that training changes go to the store. The others stay in the files of the model. "


def save_random_model(folder: Path, rows_per_head: int) -> None:
    """Save a model as the large ones are shipped: in several files, with the table in parts."""
    config = transformers.Qwen4ExpTextConfig(
        vocab_size=256,
        eos_token_id=1,
        hidden_size=32,
        num_hidden_layers=2,
        layer_types=["linear_attention", "indexed_attention"],
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=16,
        linear_key_head_dim=8,
        linear_value_head_dim=8,
        linear_num_key_heads=2,
        linear_num_value_heads=2,
        num_experts=2,
        num_experts_per_tok=1,
        moe_intermediate_size=16,
        shared_expert_intermediate_size=16,
        hc_count=2,
        hc_lowrank=8,
        indexer_n_heads=1,
        indexer_kv_heads=1,
        indexer_head_dim=16,
        indexer_budget=64,
        indexer_compress_ratio=4,
        ple_layer_ids=[1],
        ple_embed_dim=256,
        ngram_vocab_size_base=rows_per_head,
        split_ngram_parts=16,
    )
    model = transformers.Qwen4ExpForCausalLM(config)
    model.save_pretrained(folder, max_shard_size=256 * rows_per_head)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows-per-head", type=int, default=100_000)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--dram", default="8MiB", help="the table's cache")
    options = parse_flags(parser)
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()

    with tempfile.TemporaryDirectory(dir=".") as scratch:
        checkpoint, merged = Path(scratch, "checkpoint"), Path(scratch, "merged")
        save_random_model(checkpoint, options.rows_per_head)
        with embtier.open(Path(scratch, "store"), dram=options.dram) as store:
            model = embtier.torch.from_pretrained(
                transformers.AutoModelForCausalLM,
                checkpoint,
                store,
                attach="ngram_embedding",
                optimizer=embtier.RowWiseAdagrad(lr=0.1),
            )
            dense = torch.optim.Adam(model.parameters(), lr=0.01)
            optimizer = embtier.torch.Optimizer(model, dense=dense)
            text = torch.tensor([list(TEXT)])
            model.train()
            for step in range(options.steps):
                loss = model(text, labels=text).loss
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                if step % 10 == 0:
                    print(f"Step {step}: loss {loss.item():.3f}")

            (table,) = store.tables.values()
            changed, _ = table.export(only_changed=True)
            print(f"Training changed {len(changed):,} of the table's {len(table):,} rows.")
            tokens = model.eval().generate(text[:, :9], max_new_tokens=len(TEXT) - 9)
            print("It generates:", bytes(tokens[0].tolist()).decode(errors="replace"))
            embtier.torch.save_merged(model, merged)

        stock = transformers.AutoModelForCausalLM.from_pretrained(merged)
        tokens = stock.generate(text[:, :9], max_new_tokens=len(TEXT) - 9)
        print("So does stock:", bytes(tokens[0].tolist()).decode(errors="replace"))


if __name__ == "__main__":
    main()
