"""How a key's value is stored: whole, or as just the rows that it holds."""

import abc
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.tensors import sparse
from tf_crossdev._util.tensors.arithmetic import Value

Update = Callable[[Value, tf.Variable], Any]  # Gets the merged value and what it applies to.


def plain_variable(value: tf.Tensor, shape: Any = None) -> tf.Variable:
    """Made directly, so that no strategy's scope mirrors it."""
    return _tf.ResourceVariable(value, shape=shape, name="stored")


class Rows(abc.ABC):
    """Rows by index, and a variable in which some of them can be worked on."""

    window: tf.Variable

    @abc.abstractmethod
    def read(self, indices: tf.Tensor) -> tf.Tensor: ...

    @abc.abstractmethod
    def write(self, indices: tf.Tensor, rows: tf.Tensor) -> None: ...

    @abc.abstractmethod
    def all(self) -> tuple[tf.Tensor, tf.Tensor]: ...

    @abc.abstractmethod
    def replace(self, indices: tf.Tensor, rows: tf.Tensor) -> None: ...


class RowTable(Rows):
    """In TensorFlow's hash table, which needs no library of ours and is part of a format."""

    def __init__(self, default_row: tf.Tensor) -> None:
        self._shape, self._dtype = default_row.shape, default_row.dtype
        # TensorFlow's tables hold only 32- and 64-bit numbers; these hold the others exactly.
        self._held_as = self._dtype
        if self._dtype.size < 4:
            self._held_as = tf.float32 if self._dtype.is_floating else tf.int32
        default = tf.reshape(tf.cast(default_row, self._held_as), [-1])
        with tf.device("/device:CPU:0"):
            self.table = tf.lookup.experimental.MutableHashTable(tf.int64, self._held_as, default)
        self.window = plain_variable(default_row[None], [None, *self._shape])

    def read(self, indices: tf.Tensor) -> tf.Tensor:
        return self._as_rows(self.table.lookup(indices))

    def write(self, indices: tf.Tensor, rows: tf.Tensor) -> None:
        flat = tf.reshape(tf.cast(rows, self._held_as), [-1, self._shape.num_elements()])
        self.table.insert(indices, flat)

    def all(self) -> tuple[tf.Tensor, tf.Tensor]:
        indices, flat = self.table.export()
        indices = tf.reshape(indices, [-1])
        order = tf.argsort(indices)
        return tf.gather(indices, order), tf.gather(self._as_rows(flat), order)

    def replace(self, indices: tf.Tensor, rows: tf.Tensor) -> None:
        self.table.remove(self.table.export()[0])
        self.write(indices, rows)

    def _as_rows(self, flat: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.reshape(flat, [-1, *self._shape]), self._dtype)


class Stored(abc.ABC):
    """Sparse values that it is given have int64 indices that are unique and in range."""

    shape: tf.TensorShape
    dtype: tf.DType
    device: str
    trackable: Any

    @abc.abstractmethod
    def read(self) -> Value: ...

    @abc.abstractmethod
    def rows(self, indices: tf.Tensor) -> tf.Tensor: ...

    @abc.abstractmethod
    def replace(self, merged: Value) -> None: ...

    @abc.abstractmethod
    def update(self, merged: Value, update: Update, beside: list[RowTable]) -> None:
        """`beside` holds more rows that `update` uses, such as an optimizer's."""

    def slices(self, indices: tf.Tensor, rows: tf.Tensor) -> tf.IndexedSlices:
        return tf.IndexedSlices(rows, indices, tf.constant(self.shape.as_list(), tf.int64))

    def dense(self, value: Value) -> tf.Tensor:
        if isinstance(value, tf.IndexedSlices):
            return sparse.to_dense(value, tf.constant(self.shape.as_list(), tf.int64))
        return value


class Whole(Stored):
    def __init__(self, value: tf.Tensor, device: str) -> None:
        self.shape, self.dtype, self.device = value.shape, value.dtype, device
        with tf.device(device):
            # A tensor may share its memory with the NumPy array that it was made from.
            self.variable = self.trackable = plain_variable(tf.raw_ops.DeepCopy(x=value))

    def read(self) -> tf.Tensor:
        # TensorFlow copies a variable before it changes one that a tensor still refers to.
        return self.variable.read_value()

    def rows(self, indices: tf.Tensor) -> tf.Tensor:
        return self.variable.sparse_read(indices)

    def replace(self, merged: Value) -> None:
        self.variable.assign(tf.raw_ops.DeepCopy(x=self.dense(merged)))

    def update(self, merged: Value, update: Update, beside: list[RowTable]) -> None:
        update(merged, self.variable)


class ByRow(Stored):
    def __init__(self, value: tf.IndexedSlices, shape: tf.TensorShape) -> None:
        self.shape, self.dtype, self.device = shape, value.dtype, "/device:CPU:0"
        held = RowTable(tf.zeros(shape[1:], value.dtype))
        held.write(value.indices, value.values)
        self.held: Rows = held
        self.trackable = held.table

    def read(self) -> Value:
        return self.slices(*self.held.all())

    def rows(self, indices: tf.Tensor) -> tf.Tensor:
        return self.held.read(indices)

    def replace(self, merged: Value) -> None:
        self.held.replace(*self.touched(merged))

    def update(self, merged: Value, update: Update, beside: list[RowTable]) -> None:
        """`update` sees a small table of just the touched rows."""
        indices, rows = self.touched(merged)
        for table in (self.held, *beside):
            table.window.assign(table.read(indices))
        if isinstance(merged, tf.IndexedSlices):
            positions = tf.range(tf.size(indices, tf.int64))
            merged = tf.IndexedSlices(rows, positions, tf.shape(rows, tf.int64))
        update(merged, self.held.window)
        for table in (self.held, *beside):
            table.write(indices, table.window.value())

    def touched(self, merged: Value) -> tuple[tf.Tensor, tf.Tensor]:
        if isinstance(merged, tf.IndexedSlices):
            return merged.indices, merged.values
        return tf.range(self.shape[0], dtype=tf.int64), merged
