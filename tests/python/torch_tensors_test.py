"""The core's calls on CPU tensors."""

import pytest
import torch

import embtier


def test_tensors_pass_in_and_out(store):
    table = store.create_table("t", 2, embtier.SGD(1), dtype=torch.float32)
    rows = torch.arange(8.0).reshape(4, 2)
    table.upsert(torch.arange(4), torch.nn.Parameter(rows))
    table.apply(torch.arange(8, dtype=torch.int32)[:4:2], rows[2:].bfloat16(), torch.tensor(2.0))
    wide, found = torch.zeros(2, 5), torch.zeros(2, dtype=torch.bool)
    out = wide[:, 1:3]
    assert table.lookup(torch.tensor([2, 9]), "zeros", out=out, found=found) is out
    assert wide.tolist() == [[0, 4 - 12, 5 - 14, 0, 0], [0] * 5]
    assert found.tolist() == [True, False]


def test_unfit_tensors_are_refused(store):
    table, key = store.create_table("t", 2), torch.tensor([1])
    for arguments, error, words in [
        ({"keys": key.float()}, TypeError, "integers"),
        ({"keys": key.to("meta")}, TypeError, "on meta"),
        ({"keys": key.to_sparse()}, TypeError, "[Ss]parse"),
        ({"keys": key, "out": torch.zeros(1, 2, requires_grad=True)}, ValueError, "requires grad"),
        ({"keys": key, "out": torch.zeros(1, 2).half()}, TypeError, "float32"),
        ({"keys": key, "out": torch.zeros(1, 1).expand(1, 2)}, ValueError, "strides"),
    ]:
        with pytest.raises(error, match=words):
            table.lookup(**arguments)


def test_topk_of_a_tensor_gives_tensors(store):
    table = store.create_table("ranked", 8)
    random = torch.Generator().manual_seed(1)
    rows = torch.randn(500, 8, generator=random)
    table.upsert(torch.arange(500), rows)
    for dtype in torch.float32, torch.bfloat16:
        queries = torch.randn(2, 3, 8, generator=random).to(dtype).requires_grad_()
        with torch.autocast("cpu"):
            keys, scores = table.topk(queries, k=4)
        expected = torch.topk(queries.detach().float() @ rows.T, 4)
        assert torch.equal(keys, expected.indices)
        torch.testing.assert_close(scores, expected.values)
