"""The engine calls of the PyTorch layers, and the C structs that they take.

`embtier.Feature` checks each feature's arrays separately, which for dozens of small features takes
longer than the engine's own work. Here all features share one array of keys and one matrix of rows.
Their structs are the rows of an int64 NumPy matrix, so one assignment to a column sets a field in
all of them.
"""

from __future__ import annotations

from collections.abc import Sequence
from ctypes import byref, c_double, sizeof
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from .. import RemoteStore, RemoteTable, Table, _c, _ids
from .._arrays import address
from .._batch import Batch as Arguments
from .._texts import Texts
from . import _compat

AnyTable: TypeAlias = Table | RemoteTable
# The texts of each feature's ids, in the order of the layer's features. None stands for no texts.
FeatureTexts: TypeAlias = Sequence[Texts | None] | None

WORD = 8
FEATURE_BYTES = sizeof(_c.Feature)
# The column of each field in a matrix of embtier_feature, and then in one of embtier_call_options.
KEYS, KEY_COUNT, OFFSETS, BAG_COUNT, ROWS_OUT, GRADIENTS, OPTIONS = (
    getattr(_c.Feature, name).offset // WORD
    for name in ("keys", "key_count", "offsets", "bag_count", "rows_out", "gradients", "options")
)
MEMORY, STREAM, WEIGHTS, ROW_STRIDE, LR, SCALE = (
    getattr(_c.CallOptions, name).offset // WORD
    for name in ("memory", "stream", "weights", "row_stride", "lr", "gradient_scale")
)
TEXT_FIELDS = [
    getattr(_c.CallOptions, name).offset // WORD for name in ("texts", "text_offsets", "text_count")
]


def stream_of(tensor: Tensor) -> int | None:
    """Return the current CUDA stream of the tensor's device, or None for a CPU tensor."""
    return torch.cuda.current_stream(tensor.device).cuda_stream if tensor.is_cuda else None


def current_stream(tensor: Tensor) -> Any:
    """Return what `stream_of` does, as a torch.cuda.Stream."""
    return torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None


class Layout:
    """The fixed facts of a layer's features: each one's table, output columns and options."""

    def __init__(
        self,
        tables: Sequence[AnyTable],
        modes: Sequence[str],
        padding_key: int | None = None,
        max_norm: float | None = None,
    ) -> None:
        self.tables, self.modes, self.padding_key = tables, modes, padding_key
        self.store, self.max_norm = tables[0].store, max_norm
        *self.columns, self.width = accumulate((table.dim for table in tables), initial=0)
        self.column_bytes = 4 * np.array(self.columns)
        features, options = [], []
        for table, mode in zip(tables, modes, strict=True):
            arguments = Arguments([], padding_key=padding_key)
            arguments.set_lookup_options("initial", max_norm)
            arguments.options.combiner = _c.COMBINERS.index(mode)
            arguments.options.row_stride = self.width
            options.append(np.frombuffer(bytes(arguments.options), np.int64))
            features.append(
                np.frombuffer(bytes(_c.Feature(FEATURE_BYTES, table._pointer)), np.int64)
            )
        self.features, self.options = np.stack(features), np.stack(options)
        # The features of text tables, until their integers have proved to be hashes.
        self.text_features = [i for i, table in enumerate(tables) if table.key_type == "text"]
        self.numbers = np.arange(len(tables))
        self.option_bytes = self.numbers * sizeof(_c.CallOptions)

    def check_hashes(self, feature: int, keys: Tensor, texts: FeatureTexts, use: _ids.Use) -> None:
        """Raise if a feature of a text table was given plain numbers, and not strings or hashes."""
        if (texts is None or texts[feature] is None) and _ids.check_hashes(
            self.tables[feature], keys.cpu().numpy(), self.padding_key, use
        ):
            self.text_features = [i for i in self.text_features if i != feature]

    def call(self, function: Any, features: int | bytes, count: int, *results: object) -> None:
        self.store._call_features(function, features, count, *results)


class Batch:
    """One forward pass's ids, in TorchRec's jagged form: `bags` bags of each feature in turn.

    The tensors are contiguous, int64 or float32, and all on the CPU or all on the store's GPU. With
    no `offsets`, each key is a bag. The layout's feature i is feature number feature_order[i] of
    the input, or number i if there is no `feature_order`.
    """

    def __init__(
        self,
        layout: Layout,
        keys: Tensor,
        offsets: Tensor | None,
        weights: Tensor | None,
        bags: int,
        feature_order: Sequence[int] | None,
    ) -> None:
        self.layout, self.keys, self.weights, self.bags = layout, keys, weights, bags
        self.features = features = layout.features.copy()
        self.options = layout.options.copy()
        self.offsets: Any = None
        self.on_gpu = stream_of(keys) is not None
        if self.on_gpu:
            self.options[:, MEMORY] |= _c.MEMORY_DEVICE
        numbers = layout.numbers if feature_order is None else np.array(feature_order)
        if offsets is None or (
            weights is None and not self.on_gpu and _has_one_key_per_bag(offsets, keys.numel())
        ):
            self.starts = numbers * bags
            features[:, KEY_COUNT] = bags
        else:
            split = _split_on_gpu if self.on_gpu else _split
            self.starts, counts, self.offsets = split(offsets, keys.numel(), bags, numbers)
            start = self.offsets.data_ptr() if self.on_gpu else address(self.offsets)
            features[:, KEY_COUNT] = counts
            features[:, OFFSETS] = layout.numbers * (WORD * (bags + 1)) + start
            features[:, BAG_COUNT] = bags
        features[:, KEYS] = self.starts * WORD + keys.data_ptr()
        features[:, OPTIONS] = layout.option_bytes + address(self.options)
        if weights is not None:
            self.options[:, WEIGHTS] = self.starts * 4 + weights.data_ptr()

    def use_current_stream(self) -> None:
        if (stream := stream_of(self.keys)) is not None:
            self.options[:, STREAM] = stream

    def _call(self, function: Any) -> None:
        self.use_current_stream()
        self.layout.call(function, address(self.features), len(self.features))

    def prefetch(self) -> None:
        self._call(_c.prefetch_many)

    def new_rows(self) -> Tensor:
        """Allocate the output matrix, and point each feature at its columns."""
        rows = self.keys.new_empty((self.bags, self.layout.width), dtype=torch.float32)
        self.features[:, ROWS_OUT] = self.layout.column_bytes + rows.data_ptr()
        return rows

    def check_hashes(self, feature: int, texts: FeatureTexts, use: _ids.Use) -> None:
        start, count = self.starts[feature], self.features[feature, KEY_COUNT]
        self.layout.check_hashes(feature, self.keys[start : start + count], texts, use)

    def lookup(self, texts: FeatureTexts = None) -> Tensor:
        for feature in self.layout.text_features:
            self.check_hashes(feature, texts, "read")
        rows = self.new_rows()
        self._call(_c.lookup_many)
        return rows


def call_all(batches: Sequence[Batch], function: Any) -> None:
    """Make one engine call for several batches of the same store."""
    for batch in batches:
        batch.use_current_stream()
    features = np.concatenate([batch.features for batch in batches])
    batches[0].layout.call(function, address(features), len(features))


def _has_one_key_per_bag(offsets: Tensor, key_count: int) -> bool:
    """Return whether pooling can be skipped, which makes the engine faster."""
    return offsets.numel() == key_count + 1 and np.array_equal(
        offsets.numpy(), np.arange(key_count + 1)
    )


def check_edges(edges: Any, offsets: Tensor, key_count: int) -> None:
    """Check that the offsets at which features begin and end lie within the keys, in order.

    The engine checks the offsets within each feature.
    """
    if edges[0] != 0 or edges[-1] != key_count or (len(edges) > 2 and np.diff(edges).min() < 0):
        raise ValueError(
            f"offsets must start at 0, never fall, and end at the number of ids, {key_count}; "
            f"but they are {np.array2string(offsets.cpu().numpy(), threshold=12)}"
        )


def _split(given: Tensor, key_count: int, bags: int, numbers: Any) -> tuple[Any, Any, Any]:
    """Return each feature's first key index, its key count, and its offsets rebased to 0."""
    offsets = given.numpy()
    edges = offsets[:: bags or 1]
    check_edges(edges, given, key_count)
    if len(edges) == 2 and len(numbers) == 1:
        return numbers, key_count, offsets[None].copy()
    windows = np.ndarray(
        (max(len(edges) - 1, numbers.max() + 1), bags + 1),
        np.int64,
        offsets,
        strides=(bags * WORD, WORD),
    )[numbers]
    starts = windows[:, 0].copy()
    windows -= starts[:, None]
    return starts, windows[:, -1], windows


def _split_on_gpu(offsets: Tensor, key_count: int, bags: int, numbers: Any) -> tuple[Any, Any, Any]:
    """Do what `_split` does for CUDA tensors, copying only the features' edges to the host."""
    if offsets.numel() == bags + 1 and len(numbers) == 1:
        return numbers, key_count, offsets[None].clone()
    edges = offsets[:: bags or 1].cpu().numpy()
    check_edges(edges, offsets, key_count)
    if bags == 0:
        return 0 * numbers, 0, offsets.new_zeros(len(numbers), 1)
    windows = offsets.unfold(0, bags + 1, bags)[numbers.tolist()]
    return edges[numbers], np.diff(edges)[numbers], (windows - windows[:, :1]).contiguous()


class Gradients:
    """A batch, and the gradient of its output: a float32 matrix, whose rows may lie apart.

    If it `is_borrowed`, others hold its memory too, and must not write to it.
    """

    def __init__(self, batch: Batch, rows: Tensor, is_borrowed: bool = False) -> None:
        self.batch = batch
        # A batch may have several gradients in one call, each with its own stride.
        self.options = batch.options.copy()
        self.real_options = self.options.view(np.float64)
        self.replace(rows, is_borrowed)

    def replace(self, rows: Tensor, is_borrowed: bool = False) -> None:
        self._rows = rows
        self._version = _compat.version_of(rows) if is_borrowed else None
        self._stream = current_stream(rows)  # The tensors are ready on this one.
        self.options[:, ROW_STRIDE] = rows.stride(0) if len(rows) > 1 else rows.shape[1]

    @property
    def rows(self) -> Tensor:
        if self._version is not None and self._version != _compat.version_of(self._rows):
            raise RuntimeError(
                f"table '{self.batch.layout.tables[0].name}': a hook or an autograd function wrote "
                "in place to a gradient that shares its memory with this table's; have it return "
                "a new tensor, or call register_hook(torch.clone) on the layer's output"
            )
        return self._rows

    def use_current_stream(self) -> None:
        """Make the tensors safe to read on the current stream, even if they are freed meanwhile."""
        batch, rows = self.batch, self._rows
        if (stream := current_stream(rows)) != self._stream:
            stream.wait_stream(self._stream)
            for tensor in rows, batch.keys, batch.offsets, batch.weights:
                if tensor is not None:
                    tensor.record_stream(stream)
        if stream is not None:
            self.options[:, STREAM] = stream.cuda_stream

    def features(self) -> Any:
        """Return the structs for one engine call.

        They cannot be reused: `rows` may be a lazy clone, whose address changes when it is copied.
        """
        self.use_current_stream()
        features, layout, rows = self.batch.features.copy(), self.batch.layout, self.rows
        start = _compat.storage_address(rows) + 4 * rows.storage_offset()
        features[:, GRADIENTS] = layout.column_bytes + start
        features[:, OPTIONS] = layout.option_bytes + address(self.options)
        return features

    def of_weights(self) -> Tensor:
        """Return the gradient of the batch's per-sample weights."""
        batch = self.batch
        result = torch.zeros_like(batch.keys, dtype=torch.float32)
        features = self.features()
        if isinstance(batch.layout.store, RemoteStore):
            features[:, ROWS_OUT] = result.data_ptr() + 4 * batch.starts
            batch.layout.call(_c.weight_gradients, address(features), len(features))
            return result
        for table, start, feature in zip(
            batch.layout.tables, batch.starts.tolist(), features.tolist(), strict=True
        ):
            assert isinstance(table, Table)
            arguments = feature[KEYS : BAG_COUNT + 1] + [feature[GRADIENTS]]
            out = result.data_ptr() + 4 * start
            table._call(_c.weight_gradients, table._pointer, *arguments, out, feature[OPTIONS])
        return result


# A batch's gradients, and the number of one feature in that batch.
FeatureGradient: TypeAlias = tuple[Gradients, int]
# One table's gradients, the learning rate and the gradient scale for its step, and their texts.
Step: TypeAlias = tuple[Sequence[FeatureGradient], float, float, Sequence[Texts | None]]


def _call_on(parts: Sequence[FeatureGradient], function: Any, *results: object) -> None:
    structs = {each: each.features().tobytes() for each in {each for each, _ in parts}}
    packed = [structs[each][i * FEATURE_BYTES : (i + 1) * FEATURE_BYTES] for each, i in parts]
    parts[0][0].batch.layout.call(function, b"".join(packed), len(packed), *results)


def apply(steps: Sequence[Step]) -> None:
    """Apply the steps in one engine call. Their tables belong to one store."""
    carriers = []
    for parts, lr, scale, listed in steps:
        for gradients, i in parts:
            gradients.real_options[i, LR] = lr
            gradients.real_options[i, SCALE] = scale
        if listed and (texts := Texts.join(listed)):  # Any one feature can carry all of a table's.
            options = gradients.options[i]
            options[TEXT_FIELDS] = address(texts.data), address(texts.offsets), len(texts)
            carriers.append((options, texts))
    try:
        _call_on([part for parts, *_ in steps for part in parts], _c.apply_many)
    finally:
        for options, _ in carriers:  # A batch may outlive the texts, and be applied again.
            options[TEXT_FIELDS] = 0


def gradient_norm(parts: Sequence[FeatureGradient]) -> float:
    norm = c_double()
    _call_on(parts, _c.gradient_norm, byref(norm))
    return norm.value


def table_norms(tables: Sequence[Sequence[FeatureGradient]]) -> list[float]:
    """Return the norm of each table's gradients, from one engine call. They belong to one store."""
    parts = [part for own in tables for part in own]
    norms = (c_double * len(parts))()
    _call_on(parts, _c.table_gradient_norms, norms)
    return [norms[end - 1] for end in accumulate(map(len, tables))]


def coalesce(parts: Sequence[FeatureGradient]) -> Gradients:
    """Sum one table's gradients into a row for each distinct key.

    This is the slow path, for operations that the engine cannot do on per-bag gradients.
    """
    keys, rows = zip(*(_by_key(*part) for part in parts), strict=True)
    distinct, inverse = torch.unique(torch.cat(keys), return_inverse=True)
    gradients, i = parts[0]
    table, max_norm = gradients.batch.layout.tables[i], gradients.batch.layout.max_norm
    sums = rows[0].new_zeros(len(distinct), table.dim).index_add_(0, inverse, torch.cat(rows))
    batch = Batch(
        Layout([table], ["sum"], None, max_norm), distinct, None, None, len(distinct), None
    )
    return Gradients(batch, sums)


def _by_key(gradients: Gradients, i: int) -> tuple[Tensor, Tensor]:
    """Return feature i's keys, without padding, and the gradient of each occurrence."""
    batch, layout = gradients.batch, gradients.batch.layout
    gradients.use_current_stream()
    span = slice(batch.starts[i], batch.starts[i] + batch.features[i, KEY_COUNT])
    keys = batch.keys[span]
    rows = gradients.rows.narrow(1, layout.columns[i], layout.tables[i].dim)
    kept = (
        torch.ones_like(keys).bool() if layout.padding_key is None else keys != layout.padding_key
    )
    if batch.offsets is None:
        return keys[kept], rows[kept]
    bags = torch.repeat_interleave(torch.as_tensor(batch.offsets[i]).diff())[kept]
    weights = rows.new_ones(len(bags)) if batch.weights is None else batch.weights[span][kept]
    if layout.modes[i] != "sum":
        power = 1 if layout.modes[i] == "mean" else 2
        divisors = rows.new_zeros(batch.bags).index_add_(0, bags, weights**power) ** (1 / power)
        weights = torch.where(divisors[bags] == 0, 0, weights / divisors[bags])
    return keys[kept], rows[bags] * weights[:, None]
