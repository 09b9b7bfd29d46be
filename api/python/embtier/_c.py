"""embtier.h, as ctypes sees it. A test holds every struct, constant and call against the header."""

import ctypes
import os
import sys
from ctypes import (
    POINTER,
    c_bool,
    c_char_p,
    c_double,
    c_int,
    c_int64,
    c_size_t,
    c_uint32,
    c_uint64,
    c_void_p,
)
from typing import Any

# Each enum's names, in the order of their values.
POLICIES = ("lfu", "lru", "timestamp")
IO_PATHS = ("auto", "io_uring", "pread")
SIMD_PATHS = ("auto", "scalar", "avx2", "avx512", "neon")
ROW_TYPES = ("float32", "float16", "bfloat16", "int8", "int32", "int64", "float64")
MISSING = ("initial", "zeros")
COMBINERS = ("sum", "mean", "sqrtn")
RANKINGS = ("frequency", "timestamp")
TIERS = ("dram", "ssd", "pmem", "gpu")
PMEM_KINDS = ("memkind", "libpmem")


def _of(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Struct(ctypes.Structure):
    """Every struct begins with its own size."""

    _fields_ = _of(c_size_t, "size")

    def as_dict(self) -> dict[str, Any]:
        values = {field[0]: getattr(self, field[0]) for field in self._fields_}
        return {name: text(v) if isinstance(v, bytes) else v for name, v in values.items()}


class StoreOptions(Struct):
    _fields_ = (
        _of(c_char_p, "path")
        + _of(c_uint64, "dram_bytes")
        + _of(c_int, "policy")
        + _of(c_uint32, "threads")
        + _of(c_int, "io_path simd_path")
        + _of(c_uint64, "max_batch segment_bytes")
        + _of(c_bool, "readonly create background")
        + _of(c_uint64, "pmem_bytes")
        + _of(c_char_p, "pmem_path")
        + _of(c_int, "pmem_kind")
        + _of(c_char_p, "hot_set_path")
        + _of(c_uint32, "gpu_device")
        + _of(c_uint64, "gpu_bytes")
    )


class Optimizer(Struct):
    _fields_ = (
        _of(c_int, "kind")
        + _of(c_bool, "nesterov amsgrad centered")
        + _of(c_double, "lr eps initial_accumulator weight_decay momentum lr_decay beta1 beta2")
        + _of(c_double, "alpha lr_power l1 l2 l2_shrinkage beta")
    )


class Initializer(Struct):
    _fields_ = _of(c_int, "kind") + _of(c_double, "value low high mean std")


class TableOptions(Struct):
    _fields_ = (
        _of(c_uint32, "dim")
        + _of(c_int, "row_type")
        + _of(POINTER(Optimizer), "optimizer")
        + _of(POINTER(Initializer), "initializer")
        + _of(c_uint32, "admit_after")
        + _of(c_bool, "exist_ok has_seed")
        + _of(c_uint64, "seed max_batch")
    )


class TableInfo(Struct):
    _fields_ = (
        _of(c_char_p, "name")
        + _of(POINTER(Optimizer), "optimizer")
        + _of(POINTER(Initializer), "initializer")
        + _of(c_uint32, "dim slot_floats")
        + _of(c_uint64, "seed max_batch rows step")
        + _of(c_int, "row_type")
        + _of(c_uint32, "stored_bytes admit_after")
        + _of(c_uint64, "waiting_keys")
    )


class CallOptions(Struct):
    _fields_ = (
        _of(c_int, "memory missing")
        + _of(c_void_p, "stream int32_keys found weights")
        + _of(c_int, "combiner")
        + _of(c_bool, "has_padding_key")
        + _of(c_int64, "padding_key")
        + _of(c_uint64, "row_stride")
        + _of(c_double, "max_norm lr gradient_scale clip_value clip_norm")
        + _of(c_bool, "stored_rows")
        + _of(c_void_p, "slots counts timestamps damaged_rows")
    )


class Feature(Struct):
    _fields_ = (
        _of(c_void_p, "table keys")
        + _of(c_size_t, "key_count")
        + _of(c_void_p, "offsets")
        + _of(c_size_t, "bag_count")
        + _of(c_void_p, "rows_out gradients options")
    )


class Damage(Struct):
    _fields_ = (
        _of(c_char_p, "file table cause")
        + _of(POINTER(c_int64), "keys")
        + _of(c_size_t, "key_count")
        + _of(c_uint64, "unnamed_rows")
    )


OnDamage = ctypes.CFUNCTYPE(None, c_void_p, POINTER(Damage))
OnProgress = ctypes.CFUNCTYPE(None, c_void_p, c_uint64, c_uint64)
Partition = ctypes.CFUNCTYPE(
    c_int, c_void_p, POINTER(c_int64), c_size_t, c_uint32, POINTER(c_uint32)
)
ShouldStop = ctypes.CFUNCTYPE(c_bool, c_void_p)


class VerifyOptions(Struct):
    _fields_ = (
        _of(c_void_p, "context") + _of(OnDamage, "on_damage") + _of(OnProgress, "on_progress")
    )


class RepairOptions(Struct):
    _fields_ = [*VerifyOptions._fields_, *_of(c_uint64, "to_commit")]


class ReshardOptions(Struct):
    _fields_ = (
        _of(c_bool, "drop_meta")
        + _of(c_void_p, "context")
        + _of(Partition, "partition")
        + _of(OnProgress, "on_progress")
        + _of(c_bool, "partial")
        + _of(POINTER(c_double), "missing_share_out")
    )


class Stats(Struct):
    _fields_ = (
        _of(c_char_p, "io_path simd_path policy")
        + _of(c_bool, "direct_io huge_pages refusing_writes")
        + _of(c_uint32, "threads format_version")
        + _of(c_uint64, "commit tables rows dram_budget_bytes lookups absent misses")
        + _of(c_uint64, "oversized_calls evictions dirty_bytes ssd_rows_read ssd_reads")
        + _of(c_uint64, "ssd_bytes_read ssd_bytes_written ssd_index_bytes segments live_bytes")
        + _of(c_uint64, "compacted_segments compacted_rows prefetched_rows ssd_waits")
        + _of(c_uint64, "pmem_budget_bytes reloaded_rows")
        + _of(c_bool, "reloading")
        + _of(c_uint64, "gpu_budget_bytes store_id")
        + _of(c_bool, "writes_paused uncommitted")
        + _of(c_uint64, "damaged_rows damaged_files background_failures")
    )


class TierStats(Struct):
    _fields_ = (
        _of(c_char_p, "name")
        + _of(c_bool, "emulated")
        + _of(c_uint64, "rows bytes hits promotions demotions")
        + _of(c_double, "seconds")
    )


class Sizing(Struct):
    _fields_ = (
        _of(c_uint32, "stored_bytes row_bytes record_bytes")
        + _of(c_bool, "batch_fits")
        + _of(c_uint64, "gpu_rows dram_rows pmem_rows dram_touched_bytes ssd_index_bytes")
        + _of(c_uint64, "disk_bytes")
    )


class Simulated(Struct):
    _fields_ = _of(c_uint64, "gpu_hits dram_hits pmem_hits misses rows_written promotions")


def text(value: bytes) -> str:
    """A name from C, which need not be UTF-8. Encoding it again gives the same bytes."""
    return value.decode(errors="surrogateescape")


def installed_file(relative: str) -> str:
    """Find what CMake built: in the package, or in the build that EMBTIER_BUILD names."""
    build = os.environ.get("EMBTIER_BUILD")
    # An editable install spreads the package over two directories.
    roots = [build] if build else list(sys.modules["embtier"].__path__)
    for root in roots:
        if os.path.isfile(path := os.path.join(root, relative)):
            return os.path.abspath(path)
    raise ImportError(
        f"embtier found no {relative} in {' or '.join(roots)}; run 'pip install .' in the "
        "checkout, or run 'make' there and set EMBTIER_BUILD to its build directory"
    )


_library = ctypes.CDLL(installed_file("lib/libembtier.so"))


def _bind(name: str, *arguments: Any, result: Any = c_int) -> Any:
    function = getattr(_library, f"embtier_{name}")
    function.argtypes, function.restype = arguments, result
    return function


_P, _N, _TEXT = c_void_p, c_size_t, c_char_p

last_error = _bind("last_error", result=_TEXT)
version = _bind("version", result=_TEXT)
set_interrupt_check = _bind("set_interrupt_check", _P, _P, result=None)
parse_size = _bind("parse_size", _TEXT, _P)
hash_texts = _bind("hash_texts", _TEXT, _P, _N, _P)
store_options_init = _bind("store_options_init", _P, _N, result=None)
open = _bind("open", _P, _P)
close = _bind("close", _P)
abandon = _bind("abandon", _P, result=None)
optimizer_init = _bind("optimizer_init", _P, _N, c_int, result=None)
initializer_init = _bind("initializer_init", _P, _N, c_int, result=None)
table_options_init = _bind("table_options_init", _P, _N, result=None)
table_create = _bind("table_create", _P, _TEXT, _P, _P)
table_create_from = _bind("table_create_from", _P, _TEXT, _P, _P, _P)
table_open = _bind("table_open", _P, _TEXT, _P)
table_list = _bind("table_list", _P, _P, _N, _P)
table_drop = _bind("table_drop", _P, _TEXT)
get_table_info = _bind("get_table_info", _P, _P, _N)
set_step = _bind("set_step", _P, c_uint64)
dram_for_rows = _bind("dram_for_rows", _P, _P, c_uint64, _P)
call_options_init = _bind("call_options_init", _P, _N, result=None)
lookup = _bind("lookup", _P, _P, _N, _P, _P)
apply = _bind("apply", _P, _P, _N, _P, _P)
upsert = _bind("upsert", _P, _P, _N, _P, _P)
insert = _bind("insert", _P, _P, _N, _P, _P, _P)
remove = _bind("remove", _P, _P, _N, _P, _P)
contains = _bind("contains", _P, _P, _N, _P, _P)
prefetch = _bind("prefetch", _P, _P, _N, _P)
scan_open = _bind("scan_open", _P, _P)
scan_next = _bind("scan_next", _P, _N, _P, _P, _P, _P)
scan_close = _bind("scan_close", _P, result=None)
lookup_pooled = _bind("lookup_pooled", _P, _P, _N, _P, _N, _P, _P)
apply_pooled = _bind("apply_pooled", _P, _P, _N, _P, _N, _P, _P)
weight_gradients = _bind("weight_gradients", _P, _P, _N, _P, _N, _P, _P, _P)
lookup_many = _bind("lookup_many", _P, _P, _N)
apply_many = _bind("apply_many", _P, _P, _N)
prefetch_many = _bind("prefetch_many", _P, _P, _N)
gradient_norm = _bind("gradient_norm", _P, _P, _N, _P)
restrict = _bind("restrict", _P, c_uint64, c_int, _P)
expire = _bind("expire", _P, c_uint64, _P)
remove_small = _bind("remove_small", _P, c_double, _P)
commit = _bind("commit", _P, _P, _N, _P)
get_meta = _bind("get_meta", _P, _P, _N, _P)
compact = _bind("compact", _P)
refresh = _bind("refresh", _P)
snapshot = _bind("snapshot", _P, _TEXT)
restore = _bind("restore", _TEXT, _TEXT)
export_delta = _bind("export_delta", _P, _TEXT, _TEXT)
apply_delta = _bind("apply_delta", _P, _TEXT)
verify_options_init = _bind("verify_options_init", _P, _N, result=None)
verify = _bind("verify", _TEXT, _P)
repair_options_init = _bind("repair_options_init", _P, _N, result=None)
repair = _bind("repair", _TEXT, _P)
shard_keys = _bind("shard_keys", _P, _N, c_uint32, _P)
reshard_options_init = _bind("reshard_options_init", _P, _N, result=None)
reshard = _bind("reshard", _P, _N, _P, _N, _P)
get_stats = _bind("get_stats", _P, _P, _N)
check_health = _bind("check_health", _P)
get_tier_stats = _bind("get_tier_stats", _P, c_int, _P, _N)
get_sizing = _bind("get_sizing", _P, _P, c_uint64, _P, _N)
simulation_open = _bind("simulation_open", _P, _P, c_uint64, c_uint64, _P)
simulate_lookup = _bind("simulate_lookup", _P, _P, _N, _N, _P, _N)
simulate_apply = _bind("simulate_apply", _P, _P, _N, _N, _P, _N)
simulation_close = _bind("simulation_close", _P, result=None)
