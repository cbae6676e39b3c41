"""Rules for ops that read or write by index."""

from tf_crossdev.compiler.graph import Node
from tf_crossdev.compiler.rules.signature import (
    Signature,
    axes_of,
    axis_in,
    elements_of,
    rule,
    shape_of,
    without,
)


def _index_labels(rank: int, shared: int = 0) -> list[int]:
    """The first `shared` axes are those of the tensor that is indexed."""
    return [i if i < shared else -1 - i for i in range(rank)]


@rule("GatherV2")
def _gather(node: Node) -> Signature | None:
    table, rank = axes_of(node.inputs[0]), len(shape_of(node.inputs[1]))
    axis, shared = axis_in(node.inputs[2], len(table)), node.attr("batch_dims")
    if shared < 0:
        return None
    indices = _index_labels(rank, shared)
    result = [*table[:axis], *indices[shared:], *table[axis + 1 :]]
    return Signature([without(table, [axis]), indices], [result], linear=[[0]])


@rule("ResourceGather")
def _lookup(node: Node) -> Signature | None:
    indices, static = axes_of(node.inputs[1]), node.outputs[0].static_shape
    if node.attr("batch_dims") or static is None:
        return None
    return Signature([None, indices], [[*indices, *[None] * (len(static) - len(indices))]])


@rule("GatherNd")
def _gather_nd(node: Node) -> Signature | None:
    table, shape = axes_of(node.inputs[0]), shape_of(node.inputs[1])
    if not isinstance(depth := shape[-1], int):
        return None
    indices = _index_labels(len(shape) - 1)
    return Signature([without(table, range(depth)), [*indices, None]], [indices + table[depth:]])


@rule("ResourceGatherNd")
def _lookup_nd(node: Node) -> Signature | None:
    indices, static = axes_of(node.inputs[1])[:-1], node.outputs[0].static_shape
    if static is None:
        return None
    return Signature([None, [*indices, None]], [[*indices, *[None] * (len(static) - len(indices))]])


@rule("OneHot")
def _one_hot(node: Node) -> Signature:
    labels = axes_of(node.inputs[0])
    axis = node.attr("axis") % (len(labels) + 1)
    return Signature([labels], [[*labels[:axis], None, *labels[axis:]]])


@rule("UnsortedSegmentSum")
def _segment_sum(node: Node) -> Signature:
    labels, ids = axes_of(node.inputs[0]), axes_of(node.inputs[1])
    shape = [node.inputs[2].content, *shape_of(node.inputs[0])[len(ids) :]]
    result = [None, *labels[len(ids) :]]
    return Signature([labels, ids], [result], reduced=ids, linear=[[0]], shapes=[shape])


@rule("ScatterNd")
def _scatter(node: Node) -> Signature | None:
    outer, labels = axes_of(node.inputs[0])[:-1], axes_of(node.inputs[1])
    if not node.outputs[0].dtype.is_floating:
        return None
    shape = elements_of(node.inputs[2])
    inputs = [[*outer, None], without(labels, labels[len(outer) :])]
    return Signature(inputs, [[None] * len(shape)], reduced=outer, shapes=[shape])
