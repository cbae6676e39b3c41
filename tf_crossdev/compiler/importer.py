"""Reads TensorFlow's traces into the compiler's graphs."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev.compiler import primitives
from tf_crossdev.compiler.graph import OUTSIDE, Graph, Node, Value

# Python code that stands for an op, and the tensors to call it on.
Replacement = tuple[Callable[..., Sequence[tf.Tensor]], Sequence[tf.Tensor]]

READING_OPS = frozenset(
    """LookupTableExportV2 LookupTableFindV2 LookupTableSizeV2 ReadVariableOp ResourceGather
    ResourceGatherNd VarIsInitializedOp VariableShape""".split()  # noqa: SIM905
)
_BODIES = {"If": ["then_branch", "else_branch"], "Case": ["branches"], "While": ["cond", "body"]}
_KEPT_HINTS = ("_kernel",)  # Other private attributes describe the old graph.


class Importer:
    def __init__(self, replace: Callable[[tf.Operation], Replacement | None]) -> None:
        self._replace = replace
        self._captures: dict[int, Value] = {}
        self._nodes: list[Node] = []

    def trace(self, function: Any, in_xla: bool) -> tuple[list[Value], Graph]:
        """Returns a concrete function's parameters and graph. That begins with earlier `code`."""
        graph, outside = function.graph, function.captured_inputs
        parameters = [_value_for(x) for x in graph.inputs[: len(graph.inputs) - len(outside)]]
        results = self._inline(graph, [*parameters, *map(self._capture, outside)], in_xla)
        count = len(_tf.tensors_in(function.structured_outputs))
        return parameters, Graph([*self._nodes, Node("Return", results[:count])])

    def code(
        self, function: Callable[..., Any], given: Sequence[Any] = (), in_xla: bool = False
    ) -> list[Value]:
        """Appends the ops that a Python function makes. `given` pairs tensors with their values."""
        arguments = [value for _, value in given]
        with _tf.FuncGraph("replacement").as_default() as graph:
            graph.inputs[:] = [tf.compat.v1.placeholder(x.dtype, x.shape) for x, _ in given]
            # A shape that was set on the result of a call is not known inside the call.
            pairs = zip(graph.inputs, arguments, strict=True)
            inputs = [
                tf.ensure_shape(x, x.shape) if y.static_shape is None else x for x, y in pairs
            ]
            graph.outputs[:] = function(*inputs) or ()
        outside = map(self._capture, graph.external_captures)
        return self._inline(graph, [*arguments, *outside], in_xla)

    def _capture(self, outside: Any) -> Value:
        tensor = _tf.handle_of(outside)
        if id(tensor) not in self._captures:
            self._captures[id(tensor)] = _value_for(tensor)
            self._captures[id(tensor)].captured = tensor
        return self._captures[id(tensor)]

    def _inline(self, graph: Any, arguments: Sequence[Value], in_xla: bool) -> list[Value]:
        """TensorFlow adds inputs and outputs to a graph for its gradient, so it may have more."""
        values = {id(x): value for x, value in zip(graph.inputs, arguments, strict=False)}
        made: dict[tf.Operation, list[Node]] = {x.op: [] for x in graph.inputs[: len(arguments)]}

        def visit(op: tf.Operation) -> list[Node]:
            if op not in made:
                # TensorFlow adds them from a set, whose order differs between processes.
                earlier = sorted(op.control_inputs, key=_tf.position_of)
                controls = [node for other in earlier for node in visit(other)]
                for tensor in op.inputs:  # A loop gets inputs that are younger than itself.
                    visit(tensor.op)
                start = len(self._nodes)
                outputs = self._add(op, lambda x: values[id(x)], in_xla)
                for tensor, value in zip(op.outputs, outputs, strict=False):
                    values[id(tensor)], value.tag = value, value.tag or primitives.tag_of(tensor)
                new = self._nodes[start:]
                ends = [x for x in new if x.must_run or x.reads or x.bodies] if new[1:] else new
                for node in ends:
                    node.controls += controls
                made[op] = ends or controls
            return made[op]

        for op in graph.get_operations():
            visit(op)
        return [values[id(x)] for x in graph.outputs]

    def _add(self, op: tf.Operation, value_of: Callable[[Any], Value], in_xla: bool) -> list[Value]:
        inputs, kind = [value_of(x) for x in op.inputs], op.type.removeprefix("Stateless")
        if op.type == "NoOp" or (op.type == "Identity" and inputs[0].dtype == tf.resource):
            return inputs
        if op.type == "IdentityN":  # It carries a custom gradient, which has been taken by now.
            return inputs
        if op.type.endswith("PartitionedCall") or _tf.is_function_call(op):
            name = op.type if _tf.is_function_call(op) else op.get_attr("f").name
            graph, attrs = _tf.function_called(op, name)
            return self._inline(graph, inputs, in_xla or _tf.asks_for_xla(attrs))
        if kind in _BODIES:
            return self._control_flow(kind, op, inputs, in_xla)
        if (replacement := self._replace(op)) is not None:
            start = len(self._nodes)
            outputs = self.code(replacement[0], [(x, value_of(x)) for x in replacement[1]], in_xla)
            for node in self._nodes[start:]:
                node.origin = op
            return outputs
        primitive = primitives.called_by(op)
        node = self._node(op.type, op, inputs, op.outputs[: -1 if primitive else None], in_xla)
        if primitive is None:
            attrs = op.node_def.attr
            node.attrs = {x: attrs[x] for x in sorted(attrs) if x[0] != "_" or x in _KEPT_HINTS}
            _note_effects(node)
        elif isinstance(primitive, str):
            node.type = primitive
        else:
            node.type, node.primitive = type(primitive).__name__, primitive
            node.reads = [self._capture(handle) for handle in primitive.reads]
            node.writes = [self._capture(handle) for handle in primitive.writes]
            node.must_run = bool(node.writes)
        return node.outputs

    def _node(self, kind: str, op: Any, inputs: list[Value], outputs: Any, in_xla: bool) -> Node:
        node = Node(kind, inputs, op=op, origin=op, in_xla=in_xla)
        node.outputs = [_value_for(x, node) for x in outputs]
        self._nodes.append(node)
        return node

    def _control_flow(
        self, kind: str, op: tf.Operation, inputs: list[Value], in_xla: bool
    ) -> list[Value]:
        names = [f.name for name in _BODIES[kind] for f in tf.nest.flatten(op.get_attr(name))]
        graphs = [_tf.function_called(op, name)[0] for name in names]
        if kind != "While":
            node = self._node(kind, op, inputs[:1], op.outputs, in_xla)
            node.bodies = [
                self._body(x, inputs[1:], range(len(op.outputs)), in_xla) for x in graphs
            ]
            return node.outputs
        body, arguments, results = graphs[1], list(inputs), list(inputs)
        varying = [i for i in range(len(inputs)) if _source(body.outputs[i]) is not body.inputs[i]]
        varying = [i for i in varying if inputs[i].dtype != tf.resource]
        outputs = [op.outputs[i] for i in varying]
        node = self._node(kind, op, [inputs[i] for i in varying], outputs, in_xla)
        node.variables = [_value_for(body.inputs[i], node) for i in varying]
        for i, variable, output in zip(varying, node.variables, node.outputs, strict=True):
            arguments[i], results[i] = variable, output
        node.bodies = [
            self._body(graphs[0], arguments, [0], in_xla),
            self._body(body, arguments, varying, in_xla),
        ]
        return results

    def _body(self, graph: Any, arguments: list[Value], wanted: Any, in_xla: bool) -> Graph:
        around, self._nodes = self._nodes, []
        results = self._inline(graph, arguments, in_xla)
        nodes, self._nodes = self._nodes, around
        return Graph([*nodes, Node("Return", [results[i] for i in wanted])])


def _value_for(tensor: tf.Tensor, node: Node | None = None) -> Value:
    shape = tensor.shape
    return Value(tensor.dtype, None if shape.rank is None else tuple(shape), node)


def _source(tensor: tf.Tensor) -> tf.Tensor:
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor


def _note_effects(node: Node) -> None:
    resources = [value for value in node.inputs if value.dtype == tf.resource]
    if node.type in READING_OPS:
        node.reads = resources
    elif _tf.is_stateful(node.op):
        node.must_run = True
        node.writes = [] if node.type == "Assert" else resources or [OUTSIDE]
