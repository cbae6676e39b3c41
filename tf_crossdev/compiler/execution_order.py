"""Tells TensorFlow's executor which of a graph's results to compute first.

Left to itself, it follows the backward pass to its end before it computes the first gradient of a
weight, and the network would have nothing to send.
"""

import itertools
from collections.abc import Sequence

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev.compiler import effects


def in_turn(
    graph: tf.Graph, stages: Sequence[Sequence[tf.Tensor]], exact_from: int | None = None
) -> None:
    """What only a later stage needs does not start before the stage before it is complete.

    The graph's ops from the index `exact_from` on are known to be ordered by their resources alone.
    """
    # A function will chain its ops that have effects, so those count as depending on each other.
    ops = graph.get_operations()
    chain = [op for op in ops[:exact_from] if _has_effects(op)]
    effect_before = {later: [earlier] for earlier, later in itertools.pairwise(chain)}
    for op in ops[exact_from:] if exact_from is not None else []:
        users = [user for x in op.inputs if x.dtype == tf.resource for user in x.consumers()]
        effect_before[op] = [x for x in users if _tf.position_of(x) < _tf.position_of(op)]
    taken: set[tf.Operation] = set()
    gate: list[tf.Operation] = []
    for stage in stages:
        results = [x.op for x in stage if x.graph is graph]
        own, unvisited = set[tf.Operation](), list(results)
        while unvisited:
            if (op := unvisited.pop()) not in own and op not in taken:
                own.add(op)
                unvisited += [*_producers(op), *op.control_inputs, *effect_before.get(op, ())]
        for op in own:
            # One that needs a constant or a shape of this stage needs to be held back all the same.
            if any(producer in taken for producer in _producers(op)) and not _has_effects(op):
                op._add_control_inputs(gate)
        taken |= own
        gate = results


def _producers(op: tf.Operation) -> list[tf.Operation]:
    return [x.op for x in op.inputs]


def _has_effects(op: tf.Operation) -> bool:
    return bool(op._is_stateful) or any(x.dtype == tf.resource for x in op.inputs)


def depends_on(tensor: tf.Tensor, others: Sequence[tf.Tensor]) -> bool:
    """Whether it cannot be computed before them, be it only for the order of effects."""
    if not others:
        return False
    first, wanted = min(_tf.position_of(x.op) for x in others), {x.op for x in others}
    seen, unvisited = set[tf.Operation](), [tensor.op]
    while unvisited:
        if (op := unvisited.pop()) not in seen and _tf.position_of(op) >= first:
            seen.add(op)
            if op in wanted or "Assert" in effects.kinds(op) or not effects.is_pure(op):
                return True
            unvisited += [*_producers(op), *op.control_inputs]
    return False
