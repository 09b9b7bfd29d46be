"""fbgemm-train: a pooled step on 26 tables with row-wise Adagrad, against FBGEMM's CPU kernel.

It needs fbgemm-gpu-cpu, in the release that was built for your PyTorch.
"""

import ctypes
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from match import LR, Case, Shape, main
from torch import Tensor
from torch_train import jagged
from workload import BATCH_IDS, DIM, on_huge_pages

import embtier

TABLES = 26
NAMES = [f"f{i}" for i in range(TABLES)]


def import_fbgemm() -> Any:
    """Import the training operators, bound to the copy of FBGEMM's kernels inside PyTorch.

    The wheel's own copy finds no CPU features, and so runs scalar code.
    """
    ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libtorch_cpu.so"), ctypes.RTLD_GLOBAL)
    try:
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe
    except (ImportError, OSError) as error:
        sys.exit(f"{error}; run pip install torch==2.14.1 fbgemm-gpu-cpu==1.9.0")
    return tbe


def require_vector_kernels(wheel: Path) -> None:
    """Ask the copy of FBGEMM that the operators call: a global one, or else the wheel's."""
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return
    name, everywhere = "_ZN6fbgemm20fbgemmHasAvx2SupportEv", ctypes.CDLL(None)
    library = everywhere if hasattr(everywhere, name) else ctypes.CDLL(str(wheel / "fbgemm.so"))
    has_avx2 = getattr(library, name)
    has_avx2.restype = ctypes.c_bool
    if not has_avx2():
        sys.exit(
            "FBGEMM does not see this CPU's AVX2, so it would be timed on its scalar kernels; "
            "run pip install torch==2.14.1 fbgemm-gpu-cpu==1.9.0"
        )


class Peer:
    def __init__(self, rows: int) -> None:
        tbe = import_fbgemm()
        require_vector_kernels(Path(tbe.__file__).parent)
        self.bags = tbe.SplitTableBatchedEmbeddingBagsCodegen(
            [(rows, DIM, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)] * TABLES,
            optimizer=tbe.OptimType.EXACT_ROWWISE_ADAGRAD,
            learning_rate=LR,
            eps=1e-8,
            stochastic_rounding=False,
            bounds_check_mode=tbe.BoundsCheckMode.NONE,
        )
        self.weights = on_huge_pages(TABLES, rows, DIM)
        self.bags.weights_host.data = self.weights.view(-1)
        self.bags.momentum1_host.data = on_huge_pages(TABLES * rows)

    def reset(self) -> None:
        self.bags.momentum1_host.data.zero_()

    def settings(self) -> dict[str, Callable[[Tensor], Any]]:
        return {"int64": jagged, "int32": lambda rows: [each.int() for each in jagged(rows)]}

    def step(self, input: Any, gradient: Tensor) -> Tensor:
        output: Tensor = self.bags(*input)
        output.backward(gradient)  # type: ignore[no-untyped-call]
        return output


class Jagged:
    """As much of TorchRec's KeyedJaggedTensor as a collection reads."""

    def __init__(self, keys: Tensor) -> None:
        self._values, self._offsets = jagged(keys)

    def keys(self) -> list[str]:
        return NAMES

    def values(self) -> Tensor:
        return self._values

    def offsets(self) -> Tensor:
        return self._offsets

    def weights_or_none(self) -> None:
        return None

    def variable_stride_per_key(self) -> bool:
        return False


CASE = Case(
    name="fbgemm-train",
    peer_name="FBGEMM",
    target=1,
    tables=TABLES,
    # A batch of about BATCH_IDS ids in all, in two ways; then of that many for each table.
    shapes=[
        Shape(BATCH_IDS // TABLES, 1, steps=50),
        Shape(BATCH_IDS // TABLES // 5, 5, steps=50),
        Shape(BATCH_IDS // 8, 8, steps=5),
    ],
    optimizer=embtier.RowWiseAdagrad(lr=LR, eps=1e-8),
    make_peer=Peer,
    make_layer=lambda tables: embtier.torch.EmbeddingBagCollection(
        dict(zip(NAMES, tables, strict=True))
    ),
    make_input=Jagged,
    forward=lambda layer, input: layer(input).values(),
)

if __name__ == "__main__":
    main(CASE, __doc__)
