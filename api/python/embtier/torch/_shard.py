"""One rank's shard of a table: the lookups that it serves, and the exchange of its gradients.

A backward pass sends nothing. Gradients stay on the rank that computed them until a step, a norm or
a clamp needs them on the ranks that own their keys. So accumulated passes are sent once, and no
collective waits for a rank whose loss does not use a layer.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from .. import InvalidError, MismatchError, Table, _c
from .._arrays import Array, offsets_of
from .._functions import Partitioner, shard_keys
from .._ids import Ids
from .._shares import note_rank_share
from .._texts import Texts
from ._anchor import values_for_shards
from ._batch import AnyTable, Batch, FeatureGradient, Gradients, Layout, call_all
from ._gradient import CLAMPS, PendingGradient, register
from ._ranks import Ranks, Request, TableId
from ._route import Route
from ._sharded_versions import enroll, settle

SAMPLE_KEYS = 256
FLOAT32_MAX = float(np.finfo(np.float32).max)

# A rank summarizes a table's gradient for each other rank in one word: the number of keys that it
# will send there, shifted left by FLAG_BITS, and these flags.
HAS_UNSENT, HAS_GRADIENT, MISSED_CHANGES, MAY_OVERFLOW, HAS_TEXTS, FLAG_BITS = 1, 2, 4, 8, 16, 5


class Shard(PendingGradient):
    """This rank's shard of a table, and its pending gradient.

    `parts` holds the gradients that have been delivered to this rank. `_unsent` holds those that
    this rank computed, and has yet to send to the owners of their keys.
    """

    table: Table

    def __init__(
        self,
        table: Table,
        ranks: Ranks,
        partitioner: Partitioner | None,
        anchor: Tensor,
        max_norm: float | None,
    ) -> None:
        super().__init__(table)
        self.ranks, self.partitioner, self.rank_and_size = (
            ranks,
            partitioner,
            (ranks.rank, ranks.size),
        )
        self.anchor_values = values_for_shards(0)  # The same on all ranks, which may average it.
        self.id: TableId = ranks.number_of(table.store), table.name
        # This anchor gets the proxy if the gradient came only from other ranks.
        self.default_anchor = anchor
        self.is_checked = False
        self.max_norm = max_norm  # That of its layers, with which a step clips the stored rows.
        self._layouts: dict[float | None, Layout] = {}
        self.empty_route = self.route(torch.empty(0, dtype=torch.int64, device=ranks.device))
        self._no_rows = torch.empty((0, table.dim), dtype=torch.float32, device=ranks.device)
        self._empty_part = self._part(self.empty_route.keys, self._no_rows)

    def _reset(self) -> None:
        super()._reset()
        self._unsent: list[tuple[Route, Tensor]] = []
        self.unsent_texts: list[Texts] = []  # Those of the keys in `_unsent`.
        # Whether any rank's backward pass is known to have reached the table.
        self._has_gradient = False
        self._is_delivered = False
        self._norms: dict[float, float] = {}  # The cached norms over all ranks, by their order.
        # The in-place operations on the gradient since its delivery, for _replay_changes.
        self._changes: list[tuple[str, Any, Any]] = []
        self._ran_no_backward = False  # Set if this rank had no gradient until a delivery.

    def _next_anchor_values(self) -> Sequence[float]:
        return values_for_shards(self.table.step + 1)  # All ranks have the same step.

    def owners(self, keys: Array) -> Array:
        return shard_keys(keys, self.ranks.size, self.partitioner)

    def route(self, ids: Tensor) -> Route:
        return Route(ids, self.ranks.size, self.partitioner)

    def batch(self, keys: Tensor, max_norm: float | None = None) -> Batch:
        if max_norm not in self._layouts:
            self._layouts[max_norm] = Layout([self.table], ["sum"], None, max_norm)
            self._layouts[max_norm].text_features = []  # The rank that sent the keys checked them.
        if keys.device.index != self.table.store.gpu_device:
            keys = keys.cpu()
        return Batch(self._layouts[max_norm], keys, None, None, len(keys), None)

    def _part(self, keys: Tensor, rows: Tensor) -> FeatureGradient:
        batch = self.batch(keys, self.max_norm)
        return Gradients(batch, rows.to(batch.keys.device)), 0

    def record(self, route: Route, rows: Tensor, anchor: Tensor, backward_pass: int) -> None:
        """Keep a backward pass's gradient, a row for each of the route's keys, to send later."""
        self.add(self._empty_part, anchor, backward_pass)
        self._unsent.append((route, rows))
        self._has_gradient, self._is_delivered, self._norms = True, False, {}

    def expect_gradient(self) -> None:
        """Put a proxy on the anchor after any backward pass, as another rank may have a gradient.

        Clipping and GradScaler then reach the same result on every rank.
        """
        if not self.is_due() or self.overflowed:
            self.clear()
            self.add(self._empty_part, self.default_anchor, self._last_pass)
        self._is_delivered, self._norms = False, {}

    def _summed(self) -> Tensor:
        self._unsent = [(route, rows * self.scale) for route, rows in self._unsent]
        return super()._summed()

    def _summarize(self) -> Array:
        """Coalesce the unsent gradient by key, and return its summary word for each rank."""
        if not self.is_due():
            self.clear()
        if self.scale != 1 and self._unsent:
            self._summed()
        if len(self._unsent) > 1:
            route = self.route(torch.cat([route.keys for route, _ in self._unsent]))
            self._unsent = [(route, route.sum_by_key(torch.cat([r for _, r in self._unsent])))]
        route, rows = self._outgoing()
        # If the sum of squares is finite, the values are too small for the owner's sum to overflow.
        squares = float(rows.ravel().dot(rows.ravel()))
        is_small = squares <= FLOAT32_MAX and self._local_norm() <= FLOAT32_MAX / 2
        flags = HAS_UNSENT * bool(self._unsent) | HAS_GRADIENT * self._has_gradient
        flags |= MISSED_CHANGES * self._missed_changes() | MAY_OVERFLOW * (not is_small)
        flags |= HAS_TEXTS * bool(self.unsent_texts)
        return route.counts << FLAG_BITS | flags

    def _outgoing(self) -> tuple[Route, Tensor]:
        return self._unsent[0] if self._unsent else (self.empty_route, self._no_rows)

    def _receive(self, keys: Tensor, rows: Tensor) -> None:
        """Add delivered gradients, divided by the number of ranks as in DistributedDataParallel."""
        if not self.parts:
            self.add(self._empty_part, self.default_anchor, self._last_pass)
            self._ran_no_backward = True
        if self.scale != 1:
            self._summed()
        self.parts.append(self._part(keys, rows.div_(self.ranks.size)))
        self._norm, self._norms, self._changes = None, {}, []

    def _missed_changes(self) -> bool:
        """Return whether this rank had no gradient to clip or scale while other ranks did so."""
        return self._ran_no_backward and not self._changes

    def _local_norm(self, order: float = 2) -> float:
        return super().norm(order) if self._has_gradient else 0.0

    def norm(self, order: float = 2) -> float:
        if not self.parts or self._zeroed:
            return 0.0
        if order not in self._norms:
            self._ask(_Norms(tuple(self.ranks.shards), float(order)))
        return self._norms[order]

    def change(self, name: str, *arguments: Any, **options: Any) -> None:
        if name in CLAMPS and self.parts and not self._is_delivered:
            self._ask(_Delivery(tuple(self.ranks.shards)))
        super().change(name, *arguments, **options)
        self._norms = {}
        if self._is_delivered:
            self._changes.append((name, arguments, options))

    def all_reduce(self, group: Any, factor: float | None) -> None:
        # The gradient already stands for the mean over the ranks, on each of them.
        same_ranks = dist.get_process_group_ranks(group) == dist.get_process_group_ranks(
            self.ranks.group
        )
        if not same_ranks or factor is None:
            raise NotImplementedError(
                f"table '{self.table.name}': its gradient can only be summed or averaged, over the "
                "ranks that share the table; reduce embtier.torch.dense_parameters(model) alone"
            )
        self.change("mul_", factor)

    def _ask(self, request: Request) -> None:
        self.ranks.rendezvous(request)
        request.serve(self.ranks)


def shard_of(
    table: AnyTable,
    ranks: Ranks,
    partitioner: Partitioner | None,
    anchor: Tensor,
    max_norm: float | None,
) -> Shard:
    if not isinstance(table, Table):
        raise TypeError(
            f"table '{table.name}' is spread over servers already; use Embedding, EmbeddingBag or "
            "EmbeddingBagCollection on every rank"
        )
    shard = ranks.shards.get((ranks.number_of(table.store), table.name))
    if shard is None or shard.table is not table:
        shard = Shard(table, ranks, partitioner, anchor, max_norm)
        ranks.shards[shard.id] = shard
        register(shard)
        enroll(table.store, ranks)
        if ranks.size > 1:
            note_rank_share(table)
    elif shard.partitioner != partitioner:
        raise ValueError(
            f"table '{table.name}' has a layer with another partitioner; give all its layers the "
            "same function"
        )
    shard.check_max_norms(shard.max_norm, max_norm)
    return shard


def expect_gradients(ranks: Ranks) -> None:
    """Call `expect_gradient` on every shard that is being trained."""
    for shard in ranks.shards.values():
        if shard.optimizers and shard.default_anchor.requires_grad:
            shard.expect_gradient()


def _shards(ranks: Ranks, request: Request) -> list[Shard]:
    known = ranks.shards
    return [known[table] for table in request.tables]


@dataclass(frozen=True)
class Lookup(Request):
    """A request to look up or prefetch keys on the ranks that own them."""

    max_norm: float | None
    only_prefetch: bool
    needs_all_passes = False

    def serve(self, ranks: Ranks) -> None:
        self._exchange(ranks, [shard.empty_route for shard in _shards(ranks, self)], None)

    def ask(self, ranks: Ranks, routes: Sequence[Route]) -> list[Tensor]:
        """Return the rows of each route's keys."""
        return self._exchange(ranks, routes, ranks.rendezvous(self, lambda: _counts(routes)))

    def _exchange(
        self, ranks: Ranks, routes: Sequence[Route], payloads: Array | None
    ) -> list[Tensor]:
        shards = _shards(ranks, self)
        if new := [shard for shard in shards if not shard.is_checked]:
            _check(ranks, new)
        sent = _counts(routes)
        received = ranks.all_to_all(sent) if payloads is None else payloads
        asked = ranks.exchange_rows([route.keys for route in routes], sent, received)
        with ranks.failing_together():
            batches = [s.batch(keys, self.max_norm) for s, keys in zip(shards, asked, strict=True)]
            if self.only_prefetch:
                call_all(batches, _c.prefetch_many)
                return []
            for shard, batch in zip(shards, batches, strict=True):
                _check_partitioner(shard, batch.keys)
            rows = [batch.new_rows() for batch in batches]
            call_all(batches, _c.lookup_many)
        return ranks.exchange_rows(rows, received, sent)


def _counts(routes: Sequence[Route]) -> Array:
    return np.stack([route.counts for route in routes], 1)


def _check_partitioner(shard: Shard, keys: Tensor) -> None:
    if shard.partitioner and (shard.owners(keys.cpu().numpy()) != shard.ranks.rank).any():
        raise ValueError(
            f"table '{shard.table.name}': the ranks disagree on where a key belongs; the "
            "partitioner must depend on nothing but the key and the number of ranks"
        )


def _check(ranks: Ranks, shards: Sequence[Shard]) -> None:
    """Raise if the ranks' stores are not the shards that these ranks should own.

    A row on the wrong rank would silently read as its initial value.
    """
    own = []
    with ranks.failing_together():
        for shard in shards:
            table = shard.table
            keys = next(table._scan_keys(SAMPLE_KEYS), (np.empty(0, np.int64),))[0]
            options = vars(table._definition) | {"step": table.step}
            own.append((options, keys[shard.owners(keys) != ranks.rank]))
    of_all_ranks = ranks.gather_objects(own)
    with ranks.failing_together():
        for shard, reports in zip(shards, zip(*of_all_ranks, strict=True), strict=True):
            for rank, (options, foreign_keys) in enumerate(reports):
                _check_report(shard, rank, options, reports[0][0], foreign_keys)
    for shard, (_, foreign_keys) in zip(shards, own, strict=True):
        shard.is_checked = True
        if len(foreign_keys):
            warnings.warn(
                f"table '{shard.table.name}': rank {ranks.rank} has copies of rows that other "
                f"ranks own, such as key {foreign_keys[0]}. They are never read, and would stop "
                "a reshard; give a rank only the keys that embtier.shard_keys assigns to it",
                RuntimeWarning,
                stacklevel=2,
            )


def _check_report(
    shard: Shard, rank: int, options: dict[str, Any], first: dict[str, Any], foreign_keys: Array
) -> None:
    name = shard.table.name
    for option, value in options.items():
        if value != first[option]:
            raise MismatchError(
                f"table '{name}' has {option} {value} on rank {rank}, but {first[option]} on "
                "rank 0; create it alike on every rank, and open the stores of one checkpoint"
            )
    foreign_keys = foreign_keys[shard.owners(foreign_keys) == shard.ranks.rank]
    if len(lost := foreign_keys[~shard.table.contains(Ids(foreign_keys))]):
        raise MismatchError(
            f"table '{name}' has key {lost[0]} on rank {rank}, but it belongs to rank "
            f"{shard.ranks.rank} of {shard.ranks.size}; give each rank its own store, in order, or "
            "reshard the stores for these ranks and this partitioner"
        )


def _summaries(shards: Sequence[Shard]) -> Array:
    return np.stack([shard._summarize() for shard in shards], 1)


def _deliver(ranks: Ranks, shards: Sequence[Shard], payloads: Array | None = None) -> int:
    """Send the unsent gradients to their owners, and return the OR of all ranks' flags."""
    payloads = ranks.all_to_all(_summaries(shards)) if payloads is None else payloads
    flags = np.bitwise_or.reduce(payloads)
    if moving := np.flatnonzero(flags & HAS_UNSENT).tolist():
        routes, rows = zip(*(shards[t]._outgoing() for t in moving), strict=True)
        counts = _counts(routes), payloads[:, moving] >> FLAG_BITS
        keys = ranks.exchange_rows([route.keys for route in routes], *counts)
        for t, *part in zip(moving, keys, ranks.exchange_rows(rows, *counts), strict=True):
            shards[t]._unsent = []
            shards[t]._receive(*part)
    if named := np.flatnonzero(flags & HAS_TEXTS).tolist():
        _deliver_texts(ranks, [shards[t] for t in named])
    for shard, has_gradient in zip(shards, (flags & HAS_GRADIENT).tolist(), strict=True):
        if (
            has_gradient and not shard.parts
            # This rank has cleared its gradient, but must still step so that all shards' steps stay
            # equal.
        ):
            shard.expect_gradient()
        shard._has_gradient, shard._is_delivered = bool(has_gradient), True
    return int(np.bitwise_or.reduce(flags))


def _deliver_texts(ranks: Ranks, shards: Sequence[Shard]) -> None:
    """Send each unsent text to the rank that owns its key: first all the sizes, then the bytes."""
    sizes, data, totals = [], [], []
    for shard in shards:
        texts = Texts.join(shard.unsent_texts) or Texts.of([])
        owners = shard.owners(texts.keys())
        texts = texts.take(np.argsort(owners.astype(np.uint16), kind="stable"))
        counts = np.bincount(owners, minlength=ranks.size)
        sizes.append(torch.from_numpy(texts.sizes()))
        data.append(torch.from_numpy(texts.data))
        totals.append([counts, np.diff(texts.offsets[offsets_of(counts)])])
    sent = np.transpose(totals, (2, 1, 0))  # By rank; then texts or bytes; then by table.
    received = ranks.all_to_all(sent)
    sizes = ranks.exchange_rows(sizes, sent[:, 0], received[:, 0])
    data = ranks.exchange_rows(data, sent[:, 1], received[:, 1])
    for shard, own_sizes, own_data in zip(shards, sizes, data, strict=True):
        shard.unsent_texts = []
        shard.texts.append(Texts(own_data.cpu().numpy(), offsets_of(own_sizes.cpu().numpy())))


@dataclass(frozen=True)
class _Delivery(Request):
    """A request to send all unsent gradients to their owners."""

    def serve(self, ranks: Ranks) -> None:
        _deliver(ranks, _shards(ranks, self))


@dataclass(frozen=True)
class _Norms(Request):
    """A request for gradient norms. It covers all tables, since clipping will ask for each."""

    order: float

    def serve(self, ranks: Ranks) -> None:
        shards = _shards(ranks, self)
        _deliver(ranks, shards)
        with ranks.failing_together():
            own = [shard._local_norm(self.order) for shard in shards]
        norms = np.linalg.norm(ranks.gather(own), self.order or 1, axis=0)
        for shard, norm in zip(shards, norms.tolist(), strict=True):
            shard._norms[self.order] = norm


@contextmanager
def sharded_step(ranks: Ranks, shards: Sequence[Shard]) -> Iterator[None]:
    """Deliver the gradients, and run the block of applies only if they are finite on all ranks."""
    with ranks.reporting_failure():
        for shard in shards:
            shard.is_due()  # This raises if an anchor's grad was replaced.
    settle(ranks)
    sync_point = f"the step of the tables {[shard.table.name for shard in shards]}"
    flags = _deliver(ranks, shards, ranks.rendezvous(sync_point, lambda: _summaries(shards)))
    if flags & MISSED_CHANGES:
        _replay_changes(ranks, shards)
    for shard in shards:
        if not shard._has_gradient:
            shard.clear()
    if flags & (MISSED_CHANGES | MAY_OVERFLOW):
        _check_finite(ranks, shards)
    with ranks.failing_together():
        yield


def _check_finite(ranks: Ranks, shards: Sequence[Shard]) -> None:
    with ranks.failing_together():
        for shard in shards:
            if not shard._local_norm() <= FLOAT32_MAX:
                raise InvalidError(
                    f"table '{shard.table.name}': a gradient from some rank is not finite, so no "
                    "row changed on any; call zero_grad() to skip this step"
                )


def _replay_changes(ranks: Ranks, shards: Sequence[Shard]) -> None:
    """Repeat the other ranks' clipping and scaling on a rank that ran no backward pass.

    That rank had no gradient to change at the time, but has since received some.
    """
    of_all_ranks = ranks.gather_objects([shard._changes for shard in shards])
    for t, shard in enumerate(shards):
        changes = max((each[t] for each in of_all_ranks), key=len)
        for name, arguments, options in changes if shard._missed_changes() else ():
            shard.change(name, *arguments, **options)
