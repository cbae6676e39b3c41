"""A Communicator whose collectives are the kernels of one of our native libraries."""

import copy
import ctypes
import re
import signal
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_crossdev import _native
from tf_crossdev.cluster.control.watchdog import Progress
from tf_crossdev.cluster.spec import MAX_WORKERS
from tf_crossdev.comm.communicator import (
    Communicator,
    CrossHostAllReduce,
    PendingAllReduce,
    RowBounds,
    Tensors,
)
from tf_crossdev.comm.ordering import ProgramOrder
from tf_crossdev.errors import CrossDevError, Fault


class NativeCommunicator(Communicator):
    """A subclass joins its group by calling `_open`."""

    def __init__(self, library: str, rank: int, names: Sequence[str]) -> None:
        self.rank, self.size, self._names = rank, len(names), names
        ops, self._native = _native.load(library)
        self._all_reduce_op, self._all_gather_op, self._all_to_all_op, self._broadcast_op = (
            getattr(ops, f"cross_dev_{library}_{name}")
            for name in ("all_reduce", "all_gather", "all_to_all", "broadcast")
        )
        self._start_op = getattr(ops, f"cross_dev_{library}_start_all_reduce")
        self._finish_op = getattr(ops, f"cross_dev_{library}_finish_all_reduce")
        self.order = ProgramOrder()
        self.group_id = 0  # The library's number for this group.
        self._progress = Progress(waited=[0.0] * self.size)

    def _open(self, function: Any, *arguments: Any) -> None:
        group = ctypes.c_int64()
        names = (ctypes.c_char_p * self.size)(*(name.encode() for name in self._names))
        self._check(function(self.rank, self.size, names, group, *arguments))
        self.group_id = group.value

    def _check(self, error: bytes) -> None:
        if error:
            raise CrossDevError(
                f"{self._names[self.rank]} cannot start the {self.engine} engine: "
                + error.decode(errors="replace")
            )

    def _run(self, op: Any, inputs: list[Any], parameter: int, label: str, bounds: str = "") -> Any:
        name = None if tf.executing_eagerly() else op_name(label)
        (tensors, *more), attributes = inputs, (self.group_id, parameter, label, bounds, name)
        return self.order.run(lambda handle: op(tensors, handle, *more, *attributes))

    def _all_reduce(self, tensors: list[tf.Tensor], divisor: int, label: str) -> Tensors:
        return self._run(self._all_reduce_op, [tensors], divisor, label)

    def scattering(self, bounds: RowBounds) -> CrossHostAllReduce:
        text = "\n".join(" ".join(map(str, own)) for own in bounds)

        def crossing(comm: Any, tensors: Tensors, *, divisor: int, label: str) -> list[tf.Tensor]:
            return list(comm._run(comm._all_reduce_op, [tensors], divisor, label, text))

        return crossing

    def start_all_reduce(
        self, tensors: Tensors, *, divisor: int, label: str, crossing: CrossHostAllReduce | None
    ) -> PendingAllReduce:
        tickets, waits = [], []

        def in_two_ops(own: list[tf.Tensor], handle: tf.Tensor, *attributes: Any) -> Tensors:
            buffers, ticket = self._start_op(own, handle, *attributes)
            sums = self._finish_op(buffers, ticket, *attributes)
            tickets.append(ticket)
            waits.append(sums[0].op)
            return sums

        def result(after: list[tf.Operation]) -> list[tf.Tensor]:
            for wait in waits:
                wait._add_control_inputs(after)
            return sums

        deferring = copy.copy(self)  # Also for the all-reduces that `crossing` makes.
        deferring._all_reduce_op = in_two_ops
        sums = deferring.all_reduce(tensors, divisor=divisor, label=label, crossing=crossing)
        return PendingAllReduce(tickets, result)

    def _all_gather(
        self, tensors: list[tf.Tensor], optional: bool, label: str
    ) -> tuple[Tensors, tf.Tensor]:
        return self._run(self._all_gather_op, [tensors], int(optional), label)

    def _all_to_all(
        self, tensors: list[tf.Tensor], counts: tf.Tensor, label: str
    ) -> tuple[Tensors, tf.Tensor]:
        return self._run(self._all_to_all_op, [tensors, counts], 0, label)

    def _broadcast(self, tensors: list[tf.Tensor], root: int, label: str) -> Tensors:
        return self._run(self._broadcast_op, [tensors], root, label)

    def count(self, numbers: Sequence[int], label: str) -> list[int]:
        own = (ctypes.c_int64 * len(numbers))(*numbers)
        if not self._native.crossdev_count(self.group_id, own, len(numbers), label.encode()):
            raise self.failure() or CrossDevError(f"The all-reduce for {label} has failed.")
        return list(own)

    def failure(self) -> CrossDevError | None:
        fault = ctypes.c_uint32()
        message = self._native.crossdev_failure(self.group_id, fault)
        if not fault.value:
            return None
        ranks = (ctypes.c_int * MAX_WORKERS)()
        count = self._native.crossdev_ranks_at_fault(self.group_id, ranks, MAX_WORKERS)
        return Fault(fault.value).error(message.decode(errors="replace"), ranks[:count])

    def abort(self, error: CrossDevError) -> None:
        text, ranks = str(error).encode(), (ctypes.c_int * len(error.ranks))(*error.ranks)
        self._native.crossdev_abort(self.group_id, error.fault, text, ranks, len(ranks))

    def set_chunk_bytes(self, count: int) -> None:
        """Sets the size of a chunk. All workers must do so alike, before the first collective."""
        self._native.crossdev_set_chunk_bytes(self.group_id, count)

    def set_timeout(self, seconds: float) -> None:
        # A program with its own handler for Ctrl-C may mean to finish the step.
        interruptible = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        self._native.crossdev_set_waiting(self.group_id, seconds, interruptible)

    def progress(self) -> Progress:
        counts, waited = (ctypes.c_uint64 * 5)(), (ctypes.c_double * self.size)()
        # A closed group returns no text, and keeps its last figures.
        if place := self._native.crossdev_progress(self.group_id, counts, waited):
            count, sent, steps, busy, blocked = counts
            text = place.decode(errors="replace")
            self._progress = Progress(count, sent, [*waited], steps, busy > 0, text, blocked / 1e9)
        return self._progress

    def take_spans(self) -> list[tuple[float, float, str]]:
        text = self._native.crossdev_take_spans(self.group_id).decode(errors="replace")
        fields = (line.split(" ", 2) for line in text.split("\n")[:-1])
        return [(int(start) / 1e9, int(end) / 1e9, label) for start, end, label in fields]

    def close(self) -> None:
        self.progress()
        self._native.crossdev_close(self.group_id)


def op_name(label: str) -> str:
    """Returns the name under which a collective shows in TensorFlow's profiler."""
    return "collective_" + re.sub("[^A-Za-z]+", "_", label.partition("\t")[0])[:40]
