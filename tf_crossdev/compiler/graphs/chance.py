"""Finds out which axis of a random draw stands for the rows, by how its shape follows theirs."""

import enum
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev.compiler.graphs import effects, replay

SIZES = (3, 7)  # The numbers of rows to try.
_BARE = re.compile("Random.*|(Parameterized)?TruncatedNormal|Multinomial|Rng.*Skip|.*Sampler")
_SCALING = ("AddV2", "Cast", "Identity", "Mul", "Neg", "Reshape", "Sub")


class Reach(enum.Enum):
    COMMON = enum.auto()  # It has no axis for the rows, and is the same on all replicas.
    ROW = enum.auto()  # One entry of the axis for each row.
    ROWS = enum.auto()  # Several, side by side.
    UNKNOWN = enum.auto()


class Way(NamedTuple):
    kind: str
    reach: Reach
    axis: int = 0


class Draw(NamedTuple):
    kind: str
    shape: tf.Tensor
    result: tf.Tensor
    has_common_shape: bool  # And not just a constant one.
    has_common_bounds: bool


def sizes_of(draws: Sequence[Draw], trace: Any, arguments: Any, meetings: Any) -> list[Any]:
    """Each draw's shape for these arguments, as far as it can be known."""
    at_top = [i for i, draw in enumerate(draws) if draw.shape.graph is trace.graph]
    wanted = [replay.Wanted(draws[i].shape, lambda x: x.numpy().tolist()) for i in at_top]
    (values,) = replay.side_by_side([replay.Replay(trace, arguments, meetings, wanted)])
    known = {i: value for i, value in zip(at_top, values, strict=True) if value is not None}
    return [known.get(i, draw.result.shape) for i, draw in enumerate(draws)]


def way_of(draw: Draw, small: Any, large: Any, top: tf.Graph) -> Way:
    """From its shapes for `SIZES` rows."""
    small, large = tf.TensorShape(small), tf.TensorShape(large)
    if small.rank is None or small.rank != large.rank:
        return Way(draw.kind, Reach.UNKNOWN)
    pairs = list(zip(small.as_list(), large.as_list(), strict=True))
    axes = [i for i, (a, b) in enumerate(pairs) if a != b or a is None]
    if draw.has_common_shape or not axes:  # A loop may be one over the rows.
        return Way(draw.kind, Reach.UNKNOWN if _is_in_loop(draw.shape.graph, top) else Reach.COMMON)
    a, b = pairs[axes[0]]
    if a is None or b is None:
        reach = Reach.ROWS if len(axes) == 1 or axes[0] == 0 else Reach.UNKNOWN
    elif len(axes) > 1 or a % SIZES[0] or a * SIZES[1] != b * SIZES[0]:
        reach = Reach.UNKNOWN
    else:
        reach = Reach.ROW if a == SIZES[0] else Reach.ROWS
    if reach is Reach.ROWS and any(map(_interleaves_rows, effects.needed_for([draw.shape]))):
        reach = Reach.UNKNOWN
    return Way(draw.kind, reach, axes[0])


def picks_among_rows(draw: Draw, way: Way) -> bool:
    """As shuffling a batch does, by sorting a number for each row, or by drawing rows' indices."""
    if not draw.has_common_bounds:
        return True
    pending = [draw.result] if way.reach is Reach.ROW and draw.result.shape.rank == 1 else []
    while pending:
        for op in pending.pop().consumers():
            if op.type == "TopKV2":
                return True
            pending += [x for x in op.outputs if op.type in _SCALING and x.shape.rank == 1]
    return False


def bare_op_in(graph: tf.Graph) -> str | None:
    """The name of an op that draws from a state of its own."""
    found = (op for op in graph.get_operations() if any(map(_BARE.fullmatch, effects.kinds(op))))
    return next((op.name for op in found if op.type != "RandomGammaGrad"), None)


def _is_in_loop(graph: Any, top: tf.Graph) -> bool:
    while _tf.is_branch(graph):
        graph = graph.outer_graph
    return graph is not top


def _interleaves_rows(op: tf.Operation) -> bool:
    """Whether one row's entries may not lie side by side after it."""
    if op.type == "Reshape":  # As from [steps, rows] to [steps * rows].
        before, after = op.inputs[0].shape, op.outputs[0].shape
        has_inner_rows = before.rank and before[0] not in (None, 1) and None in before.as_list()
        return bool(has_inner_rows and after.rank and after[0] is None)
    if op.type == "Transpose" and not op.inputs[0].shape.is_fully_defined():
        return False  # A reshape after it will show.
    if op.type not in ("ConcatV2", "Pack", "Tile", "Transpose") or op.inputs[0].dtype.is_integer:
        return False
    given = op.get_attr("axis") if op.type == "Pack" else tf.get_static_value(op.inputs[-1])
    if given is None or not (rank := op.outputs[0].shape.rank):
        return True
    if op.outputs[0].shape[0] is not None and not op.outputs[0].shape.is_fully_defined():
        return False  # Such as a stack of steps, whose first axis is not the rows'.
    first = int(np.ravel(given)[0])
    return first != {"Tile": 1, "Transpose": 0}[op.type] if np.ndim(given) else first % rank == 0
