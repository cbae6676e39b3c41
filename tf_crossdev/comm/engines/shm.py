"""The engine for the workers of one host: a native kernel over shared memory."""

import ctypes
import functools
import operator
import os
import weakref

import numpy as np

from tf_crossdev import _native
from tf_crossdev.cluster.control import schemas
from tf_crossdev.cluster.control.rendezvous import Rendezvous
from tf_crossdev.cluster.spec import MAX_WORKERS_PER_HOST
from tf_crossdev.cluster.stacks import StackReporter
from tf_crossdev.comm.engines.native import NativeCommunicator
from tf_crossdev.errors import ClusterConfigError, CrossDevError

# With a core each, half a MiB stays in the cache. Workers that share cores must take turns for
# every chunk, so they use larger ones.
_CHUNK_BYTES = 512 << 10
_CHUNK_BYTES_ON_SHARED_CORES = 1 << 20


class Region:
    """Memory that all of a host's workers map. It stays after the group has been closed.

    A group gives it its memory, and a later group new memory. Its id stays the same.
    """

    def __init__(self, size: int) -> None:
        self.size, self.id, self.group_id = size, 0, 0
        self._functions = _native.load("shm").functions

    def move_to(self, group_id: int) -> None:
        number = ctypes.c_int64(self.id)
        if error := self._functions.crossdev_new_region(group_id, self.size, number):
            raise CrossDevError(error.decode(errors="replace"))
        if not self.id:
            weakref.finalize(self, self._functions.crossdev_release_region, number).atexit = False
        self.id, self.group_id = number.value, group_id

    def equals(self, array: np.ndarray) -> bool:
        """Compares their bits, unless the array lies in the region."""
        return bool(
            self._functions.crossdev_region_equals(self.id, array.ctypes.data, array.nbytes)
        )


class ShmCommunicator(NativeCommunicator):
    engine = "shm"

    def __init__(self, rendezvous: Rendezvous) -> None:
        """Joins this worker's host. All workers call it, before the rendezvous finishes."""
        ranks = rendezvous.own_host
        if len(ranks) > MAX_WORKERS_PER_HOST:
            raise ClusterConfigError(
                f"The shm engine joins at most {MAX_WORKERS_PER_HOST} workers on a host, "
                f"not {len(ranks)}."
            )
        super().__init__("shm", ranks.index(rendezvous.rank), [rendezvous.names[r] for r in ranks])
        self.host = self
        mask = f"{sum(1 << core for core in os.sched_getaffinity(0)):x}"
        masks = rendezvous.share("cores", mask, schemas.matching("[0-9a-f]{1,16384}"))
        cores = functools.reduce(operator.or_, (int(masks[r], 16) for r in ranks)).bit_count()
        size = self._native.crossdev_memory_bytes(self.size)
        memory = rendezvous.shared_memory(size, self._new_memory)
        is_pinned = sum(int(masks[r], 16).bit_count() for r in ranks) == cores
        job_ranks = (ctypes.c_int * self.size)(*ranks)
        self._open(self._native.crossdev_open_shm, memory, job_ranks, is_pinned)
        self.set_chunk_bytes(_CHUNK_BYTES if cores >= self.size else _CHUNK_BYTES_ON_SHARED_CORES)

    def _new_memory(self) -> int:
        descriptor = ctypes.c_int()
        self._check(self._native.crossdev_new_memory(self.size, descriptor))
        return descriptor.value

    def place(self, region: Region) -> None:
        """Gives it memory, unless it has some here. Workers that go in one order get the same."""
        if region.group_id != self.group_id:
            region.move_to(self.group_id)

    def stack_reporter(self) -> StackReporter:
        """Lets the workers that give up waiting for this thread show where it is."""
        functions, group_id = self._native, self.group_id
        return StackReporter(
            lambda: functions.crossdev_is_awaited(group_id),
            lambda text: functions.crossdev_leave_note(group_id, text.encode(errors="replace")),
        )
