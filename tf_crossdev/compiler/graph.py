"""The compiler's form of a traced step: values, nodes, and graphs nested in loops and branches.

Calls are inlined. A nested graph uses the values around it directly, so only a loop's variables
are parameters.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_crossdev.compiler import dims
from tf_crossdev.compiler.layouts import PARTIAL_SUM, REPLICATED, Choice, Layout

SHAPE_OPS = frozenset(["Shape", "ShapeN", "Size", "Rank"])
OUTSIDE = "outside"  # The resource of ops that act on the world, as printing does.


class Facts(NamedTuple):
    """What is known of a value before the step runs."""

    shape: tuple[Any, ...] | None = None  # Symbolic.
    content: np.ndarray | None = None  # Of a few whole numbers: an array of symbolic sizes.
    item: "Facts | None" = None  # Of the items of a tensor list. None while it has none.


@dataclasses.dataclass(eq=False, slots=True, repr=False)
class Value:
    dtype: tf.DType
    static_shape: tuple[int | None, ...] | None  # As TensorFlow has inferred it.
    node: "Node | None" = None  # Its producer, or the loop whose variable it is.
    captured: Any = None  # The eager tensor that it stands for.
    tag: Any = None  # See `primitives.tag`.
    users: list["Node"] = dataclasses.field(default_factory=list)
    facts: Facts = dataclasses.field(default_factory=Facts)
    layout: Layout = REPLICATED

    @property
    def shape(self) -> Any:
        return self.facts.shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def content(self) -> Any:
        """Its symbolic elements as nested lists, or None."""
        return None if self.facts.content is None else self.facts.content.tolist()

    @property
    def bytes(self) -> int:
        """An estimate."""
        return dims.estimate(self.shape) * (16 if self.dtype == tf.string else self.dtype.size)

    def is_summed_by(self, user: "Node") -> bool:
        """Whether it is a partial sum that nothing else needs."""
        is_only_user = all(x is user or x.type in SHAPE_OPS for x in self.users)
        return self.layout == PARTIAL_SUM and is_only_user


@dataclasses.dataclass(eq=False, slots=True, repr=False)
class Node:
    """An op of TensorFlow's, a primitive of ours, "If", "Case", "While", or a graph's "Return"."""

    type: str
    inputs: list[Value]
    outputs: list[Value] = dataclasses.field(default_factory=list)
    op: Any = None
    origin: Any = None  # The op of the user's trace that it comes from.
    attrs: dict[str, Any] = dataclasses.field(default_factory=dict)
    primitive: Any = None
    in_xla: bool = False
    controls: list["Node"] = dataclasses.field(default_factory=list)  # Control inputs.
    after: list["Node"] = dataclasses.field(default_factory=list)  # With the order of resources.
    reads: list[Any] = dataclasses.field(default_factory=list)  # Resources.
    writes: list[Any] = dataclasses.field(default_factory=list)
    must_run: bool = False
    bodies: list["Graph"] = dataclasses.field(default_factory=list)  # A loop's condition is first.
    variables: list[Value] = dataclasses.field(default_factory=list)  # Of a loop.
    free: list[Value] = dataclasses.field(default_factory=list)  # Used in its bodies.
    signature: Any = None
    choice: Choice = dataclasses.field(default_factory=lambda: Choice((), ()))

    def attr(self, name: str) -> Any:
        value = self.op.get_attr(name)
        return value.decode() if isinstance(value, bytes) else value


@dataclasses.dataclass(eq=False, repr=False)
class Graph:
    nodes: list[Node]  # In program order. The last is the "Return".

    @property
    def exit(self) -> Node:
        return self.nodes[-1]

    def walk(self) -> Iterator[Node]:
        """Yields its nodes and those of nested graphs, each before its bodies."""
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.walk()


def needed(graph: Graph, is_root: Callable[[Node], bool]) -> set[Node | Value]:
    """Returns the nodes and values that the graph's results and the root nodes depend on."""
    pending: list[Node | Value] = [graph.exit, *graph.exit.inputs]
    for node in graph.walk():
        inner = [x for body in node.bodies for x in body.walk()]
        if any(is_root(x) for x in inner or [node] if not x.bodies):
            pending.append(node)
    found: set[Node | Value] = set()
    while pending:
        if (one := pending.pop()) in found:
            continue
        found.add(one)
        if isinstance(one, Node):
            pending += one.bodies[0].exit.inputs if one.type == "While" else one.inputs
        elif (source := one.node) is not None:
            pending.append(source)
            if source.type == "While":
                i = (source.variables if one in source.variables else source.outputs).index(one)
                pending += [source.inputs[i], source.variables[i], source.bodies[1].exit.inputs[i]]
            elif source.bodies:
                pending += [x.exit.inputs[source.outputs.index(one)] for x in source.bodies]
    return found


def finish(graph: Graph) -> None:
    """Drops what nothing needs, and fills in users, free values and the order of effects."""
    for node in graph.walk():
        for value in (*node.inputs, *node.outputs):
            value.users = []
    _finish(graph, needed(graph, lambda node: node.must_run))


def _finish(graph: Graph, live: set[Node | Value]) -> None:
    graph.nodes = [node for node in graph.nodes if node in live or node is graph.exit]
    last_writer: dict[Any, Node] = {}
    readers: dict[Any, list[Node]] = {}
    here = set(graph.nodes)
    for node in graph.nodes:
        if node.bodies:
            _finish_control_flow(node, live)
        for value in node.inputs:
            value.users.append(node)
        node.controls = [other for other in node.controls if other in here]
        before = [last_writer[x] for x in (*node.reads, *node.writes) if x in last_writer]
        for resource in node.writes:
            before += readers.pop(resource, ())
            last_writer[resource] = node
        for resource in node.reads:
            readers.setdefault(resource, []).append(node)
        node.after = [x for x in dict.fromkeys([*node.controls, *before]) if x is not node]


def _finish_control_flow(node: Node, live: set[Node | Value]) -> None:
    keep = [value in live for value in node.variables or node.outputs]
    lists = [node.outputs, *(body.exit.inputs for body in node.bodies)]
    if node.type == "While":
        lists = [node.outputs, node.inputs, node.variables, node.bodies[1].exit.inputs]
    for values in lists:
        values[:] = [value for value, is_kept in zip(values, keep, strict=True) if is_kept]
    for body in node.bodies:
        _finish(body, live)
    inner = [x for body in node.bodies for x in body.nodes]
    own = {node, *inner}
    used = (value for x in inner for value in (*x.inputs, *x.free))
    node.free = [value for value in dict.fromkeys(used) if value.node not in own]
    node.reads = list(dict.fromkeys(resource for x in inner for resource in x.reads))
    node.writes = list(dict.fromkeys(resource for x in inner for resource in x.writes))
    node.must_run = any(x.must_run for x in inner)
