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
from tf_crossdev.compiler import primitives, sparse_rows
from tf_crossdev.errors import CrossDevError
from tf_crossdev.keras import compat
from tf_crossdev.keras.adapters import optimizers
from tf_crossdev.keras.sharded import compiled_update, placeholders
from tf_crossdev.keras.sharded.row_optimizer import RowOptimizer
from tf_crossdev.strategy.replica import current_replica
from tf_crossdev.tables import exchange
from tf_crossdev.tables.table import Table


class _OwnGradient(NamedTuple):
    # Those that this worker owns, on its first replica. In a compiled step, all, in pieces.
    rows: list[tf.IndexedSlices]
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
    if received is None:
        own = {table: _as_slices(table, grads[i]) for i, table in tables.items()}
        received = (_deferred if primitives.is_tracing() else _to_owners)(optimizer, own)
        for i, table in tables.items():
            norm = received[table].norm
            grads[i] = tf.zeros([1], grads[i].dtype) if norm is None else norm
    if not hasattr(optimizer, "inner_optimizer"):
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
    return gradient


def _needs_norms(optimizer: Any) -> bool:
    """Whether what it does to one row of a gradient depends on the others."""
    wraps = hasattr(optimizer, "inner_optimizer")
    return bool(wraps or optimizer.clipnorm or optimizer.global_clipnorm)


def _norm(squares: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return tf.cast(tf.sqrt(squares)[None], dtype)


def _squares(rows: tf.IndexedSlices) -> tf.Tensor:
    return tf.reduce_sum(tf.square(tf.cast(rows.values, tf.float64)))


def _deferred(optimizer: Any, gradients: dict[Table, tf.IndexedSlices]) -> _OwnGradients:
    """In a compiled step the rows go to their owners only with the update."""
    settings, found = compat.strategy_of_optimizer(optimizer).extended.settings, {}
    for table, gradient in gradients.items():
        pieces, norm = compiled_update.pieces_of(gradient), None
        if _needs_norms(optimizer):
            counted = [sparse_rows.merged(gradient)] if settings.merge_rows is True else pieces
            norm = _norm(tf.add_n(list(map(_squares, counted))), gradient.dtype)
        found[table] = _OwnGradient(pieces, norm)
    return found


def _to_owners(optimizer: Any, gradients: dict[Table, tf.IndexedSlices]) -> _OwnGradients:
    replica, comm = current_replica(), next(iter(gradients)).comm
    own = [tf.IndexedSlices(x.values, tf.cast(x.indices, tf.int64)) for x in gradients.values()]
    merges = replica is not None and optimizers.merges_rows(optimizer, replica)
    if replica is not None and replica.is_whole_step and replica.id:  # All have all rows.
        own = [tf.IndexedSlices(x.values[:0], x.indices[:0]) for x in own]

    def merged(slices: list[tf.IndexedSlices]) -> list[tf.IndexedSlices]:
        return [sparse.merge(x, native=True) for x in slices] if merges else slices

    def combine(parts: list[list[tf.IndexedSlices]]) -> list[list[_OwnGradient]]:
        joined = merged([sparse.concatenate(own) for own in parts])
        owned = merged(exchange.to_owners(comm, joined, "the gradients of sharded tables"))
        norms: Sequence[Any] = [None] * len(owned)
        if _needs_norms(optimizer):
            label = "the gradient norms of sharded tables"
            squares = comm.all_reduce(list(map(_squares, owned)), label=label)
            norms = [_norm(x, rows.dtype) for x, rows in zip(squares, owned, strict=True)]
        others = len(parts[0]) - 1
        return [
            [_OwnGradient([x], norm), *[_OwnGradient([], norm)] * others]
            for x, norm in zip(owned, norms, strict=True)
        ]

    if replica is None:
        results = [x[0] for x in combine([[x] for x in own])]
    else:
        results = replica.merge(own, combine)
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
        if norm is not None:
            rows = [scaled(x, tf.math.divide_no_nan(clipped[i], norm)) for x in rows]
        if primitives.is_tracing():
            compiled_update.add(optimizer, weights[i], table, by_row, rows)
        elif rows:
            by_row.update(table.shard, rows[0], optimizer.learning_rate)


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
