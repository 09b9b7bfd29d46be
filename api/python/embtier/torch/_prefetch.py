"""`Prefetcher`, which overlaps the next batch's reads with the work on the current batch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar

from ._layer import Layer

Item = TypeVar("Item")


class Prefetcher(Generic[Item]):
    """Yields the loader's batches, and starts reading the rows of each one a batch ahead.

    `ids` maps a batch to the input that each layer will get::

        for batch in Prefetcher(loader, lambda batch: {model.users: batch["user"]}):

    The loader runs one batch ahead, so it must not reuse the previous batch's tensors. If it draws
    random numbers, it needs its own generator for a run to resume exactly.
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
        # A loader that is an iterator resumes where the last loop stopped, so the batch that was
        # read ahead must be kept for the next loop.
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
