"""Splits the update of a large weight by its rows, and with it the product that is its gradient.

A marker in the trace asks for that split, and the sharding rules take it from there: a norm, for
one, becomes a partial sum. A weight's gradient is `xᵀ @ dy`. If those two are smaller than it,
they are gathered, and each worker computes only the rows that it updates.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_crossdev.compiler import primitives
from tf_crossdev.compiler.graph import Graph, Node, Value
from tf_crossdev.compiler.layouts import PARTIAL_SUM, Choice, Split

MARKER = "OwnedRows"
SCOPE = "crossdev_update"  # Is in the names of the ops that an optimizer adds to a trace.
LEAST_ROWS_EACH = 8  # With fewer, the workers' parts would be too unequal.


def marked(tensor: tf.Tensor) -> tf.Tensor:
    return primitives.call(MARKER, [tensor], [tensor])[0]


def split_of(rows: int) -> Split:
    return Split(0, rows, is_even=True)


def split_for(shape: Sequence[Any] | None, replicas: int) -> Split | None:
    has_rows = shape and isinstance(shape[0], int) and shape[0] >= LEAST_ROWS_EACH * replicas
    return split_of(shape[0]) if shape and has_rows else None


def marker_choice(node: Node, replicas: int) -> Choice | None:
    """The update sums a gradient at less cost, if it is the first to need the sum."""
    (given,), (result,) = node.inputs, node.outputs
    if given.is_summed_by(node) and len(set(result.users)) == 1 and result.users[0].primitive:
        return Choice([PARTIAL_SUM], [PARTIAL_SUM])
    split = split_for(given.shape, replicas)
    return None if split is None else Choice([split], [split], split)


def factored_choices(graph: Graph, replicas: int) -> dict[Node, Choice]:
    """Returns how each product that leads to a marker would give the rows that this asks for."""
    wanted: dict[Value, Split] = {}
    found = {}
    for node in reversed(list(graph.walk())):
        if node.type == MARKER and (split := split_for(node.inputs[0].shape, replicas)):
            wanted[node.inputs[0]] = split
        elif node.signature and len(node.outputs) == 1 and node.outputs[0] in wanted:
            choice = node.signature.choice(node, wanted[node.outputs[0]], 0, True)
            if choice and node.signature.products:
                found[node] = choice
            elif choice:
                pairs = zip(node.inputs, choice.inputs, strict=True)
                wanted.update((x, layout) for x, layout in pairs if isinstance(layout, Split))
    return found
