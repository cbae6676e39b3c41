"""A Communicator whose rounds are the kernels of one of our native libraries."""

import copy
import ctypes
import re
import signal
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_crossdev import _native
from tf_crossdev.cluster.control.watchdog import Progress
from tf_crossdev.comm.communicator import Communicator, Crossing, Pending, Tensors
from tf_crossdev.comm.ordering import Order
from tf_crossdev.errors import CrossDevError, MismatchError, WorkerLostError, WorkerTimeoutError

# By the numbers of Fault in _native/core/round.h.
_ERRORS = {1: MismatchError, 2: WorkerLostError, 3: WorkerTimeoutError, 4: CrossDevError}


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
        self._order = Order()
        self._id = 0
        self._progress = Progress(waited=[0.0] * self.size)

    def _open(self, function: Any, *arguments: Any) -> None:
        group = ctypes.c_int64()
        names = (ctypes.c_char_p * self.size)(*(name.encode() for name in self._names))
        self._check(function(self.rank, self.size, names, group, *arguments))
        self._id = group.value

    def _check(self, error: bytes) -> None:
        if error:
            raise CrossDevError(
                f"{self._names[self.rank]} cannot start the {self.engine} engine: "
                + error.decode(errors="replace")
            )

    def _round(
        self, op: Any, tensors: list[tf.Tensor], parameter: int, label: str, *more: Any
    ) -> Any:
        # The name shows in TensorFlow's profiler.
        name = None if tf.executing_eagerly() else "round_" + re.sub("[^A-Za-z]+", "_", label)[:40]
        return self._order.run(
            lambda handle: op(tensors, handle, *more, self._id, parameter, label, name)
        )

    def _all_reduce(self, tensors: list[tf.Tensor], divisor: int, label: str) -> Tensors:
        return self._round(self._all_reduce_op, tensors, divisor, label)

    def start_all_reduce(
        self, tensors: Tensors, *, divisor: int, label: str, crossing: Crossing | None
    ) -> Pending:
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
        return Pending(tickets, result)

    def _all_gather(
        self, tensors: list[tf.Tensor], optional: bool, label: str
    ) -> tuple[Tensors, tf.Tensor]:
        return self._round(self._all_gather_op, tensors, int(optional), label)

    def _all_to_all(
        self, tensors: list[tf.Tensor], counts: tf.Tensor, label: str
    ) -> tuple[Tensors, tf.Tensor]:
        return self._round(self._all_to_all_op, tensors, 0, label, counts)

    def _broadcast(self, tensors: list[tf.Tensor], root: int, label: str) -> Tensors:
        return self._round(self._broadcast_op, tensors, root, label)

    def count(self, numbers: Sequence[int], label: str) -> list[int]:
        own = (ctypes.c_int64 * len(numbers))(*numbers)
        if not self._native.crossdev_count(self._id, own, len(numbers), label.encode()):
            raise self.failure() or CrossDevError(f"The round {label!r} has failed.")
        return list(own)

    def failure(self) -> CrossDevError | None:
        fault = ctypes.c_uint32()
        message = self._native.crossdev_failure(self._id, fault)
        return _ERRORS[fault.value](message.decode(errors="replace")) if fault.value else None

    def abort(self, error: CrossDevError) -> None:
        fault = next(number for number, kind in _ERRORS.items() if isinstance(error, kind))
        self._native.crossdev_abort(self._id, fault, str(error).encode())

    def set_chunk_bytes(self, count: int) -> None:
        """The same on all workers, and before the first round."""
        self._native.crossdev_set_chunk_bytes(self._id, count)

    def set_timeout(self, seconds: float) -> None:
        # A program with its own handler for Ctrl-C may mean to finish the step.
        interruptible = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        self._native.crossdev_set_waiting(self._id, seconds, interruptible)

    def progress(self) -> Progress:
        counts, waited = (ctypes.c_uint64 * 4)(), (ctypes.c_double * self.size)()
        # A closed group has no place, and keeps its last figures.
        if place := self._native.crossdev_progress(self._id, counts, waited):
            rounds, sent, steps, busy = counts
            text = place.decode(errors="replace")
            self._progress = Progress(rounds, sent, list(waited), steps, bool(busy), text)
        return self._progress

    def close(self) -> None:
        self.progress()
        self._native.crossdev_close(self._id)
