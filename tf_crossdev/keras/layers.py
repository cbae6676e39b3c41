"""The forward pass on a replica: batch normalization, random seeds and XLA."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_crossdev.keras import internals
from tf_crossdev.keras.patching import Patch
from tf_crossdev.keras.step import divided_replica, divided_step

Original = Callable[..., Any]

_SEED_STRIDE = 2_654_435_761  # Far apart, since users give their layers neighbouring seeds.


def _moments(original: Original, layer: Any, inputs: tf.Tensor, mask: Any) -> Any:
    """Unlike Keras's, these can be synchronized under a mask, and are not NaN for no rows."""
    replica, axes = divided_replica(), layer._reduction_axes
    if replica is None:
        return original(layer, inputs, mask)
    if (step := divided_step()) is not None:
        step.note_statistics(layer.non_trainable_variables, common=layer.synchronized)

    def over_replicas(*sums: tf.Tensor) -> Any:
        return replica.differentiable_sum(sums, "batch statistics") if layer.synchronized else sums

    def over_rows(x: tf.Tensor) -> tf.Tensor:
        x = x if mask is None else tf.where(tf.cast(mask, tf.bool)[..., None], x, tf.zeros_like(x))
        return tf.reduce_sum(x, axes, keepdims=True)

    if mask is None:
        count = tf.cast(tf.reduce_prod(tf.gather(tf.shape(inputs, tf.int64), axes)), inputs.dtype)
    else:
        count = over_rows(tf.ones_like(inputs))
    total, count = over_replicas(over_rows(inputs), count)
    if mask is not None:
        count += keras.config.epsilon()
    mean = tf.math.divide_no_nan(total, count)
    (squares,) = over_replicas(over_rows(tf.square(inputs - tf.stop_gradient(mean))))
    moments = [tf.reshape(x, [-1]) for x in (mean, tf.math.divide_no_nan(squares, count))]
    if layer.synchronized:
        return moments
    moving = [tf.cast(x, inputs.dtype) for x in (layer.moving_mean, layer.moving_variance)]
    return [tf.where(tf.shape(inputs)[0] > 0, *pair) for pair in zip(moments, moving, strict=True)]


def _next_seed(original: Original, generator: Any, ordered: bool = True) -> tf.Tensor:
    """The state stays the same everywhere, so a checkpoint suits any number of workers."""
    replica = divided_replica()
    if replica is None:
        return original(generator, ordered)
    with replica.in_unison():
        seed = original(generator, ordered)
    seed += tf.constant([replica.id * _SEED_STRIDE % 2**31, 0], seed.dtype)
    if (step := divided_step()) is not None:
        step.provenance.mark([seed], common=False)
    return seed


def compiled_call(original: Original, *args: Any, **kwargs: Any) -> Any:
    """A model's `call` as an XLA function. TensorFlow then compiles its gradient too."""
    step = divided_step()
    if step is None or step.in_xla:
        return original(*args, **kwargs)
    layers = step.model._flatten_layers()

    @tf.function(jit_compile=True, autograph=False)
    def forward() -> Any:
        # Masks and added losses are kept beside the outputs, and must be brought out by hand.
        outputs = original(*args, **kwargs)
        masks = [internals.get_keras_mask(x) for x in keras.tree.flatten(outputs)]
        losses = [list(layer._losses) for layer in layers]
        common[:] = [step.provenance.is_common(loss) for own in losses for loss in own]
        for layer in layers:
            layer._losses.clear()
        return outputs, masks, losses

    common: list[bool] = []
    step.in_xla = True
    try:
        outputs, masks, losses = forward()
    finally:
        step.in_xla = False
    for output, mask in zip(keras.tree.flatten(outputs), masks, strict=True):
        if mask is not None:
            internals.set_keras_mask(output, mask)
    for layer, own in zip(layers, losses, strict=True):
        layer._losses[:] = own
    for loss, is_common in zip(tf.nest.flatten(losses), common, strict=True):
        step.provenance.mark([loss], common=is_common)
    return outputs


PATCHES = [
    Patch(keras.layers.BatchNormalization, "_moments", _moments),
    Patch(keras.random.SeedGenerator, "next", _next_seed),
]
