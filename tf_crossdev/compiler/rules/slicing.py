"""Rules for slices and padding, which keep an axis split if they leave it as it is."""

from typing import Any

import tensorflow as tf

from tf_crossdev.compiler import dims
from tf_crossdev.compiler.graph import Node, Value
from tf_crossdev.compiler.layouts import PARTIAL_SUM, REPLICATED, Choice, Split
from tf_crossdev.compiler.rules.signature import (
    Signature,
    Site,
    UnknownError,
    axes_of,
    elements_of,
    rule,
    shape_of,
    without,
)


def _strided(node: Node, shape: Any, bounds: list[Value]) -> tuple[list[Any], list[Any]]:
    """Returns the labels of the tensor and of its slice."""
    begin, end, strides = map(elements_of, bounds)
    names = "begin", "end", "ellipsis", "new_axis", "shrink_axis"
    masks = {name: node.attr(f"{name}_mask") for name in names}
    flags = [{name for name in names if masks[name] >> i & 1} for i in range(len(begin))]
    covered = len(shape) - sum(not own & {"ellipsis", "new_axis"} for own in flags)
    whole, sliced = list[Any](), list[Any]()
    for i, own in enumerate(flags):
        axis = len(whole)
        if "ellipsis" in own:
            whole += range(axis, axis + covered)
            sliced += range(axis, axis + covered)
        elif "new_axis" in own:
            sliced.append(None)
        elif axis >= len(shape):
            raise UnknownError
        else:
            is_all = ("begin" in own or begin[i] == 0) and strides[i] == 1
            is_all &= "end" in own or (end[i] is not None and end[i] == shape[axis])
            whole.append(axis if is_all and "shrink_axis" not in own else None)
            sliced += [] if "shrink_axis" in own else whole[-1:]
    rest = list(range(len(whole), len(shape)))
    return whole + rest, sliced + rest


def _takes_first_row(node: Node) -> bool:
    """As `x[0]` does, and `x[:1]`, by which `tf.recompute_grad` waits for a gradient."""
    names = "begin", "end", "ellipsis", "new_axis", "shrink_axis"
    flags = {name for name in names if node.attr(f"{name}_mask") & 1}
    begin, end, stride = ([*elements_of(x), None][0] for x in node.inputs[1:])
    if "shrink_axis" in flags:
        return begin == 0 and flags == {"shrink_axis"}
    return flags <= {"begin"} and (bool(flags) or begin == 0) and (end, stride) == (1, 1)


@rule("StridedSlice")
def _strided_slice(node: Node) -> Signature:
    whole, sliced = _strided(node, shape_of(node.inputs[0]), node.inputs[1:])
    takes_first = _takes_first_row(node)

    def regroup(is_output: bool, split: Split) -> Choice | None:
        """The first row is the first replica's, and the others add zeros to it."""
        if is_output or split.axis or not takes_first or not node.outputs[0].dtype.is_floating:
            return None
        return Choice([split, *[REPLICATED] * 3], [PARTIAL_SUM], split)

    def emit(site: Site) -> list[tf.Tensor]:
        (result,) = site.copy(site.inputs)
        if site.share is None or node.choice.outputs[0] != PARTIAL_SUM:
            return [result]
        return [tf.where(tf.equal(site.share.begin, 0), result, tf.zeros_like(result))]

    return Signature(
        [whole], [sliced], linear=[[0]], regroup=regroup, emit=emit if takes_first else None
    )


@rule("StridedSliceGrad")
def _strided_slice_gradient(node: Node) -> Signature:
    shape = elements_of(node.inputs[0])
    whole, sliced = _strided(node, shape, node.inputs[1:4])
    return Signature([*[None] * 4, sliced], [whole], {0: whole}, linear=[[4]], shapes=[shape])


@rule("Slice")
def _slice(node: Node) -> Signature:
    shape = shape_of(node.inputs[0])
    begin, sizes = elements_of(node.inputs[1]), elements_of(node.inputs[2])
    sizes = [dims.plus(shape[i], begin[i], -1) if x == -1 else x for i, x in enumerate(sizes)]
    labels = [i if begin[i] == 0 and sizes[i] == shape[i] else None for i in range(len(shape))]

    def regroup(is_output: bool, split: Split) -> Choice | None:
        """It may take whole blocks, as the gradient of a concatenation does."""
        axis = split.axis
        block = dims.quotient((sizes if is_output else shape)[axis], split.blocks)
        first, taken, count = (dims.quotient(x[axis], block) for x in (begin, sizes, shape))
        first = 0 if begin[axis] == 0 else first
        if not (isinstance(first, int) and isinstance(taken, int) and isinstance(count, int)):
            return None
        given, made = split.at(axis, count), split.at(axis, taken)
        return Choice([given, REPLICATED, REPLICATED], [made], given, {1: axis, 2: axis})

    return Signature([labels], [labels], {2: labels}, linear=[[0]], shapes=[sizes], regroup=regroup)


@rule("Pad PadV2 MirrorPad MirrorPadGrad")
def _pad(node: Node) -> Signature:
    labels, paddings = axes_of(node.inputs[0]), node.inputs[1].content
    if paddings is None:
        raise UnknownError
    labels = without(labels, [i for i in labels if paddings[i] != [0, 0]])
    return Signature([labels], [labels], linear=() if node.type == "PadV2" else [[0]])
