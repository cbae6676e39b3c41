"""Scales, casts and divides dense tensors and `IndexedSlices` for reductions."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf

DenseOrSparse = Any  # A tf.Tensor or a tf.IndexedSlices.

HALF_DTYPES = (tf.float16, tf.bfloat16)


def as_value(value: Any) -> DenseOrSparse:
    if not isinstance(value, tf.IndexedSlices):
        return tf.convert_to_tensor(value)
    fields = value.values, value.indices, value.dense_shape  # These may be lists or arrays.
    return tf.IndexedSlices(*(x if x is None else tf.convert_to_tensor(x) for x in fields))


def map_values(function: Callable[[tf.Tensor], tf.Tensor], value: DenseOrSparse) -> DenseOrSparse:
    """Applies an element-wise function to a tensor, or to the rows of `IndexedSlices`."""
    if isinstance(value, tf.IndexedSlices):
        return tf.IndexedSlices(function(value.values), value.indices, value.dense_shape)
    return function(value)


def scaled(value: DenseOrSparse, factor: Any) -> DenseOrSparse:
    return map_values(lambda x: x * tf.cast(factor, x.dtype), value)


def widen(value: DenseOrSparse) -> DenseOrSparse:
    """Casts 16-bit floats to float32, in which they are summed."""
    return (
        map_values(lambda x: tf.cast(x, tf.float32), value) if value.dtype in HALF_DTYPES else value
    )


def divide_and_narrow(total: DenseOrSparse, divisor: int | None, dtype: tf.DType) -> DenseOrSparse:
    """Divides a sum, then narrows it to `dtype`. A mean of integers is a float, as with `/`."""
    if divisor is not None and (divisor != 1 or dtype.is_integer):
        total = map_values(lambda x: _divide(x, divisor), total)
    return map_values(lambda x: tf.cast(x, dtype), total) if dtype in HALF_DTYPES else total


def _divide(tensor: tf.Tensor, divisor: int) -> tf.Tensor:
    if tensor.dtype.is_integer:
        tensor = tf.cast(tensor, tf.float32 if tensor.dtype.size < 4 else tf.float64)
    return tensor / divisor


def is_differentiable(dtype: tf.DType) -> bool:
    return bool(dtype.is_floating or dtype.is_complex)


def require_numbers(dtype: tf.DType) -> None:
    if not (is_differentiable(dtype) or dtype.is_integer):
        raise TypeError(f"Values of dtype {dtype.name} cannot be summed; cast them to a number.")


def with_gradient(
    outputs: Sequence[tf.Tensor],
    inputs: Sequence[tf.Tensor],
    gradient: Callable[[list[int], list[tf.Tensor]], Sequence[tf.Tensor]],
) -> list[tf.Tensor]:
    """Makes each output a differentiable function of the input at the same position.

    `gradient` gets the positions of the floating-point inputs, and the dense gradients of the
    outputs there. It is called once for all of them, so that they can share a collective.
    """
    positions = [i for i, tensor in enumerate(inputs) if is_differentiable(tensor.dtype)]
    results = list(outputs)

    def backward(*upstream: DenseOrSparse) -> Sequence[tf.Tensor]:
        return gradient(positions, [tf.convert_to_tensor(value) for value in upstream])

    if positions:
        given, sources = ([tensors[i] for i in positions] for tensors in (outputs, inputs))
        linked = _tf.identity_with_gradient(given, sources, backward)
        for i, result in zip(positions, linked, strict=True):
            results[i] = result
    return results
