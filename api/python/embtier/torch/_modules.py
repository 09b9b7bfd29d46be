"""The unsharded public modules. Each converts its input to the jagged form that `Layer` takes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .. import Optimizer, RemoteStore, Store
from .._batch import Key
from .._conversion import dropping_new_tables_on_failure
from . import _by_name, _torchrec
from ._batch import AnyTable, FeatureTexts, Layout
from ._direct import Direct
from ._inputs import (
    Bags,
    as_ids,
    feature_bags,
    is_tracing,
    read_bags,
    read_ids,
    tensor_bags,
    uniform_offsets,
)
from ._layer import Layer

Collection = TypeVar("Collection", bound="EmbeddingBagCollection")


class _OneTable(Layer):
    """The base of the layers that also derive from a stock class.

    So a loop that picks layers by that class finds them, and does not silently skip them.
    """

    __constants__: list[str] = []
    sparse = False  # An anchor's grad is dense.
    _direct: Direct | None  # None if every lookup must go through `_lookup`.

    @property
    def table(self) -> AnyTable:
        return self._layout.tables[0]

    @property
    def embedding_dim(self) -> int:
        return self._width

    def extra_repr(self) -> str:
        options = {"padding_idx": self.padding_idx, "max_norm": self.max_norm}
        given = "".join(f", {name}={each!r}" for name, each in options.items() if each is not None)
        return f"{self.table.name!r}, {self._width}{given}"


class Embedding(_OneTable, nn.Embedding):  # type: ignore[misc, override]
    """torch.nn.Embedding over a table. Any int64 is a valid id.

    Strings come as nested lists, a NumPy array, or an Arrow, pandas or Polars column. A table with
    key_type="text" stores them in the step that trains their rows.

    padding_idx: that id reads as zeros, and takes no gradient.
    max_norm: a row with a larger L2 norm is scaled down to it. The step that names the row
        stores it so.
    sparse: ignored, since a table's gradient is always sparse.
    """

    def __init__(
        self,
        table: AnyTable,
        padding_idx: Key | None = None,
        max_norm: float | None = None,
        *,
        sparse: bool = True,
    ) -> None:
        super().__init__([table], ["sum"], padding_idx, max_norm)
        self._direct = Direct.of(self._lookup_layout)

    def _read_padding_row(self) -> None:
        """Make the padding id read as its stored row, as in torch.nn, where a model may fill it."""
        self._lookup_layout = Layout([self.table], ["sum"], None, self.max_norm)
        self._description = _by_name.describe(int(self._description[0]), self._lookup_layout)
        self._direct = self._direct and Direct.of(self._lookup_layout)

    def forward(self, input: Any) -> Tensor:
        texts = None
        if not isinstance(input, Tensor):
            input, texts = read_ids("input", input, self._layout.tables[0])
        direct = self._direct
        if direct is not None and (rows := direct.rows(self, input, texts)) is not None:
            return rows
        keys = as_ids("input", input, self._device()).reshape(-1)
        rows = self._lookup(keys, None, None, keys.numel(), texts=_if_any([texts]))
        return rows.view(*input.shape, self._width)


class EmbeddingBag(_OneTable, nn.EmbeddingBag):  # type: ignore[misc, override]
    """torch.nn.EmbeddingBag over a table. Any int64 is a valid id, and so is any string.

    With no offsets, the ids may also be a list for each bag, or an Arrow, pandas or Polars column
    of lists, and so may the weights. A missing list is an empty bag, and a missing id is left out.

    mode: "sum", "mean" or "sqrtn". With weights w, "mean" divides by Σw, and "sqrtn" by √Σw².
    padding_idx: that id is left out of its bag, and takes no gradient.
    max_norm: a row with a larger L2 norm is scaled down to it before pooling. The step that names
        the row stores it so.
    sparse: ignored, since a table's gradient is always sparse.
    """

    def __init__(
        self,
        table: AnyTable,
        mode: str = "mean",
        *,
        include_last_offset: bool = False,
        padding_idx: Key | None = None,
        max_norm: float | None = None,
        sparse: bool = True,
    ) -> None:
        super().__init__([table], [mode], padding_idx, max_norm)
        self._direct = Direct.of(self._lookup_layout)
        self.include_last_offset = include_last_offset

    @property
    def mode(self) -> str:  # type: ignore[override]
        return self._layout.modes[0]

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"

    def forward(
        self,
        input: Any,
        offsets: Tensor | None = None,
        per_sample_weights: Any = None,
    ) -> Tensor:
        given = input, offsets, per_sample_weights, self.include_last_offset
        direct = self._direct
        if direct is not None and (rows := direct.bags(self, *given)) is not None:
            return rows
        bags, texts = read_bags("input", *given, self._device(), self._layout.tables[0])
        return self._lookup(*bags, texts=_if_any([texts]))


class EmbeddingBagCollection(Layer):
    """Pools many features in one call of the engine, and so with one wait for the SSD.

    tables: each feature's name and table. All belong to one store, and features may share a table.
    mode: one mode for all features, or a dict with a mode for each.
    is_weighted: use a KeyedJaggedTensor's weights. As in TorchRec, they are ignored otherwise.

    The modes and the other options are as in `EmbeddingBag`.
    """

    def __init__(
        self,
        tables: Mapping[str, AnyTable],
        mode: str | Mapping[str, str] = "sum",
        *,
        is_weighted: bool = False,
        include_last_offset: bool = False,
        padding_idx: Key | None = None,
        max_norm: float | None = None,
    ) -> None:
        if not isinstance(tables, Mapping):
            raise TypeError(f"tables must be a dict by feature, not a {type(tables).__name__}")
        if not tables:
            raise ValueError("tables is empty, but a collection needs a feature")
        modes = mode if isinstance(mode, Mapping) else dict.fromkeys(tables, mode)
        if modes.keys() != tables.keys():
            raise ValueError(f"mode names {list(modes)}, but the features are {list(tables)}")
        super().__init__(list(tables.values()), [modes[f] for f in tables], padding_idx, max_norm)
        self.include_last_offset = include_last_offset
        self._is_weighted = is_weighted
        self._configs: list[Any] = []
        self._features = list(tables)
        self._dims = [table.dim for table in tables.values()]

    @property
    def tables(self) -> dict[str, AnyTable]:
        """Each feature's table."""
        return dict(zip(self._features, self._layout.tables, strict=True))

    @classmethod
    def from_configs(
        cls: type[Collection],
        configs: Sequence[Any],
        store: Store | RemoteStore,
        optimizer: Optimizer,
        *,
        is_weighted: bool = False,
        **table_options: Any,
    ) -> Collection:
        """Create a table for each of TorchRec's EmbeddingBagConfigs, and return their collection.

        table_options: more arguments of `Store.create_table`, such as exist_ok=True to resume.
        """
        tables: dict[str, AnyTable] = {}
        modes: dict[str, str] = {}
        with dropping_new_tables_on_failure(store, [config.name for config in configs]):
            for config in configs:
                options = _torchrec.table_options(config, table_options)
                table = store.create_table(config.name, config.embedding_dim, optimizer, **options)
                for feature in config.feature_names or [config.name]:
                    if feature in tables:
                        raise ValueError(
                            f"feature {feature!r} is in the tables '{tables[feature].name}' and "
                            f"'{config.name}', but a collection gives it one; use two collections"
                        )
                    tables[feature], modes[feature] = table, config.pooling.name.lower()
            new = cls(tables, modes, is_weighted=is_weighted)
        new._configs = list(configs)
        return new

    def embedding_bag_configs(self) -> list[Any]:
        """Describe the tables as TorchRec's collection does, for models such as its DLRM."""
        return self._configs or _torchrec.configs_of(self.tables)

    def is_weighted(self) -> bool:
        return self._is_weighted

    def extra_repr(self) -> str:
        return f"{len(self._features)} features in {len(self._pending_gradients)} tables"

    def forward(self, features: Any) -> PooledRows:
        """Pool a KeyedJaggedTensor, or a dict by feature name. Extra features are ignored.

        A dict's entry is what EmbeddingBag takes: 2-D ids or a list for each bag, or a tuple (ids,
        offsets) or (ids, offsets, weights). 1-D ids with no offsets are one id for each example.
        """
        return PooledRows(self._features, self._dims, self._lookup(*self._jagged(features)))

    def prefetch(self, input: Any) -> None:
        """Start reading the rows of a later input into memory, and return at once."""
        keys, offsets, _, bags, feature_order, *_ = self._jagged(input)
        self._prefetch(keys, offsets, bags, feature_order)

    def _jagged(
        self, features: Any
    ) -> tuple[
        Tensor, Tensor | None, Tensor | None, int, list[int] | None, int | None, FeatureTexts
    ]:
        """Return the input as the arguments of `Layer._lookup`."""
        if isinstance(features, Mapping):
            self._check_names(list(features))
            options = self.include_last_offset, self._device()
            read = [
                feature_bags(name, features[name], *options, table)
                for name, table in zip(self._features, self._layout.tables)  # noqa: B905
            ]
            joined = self._join([bags for bags, _ in read])
            return *joined, None, None, _if_any([texts for _, texts in read])
        if not hasattr(features, "weights_or_none"):
            raise TypeError(
                f"features must be a dict or a KeyedJaggedTensor, not a {type(features).__name__}"
            )
        is_deduplicated = (
            hasattr(features, "inverse_indices_or_none")
            and features.inverse_indices_or_none() is not None
        )
        if features.variable_stride_per_key() or is_deduplicated:
            raise ValueError(
                "every feature of the KeyedJaggedTensor must have the same batch size, and no "
                "inverse indices"
            )
        names, feature_order = features.keys(), None
        if names != self._features:
            self._check_names(names)
            feature_order = [names.index(name) for name in self._features]
        given = features.values(), features.offsets(), jagged_weights(features, self._is_weighted)
        keys, offsets, weights, bags = tensor_bags("values()", *given, True, self._device())
        if bags % len(names):
            raise ValueError(f"{bags} bags cannot be shared equally among {len(names)} features")
        return keys, offsets, weights, bags // len(names), feature_order, len(names), None

    def _check_names(self, names: list[str]) -> None:
        if names != self._features and (lost := [f for f in self._features if f not in names]):
            raise KeyError(f"the input lacks the features {lost}; it has {names}")

    def _join(self, parts: list[Bags]) -> Bags:
        """Concatenate the features of a dict into one array of ids, of offsets and of weights."""
        bags = parts[0][3]
        for name, part in zip(self._features, parts):  # noqa: B905
            if part[3] != bags:
                raise ValueError(
                    f"feature {name!r} has {part[3]} bags, but {self._features[0]!r} has {bags}"
                )
        keys = torch.cat([part[0] for part in parts])
        if all(part[1] is None for part in parts):
            return keys, None, None, bags
        single = uniform_offsets(bags, 1, keys.device)
        offsets = torch.stack([single if part[1] is None else part[1] for part in parts])
        sizes = [part[0].numel() for part in parts]
        if is_tracing():  # A trace would keep torch.tensor's result as a constant.
            counts = torch.stack([keys.new_full((), size) for size in sizes])
        else:
            counts = torch.tensor(sizes, device=keys.device)
        # Concatenation would hide offsets that do not span exactly their feature's ids. A compiled
        # graph cannot branch on that check, so there such offsets become -1, which the lookup
        # refuses.
        is_whole = (offsets[:, 0] == 0) & (offsets[:, -1] == counts)
        if not torch.compiler.is_compiling() and not is_whole.all():
            i = int(is_whole.int().argmin())
            raise ValueError(
                f"the offsets of {self._features[i]} run from {offsets[i, 0]} to {offsets[i, -1]}, "
                f"but must run from 0 to the number of its ids, {counts[i]}"
            )
        ends = counts.cumsum(0)
        starts = torch.where(is_whole[:, None], offsets[:, :-1] + (ends - counts)[:, None], -1)
        offsets = torch.cat([starts.reshape(-1), ends[-1:]])
        if all(part[2] is None for part in parts):
            return keys, offsets, None, bags
        weights = [
            torch.ones_like(k, dtype=torch.float32) if w is None else w for k, _, w, _ in parts
        ]
        return keys, offsets, torch.cat(weights), bags


class PooledRows:
    """A collection's output, with the methods of TorchRec's KeyedTensor."""

    def __init__(self, features: list[str], dims: list[int], rows: Tensor) -> None:
        self._features, self._dims, self._rows = features, dims, rows
        self._by_feature: dict[str, Tensor] | None = None

    def values(self) -> Tensor:
        """Return a row for each example, with the features side by side in the order of `keys`."""
        return self._rows

    def keys(self) -> list[str]:
        return list(self._features)

    def length_per_key(self) -> list[int]:
        return list(self._dims)

    def offset_per_key(self) -> list[int]:
        return list(accumulate(self._dims, initial=0))

    def key_dim(self) -> int:
        return 1

    def to_dict(self) -> dict[str, Tensor]:
        """Return each feature's columns, as views."""
        if self._by_feature is None:  # One split has a cheaper backward pass than many slices.
            columns = self._rows.split_with_sizes(self._dims, 1)
            self._by_feature = dict(zip(self._features, columns))  # noqa: B905
        return dict(self._by_feature)

    def __getitem__(self, feature: str) -> Tensor:
        return self.to_dict()[feature]

    def __iter__(self) -> Iterator[str]:
        return iter(self._features)


def _if_any(texts: FeatureTexts) -> FeatureTexts:
    return texts if texts and any(each is not None for each in texts) else None


def jagged_weights(jagged: Any, is_weighted: bool) -> Tensor | None:
    """Return the weights that TorchRec would use with one of its jagged tensors."""
    weights: Tensor | None = jagged.weights_or_none() if is_weighted else None
    if is_weighted and weights is None:
        raise ValueError(
            "the collection has is_weighted=True, but the KeyedJaggedTensor has no weights"
        )
    return weights
