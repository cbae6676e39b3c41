"""Faster forms of a replica's product with a large weight, for TensorFlow's CPU kernels."""

from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.threads import intra_op_threads

_PANEL = 256  # Columns.
_LEAST_ROWS = 64  # With fewer, cutting the weight into panels costs more than it saves.
_LEAST_WIDE_SIDE = 1024  # A smaller weight stays in the cache, however it is read.


def _is_wide(shape: Any, transposed: bool) -> bool:
    return transposed and min(shape) >= _LEAST_WIDE_SIDE


def _has_panels(shape: Any, transposed: bool) -> bool:
    depth, columns = shape[::-1] if transposed else shape
    is_large = depth >= _PANEL and columns >= 2 * _PANEL
    return is_large and intra_op_threads() == 1 and not _tf.uses_onednn()


def suits(shape: Any, dtype: tf.DType, transposed: bool) -> bool:
    """Whether `product` may be faster than `tf.matmul` for a weight of this shape."""
    if dtype != tf.float32 or not all(isinstance(x, int) for x in shape):
        return False
    return _is_wide(shape, transposed) or _has_panels(shape, transposed)


def product(x: tf.Tensor, weight: tf.Tensor, transposed: bool, rows: int) -> tf.Tensor:
    """Returns `x @ weight`, or `x @ weight.T`, for an `x` of about so many `rows`.

    On one thread the default kernel is a quarter slower than on panels of the weight that fit the
    cache. Both it and oneDNN first copy a transposed weight across the grain, which for a few rows
    can take longer than the product; `(weight @ x.T).T` reads it as it lies.
    """
    shape, axis = weight.shape.as_list(), 0 if transposed else 1
    if _is_wide(shape, transposed) and 4 * rows <= min(shape):
        # The check keeps Grappler from folding the transposition into the product.
        return tf.transpose(weight @ tf.ensure_shape(tf.transpose(x), [shape[1], None]))
    if _has_panels(shape, transposed) and rows >= _LEAST_ROWS:
        panels = tf.split(weight, [*[_PANEL] * (shape[axis] // _PANEL - 1), -1], axis)
        return tf.concat([tf.matmul(x, panel, transpose_b=transposed) for panel in panels], 1)
    return tf.matmul(x, weight, transpose_b=transposed)
