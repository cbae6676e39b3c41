"""Sums, joins and measures `IndexedSlices`.

With `native=True` our own kernels do the work. They are several times faster than TensorFlow's
ops, but run only on this process's CPU and have no gradient.
"""

from collections.abc import Sequence

import tensorflow as tf

from tf_crossdev import _native
from tf_crossdev._util.tensors.arithmetic import DenseOrSparse, divide_and_narrow, widen
from tf_crossdev._util.tensors.rows import with_unknown_rows


def sorted_unique(indices: tf.Tensor, *, native: bool = False) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the distinct indices in ascending order, and each index's position among them."""
    if native:
        op = _native.load("shm").ops.cross_dev_shm_sorted_unique
        distinct, positions = op(tf.cast(indices, tf.int64))
        distinct.set_shape([None])
        positions.set_shape([None])
        return tf.cast(distinct, indices.dtype), positions
    distinct, positions = tf.unique(indices)
    order = tf.argsort(distinct)
    return tf.gather(distinct, order), tf.gather(tf.math.invert_permutation(order), positions)


def sum_rows(
    rows: tf.Tensor,
    positions: tf.Tensor,
    count: tf.Tensor,
    divisor: int | None = None,
    *,
    native: bool = False,
) -> tf.Tensor:
    """Returns `count` rows, each the sum of the rows that have its position."""
    if native and rows.dtype.is_floating:
        arguments = widen(rows), tf.cast(positions, tf.int64), tf.cast(count, tf.int64)
        total = _native.load("shm").ops.cross_dev_shm_sum_rows(*arguments)
        total.set_shape(with_unknown_rows(rows.shape))
    else:
        total = tf.math.unsorted_segment_sum(widen(rows), positions, count)
    return divide_and_narrow(total, divisor, rows.dtype)


def merge(slices: tf.IndexedSlices, *, sort: bool = True, native: bool = False) -> tf.IndexedSlices:
    """Sums the rows that share an index. Without `sort`, they come in any order."""
    if sort or native:
        indices, positions = sorted_unique(slices.indices, native=native)
    else:
        indices, positions = tf.unique(slices.indices)
    rows = sum_rows(slices.values, positions, tf.size(indices), native=native)
    return tf.IndexedSlices(rows, indices, slices.dense_shape)


def concatenate(parts: Sequence[tf.IndexedSlices]) -> tf.IndexedSlices:
    if len(parts) == 1:
        return parts[0]
    index_type = tf.int64 if any(part.indices.dtype == tf.int64 for part in parts) else tf.int32
    return tf.IndexedSlices(
        tf.concat([part.values for part in parts], 0),
        tf.concat([tf.cast(part.indices, index_type) for part in parts], 0),
        next((part.dense_shape for part in parts if part.dense_shape is not None), None),
    )


def to_dense(slices: tf.IndexedSlices, shape: tf.Tensor) -> tf.Tensor:
    """Returns the tensor of the int64 `shape`. An index outside of it is an error."""
    return tf.scatter_nd(tf.cast(slices.indices, tf.int64)[:, None], slices.values, shape)


def dense_shape_of(value: DenseOrSparse) -> tf.TensorShape:
    """Returns the static shape of a tensor, or of the tensor that `IndexedSlices` stand for."""
    if not isinstance(value, tf.IndexedSlices):
        return value.shape
    known = None if value.dense_shape is None else tf.get_static_value(value.dense_shape)
    rows = None if known is None else int(known[0])
    return tf.TensorShape([rows]).concatenate(value.values.shape[1:])
