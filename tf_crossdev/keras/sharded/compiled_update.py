"""The primitive by which a compiled step sends a table's gradient to its owners and applies it."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_crossdev._util.tensors import sparse
from tf_crossdev.compiler import primitives, sparse_rows
from tf_crossdev.compiler.collectives import Collectives, Parts
from tf_crossdev.compiler.graph import Node
from tf_crossdev.compiler.layouts import REPLICATED, Choice, Split
from tf_crossdev.compiler.primitives import Call, Primitive
from tf_crossdev.keras.adapters import optimizers, updates
from tf_crossdev.keras.sharded.row_optimizer import RowOptimizer
from tf_crossdev.strategy.replica import current_replica
from tf_crossdev.tables import exchange
from tf_crossdev.tables.table import Table


def note_lookup(rows: tf.Tensor, ids: tf.Tensor) -> None:
    """Records that the rows of a gradient belong to these ids, for `pieces_of`."""
    rows.gradient_for = ids


def pieces_of(gradient: tf.IndexedSlices) -> list[tf.IndexedSlices]:
    """Takes apart what a tape has joined of several lookups, so that each piece can stay split."""
    rows, ids = _joined(gradient.values), _joined(gradient.indices)
    pairs = list(zip(rows, ids, strict=False))
    if len(rows) == len(ids) and all(getattr(x, "gradient_for", None) is y for x, y in pairs):
        return [tf.IndexedSlices(*pair) for pair in pairs]
    return [gradient]


def _joined(tensor: tf.Tensor) -> list[tf.Tensor]:
    op = tensor.op
    if op.type != "ConcatV2" or tf.get_static_value(op.inputs[-1]) != 0:
        return [tensor]
    return [x for piece in op.inputs[:-1] for x in _joined(piece)]


def add(
    optimizer: Any, placeholder: Any, table: Table, by_row: RowOptimizer, pieces: Sequence[Any]
) -> None:
    """Adds the update of a table to the trace."""
    replica = current_replica()
    merges_rows = bool(replica and optimizers.merges_rows(optimizer, replica))
    update = _TableUpdate(table, by_row, merges_rows)
    update.reads = [updates.handle_of(x) for x in optimizer.variables]
    update.writes = [updates.handle_of(placeholder)]
    given = [x for rows in pieces for x in (rows.values, tf.cast(rows.indices, tf.int64))]
    primitives.call(update, [*given, tf.convert_to_tensor(optimizer.learning_rate)])


class _TableUpdate(Primitive):
    collectives, merges = 1, True

    def __init__(self, table: Table, by_row: RowOptimizer, merges_rows: bool) -> None:
        self.table, self.by_row, self._merges_rows = table, by_row, merges_rows

    def choose(self, node: Node) -> Choice:
        pairs = zip(node.inputs[:-1:2], node.inputs[1::2], strict=True)
        layouts = [x for pair in pairs for x in [sparse_rows.layout_of_rows(pair)] * 2]
        return Choice([*layouts, REPLICATED], [])

    def merged(self, rows: tf.IndexedSlices) -> tf.IndexedSlices:
        return sparse.merge(rows, native=True) if self._merges_rows else rows

    def emit(self, calls: Sequence[Call], group: Collectives) -> list[list[Parts]]:
        own = []
        for node, inputs in calls:
            pieces = []
            for i in range(0, len(inputs) - 1, 2):
                is_sent = isinstance(node.choice.inputs[i], Split) or group.comm.rank == 0
                for rows, ids in zip(inputs[i], inputs[i + 1], strict=True):
                    pieces.append(tf.IndexedSlices(*(x if is_sent else x[:0] for x in (rows, ids))))
            own.append(node.primitive.merged(sparse.concatenate(pieces)))
        owned = exchange.to_owners(self.table.comm, own, "the gradients of sharded tables")
        for (node, inputs), rows in zip(calls, owned, strict=True):
            update = node.primitive
            update.by_row.update(update.table.shard, update.merged(rows), inputs[-1][0])
        return [[] for _ in calls]
