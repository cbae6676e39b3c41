"""Cuts gradients into buckets, which cross the network while the backward pass makes the next."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tf_crossdev._util.tensors.arithmetic import DenseOrSparse
from tf_crossdev.compiler import execution_order

LEAST_BYTES = 1 << 20  # A round for less costs more time than it hides.
_MOST_BUCKETS = 16


def cut(gradients: Mapping[int, tf.Tensor], sizes: Mapping[int, int]) -> list[list[int]]:
    """Returns the keys of the buckets that can leave early, and has the graph compute them in turn.

    `sizes` are in bytes, in the order of the backward pass, and the same on all workers. The last
    bucket is left out, since nothing follows that could hide it.
    """
    enough = max(LEAST_BYTES, sum(sizes.values()) // _MOST_BUCKETS)
    buckets, filled = [list[int]()], 0
    for i, size in sizes.items():
        if filled >= enough:
            buckets, filled = [*buckets, []], 0
        buckets[-1].append(i)
        filled += size
    if len(buckets) > 1:
        graph = tf.compat.v1.get_default_graph()
        execution_order.in_turn(graph, [[gradients[i] for i in bucket] for bucket in buckets])
    return buckets[:-1]


def of_variables(
    gradients: Mapping[int, DenseOrSparse], variables: Mapping[int, Any]
) -> list[list[int]]:
    """Like `cut`, for the dense gradients of a step that each worker has traced by itself.

    Shapes, and with them the graphs, may differ between workers. So the order follows from the
    variables: a gradient is complete when the backward pass comes to its variable's first use.
    """
    if not tf.inside_function():
        return []
    graph = tf.compat.v1.get_default_graph()
    used = {id(handle): place for place, handle in enumerate(graph.external_captures)}
    dense = {i: x for i, x in variables.items() if isinstance(gradients[i], tf.Tensor)}
    first_use = {i: used.get(id(_part_of(x).handle), -1) for i, x in dense.items()}
    order = sorted(dense, key=lambda i: (first_use[i], i), reverse=True)
    return cut(
        gradients, {i: (dense[i].shape.num_elements() or 0) * dense[i].dtype.size for i in order}
    )


def _part_of(variable: Any) -> Any:
    """A worker's replicas are traced one after another, so the first shows the order for all."""
    return variable.values[0] if isinstance(variable, tf.distribute.DistributedValues) else variable
