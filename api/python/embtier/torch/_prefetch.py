"""A DataLoader wrapper that overlaps the next batch's reads with this batch's work."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar

from ._layer import Layer

Item = TypeVar("Item")


class Prefetcher(Generic[Item]):
    """Yields the loader's batches, and starts reading the rows of each one a batch ahead.

    `ids` tells which layer will get which input::

        for batch in Prefetcher(loader, lambda batch: {model.users: batch["user"]}):

    The loader runs one batch ahead. So it must not write a batch over the previous one's tensors,
    and if it draws random numbers it needs a generator of its own for a run to resume exactly.
    """

    def __init__(self, loader: Iterable[Item], ids: Callable[[Item], Mapping[Any, Any]]) -> None:
        if not callable(ids) or hasattr(ids, "forward"):
            raise TypeError(f"ids is a {type(ids).__name__}, but must be {_EXPECTED}")
        self.loader = loader
        self._ids = ids
        self._waiting: list[Item] = []

    def __len__(self) -> int:
        return len(self.loader)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Item]:
        # An iterator goes on where the last loop left it, so the batch that was ahead is next.
        waiting = self._waiting if isinstance(self.loader, Iterator) else []
        for batch in self.loader:
            inputs = self._ids(batch)
            if not isinstance(inputs, Mapping) or not all(isinstance(k, Layer) for k in inputs):
                raise TypeError(f"ids must be {_EXPECTED}")
            for layer, ids in inputs.items():
                layer.prefetch(ids)
            waiting.append(batch)
            if len(waiting) == 2:
                yield waiting.pop(0)
        if waiting:
            yield waiting.pop()


_EXPECTED = (
    "a function from a batch to a dict of embtier layers and their inputs, "
    "such as lambda batch: {model.users: batch[0]}"
)
