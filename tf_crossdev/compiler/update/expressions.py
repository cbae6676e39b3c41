"""Reads an optimizer's update rule from its code, as an expression for each variable.

The code is traced into a graph that is never run, so reading it changes nothing.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev.compiler import effects

_CHANGES = {
    "AssignAddVariableOp": "AddV2",
    "AssignSubVariableOp": "Sub",
    "ResourceScatterAdd": "AddV2",
    "ResourceScatterSub": "Sub",
}


class NotFusableError(Exception):
    """The rule does something that a fused update cannot."""


@dataclasses.dataclass(frozen=True, eq=False)
class Expression:
    kind: str  # The type of an op; or "Given" for a tensor from outside, or "Read" for a variable.
    inputs: tuple["Expression", ...]
    shape: tf.TensorShape
    make: Callable[..., tf.Tensor]  # Computes it with TensorFlow, from its inputs' tensors.
    source: Any = None  # The tensor, the variable, or a constant's value.

    @functools.cached_property
    def leaves(self) -> frozenset["Expression"]:
        if self.kind in ("Given", "Read"):
            return frozenset([self])
        return frozenset().union(*(node.leaves for node in self.inputs))

    @functools.cached_property
    def tensor(self) -> tf.Tensor:
        return self.make(*(node.tensor for node in self.inputs))


def combine(kind: str, *inputs: Expression) -> Expression:
    """Returns the node of an element-wise op."""
    shape = functools.reduce(tf.broadcast_static_shape, (node.shape for node in inputs))
    names = ("condition", "t", "e") if kind == "SelectV2" else ("x", "y")

    def make(*tensors: tf.Tensor) -> tf.Tensor:
        return getattr(tf.raw_ops, kind)(**dict(zip(names, tensors, strict=False)))

    return Expression(kind, inputs, shape, make)


class RuleGraph(_tf.FuncGraph):
    """The graph that a rule is traced into. It is never run."""


def is_reading_a_rule() -> bool:
    return any(isinstance(graph, RuleGraph) for graph in _tf.graphs_being_built())


class UpdateRule:
    def __init__(self, apply: Callable[[list[Any]], Any], gradients: Sequence[Any]) -> None:
        """Traces `apply(gradients)`, which assigns to variables. May raise `NotFusableError`."""
        self._known: dict[Any, Expression] = {}
        self.variables: dict[int, Any] = {}  # By id, in the order in which they were first used.
        with RuleGraph("rule").as_default() as graph:
            apply(list(map(_with_known_shape, gradients)))
        given = {key: self._outside(outer) for key, outer in effects.captured(graph).items()}
        self.results: dict[int, Expression] = {}  # The last value of each variable that changes.
        self._follow(graph, given, self.results)

    def given(self, tensor: tf.Tensor) -> Expression:
        node = Expression("Given", (), tensor.shape, lambda: tensor, tensor)
        return self._known.setdefault(id(tensor), node)

    def read(self, variable: Any) -> Expression:
        """Returns the node of a variable's value before the update."""
        self.variables[id(variable)] = variable
        node = Expression("Read", (), variable.shape, variable.value, variable)
        return self._known.setdefault(id(variable), node)

    def _outside(self, outer: Any) -> Expression:
        if outer.dtype != tf.resource:
            return self.given(outer)
        if (variable := _tf.owner_of(outer)) is None:
            raise NotFusableError("it uses a variable that is not distributed")
        return self.read(variable)

    def _follow(
        self, graph: tf.Graph, nodes: dict[Any, Expression], state: dict[int, Expression]
    ) -> None:
        """Adds a node for each tensor of a graph. A handle gets its variable's "Read"."""
        for op in graph.get_operations():
            if op.type in ("Placeholder", "NoOp") or (op.outputs and op.outputs[0].ref() in nodes):
                continue
            inputs = [nodes[x.ref()] for x in op.inputs]
            outputs: Sequence[Expression] = ()
            if op.type in ("Identity", "IdentityN"):
                outputs = inputs
            elif op.type in ("If", "StatelessIf"):
                outputs = self._branches(op, inputs, state)
            elif op.type == "ReadVariableOp":
                outputs = [state.get(id(inputs[0].source), inputs[0])]
            elif op.type == "AssignVariableOp":
                state[id(inputs[0].source)] = inputs[1]
            elif op.type in _CHANGES:
                change = inputs[1] if len(inputs) == 2 else _densified(inputs[0].shape, *inputs[1:])
                before = state.get(id(inputs[0].source), inputs[0])
                state[id(inputs[0].source)] = combine(_CHANGES[op.type], before, change)
            else:
                outputs = [self._copy(op, inputs)]
            nodes.update(zip((x.ref() for x in op.outputs), outputs, strict=False))

    def _branches(
        self, op: tf.Operation, inputs: list[Expression], state: dict[int, Expression]
    ) -> list[Expression]:
        """Returns the outputs of a conditional, by computing both branches and selecting."""
        condition, *arguments = inputs
        # A division of sparse rows first asks whether any divisor in the whole table is 0.
        branches = _tf.branches_of(op)[condition.kind == "Any" :]
        outputs, states = [], []
        for branch in branches:
            nodes = {x.ref(): node for x, node in zip(branch.inputs, arguments, strict=True)}
            states.append(dict(state))
            self._follow(branch, nodes, states[-1])
            outputs.append([nodes[x.ref()] for x in branch.outputs])

        def choose(*options: Expression) -> Expression:
            is_same = options[0] is options[-1]
            return options[0] if is_same else combine("SelectV2", condition, *options)

        for key in states[0] | states[-1]:
            state[key] = choose(*(one.get(key, self._known[key]) for one in states))
        return [choose(*options) for options in zip(*outputs, strict=True)]

    def _copy(self, op: tf.Operation, inputs: list[Expression]) -> Expression:
        """Returns an op's node. Equal ops on equal inputs share one, and are computed once."""
        if len(op.outputs) != 1 or not effects.is_pure(op):
            raise NotFusableError(f"it uses {op.type}")
        kind, attributes, dtype = op.type, dict(op.node_def.attr), op.outputs[0].dtype
        attributes.pop("_class", None)
        if kind == "Cast" and attributes["SrcT"] == attributes["DstT"]:
            return inputs[0]
        if kind == "BiasAdd" and inputs[1].kind == "Squeeze":  # How Keras adds shapes like [1, n].
            (term,) = inputs[1].inputs
            if term.shape.is_fully_defined() and term.shape == inputs[0].shape:
                return combine("AddV2", inputs[0], term)
        serialized = sorted((name, x.SerializeToString()) for name, x in attributes.items())
        key = (kind, *map(id, inputs), *serialized)

        def make(*tensors: tf.Tensor) -> tf.Tensor:
            graph = tf.compat.v1.get_default_graph()
            return graph.create_op(kind, list(tensors), [dtype], attrs=attributes).outputs[0]

        value = tf.get_static_value(op.outputs[0]) if kind == "Const" else None
        return self._known.setdefault(
            key, Expression(kind, tuple(inputs), op.outputs[0].shape, make, value)
        )


def _with_known_shape(gradient: Any) -> Any:
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    shape = tf.constant(tf.get_static_value(gradient.dense_shape))
    return tf.IndexedSlices(gradient.values, gradient.indices, shape)


def _densified(shape: tf.TensorShape, indices: Expression, rows: Expression) -> Expression:
    """Returns the dense node for a sparse change."""

    def make(rows: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
        return tf.math.unsorted_segment_sum(rows, indices, shape[0])

    return Expression("UnsortedSegmentSum", (rows, indices), shape, make)
