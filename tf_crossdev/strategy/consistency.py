"""Finds out whether the workers hold the same state, and makes them take the chief's."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.tensors import checksums
from tf_crossdev.comm import any_tensor
from tf_crossdev.comm.communicator import Communicator
from tf_crossdev.compiler.graphs.constants import Constant
from tf_crossdev.compiler.update.slots import SharedSlot
from tf_crossdev.errors import MismatchError

_ADVICE = (
    "Look for code that sets them on some workers only, or from what differs by worker: the rank, "
    "a replica's rows, unseeded random numbers."
)


class Named(NamedTuple):
    name: str
    variable: _tf.MirroredVariable


def digests_of(comm: Communicator, variables: Iterable[_tf.MirroredVariable]) -> list[list[int]]:
    """By variable and by device. What all workers keep in the same memory needs none."""

    def of_part(part: Any) -> int:
        is_shared = comm.host is comm and isinstance(part, SharedSlot) and part.is_as_shared()
        return 0 if is_shared else checksums.of_tensor(part.value())

    return [[of_part(part) for part in one.values] for one in variables]


class Check:
    """Compares variables inside someone else's all-reduce, to which it adds two numbers."""

    NOTHING = (0, 0)

    def __init__(self, comm: Communicator, variables: Sequence[Named]) -> None:
        self._comm = comm
        self._names = [name for name, _ in variables]
        self._digests = digests_of(comm, (variable for _, variable in variables))
        devices_differ = any(len(set(own)) > 1 for own in self._digests)
        # 48 bits, so that the sum over all workers fits.
        self.numbers = (checksums.of_array(self._digests) >> 16, int(devices_differ))

    def judge(self, sums: Sequence[int], when: str) -> None:
        comm = self._comm
        if tuple(sums) == (comm.size * self.numbers[0], 0):
            return
        by_worker = any_tensor.share(comm, self._digests, "variables that differ")
        if len(counts := {len(theirs) for theirs in by_worker}) > 1:
            raise MismatchError(f"{when}, the workers' models have {sorted(counts)} variables.")
        differing = {
            i: [rank for rank, own in enumerate(copies) if set(own) != {copies[0][0]}]
            for i, copies in enumerate(zip(*by_worker, strict=True))
        }
        lines = [
            f"  {self._names[i]!r}: its copies differ, on {_workers(ranks)} from worker 0's first"
            for i, ranks in differing.items()
            if ranks
        ]
        more = [f"  and {len(lines) - 10} more"] if len(lines) > 10 else []
        raise MismatchError(
            "\n".join(
                [f"{when}, the replicas no longer hold the same variables:", *lines[:10], *more]
            )
            + f"\n{_ADVICE}"
        )


def require_same_values(comm: Communicator, tensors: Mapping[str, tf.Tensor]) -> list[Any]:
    """Compares the values of named variables, eagerly or in a graph. Returns the ops that do."""
    with tf.device("/device:CPU:0"):
        own = [tf.fingerprint(tf.reshape(tensor, [1, -1])) for tensor in tensors.values()]
        own = tf.bitcast(tf.stack(own, 1), tf.int64)
        (everyones,), _ = comm.all_gather([own], label="checksums of the weights")
        differs = tf.reduce_any(everyones != everyones[:1], 0)
        messages = [f"The workers hold different values of {name!r}. {_ADVICE}" for name in tensors]
        first, agree = tf.argmax(tf.cast(differs, tf.int32)), ~tf.reduce_any(differs)
        if not tf.executing_eagerly():
            return [tf.raw_ops.Assert(condition=agree, data=[tf.gather(messages, first)])]
    if not agree:
        raise MismatchError(messages[first])
    return []


def copy_from_chief(comm: Communicator, variables: Sequence[Any], label: str) -> list[bool]:
    """Returns which had differed. Also finds out whether the workers built different models."""
    own = np.array(digests_of(comm, variables), np.int64).reshape(
        1, len(variables), -1 if variables else 0
    )
    label = f"{label}, {len(variables)} variables"
    everyones = comm.all_gather([tf.constant(own)], label=label).tensors[0].numpy()
    differ = (everyones != everyones[:1, :, :1]).any((0, 2)).tolist()
    take_chiefs(comm, [one for one, wanted in zip(variables, differ, strict=True) if wanted], label)
    return list(differ)


def take_chiefs(comm: Communicator, variables: Sequence[Any], label: str) -> None:
    """Also inside a `tf.function`."""
    values = any_tensor.broadcast(comm, [one.values[0].value() for one in variables], label)
    for variable, value in zip(variables, values, strict=True):
        for part in variable.values[comm.rank == 0 :]:
            part.assign(value, read_value=False)


def require_same_constants(comm: Communicator, own: Sequence[Constant]) -> str | None:
    """Single numbers may differ on purpose, as the rank does; for those it returns a warning."""
    everyones = any_tensor.share(comm, own, "constants")
    by_worker = [[Constant(*c) for c in theirs] for theirs in everyones]
    common = set.intersection(*({c.digest for c in theirs} for theirs in by_worker))
    odd = [(r, c) for r, theirs in enumerate(by_worker) for c in theirs if c.digest not in common]
    if not odd:
        return None
    rank, constant = min(odd, key=lambda pair: (pair[1].is_scalar, not pair[0]))
    message = (
        f"the workers have built different models: {constant.name} of worker {rank} is not the "
        "same on all. Make it alike everywhere: sort what comes from a set, seed what is random, "
        "and call adapt, or load a vocabulary, on every worker."
    )
    if constant.is_scalar:
        return message
    raise MismatchError(message)


def _workers(ranks: Sequence[int]) -> str:
    return ", ".join(f"worker {rank}" for rank in ranks[:8]) + ", ..." * (len(ranks) > 8)
