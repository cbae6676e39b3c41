"""Rows by id in TensorFlow's own hash tables, for a table that one worker holds whole.

It is slower than `Shard`, but it needs no native library, and TensorFlow itself can save it.
"""

from typing import Any

import tensorflow as tf

from tf_crossdev.tables.shard import VALUES


class PortableShard:
    """See `Shard` for the methods. Each column is a hash table, and checkpoints hold it as such."""

    has_loaded_state = False

    def __init__(self, blank: tf.Tensor) -> None:
        self.blank, self._stored_dtype = blank, blank.dtype
        if blank.dtype.size < 4:  # The hash tables hold only 32- and 64-bit numbers.
            self._stored_dtype = tf.float32 if blank.dtype.is_floating else tf.int32
        self.columns: dict[str, Any] = {}
        self.add_column(VALUES, blank)

    def add_column(self, name: str, blank: tf.Tensor) -> None:
        dtype, default = self._stored_dtype, self._flatten(blank)[0]
        with tf.device("/device:CPU:0"):
            self.columns[name] = tf.lookup.experimental.MutableHashTable(tf.int64, dtype, default)

    def drop_column(self, name: str) -> None:
        del self.columns[name]

    def read(self, name: str, ids: tf.Tensor) -> tf.Tensor:
        return self._unflatten(self.columns[name].lookup(ids))

    def write(self, name: str, ids: tf.Tensor, rows: tf.Tensor, *, replaces: bool = False) -> None:
        column = self.columns[name]
        if replaces:
            column.remove(column.export()[0])
        column.insert(ids, self._flatten(rows))

    def export(self, name: str) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the ids that have been written to a column, in any order, and their rows."""
        ids, flat = self.columns[name].export()
        return tf.reshape(ids, [-1]), self._unflatten(flat)

    def _flatten(self, rows: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tf.cast(rows, self._stored_dtype), [-1, self.blank.shape.num_elements()])

    def _unflatten(self, flat: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.reshape(flat, [-1, *self.blank.shape[1:]]), self.blank.dtype)
