"""Cuts gradients into buckets, which cross the network while the backward pass makes the next."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tf_crossdev._util.tensors.arithmetic import Value
from tf_crossdev.compiler.graphs import staging

LEAST_BYTES = 1 << 20  # A round for less costs more time than it hides.
_MOST_BUCKETS = 16


def lead(gradients: Mapping[int, Value], variables: Mapping[int, Any]) -> list[list[int]]:
    """The keys of the buckets that can leave early, and has the graph compute them in that order.

    The last bucket is left out, and so are sparse gradients: all those go in one round at the end.

    Every worker must come to the same buckets, though shapes and with them their graphs differ.
    So they follow from the variables alone: a gradient is complete when the backward pass comes to
    where the program first used its variable.
    """
    if not tf.inside_function():
        return []
    graph = tf.compat.v1.get_default_graph()
    used = {id(handle): place for place, handle in enumerate(graph.external_captures)}
    dense = {i: x for i, x in variables.items() if isinstance(gradients[i], tf.Tensor)}
    first_use = {i: used.get(id(_part_of(x).handle), -1) for i, x in dense.items()}
    sizes = {i: (x.shape.num_elements() or 0) * x.dtype.size for i, x in dense.items()}
    enough = max(LEAST_BYTES, sum(sizes.values()) // _MOST_BUCKETS)
    buckets, filled = [list[int]()], 0
    for i in sorted(dense, key=lambda i: (first_use[i], i), reverse=True):
        if filled >= enough:
            buckets, filled = [*buckets, []], 0
        buckets[-1].append(i)
        filled += sizes[i]
    if len(buckets) > 1:
        staging.in_turn(graph, [[gradients[i] for i in bucket] for bucket in buckets])
    return buckets[:-1]


def _part_of(variable: Any) -> Any:
    """A worker's replicas are traced one after another, so the first shows the order for all."""
    return variable.values[0] if isinstance(variable, tf.distribute.DistributedValues) else variable
