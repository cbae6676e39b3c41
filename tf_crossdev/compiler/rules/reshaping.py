"""Rules for ops that reshape, transpose, join and repeat tensors."""

import functools
from typing import Any

import tensorflow as tf

from tf_crossdev.compiler import dims
from tf_crossdev.compiler.graph import Node
from tf_crossdev.compiler.layouts import REPLICATED, Choice, Split
from tf_crossdev.compiler.rules.signature import (
    Signature,
    Site,
    aligned,
    axes_of,
    axis_in,
    elements_of,
    numbers_of,
    rule,
    shape_of,
    without,
)


@rule("Reshape")
def _reshape(node: Node) -> Signature:
    """An axis stays split if equally many blocks come before each row in both shapes."""
    old, new = node.inputs[0].shape, elements_of(node.inputs[1])
    if old is None:
        return Signature([], [[None] * len(new)], shapes=[new])
    if len(unknown := [i for i, size in enumerate(new) if size in (None, -1)]) == 1:
        rest = dims.product(size for i, size in enumerate(new) if i not in unknown)
        new[unknown[0]] = dims.quotient(dims.product(old), rest)

    def regroup(is_output: bool, split: Split) -> Choice | None:
        here, there = (node.outputs[0].shape, old) if is_output else (old, node.outputs[0].shape)
        before = dims.product([*here[: split.axis], split.blocks])
        for axis in reversed(range(len(there))):
            blocks = dims.quotient(before, dims.product(there[:axis]))
            if isinstance(blocks, int) and blocks and split.at(axis, blocks).fits(there):
                other = split.at(axis, blocks)
                given, made = (other, split) if is_output else (split, other)
                return Choice([given, REPLICATED], [made], given, {1: made.axis})
        return None

    none = [[None] * len(old)], [[None] * len(new)]
    return Signature(*none, shapes=[new], linear=[[0]], regroup=regroup)


@rule("ExpandDims")
def _expand(node: Node) -> Signature:
    shape, labels = shape_of(node.inputs[0]), axes_of(node.inputs[0])
    axis = axis_in(node.inputs[1], len(labels) + 1)
    outputs, shapes = [[*labels[:axis], None, *labels[axis:]]], [[*shape[:axis], 1, *shape[axis:]]]
    return Signature([labels], outputs, shapes=shapes, linear=[[0]])


@rule("Squeeze")
def _squeeze(node: Node) -> Signature | None:
    shape, labels = shape_of(node.inputs[0]), axes_of(node.inputs[0])
    axes = [axis % len(shape) for axis in node.attr("squeeze_dims")]
    if not axes and not all(size == 1 or dims.cannot_be_one(size) for size in shape):
        return None
    axes = axes or [i for i in labels if shape[i] == 1]

    def emit(site: Site) -> list[tf.Tensor]:  # A replica may have a single row.
        return [tf.squeeze(site.inputs[0], axes) if axes else tf.identity(site.inputs[0])]

    return Signature([labels], [[i for i in labels if i not in axes]], linear=[[0]], emit=emit)


@rule("Transpose ConjugateTranspose")
def _transpose(node: Node) -> Signature:
    labels = axes_of(node.inputs[0])
    return Signature([labels], [[labels[i] for i in numbers_of(node.inputs[1])]], linear=[[0]])


@rule("Pack")
def _stack(node: Node) -> Signature:
    labels, count = axes_of(node.inputs[0]), len(node.inputs)
    axis = node.attr("axis") % (len(labels) + 1)
    signature = Signature([labels] * count, [[*labels[:axis], None, *labels[axis:]]])
    (shape,) = signature.output_shapes(node)
    signature.shapes, signature.linear = (
        [[*shape[:axis], count, *shape[axis + 1 :]]],
        [range(count)],
    )
    return signature


@rule("Unpack")
def _unstack(node: Node) -> Signature:
    labels = axes_of(node.inputs[0])
    axis = node.attr("axis") % len(labels)
    return Signature(
        [labels], [labels[:axis] + labels[axis + 1 :]] * len(node.outputs), linear=[[0]]
    )


def _in_blocks(split: Split, is_joined: bool, count: int) -> tuple[Split, Split] | None:
    """Returns the layouts of `count` equal pieces and of the tensor that joins them."""
    blocks, rest = divmod(split.blocks, count) if is_joined else (split.blocks, 0)
    piece, joined = (split.at(split.axis, x) for x in (blocks, blocks * count))
    return None if rest else (piece, joined)


@rule("ConcatV2")
def _concat(node: Node) -> Signature | None:
    shapes, count = [shape_of(x) for x in node.inputs[:-1]], len(node.inputs) - 1
    axis = axis_in(node.inputs[-1], len(shapes[0]))
    if len(set(map(len, shapes))) > 1:
        return None
    labels, lengths = without(range(len(shapes[0])), [axis]), [shape[axis] for shape in shapes]

    def regroup(is_output: bool, split: Split) -> Choice | None:
        if len(set(lengths)) > 1 or not (found := _in_blocks(split, is_output, count)):
            return None
        return Choice([*[found[0]] * count, REPLICATED], [found[1]], split)

    shape = [dims.most_telling(column) for column in zip(*shapes, strict=True)]
    shape[axis] = functools.reduce(dims.plus, lengths)  # type: ignore[arg-type]
    return Signature(
        [labels] * count, [labels], shapes=[shape], linear=[range(count)], regroup=regroup
    )


@rule("Split SplitV")
def _split(node: Node) -> Signature:
    data, count, is_even = int(node.type == "Split"), len(node.outputs), node.type == "Split"
    shape = shape_of(node.inputs[data])
    axis = axis_in(node.inputs[0 if is_even else 2], len(shape))
    labels = without(range(len(shape)), [axis])
    each = dims.quotient(shape[axis], count)
    lengths = [each] * count if is_even else elements_of(node.inputs[1])

    def regroup(is_output: bool, split: Split) -> Choice | None:
        if not is_even or not (found := _in_blocks(split, not is_output, count)):
            return None
        return Choice([REPLICATED, found[1]], [found[0]] * count, split)

    shapes = [[*shape[:axis], length, *shape[axis + 1 :]] for length in lengths]
    inputs: list[Any] = [*[None] * data, labels]
    return Signature(inputs, [labels] * count, shapes=shapes, linear=[[data]], regroup=regroup)


@rule("Fill")
def _fill(node: Node) -> Signature:
    labels = range(len(elements_of(node.inputs[0])))
    return Signature([], [labels], sizes={0: labels})


@rule("BroadcastTo")
def _broadcast(node: Node) -> Signature | None:
    labels, shape = range(len(elements_of(node.inputs[1]))), shape_of(node.inputs[0])
    if len(shape) > len(labels):
        return None
    return Signature(
        [aligned(shape, labels)], [labels], {1: labels}, shapes=[node.inputs[1].content]
    )


@rule("Tile")
def _tile(node: Node) -> Signature:
    shape, multiples = shape_of(node.inputs[0]), elements_of(node.inputs[1])
    pairs = list(enumerate(zip(shape, multiples, strict=True)))
    kept = [i if count == 1 else None for i, (_, count) in pairs]
    spread = [i if size == 1 and count != 1 else None for i, (size, count) in pairs]

    def regroup(is_output: bool, split: Split) -> Choice | None:
        count = multiples[split.axis]
        found = isinstance(count, int) and count and _in_blocks(split, is_output, count)
        return Choice([found[0], REPLICATED], [found[1]], split) if found else None

    return Signature(
        [kept],
        [[i if i in kept or i in spread else None for i, _ in pairs]],
        sizes={1: spread},
        shapes=[[dims.product(pair) for _, pair in pairs]],
        regroup=regroup,
    )


@rule("Range")
def _range(node: Node) -> Signature:
    """It is never split, but its length may be the batch's."""
    start, limit, step = (x.content for x in node.inputs)
    return Signature([], [[None]], shapes=[[limit if (start, step) == (0, 1) else None]])
