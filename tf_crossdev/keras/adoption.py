"""Takes over Keras variables that a script has made outside of the strategy's scope."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from tf_crossdev import _tf
from tf_crossdev.comm import any_tensor


def _parts(variable: Any) -> tuple[tf.Variable, ...]:
    inner = variable._value
    return inner.values if isinstance(inner, _tf.DistributedVariable) else (inner,)


def adopt(strategy: tf.distribute.Strategy, variables: Iterable[Any]) -> bool:
    """Distributes those that are not yet, with the chief's values. Returns whether any was."""
    adopted = False
    for variable in variables:
        if getattr(variable._value, "_distribute_strategy", None) is strategy:
            continue
        old = _parts(variable)[0]
        with tf.init_scope():
            value = old.read_value()
        with strategy.scope():
            variable._initialize(value)
        _parts(variable)[0]._unique_id = old._unique_id  # By which optimizers know it.
        adopted = True
    return adopted


def copy_from_chief(strategy: tf.distribute.Strategy, variables: Iterable[Any], label: str) -> None:
    """Also finds out whether the workers have built different models."""
    comm, parts = strategy.extended.comm, [_parts(variable) for variable in variables]
    if comm.size == 1:
        return
    comm.barrier(f"{label}, {len(parts)} variables")
    values = any_tensor.broadcast(comm, [own[0].value() for own in parts], label)
    if comm.rank != 0:
        for own, value in zip(parts, values, strict=True):
            for part in own:
                part.assign(value, read_value=False)
