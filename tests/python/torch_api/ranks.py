"""Runs a function on several ranks, over gloo on loopback.

They fork from a server that has imported PyTorch once, which takes seconds.
"""

import datetime
import multiprocessing
import os
import pickle
import tempfile
import traceback
import warnings
from pathlib import Path

import torch
import torch.distributed as dist

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["pytest", "numpy.testing", "torch._dynamo", "torch.testing"])


def _run(rank, size, exchange, directory, function, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    os.chdir(directory)
    torch.set_num_threads(1)
    torch.manual_seed(7)
    warnings.simplefilter("error", RuntimeWarning)
    timeout = datetime.timedelta(seconds=30)  # So a hang is a failure.
    dist.init_process_group(
        "gloo", f"file://{exchange}/rendezvous", timeout, rank=rank, world_size=size
    )
    try:
        outcome = True, function(rank, size, *arguments)
    except BaseException:
        outcome = False, f"rank {rank}: {traceback.format_exc()}"
    Path(exchange, str(rank)).write_bytes(pickle.dumps(outcome))
    if outcome[0]:
        try:
            dist.barrier()
        finally:
            os._exit(0)
    os._exit(1)


def outcomes(size, directory, function, *arguments):
    """For each rank, (True, what function(rank, size, ...) gave), or (False, why it did not)."""
    with tempfile.TemporaryDirectory() as exchange:
        shared = size, exchange, directory, function, arguments
        processes = [_context.Process(target=_run, args=(rank, *shared)) for rank in range(size)]
        for process in processes:
            process.start()
        found = []
        for rank, process in enumerate(processes):
            process.join(100)
            process.kill()
            path = Path(exchange, str(rank))
            died = False, f"rank {rank} ended with {process.exitcode}"
            found.append(pickle.loads(path.read_bytes()) if path.exists() else died)
        return found


def on_ranks(size, directory, function, *arguments):
    found = outcomes(size, directory, function, *arguments)
    assert all(ok for ok, _ in found), "\n".join(text for ok, text in found if not ok)
    return [result for _, result in found]
