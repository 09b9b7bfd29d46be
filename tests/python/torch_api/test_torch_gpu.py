"""The layers' path for CUDA tensors, as far as it can be followed with no GPU."""

import os
import runpy
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import embtier
from embtier.torch import _batch, _route

ROOT = Path(__file__).parents[3]


def test_layers_match_torch_with_device_pointers_on_the_simulated_gpu(run_script, monkeypatch):
    build = Path(os.environ.get("EMBTIER_BUILD", "")) / "simulated"
    if not build.exists():
        pytest.skip("make test-c builds the simulated GPU")
    monkeypatch.setenv("EMBTIER_BUILD", str(build))
    result = run_script(f"""
        import ctypes, sys, torch, embtier.torch
        sys.path += [{str(ROOT / "tests/gpu")!r}, {str(ROOT / "bench/torch")!r}]
        import gpu_train, gradients, parity
        torch.set_num_threads(1)

        # Tensors on the CPU stand for CUDA's, on the default stream.
        ctypes.c_bool.in_dll(embtier._c._library, "shim_takes_host_pointers").value = True
        streams = []
        embtier.torch._batch.stream_of = lambda tensor: streams.append(0) or 0
        parity.main("cpu")
        gradients.main("cpu")
        assert streams
        gpu_train.main(["--keys", "2000", "--batch", "104", "--device", "cpu"])

        # A clipped step over 26 tables. The counts are launches, sorts and waits.
        embtier._c._library.shim_counts.restype = ctypes.POINTER(ctypes.c_uint64)
        counts = embtier._c._library.shim_counts()
        with embtier.open(None, gpu="16MiB") as store:
            tables = {{f"t{{i}}": store.create_table(f"t{{i}}", 8) for i in range(26)}}
            model = embtier.torch.EmbeddingBagCollection(tables)
            optimizer = embtier.torch.Optimizer(model)
            ids = {{name: torch.randint(9, (4, 3)) for name in tables}}
            for step in range(4):
                counts[2] = 0
                model(ids).values().sum().backward()
                norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
            print("waits", counts[2])
            squares = sum(8 * each.ravel().bincount().square().sum() for each in ids.values())
            torch.testing.assert_close(norm, squares.sqrt())
    """)
    assert "match torch.nn" in result.stdout
    assert "only where they must" in result.stdout
    assert result.stdout.count("nn.Embedding") == 4
    assert "waits 3\n" in result.stdout


@pytest.mark.parametrize(("tier", "expected"), [(0, "cuda:0"), (None, "cpu")])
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


def test_a_layer_on_another_card_than_its_tier_raises(store):
    store._gpu_device = 1
    layer = embtier.torch.Embedding(store.create_table("t", 4))
    with FakeTensorMode():
        layer._parameters["anchor0"] = torch.zeros(1, device="cuda:0")
        with pytest.raises(RuntimeError, match=r"is on cuda:0, .* on cuda:1; .* gpu_device=0"):
            layer(torch.zeros(3, dtype=torch.int64, device="cuda:0"))


@pytest.mark.parametrize("partitioner", [None, lambda keys, shards: keys % shards])
@pytest.mark.parametrize(("count", "ranks"), [(0, 2), (3000, 1), (3000, 7), (3000, 65535)])
def test_a_device_routes_ids_as_the_cpu_does(count, ranks, partitioner):
    rng = np.random.default_rng(1)
    pool = np.append(rng.integers(-(2**63), 2**63, 500), [0, -1, 2**63 - 1, -(2**63)])
    ids = torch.from_numpy(rng.choice(pool, count))
    keys, key_index, counts = _route._group_on_cpu(ids, ranks, partitioner)
    torch.testing.assert_close(
        _route._group_on_device(ids, ranks, partitioner), (keys, key_index, counts)
    )
    edges = torch.from_numpy(np.sort(np.append(rng.integers(0, count + 1, 900), [0, count])))
    for offsets in (None, edges):
        torch.testing.assert_close(
            _route._sort_on_device(key_index, len(keys), offsets),
            _route._sort_on_cpu(key_index, len(keys), offsets),
        )


def test_cpu_gradients_are_copied_only_where_they_must_be():
    runpy.run_path(str(ROOT / "tests/gpu/gradients.py"))["main"]("cpu")


def test_a_step_on_another_stream_waits_for_the_gradient_and_keeps_its_memory(store, monkeypatch):
    home, other, recorded = Mock(cuda_stream=0), Mock(cuda_stream=0), []
    layer = embtier.torch.EmbeddingBag(store.create_table("t", 4), mode="sum")
    optimizer = embtier.torch.Optimizer(layer)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda x, s: recorded.append((x.shape, s)))
    monkeypatch.setattr(_batch, "current_stream", lambda tensor: home)
    for stream in home, other:
        assert not recorded
        layer(torch.tensor([[1, 2, 3]]), None, torch.ones(1, 3)).square().sum().backward()
        gradients, _ = layer._pending_gradients[0].parts[0]
        gradients.batch.offsets = torch.from_numpy(gradients.batch.offsets)  # As on a GPU.
        monkeypatch.setattr(_batch, "current_stream", lambda tensor, stream=stream: stream)
        optimizer.step()
    other.wait_stream.assert_called_once_with(home)
    assert recorded == [(shape, other) for shape in [(1, 4), (3,), (1, 2), (3,)]]
