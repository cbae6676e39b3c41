"""This worker's rows of a table, in the native library. Nothing here runs a collective."""

import itertools
import weakref
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_crossdev import _native
from tf_crossdev._util.tensors.rows import with_unknown_rows
from tf_crossdev.comm.ordering import ProgramOrder

VALUES = "values"  # The column that every table has. The others hold an optimizer's state.


class Column(NamedTuple):
    number: int
    blank: tf.Tensor  # Of shape [1, ...]: what a row holds until it is written.


class Shard:
    def __init__(self, blank: tf.Tensor) -> None:
        self._ops, self._native = _native.load("shm")
        self._id = self._native.crossdev_new_table()
        weakref.finalize(self, self._native.crossdev_release_table, self._id).atexit = False
        self._order, self._numbers = ProgramOrder(), itertools.count()
        self.blank, self.columns = blank, dict[str, Column]()
        # Returns the rows from which an id that was never written picks its value, by a hash.
        self.sample: Callable[[], tf.Tensor] = lambda: blank
        self.has_loaded_state = False  # A file has brought state for an optimizer yet to come.
        self.add_column(VALUES, blank)

    def __len__(self) -> int:
        return int(self._native.crossdev_table_ids(self._id, 0, 0, None))

    def ids(self, first: int, most: int) -> tf.Tensor:
        """Returns up to `most` ids from position `first`, in the order of their first writes."""
        found = np.empty(max(0, min(most, len(self) - first)), np.int64)
        self._native.crossdev_table_ids(self._id, first, found.size, found.ctypes.data)
        return tf.constant(found)

    def add_column(self, name: str, blank: tf.Tensor) -> None:
        """Adds a blank column, or replaces one. A function traced with the old one then fails."""
        self.drop_column(name)
        self.columns[name], data = Column(next(self._numbers), blank), blank.numpy().tobytes()
        self._native.crossdev_add_column(self._id, self.columns[name].number, data, len(data))

    def drop_column(self, name: str) -> None:
        if name in self.columns:
            self._native.crossdev_drop_column(self._id, self.columns.pop(name).number)

    def clear(self) -> None:
        self._native.crossdev_clear_table(self._id)

    def read(self, name: str, ids: tf.Tensor) -> tf.Tensor:
        number, blank = self.columns[name]
        op, sample = self._ops.cross_dev_shm_read_rows, self.sample() if name == VALUES else blank
        rows = self._order.run(lambda handle: op(ids, sample, handle, self._id, number))
        if not tf.executing_eagerly():
            rows.set_shape(with_unknown_rows(blank.shape))
        return rows

    def write(self, name: str, ids: tf.Tensor, rows: tf.Tensor, *, replaces: bool = False) -> None:
        """Writes rows; for a repeated id, the last wins. `replaces` makes all other rows blank."""
        op, number = self._ops.cross_dev_shm_write_rows, self.columns[name].number
        self._order.run(lambda handle: op(ids, rows, handle, self._id, number, int(replaces)))


def by_owner(ids: tf.Tensor, workers: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the order that sorts ids by the worker that owns them, and how many each owns."""
    order, counts = _native.load("shm").ops.cross_dev_shm_by_owner(ids, workers)
    return tf.ensure_shape(order, [None]), tf.ensure_shape(counts, [workers])


def may_overlap(rank: int, size: int, other_rank: int, other_size: int) -> bool:
    """Returns whether workers of two groups can own the same id. See _native/tables/table.h."""
    start, other_start = rank * other_size, other_rank * size
    return start < other_start + size and other_start < start + other_size
