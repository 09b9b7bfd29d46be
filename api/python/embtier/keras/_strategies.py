"""What tf.distribute means for a table: which strategies can train it, and how replicas join."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

import keras
import tensorflow as tf

from .. import Table
from ._graph import AnyTable
from ._patch import around

Part = TypeVar("Part")

_USE_ANOTHER = (
    "use MirroredStrategy on one machine, or ParameterServerStrategy with tables from "
    "embtier.connect on several"
)


def is_asynchronous() -> bool:
    """Return whether the graph that is being traced may run on many workers at once."""
    return isinstance(tf.distribute.get_strategy(), tf.distribute.ParameterServerStrategy)


def check_strategy(table: AnyTable) -> None:
    """Raise if the present strategy would give each process its own rows, or cannot reach any."""
    strategy = tf.distribute.get_strategy()
    name = type(strategy).__name__
    if is_asynchronous():
        if isinstance(table, Table):
            raise RuntimeError(
                f"table '{table.name}' is in this process, where the workers of a "
                "ParameterServerStrategy cannot reach it; start 'embtier serve --writable', and "
                "create the table on embtier.connect(servers)"
            )
    elif isinstance(strategy, tf.distribute.TPUStrategy | tf.distribute.experimental.TPUStrategy):
        raise RuntimeError(f"a TPU cannot call table '{table.name}'; {_USE_ANOTHER}")
    elif strategy.extended._in_multi_worker_mode():
        raise RuntimeError(
            f"the workers of this {name} cannot join their gradients into one step of table "
            f"'{table.name}'; {_USE_ANOTHER}"
        )


@around(keras.Model, "fit")
@around(keras.Model, "evaluate")
@around(keras.Model, "predict")
def _refuse_without_coordinator(
    call: Callable[..., Any], model: Any, *arguments: Any, **options: Any
) -> Any:
    """Keras 3 would fail too, but with a message about its own dataset."""
    has_workers = isinstance(model.distribute_strategy, tf.distribute.ParameterServerStrategy)
    if has_workers and _has_tables(model):
        raise RuntimeError(
            "Keras 3 has no fit, evaluate or predict under ParameterServerStrategy; write the step "
            "as a tf.function, and pass it to ClusterCoordinator.schedule, or call the model itself"
        )
    return call(model, *arguments, **options)


@around(keras.Model, "_maybe_symbolic_build")
def _build_on_one_replica(
    build: Callable[..., None], model: Any, iterator: Any = None, data_batch: Any = None
) -> None:
    """To learn the inputs' shapes, Keras averages the replicas' batches, which fails on strings,
    on ragged ids, and on batches of different sizes. The first replica's batch serves as well."""
    strategy = model.distribute_strategy
    if iterator is not None and strategy.num_replicas_in_sync > 1 and _has_tables(model):
        for *_, batches in iterator:
            return build(model, None, strategy.experimental_local_results(next(batches))[0])
    return build(model, iterator, data_batch)


def _has_tables(model: Any) -> bool:
    return any(hasattr(each, "embtier_table") for each in model.weights)


def unpartitioned() -> Any:
    """Return a scope that hides new variables from a strategy's variable_partitioner."""
    if not is_asynchronous():
        return nullcontext()
    return tf.distribute.get_strategy().extended.colocate_vars_with(tf.Variable(0))


def replica_number() -> int:
    context = tf.distribute.get_replica_context()
    return 0 if context is None else int(context._replica_id or 0)


def once_for_all_replicas(function: Callable[[list[Part]], None], part: Part) -> None:
    """Wait until every replica has given its part, and then call the function on all of them.

    A part must be an object that tf.nest does not take apart, as it would a list or a tuple.
    """
    context = tf.distribute.get_replica_context()
    if context is None or context.num_replicas_in_sync == 1:
        return function([part])
    context.merge_call(
        lambda strategy, parts: function(list(strategy.experimental_local_results(parts))), (part,)
    )
    return None
