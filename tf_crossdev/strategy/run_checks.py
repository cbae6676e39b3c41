"""Checks, after a call of `strategy.run`, what its code has relied on without saying so."""

import inspect
import weakref
from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf, log
from tf_crossdev._util.tensors import rows
from tf_crossdev.comm.communicator import Communicator
from tf_crossdev.data import shares
from tf_crossdev.data.config import plain_variable
from tf_crossdev.data.datasets import EMPTY_SHARE
from tf_crossdev.data.sources import branch
from tf_crossdev.errors import MismatchError
from tf_crossdev.strategy import consistency
from tf_crossdev.strategy.replica import RunNotes

_DRIFT = (
    "Sum the gradients with all_reduce before you apply them, and set weights on all workers "
    "alike. Or write the step as for one process, under strategy.function."
)
_UNEVEN = (
    "The replicas have different numbers of rows, and a loss takes its mean where it cannot ask "
    "for the global count: under XLA, or in a nested function on several devices. Divide a sum by "
    "the global batch size, batch with drop_remainder=True, or use strategy.function."
)


class RunChecks:
    def __init__(self) -> None:
        self._notes: dict[Any, RunNotes] = {}  # By the code of the function.
        self._countdowns: dict[tuple[int, ...], Any] = {}  # By the ids of the compared variables.
        self._has_warned = False

    def before(self, comm: Communicator, arguments: Any) -> None:
        if not self._has_warned and any(map(shares.is_empty, tf.nest.flatten(arguments))):
            self._has_warned = True
            log.warning(EMPTY_SHARE.format(comm.rank))

    def after(self, comm: Communicator, function: Any, arguments: Any, new: RunNotes) -> None:
        """A `tf.function` takes notes only as it is traced, which one worker may do by itself.

        So earlier notes count too, until the same code trains other variables.
        """
        if _tf.is_compiling_or_exporting() or not _tf.executing_eagerly_outside_functions():
            return
        inner = inspect.unwrap(function)
        notes = self._notes.setdefault(getattr(inner, "__code__", type(inner)), RunNotes())
        if new.assigned and notes.assigned.keys().isdisjoint(new.assigned):
            notes.assigned = {}
        notes.assigned |= new.assigned
        notes.assumes_even_shares |= new.assumes_even_shares
        if notes.assumes_even_shares:
            _require_even_shares(comm, arguments)
        if notes.assigned and comm.size > 1:
            self._compare_when_due(comm, list(notes.assigned.values()))

    def _compare_when_due(self, comm: Communicator, variables: list[Any]) -> None:
        if (key := tuple(map(id, variables))) not in self._countdowns:
            self._countdowns[key] = plain_variable(tf.int64)
            weakref.finalize(variables[0], self._countdowns.pop, key, None)
        countdown = self._countdowns[key]

        def compare() -> Any:
            values: dict[str, tf.Tensor] = {}
            for i, variable in enumerate(variables):
                name = variable.name.removesuffix(":0")
                values[f"{name} ({i})" if name in values else name] = variable.values[0].value()
            with tf.control_dependencies(consistency.require_same_values(comm, values, _DRIFT)):
                return tf.constant(consistency.steps_per_check(variables), tf.int64)

        countdown.assign(branch(countdown <= 1, compare, lambda: countdown - 1))


def _require_even_shares(comm: Communicator, arguments: Any) -> None:
    leaves = [
        x.values if isinstance(x, _tf.PerReplica) else [x] for x in tf.nest.flatten(arguments)
    ]
    counts = [list(map(rows.count_rows, parts)) for parts in leaves if rows.has_rows(parts[0])]
    if not counts:
        return
    own = [tf.stack([tf.cast(count, tf.int64) for count in parts]) for parts in counts]
    gathered = comm.all_gather(own, label="counting the replicas' rows").tensors
    are_even = tf.reduce_all([tf.reduce_min(x) == tf.reduce_max(x) for x in gathered])
    if not tf.executing_eagerly():
        tf.Assert(are_even, [f"MismatchError: {_UNEVEN}"])
    elif not are_even:
        raise MismatchError(_UNEVEN)
