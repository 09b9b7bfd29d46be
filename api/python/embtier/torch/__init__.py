"""PyTorch layers whose weights live in embtier tables.

    bag = embtier.torch.EmbeddingBag(table, mode="sum")   # in place of torch.nn.EmbeddingBag
    sparse = embtier.torch.Optimizer(model)               # beside the dense optimizer

docs/guide/pytorch.md is the manual. docs/guide/sharding.md covers the sharded layers.
"""

from .._versions import prune_versions, saved_versions
from ._checkpoints import Checkpoints, ShardedCheckpoints
from ._convert import convert
from ._ddp import watch_ddp as _watch_ddp
from ._dense import to_dense
from ._export import export
from ._layer import dense_parameters
from ._merged import save_merged
from ._modules import Embedding, EmbeddingBag, EmbeddingBagCollection, PooledRows
from ._optimizer import Optimizer
from ._prefetch import Prefetcher
from ._pretrained import from_pretrained
from ._ranks import barrier
from ._sharded import ShardedEmbedding, ShardedEmbeddingBag, ShardedEmbeddingBagCollection

__all__ = [
    "Checkpoints",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "Optimizer",
    "PooledRows",
    "Prefetcher",
    "ShardedCheckpoints",
    "ShardedEmbedding",
    "ShardedEmbeddingBag",
    "ShardedEmbeddingBagCollection",
    "barrier",
    "convert",
    "dense_parameters",
    "export",
    "from_pretrained",
    "prune_versions",
    "save_merged",
    "saved_versions",
    "to_dense",
]

_watch_ddp()
