"""The compiler's entry point: runs its passes on a step that was traced as one process."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.tensors.rows import Share
from tf_crossdev.comm.communicator import Communicator
from tf_crossdev.compiler import (
    broadcasts,
    conversions,
    decompositions,
    dims,
    effects,
    fingerprint,
    random_state,
    report,
    row_loops,
    shapes,
)
from tf_crossdev.compiler import graph as graphs
from tf_crossdev.compiler.collectives import Collectives, Parts
from tf_crossdev.compiler.emitter import Emitter
from tf_crossdev.compiler.graph import OUTSIDE, Graph
from tf_crossdev.compiler.importer import Importer
from tf_crossdev.compiler.layouts import PARTIAL_SUM, REPLICATED, Split
from tf_crossdev.compiler.planner import Planner
from tf_crossdev.compiler.random_state import RandomState
from tf_crossdev.compiler.update import primitive as update
from tf_crossdev.errors import CrossDevError

_REPORTS_DIFFER = "some workers print or write summaries in the step, and others do not"


class TracedStep(NamedTuple):
    """A step as one process has traced it, on the global batch."""

    trace: Any  # A concrete function.
    in_xla: bool
    random_state: RandomState

    def has_random_ops(self) -> bool:
        """Whether it draws with stateful ops."""
        kinds = (kind for op in self.trace.graph.get_operations() for kind in effects.kinds(op))
        return any(kind.startswith(("Random", "TruncatedNormal", "Multinomial")) for kind in kinds)


class Program:
    """A step with a layout for each of its tensors. `emit` turns it into ops."""

    def __init__(
        self,
        traced: TracedStep,
        group: Collectives,
        prologue: Callable[[], None] = lambda: None,
        is_checked: Callable[[Any], bool] = lambda _: False,
    ) -> None:
        """Imports the trace. `agree`, `plan` and `emit` follow.

        The ops that `prologue` makes come before the step's own. For `is_checked`, see
        `fingerprint`.
        """
        self._group, state = group, traced.random_state
        if traced.trace.graph.deferred_internal_captures:
            raise CrossDevError("A step that captures Python values by reference is not supported.")
        state.begin_import()
        importer = Importer(
            lambda op: state.replacement_for(op) or decompositions.replacement_for(op)
        )
        importer.code(prologue)
        self._parameters, self._graph = importer.trace(traced.trace, traced.in_xla)
        graphs.finish(self._graph)
        self._random_state, counters = state, {id(x.handle) for x in state.variables()}
        self._fingerprint = None
        if not group.comm.is_lone:
            self._fingerprint = fingerprint.Fingerprint(
                self._graph, lambda x: id(x) in counters or is_checked(x)
            )

    def agree(self, comm: Communicator) -> bool:
        """Compares it with the other workers', and takes the chief's seeds. All call it together.

        Returns whether the steps are the same even in their ops that only report.
        """
        is_same = self._fingerprint is None or self._fingerprint.compare(comm, self._group.label)
        self._random_state.take_chiefs_seeds(comm, self._graph)
        return is_same

    def plan(
        self, rows: int | None, examples: Sequence[tuple[Sequence[int], bool]], is_same: bool
    ) -> None:
        """`rows` is the size of one global batch, or None if nothing is to be divided.

        `examples` give each parameter's shape in that batch, and whether its first axis holds the
        rows. `is_same` is the result of `agree`.
        """
        group, comm = self._group, self._group.comm
        self.updated = update.prepare(self._graph, comm if is_same else None, group.is_one_host)
        self.reason = "" if is_same else _REPORTS_DIFFER
        self._rows = self._infer_shapes(rows if is_same else None, examples)
        self.is_split = [value.layout is not REPLICATED for value in self._parameters]
        self._planner = Planner(
            self._rows,
            group.planned_replicas,
            is_lone=comm.is_lone,
            owns_rows=group.is_one_host or not comm.is_elastic,  # Such a trace has them anyway.
        )
        self._planner.plan(self._graph, self._parameters)
        _move_tags_to_sums(self._graph)

    def _infer_shapes(self, count: int | None, examples: Sequence[Any]) -> dims.Dim | None:
        """Returns the symbolic size of the global batch, if anything is split."""
        pairs = list(zip(self._parameters, examples, strict=True))
        firsts = [(x.static_shape or [None])[0] for x, (_, has_rows) in pairs if has_rows]
        rows: Any = count
        if count is not None and set(firsts) == {None}:
            rows = dims.new_symbol(count, is_batch_size=True)
        found = []
        for value, (example, has_rows) in pairs:
            sizes = zip(value.static_shape or [None] * len(example), example, strict=True)
            found.append([dims.new_symbol(n) if size is None else size for size, n in sizes])
            if has_rows and rows is not None:
                found[-1][0], value.layout = rows, Split(0, rows)
        shapes.infer(self._graph, self._parameters, found)
        has_changed = broadcasts.remove_from(self._graph)
        if (rows is not None and row_loops.replace_in(self._graph)) or has_changed:
            shapes.infer(self._graph, self._parameters, found)
        return rows

    @property
    def written(self) -> list[tf.Tensor]:
        """The handles of the resources that the step may change, other than by a report."""
        nodes = (x for x in self._graph.walk() if not (x.bodies or fingerprint.only_reports(x)))
        return _handles(dict.fromkeys(x for node in nodes for x in node.writes))

    @property
    def is_atomic(self) -> bool:
        """Whether none of its primitives can fail with some of its writes made."""
        return all(x.primitive.is_atomic for x in self._graph.walk() if x.primitive and x.writes)

    @property
    def stateful_kernel(self) -> str:
        """The type of an op that keeps a state where nobody can read or set it, if there is one."""
        return next((x.type for x in self._graph.walk() if random_state.is_seeded(x)), "")

    def emit(
        self, group: Collectives, arguments: Sequence[Parts], shares: Sequence[Share]
    ) -> list[tf.Tensor]:
        """Adds this worker's ops to the function that is being traced, and returns the results."""
        emitter = Emitter(group, self._rows, shares)
        given = [
            (value, [conversions.shaped(x, value, value.layout) for x in parts])
            for value, parts in zip(self._parameters, arguments, strict=True)
        ]
        with tf.device(group.devices[0]), _tf.stop_recording():
            results = emitter.run(self._graph, given)
        self.explanation = report.explain(
            self._graph, self._planner, emitter.collectives, emitter.bytes
        )
        self.written_early = _handles(emitter.written_early)  # A collective may fail afterwards.
        self.last_collective = emitter.last_collective
        return [tensor for (tensor,) in results]


def _handles(resources: Iterable[Any]) -> list[tf.Tensor]:
    return [x.captured for x in resources if x is not OUTSIDE and x.captured is not None]


def _move_tags_to_sums(graph: Graph) -> None:
    """A gradient may have been clipped or unscaled between its all-reduce and the optimizer."""
    for tagged in [x for node in graph.walk() for x in node.outputs if x.tag is not None]:
        pending, seen = [tagged], {tagged}
        for value in pending:
            if value.layout == PARTIAL_SUM:
                value.tag = value.tag or tagged.tag
                break
            sources = value.node.inputs if value.node else []
            pending += [x for x in sources if x.shape == tagged.shape and x not in seen]
            seen.update(sources)
