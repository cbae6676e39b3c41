"""Finds loops that treat each row by itself, as `tf.map_fn` makes, and lets them be divided.

Such a loop becomes a primitive, which each replica runs on its own rows. A loop that carries
anything from row to row, as one with a gradient does, stays as it is and gets all rows.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_crossdev.comm.engines.local import LocalCommunicator
from tf_crossdev.compiler import conversions, dims, graph, report, shapes, sparse_rows
from tf_crossdev.compiler.collectives import Collectives, Parts
from tf_crossdev.compiler.emitter import Emitter
from tf_crossdev.compiler.graph import Facts, Graph, Node, Value
from tf_crossdev.compiler.layouts import REPLICATED, Choice, Split
from tf_crossdev.compiler.planner import Planner
from tf_crossdev.compiler.primitives import Call, Primitive


class _MapOverRows(Primitive):
    """Its first inputs have the rows. The others are what the body uses from outside."""

    def __init__(self, body: Graph, rows: list[Value], others: list[Value]) -> None:
        self._body, self._rows, self._others = body, rows, others

    def infer(self, node: Node) -> list[Facts]:
        given = [x.shape[1:] for x in node.inputs[: len(self._rows)]]
        given += [x.shape for x in node.inputs[len(self._rows) :]]
        mark = dims.checkpoint()
        shapes.infer(self._body, [*self._rows, *self._others], given)
        Planner(None, 1, is_lone=True, owns_rows=True).plan(self._body, [])
        self.work = dims.estimate(node.inputs[0].shape[:1]) * report.total_work(self._body)
        items = [shapes.older(x.facts, mark).shape for x in self._body.exit.inputs]
        return [Facts(None if x is None else (node.inputs[0].shape[0], *x)) for x in items]

    def choose(self, node: Node) -> Choice:
        layout = sparse_rows.layout_of_rows([*node.inputs[: len(self._rows)], *node.outputs])
        inputs = [layout] * len(self._rows) + [REPLICATED] * len(self._others)
        return Choice(
            inputs, [layout] * len(node.outputs), layout if isinstance(layout, Split) else None
        )

    def emit(self, calls: Sequence[Call], group: Collectives) -> list[list[Parts]]:
        ((node, inputs),), count = calls, len(self._rows)
        others = list(zip(self._others, inputs[count:], strict=True))
        specs = [
            tf.TensorSpec(conversions.local_shape(x, REPLICATED)[1:], x.dtype) for x in node.outputs
        ]
        results = []
        for device, own in zip(group.devices, zip(*inputs[:count], strict=True), strict=False):
            alone = dataclasses.replace(group, comm=LocalCommunicator(), devices=[device])

            def on_row(row: list[tf.Tensor], alone: Collectives = alone) -> list[tf.Tensor]:
                pairs = zip(self._rows, row, strict=True)
                given = [(value, [conversions.shaped(x, value, REPLICATED)]) for value, x in pairs]
                return [x for (x,) in Emitter(alone, None, ()).run(self._body, given + others)]

            with tf.device(device):
                results.append(tf.map_fn(on_row, list(own), fn_output_signature=specs))
        return [list(map(list, zip(*results, strict=True)))]


def replace_in(whole: Graph) -> bool:
    """Replaces such loops in a graph whose shapes are known. Returns whether there was any."""
    found = False
    for node in [x for x in whole.nodes if x.type == "While"]:
        if (match := _match(node)) is not None:
            _replace(whole, node, *match)
            found = True
    if found:
        graph.finish(whole)
    return found


def _source(value: Value) -> Value:
    while (
        value.node is not None
        and value.node.type in ("Identity", "StopGradient")
        and value not in value.node.variables
    ):
        value = value.node.inputs[0]
    return value


def _users(value: Value) -> list[Node]:
    """Looks through ops that pass the value on."""
    passing = [x for x in value.users if x.type in ("Identity", "StopGradient")]
    further = [user for x in passing for user in _users(x.outputs[0])]
    return [x for x in value.users if x not in passing] + further


def _made_by(value: Value, kind: str) -> Node | None:
    node = _source(value).node
    return node if node is not None and node.type == kind else None


def _match(loop: Node) -> tuple[list[Node], list[Node], list[Node]] | None:
    """Returns the ops that read a row, those that write one, and those that stack the results."""
    condition, body = loop.bodies
    inner = list(body.walk())
    if loop.writes or any(x.primitive for x in inner) or any(x.must_run for x in condition.walk()):
        return None
    counters, steps, writes, stacks = [], [], [], []
    for first, variable, last, output in zip(
        loop.inputs, loop.variables, body.exit.inputs, loop.outputs, strict=True
    ):
        step, write = _made_by(last, "AddV2"), _made_by(last, "TensorListSetItem")
        if step and first.content == 0 and step.inputs[1].content == 1 and not _users(output):
            counters.append(variable)
            steps.append(step)
        elif write and _users(variable) == [write] and _made_by(first, "TensorListReserve"):
            writes.append(write)
            stacks += _users(output)
        else:
            return None
        change: Any = step or write
        if _source(change.inputs[0]) is not variable or _users(change.outputs[0]) != [body.exit]:
            return None
    reads = [
        x for x in body.nodes if x.type == "TensorListGetItem" and _source(x.inputs[1]) in counters
    ]
    sources = [_made_by(x.inputs[0], "TensorListFromTensor") for x in reads]
    allowed = {*steps, *reads, *writes, *condition.nodes}
    if not (reads and writes) or any(
        x is None or x in inner or not x.inputs[0].shape for x in sources
    ):
        return None
    if any(x.outputs[0].dtype == tf.variant for x in (*reads, *stacks) if x.outputs):  # Ragged.
        return None
    if any(user not in allowed for counter in counters for user in _users(counter)):
        return None
    if len(stacks) != len(writes) or any(x.type != "TensorListStack" for x in stacks):
        return None
    if any(
        _source(x.inputs[1]) not in counters or _source(x.inputs[2]) in counters for x in writes
    ):
        return None
    lengths = {
        *_limits(condition.exit.inputs[0], counters),
        *(x.inputs[0].shape[0] for x in sources if x),
        *(_source(x).node.inputs[1].content for x in loop.inputs if x.dtype == tf.variant),  # type: ignore[union-attr]
    }
    return (reads, writes, stacks) if len(lengths) == 1 and None not in lengths else None


def _limits(condition: Value, counters: list[Value]) -> list[Any]:
    """Returns the bounds below which a condition keeps the counters, with None for other tests."""
    if both := _made_by(condition, "LogicalAnd"):
        return [x for side in both.inputs for x in _limits(side, counters)]
    less = _made_by(condition, "Less")
    is_bound = less and _source(less.inputs[0]) in counters and less.inputs[1].shape == ()
    return [less.inputs[1].content if less and is_bound else None]


def _replace(
    whole: Graph, loop: Node, reads: list[Node], writes: list[Node], stacks: list[Node]
) -> None:
    nodes = [x for x in loop.bodies[1].nodes[:-1] if x not in reads and x not in writes]
    body = Graph([*nodes, Node("Return", [x.inputs[2] for x in writes])])
    rows = [x.outputs[0] for x in reads]
    for value in rows:
        value.node = None
    graph.finish(body)
    inside = set(body.walk())
    used = dict.fromkeys(x for node in body.walk() for x in node.inputs)
    outside = [x for x in used if x.node not in inside and x not in rows and x.captured is None]
    copies = {x: Value(x.dtype, x.static_shape) for x in outside}
    for node in inside:
        node.inputs = [copies.get(x, x) for x in node.inputs]
    graph.finish(body)
    tensors = [_source(x.inputs[0]).node.inputs[0] for x in reads]  # type: ignore[union-attr]
    loop.type, loop.primitive = "MapOverRows", _MapOverRows(body, rows, list(copies.values()))
    loop.inputs, loop.outputs = [*tensors, *outside], [x.outputs[0] for x in stacks]
    loop.bodies, loop.variables, loop.free = [], [], []
    for value in loop.outputs:
        value.node = loop
    whole.nodes = [x for x in whole.nodes if x not in stacks]
