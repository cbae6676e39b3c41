"""Compares the workers' variables by checksum, and copies the chief's values to all."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_crossdev._util.tensors import checksums
from tf_crossdev.comm import any_tensor
from tf_crossdev.comm.communicator import Communicator
from tf_crossdev.compiler.fingerprint import different_models
from tf_crossdev.compiler.update import sharded_slots, shared_variables
from tf_crossdev.errors import MismatchError
from tf_crossdev.strategy.variables import copies_of

_WEIGHTS_PER_STEP = 1 << 20  # Compared on average, so that a large table does not slow each step.
_ADVICE = (
    "Look for code that sets them on some workers only, or from what differs by worker: the rank, "
    "a replica's rows, unseeded random numbers."
)


class NamedVariable(NamedTuple):
    name: str
    variable: Any  # Mirrored, or plain.


def named(variable: Any) -> NamedVariable:
    return NamedVariable(variable.name.removesuffix(":0"), variable)


def _checksums(comm: Communicator, variables: Iterable[Any]) -> list[list[int]]:
    """Returns checksums by variable and device. What the workers hold only once gets 0."""

    def of_copy(copy: Any) -> int:
        is_shared = comm.is_one_host and shared_variables.equals_its_region(copy, comm.host)
        is_hollow = (slot := sharded_slots.slot_of(copy)) and slot.is_hollow
        return 0 if is_shared or is_hollow else checksums.of_tensor(copy.value())

    return [[of_copy(copy) for copy in copies_of(variable)] for variable in variables]


def _is_sharded(variable: Any) -> bool:
    """Only some workers may have filled it, so the next step that shards it compares it."""
    slot = sharded_slots.slot_of(variable)
    return slot is not None and slot.is_sharded


class VariableCheck:
    """Compares the workers' variables, through two `numbers` that the caller all-reduces."""

    def __init__(self, comm: Communicator, variables: Sequence[NamedVariable]) -> None:
        self._comm = comm
        variables = [x for x in variables if not _is_sharded(x.variable)]
        self._names = [name for name, _ in variables]
        self._checksums = _checksums(comm, (variable for _, variable in variables))
        devices_differ = any(len(set(own)) > 1 for own in self._checksums)
        # 48 bits, so that the sum over all workers fits.
        self.numbers = (
            checksums.of_array([own[0] for own in self._checksums]) >> 16,
            int(devices_differ),
        )

    def raise_if_different(self, sums: Sequence[int], when: str) -> None:
        """Raises a `MismatchError` that starts with `when`, if the sums show a difference."""
        if tuple(sums) == (self._comm.size * self.numbers[0], 0):
            return
        by_worker = any_tensor.share(self._comm, self._checksums, "the comparison of variables")
        if len(counts := {len(theirs) for theirs in by_worker}) > 1:
            raise MismatchError(f"{when}, the workers' models have {sorted(counts)} variables.")
        lines = []
        for name, copies in zip(self._names, zip(*by_worker, strict=True), strict=True):
            if odd := [f"worker {r}" for r, own in enumerate(copies) if set(own) != {copies[0][0]}]:
                where = ", ".join(odd[:8]) + ", ..." * (len(odd) > 8)
                lines.append(f"  {name!r}: its copies differ from the first replica's on {where}")
        more = [f"  and {len(lines) - 10} more"] if len(lines) > 10 else []
        heading = f"{when}, the replicas no longer hold the same variables:"
        raise MismatchError("\n".join([heading, *lines[:10], *more, _ADVICE]))


def steps_per_check(variables: Iterable[Any]) -> int:
    return 1 + sum(math.prod(filter(None, x.shape)) for x in variables) // _WEIGHTS_PER_STEP


class PeriodicCheck:
    """Compares variables after the first step, and then as often as their size allows."""

    def __init__(
        self, comm: Communicator, variables: Callable[[], Sequence[NamedVariable]]
    ) -> None:
        self._comm, self._variables, self.steps, self._due = comm, variables, 0, 1
        self._joined_at = comm.joined_at

    @property
    def is_stale(self) -> bool:
        """Whether a worker has joined since, which has not counted the steps."""
        return self._joined_at != self._comm.joined_at

    def after_step(self) -> None:
        self.steps += 1
        if self.steps >= self._due:
            variables = self._variables()
            self._due = self.steps + steps_per_check(x for _, x in variables)
            self._comm.transact(lambda: self._compare(variables))

    def _compare(self, variables: Sequence[NamedVariable]) -> None:
        check = VariableCheck(self._comm, variables)
        when = "After the first step" if self.steps == 1 else f"After step {self.steps}"
        check.raise_if_different(
            self._comm.count(check.numbers, "the check of the variables"), when
        )


def require_same_values(
    comm: Communicator, tensors: Mapping[str, tf.Tensor], advice: str = _ADVICE, label: str = ""
) -> list[Any]:
    """Compares the values of named variables, eagerly or in a graph. Returns the ops that do."""
    with tf.device("/device:CPU:0"):
        own = [tf.fingerprint(tf.reshape(tensor, [1, -1])) for tensor in tensors.values()]
        own = tf.bitcast(tf.stack(own, 1), tf.int64)
        (gathered,), _ = comm.all_gather([own], label=label or "the comparison of weights")
        differs = tf.reduce_any(gathered != gathered[:1], 0)
        messages = [f"The workers hold different values of {name!r}. {advice}" for name in tensors]
        first, agree = tf.argmax(tf.cast(differs, tf.int32)), ~tf.reduce_any(differs)
        if not tf.executing_eagerly():
            text = "MismatchError: " + tf.gather(messages, first)
            return [tf.raw_ops.Assert(condition=agree, data=[text])]
    if not agree:
        raise MismatchError(messages[first])
    return []


def copy_from_chief(comm: Communicator, variables: Sequence[Any], label: str) -> list[bool]:
    """Broadcasts the variables that differ, and returns which did. Fails if the models differ."""
    shape = 1, len(variables), -1 if variables else 0
    found = _checksums(comm, variables)
    most = max(map(len, found), default=0)
    own = np.array([(x * most)[:most] for x in found], np.int64).reshape(shape)
    label = f"{label}, {len(variables)} variables"
    gathered = comm.all_gather([tf.constant(own)], label=label).tensors[0].numpy()
    differ = (gathered != gathered[:1, :, :1]).any((0, 2)).tolist()
    broadcast_from_chief(
        comm, [one for one, wanted in zip(variables, differ, strict=True) if wanted], label
    )
    return list(differ)


def broadcast_from_chief(comm: Communicator, variables: Sequence[Any], label: str) -> None:
    """Assigns the chief's values to all copies of the variables, eagerly or in a graph."""
    values = any_tensor.broadcast(comm, [copies_of(one)[0].value() for one in variables], label)
    for variable, value in zip(variables, values, strict=True):
        for copy in copies_of(variable)[comm.rank == 0 :]:
            copy.assign(value, read_value=False)


def require_same_tables(comm: Communicator, owners: Iterable[Any]) -> None:
    """Compares the fixed lookup tables among objects' attributes, for a step that has no graph."""
    tables = [(x.name, y) for x in owners for y in vars(x).values()]
    tables = [(name, x) for name, x in tables if isinstance(x, tf.lookup.StaticHashTable)]
    own = [checksums.of_table(*table.export()) for _, table in tables]
    chiefs, *others = any_tensor.share(comm, own, "the model's lookup tables")
    for rank, theirs in enumerate(others, 1):
        for (name, _), expected, found in zip(tables, chiefs, theirs, strict=False):
            if found != expected:
                raise different_models(f"the lookup table of {name!r}", rank)
