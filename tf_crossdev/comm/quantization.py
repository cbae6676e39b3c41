"""Quantizes values to codes of two bits, and packs sixteen codes into an int32."""

import tensorflow as tf

_SHIFTS = list(range(0, 32, 2))
# What each code stands for, in units of the threshold.
# The fourth stands for a value that is not finite, so that loss scaling still sees it.
_LEVELS = [0.0, 1.0, -1.0, float("nan")]


def quantize(
    values: tf.Tensor, residual: tf.Tensor, threshold: float
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the codes of `values + residual`, and the next residual."""
    total = values + residual
    codes = tf.cast(total >= threshold, tf.int32) + 2 * tf.cast(total <= -threshold, tf.int32)
    finite = tf.math.is_finite(total)
    left = tf.where(finite, total - _dequantize(codes, threshold, total.dtype), residual)
    return tf.where(finite, codes, 3), left


def _dequantize(codes: tf.Tensor, threshold: float, dtype: tf.DType) -> tf.Tensor:
    return tf.gather(tf.constant(_LEVELS, dtype) * threshold, codes)


def pack_codes(codes: tf.Tensor) -> tf.Tensor:
    """Returns a vector of codes as int32 words, the last padded with zeros."""
    padded = tf.pad(codes, [[0, -tf.size(codes, tf.int64) % 16]])
    return tf.reduce_sum(tf.bitwise.left_shift(tf.reshape(padded, [-1, 16]), _SHIFTS), 1)


def _unpack_codes(words: tf.Tensor, count: int) -> tf.Tensor:
    codes = tf.bitwise.bitwise_and(tf.bitwise.right_shift(words[:, None], _SHIFTS), 3)
    return tf.ensure_shape(tf.reshape(codes, [-1])[:count], [count])


def sum_codes(words: tf.Tensor, count: int) -> tf.Tensor:
    """Sums the workers' packed codes, a row of `words` each, in units of the threshold."""
    return tf.foldl(
        lambda total, row: total + _dequantize(_unpack_codes(row, count), 1.0, tf.float32),
        words,
        tf.zeros([count]),
        parallel_iterations=1,
    )
