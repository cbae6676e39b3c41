"""Checks on sizes and indices that other workers have sent inside of tensors."""

from collections.abc import Sequence

import tensorflow as tf

from tf_crossdev.errors import CrossDevError


def required(holds: tf.Tensor, what: str, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Returns `tensors` once all of `holds` is true, or else fails and says `what` was sent."""
    message = (
        f"A worker sent malformed data: {what}. Check that all workers run the same version of "
        "tf_crossdev."
    )
    if tf.executing_eagerly():
        if not holds.numpy().all():
            raise CrossDevError(message)
        return list(tensors)
    with tf.control_dependencies(
        [tf.raw_ops.Assert(condition=tf.reduce_all(holds), data=[message])]
    ):
        return [tf.identity(x) for x in tensors]


def add_up(counts: tf.Tensor, totals: tf.Tensor) -> tf.Tensor:
    """Returns whether `counts` are in range and add up to `totals`, along their last axis."""
    counts, totals = tf.cast(counts, tf.int64), tf.cast(totals, tf.int64)
    in_range = (counts >= 0) & (counts <= totals[..., None])
    return tf.reduce_all(in_range, -1) & (tf.reduce_sum(counts, -1) == totals)


def heights(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    """Returns the number of rows of each tensor, as a vector."""
    return tf.stack([tf.shape(x, tf.int64)[0] for x in tensors])
