"""A Keras optimizer's state for one key."""

from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.tensors.arithmetic import Value
from tf_crossdev.kvstore.sharded import Sharded, ShardedOptimizer
from tf_crossdev.kvstore.tables import ByRow, RowTable, Stored, Whole, plain_variable


class KeyOptimizer:
    """A copy of the user's optimizer, so that each key counts its own steps."""

    def __init__(self, optimizer: Any, key: object, stored: Stored) -> None:
        from tf_crossdev.keras import compat  # A store without an optimizer loads no Keras.

        self.stored = stored
        self.row_tables: list[RowTable] = []
        with tf.device(stored.device):
            self._copy = type(optimizer).from_config(optimizer.get_config())
            own_rate = compat.learning_rate_of(self._copy)
            if isinstance(stored, Whole):
                self._copy.build([stored.variable])
            elif isinstance(stored, ByRow):
                self._build_by_row(key, stored)
        # Shared, so that the user's changes to it take effect.
        compat.share_learning_rate(optimizer, self._copy)
        windows = [table.window for table in self.row_tables]
        self.variables = [
            variable.value
            for variable in self._copy.variables
            if variable is not own_rate and not any(variable.value is window for window in windows)
        ]
        self.trackables = [*self.variables, *(rows.table for rows in self.row_tables)]

    def _build_by_row(self, key: object, stored: ByRow) -> None:
        """Builds it for one row, and then lets each slot show the rows that a push touches."""
        from tf_crossdev.keras import compat

        one_row = plain_variable(tf.zeros([1, *stored.shape[1:]], stored.dtype))
        _tf.give_key(one_row, _tf.key_of(stored.held.window))
        copy = self._copy
        copy.build([one_row])
        slots = [variable for variable in copy.variables if variable.ndim]
        uses_all_rows = copy.use_ema or copy.gradient_accumulation_steps
        if uses_all_rows or any(slot.shape != one_row.shape for slot in slots):
            raise ValueError(
                f"Key {key!r} is stored sparse, but this {type(copy).__name__} keeps state that "
                "spans rows. Use an optimizer that treats each row by itself, or a dense init."
            )
        for slot in slots:
            self.row_tables.append(RowTable(slot.value[0]))
            compat.redirect(slot, self.row_tables[-1].window)

    def apply(self, merged: Value) -> None:
        def update(gradient: Value, variable: tf.Variable) -> None:
            if isinstance(self.stored, ByRow) and isinstance(gradient, tf.IndexedSlices):
                gradient = gradient.values  # It has every row of the window.
            self._copy.apply([gradient], [variable])

        self.stored.update(merged, update, self.row_tables)


AnyOptimizer = KeyOptimizer | ShardedOptimizer


def optimizer_for(optimizer: Any, key: object, stored: Stored) -> AnyOptimizer:
    if not stored.dtype.is_floating:
        raise TypeError(f"Key {key!r} holds {stored.dtype.name}, which an optimizer cannot train.")
    if isinstance(stored, Sharded):
        return ShardedOptimizer(optimizer, stored)
    return KeyOptimizer(optimizer, key, stored)
