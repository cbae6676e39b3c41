"""Makes distributed variables look like one process's during a step that is written for one.

Such a step reads and writes only each worker's first copy. A sync-on-read variable, such as a
metric's total, is summed into that before the step; afterwards only the first replica keeps it,
unless the strategy `keeps_totals` everywhere.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev.compiler import primitives
from tf_crossdev.compiler.collectives import Collectives, Parts
from tf_crossdev.compiler.graph import Node
from tf_crossdev.compiler.layouts import PARTIAL_SUM, Choice
from tf_crossdev.compiler.primitives import Call, Primitive
from tf_crossdev.compiler.update import sharded_slots
from tf_crossdev.strategy.variables import Aggregation, SyncOnReadVariable, distributed_or_plain


def used_by(trace: Any) -> list[Any]:
    """Returns the distributed variables that a concrete function captures."""
    owners = (_tf.owner_of(x) for x in trace.captured_inputs)
    return list({id(x): x for x in owners if x is not None}.values())


def plain_ones(trace: Any) -> list[Any]:
    """Returns the other variables that it captures, in the order of their first use."""
    plain = (x for x in trace.variables if not isinstance(x, _tf.DistributedVariable))
    plain = (x for x in plain if not sharded_slots.slot_of(x))  # Its handle would fetch it.
    by_handle = {id(x.handle): x for x in plain if _tf.owner_of(x.handle) is None}
    return [by_handle[id(x)] for x in trace.captured_inputs if id(x) in by_handle]


def in_order(watcher: Any) -> list[Any]:
    """Returns the trainable variables that eager code has used, in the order of their creation."""
    found = map(distributed_or_plain, watcher.watched_variables())
    return list({id(x): x for x in found if not isinstance(x, SyncOnReadVariable)}.values())


class _ReadCopies(Primitive):
    """Gives a sync-on-read variable's value, as a partial sum."""

    def __init__(self, variable: SyncOnReadVariable) -> None:
        self._variable, self.reads = variable, [variable.values[0].handle]

    def choose(self, node: Node) -> Choice:
        return Choice([], [PARTIAL_SUM])

    def emit(self, calls: Sequence[Call], group: Collectives) -> list[list[Parts]]:
        parts, how = [x.read_value() for x in self._variable.values], self._variable.aggregation
        if how == Aggregation.MEAN and self._variable.dtype.is_floating:
            parts = [x / group.replicas for x in parts]
        elif how != Aggregation.SUM:
            parts = [tf.zeros_like(x) if group.position(i) else x for i, x in enumerate(parts)]
        return [[parts]]


def _has_copies_to_sum(variable: Any, group: Collectives) -> bool:
    is_number = variable.dtype.is_floating or variable.dtype.is_integer
    return _is_divided(variable) and is_number and not group.is_single


def sum_copies(variables: Sequence[Any], group: Collectives) -> None:
    """Adds to the trace the ops that come before the step."""
    for variable in (x for x in variables if _has_copies_to_sum(x, group)):
        (total,) = primitives.call(_ReadCopies(variable), [], [variable])
        variable.values[0].assign(total, read_value=False)


def spread(variables: Sequence[Any], written: Sequence[tf.Tensor], group: Collectives) -> None:
    """Adds the ops that come after the step. `written` are the handles that it has changed."""
    changed = {id(_tf.owner_of(handle)) for handle in written}
    for variable in (x for x in variables if id(x) in changed):
        first, is_sum = variable.values[0], _is_sum(variable)
        for i, copy in enumerate(variable.values):
            if i or (is_sum and group.position(i)):
                with tf.device(copy.device):
                    value = tf.zeros(copy.shape, copy.dtype) if is_sum else first.read_value()
                    copy.assign(value, read_value=False)


def _is_divided(variable: Any) -> bool:
    return isinstance(variable, SyncOnReadVariable) and not variable.is_whole


def _is_sum(variable: Any) -> bool:
    return _is_divided(variable) and variable.aggregation == Aggregation.SUM


@contextlib.contextmanager
def counted_once(strategy: Any) -> Iterator[None]:
    """Encloses an eager step that every worker computes whole. Only worker 0's counts stay.

    It looks at all sync-on-read variables, since a `tf.function` may change one unseen.
    """
    variables = strategy.extended.sync_on_read_variables
    before = {key: (x, x.values[0].read_value()) for key, x in variables.items()}
    try:
        yield
    finally:
        for key, variable in variables.items():
            first, *others = variable.values
            value = before[key][1] if key in before else tf.zeros_like(first)
            if not _is_sum(variable):
                for copy in others if tf.reduce_any(first.read_value() != value) else ():
                    copy.assign(first)
            elif strategy.extended.comm.rank:
                first.assign(value)
