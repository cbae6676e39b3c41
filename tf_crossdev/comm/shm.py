"""The engine for the workers of one host: a native kernel over shared memory."""

import ctypes
import os
import signal
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_crossdev import _native
from tf_crossdev.comm import shm_meeting
from tf_crossdev.comm.base import Communicator, Tensors, make_stats
from tf_crossdev.comm.order import Order
from tf_crossdev.errors import (
    ClusterConfigError,
    CrossDevError,
    MismatchError,
    WorkerLostError,
    WorkerTimeoutError,
)

MAX_WORKERS = 64

# With a core each, small chunks stay in the cache. Workers that share cores must take turns for
# every chunk, so they use large ones.
_CHUNK_BYTES = 128 << 10
_CHUNK_BYTES_ON_SHARED_CORES = 1 << 20

# By the numbers of Fault in _native/core/round.h.
_ERRORS = {1: MismatchError, 2: WorkerLostError, 3: WorkerTimeoutError, 4: CrossDevError}


class ShmCommunicator(Communicator):
    engine = "shm"

    def __init__(
        self,
        place: str,
        rank: int,
        names: Sequence[str],
        timeout: float,
        chunk_bytes: int | None = None,
    ) -> None:
        """Waits at `place` for the workers that `names` describes, by rank."""
        if len(names) > MAX_WORKERS:
            raise ClusterConfigError(
                f"The shm engine joins at most {MAX_WORKERS} workers on a host, not {len(names)}."
            )
        self.rank = self.local_rank = rank
        self.size = self.local_size = len(names)
        self._ops, self._native = _native.load()
        self._order = Order()
        self._id = 0
        self._stats = make_stats(0, 0, [0.0] * self.size)
        try:
            cores = shm_meeting.meet(
                place,
                rank,
                names,
                timeout,
                self._native.crossdev_memory_bytes(self.size),
                lambda memory: self._attach(memory, names),
            )
        except BaseException:
            self.close()
            raise
        default = _CHUNK_BYTES if cores >= self.size else _CHUNK_BYTES_ON_SHARED_CORES
        self._native.crossdev_set_chunk_bytes(self._id, chunk_bytes or default)
        self.set_timeout(timeout)

    def _attach(self, memory: int, names: Sequence[str]) -> None:
        group = ctypes.c_int64()
        texts = (ctypes.c_char_p * self.size)(*(name.encode() for name in names))
        if error := self._native.crossdev_attach(memory, self.rank, self.size, texts, group):
            raise CrossDevError(f"{names[self.rank]}: {os.fsdecode(error)}")
        self._id = group.value

    def _round(self, op: Any, tensors: list[tf.Tensor], parameter: int, label: str) -> Any:
        return self._order.run(lambda handle: op(tensors, handle, self._id, parameter, label))

    def _all_reduce(self, tensors: list[tf.Tensor], divisor: int, label: str) -> Tensors:
        return self._round(self._ops.cross_dev_shm_all_reduce, tensors, divisor, label)

    def _all_gather(
        self, tensors: list[tf.Tensor], optional: bool, label: str
    ) -> tuple[Tensors, tf.Tensor]:
        return self._round(self._ops.cross_dev_shm_all_gather, tensors, int(optional), label)

    def _broadcast(self, tensors: list[tf.Tensor], root: int, label: str) -> Tensors:
        return self._round(self._ops.cross_dev_shm_broadcast, tensors, root, label)

    def failure(self) -> CrossDevError | None:
        fault = ctypes.c_uint32()
        message = self._native.crossdev_failure(self._id, fault)
        return _ERRORS[fault.value](message.decode(errors="replace")) if fault.value else None

    def abort(self, error: CrossDevError) -> None:
        fault = next(number for number, kind in _ERRORS.items() if isinstance(error, kind))
        self._native.crossdev_abort(self._id, fault, str(error).encode())

    def set_timeout(self, seconds: float) -> None:
        # A program with its own handler for Ctrl-C may mean to finish the step.
        interruptible = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        self._native.crossdev_set_waiting(self._id, seconds, interruptible)

    def stats(self) -> dict[str, Any]:
        rounds, sent, waited = ctypes.c_int64(-1), ctypes.c_int64(), (ctypes.c_double * self.size)()
        self._native.crossdev_stats(self._id, rounds, sent, waited)
        if rounds.value >= 0:  # A closed group keeps its last figures.
            self._stats = make_stats(rounds.value, sent.value, list(waited))
        return dict(self._stats)

    def close(self) -> None:
        self.stats()
        self._native.crossdev_close(self._id)
