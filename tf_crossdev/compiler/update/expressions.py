"""Reads an optimizer's update rule from its code, as an expression for each variable.

The code is traced into a graph that is never run, so reading it changes nothing.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.tensors.rows import with_unknown_rows
from tf_crossdev.compiler import effects
from tf_crossdev.compiler.rules.elementwise import ELEMENTWISE
from tf_crossdev.compiler.update import shared_variables

_CHANGES = {
    "AssignAddVariableOp": "AddV2",
    "AssignSubVariableOp": "Sub",
    "ResourceScatterAdd": "AddV2",
    "ResourceScatterSub": "Sub",
}
_CHEAP = f"""{ELEMENTWISE} BiasAdd BroadcastTo Const ExpandDims Fill L2Loss Max Mean Min Pack Range
    Rank Reshape Select Shape Squeeze StridedSlice Sum UnsortedSegmentSum""".split()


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


class Evaluator:
    """Adds the ops of expressions to the default graph, each once."""

    def __init__(self, mark: Callable[[tf.Tensor], tf.Tensor] | None) -> None:
        """`mark` gets the large leaves of the expressions that are to be divided."""
        self._mark = mark
        self._made: dict[tuple[Expression, bool], tf.Tensor] = {}

    def __call__(self, node: Expression, divides: bool = True) -> tf.Tensor:
        divides = self._mark is not None and (divides or node.shape.num_elements() == 1)
        if (node, divides) not in self._made:
            self._made[node, divides] = self._make(node, divides)
        return self._made[node, divides]

    def _make(self, node: Expression, divides: bool) -> tf.Tensor:
        if node.inputs or not divides:
            return node.make(*(self(x, divides) for x in node.inputs))
        if node.shape.num_elements() == 1 or not node.shape.is_fully_defined():
            return node.make()
        tensor = self(node, False)
        return self._mark(tensor) if self._mark and shared_variables.is_large(tensor) else tensor


def combine(kind: str, *inputs: Expression) -> Expression:
    """Returns the node of an element-wise op."""
    shape = functools.reduce(tf.broadcast_static_shape, (node.shape for node in inputs))
    names = ("condition", "t", "e") if kind == "SelectV2" else ("x", "y")

    def make(*tensors: tf.Tensor) -> tf.Tensor:
        return getattr(tf.raw_ops, kind)(**dict(zip(names, tensors, strict=False)))

    return Expression(kind, inputs, shape, make)


class UpdateRule:
    def __init__(
        self, apply: Callable[[list[Any]], Any], gradients: Sequence[Any], *, divides_safely: bool
    ) -> None:
        """Traces `apply(gradients)`, which assigns to variables. May raise `NotFusableError`.

        It `divides_safely` if no divisor is ever 0, as where an optimizer adds its epsilon.
        """
        self.divides_safely = divides_safely
        self._known: dict[Any, Expression] = {}
        self.variables: dict[int, Any] = {}  # By id, in the order in which they were first used.
        nodes: dict[Any, Expression] = {}
        with _tf.FuncGraph("rule").as_default() as graph:
            apply([_stand_in(gradient, nodes) for gradient in gradients])
        self.graph = graph
        nodes |= {key: self._outside(outer) for key, outer in effects.captured(graph).items()}
        self.results: dict[int, Expression] = {}  # The last value of each variable that changes.
        self._follow(graph, nodes, self.results, False)

    def read(self, variable: Any) -> Expression:
        """Returns the node of a variable's value before the update."""
        self.variables[id(variable)] = variable
        node = Expression("Read", (), variable.shape, variable.value, variable)
        return self._known.setdefault(id(variable), node)

    def _outside(self, outer: Any) -> Expression:
        if outer.dtype != tf.resource:
            return self._known.setdefault(id(outer), _given(outer, outer.shape))
        if (variable := _tf.owner_of(outer)) is None:
            raise NotFusableError("it uses a variable that is not distributed")
        return self.read(variable)

    def _follow(
        self, graph: tf.Graph, nodes: dict[Any, Expression], state: Any, is_speculative: bool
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
            elif is_speculative and not _is_harmless(op):
                raise NotFusableError(f"it uses {op.type} under a condition")
            else:
                outputs = [self._copy(op, inputs)]
            nodes.update(zip((x.ref() for x in op.outputs), outputs, strict=False))

    def _branches(
        self, op: tf.Operation, inputs: list[Expression], state: dict[int, Expression]
    ) -> list[Expression]:
        """Returns the outputs of a conditional, by computing both branches and selecting."""
        condition, *arguments = inputs
        if self.divides_safely and _looks_for_zeros(condition):
            return self._branch(_tf.branches_of(op)[1], arguments, state, False)
        states = [dict(state), dict(state)]
        pairs = zip(_tf.branches_of(op), states, strict=True)
        outputs = [self._branch(branch, arguments, own, True) for branch, own in pairs]

        def choose(first: Expression, second: Expression) -> Expression:
            if first is second:
                return first
            if not (first.shape.is_fully_defined() and first.shape == second.shape):
                raise NotFusableError("a shape depends on a condition")
            return combine("SelectV2", condition, first, second)

        for key in states[0] | states[-1]:
            state[key] = choose(*(one.get(key, self._known[key]) for one in states))
        return [choose(*options) for options in zip(*outputs, strict=True)]

    def _branch(
        self, graph: tf.Graph, arguments: list[Expression], state: Any, is_speculative: bool
    ) -> list[Expression]:
        nodes = {x.ref(): node for x, node in zip(graph.inputs, arguments, strict=True)}
        self._follow(graph, nodes, state, is_speculative)
        return [nodes[x.ref()] for x in graph.outputs]

    def _copy(self, op: tf.Operation, inputs: list[Expression]) -> Expression:
        """Returns an op's node. Equal ops on equal inputs share one, and are computed once."""
        uses_handles = any(x.dtype in (tf.resource, tf.variant) for x in (*op.inputs, *op.outputs))
        if len(op.outputs) != 1 or uses_handles or not effects.is_pure(op) or _calls_code(op):
            raise NotFusableError(f"it uses {op.type}")
        kind, attributes, dtype = op.type, dict(op.node_def.attr), op.outputs[0].dtype
        attributes.pop("_class", None)
        if kind == "Cast" and attributes["SrcT"] == attributes["DstT"]:
            return inputs[0]
        if kind == "BiasAdd" and inputs[1].kind == "Squeeze":  # How Keras adds shapes like [1, n].
            (term,) = inputs[1].inputs
            if term.shape.is_fully_defined() and term.shape == inputs[0].shape:
                return combine("AddV2", inputs[0], term)
        if kind == "Sum" and op.outputs[0].shape.num_elements() == 1 and dtype == tf.float32:
            total = _total(inputs[0], op.outputs[0].shape)
            return self._known.setdefault((kind, id(inputs[0]), total.shape.rank), total)
        serialized = sorted((name, x.SerializeToString()) for name, x in attributes.items())
        key = (kind, *map(id, inputs), *serialized)

        def make(*tensors: tf.Tensor) -> tf.Tensor:
            graph = tf.compat.v1.get_default_graph()
            return graph.create_op(kind, list(tensors), [dtype], attrs=attributes).outputs[0]

        value = tf.get_static_value(op.outputs[0]) if kind == "Const" else None
        return self._known.setdefault(
            key, Expression(kind, tuple(inputs), op.outputs[0].shape, make, value)
        )


def is_scattered(node: Expression) -> bool:
    """Whether it is the dense form of rows that lie at the indices of a sparse gradient."""
    if node.kind != "UnsortedSegmentSum":
        return False
    indices = node.inputs[1]
    return indices.kind == "Given" and indices.shape.as_list() == [None]


def _given(tensor: tf.Tensor, shape: tf.TensorShape) -> Expression:
    return Expression("Given", (), shape, lambda: tensor, tensor)


def _stand_in(gradient: Any, nodes: dict[Any, Expression]) -> Any:
    """Each gradient gets its own leaves. Its count of rows is hidden, lest it look like a table."""

    def leaf(tensor: tf.Tensor, shape: tf.TensorShape) -> tf.Tensor:
        placeholder = tf.compat.v1.placeholder(tensor.dtype, shape)
        nodes[placeholder.ref()] = _given(tensor, shape)
        return placeholder

    if not isinstance(gradient, tf.IndexedSlices):
        return leaf(gradient, gradient.shape)
    whole = tf.constant(tf.get_static_value(gradient.dense_shape))
    values = leaf(gradient.values, with_unknown_rows(gradient.values.shape))
    return tf.IndexedSlices(values, leaf(gradient.indices, tf.TensorShape([None])), whole)


def _is_harmless(op: tf.Operation) -> bool:
    """Both branches of a conditional are computed, so their ops must be cheap and must not fail."""
    divides = op.type.endswith(("Div", "Mod")) and op.inputs[0].dtype.is_integer
    return op.type in _CHEAP and (not divides or bool(np.all(tf.get_static_value(op.inputs[1]))))


def _calls_code(op: tf.Operation) -> bool:
    return "PyFunc" in op.type or list(effects.kinds(op)) != [op.type]


def _looks_for_zeros(condition: Expression) -> bool:
    """Keras's division of sparse rows first asks whether any divisor in the table is 0 or NaN."""
    found = condition
    while found.kind == "Any":
        found = found.inputs[0]
    tests = [x.kind for x in found.inputs] if found.kind == "LogicalOr" else []
    return found is not condition and tests == ["Equal", "IsNan"]


def _total(terms: Expression, shape: tf.TensorShape) -> Expression:
    """Sums all elements, as for a norm, without making rows dense or writing squares out."""
    terms = terms.inputs[0] if is_scattered(terms) else terms
    power = value_of(terms.inputs[1]) if terms.kind == "Pow" else None
    is_product = terms.kind == "Mul" and terms.inputs[0] is terms.inputs[1]
    if terms.kind == "Square" or power == 2 or is_product:
        return Expression(
            "Total", terms.inputs[:1], shape, lambda x: tf.reshape(2 * tf.nn.l2_loss(x), shape)
        )
    return Expression("Total", (terms,), shape, lambda x: tf.reshape(tf.reduce_sum(x), shape))


def value_of(node: Expression) -> float | None:
    """Returns the number that it is, if it is a constant."""
    return float(node.source) if node.kind == "Const" and np.ndim(node.source) == 0 else None


def _densified(shape: tf.TensorShape, indices: Expression, rows: Expression) -> Expression:
    """Returns the dense node for a sparse change."""
    if indices.shape.rank != 1 or rows.shape.rank != shape.rank:
        raise NotFusableError("it scatters something other than rows")

    def make(rows: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
        return tf.math.unsorted_segment_sum(rows, indices, shape[0])

    return Expression("UnsortedSegmentSum", (rows, indices), shape, make)
