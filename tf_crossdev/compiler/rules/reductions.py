"""Rules for ops that reduce along axes."""

from typing import Any

import tensorflow as tf

from tf_crossdev.compiler import dims
from tf_crossdev.compiler.graph import Node
from tf_crossdev.compiler.layouts import Partial
from tf_crossdev.compiler.rules.signature import (
    Signature,
    Site,
    UnknownError,
    axes_of,
    axis_in,
    elements_of,
    numbers_of,
    rule,
    shape_of,
    without,
)


def _reducing(node: Node, keep_dims: bool, **options: Any) -> Signature:
    shape, labels = shape_of(node.inputs[0]), axes_of(node.inputs[0])
    axes = {axis % len(labels) for axis in numbers_of(node.inputs[1]) if labels}
    kept = [i for i in labels if keep_dims or i not in axes]
    outputs = [[None if i in axes else i for i in kept]] * len(node.outputs)
    shapes = [[1 if i in axes else shape[i] for i in kept]] * len(node.outputs)
    return Signature([labels], outputs, reduced=axes, shapes=shapes, **options)


@rule("Sum")
def _sum(node: Node) -> Signature:
    try:
        return _reducing(node, node.attr("keep_dims"), linear=[[0]])
    except UnknownError:
        axes, offset = node.inputs[1], 0
        if axes.node is not None and axes.node.type == "AddV2":  # As in the gradient of `einsum`.
            offset, axes = numbers_of(axes.node.inputs[0])[0], axes.node.inputs[1]
        if axes.node is None or axes.node.type != "BroadcastGradientArgs" or offset < 0:
            raise
        return _undoing_broadcast(node, axes.node, axes.node.outputs.index(axes), offset)


def _undoing_broadcast(node: Node, source: Node, side: int, offset: int) -> Signature:
    """Sums a gradient to the shape of an operand, along the axes that the operand had as 1."""
    if not node.attr("keep_dims") and any(x.type != "Reshape" for x in node.outputs[0].users):
        raise UnknownError
    operands = [elements_of(x) for x in source.inputs]
    rank, given = max(map(len, operands)), shape_of(node.inputs[0])
    own, other = ([1] * (rank - len(x)) + x for x in (operands[side], operands[1 - side]))
    pairs = list(enumerate(zip(own, other, strict=True), offset))
    summed = [i for i, (size, theirs) in pairs if size == 1 and dims.cannot_be_one(theirs)]
    kept = [i for i, (size, _) in pairs if dims.cannot_be_one(size) or size == given[i]]
    unsure = [i for i, _ in pairs if i not in kept and i not in summed]
    labels = without(axes_of(node.inputs[0]), unsure)
    shape = [1 if i in summed else None if i in unsure else x for i, x in enumerate(given)]
    return Signature(
        [labels],
        [without(labels, summed)],
        reduced=summed,
        linear=[[0]],
        shapes=[shape],
        emit=lambda site: site.copy(site.inputs, keep_dims=True),  # So that the rank is known.
    )


@rule("All Any Max Min Prod")
def _other_reduction(node: Node) -> Signature:
    return _reducing(node, node.attr("keep_dims"), reducer=node.type)


def _weighted(site: Site, means: list[tf.Tensor]) -> list[tf.Tensor]:
    """Turns the means of a replica's rows into its parts of the global means."""
    if site.share is None or not isinstance(site.node.choice.outputs[0], Partial):
        return means
    return [mean * site.share.fraction(mean.dtype) for mean in means]


@rule("Mean")
def _mean(node: Node) -> Signature:
    signature = _reducing(node, node.attr("keep_dims"))
    if not node.outputs[0].dtype.is_floating:
        signature.reduced = ()
        return signature
    signature.linear, signature.emit = [[0]], lambda site: _weighted(site, site.copy(site.inputs))
    return signature


@rule("RawMoments")
def _raw_moments(node: Node) -> Signature:
    """Our op: the means of x and of its square, in float64, with the reduced axes kept."""

    def emit(site: Site) -> list[tf.Tensor]:
        x, axes = site.inputs
        mean = tf.reduce_mean(x, axes, keepdims=True)
        variance = tf.reduce_mean(tf.math.squared_difference(x, mean), axes, keepdims=True)
        mean, variance = tf.cast(mean, tf.float64), tf.cast(variance, tf.float64)
        return _weighted(site, [mean, variance + tf.square(mean)])

    return _reducing(node, True, emit=emit)


@rule("MeanOverShare")
def _mean_over_share(node: Node) -> Signature:
    """Our op: gives each row the mean of the rows of its replica."""
    labels = axes_of(node.inputs[0])

    def emit(site: Site) -> list[tf.Tensor]:
        (x,) = site.inputs
        return [tf.broadcast_to(tf.reduce_mean(x, 0, keepdims=True), tf.shape(x))]

    return Signature([labels], [labels], emit=emit)


@rule("ArgMax ArgMin")
def _position(node: Node) -> Signature:
    labels = axes_of(node.inputs[0])
    axis = axis_in(node.inputs[1], len(labels))
    return Signature([labels], [labels[:axis] + labels[axis + 1 :]])


@rule("BiasAddGrad")
def _bias_gradient(node: Node) -> Signature:
    labels = axes_of(node.inputs[0])
    channels = labels[1 if node.attr("data_format") == "NCHW" else -1]
    return Signature([labels], [[channels]], reduced=labels, linear=[[0]])


@rule("L2Loss")
def _half_sum_of_squares(node: Node) -> Signature:
    labels = axes_of(node.inputs[0])
    return Signature([labels], [[]], reduced=labels)


@rule("InTopKV2")
def _in_top_k(node: Node) -> Signature:
    return Signature([["b", None], ["b"]], [["b"]])
