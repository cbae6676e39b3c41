"""All-reduces a list of dense and sparse values across workers.

Dense values take one all-reduce. If there are sparse ones, two gathers come first, of all their
indices and of their rows. From the indices every worker sees alike how much the tables' rows
overlap. Where that is much, the rows skip the gather and join the all-reduce, as a dense block of
just the touched rows.

A worker whose values are all dense knows nothing of the gathers, which are therefore optional:
when they are cancelled, or show that some worker holds a value dense, the block is the whole
table.
"""

from collections.abc import Callable

import tensorflow as tf

from tf_crossdev._util.tensors import sparse
from tf_crossdev._util.tensors.arithmetic import DenseOrSparse, divide_and_narrow, widen
from tf_crossdev.comm.communicator import Communicator

AllReduce = Callable[[list[tf.Tensor]], list[tf.Tensor]]


def sum_across(
    comm: Communicator,
    values: list[DenseOrSparse],
    all_reduce: AllReduce,
    divisor: int,
    merge_rows: bool,
    label: str,
) -> list[DenseOrSparse]:
    """Returns the sums. `all_reduce` runs on `comm`, and divides floats by `divisor`."""
    if not any(isinstance(value, tf.IndexedSlices) for value in values):
        return all_reduce(values)
    # The collective engine serves NCCL, remote sessions, and installations without our library.
    native = comm.engine != "collective"
    parts = [
        _Sparse(value, merge_rows, native) if isinstance(value, tf.IndexedSlices) else _Dense(value)
        for value in values
    ]
    held_dense = tf.constant([[isinstance(part, _Dense) for part in parts]])
    (*indices, dense_on), counts = comm.all_gather(
        [*(part.indices for part in parts), held_dense],
        label=f"the indices of {label}",
        optional=True,
    )
    whole = tf.logical_or(counts[0, 0] < 0, tf.reduce_any(dense_on, 0))
    for i, part in enumerate(parts):
        if isinstance(part, _Sparse):
            part.plan(indices[i], tf.reduce_sum(counts[i, : comm.rank]), whole[i])

    rows, _ = comm.all_gather(
        [*(part.rows for part in parts), *(part.height_check for part in parts)],
        label=f"the rows of {label}",
        optional=True,
    )
    blocks = all_reduce([part.block for part in parts])
    return [
        part.result(rows[i], blocks[i], divisor) if isinstance(part, _Sparse) else blocks[i]
        for i, part in enumerate(parts)
    ]


def _no_rows_like(tensor: tf.Tensor) -> tf.Tensor:
    return tf.zeros(tf.concat([[0], tf.shape(tensor)[1:]], 0), tensor.dtype)


def _height_check(height: tf.Tensor) -> tf.Tensor:
    """Returns an empty tensor whose shape makes the workers compare their tables' heights."""
    return tf.zeros(tf.concat([tf.zeros([1], tf.int64), tf.cast(height, tf.int64)], 0), tf.bool)


class _Dense:
    def __init__(self, tensor: tf.Tensor) -> None:
        self.indices = tf.zeros([0], tf.int64)
        self.rows = _no_rows_like(tensor)
        self.height_check = _height_check(tf.shape(tensor, tf.int64)[:1])
        self.block = tensor


class _Sparse:
    def __init__(self, slices: tf.IndexedSlices, merge_rows: bool, native: bool) -> None:
        self._own = sparse.merge(slices, sort=False, native=native) if merge_rows else slices
        self._merge_rows, self._native = merge_rows, native
        self.indices = tf.cast(self._own.indices, tf.int64)
        shape = slices.dense_shape
        self._height = tf.zeros([1], tf.int64) if shape is None else tf.cast(shape[:1], tf.int64)
        self.height_check = _height_check(self._height)

    def plan(self, everyones: tf.Tensor, own_start: tf.Tensor, whole: tf.Tensor) -> None:
        """Sets `rows` and `block`, of which one is empty."""
        if self._merge_rows:
            touched, self._positions = sparse.sorted_unique(everyones, native=self._native)
            own = self._positions[own_start : own_start + tf.size(self.indices, tf.int64)]
            own = tf.cast(own, tf.int64)
            # An all-reduce moves each touched row about twice, but needs no sum afterwards.
            overlap_much = 2 * tf.size(everyones, tf.int64) >= 3 * tf.size(touched, tf.int64)
            self._as_block = tf.logical_or(whole, overlap_much)
        else:
            touched, own, self._as_block = everyones, self.indices, whole
        self._touched, own = tf.cond(
            whole, lambda: (tf.range(self._height[0]), self.indices), lambda: (touched, own)
        )
        rows, none = self._own.values, _no_rows_like(self._own.values)
        self.rows, self.block = tf.cond(
            self._as_block,
            lambda: (none, self._sum_rows(rows, own)),
            lambda: (rows, none),
        )

    def result(self, everyones: tf.Tensor, block: tf.Tensor, divisor: int) -> tf.IndexedSlices:
        by = None if block.dtype.is_integer else divisor

        def from_rows() -> tf.Tensor:
            if not self._merge_rows:
                return divide_and_narrow(widen(everyones), by, everyones.dtype)
            return self._sum_rows(everyones, self._positions, by)

        rows = tf.cond(self._as_block, lambda: block, from_rows)
        if not tf.executing_eagerly():
            rows.set_shape(tf.TensorShape([None]).concatenate(self._own.values.shape[1:]))
        return tf.IndexedSlices(rows, self._narrow_indices(), self._own.dense_shape)

    def _sum_rows(self, rows: tf.Tensor, positions: tf.Tensor, by: int | None = None) -> tf.Tensor:
        count = tf.size(self._touched, tf.int64)
        return sparse.sum_rows(rows, positions, count, by, native=self._native)

    def _narrow_indices(self) -> tf.Tensor:
        if self._own.indices.dtype == tf.int64:
            return self._touched
        fits = tf.debugging.assert_less(
            self._touched,
            tf.constant(2**31, tf.int64),
            "Another worker's row index does not fit this worker's int32 indices; use int64.",
        )
        with tf.control_dependencies([fits]):
            return tf.cast(self._touched, tf.int32)
