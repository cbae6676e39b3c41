"""Keys whose rows, with their optimizer state, are divided among the workers."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_crossdev._util.tensors import sparse
from tf_crossdev._util.tensors.arithmetic import Value
from tf_crossdev.comm.communicator import Communicator
from tf_crossdev.kvstore.tables import ByRow, Rows, plain_variable
from tf_crossdev.tables import archive, checkpoints, exchange
from tf_crossdev.tables.shard import VALUES
from tf_crossdev.tables.table import Table


class Column(Rows):
    """`read` and `write` are for ids that this worker owns; `all` takes all workers."""

    def __init__(self, table: Table, name: str) -> None:
        self._table, self._name = table, name
        blank = table.shard.columns[name].blank
        self.window = plain_variable(blank, [None, *blank.shape[1:]])

    def read(self, indices: tf.Tensor) -> tf.Tensor:
        return self._table.shard.read(self._name, indices)

    def write(self, indices: tf.Tensor, rows: tf.Tensor) -> None:
        self._table.shard.write(self._name, indices, rows)

    def all(self) -> tuple[tf.Tensor, tf.Tensor]:
        if not tf.executing_eagerly():
            raise RuntimeError(
                f"All rows of {self._table.name} can be pulled only outside of tf.function."
            )
        self._table.meet("reading all of")
        none = tf.zeros([0], tf.int64)
        pieces = [
            {"ids": none, "0": self.read(none)},
            *archive.pieces(self._table, [self._name])[1],
        ]
        indices, rows = (tf.concat([piece[name] for piece in pieces], 0) for name in ("ids", "0"))
        order = tf.argsort(indices)
        return tf.gather(indices, order), tf.gather(rows, order)

    def replace(self, indices: tf.Tensor, rows: tf.Tensor) -> None:
        own = exchange.owned(self._table.comm, indices)
        indices, rows = tf.gather(indices, own), tf.gather(rows, own)
        self._table.shard.write(self._name, indices, rows, replaces=True)


class Sharded(ByRow):
    """What it is given to store are this worker's own rows. All workers read it together."""

    def __init__(self, key: object, first: Value, comm: Communicator) -> None:
        """It takes worker 0's `first`, a piece at a time."""
        self._is_dense = isinstance(first, tf.Tensor)
        self.shape = first.shape if self._is_dense else sparse.dense_shape_of(first)
        self.dtype, self.device = first.dtype, "/device:CPU:0"
        blank = tf.zeros([1, *self.shape[1:]], self.dtype)
        checkpoints.register()
        self.table = self.trackable = Table(f"the key {key!r}", blank, self.shape[0], lambda: comm)
        self.held = Column(self.table, VALUES)

        rows = first if self._is_dense else first.values
        label = f"sharded init of {key!r}, {self.dtype.name}{self.shape}, {type(first).__name__}"
        (count,) = comm.count([0 if comm.rank else len(rows)], label)
        step = max(1, archive.PIECE_BYTES // max(1, blank.numpy().nbytes))
        for start in range(0, count, step):
            end = start if comm.rank else min(count, start + step)
            ids = (
                tf.range(start, end, dtype=tf.int64) if self._is_dense else first.indices[start:end]
            )
            self.held.write(
                *exchange.to_owners(comm, [exchange.Rows(ids, rows[start:end])], label)[0]
            )

    def read(self) -> Value:
        if not self._is_dense:
            return super().read()
        return tf.ensure_shape(self.rows(tf.range(self.shape[0], dtype=tf.int64)), self.shape)

    def rows(self, indices: tf.Tensor) -> tf.Tensor:
        return exchange.look_up([exchange.Request(self.table, indices)])[0]


def sums_at_owners(stored: Sequence[Sharded], values: Sequence[Value], label: str) -> list[Value]:
    """The sums over all workers, of the rows that this one owns. One round."""
    own = [
        exchange.Rows(*entry.touched(value)) for entry, value in zip(stored, values, strict=True)
    ]
    came = exchange.to_owners(stored[0].table.comm, own, label)
    return [
        sparse.merge(entry.slices(*rows), native=True)
        for entry, rows in zip(stored, came, strict=True)
    ]


class ShardedOptimizer:
    """Like `KeyOptimizer`. A copy of the user's optimizer counts the steps, on a stand-in."""

    def __init__(self, optimizer: Any, stored: Sharded) -> None:
        from tf_crossdev.keras import compat  # A store without an optimizer loads no Keras.
        from tf_crossdev.keras.sharded.row_optimizer import RowOptimizer

        self.stored = stored
        table = self._table = stored.table
        if optimizer.clipnorm or optimizer.global_clipnorm:
            raise ValueError(
                f"No worker sees the whole gradient of {table.name}, so none can clip it by its "
                "norm. Use clipvalue."
            )
        self._copy = type(optimizer).from_config(optimizer.get_config())
        self._stand_in, own_rate = (
            plain_variable(tf.zeros([1], stored.dtype)),
            compat.learning_rate_of(self._copy),
        )
        self._copy.build([self._stand_in])
        self._rule = RowOptimizer(
            self._copy, self._stand_in, table.shard.columns[VALUES].blank, table.name
        )
        compat.share_learning_rate(optimizer, self._copy)
        self.variables = self.trackables = [
            x.value for x in self._copy.variables if x is not own_rate
        ]

    def take_over(self) -> None:
        """The state starts afresh, unless a checkpoint has been restored for it."""
        table = self._table
        self._columns = table.state_of(
            type(self._copy).__name__, self._rule.blanks, keeps=table.has_loaded_state
        )
        for name in set(table.shard.columns) - {VALUES, *self._columns}:
            table.shard.drop_column(name)
        self.row_tables = [Column(table, name) for name in self._columns]

    def apply(self, merged: tf.IndexedSlices) -> None:
        self._rule.update(
            self._table,
            self._columns,
            exchange.Rows(merged.indices, merged.values),
            self._copy.learning_rate,
        )
        self._copy.apply([tf.zeros_like(self._stand_in)], [self._stand_in])
