"""Weighs each loss of a Keras step by the replica's true part of it. See step.py for the terms."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_crossdev.cross_device.collective import own_rows
from tf_crossdev.keras import gathering, internals
from tf_crossdev.keras.patching import Patch
from tf_crossdev.keras.step import divided_step
from tf_crossdev.strategy.replica import current_replica
from tf_crossdev.transforms import rows

Original = Callable[..., Any]


def _call_loss(
    original: Original, loss: Any, y_true: Any, y_pred: Any, sample_weight: Any = None
) -> Any:
    step = divided_step()
    if step is None or (
        type(loss).call is internals.LossFunctionWrapper.call
        and gathering.is_row_by_row(loss.fn, loss._fn_kwargs, y_true, y_pred)
    ):
        return original(loss, y_true, y_pred, sample_weight)

    replica = step.replica
    own_count = tf.convert_to_tensor([rows.count_rows(y_pred)], tf.int64)
    *arguments, counts = gathering.global_batch(
        replica, (y_true, y_pred, sample_weight, own_count), "arguments of a loss"
    )
    with replica.in_unison():
        value = original(loss, *arguments)
    if value.shape.rank != 0:
        return own_rows(value, counts, replica.id)
    step.note_common([value])
    return step.loss_term(value)


def _reduce_rows(
    original: Original,
    values: Any,
    sample_weight: Any = None,
    mask: Any = None,
    reduction: str | None = "sum_over_batch_size",
    dtype: Any = None,
) -> tf.Tensor:
    """Where a loss object turns the examples' losses into one number."""
    own = original(values, sample_weight, mask, reduction, dtype)
    step = divided_step()
    if step is None or reduction in (None, "none"):
        return own
    own = tf.reduce_sum(own)  # Keras leaves a vector of no rows as it is.
    divisor = _divisor(values, sample_weight, mask, reduction)
    part = tf.cast(own, tf.float64)
    if divisor is None:
        (total,) = step.replica.sum([tf.stop_gradient(part)], "a loss")
    else:
        part = tf.math.multiply_no_nan(part, divisor)
        total, divisors = step.replica.sum([tf.stop_gradient(part), divisor], "a loss")
        part, total = (tf.math.divide_no_nan(x, divisors) for x in (part, total))
    estimate = tf.cast(total, own.dtype)
    step.note_common([estimate])
    return step.loss_term(estimate, tf.cast(part, own.dtype))


def _divisor(values: Any, sample_weight: Any, mask: Any, reduction: Any) -> tf.Tensor | None:
    """What Keras has divided this replica's sum by; None if all replicas' results just add up."""
    if reduction == "sum":
        return None
    weights = mask
    if reduction == "mean_with_sample_weight":
        if sample_weight is not None:
            sample_weight = keras.ops.cast(sample_weight, "float32")
        weights = internals.loss_module.apply_mask(sample_weight, mask, "float32", reduction)
    if weights is None:
        return tf.cast(tf.size(values, tf.int64), tf.float64)
    if weights.shape.rank == 0:
        return None
    return tf.stop_gradient(tf.reduce_sum(tf.cast(weights, tf.float64)))


def _scale_for_distribution(original: Original, value: Any) -> Any:
    """Keras divides by the number of replicas, as if all had equally many rows."""
    replica = current_replica()
    if replica is not None and (replica.step is not None or replica.is_in_unison):
        return value
    return original(value)


def additional_loss(original: Original, loss: tf.Tensor) -> tf.Tensor:
    """A model's `_aggregate_additional_loss`: for regularizers and `add_loss`."""
    own, step = original(loss), divided_step()
    if step is None:
        return own
    layers = [layer for layer in step.model._flatten_layers() if _is_in(loss, layer._losses)]
    if not layers or step.provenance.is_common(loss):  # It depends on weights alone.
        step.note_common([own])
        return step.loss_term(own)
    step.expect_nan_without_rows()
    is_sum = loss.shape.rank != 0  # Keras has summed it.
    if not is_sum and layers[0].activity_regularizer is None:  # Those, Keras has averaged.
        step.assume_own_loss()
        is_sum = step.settings.own_loss == "sum"
    return step.loss_term(step.over_share(own), own) if is_sum else step.loss_term(own)


def _is_in(tensor: tf.Tensor, tensors: list[tf.Tensor]) -> bool:
    return any(tensor is other for other in tensors)


PATCHES = [
    Patch(keras.Loss, "__call__", _call_loss),
    Patch(internals.loss_module, "reduce_weighted_values", _reduce_rows),
    Patch(internals.loss_module, "scale_loss_for_distribution", _scale_for_distribution),
    Patch(internals.loss_module, "unscale_loss_for_distribution", _scale_for_distribution),
]
