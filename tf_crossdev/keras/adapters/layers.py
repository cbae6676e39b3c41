"""The forward pass on a replica: layers that look at the whole batch, and XLA."""

from typing import Any

import keras
import tensorflow as tf

from tf_crossdev._util.patching import Original
from tf_crossdev.compiler.graphs import inlining
from tf_crossdev.keras import compat
from tf_crossdev.keras.adapters import lookups
from tf_crossdev.keras.step.plan import Compiled
from tf_crossdev.keras.step.state import Step, divided_replica, divided_step, step_of
from tf_crossdev.strategy.replica import current_replica

_UNSYNCHRONIZED = (
    "BatchNormalization takes its statistics from each replica's own rows, so training depends on "
    "the number of workers. MultiWorkerStrategy(sync_batch_norm=True) takes the whole batch's."
)


def call(original: Original, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    with lookups.shared_rounds():
        return _call(original, layer, *args, **kwargs)


def _call(original: Original, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    step = divided_step()
    if step is None:
        return original(layer, *args, **kwargs)
    before, step.in_model = step.in_model, step.in_model or layer is step.model
    try:
        if step.in_model and not before and step.plan.compiled is Compiled.MODEL:
            outputs = _compiled(step, lambda: original(layer, *args, **kwargs))
        else:
            outputs = original(layer, *args, **kwargs)
        if isinstance(layer, keras.layers.TextVectorization):
            outputs = _padded_as_one_batch(step, outputs)
    finally:
        step.in_model = before
    step.expect_rows(f"the output of the layer {layer.name!r}", outputs)
    return outputs


def call_function(original: Original, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A step is one graph. A helper's own trace would hide its ops, and outlive the step."""
    if step_of(current_replica()) is None or not inlining.is_users(function):
        return original(function, *args, **kwargs)
    return inlining.call_inline(original, function, *args, **kwargs)


def _padded_as_one_batch(step: Step, ids: Any) -> Any:
    """Without a fixed length, it has padded to the longest of this replica's rows."""
    if not (isinstance(ids, tf.Tensor) and ids.shape.rank == 2 and step.can_meet()):
        return ids
    if tf.is_symbolic_tensor(ids) and ids.shape[1] is not None:
        return ids
    (widths,) = step.replica.differentiable_gather([tf.shape(ids)[1:]], "lengths of texts")
    padded = tf.pad(ids, [[0, 0], [0, tf.maximum(0, tf.reduce_max(widths) - tf.shape(ids)[1])]])
    return tf.ensure_shape(padded, [ids.shape[0], None])


def moments(original: Original, layer: Any, inputs: tf.Tensor, mask: Any) -> Any:
    """Unlike Keras's, these can be synchronized under a mask, and are not NaN for no rows."""
    replica, step, axes = divided_replica(), divided_step(), compat.reduction_axes(layer)
    if replica is None:
        return original(layer, inputs, mask)
    extended = replica.strategy.extended
    is_global = layer.synchronized or extended.settings.sync_batch_norm
    moving = [tf.cast(x, inputs.dtype) for x in (layer.moving_mean, layer.moving_variance)]
    if not is_global and extended.all_replicas > 1:
        extended.warn_once(_UNSYNCHRONIZED)
    if step and not is_global:
        step.statistics.update(
            {id(v): v for v in map(compat.tf_variable, layer.non_trainable_weights)}
        )
        if step.is_rehearsal:  # That they differ from one process's is known.
            step.provenance.mark(moving := [tf.identity(x) for x in moving], common=False)
            return moving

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
        # One round. About 0, the squares keep their precision only in 64 bits.
        count, total, squares = (tf.cast(x, tf.float64) for x in (count, total, squares))
        squares += tf.math.divide_no_nan(total * total, count)
        count, total, squares = replica.differentiable_sum(
            [count, total, squares], "batch statistics"
        )
        squares -= tf.math.divide_no_nan(total * total, count)
    if mask is not None:
        count += keras.config.epsilon()
    own = [tf.math.divide_no_nan(x, count) for x in (total, tf.maximum(squares, 0))]
    own = [tf.reshape(tf.cast(x, inputs.dtype), [-1]) for x in own]
    if is_global or step:
        return own
    return [tf.where(tf.shape(inputs)[0] > 0, *pair) for pair in zip(own, moving, strict=True)]


def _compiled(step: Step, forward: Original) -> Any:
    """As an XLA function. TensorFlow then compiles its gradient too."""
    added = [compat.added_losses(layer) for layer in compat.layers_of(step.model)]
    common: list[bool] = []

    @tf.function(jit_compile=True, autograph=False)
    def function() -> Any:
        step.xla_graph = tf.compat.v1.get_default_graph()
        # Masks and added losses are kept beside the outputs, and must be brought out by hand.
        outputs = forward()
        masks = [compat.get_keras_mask(x) for x in keras.tree.flatten(outputs)]
        common[:] = [step.provenance.is_common(loss) for own in added for loss in own]
        return outputs, masks, [list(own) for own in added]

    outputs, masks, losses = function()
    for output, mask in zip(keras.tree.flatten(outputs), masks, strict=True):
        if mask is not None:
            compat.set_keras_mask(output, mask)
    for own, brought_out in zip(added, losses, strict=True):
        own[:] = brought_out
    for loss, is_common in zip(tf.nest.flatten(losses), common, strict=True):
        step.provenance.mark([loss], common=is_common)
    return outputs
