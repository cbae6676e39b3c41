"""Proves, by the sharding rules, that a function of a batch computes each row from that row."""

from typing import Any

from tf_crossdev.compiler import dims, graph, shapes
from tf_crossdev.compiler.graph import Value
from tf_crossdev.compiler.importer import Importer
from tf_crossdev.compiler.layouts import REPLICATED, Split


def is_rowwise(trace: Any) -> bool:
    """Returns whether a concrete function provably runs, unchanged, on any slice of its rows.

    Then every op that sees rows is split along them, with no collective and no global size.
    """
    parameters, body = Importer(lambda _: None).trace(trace, False)
    given = [value.static_shape for value in parameters]
    # A trace for a fixed number of rows cannot be given fewer.
    if any(shape is None or shape[:1] not in ((), (None,)) for shape in given):
        return False
    graph.finish(body)
    rows = dims.new_symbol(is_batch_size=True)
    shapes.infer(body, parameters, [shape and (rows, *shape[1:]) for shape in given])
    for value in parameters:
        value.layout = Split(0, rows) if value.shape else REPLICATED
    for node in body.nodes[:-1]:
        held = [value.layout for value in (*node.inputs, *node.free)]
        first = next(((x, i) for i, x in enumerate(held) if isinstance(x, Split)), None)
        if first is None:
            continue
        choice = node.signature and node.signature.choice(node, *first, False)
        if not choice or list(choice.inputs) != held:
            return False
        sizes = (
            node.inputs[i].content and node.inputs[i].content[j] for i, j in choice.sizes.items()
        )
        if any(size != -1 for size in sizes):
            return False
        for value, layout in zip(node.outputs, choice.outputs, strict=True):
            value.layout = layout
        if not all(map(_takes_any_slice, node.outputs)):
            return False
    return all(x.layout == Split(0, rows) and x.shape[0] == rows for x in body.exit.inputs)


def _takes_any_slice(value: Value) -> bool:
    """Whether it is split along one axis of free length, and does not pair rows with rows."""
    split, static = value.layout, value.static_shape
    if not isinstance(split, Split) or split.blocks > 1 or static is None:
        return False
    return static[split.axis] is None and sum(map(dims.has_batch_size, value.shape)) == 1
