"""Builds one worker's TensorFlow graph from a planned step.

What is whole is computed once, on the worker's first device. What is split or partial is computed
once for each of its replicas.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.tensors.packing import even_bounds
from tf_crossdev._util.tensors.rows import Share
from tf_crossdev.compiler import conversions, dims, owned_rows, report, scheduler
from tf_crossdev.compiler.collectives import Collectives, Parts, Term
from tf_crossdev.compiler.graph import OUTSIDE, SHAPE_OPS, Graph, Node, Value
from tf_crossdev.compiler.layouts import IDENTICAL, REPLICATED, Layout, Replicated, Split
from tf_crossdev.compiler.primitives import Call
from tf_crossdev.compiler.rules.signature import Site
from tf_crossdev.compiler.scheduler import Kind, Schedule, Transfer

# XLA has other random numbers, and convolutions that a CPU's own kernels refuse.
_DIFFERS_UNDER_XLA = re.compile("^Stateless|Conv|Pool")


class Emitter:
    def __init__(self, group: Collectives, rows: dims.Dim | None, shares: Sequence[Share]) -> None:
        """`shares` are those of this worker's replicas in the `rows` of the global batch."""
        self._group, self._rows, self._shares = group, rows, shares
        self._held: Any = collections.ChainMap()  # By value and layout, with a map for each graph.
        self._ops: dict[Node, list[tf.Operation]] = {}
        self._in_xla = False
        self._repeats = 1.0  # An estimate of how often the current graph runs in a step.
        self.collectives = self.bytes = 0.0
        self.last_collective: list[tf.Operation] = []  # Its ops. A write waits for them.
        self._written: set[Any] = set()  # The resources that the ops so far may change.
        self.written_early: set[Any] = set()  # Those after whose change a collective may fail.

    def run(self, graph: Graph, given: Sequence[tuple[Value, Parts]] = ()) -> list[Parts]:
        """Adds the graph's ops to the default graph, and returns its results."""
        with self._nested():
            self._held.update({(value, value.layout): parts for value, parts in given})
            schedule = Schedule(graph, lambda transfer: transfer in self._held)
            while True:
                self._segment(schedule.take_segment())
                if schedule.release_writes():
                    continue
                kind = next((kind for kind in Kind if schedule.transfers[kind]), None)
                if schedule.primitives and kind in (None, Kind.ALL_REDUCE):
                    self._primitives(schedule.take_primitives(), schedule)
                elif kind is not None:
                    self._transfer(kind, schedule.take_transfers(kind), schedule)
                else:
                    return self._inputs(graph.exit)

    @contextlib.contextmanager
    def _nested(self) -> Any:
        self._held = self._held.new_child()
        try:
            yield
        finally:
            self._held = self._held.parents

    # Values

    def _read(self, value: Value, layout: Layout) -> Parts:
        """Any collective that this needs has been made."""
        if (parts := self._held.get((value, layout))) is not None:
            return list(parts)
        if layout is REPLICATED:
            assert value.captured is not None
            return [value.captured]
        whole = conversions.shaped(self._read(value, REPLICATED)[0], value, REPLICATED)
        parts = self._held[value, layout] = []
        for i, device in enumerate(self._group.devices):
            with tf.device(device):
                if isinstance(layout, Split):
                    parts.append(conversions.own_slice(whole, layout, self._share(layout, i)))
                else:
                    parts.append(conversions.term_of(whole, self._group.position(i)))
        return list(parts)

    def _inputs(self, node: Node) -> list[Parts]:
        return list(map(self._read, node.inputs, node.choice.inputs))

    def _shaped(self, values: Sequence[Value], layouts: Sequence[Layout], held: Any) -> list[Parts]:
        """Gives tensors the static shapes that are known of them."""
        triples = zip(values, layouts, held, strict=True)
        return [[conversions.shaped(x, v, layout) for x in parts] for v, layout, parts in triples]

    def _store(self, node: Node, outputs: Sequence[Parts]) -> None:
        for value, parts in zip(node.outputs, outputs, strict=True):
            self._held[value, value.layout] = parts

    def _share(self, split: Split, replica: int) -> Share:
        if split.rows == self._rows and not split.is_even:
            return self._shares[replica]
        if (key := (split.rows, replica)) not in self._held:
            share = self._group.even_share(split.rows, replica)
            self._held[key] = Share(*(tf.convert_to_tensor(x, tf.int64) for x in share))
        return Share(*self._held[key])

    def _local_sizes(self, node: Node, i: int, sizes: tf.Tensor, replica: int) -> tf.Tensor:
        """Many ops have the same shapes, so each is computed once."""
        value, axis, split = node.inputs[i], node.choice.sizes[i], node.choice.split
        assert split is not None
        if value.shape == ():  # The -1 that stands for a list's unknown rank.
            return sizes
        known: Any = value.content if isinstance(value.content, list) else [None]
        if all(isinstance(x, int) for x in known):
            if axis >= len(known) or known[axis] <= 0:
                return sizes
            if node.type == "Reshape" and min(known) > 0:
                return tf.constant([*known[:axis], -1, *known[axis + 1 :]], value.dtype)
        key = value if None in known else (value.dtype, *known), axis, split.at(0, 1), replica
        if key not in self._held:
            share = self._share(split, replica)
            self._held[key] = conversions.rescaled(sizes, axis, share.total, share.length)
        return self._held[key]

    # Ops

    def _segment(self, nodes: list[Node]) -> None:
        """Emits ops that have no collective between them, under XLA where one process uses it."""
        can_compile = not self._in_xla and len(self._group.devices) == 1
        for suits_xla, group in itertools.groupby(nodes, lambda x: can_compile and _suits_xla(x)):
            run = list(group)
            if suits_xla and not _passes_lists(run):
                self._compiled(run)
            else:
                for node in run:
                    self._node(node)

    def _compiled(self, nodes: list[Node]) -> None:
        inside = {x for node in nodes for body in node.bodies for x in body.walk()}.union(nodes)
        results = [x for node in nodes for x in node.outputs if not inside.issuperset(x.users)]

        def segment() -> list[Parts]:
            with self._nested():
                for node in nodes:
                    self._node(node)
                return [self._read(value, value.layout) for value in results]

        self._in_xla = True
        try:
            with tf.control_dependencies(self._before_writes(nodes)):
                made = _under_xla(segment)
        finally:
            self._in_xla = False
        self._held.update({(x, x.layout): parts for x, parts in zip(results, made, strict=True)})

    def _node(self, node: Node) -> None:
        graph = tf.compat.v1.get_default_graph()
        controls = [op for x in node.controls for op in self._ops.get(x, ()) if op.graph is graph]
        controls += self._before_writes([node])
        inputs = self._inputs(node)
        with tf.control_dependencies(controls) if controls else contextlib.nullcontext():
            if node.type == "While":
                outputs = self._loop(node, inputs)
            elif node.bodies:
                outputs = self._branches(node, inputs[0][0])
            elif node.primitive is not None:
                (outputs,) = node.primitive.emit([Call(node, inputs)], self._group)
            elif node.type in SHAPE_OPS or node.type == "TensorListElementShape":
                outputs = self._global_sizes(node, [parts[0] for parts in inputs])
            elif node.type.endswith("Summary") and not node.outputs and self._group.comm.rank:
                outputs = []
            else:
                outputs = self._on_replicas(node, inputs)
        self._store(node, outputs)
        if node.bodies and scheduler.makes_collectives(node):
            self.last_collective = self._ops[node]
        self._written.update(node.writes)

    def _before_writes(self, nodes: Sequence[Node]) -> list[tf.Operation]:
        if all(x is OUTSIDE for node in nodes for x in node.writes):
            return []
        return [op for op in self.last_collective if op.graph is tf.compat.v1.get_default_graph()]

    def _on_replicas(self, node: Node, inputs: list[Parts]) -> list[Parts]:
        emit, choice = node.signature and node.signature.emit, node.choice
        if emit:
            inputs = self._shaped(node.inputs, choice.inputs, inputs)
        devices, results = self._group.devices if choice.is_per_replica else [""], []
        for replica, device in enumerate(devices):
            own = [parts[replica % len(parts)] for parts in inputs]
            with tf.device(device) if replica else contextlib.nullcontext():
                for i in choice.sizes:
                    own[i] = self._local_sizes(node, i, own[i], replica)
                copy = functools.partial(self._copy, node)
                share = self._share(choice.split, replica) if emit and choice.split else None
                site = Site(node, own, share, copy, self._group.planned_replicas)
                results.append(emit(site) if emit else copy(own))
        columns = zip(node.outputs, zip(*results, strict=True), strict=True)
        return [
            list(parts[:1] if isinstance(x.layout, Replicated) else parts) for x, parts in columns
        ]

    def _copy(self, node: Node, inputs: list[tf.Tensor], **flags: bool) -> list[tf.Tensor]:
        attrs = node.attrs | {name: tf.compat.v1.AttrValue(b=x) for name, x in flags.items()}
        if node.type == "OptionalGetValue" and node.choice.split:
            shape = conversions.local_shape(node.outputs[0], node.outputs[0].layout).as_proto()
            attrs["output_shapes"] = tf.compat.v1.AttrValue(list={"shape": [shape]})
        if node.in_xla and not self._in_xla and _DIFFERS_UNDER_XLA.search(node.type):
            return list(_under_xla(lambda: _tf.copy_op(node.op, inputs, attrs).outputs))
        op = _tf.copy_op(node.op, inputs, attrs)
        self._ops.setdefault(node, []).append(op)
        return list(op.outputs)

    def _global_sizes(self, node: Node, inputs: list[tf.Tensor]) -> list[Parts]:
        results = []
        for layout, sizes in zip(node.choice.inputs, self._copy(node, inputs), strict=True):
            is_list = node.inputs[0].dtype == tf.variant and node.type in SHAPE_OPS
            if isinstance(layout, Split) and node.type != "Rank" and not is_list:
                share, axis = self._share(layout, 0), 0 if node.type == "Size" else layout.axis
                sizes = conversions.rescaled(sizes, axis, share.length, share.total)
            results.append([sizes])
        return results

    # Control flow

    def _results(self, body: Graph, given: Any = ()) -> list[Parts]:
        return self._shaped(body.exit.inputs, body.exit.choice.inputs, self.run(body, given))

    def _branches(self, node: Node, selector: tf.Tensor) -> list[Parts]:
        graph = tf.compat.v1.get_default_graph()
        before = self.collectives, self.bytes
        most, written, last = [before], self._written, self.last_collective

        def branch(body: Graph) -> Any:
            (self.collectives, self.bytes), self._written = before, set(written)
            results = self._results(body)
            most.append((self.collectives, self.bytes))
            return [tf.constant(0), *results]  # TensorFlow needs some result.

        branches = [functools.partial(branch, body) for body in node.bodies]
        if node.type == "If":
            first, *results = _tf.cond(selector, *branches)
        else:
            first, *results = tf.switch_case(selector, branches)
        (self.collectives, self.bytes), self.last_collective = max(most), last
        self._ops[node] = [first.op] if first.graph is graph else []
        return results

    def _loop(self, node: Node, first: list[Parts]) -> list[Parts]:
        layouts = node.choice.inputs
        first = self._shaped(node.inputs, layouts, first)
        shapes = [
            [conversions.local_shape(variable, variable.layout)] * len(parts)
            for variable, parts in zip(node.variables, first, strict=True)
        ]

        def run(body: Graph, held: list[Parts]) -> list[Parts]:
            return self._results(body, list(zip(node.variables, held, strict=True)))

        self._written.update(node.writes)  # By an earlier iteration.
        outer, self._repeats = self._repeats, self._repeats * report.iterations(node)
        count, results = tf.while_loop(
            lambda _, held: run(node.bodies[0], held)[0][0],
            lambda i, held: [
                i + 1,
                self._shaped(node.variables, layouts, run(node.bodies[1], held)),
            ],
            [0, first],
            [tf.TensorShape([]), shapes],
            parallel_iterations=node.attr("parallel_iterations"),
        )
        self._repeats, self._ops[node] = outer, [count.op]
        return list(results)

    # Collectives

    def _count(self, collectives: int, size: int) -> None:
        if not self._group.comm.is_lone:
            self.collectives += self._repeats * collectives
            self.bytes += self._repeats * size

    def _note_collective(self, ops: Sequence[tf.Operation]) -> None:
        if not self._group.comm.is_lone:
            self.written_early |= self._written
            self.last_collective = list(dict.fromkeys(ops))

    def _transfer(
        self, kind: Kind, transfers: list[Transfer], schedule: Schedule, add: Any = None
    ) -> None:
        values = [transfer.value for transfer in transfers]
        layouts = [value.layout for value in values]
        held = self._shaped(values, layouts, map(self._read, values, layouts))
        scattered: dict[Value, Split] = {}
        if add is not None:
            whole = add([parts[0] for parts in held])
        elif kind is Kind.ALL_REDUCE:
            if len(self._group.devices) == 1 and not self._group.planned:
                scattered = {x: split for x in values if (split := _only_split_wanted(x))}
            bounds = {x: even_bounds(x.shape[0], self._group.replicas) for x in scattered}
            pairs = zip(values, held, strict=True)
            terms = [Term(parts, x.bytes, x.tag, bounds.get(x, ())) for x, parts in pairs]
            whole = self._group.all_reduce(terms)
        elif kind is Kind.BROADCAST:
            whole = self._group.broadcast([parts[0] for parts in held])
        else:
            given = zip(held, layouts, strict=True)
            arranged = [[conversions.before_gather(x, y) for x in parts] for parts, y in given]
            whole = list(map(conversions.after_gather, self._group.all_gather(arranged), layouts))
        self._count(add is None, sum(x.bytes for x in values))
        if add is None:
            self._note_collective([x.op for x in _tf.tensors_in(whole) if tf.is_symbolic_tensor(x)])
        for transfer, tensor in zip(transfers, whole, strict=True):
            value, tensor = transfer.value, conversions.shaped(tensor, transfer.value, IDENTICAL)
            if split := scattered.get(value):
                begin, length, _ = self._group.even_share(value.shape[0])
                self._held[value, split] = [tensor[begin : begin + length]]
                self._held[transfer] = None  # It is made, but its other rows are undefined.
            else:
                self._held[transfer] = [tensor]
            schedule.mark_done(transfer)

    def _primitives(self, nodes: list[Node], schedule: Schedule) -> None:
        def carry(add: Callable[[list[tf.Tensor]], list[tf.Tensor]]) -> None:
            self._transfer(Kind.ALL_REDUCE, schedule.take_transfers(Kind.ALL_REDUCE), schedule, add)

        calls = [Call(x, self._shaped(x.inputs, x.choice.inputs, self._inputs(x))) for x in nodes]
        group = dataclasses.replace(self._group, carry=carry)
        graph = tf.compat.v1.get_default_graph()
        start = len(graph.get_operations())
        # One that carries the other transfers is itself the last collective.
        before = [] if nodes[0].primitive.carries else self._before_writes(nodes)
        with tf.control_dependencies(before):
            outputs = nodes[0].primitive.emit(calls, group)
        self._note_collective([x for x in graph.get_operations()[start:] if "CrossDev" in x.type])
        self._written.update(x for node in nodes for x in node.writes)
        for node, own in zip(nodes, outputs, strict=True):
            pairs = zip(
                [*node.inputs, *node.outputs],
                [*node.choice.inputs, *node.choice.outputs],
                strict=True,
            )
            self._count(0, sum(x.bytes for x, layout in pairs if node.primitive.sends(layout)))
            self._store(node, own)
            schedule.mark_done(node)
        self._count(*nodes[0].primitive.traffic(self._group))


def _only_split_wanted(value: Value) -> Split | None:
    """Returns the even split of a partial sum's first axis, if its users need no more of it."""
    pairs = (x for user in value.users for x in zip(user.inputs, user.choice.inputs, strict=True))
    wanted = {layout for x, layout in pairs if x is value} - {value.layout}
    split = owned_rows.split_of(value.shape[0]) if value.shape else None
    return split if wanted == {split} else None


def _under_xla(make: Callable[[], Any]) -> Any:
    return tf.function(make, jit_compile=True, autograph=False).get_concrete_function()()


def _suits_xla(node: Node) -> bool:
    if not node.in_xla or node.primitive or scheduler.makes_collectives(node):
        return False
    return not any(x.primitive for body in node.bodies for x in body.walk())


def _passes_lists(nodes: list[Node]) -> bool:
    """Whether a tensor list would enter or leave these nodes, which XLA does not allow."""
    inside = {x for node in nodes for body in node.bodies for x in body.walk()}.union(nodes)
    return any(
        value.dtype == tf.variant and not inside.issuperset([value.node, *value.users])
        for node in nodes
        for value in (*node.inputs, *node.free, *node.outputs)
    )
