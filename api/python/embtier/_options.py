"""The builders of embtier_store_options and embtier_table_options.

An argument of None leaves its field at the engine's default.
"""

from ctypes import byref, sizeof
from typing import Any

import numpy as np

from . import _c, _optimizers, _values
from ._errors import check
from ._optimizers import Initializer, Optimizer

_UINT32_MAX = 2**32 - 1


def store_options(
    path: _values.Path | None,
    policy: str,
    threads: int | None,
    segment_bytes: _values.Size | None = None,
) -> _c.StoreOptions:
    options = _c.StoreOptions()
    _c.store_options_init(byref(options), sizeof(options))
    options.policy = _values.choice("policy", policy, _c.POLICIES)
    if path is not None:
        options.path = _values.path("path", path)
    if threads is not None:
        options.threads = _values.integer("threads", threads, 1, _UINT32_MAX)
    if segment_bytes is not None:
        options.segment_bytes = _values.size("segment_bytes", segment_bytes)
    return options


def _dtype_name(dtype: Any) -> str:
    """Return the name of a row type that is given as a string, or as a NumPy or PyTorch dtype."""
    if isinstance(dtype, type | np.dtype):
        return str(np.dtype(dtype).name)
    return str(dtype).removeprefix("torch.")


def is_trained(dtype: Any) -> bool:
    """Return whether rows of this type can take a step."""
    row_type, info = _values.choice("dtype", _dtype_name(dtype), _c.ROW_TYPES), _c.RowTypeInfo()
    check(_c.get_row_type_info(row_type, byref(info), sizeof(info)))
    return bool(info.trained)


def table_options(
    dim: int | None,
    optimizer: Optimizer | None,
    initializer: Initializer | None,
    seed: int | None,
    dtype: Any,
    max_batch: int | None,
    admit_after: int | None,
    max_rows: int | None = None,
    expire_after: int | None = None,
    key_type: str | None = None,
) -> _c.TableOptions:
    options = _c.TableOptions()
    _c.table_options_init(byref(options), sizeof(options))
    if dim is not None:
        options.dim = _values.integer("dim", dim, 1, _UINT32_MAX)
    if optimizer is not None:
        options.optimizer = _optimizers.optimizer_to_c(optimizer)
    if initializer is not None:
        options.initializer = _optimizers.initializer_to_c(initializer)
    if seed is not None:
        options.seed, options.has_seed = _values.integer("seed", seed), True
    if dtype is not None:
        options.row_type = _values.choice("dtype", _dtype_name(dtype), _c.ROW_TYPES)
    if max_batch is not None:
        options.max_batch = _values.integer("max_batch", max_batch)
    if admit_after is not None:
        options.admit_after = _values.integer("admit_after", admit_after, 1, _UINT32_MAX)
    if max_rows is not None:
        options.max_rows = _values.integer("max_rows", max_rows)
    if expire_after is not None:
        options.expire_after = _values.integer("expire_after", expire_after)
    if key_type is not None:
        options.key_type = _values.choice("key_type", key_type, _c.KEY_TYPES)
    return options
