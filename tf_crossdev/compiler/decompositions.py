"""Replaces some ops by equivalent ones that need less work or fewer collectives, or have rules."""

from typing import Any

import numpy as np
import tensorflow as tf

from tf_crossdev.compiler import primitives
from tf_crossdev.compiler.importer import Replacement

_WITH_A_WIDER_TYPE = (tf.bfloat16, tf.float16, tf.float32)
_DEVIATIONS = [("SquaredDifference",) * 2, ("Square", "Sub"), ("Sub", "Sub")]


def replacement_for(op: tf.Operation) -> Replacement | None:
    if op.type == "Mean":
        return _variance(op)
    if op.type == "Reshape":
        return _gradient_of_matrix(op)
    if op.type == "FusedBatchNormV3":
        return (lambda *inputs: _batch_norm(op, *inputs)), op.inputs
    if op.type == "FusedBatchNormGradV3":
        return (lambda *inputs: _batch_norm_gradient(op, *inputs)), op.inputs[:5]
    return None


def _gradient_of_matrix(op: tf.Operation) -> Replacement | None:
    """For `batch @ matrix`, TensorFlow writes out a gradient for each example, and sums those."""
    total = op.inputs[0].op
    if total.type != "Sum" or (axes := total.inputs[1].op).type != "BroadcastGradientArgs":
        return None
    product, shape = total.inputs[0].op, op.outputs[0].shape
    if not product.type.startswith("BatchMatMulV") or axes.inputs[1].shape != [0]:
        return None
    is_plain = product.get_attr("adj_x") and not product.get_attr("adj_y")
    is_plain &= all(x.dtype == op.outputs[0].dtype for x in product.inputs)
    if not (is_plain and shape.rank == 2 and shape.is_fully_defined() and shape.num_elements()):
        return None

    def replacement(*factors: tf.Tensor) -> list[tf.Tensor]:
        x, dy = (tf.reshape(x, [-1, n]) for x, n in zip(factors, shape, strict=True))
        return [tf.matmul(x, dy, adjoint_a=True)]

    return (replacement, product.inputs) if total.inputs[1].value_index == 1 else None


def _variance(op: tf.Operation) -> Replacement | None:
    """Takes a variance without waiting for the global mean, so that both share an all-reduce.

    Some versions of TensorFlow also take the mean of the deviations, which is 0 but for rounding.
    """
    source, axes = op.inputs[0].op, tf.get_static_value(op.inputs[1])
    deviations = source.inputs[0].op if source.type == "Square" else source
    if axes is None or (source.type, deviations.type) not in _DEVIATIONS:
        return None
    x, mean = deviations.inputs[0], deviations.inputs[1].op
    mean = mean.inputs[0].op if mean.type == "StopGradient" else mean
    if mean.type != "Mean" or mean.inputs[0] is not x or not mean.get_attr("keep_dims"):
        return None
    if not (x.shape.rank and x.dtype in _WITH_A_WIDER_TYPE and 0 in np.ravel(axes) % x.shape.rank):
        return None
    if not np.array_equal(axes, tf.get_static_value(mean.inputs[1])):
        return None

    def replacement(given: tf.Tensor, centre: tf.Tensor) -> list[tf.Tensor]:
        reduced = np.ravel(axes).tolist()
        result = centre * 0 if source.type == "Sub" else _moments(given, reduced)[1]
        return [result if op.get_attr("keep_dims") else tf.squeeze(result, reduced)]

    return replacement, [x, mean.outputs[0]]


def _moments(x: tf.Tensor, axes: list[int]) -> list[tf.Tensor]:
    """Returns the mean and the variance. Squares about 0 keep their precision only in 64 bits."""
    reduced = {axis % x.shape.rank for axis in axes}
    spec = tf.TensorSpec([1 if i in reduced else n for i, n in enumerate(x.shape)], tf.float64)
    mean, squares = primitives.call("RawMoments", [x, tf.constant(axes)], [spec, spec])
    return [tf.cast(y, x.dtype) for y in (mean, tf.maximum(squares - tf.square(mean), 0))]


def _per_channel(op: tf.Operation, x: tf.Tensor) -> tuple[list[int], list[int]]:
    """Returns the axes that batch normalization reduces, and the shape of its statistics."""
    channels = op.get_attr("data_format").index(b"C")
    rank = len(op.get_attr("data_format"))
    axes = [i for i in range(rank) if i != channels]
    return axes, [-1 if i == channels else 1 for i in range(rank)]


def _batch_norm(op: tf.Operation, x: Any, scale: Any, offset: Any, *moving: Any) -> list[Any]:
    (axes, shape), wide = _per_channel(op, x), tf.cast(x, scale.dtype)
    mean, variance = running = moving
    if op.get_attr("is_training"):
        mean, variance = (tf.reshape(y, [-1]) for y in _moments(wide, axes))
        count = tf.cast(tf.size(x, tf.int64) // tf.size(scale, tf.int64), scale.dtype)
        running = mean, variance * count / tf.maximum(count - 1, 1)
        if (rate := op.get_attr("exponential_avg_factor")) != 1:
            running = tuple((1 - rate) * a + rate * b for a, b in zip(moving, running, strict=True))
    factor = scale * tf.math.rsqrt(variance + op.get_attr("epsilon"))
    y = (wide - tf.reshape(mean, shape)) * tf.reshape(factor, shape) + tf.reshape(offset, shape)
    return [tf.cast(y, x.dtype), *running, mean, variance, tf.zeros([], scale.dtype)]


def _batch_norm_gradient(
    op: tf.Operation, upstream: Any, x: Any, scale: Any, mean: Any, variance: Any
) -> list[Any]:
    (axes, shape), dy = _per_channel(op, x), tf.cast(upstream, scale.dtype)
    inverse = tf.math.rsqrt(variance + op.get_attr("epsilon"))
    centred = tf.cast(x, scale.dtype) - tf.reshape(mean, shape)
    of_offset, products = tf.reduce_sum(dy, axes), tf.reduce_sum(dy * centred, axes)
    if op.get_attr("is_training"):
        count = tf.cast(tf.size(x, tf.int64) // tf.size(scale, tf.int64), scale.dtype)
        slope = products * tf.square(inverse) / count
        dy -= tf.reshape(of_offset / count, shape) + centred * tf.reshape(slope, shape)
    of_x, nothing = tf.cast(dy * tf.reshape(scale * inverse, shape), x.dtype), tf.zeros([0])
    return [of_x, products * inverse, of_offset, nothing, nothing]
