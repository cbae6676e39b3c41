"""Lets any Keras optimizer train a sharded table.

The table is not a variable. A placeholder of one number stands for it among the model's weights,
and a tape gives that the table's gradient, as `IndexedSlices` by id. The optimizer sends those rows
to their owners, and gives the placeholder their norm as its gradient. So Keras's own code finds an
overflow, unscales and clips, and the rows are scaled as that number was.
"""

import contextvars
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_crossdev._util.patching import Original
from tf_crossdev._util.tensors import sparse
from tf_crossdev._util.tensors.arithmetic import scaled
from tf_crossdev.errors import CrossDevError
from tf_crossdev.keras import compat
from tf_crossdev.keras.adapters import optimizers
from tf_crossdev.keras.sharded import placeholders
from tf_crossdev.keras.sharded.row_optimizer import RowOptimizer
from tf_crossdev.keras.step.state import step_of
from tf_crossdev.strategy.replica import current_replica
from tf_crossdev.tables import exchange
from tf_crossdev.tables.table import Table


class _OwnGradient(NamedTuple):
    rows: tf.IndexedSlices | None  # Those that this worker owns. Its first replica applies them.
    norm: tf.Tensor | None  # Of all workers' rows, if the optimizer needs it.


_OwnGradients = dict[Table, _OwnGradient]
# Passes them from a `LossScaleOptimizer` to its inner optimizer.
_received = contextvars.ContextVar[_OwnGradients | None]("received", default=None)
_row_optimizers: weakref.WeakKeyDictionary[Any, weakref.WeakKeyDictionary[Table, RowOptimizer]]
_row_optimizers = weakref.WeakKeyDictionary()


def apply(original: Original, optimizer: Any, grads: Any, trainable_variables: Any = None) -> Any:
    given = None if trainable_variables is None else list(trainable_variables)
    weights, grads = compat.variables_built_for(optimizer) if given is None else given, list(grads)
    tables = {
        i: table
        for i, (gradient, weight) in enumerate(zip(grads, weights, strict=False))
        if gradient is not None and (table := placeholders.table_of(weight))
    }
    if not tables:
        return original(optimizer, grads, given)
    received = _received.get()
    if (step := step_of(current_replica())) and step.is_rehearsal:
        received = {}
        grads = [tf.zeros([1], x.dtype) if i in tables else x for i, x in enumerate(grads)]
    elif received is None:
        own = {table: _as_slices(table, grads[i]) for i, table in tables.items()}
        received = _to_owners(optimizer, own)
        for i, table in tables.items():
            norm = received[table].norm
            grads[i] = tf.zeros([1], grads[i].dtype) if norm is None else norm
    if received and not hasattr(optimizer, "inner_optimizer"):
        compat.build_optimizer(optimizer, weights)
        _update_rows(optimizer, grads, weights, {i: (x, received[x]) for i, x in tables.items()})
    token = _received.set(received)
    try:
        return original(optimizer, grads, given)
    finally:
        _received.reset(token)


def _as_slices(table: Table, gradient: Any) -> tf.IndexedSlices:
    if not isinstance(gradient, tf.IndexedSlices):
        raise CrossDevError(
            f"The gradient of {table.name} has been made dense on its way to the optimizer. Pass "
            "it on as the tape gave it, or change only its `values`."
        )
    return tf.IndexedSlices(gradient.values, tf.cast(gradient.indices, tf.int64))


def _to_owners(optimizer: Any, gradients: dict[Table, tf.IndexedSlices]) -> _OwnGradients:
    replica, comm = current_replica(), next(iter(gradients)).comm
    own, merges = list(gradients.values()), False
    if replica is not None:
        step, merges = step_of(replica), optimizers.merges_rows(optimizer, replica)
        if replica.is_idle or (step and step.plan.whole_batch and replica.id):
            own = [tf.IndexedSlices(x.values[:0], x.indices[:0]) for x in own]
    needs_norms = optimizers.needs_norms(optimizer)

    def merged(slices: list[tf.IndexedSlices]) -> list[tf.IndexedSlices]:
        return [sparse.merge(x, native=True) for x in slices] if merges else slices

    def combine(parts: list[list[tf.IndexedSlices]]) -> list[list[_OwnGradient]]:
        joined = merged([sparse.concatenate(own) for own in parts])
        owned = merged(exchange.to_owners(comm, joined, "the gradients of sharded tables"))
        norms: Sequence[Any] = [None] * len(owned)
        if needs_norms:
            squares = [tf.reduce_sum(tf.square(tf.cast(x.values, tf.float64))) for x in owned]
            squares = comm.all_reduce(squares, label="the gradient norms of sharded tables")
            norms = [
                tf.cast(tf.sqrt(x)[None], rows.values.dtype)
                for x, rows in zip(squares, owned, strict=True)
            ]
        others = len(parts[0]) - 1
        return [
            [_OwnGradient(x, norm), *[_OwnGradient(None, norm)] * others]
            for x, norm in zip(owned, norms, strict=True)
        ]

    if replica is None:
        results = [x[0] for x in combine([[x] for x in own])]
    else:
        results = replica.meet(own, combine, are_common=False)
    return dict(zip(gradients, results, strict=True))


def _update_rows(
    optimizer: Any, grads: list[Any], weights: Any, tables: dict[int, tuple[Table, _OwnGradient]]
) -> None:
    """Updates the tables. It must come before the optimizer's own update, which counts the step."""
    clipped, scale = grads, optimizer.loss_scale_factor or 1
    if optimizer.clipnorm or optimizer.global_clipnorm:
        present = {i: x if scale == 1 else x / scale for i, x in enumerate(grads) if x is not None}
        found = dict(zip(present, compat.clipped(optimizer, list(present.values())), strict=True))
        clipped = [found[i] * scale if i in tables else None for i in range(len(grads))]
    for i, (table, (rows, norm)) in tables.items():
        by_row = _row_optimizer(optimizer, weights[i], table)
        if rows is not None:
            rows = rows if norm is None else scaled(rows, tf.math.divide_no_nan(clipped[i], norm))
            by_row.update(table.shard, rows, optimizer.learning_rate)


def _row_optimizer(optimizer: Any, placeholder: Any, table: Table) -> RowOptimizer:
    own = _row_optimizers.setdefault(optimizer, weakref.WeakKeyDictionary())
    if table not in own:
        own[table] = RowOptimizer(optimizer, placeholder, table.shard, table.name)
        if own[table].blanks:  # An optimizer without state leaves that of another in place.
            with tf.init_scope():  # One that has made steps has been restored, with its state.
                is_restored = bool(compat.tf_variable(optimizer.iterations).numpy())
                own[table].allocate_state(table.shard, keep=is_restored)
    if any(table.shard.columns.get(name) is not x for name, x in own[table].columns.items()):
        raise CrossDevError(
            f"Another optimizer has trained {table.name} since this one did, and a table keeps "
            "the state of only one. Train it with one optimizer."
        )
    return own[table]
