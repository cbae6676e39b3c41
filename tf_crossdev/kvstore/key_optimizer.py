"""Trains one key with a Keras optimizer."""

from typing import Any

import tensorflow as tf

from tf_crossdev._util.tensors.arithmetic import DenseOrSparse
from tf_crossdev.kvstore.values import ShardedValue, SparseValue, StoredValue, plain_variable


class KeyOptimizer:
    """Holds a copy of the user's optimizer, so that each key counts its own steps."""

    def __init__(self, optimizer: Any, key: object, stored: StoredValue) -> None:
        from tf_crossdev.keras import compat  # A store without an optimizer loads no Keras.
        from tf_crossdev.keras.sharded.row_optimizer import RowOptimizer

        if not stored.dtype.is_floating:
            raise TypeError(f"Key {key!r} holds {stored.dtype.name}, which no optimizer can train.")
        if isinstance(stored, ShardedValue) and (optimizer.clipnorm or optimizer.global_clipnorm):
            raise ValueError(
                f"No worker sees the whole gradient of the key {key!r}, so none can clip it by its "
                "norm. Use clipvalue."
            )
        self.stored: Any = stored
        self.columns: list[str] = []  # Those of a sparse key that hold its optimizer state.
        with tf.device(stored.device):
            self._copy = copy = type(optimizer).from_config(optimizer.get_config())
            compat.keep_local(copy)
            if isinstance(stored, SparseValue):
                copy.build([placeholder := plain_variable(tf.zeros([1], stored.dtype))])
                self._by_row = RowOptimizer(copy, placeholder, stored.shard, f"the key {key!r}")
            else:
                copy.build([stored.variable])
        saved = [x for x in copy.variables if x is not compat.learning_rate_of(copy)]
        # The files of a sharded key also hold the placeholder's unused state.
        self.variables = [x.value for x in saved if type(stored) is not SparseValue or not x.ndim]
        compat.share_learning_rate(optimizer, copy)  # So that the user's changes take effect.

    def activate(self) -> list[Any]:
        """Replaces an earlier optimizer's state. Returns the objects that a checkpoint saves."""
        if not isinstance(self.stored, SparseValue):
            return list(self.variables)
        self._by_row.allocate_state(self.stored.shard, keep=self.stored.shard.has_loaded_state)
        self.columns = list(self._by_row.columns)
        if isinstance(self.stored, ShardedValue):  # Its table saves all of its columns.
            return list(self.variables)
        return [*self.variables, *self._by_row.columns.values()]

    def apply(self, merged: DenseOrSparse) -> None:
        if isinstance(self.stored, SparseValue):
            gradient = self.stored.to_slices(merged)
            self._by_row.update(self.stored.shard, gradient, self._copy.learning_rate)
            self._by_row.count_step()
        else:
            self._copy.apply([merged], [self.stored.variable])
