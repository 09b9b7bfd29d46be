"""Checks which gradients the layers copy, and that no later write reaches one that they keep.

Each case runs on torch.nn layers too, whose weights the tables must match. It needs no pytest.

Usage: gradients.py DEVICE
"""

import contextlib
import copy
import sys
from unittest import mock

import torch
from torch import nn

import embtier
from embtier.torch import _batch, _keep

ROWS, DIM, BAGS = 50, 8, 6


class Case:
    """Two layers, and the ids and dense input of one step."""

    def __init__(self, layers, ids, dense):
        self.layers, self.ids, self.dense = layers, ids, dense.clone().requires_grad_()
        self.weights = dense[:, :3].clone().requires_grad_()

    def plain(self):
        return self.layers[0](self.ids[:, 0])

    def bag(self):
        return self.layers[1](self.ids, per_sample_weights=self.weights)


def finish(output):
    output.sin().sum().backward()


class Overwrite(torch.autograd.Function):
    """Reuses its gradient for its result without telling PyTorch, as some fused kernels do."""

    @staticmethod
    def forward(ctx, rows):
        return 3 * rows

    @staticmethod
    def backward(ctx, rows):
        return rows.data.mul_(3)


def alone(case):
    finish(case.plain())
    finish(case.bag())


def concatenated(case):
    finish(torch.cat([case.dense[:, :3] * 2, case.plain(), case.bag()], 1))


def stacked(case):
    finish(torch.stack([case.dense * 2, case.plain(), case.bag()], 1))


def concatenated_by_rows(case):
    finish(torch.cat([case.bag(), case.dense * 2, case.plain()]))


def one_lookup_with_two_strides(case):
    rows = case.bag()
    torch.cat([case.dense * 2, rows], 1).sin().sum().backward(retain_graph=True)
    finish(rows)


def added_to_a_later_term(case):
    finish(case.plain() + case.dense * 2)


def shared_with_a_kernel_that_overwrites(case):
    finish(Overwrite.apply(case.dense) + case.bag())
    finish(Overwrite.apply(case.dense).view(2, 3, DIM) + case.bag().view(2, 3, DIM))


def slice_of_a_much_wider_tensor(case):
    finish(torch.cat([case.dense.repeat(1, 5), case.bag()], 1))


def broadcast(case):
    case.bag().sum().backward()


def in_the_callers_buffer(case):
    buffer = case.dense.detach().repeat(1, 2)
    torch.cat([case.plain(), case.bag()], 1).backward(buffer)
    buffer.fill_(7)


def beside_a_parameters_grad(case):
    finish(torch.cat([case.dense, case.bag()]))
    case.dense.grad.fill_(7)


def held_by_a_hook(case):
    held, rows = [], case.bag()
    rows.register_hook(held.append)
    finish(rows)
    held[0].fill_(7)


def written_during_the_pass(case, remedy=False):
    dense, rows = case.dense * 2, case.bag()
    dense.register_hook(lambda gradient: gradient.mul_(3))
    if remedy:
        rows.register_hook(torch.clone)
    finish(torch.cat([dense, rows], 1))


def written_with_the_remedy(case):
    written_during_the_pass(case, remedy=True)


# The number of copies that each case makes on the CPU, and on a GPU.
COPIES = {
    alone: (0, 0),
    concatenated: (0, 0),
    stacked: (0, 0),
    concatenated_by_rows: (0, 0),
    one_lookup_with_two_strides: (0, 0),
    added_to_a_later_term: (0, 0),
    slice_of_a_much_wider_tensor: (1, 1),
    broadcast: (1, 1),
    in_the_callers_buffer: (0, 2),
    beside_a_parameters_grad: (0, 1),
    held_by_a_hook: (0, 1),
    written_with_the_remedy: (0, 0),
    shared_with_a_kernel_that_overwrites: (0, 2),
}


def check(device, on_gpu, run, step_in=contextlib.nullcontext):
    """Take two steps beside torch.nn, and return the number of copies in the last."""
    torch.manual_seed(1)
    theirs = nn.ModuleList([nn.Embedding(ROWS, DIM), nn.EmbeddingBag(ROWS, DIM, mode="sum")])
    theirs.to(device)
    with embtier.open(None, "1MiB", gpu="1MiB" if on_gpu else 0) as store:
        ours = embtier.torch.convert(copy.deepcopy(theirs), store, embtier.SGD(lr=1))
        optimizers = torch.optim.SGD(theirs.parameters(), lr=1), embtier.torch.Optimizer(ours)
        for _ in range(2):
            ids, dense = torch.randint(ROWS, (BAGS, 3)).to(device), torch.rand(BAGS, DIM).to(device)
            cases = Case(theirs, ids, dense), Case(ours, ids, dense)
            with mock.patch.object(_keep, "copy_of", wraps=_keep.copy_of) as copy_of:
                for case in cases:
                    run(case)
            with step_in():
                optimizers[1].step()
            optimizers[0].step()
            optimizers[0].zero_grad()
            torch.testing.assert_close(*(case.weights.grad for case in cases), rtol=0, atol=1e-4)
        for layer, stock in zip(ours, theirs, strict=True):
            rows = torch.from_numpy(layer.table.export()[1])
            torch.testing.assert_close(rows, stock.weight.cpu(), rtol=0, atol=1e-4)
    return copy_of.call_count


def check_all(device, on_gpu):
    for run, copies in COPIES.items():
        assert (made := check(device, on_gpu, run)) == copies[on_gpu], (run.__name__, made)
    try:
        check(device, on_gpu, written_during_the_pass)
    except RuntimeError as error:
        assert on_gpu and "register_hook(torch.clone)" in str(error), error
    else:
        assert not on_gpu, "a write to a borrowed gradient's memory went unnoticed"


def check_streams_and_graphs(device):
    """Run the cases that need a card."""
    side = torch.cuda.Stream()

    @contextlib.contextmanager
    def slow_side_stream():
        with torch.cuda.stream(side):
            torch.cuda._sleep(20_000_000)
            yield
        # These take the gradient's memory, if it was freed too early.
        [torch.full((BAGS, 2 * DIM + 3), torch.nan, device=device) for _ in range(64)]

    def written_on_a_side_stream(case):
        buffer = case.dense.detach().clone()
        case.bag().backward(buffer)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            buffer.fill_(7)
        side.synchronize()

    sample = torch.rand(BAGS, DIM, device=device, requires_grad=True)
    graphed = torch.cuda.make_graphed_callables(torch.sin, (sample,))

    def replayed(case):
        graphed(case.plain()).sum().backward()
        graphed(case.bag()).sum().backward()

    assert check(device, True, concatenated, slow_side_stream) == 0
    assert check(device, True, written_on_a_side_stream) == 1
    assert check(device, True, replayed) == 2
    with torch.cuda.stream(side):
        check_all(device, True)


def main(device):
    # On the simulated GPU, CPU tensors take the path of CUDA's.
    check_all(device, _batch.stream_of(torch.empty(1, device=device)) is not None)
    if device != "cpu":
        check_streams_and_graphs(device)
    print(f"The layers copy gradients only where they must on {device}.")


if __name__ == "__main__":
    main(sys.argv[1])
