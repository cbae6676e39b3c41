"""A matrix product whose cost follows a replica's rows, and not the size of the weight."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf

_LEAST_SIDE = 1024  # A smaller weight stays in the cache, however it is read.


def by_transposed(multiply: Callable[..., tf.Tensor], a: Any, b: Any, **options: Any) -> tf.Tensor:
    """`multiply(a, b, **options)`, for TensorFlow's MatMul on a CPU.

    For `a @ b.T`, as in every dense layer's backward pass, its default kernel first copies `b`
    across the grain. For a few rows that takes several times as long as the product, and every
    worker pays it in full. `(b @ a.T).T` reads `b` as it lies.
    """
    is_wide = b.dtype == tf.float32 and b.shape.is_fully_defined() and min(b.shape) >= _LEAST_SIDE
    if (
        not (is_wide and options.get("transpose_b"))
        or options.get("transpose_a")
        or _tf.uses_onednn()
    ):
        return multiply(a, b, **options)
    return tf.cond(
        4 * tf.shape(a)[0] <= min(b.shape),
        lambda: tf.transpose(multiply(b, tf.transpose(a))),
        lambda: multiply(a, b, **options),
    )
