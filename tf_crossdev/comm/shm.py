"""The engine for the workers of one host: a native kernel over shared memory."""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_crossdev.cluster.launching import MAX_WORKERS_A_HOST
from tf_crossdev.comm import shm_meeting
from tf_crossdev.comm.native import NativeCommunicator
from tf_crossdev.errors import ClusterConfigError, CrossDevError

# With a core each, half a MiB stays in the cache. Workers that share cores must take turns for
# every chunk, so they use larger ones.
_CHUNK_BYTES = 512 << 10
_CHUNK_BYTES_ON_SHARED_CORES = 1 << 20


class Region:
    """Floats that all of a host's workers map. They stay after the group has been closed."""

    def __init__(self, functions: Any, count: int, number: int, address: int, offset: int) -> None:
        self._functions, self.id, self.offset = functions, number, offset
        self.floats = np.ctypeslib.as_array((ctypes.c_float * count).from_address(address))
        weakref.finalize(self, functions.crossdev_release_region, number).atexit = False

    def pin(self) -> None:
        self._functions.crossdev_pin_region(self.id)


class ShmCommunicator(NativeCommunicator):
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
        if len(names) > MAX_WORKERS_A_HOST:
            raise ClusterConfigError(
                f"The shm engine joins at most {MAX_WORKERS_A_HOST} workers on a host, "
                f"not {len(names)}."
            )
        super().__init__("shm", rank, names)
        self.local_rank, self.local_size = rank, self.size
        try:
            cores = shm_meeting.meet(
                place,
                rank,
                names,
                timeout,
                self._native.crossdev_memory_bytes(self.size),
                lambda memory: self._open(self._native.crossdev_open_shm, memory),
            )
        except BaseException:
            self.close()
            raise
        default = _CHUNK_BYTES if cores >= self.size else _CHUNK_BYTES_ON_SHARED_CORES
        self._native.crossdev_set_chunk_bytes(self._id, chunk_bytes or default)
        self.set_timeout(timeout)

    @property
    def host(self) -> "ShmCommunicator":
        return self

    @property
    def group_id(self) -> int:
        return self._id

    def in_order(self, start_round: Callable[[tf.Tensor], Any]) -> Any:
        """For a round that is another's op. It must take the handle that it is given."""
        return self._order.run(start_round)

    def new_region(self, count: int) -> Region:
        """Needs no round: workers that ask in the same order get the same memory."""
        result = (ctypes.c_uint64 * 3)()
        if error := self._native.crossdev_new_region(self._id, 4 * count, result):
            raise CrossDevError(error.decode(errors="replace"))
        return Region(self._native, count, *result)
