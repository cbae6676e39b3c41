"""The engine for the workers of one host: a native kernel over shared memory."""

from collections.abc import Sequence

from tf_crossdev.cluster.launching import MAX_WORKERS_A_HOST
from tf_crossdev.comm import shm_meeting
from tf_crossdev.comm.native import NativeCommunicator
from tf_crossdev.errors import ClusterConfigError

# With a core each, half a MiB stays in the cache. Workers that share cores must take turns for
# every chunk, so they use larger ones.
_CHUNK_BYTES = 512 << 10
_CHUNK_BYTES_ON_SHARED_CORES = 1 << 20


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
