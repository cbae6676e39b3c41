"""Chooses a layout for every value of a step, and for every op the layouts that it runs in.

Any choice gives the same result, since the emitter converts between layouts wherever an op wants
another than its input has. The planner only tries to make that cheap.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_crossdev.compiler import dims, owned_rows, random_state
from tf_crossdev.compiler.graph import OUTSIDE, SHAPE_OPS, Graph, Node, Value
from tf_crossdev.compiler.layouts import (
    IDENTICAL,
    PARTIAL_SUM,
    REPLICATED,
    UNSYNCED,
    Choice,
    Layout,
    Replicated,
    Split,
)
from tf_crossdev.compiler.tensor_lists import Families

_PYTHON_OPS = ("EagerPyFunc", "PyFunc", "PyFuncStateless")
_REPEATABLE_OPS = ("RngReadAndSkip",)  # Stateful, with results that follow from the state.


@dataclasses.dataclass(frozen=True)
class Provenance:
    """What lies behind a value."""

    depth: int = 0  # Collectives that depend on each other.
    of_batch: bool = False  # It depends on the batch, or on a random draw.
    # The op that needed whole inputs, if every worker has since computed on all rows.
    gatherer: Node | None = None
    may_differ: bool = False  # Its last bits may depend on a worker's processor.

    def __or__(self, other: "Provenance") -> "Provenance":
        return Provenance(
            max(self.depth, other.depth),
            self.of_batch or other.of_batch,
            self.gatherer or other.gatherer,
            self.may_differ or other.may_differ,
        )


_NONE = Provenance()


def needs_collective(held: Layout, wanted: Layout) -> bool:
    return held != wanted and (held is not REPLICATED or wanted is IDENTICAL)


class Planner:
    def __init__(
        self, rows: dims.Dim | None, replicas: int, *, is_lone: bool, owns_rows: bool
    ) -> None:
        """`rows` is the size of the global batch, or None if nothing is to be split.

        Unless a worker `owns_rows`, the markers of `owned_rows` count for nothing.
        """
        self._rows, self._replicas = rows, replicas
        self._is_lone, self._owns_rows = is_lone, owns_rows
        self.provenance: dict[Value | Node, Provenance] = {}
        self._latest: dict[dims.Dim, Split] = {}  # How an axis of each length was split last.

    def plan(self, graph: Graph, parameters: Sequence[Value]) -> None:
        """The parameters come with their layouts. The results will be replicated."""
        self._families = Families(graph)
        self.factored = (
            owned_rows.factored_choices(graph, self._replicas) if self._owns_rows else {}
        )
        for value in parameters:
            is_whole = value.layout is REPLICATED and value.shape != ()
            self.provenance[value] = Provenance(
                0, True, Node("Input", [value]) if is_whole else None
            )
        self._families.have_changed = True
        while self._families.have_changed:
            self._families.have_changed = False
            self._forward(graph)
        self._settle(graph.exit, Choice([REPLICATED] * len(graph.exit.inputs), ()))
        self._push_splits_up(graph, {})

    def _forward(self, graph: Graph) -> None:
        for node in graph.nodes[:-1]:
            if node.type == "While":
                self._loop(node)
            elif node.bodies:
                self._branches(node)
            else:
                self._settle(node, self._choose(node))

    def _choose(self, node: Node) -> Choice:
        choice = None
        if node.primitive is not None:
            choice = node.primitive.choose(node)
        elif node.type in SHAPE_OPS:
            held = [REPLICATED if x.layout is UNSYNCED else x.layout for x in node.inputs]
            return Choice(held, [REPLICATED] * len(node.outputs))
        elif any(x.dtype == tf.variant for x in (*node.inputs, *node.outputs)):
            choice = self._families.choose(node)
        elif node.type == owned_rows.MARKER and self._rows is not None:
            choice = owned_rows.marker_choice(node, self._replicas) if self._owns_rows else None
        elif node.signature is not None and self._rows is not None:
            choice = self._following_inputs(node) or self._splitting_again(node)
            choice = choice or self._staying_partial(node)
        if choice is None:
            outputs = [
                UNSYNCED if self._is_unrepeatable(node, x) else REPLICATED for x in node.outputs
            ]
            choice = Choice([REPLICATED] * len(node.inputs), outputs)
        if node.writes and node.writes != [OUTSIDE]:
            choice.inputs = list(map(self._identical, node.inputs, choice.inputs))
        return choice

    def _is_unrepeatable(self, node: Node, output: Value) -> bool:
        if self._is_lone or output.dtype in (tf.resource, tf.variant):
            return False
        is_repeatable = node.type in _REPEATABLE_OPS or random_state.is_seeded(node)
        draws = "deterministic" in node.attrs and not node.attr("deterministic")  # A pooling.
        return node.type in _PYTHON_OPS or draws or (node.must_run and not is_repeatable)

    def _identical(self, value: Value, wanted: Layout) -> Layout:
        """For what reaches a variable or decides a branch."""
        is_plain = value.layout is REPLICATED and value.dtype not in (tf.resource, tf.variant)
        may_differ = not self._is_lone and self.provenance.get(value, _NONE).may_differ
        return IDENTICAL if wanted is REPLICATED and is_plain and may_differ else wanted

    def _following_inputs(self, node: Node) -> Choice | None:
        """Keeps as much of the inputs split as it can."""
        options = [
            node.signature.choice(node, value.layout, i, False)
            for i, value in enumerate(node.inputs)
            if isinstance(value.layout, Split)
        ]
        best = min(filter(None, options), key=lambda x: _moved(node, x), default=None)
        if best and best.outputs == [PARTIAL_SUM] and (factored := self.factored.get(node)):
            is_less = _moved(node, factored) < _moved(node, best) + node.outputs[0].bytes
            return factored if is_less else best
        return best

    def _splitting_again(self, node: Node) -> Choice | None:
        """Divides a costly op whose inputs are whole, as after mixing the batch's examples."""
        if node.signature.products is None and node.type != "MeanOverShare":
            return None
        sources = [
            (i, x) for i, x in enumerate(node.inputs) if self.provenance.get(x, _NONE).of_batch
        ]
        options = (
            node.signature.choice(node, split, i, False)
            for i, value in sources
            for split in self._possible_splits(value)
        )
        return next(filter(None, options), None)

    def _possible_splits(self, value: Value) -> Iterator[Split]:
        assert self._rows is not None
        was_split = self.provenance[value].gatherer or isinstance(value.layout, Split)
        for axis, length in enumerate((value.shape or ())[:2]):
            if dims.is_multiple(length, self._rows):
                yield self._latest.get(length, Split(0, self._rows)).at(axis)
            elif not axis and was_split and isinstance(length, int) and length >= self._replicas:
                yield Split(0, length)

    def _staying_partial(self, node: Node) -> Choice | None:
        """Puts an all-reduce off, where that adds no collective and makes none larger."""
        for group in node.signature.linear:
            partial = [node.inputs[i] for i in group if node.inputs[i].layout == PARTIAL_SUM]
            if not partial or any(isinstance(node.inputs[i].layout, Split) for i in group):
                continue
            wanted = [PARTIAL_SUM if i in group else REPLICATED for i in range(len(node.inputs))]
            choice = Choice(wanted, [PARTIAL_SUM] * len(node.outputs))
            is_only_user = all(x.is_summed_by(node) for x in partial)
            waits = self._behind(node, choice).depth > max(
                self.provenance[x].depth for x in partial
            )
            grows = sum(dims.estimate(x.shape) for x in node.outputs) > sum(
                dims.estimate(x.shape) for x in partial
            )
            # Slices of one weight, as for a recurrent layer's gates, are padded and then added.
            if is_only_user and not waits and (not grows or node.type == "StridedSliceGrad"):
                return choice
        return None

    def _behind(self, node: Node, choice: Choice) -> Provenance:
        found = Provenance(max((self.provenance[x].depth for x in node.after), default=0))
        for value, wanted in zip(node.inputs, choice.inputs, strict=True):
            if (own := self.provenance.get(value, _NONE)) is _NONE:
                continue
            if needs_collective(value.layout, wanted):
                is_gathered = isinstance(value.layout, Split) and isinstance(wanted, Replicated)
                own = Provenance(own.depth + 1, own.of_batch, node if is_gathered else None)
            found |= own
        return found

    def _settle(self, node: Node, choice: Choice, inside: Provenance = _NONE) -> None:
        behind = self._behind(node, choice) | inside
        if node.type in SHAPE_OPS:
            behind = Provenance(behind.depth)
        elif choice.is_per_replica and not node.bodies:
            behind = Provenance(behind.depth, True)
        elif node.type.startswith("StatelessRandom") and node.outputs[0].dtype.is_floating:
            behind |= Provenance(of_batch=True)
        elif behind.gatherer and _depends_on_processor(node):
            behind |= Provenance(may_differ=True)
        node.choice, self.provenance[node] = choice, behind
        for value, layout in zip(node.outputs, choice.outputs, strict=True):
            value.layout, self.provenance[value] = layout, behind
            if isinstance(layout, Split) and value.dtype != tf.variant:
                self._latest[value.shape[layout.axis]] = layout

    def _branches(self, node: Node) -> None:
        for body in node.bodies:
            self._forward(body)
        columns = zip(node.outputs, *(body.exit.inputs for body in node.bodies), strict=True)
        layouts = [self._shared_layout(output, results) for output, *results in columns]
        inside = _NONE
        for body in node.bodies:
            self._settle(body.exit, Choice(layouts, ()))
            inside |= self.provenance[body.exit]
        self._settle(node, Choice([self._identical(node.inputs[0], REPLICATED)], layouts), inside)
        self._narrow_provenances(node, [body.exit for body in node.bodies])

    def _narrow_provenances(self, node: Node, sources: list[Node]) -> None:
        """Each output of a loop or a branch depends on its own results only."""
        for i, output in enumerate(node.outputs):
            found = Provenance(self.provenance[node].depth, self.provenance[node].of_batch)
            for source in sources:
                if source.inputs[i].layout is output.layout is REPLICATED:
                    found |= self.provenance.get(source.inputs[i], _NONE)
            self.provenance[output] = found

    def _shared_layout(self, joined: Value, options: Sequence[Value]) -> Layout:
        """Returns a layout for a value that may come from any of `options`."""
        if joined.dtype == tf.variant:
            return self._families.layout_of(joined)
        for value in options:
            if isinstance(split := value.layout, Split):
                fits = all(split.fits(x.shape) for x in (joined, *options))
                return split if fits else REPLICATED
        is_partial = any(value.layout == PARTIAL_SUM for value in options)
        return PARTIAL_SUM if is_partial else REPLICATED

    def _loop(self, node: Node) -> None:
        """A variable leaves the replicated layout at most once, so this ends."""
        condition, body = node.bodies
        for variable, first in zip(node.variables, node.inputs, strict=True):
            is_partial = first.layout == PARTIAL_SUM
            variable.layout = REPLICATED if is_partial else self._shared_layout(variable, [first])
            own = self.provenance.get(first, _NONE)
            self.provenance[variable] = (
                own if first.layout is REPLICATED else Provenance(own.depth, True)
            )
        before: Any = None
        while before != (now := [self._loop_state(x) for x in node.variables]):
            before = now
            self._forward(body)
            for variable, first, last in zip(
                node.variables, node.inputs, body.exit.inputs, strict=True
            ):
                if variable.layout is REPLICATED:
                    variable.layout = self._shared_layout(variable, [last, first])
                if variable.layout is last.layout is REPLICATED:
                    own = self.provenance.get(last, _NONE)
                    self.provenance[variable] |= dataclasses.replace(own, depth=0)
        layouts = [variable.layout for variable in node.variables]
        self._forward(condition)
        self._settle(body.exit, Choice(layouts, ()))
        self._settle(
            condition.exit, Choice([self._identical(condition.exit.inputs[0], REPLICATED)], ())
        )
        self._settle(node, Choice(layouts, layouts), self.provenance[body.exit])
        self._narrow_provenances(node, [node, body.exit])

    def _loop_state(self, variable: Value) -> Any:
        return (
            variable.layout,
            self.provenance[variable].may_differ,
            self.provenance[variable].of_batch,
        )

    def _push_splits_up(self, graph: Graph, wanted: dict[Value, set[Layout]]) -> None:
        """Splits an op whose results are only ever sliced, such as a fill or a dropout's mask."""
        for node in reversed(graph.nodes):
            for body in node.bodies:
                self._push_splits_up(body, wanted)
            if node.signature is not None and not node.choice.is_per_replica:
                self._split_for_users(node, [wanted.get(x, set()) for x in node.outputs])
            if node.type in SHAPE_OPS:
                continue
            for value, layout in zip(node.inputs, node.choice.inputs, strict=True):
                wanted.setdefault(value, set()).add(layout)

    def _split_for_users(self, node: Node, wanted: list[set[Layout]]) -> None:
        index = next((i for i, layouts in enumerate(wanted) if layouts), None)
        if index is None or not isinstance(split := next(iter(wanted[index])), Split):
            return
        choice = node.signature.choice(node, split, index, True)
        if choice and all(x <= {y} for x, y in zip(wanted, choice.outputs, strict=True)):
            node.choice = choice
            for value, layout in zip(node.outputs, choice.outputs, strict=True):
                value.layout = layout
                for user in (x for x in value.users if x.type in SHAPE_OPS):
                    user.choice.inputs = [
                        layout if x is value else old
                        for x, old in zip(user.inputs, user.choice.inputs, strict=True)
                    ]


def _moved(node: Node, choice: Choice) -> int:
    """Returns the bytes of the inputs that need a collective."""
    pairs = zip(node.inputs, choice.inputs, strict=True)
    return sum(x.bytes for x, wanted in pairs if needs_collective(x.layout, wanted))


def _depends_on_processor(node: Node) -> bool:
    """Whether it may sum floats in an order that a processor or a count of threads decides."""
    if node.bodies or not any(x.dtype.is_floating for x in node.outputs):
        return False
    return node.signature is None or bool(node.signature.reduced or node.signature.products)
