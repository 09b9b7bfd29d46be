"""`Entry`, the tensor that a state dict holds for a table. It notices when it is saved.

No hook tells that a state dict has been written to a file: safetensors only takes each tensor's
address. So an entry counts as saved by any operation that could let its bytes out. Looking at its
shape is none, and a copy in memory is another `Entry`.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _compat

# The operations, by name, whose result cannot be used to load the rows. "__get__" is any property.
_LOOKS = {
    *("__get__", "__format__", "__hash__", "__len__", "__repr__", "dim", "element_size", "equal"),
    *("is_complex", "is_contiguous", "is_floating_point", "is_pinned", "is_shared", "nelement"),
    *("numel", "size", "storage_offset", "stride", "empty_like", "zeros_like", "get_device"),
}
# Those that return a copy or a view.
_COPIES = {"__deepcopy__", "clone", "contiguous", "cpu", "cuda", "detach", "narrow", "pin_memory"}
# Programs cast a whole state dict to shrink it. That leaves an entry's type as it is.
_CASTS = {"bfloat16", "double", "float", "half", "to"}

# What each entry holds, by its id. These are not attributes, because the asynchronous save of
# torch.distributed.checkpoint would write those to its file.
_contents: dict[int, tuple[Tensor, Callable[[], None]]] = {}


class Entry(Tensor):
    """A uint8 tensor that calls `on_save` before its bytes can leave the process.

    It pickles as a plain tensor.
    """

    @staticmethod
    def of(plain: Tensor, on_save: Callable[[], None]) -> Entry:
        entry: Entry = _compat.as_subclass(Entry, plain)
        _contents[id(entry)] = plain, on_save
        weakref.finalize(entry, _contents.pop, id(entry)).atexit = False
        return entry

    @property
    def plain(self) -> Tensor:
        """The same bytes, which can be read without counting as a save."""
        return _contents[id(self)][0]

    @property
    def on_save(self) -> Callable[[], None]:
        return _contents[id(self)][1]

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        return _run(function, getattr(function, "__name__", ""), arguments, options or {})

    # A few calls, such as torch.tensor(entry), reach only this hook.
    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        return _run(function, "", arguments, options or {})


def _run(function: Any, name: str, arguments: Any, options: Any) -> Any:
    first = arguments[0] if arguments and isinstance(arguments[0], Entry) else None
    is_copy = first is not None and (name in _COPIES or name in _CASTS)
    is_overwritten = first is not None and name == "copy_"

    def unwrap(entry: Entry) -> Tensor:
        if name not in _LOOKS and not (entry is first and (is_copy or is_overwritten)):
            entry.on_save()
        return entry.plain

    if name == "__deepcopy__":  # Its argument is the memo, which must stay the same dict.
        assert first is not None
        return Entry.of(first.plain.clone(), first.on_save)
    arguments, options = _compat.map_instances(Entry, unwrap, (arguments, options))
    result = function(*arguments, **options)
    # A property such as `data` returns a view too.
    if first is None or not isinstance(result, Tensor):
        return result
    if is_copy or is_overwritten or name == "__get__":
        return first if result is first.plain else Entry.of(result.to(torch.uint8), first.on_save)
    return result
