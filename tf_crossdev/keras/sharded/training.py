"""Lets any Keras optimizer train a sharded table.

The table is no variable. Among the model's weights, a variable of one number stands in for it, and
a tape gives that the table's gradient, as `IndexedSlices` by id. At the optimizer those rows go to
their owners, and the stand-in gets their norm in their place. So Keras's own code finds an
overflow, unscales and clips, and what it does to that number is done to the rows.
"""

import contextvars
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_crossdev._util.patching import Original
from tf_crossdev._util.tensors import sparse
from tf_crossdev.errors import CrossDevError
from tf_crossdev.keras import compat
from tf_crossdev.keras.adapters import optimizers
from tf_crossdev.keras.sharded import placeholders
from tf_crossdev.keras.sharded.row_optimizer import RowOptimizer
from tf_crossdev.keras.step.state import step_of
from tf_crossdev.strategy.replica import current_replica
from tf_crossdev.tables import exchange
from tf_crossdev.tables.exchange import Rows
from tf_crossdev.tables.shard import VALUES, Column
from tf_crossdev.tables.table import Table


class _Arrived(NamedTuple):
    rows: Rows | None  # Those that this worker owns. Its first replica applies them.
    norm: tf.Tensor | None  # Of all workers' rows, if the optimizer needs it.


class _Trainer(NamedTuple):
    rule: RowOptimizer
    columns: dict[str, Column]


_arrived: contextvars.ContextVar[dict[Table, _Arrived] | None] = contextvars.ContextVar(
    "", default=None
)
_trainers: weakref.WeakKeyDictionary[Any, weakref.WeakKeyDictionary[Table, _Trainer]]
_trainers = weakref.WeakKeyDictionary()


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
    arrived = _arrived.get()
    if (step := step_of(current_replica())) and step.is_rehearsal:
        arrived = {}
        grads = [tf.zeros([1], x.dtype) if i in tables else x for i, x in enumerate(grads)]
    elif arrived is None:
        own = {table: _rows_of(table, grads[i]) for i, table in tables.items()}
        arrived = _to_owners(optimizer, own)
        for i, table in tables.items():
            norm = arrived[table].norm
            grads[i] = tf.zeros([1], grads[i].dtype) if norm is None else norm
    if arrived and not hasattr(optimizer, "inner_optimizer"):
        compat.build_optimizer(optimizer, weights)
        _update(optimizer, grads, weights, {i: (x, arrived[x]) for i, x in tables.items()})
    token = _arrived.set(arrived)
    try:
        return original(optimizer, grads, given)
    finally:
        _arrived.reset(token)


def _rows_of(table: Table, gradient: Any) -> Rows:
    if not isinstance(gradient, tf.IndexedSlices):
        raise CrossDevError(
            f"The gradient of {table.name} has been made dense on its way to the optimizer. Pass "
            "it on as the tape gave it, or change only its `values`."
        )
    return Rows(tf.cast(gradient.indices, tf.int64), gradient.values)


def _to_owners(optimizer: Any, gradients: dict[Table, Rows]) -> dict[Table, _Arrived]:
    replica, comm = current_replica(), next(iter(gradients)).comm
    own, merges = list(gradients.values()), False
    if replica is not None:
        step, merges = step_of(replica), optimizers.merges_rows(optimizer, replica)
        if replica.is_idle or (step and step.plan.whole_batch and replica.id):
            own = [Rows(ids[:0], values[:0]) for ids, values in own]
    needs_norms = optimizers.needs_norms(optimizer)

    def combine(parts: list[list[Rows]]) -> list[list[_Arrived]]:
        joined = [Rows(*(tf.concat(x, 0) for x in zip(*own, strict=True))) for own in parts]
        came = exchange.to_owners(
            comm, [_merged(x) if merges else x for x in joined], "gradients of sharded tables"
        )
        came = [_merged(x) for x in came] if merges and needs_norms else came
        norms: Sequence[Any] = [None] * len(came)
        if needs_norms:
            squares = [tf.reduce_sum(tf.square(tf.cast(x.values, tf.float64))) for x in came]
            squares = comm.all_reduce(squares, label="norms of sharded tables' gradients")
            norms = [
                tf.cast(tf.sqrt(x)[None], rows.values.dtype)
                for x, rows in zip(squares, came, strict=True)
            ]
        came = [_merged(x) for x in came] if merges and not needs_norms else came
        others = len(parts[0]) - 1
        return [
            [_Arrived(x, norm), *[_Arrived(None, norm)] * others]
            for x, norm in zip(came, norms, strict=True)
        ]

    results = (
        [x[0] for x in combine([[x] for x in own])]
        if replica is None
        else replica.meet(own, combine, are_common=False)
    )
    return dict(zip(gradients, results, strict=True))


def _merged(rows: Rows) -> Rows:
    merged = sparse.merge(tf.IndexedSlices(rows.values, rows.ids), native=True)
    return Rows(merged.indices, merged.values)


def _update(
    optimizer: Any, grads: list[Any], weights: Any, tables: dict[int, tuple[Table, _Arrived]]
) -> None:
    """Before the optimizer's own update, which counts the step."""
    clipped, scale = grads, optimizer.loss_scale_factor or 1
    if optimizer.clipnorm or optimizer.global_clipnorm:
        present = {i: x if scale == 1 else x / scale for i, x in enumerate(grads) if x is not None}
        found = dict(zip(present, compat.clipped(optimizer, list(present.values())), strict=True))
        clipped = [found[i] * scale if i in tables else None for i in range(len(grads))]
    for i, (table, (rows, norm)) in tables.items():
        rule, columns = _trainer(optimizer, weights[i], table)
        if rows is not None:
            gradient = (
                rows.values
                if norm is None
                else rows.values * tf.math.divide_no_nan(clipped[i], norm)
            )
            rule.update(table, list(columns), Rows(rows.ids, gradient), optimizer.learning_rate)


def _trainer(optimizer: Any, stand_in: Any, table: Table) -> _Trainer:
    own = _trainers.setdefault(optimizer, weakref.WeakKeyDictionary())
    if table not in own:
        rule = RowOptimizer(optimizer, stand_in, table.shard.columns[VALUES].blank, table.name)
        with tf.init_scope():  # One that has made steps has been restored, and so has its state.
            is_restored = bool(compat.inner(optimizer.iterations).numpy())
            names = table.state_of(type(optimizer).__name__, rule.blanks, keeps=is_restored)
            own[table] = _Trainer(rule, {name: table.shard.columns[name] for name in names})
    if any(table.shard.columns.get(name) is not x for name, x in own[table].columns.items()):
        raise CrossDevError(
            f"Another optimizer has trained {table.name} since this one did, and a table keeps "
            "the state of only one. Train it with one optimizer."
        )
    return own[table]
