"""Gives Keras's losses the weight that the step's other scalars have. See step/state.py."""

from typing import Any

import keras
import tensorflow as tf

from tf_crossdev._util.patching import Original
from tf_crossdev._util.tensors import rows
from tf_crossdev._util.tensors.arithmetic import scaled
from tf_crossdev.cross_device.collective import own_rows
from tf_crossdev.keras import compat
from tf_crossdev.keras.adapters import gathering
from tf_crossdev.keras.step.state import Step, divided_step


def call(original: Original, loss: Any, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
    """The global value, since user code may do anything with it."""
    step, arguments = divided_step(), (y_true, y_pred, sample_weight)
    if step is None or not step.can_meet():
        return original(loss, *arguments)
    replica = step.replica
    step.expect_rows(f"what the loss {loss.name!r} is given", y_pred)
    if isinstance(y_pred, tf.Tensor) and step.provenance.is_common(arguments):
        with replica.in_unison():
            value = original(loss, *arguments)
    elif gathering.is_row_by_row(loss, y_true, y_pred):
        value = original(loss, *arguments)
        if value.shape.rank != 0 or _is_only_added(step, loss):
            return value
        (value,) = replica.differentiable_sum([scaled(value, step.scalar_weight)], "a loss")
    else:
        count = tf.convert_to_tensor([rows.count_rows(y_pred)], tf.int64)
        *arguments, counts = gathering.global_batch(
            replica, (*arguments, count), "arguments of a loss"
        )
        with replica.in_unison():
            value = original(loss, *arguments)
        if value.shape.rank != 0:
            return own_rows(value, counts, replica.position)
    step.note_common([value])
    return step.reweighed(value, step.share, step.scalar_weight)


def _is_only_added(step: Step, loss: Any) -> bool:
    """Then the replica's estimate serves, and saves a round."""
    is_keras = not step.plan.hand_written and type(loss).__call__ is keras.Loss.__call__
    return is_keras and any(loss is other for other in compat.compiled_losses(step.model))


def reduce_rows(
    original: Original,
    values: Any,
    sample_weight: Any = None,
    mask: Any = None,
    reduction: str | None = "sum_over_batch_size",
    dtype: Any = None,
) -> tf.Tensor:
    """Where a loss object turns the examples' losses into one number."""
    own, step = original(values, sample_weight, mask, reduction, dtype), divided_step()
    if step is None or not step.can_meet() or reduction in (None, "none"):
        return own
    counted = mask  # What Keras has divided by the sum of, if not by the number of values.
    if reduction == "mean_with_sample_weight":
        weights = None if sample_weight is None else keras.ops.cast(sample_weight, "float32")
        counted = compat.apply_mask(weights, mask, "float32", reduction)
    if reduction == "sum" or (counted is not None and counted.shape.rank == 0):
        weight = step.one
    elif counted is None and step.plan.same_widths and _is_only_by_rows(step):
        weight = step.share
    else:
        divisor = (
            tf.size(values) if counted is None else tf.reduce_sum(tf.cast(counted, tf.float64))
        )
        divisor = step.one * tf.stop_gradient(tf.cast(divisor, tf.float64))
        weight = tf.math.divide_no_nan(divisor, step.replica.sum([divisor], "a loss's divisor")[0])
    return step.reweighed(own, weight, step.scalar_weight)


def _is_only_by_rows(step: Step) -> bool:
    """User code may hand a loss any selection of rows; Keras's own hands it the labels."""
    return not (step.plan.hand_written or step.in_model)


def scale_for_distribution(original: Original, value: Any) -> Any:
    """Keras divides by the number of replicas, as if all had equally many rows."""
    return original(value) if divided_step() is None else value


def added_loss(original: Original, model: Any, loss: tf.Tensor) -> tf.Tensor:
    """Where a model sums a regularizer's term, or one from `add_loss`."""
    own, step = original(model, loss), divided_step()
    if step is None or not step.can_meet():
        return own
    layers = compat.layers_of(model)
    layer = next((one for one in layers if any(loss is x for x in compat.added_losses(one))), None)
    if layer is None:  # It depends on weights alone.
        step.note_common([loss, own])
    weight = step.weight_of(loss)
    if layer is not None and not step.provenance.is_common(loss):
        if loss.shape.rank == 0 and layer.activity_regularizer is not None:
            weight = step.share if compat.averages_activity() else step.one
        elif not step.has_rows(loss):
            step.assume_own_loss()
        step.expect_sum(f"the loss that the layer {layer.name!r} adds", own, weight)
    return step.reweighed(own, weight, step.scalar_weight)
