"""Embedding tables larger than memory.

    with embtier.open("store", dram="256MiB") as store:
        users = store.create_table("users", dim=64, optimizer=embtier.Adagrad(lr=0.05))
        rows = users.lookup(keys)
        users.apply(keys, gradients)

`embtier.torch` has the PyTorch modules, and `embtier.keras` the Keras layers.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from . import _c
from ._base_store import Version
from ._batch import Feature
from ._bundle import Bundle, load_bundle
from ._client import RemoteStore, connect
from ._errors import (
    AbandonedWarning,
    ClosedError,
    CorruptError,
    Damage,
    DiskError,
    Error,
    ExistsError,
    ForkedError,
    FullError,
    InvalidError,
    LockedError,
    MismatchError,
    NoMemoryError,
    NotFoundError,
    ReadOnlyError,
    UnsavedError,
    UnsupportedError,
)
from ._functions import (
    dram_for_rows,
    hash_strings,
    parse_size,
    repair,
    reshard,
    restore,
    shard_keys,
    verify,
)
from ._optimizers import (
    SGD,
    Adagrad,
    Adam,
    AdamW,
    Constant,
    Ftrl,
    Initializer,
    Normal,
    Optimizer,
    RMSprop,
    RowWiseAdagrad,
    TruncatedNormal,
    Uniform,
)
from ._plan import plan
from ._remote_table import RemoteTable
from ._store import Store, open
from ._table import Table

__all__ = [
    "SGD",
    "AbandonedWarning",
    "Adagrad",
    "Adam",
    "AdamW",
    "Bundle",
    "ClosedError",
    "Constant",
    "CorruptError",
    "Damage",
    "DiskError",
    "Error",
    "ExistsError",
    "Feature",
    "ForkedError",
    "Ftrl",
    "FullError",
    "Initializer",
    "InvalidError",
    "LockedError",
    "MismatchError",
    "NoMemoryError",
    "Normal",
    "NotFoundError",
    "Optimizer",
    "RMSprop",
    "ReadOnlyError",
    "RemoteStore",
    "RemoteTable",
    "RowWiseAdagrad",
    "Store",
    "Table",
    "TruncatedNormal",
    "Uniform",
    "UnsavedError",
    "UnsupportedError",
    "Version",
    "connect",
    "dram_for_rows",
    "hash_strings",
    "load_bundle",
    "open",
    "parse_size",
    "plan",
    "repair",
    "reshard",
    "restore",
    "shard_keys",
    "verify",
]

__version__: str = _c.version().decode()

# Tracebacks and pickles should name `embtier`, and not a private module that may move.
for _kind in map(globals().get, __all__):
    if isinstance(_kind, type) and issubclass(_kind, Exception | Damage | Optimizer | Initializer):
        _kind.__module__ = __name__

if not TYPE_CHECKING:  # A type checker that saw __getattr__ would allow every name.

    def __getattr__(name: str) -> ModuleType:
        """Load embtier.keras and embtier.torch on first use, since each imports its framework."""
        if name in ("keras", "torch"):
            return importlib.import_module(f".{name}", __name__)
        raise AttributeError(f"module 'embtier' has no attribute {name!r}")
