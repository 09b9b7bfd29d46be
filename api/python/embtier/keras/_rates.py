"""The learning rate of a table's step.

By default a table's own rate is scaled as the Keras optimizer's has been: by the ratio of that
optimizer's present rate to its *base rate*. The base rate is the number with which the optimizer
was made, or the peak of its schedule.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from ._anchor import TrainedTable
from ._graph import Tensor
from ._patch import around

FOLLOW_OPTIMIZER = "optimizer"
Schedule = keras.optimizers.schedules.LearningRateSchedule

_SAVED_BASE_RATE = "embtier_base_rate"


@dataclass(eq=False)
class BaseRate:
    """An optimizer's base rate. Graphs refer to this object, since a load may change the value."""

    value: float | None = None


_base_rates: weakref.WeakKeyDictionary[Any, BaseRate] = weakref.WeakKeyDictionary()


def base_rate(optimizer: Any) -> BaseRate:
    return _base_rates.setdefault(optimizer, BaseRate())


def source_rate(trained: TrainedTable, optimizer: Any) -> Tensor:
    """Return the part of a table's rate that the graph computes, for `table_rate` to finish."""
    rate = trained.learning_rate
    if rate is None and base_rate(optimizer).value is None:
        with tf.init_scope():
            given = optimizer._learning_rate
            base = _peak(given) if isinstance(given, Schedule) else _number(optimizer.learning_rate)
        base_rate(optimizer).value = base
    if rate in (None, FOLLOW_OPTIMIZER):
        rate = optimizer.learning_rate
    elif callable(rate):
        rate = rate(optimizer.iterations)
    return _float64(rate)


def table_rate(trained: TrainedTable, source: float, base: float | None) -> float:
    if trained.learning_rate is not None or source == 0:
        return source
    if base is None or not 0 < base < math.inf:
        raise ValueError(
            f"the rate of table '{trained.table.name}' is scaled as the Keras optimizer's is, but "
            f"that began at, or rises to, {base}; make the optimizer with its usual rate, or give "
            f'the layer learning_rate="{FOLLOW_OPTIMIZER}" or a number'
        )
    return trained.table.optimizer.lr * (source / base)


def _float64(rate: Any) -> Tensor:
    return tf.cast(tf.convert_to_tensor(rate, dtype_hint=tf.float64), tf.float64)


def _number(rate: Any) -> float:
    return float(_float64(rate))


def _peak(schedule: Any) -> float:
    """Return a schedule's highest rate. Its first would be far too low if it warms up."""
    steps = [0, *(2**power for power in range(25))]
    while True:
        rates = np.array([_number(schedule(tf.constant(step, tf.int64))) for step in steps])
        best = int(np.nanargmax(rates))
        low, high = steps[max(best - 1, 0)], steps[min(best + 1, len(steps) - 1)]
        if high - low <= 2:
            return float(rates[best])
        steps = sorted({steps[best], *(low + (high - low) * i // 8 for i in range(9))})


@around(keras.optimizers.Optimizer, "__init__")
def _note_base_rate(
    create: Callable[..., None], optimizer: Any, *arguments: Any, **options: Any
) -> None:
    """A callback may change the rate before the first step, so it is noted here."""
    create(optimizer, *arguments, **options)
    rate = arguments[0] if arguments else options["learning_rate"]
    if isinstance(rate, float):
        base_rate(optimizer).value = float(np.asarray(rate, optimizer._learning_rate.dtype))


@around(keras.optimizers.Optimizer, "save_own_variables")
def _save_base_rate(save: Callable[..., None], optimizer: Any, store: Any) -> None:
    """A loaded optimizer is made with its last rate, so the file must have its base rate too."""
    save(optimizer, store)
    has_tables = any(hasattr(each, "embtier_table") for each in optimizer._trainable_variables)
    if has_tables and (base := base_rate(optimizer).value) is not None:
        store[_SAVED_BASE_RATE] = np.float64(base)


@around(keras.optimizers.Optimizer, "load_own_variables")
def _load_base_rate(load: Callable[..., None], optimizer: Any, store: Any) -> None:
    names = set(store.keys())
    if _SAVED_BASE_RATE in names:
        names.remove(_SAVED_BASE_RATE)
        if len(names) == len(optimizer.variables):  # Otherwise Keras skips the optimizer.
            base_rate(optimizer).value = float(np.array(store[_SAVED_BASE_RATE]))
        store = {name: store[name] for name in names}
    load(optimizer, store)
