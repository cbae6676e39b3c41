"""A primitive that sums the duplicate rows of a sparse gradient before they travel."""

from collections.abc import Sequence

import tensorflow as tf

from tf_crossdev import _native
from tf_crossdev._util.tensors import rows, sparse
from tf_crossdev.compiler import owned_rows, primitives
from tf_crossdev.compiler.collectives import Collectives, Parts
from tf_crossdev.compiler.graph import Node, Value
from tf_crossdev.compiler.layouts import REPLICATED, Choice, Layout, Split
from tf_crossdev.compiler.primitives import Call, Primitive


def merged(slices: tf.IndexedSlices) -> tf.IndexedSlices:
    """Like `sparse.merge`, in a trace for the compiler."""
    if primitives.tag_of(slices.values) is _MergeRows:
        return slices
    given = slices.values, slices.indices
    like = [tf.TensorSpec(rows.with_unknown_rows(x.shape), x.dtype) for x in given]
    with tf.name_scope(owned_rows.SCOPE):
        values, indices = primitives.call(_MergeRows(), given, like)
    primitives.tag(values, _MergeRows)
    return tf.IndexedSlices(values, indices, slices.dense_shape)


def layout_of_rows(values: Sequence[Value]) -> Layout:
    """Returns a layout in which the rows of a sparse gradient lie beside their indices."""
    for value in values:
        if isinstance(split := value.layout, Split) and not split.axis:
            return split if all(split.fits(x.shape) for x in values) else REPLICATED
    return REPLICATED


class _MergeRows(Primitive):
    collectives, merges = 1, True

    def choose(self, node: Node) -> Choice:
        return Choice([layout_of_rows(node.inputs)] * 2, [REPLICATED] * 2)

    def emit(self, calls: Sequence[Call], group: Collectives) -> list[list[Parts]]:
        native = not _native.why_unavailable("shm") and "GPU" not in group.devices[0]
        results = [
            sparse.merge(sparse.concatenate(list(map(tf.IndexedSlices, *inputs))), native=native)
            for _, inputs in calls
        ]
        own = {i: x for i, x in enumerate(results) if calls[i].node.choice.is_per_replica}
        if own and not group.comm.is_lone:
            if group.comm.crosses_hosts:
                totals = group.add_rows(list(own.values()))
            else:  # On one host, a gather beats the three collectives of a sum.
                parts = iter(
                    group.all_gather([[y] for x in own.values() for y in (x.values, x.indices)])
                )
                totals = [
                    sparse.merge(tf.IndexedSlices(x, next(parts)), native=native) for x in parts
                ]
            for i, total in zip(own, totals, strict=True):
                results[i] = total
        return [[[x.values], [x.indices]] for x in results]
