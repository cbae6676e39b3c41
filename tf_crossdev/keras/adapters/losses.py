"""Makes the mean of a Keras loss inside `strategy.run` a replica's part of the global mean."""

from typing import Any

import tensorflow as tf

from tf_crossdev._util.patching import Original
from tf_crossdev.errors import CrossDevError
from tf_crossdev.keras import compat
from tf_crossdev.strategy import averages

_MEANS = ("mean", "mean_with_sample_weight", "sum_over_batch_size")
_NO_COUNT = (
    "A masked or weighted mean needs the count of all replicas, which it cannot ask for under XLA, "
    "or in a nested function on several devices. Take the loss outside of that, or use "
    "strategy.function."
)


def reduce(
    original: Original,
    values: Any,
    sample_weight: Any = None,
    mask: Any = None,
    reduction: Any = "sum_over_batch_size",
    dtype: Any = None,
) -> Any:
    replica = averages.one_of_several()
    if replica is None or reduction not in _MEANS or compat.in_stateless_scope():
        return original(values, sample_weight, mask, reduction, dtype)
    each = original(values, sample_weight, mask, None, dtype)
    if each.shape.rank == 0:  # Keras leaves it as it is.
        return each
    size = tf.size(each, out_type=tf.int64)
    counts = [size]
    if reduction == "mean_with_sample_weight":
        weights = compat.apply_mask(sample_weight, mask, "float32", None)
        counts = counts if weights is None else [tf.reduce_sum(tf.cast(weights, tf.float64))]
    elif mask is not None:
        counts += [tf.reduce_sum(tf.cast(mask, tf.float64)), tf.size(mask, out_type=tf.int64)]
    if (found := averages.totals(replica, counts)) is None:
        if counts[-1] is not size:
            raise CrossDevError(_NO_COUNT)
        return original(values, sample_weight, mask, reduction, dtype)
    divisor = found[0] * tf.math.divide_no_nan(*found[1:]) if found[1:] else found[0]
    return tf.math.divide_no_nan(tf.reduce_sum(each), tf.cast(divisor, each.dtype))
