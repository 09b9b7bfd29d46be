"""`load_bundle`, which runs an exported model: its graphs, with the lookups between them.

A bundle is a model that was cut at its embedding layers. Each *stage* has a graph that computes ids
from the model's inputs, and the lookups of those ids. The dense graph then takes the inputs and all
the rows. There is one stage, unless some ids or weights depend on the rows of another lookup.
docs/guide/deploying-models.md describes the files.
"""

from __future__ import annotations

import json
import os
import threading
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from . import _bundle_inputs, _values
from ._arrays import Array
from ._batch import Feature
from ._errors import ClosedError, CorruptError, MismatchError, NotFoundError, UnsupportedError
from ._ids import Ids, keras_keys
from ._shares import check_is_whole
from ._store import open as open_store
from ._table import Table
from ._values import Path, Size

FORMAT = 1
# Triton and TensorFlow Serving both want a model's files in a numbered folder.
FILES = os.path.join("model", "1")
DESCRIPTION = "bundle.json"
DENSE = "dense"

Graph: TypeAlias = Callable[[dict[str, Array]], dict[str, Array]]


def load_bundle(
    path: Path, dram: Size | None = None, *, store: Path | None = None, follow: bool = False
) -> Bundle:
    """Load a folder that `embtier.torch.export` or `embtier.keras.export` wrote.

    It needs onnxruntime for a PyTorch model, and TensorFlow for a Keras model.

    dram: the budget for cached rows, as in `embtier.open`.
    store: read the tables from the store at this path, such as a trainer's, in place of the
        bundle's own.
    follow: move to the store's newest commit at the start of each call.
    """
    return Bundle(os.fsdecode(_values.path("path", path)), dram, store, follow)


class Bundle:
    """An exported model, from `load_bundle`. Call it as you would the model, with NumPy arrays.

    Each call reads all its rows from one commit. Threads may share a bundle: their lookups take
    turns, and their dense graphs run at the same time.
    """

    def __init__(self, path: str, dram: Size | None, store: Path | None, follow: bool) -> None:
        self._follows = _values.flag("follow", follow)
        folder = path if os.path.isfile(os.path.join(path, DESCRIPTION)) else f"{path}/{FILES}"
        self.description: dict[str, Any] = _read_description(path, folder)
        """The contents of bundle.json."""
        names = [*(stage["graph"] for stage in self.description["stages"]), DENSE]
        load = _RUNTIMES[self.description["runtime"]]
        *self._stage_graphs, self._dense_graph = load(folder, names)
        self._lock = threading.Lock()
        self._has_own_store = store is None
        place = os.path.join(folder, "store") if store is None else _values.path("store", store)
        self._store = open_store(place, dram, readonly=True, max_batch=0)
        self._tables: dict[str, Table] = {}
        try:
            self._find_tables(reads_keys=True)
        except BaseException:
            self.close()
            raise

    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        """Return the model's outputs: an array, or a tuple or dict of them, as the model does.

        Pass the inputs as the model takes them, or one after another, or by name.
        """
        return _nest(self.description["outputs"], self.run(*arrays, **named))

    def run(self, /, *arrays: Any, **named: Any) -> dict[str, Array]:
        """Do what a call does, but return the outputs by the names that servers give them."""
        return self._dense_graph(self.dense_inputs(*arrays, **named))

    def dense_inputs(self, /, *arrays: Any, **named: Any) -> dict[str, Array]:
        """Return what the dense graph takes, by name: the model's inputs, and their rows."""
        feeds = _bundle_inputs.read(self.description, arrays, named)
        with self._lock:
            if self._store.closed:
                raise ClosedError("the bundle is closed; load it again with embtier.load_bundle")
            if self._follows:
                self._move()
            tables = self._tables or self._find_tables()
            for stage, graph in zip(self.description["stages"], self._stage_graphs, strict=True):
                ids, lookups = graph(feeds), stage["lookups"]
                features = [self._feature(each, tables[each["table"]], ids) for each in lookups]
                rows = self._store.lookup_many(features)
                feeds.update(zip((each["rows"] for each in lookups), rows, strict=True))
        return feeds

    def refresh(self) -> None:
        """Move the tables to their store's newest commit. The dense weights stay."""
        with self._lock:
            self._move()
            self._find_tables(reads_keys=True)

    def close(self) -> None:
        """Free the cache, and close the store."""
        with self._lock:
            self._store.close()

    def __enter__(self) -> Bundle:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _move(self) -> None:
        self._tables = {}  # A publish may replace them.
        if self._has_own_store:
            # Another store at this path would be another export's, and go with other dense weights.
            self._store.refresh()
        else:
            self._store.reopen()

    def _find_tables(self, reads_keys: bool = False) -> dict[str, Table]:
        found = self._store.tables
        for name, facts in self.description["tables"].items():
            if name not in found:
                raise NotFoundError(
                    f"the model reads the table '{name}', but the store {self._store.path!r} has "
                    f"only {list(found)}; name the model's store, and have its writer commit"
                )
            table = found[name]
            has = table.dim, table._key_type, table._row_dtype.name
            if has != (needs := (facts["dim"], facts["key_type"], "float32")):
                raise MismatchError(
                    f"table '{name}' has the dim, key type and values {has}, but the model needs "
                    f"{needs}; roll the store back, or export the model that goes with it"
                )
            if not self._has_own_store:
                check_is_whole(table, reads_keys)
        self._tables = found
        return found

    def _feature(self, lookup: dict[str, Any], table: Table, given: dict[str, Array]) -> Feature:
        keys, padding_key = given[lookup["ids"]], lookup["padding_key"]
        ids: Any = Ids(keras_keys(table, keys)) if keys.dtype == object else keys
        # An attached table refuses a key outside its tensor, and so must the bundle's copy of it.
        limit = self.description["tables"][table.name].get("key_limit")
        if limit is not None and self._has_own_store:
            keys = np.asarray(ids)
            if len(outside := keys[((keys < 0) | (keys >= limit)) & (keys != padding_key)]):
                raise ValueError(
                    f"table '{table.name}' has the keys 0 to {limit - 1:,}, but got {outside[0]}"
                )
        return Feature(
            table,
            ids,
            given.get(lookup.get("offsets", "")),
            combiner=lookup.get("mode", "sum"),
            weights=given.get(lookup.get("weights", "")),
            padding_key=padding_key,
            max_norm=lookup["max_norm"],
        )


def _read_description(path: str, folder: str) -> dict[str, Any]:
    file = os.path.join(folder, DESCRIPTION)
    try:
        with open(file, "rb") as opened:
            description: dict[str, Any] = json.load(opened)
        number = description["format"]
    except (FileNotFoundError, NotADirectoryError):
        raise NotFoundError(
            f"{path!r} is not a bundle, since it has no {FILES}/{DESCRIPTION}; name a folder that "
            "embtier.torch.export or embtier.keras.export wrote"
        ) from None
    except (ValueError, KeyError, TypeError) as error:
        raise CorruptError(f"{file} is damaged ({error}); export the model again") from None
    if number != FORMAT:
        raise UnsupportedError(
            f"{path!r} has bundle format {number}, but this embtier reads {FORMAT}; upgrade embtier"
        )
    if (runtime := description.get("runtime")) not in _RUNTIMES:
        raise UnsupportedError(f"{path!r} has graphs for the runtime {runtime!r}; upgrade embtier")
    return description


def _nest(names: Any, arrays: Mapping[str, Array]) -> Any:
    if isinstance(names, dict):
        return {key: _nest(each, arrays) for key, each in names.items()}
    if isinstance(names, list):
        return tuple(_nest(each, arrays) for each in names)
    return None if names is None else arrays[names]


def _onnx_graphs(folder: str, names: list[str]) -> list[Graph]:
    try:
        import onnxruntime
    except ModuleNotFoundError as error:
        raise ImportError("this bundle's graphs are ONNX; run pip install onnxruntime") from error

    def load(name: str) -> Graph:
        options = onnxruntime.SessionOptions()
        # A graph's idle threads would otherwise take the cores from the lookups and the next graph.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = onnxruntime.InferenceSession(
            os.path.join(folder, f"{name}.onnx"), options, ["CPUExecutionProvider"]
        )
        outputs = [each.name for each in session.get_outputs()]
        return lambda feeds: dict(zip(outputs, session.run(outputs, feeds), strict=True))

    return [load(name) for name in names]


def _saved_model_graphs(folder: str, names: list[str]) -> list[Graph]:
    try:
        import tensorflow as tf
    except ModuleNotFoundError as error:
        raise ImportError("this bundle has a SavedModel; run pip install tensorflow") from error

    saved = tf.saved_model.load(folder)

    def load(name: str) -> Graph:
        def run(feeds: dict[str, Array]) -> dict[str, Array]:
            # A signature does not keep the model's variables alive, so this refers to the model.
            signature = saved.signatures["serving_default" if name == DENSE else name]
            outputs = signature(**{key: tf.constant(each) for key, each in feeds.items()})
            return {key: np.asarray(each.numpy()) for key, each in outputs.items()}

        return run

    return [load(name) for name in names]


_RUNTIMES = {"onnx": _onnx_graphs, "saved_model": _saved_model_graphs}
