"""PyTorch layers whose weights live in embtier tables.

    bag = embtier.torch.EmbeddingBag(table, mode="sum")   # in place of torch.nn.EmbeddingBag
    sparse = embtier.torch.Optimizer(model)               # beside the dense optimizer

docs/pytorch.md is the manual.
"""

from ._checkpoints import Checkpoints
from ._convert import convert
from ._layer import dense_parameters
from ._modules import Embedding, EmbeddingBag, EmbeddingBagCollection, PooledRows
from ._optimizer import Optimizer
from ._prefetch import Prefetcher

__all__ = [
    "Checkpoints",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "Optimizer",
    "PooledRows",
    "Prefetcher",
    "convert",
    "dense_parameters",
]
