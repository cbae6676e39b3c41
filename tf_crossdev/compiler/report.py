"""Says how a step was divided: what `strategy.explain` returns."""

import dataclasses
import os
from collections.abc import Iterator
from typing import NamedTuple

from tf_crossdev.compiler import dims, owned_rows
from tf_crossdev.compiler.graph import SHAPE_OPS, Graph, Node
from tf_crossdev.compiler.layouts import Split
from tf_crossdev.compiler.planner import Planner

WELL_DIVIDED = 0.9

_FREE_OPS = {*SHAPE_OPS, "Const", "ExpandDims", "Identity", "Reshape", "Squeeze", "StopGradient"}
_LIBRARIES = tuple(
    f"{os.sep}{name}{os.sep}" for name in ("tensorflow", "keras/src", "tf_keras", "tf_crossdev")
)


class Gather(NamedTuple):
    """An op that needed all rows of the batch."""

    op: str  # Its type.
    name: str  # Its name in the trace, which shows its layer.
    line: str  # The innermost line of the user's code that made it, as "file:number"; or "".
    share: float  # Of the step's arithmetic, what every worker repeats because of it.

    def __str__(self) -> str:
        return f"{self.op} {self.name!r}" + (f" at {self.line}" if self.line else "")


@dataclasses.dataclass(frozen=True)
class Explanation:
    """How a step was divided. The figures are estimates from its graph, for one batch's sizes.

    Attributes:
      divided: The share of the step's arithmetic that is divided among the replicas, from 0 to 1.
        The optimizer's update is not counted.
      collectives: How many collectives the step makes.
      bytes: The size of the tensors that those sum, gather or broadcast.
      gathers: The ops that needed all rows of the batch, the costliest first.
      reason: Why nothing is divided, if it is not for an op.
    """

    divided: float
    collectives: int
    bytes: int
    gathers: tuple[Gather, ...] = ()
    reason: str = ""

    def __str__(self) -> str:
        lines = [
            f"{self.divided:.0%} of the step's arithmetic is divided among the replicas.",
            f"It makes {self.collectives} collective{'s' * (self.collectives != 1)}, "
            f"of {self.bytes:,} bytes in all.",
        ]
        if self.reason:
            lines.append(f"Every worker computes the whole batch, because {self.reason}.")
        if self.gathers:
            lines.append("These ops need all rows, and make every worker repeat this much:")
        lines += [f"  {gather.share:4.0%}  {gather}" for gather in self.gathers[:10]]
        if self.gathers[10:]:
            lines.append(f"  and {len(self.gathers) - 10} more")
        return "\n".join(lines)

    __repr__ = __str__

    def notice(self) -> str | None:
        """Returns what the user should be told, if too little is divided."""
        if self.divided >= WELL_DIVIDED or not (self.reason or self.gathers):
            return None
        why = self.reason or f"the op {self.gathers[0]} needs all rows of the batch"
        return (
            f"only {self.divided:.0%} of the step's arithmetic is divided, because {why}. The "
            "result is that of one process, but more workers gain little. strategy.explain and "
            "tf-crossdev verify say more."
        )


def explain(graph: Graph, planner: Planner, collectives: float, size: float) -> Explanation:
    provenance = planner.provenance
    divided = total = 0.0
    repeated: dict[Node, float] = {}
    for node, repeats in _with_repeats(graph, 1):
        if _is_of_update(node):
            continue
        gatherer, work = provenance[node].gatherer, repeats * _work(node)
        pairs = zip(node.inputs, node.choice.inputs, strict=True)
        gathers_rows = any(
            isinstance(x.layout, Split) and x.layout != wanted for x, wanted in pairs
        )
        if gathers_rows and node.choice is not planner.factored.get(node):
            repeated.setdefault(node, 0)
        if node.choice.split is not None:
            divided, total = divided + work, total + work
        elif gatherer is not None:
            repeated[gatherer], total = repeated.get(gatherer, 0) + work, total + work
        elif node.signature is not None and node.signature.products and provenance[node].of_batch:
            total += work
    gathers = [
        _gather(node, work / (total or 1))
        for node, work in repeated.items()
        if node.type != "Return" and (node.primitive is None or node.primitive.work)
    ]
    gathers.sort(key=lambda gather: -gather.share)
    share = divided / total if total else 1.0
    return Explanation(share, round(collectives), round(size), tuple(gathers))


def _is_of_update(node: Node) -> bool:
    """The rows of a sparse gradient are joined for the update, which would gather them anyway."""
    if node.origin is not None and owned_rows.SCOPE in node.origin.name:
        return True
    is_join = node.type in ("ConcatV2", "EnsureShape", "Identity")
    return is_join and all(map(_is_of_update, node.outputs[0].users))


def total_work(graph: Graph) -> float:
    """Estimates the arithmetic of a graph."""
    return sum(repeats * _work(node) for node, repeats in _with_repeats(graph, 1))


def iterations(loop: Node) -> int:
    """Estimates how often a loop's body runs."""
    bounds = [x.inputs[1].content for x in loop.bodies[0].nodes if x.type == "Less"]
    known = [dims.estimate([x]) for x in bounds if isinstance(x, dims.Dim)]
    return max(1, min(known, default=dims.TYPICAL_SIZE))


def _with_repeats(graph: Graph, repeats: float) -> Iterator[tuple[Node, float]]:
    for node in graph.nodes:
        yield node, repeats
        for body in node.bodies:
            yield from _with_repeats(body, repeats * (iterations(node) if node.variables else 1))


def _work(node: Node) -> float:
    if node.signature is not None and node.signature.products:
        return 2 * node.signature.products()
    if node.primitive is not None:
        return float(node.primitive.work)
    if node.bodies or node.type in _FREE_OPS or node.type == "Return":
        return 0
    is_reduction = node.signature is not None and node.signature.reduced
    values = node.inputs[:1] if is_reduction else node.outputs
    return sum(dims.estimate(value.shape) for value in values)


def _gather(node: Node, share: float) -> Gather:
    if node.origin is None:
        return Gather("Input", "that is ragged, sparse, or has other rows", "", share)
    frames = [x for x in node.origin.traceback or () if not x.filename.startswith("<frozen")]
    # Frames outside of the trace lead to `fit`, which would not tell the user anything.
    start = max((i for i, x in enumerate(frames) if x.name == "traced_step"), default=0)
    own = [x for x in frames[start:] if not any(name in x.filename for name in _LIBRARIES)]
    line = f"{own[-1].filename}:{own[-1].lineno}" if own else ""
    return Gather(node.origin.type, node.origin.name, line, share)
