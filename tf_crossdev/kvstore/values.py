"""A key's stored value: a dense variable, sparse rows, or rows sharded over the workers.

The `IndexedSlices` that these classes are given have int64 indices that are distinct and in range.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.tensors import sparse
from tf_crossdev._util.tensors.arithmetic import DenseOrSparse
from tf_crossdev.comm.communicator import Communicator
from tf_crossdev.tables import archive, checkpoints, exchange
from tf_crossdev.tables.portable_shard import PortableShard
from tf_crossdev.tables.shard import VALUES
from tf_crossdev.tables.table import Table

Updater = Callable[
    [DenseOrSparse, tf.Variable], Any
]  # Gets the merged value and the variable to change.


def plain_variable(value: tf.Tensor, shape: Any = None) -> tf.Variable:
    """Returns a new variable that no strategy's scope mirrors."""
    return _tf.ResourceVariable(value, shape=shape, name="stored")


class _KeyValue:
    def __init__(self, first: DenseOrSparse, device: str = "/device:CPU:0") -> None:
        self.shape, self.dtype, self.device = sparse.dense_shape_of(first), first.dtype, device

    def slices(self, ids: tf.Tensor, rows: tf.Tensor) -> tf.IndexedSlices:
        return tf.IndexedSlices(rows, ids, tf.constant(self.shape.as_list(), tf.int64))

    def to_slices(self, value: DenseOrSparse) -> tf.IndexedSlices:
        if isinstance(value, tf.IndexedSlices):
            return value
        return self.slices(tf.range(self.shape[0], dtype=tf.int64), value)

    def to_dense(self, value: DenseOrSparse) -> tf.Tensor:
        if isinstance(value, tf.IndexedSlices):
            return sparse.to_dense(value, tf.constant(self.shape.as_list(), tf.int64))
        return value


class DenseValue(_KeyValue):
    def __init__(self, first: tf.Tensor, device: str) -> None:
        super().__init__(first, device)
        with tf.device(device):
            # A tensor may share its memory with the NumPy array that it was made from.
            self.variable = self.trackable = plain_variable(tf.raw_ops.DeepCopy(x=first))

    def read(self) -> tf.Tensor:
        # TensorFlow copies a variable before it changes one that a tensor still refers to.
        return self.variable.read_value()

    def read_rows(self, ids: tf.Tensor) -> tf.Tensor:
        return self.variable.sparse_read(ids)

    def replace(self, merged: DenseOrSparse) -> None:
        self.variable.assign(tf.raw_ops.DeepCopy(x=self.to_dense(merged)))

    def update(self, merged: DenseOrSparse, updater: Updater) -> None:
        updater(merged, self.variable)


class SparseValue(_KeyValue):
    """Holds only the rows that it has been given, with their optimizer state in further columns."""

    def __init__(self, first: DenseOrSparse) -> None:
        super().__init__(first)
        with tf.device(self.device):
            blank = tf.zeros([1, *self.shape[1:]], self.dtype)
            self._touched_rows = plain_variable(blank, [None, *self.shape[1:]])
        self.shard, self.trackable = self._create_shard(first, blank)

    def _create_shard(self, first: DenseOrSparse, blank: tf.Tensor) -> tuple[Any, Any]:
        """Returns a shard that holds `first`, and the object that saves it in a checkpoint."""
        shard = PortableShard(blank)
        shard.write(VALUES, first.indices, first.values)
        return shard, shard.columns[VALUES]

    def _export(self, column: str) -> Any:
        return self.shard.export(column)

    def read(self, column: str = VALUES) -> DenseOrSparse:
        ids, rows = self._export(column)
        order = tf.argsort(ids)
        return self.slices(tf.gather(ids, order), tf.gather(rows, order))

    def read_rows(self, ids: tf.Tensor) -> tf.Tensor:
        return self.shard.read(VALUES, ids)

    def replace(self, merged: DenseOrSparse, column: str = VALUES) -> None:
        rows = self.to_slices(merged)
        self.shard.write(column, rows.indices, rows.values, replaces=True)

    def update(self, merged: DenseOrSparse, updater: Updater) -> None:
        """Calls `updater` with a variable of just the touched rows, into which `merged` indexes."""
        ids = self.to_slices(merged).indices
        self._touched_rows.assign(self.shard.read(VALUES, ids))
        if isinstance(merged, tf.IndexedSlices):
            positions = tf.range(tf.size(ids, tf.int64))
            merged = tf.IndexedSlices(merged.values, positions, tf.shape(merged.values, tf.int64))
        updater(merged, self._touched_rows)
        self.shard.write(VALUES, ids, self._touched_rows.value())


class ShardedValue(SparseValue):
    """Holds the rows that this worker owns. All workers must read it together."""

    def __init__(self, key: object, first: DenseOrSparse, comm: Communicator) -> None:
        self._name, self.comm = f"the key {key!r}", comm
        self._is_dense = isinstance(first, tf.Tensor)
        super().__init__(first)

    def _create_shard(self, first: DenseOrSparse, blank: tf.Tensor) -> tuple[Any, Any]:
        """Sends worker 0's `first` to the owners of its rows, a piece at a time."""
        checkpoints.register()
        comm, rows = self.comm, self.to_slices(first)
        table = Table(self._name, blank, self.shape[0], lambda: comm)
        label = f"the init of {self._name}\t{self.dtype.name}{self.shape}, {type(first).__name__}"
        (count,) = comm.count([0 if comm.rank else len(rows.values)], label)
        step = max(1, archive.PIECE_BYTES // max(1, blank.numpy().nbytes))
        for start in range(0, count, step):
            span = slice(start, start if comm.rank else start + step)
            piece = self.slices(rows.indices[span], rows.values[span])
            (own,) = exchange.to_owners(comm, [piece], label)
            table.shard.write(VALUES, own.indices, own.values)
        return table.shard, table

    def _export(self, column: str) -> Any:
        if not tf.executing_eagerly():
            raise RuntimeError(f"All rows of {self._name} can be pulled only outside tf.function.")
        self.trackable.barrier("reading all rows of")
        none = tf.zeros([0], tf.int64)
        pieces = [{"ids": none, "0": self.shard.read(column, none)}]
        pieces += archive.pieces(self.trackable, [column])[1]
        return [tf.concat([piece[name] for piece in pieces], 0) for name in ("ids", "0")]

    def read(self, column: str = VALUES) -> DenseOrSparse:
        if not self._is_dense or column != VALUES:
            return super().read(column)
        return tf.ensure_shape(self.read_rows(tf.range(self.shape[0], dtype=tf.int64)), self.shape)

    def read_rows(self, ids: tf.Tensor) -> tf.Tensor:
        return exchange.look_up([exchange.LookupRequest(self.trackable, ids)])[0]

    def replace(self, merged: DenseOrSparse, column: str = VALUES) -> None:
        own = exchange.owned(self.comm, merged.indices)
        ids, rows = tf.gather(merged.indices, own), tf.gather(merged.values, own)
        super().replace(self.slices(ids, rows), column)


StoredValue = DenseValue | SparseValue
