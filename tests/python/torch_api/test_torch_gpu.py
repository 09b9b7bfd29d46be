"""The layers' path for CUDA tensors, as far as it can be followed with no GPU."""

import os
from pathlib import Path

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import embtier

ROOT = Path(__file__).parents[3]


def test_layers_match_torch_with_device_pointers_on_the_simulated_gpu(run_script, monkeypatch):
    build = Path(os.environ.get("EMBTIER_BUILD", "")) / "simulated"
    if not build.exists():
        pytest.skip("make test-c builds the simulated GPU")
    monkeypatch.setenv("EMBTIER_BUILD", str(build))
    result = run_script(f"""
        import ctypes, sys, torch, embtier.torch
        sys.path += [{str(ROOT / "tests/gpu")!r}, {str(ROOT / "bench/torch")!r}]
        import gpu_train, parity
        torch.set_num_threads(1)

        # Tensors on the CPU stand for CUDA's, on the default stream.
        ctypes.c_bool.in_dll(embtier._c._library, "shim_takes_host_pointers").value = True
        streams = []
        embtier.torch._batch.stream_of = lambda tensor: streams.append(0) or 0
        parity.main("cpu")
        assert streams
        gpu_train.main(["--keys", "2000", "--batch", "100", "--device", "cpu"])
    """)
    assert "match torch.nn" in result.stdout
    assert result.stdout.count("nn.Embedding") == 3


@pytest.mark.parametrize(("tier", "expected"), [(0, "cuda:0"), (1, "cpu"), (None, "cpu")])
def test_ids_stay_on_the_gpu_only_if_the_store_has_its_tier_there(store, tier, expected):
    store._gpu_device = tier
    table = store.create_table("t", 4)
    layers = [embtier.torch.Embedding(table), embtier.torch.EmbeddingBag(table)]
    seen = []

    def lookup(keys, offsets, weights, bags, texts):
        seen.extend(str(each.device) for each in (keys, offsets, weights) if each is not None)
        return keys.new_empty((bags, 4), dtype=torch.float32)

    with FakeTensorMode():
        for layer in layers:
            layer._parameters["anchor0"] = torch.zeros(1, device="cuda:0")
            layer._lookup = lookup
        ids = torch.zeros(3, 2, dtype=torch.int32, device="cuda:0")
        layers[0](ids)
        layers[1](ids, per_sample_weights=torch.ones(3, 2, device="cuda:0"))
    assert seen == [expected] * 4
