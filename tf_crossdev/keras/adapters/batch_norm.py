"""Implements `sync_batch_norm` for `BatchNormalization`.

A compiled step has the global batch's statistics by itself, so only False needs code there. A loop
on `strategy.run` has each replica's, so only True does.
"""

from typing import Any

import keras
import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.patching import Original
from tf_crossdev.compiler import primitives
from tf_crossdev.keras import compat
from tf_crossdev.strategy.replica import current_replica, divided_replica


def call(
    original: Original, layer: Any, inputs: Any, training: Any = None, mask: Any = None
) -> Any:
    """With `sync_batch_norm=False`, normalizes each replica's rows by their own statistics."""
    replica, axes = current_replica(), compat.reduction_axes(layer)
    is_local = replica is not None and not replica.strategy.extended.settings.sync_batch_norm
    is_local &= not (layer.synchronized or getattr(layer, "renorm", False)) and 0 in axes
    if not (is_local and training and layer.trainable and primitives.is_tracing()):
        return original(layer, inputs, training, mask)
    x = tf.cast(inputs, keras.backend.result_type(inputs.dtype, "float32"))
    counted = None if mask is None else tf.cast(mask, x.dtype)[..., None] * tf.ones_like(x)

    def average(values: tf.Tensor) -> tf.Tensor:
        return _mean_over_share(tf.reduce_mean(values, [i for i in axes if i], keepdims=True))

    def moment(values: tf.Tensor) -> tf.Tensor:
        if counted is None:
            return average(values)
        return tf.math.divide_no_nan(
            average(tf.math.multiply_no_nan(values, counted)), average(counted)
        )

    mean = moment(x)
    variance = moment(tf.math.squared_difference(x, tf.stop_gradient(mean)))
    for moving, own in (layer.moving_mean, mean), (layer.moving_variance, variance):
        new = tf.cast(tf.reduce_mean(own, axes), moving.dtype)
        moving.assign(tf.cast(moving, new.dtype) * layer.momentum + new * (1 - layer.momentum))
    shape = [1 if i in axes else -1 for i in range(x.shape.rank)]
    offset, scale = (
        tf.reshape(tf.cast(getattr(layer, name), x.dtype), shape) if is_used else None
        for name, is_used in (("beta", layer.center), ("gamma", layer.scale))
    )
    normalized = tf.nn.batch_normalization(x, mean, variance, offset, scale, layer.epsilon)
    return tf.cast(normalized, layer.compute_dtype)


def _mean_over_share(x: tf.Tensor) -> tf.Tensor:
    """Gives each row the mean over its replica's rows. That map is its own transpose."""
    means = primitives.call("MeanOverShare", [x], [x])
    return _tf.identity_with_gradient(means, [x], lambda dy: [_mean_over_share(dy)])[0]


def moments(original: Original, layer: Any, inputs: tf.Tensor, mask: Any) -> Any:
    """On a replica of `strategy.run`. Unlike Keras's, they suit a mask, and a share of no rows."""
    if (replica := divided_replica()) is None or compat.in_stateless_scope():
        return original(layer, inputs, mask)
    axes = compat.reduction_axes(layer)
    is_global = layer.synchronized or replica.strategy.extended.settings.sync_batch_norm
    moving = [tf.cast(x, inputs.dtype) for x in (layer.moving_mean, layer.moving_variance)]

    def over_rows(x: tf.Tensor) -> tf.Tensor:
        x = x if mask is None else tf.where(tf.cast(mask, tf.bool)[..., None], x, tf.zeros_like(x))
        return tf.reduce_sum(x, axes, keepdims=True)

    if mask is None:
        count = tf.cast(tf.reduce_prod(tf.gather(tf.shape(inputs, tf.int64), axes)), inputs.dtype)
    else:
        count = over_rows(tf.ones_like(inputs))
    total = over_rows(inputs)
    mean = tf.math.divide_no_nan(total, count)
    squares = over_rows(tf.math.squared_difference(inputs, tf.stop_gradient(mean)))
    if is_global:
        # One all-reduce. About 0, the squares keep their precision only in 64 bits.
        count, total, squares = (tf.cast(x, tf.float64) for x in (count, total, squares))
        squares += tf.math.divide_no_nan(total * total, count)
        count, total, squares = replica.differentiable_sum(
            [count, total, squares], "batch normalization"
        )
        squares -= tf.math.divide_no_nan(total * total, count)
    if mask is not None:
        count += keras.config.epsilon()
    own = [tf.math.divide_no_nan(x, count) for x in (total, tf.maximum(squares, 0))]
    own = [tf.reshape(tf.cast(x, inputs.dtype), [-1]) for x in own]
    if is_global:
        return own
    return [tf.where(tf.shape(inputs)[0] > 0, *pair) for pair in zip(own, moving, strict=True)]
