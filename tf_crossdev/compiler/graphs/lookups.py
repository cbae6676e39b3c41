"""Tells what the rows of a table's sparse gradient stand for.

Optimizers such as Adam square each row by itself. So the replicas' rows must be combined into
just the rows that one process would have had.
"""

import enum
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tf_crossdev.compiler.graphs import effects
from tf_crossdev.compiler.graphs.provenance import Provenance


class Lookup(enum.Enum):
    BY_EXAMPLE = enum.auto()  # A row for each id of each example: the replicas' rows are joined.
    SHARED = enum.auto()  # The same ids everywhere, such as positions: they are added in order.
    DISTINCT = enum.auto()  # A row for each distinct id, as for sparse input: added by index.
    MIXED = enum.auto()  # The table is looked up in several of these ways.


def lookups_in(graph: tf.Graph, provenance: Provenance) -> Iterator[tuple[Any, Lookup]]:
    """The distributed variables that are looked up by row, and how."""
    distinct = [op.outputs[0] for op in graph.get_operations() if op.type.startswith("Unique")]
    but_for_unique = provenance.supposing(distinct)

    def kind_of(ids: tf.Tensor) -> Lookup:
        if provenance.is_common(ids):
            return Lookup.SHARED
        return Lookup.DISTINCT if but_for_unique.is_common(ids) else Lookup.BY_EXAMPLE

    for key, variable in effects.variables_in(graph).items():
        uses = list(_uses(key.deref()))
        kinds = [kind_of(op.inputs[1]) for op in uses if op.type in ("ResourceGather", "GatherV2")]
        if len(set(kinds)) == 1 and kinds.count(Lookup.DISTINCT) <= 1:
            yield variable, kinds[0]
        elif kinds and len(kinds) == len(uses):  # Any other use makes the gradient dense.
            yield variable, Lookup.MIXED


def _uses(table: tf.Tensor) -> Iterator[tf.Operation]:
    for op in table.consumers():
        if op.type in ("ReadVariableOp", "Identity", "Cast"):
            yield from _uses(op.outputs[0])
        elif op.outputs and op.type not in ("Shape", "VariableShape", "ZerosLike"):
            yield op
