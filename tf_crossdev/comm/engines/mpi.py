"""The engine between hosts for jobs that `mpiexec` started: MPI, through mpi4py."""

import ctypes
import os
import time
from collections.abc import Sequence
from typing import Any

from tf_crossdev import _native
from tf_crossdev._util import log
from tf_crossdev.cluster import mpi_world
from tf_crossdev.cluster.control.rendezvous import Rendezvous
from tf_crossdev.comm.engines.native import NativeCommunicator

_SPIN_SECONDS = 0.02  # MPI moves data only while it is polled, so at first we do not sleep.
_SLEEP_SECONDS = 0.001
_DONE, _FAILED, _INTERRUPTED = 1, 2, 3  # As in _native/network/relay.cc.


def connect(rendezvous: Rendezvous, members: Sequence[int]) -> "MpiCommunicator | None":
    """All workers call it, but only the members get a Communicator."""
    mpi, world = mpi_world.start(), mpi_world.world_of(rendezvous.cluster.size)
    is_member = rendezvous.rank in members
    own = world.Split(0 if is_member else mpi.UNDEFINED, rendezvous.rank)
    return MpiCommunicator(mpi, own, [rendezvous.names[r] for r in members]) if is_member else None


class MpiCommunicator(NativeCommunicator):
    engine = "mpi"

    def __init__(self, mpi: Any, members: Any, names: Sequence[str]) -> None:
        super().__init__("shm", members.rank, names)
        self._mpi, self._members = mpi, members
        self._relay = _native.Relay(self._relayed)
        self._open(self._native.crossdev_open_relay, self._relay)

    def _relayed(self, sends: Any, receives: Any, outcome: Any) -> None:
        """Runs one exchange for C++. ctypes swallows other errors, which leave `outcome` unset."""
        try:
            outcome[0] = _DONE if self._exchange(sends, receives) else _FAILED
        except self._mpi.Exception as error:
            log.error(f"MPI failed: {error}")
            outcome[0] = _FAILED
        except KeyboardInterrupt:
            outcome[0] = _INTERRUPTED

    def _exchange(self, sends: Any, receives: Any) -> bool:
        requests = [
            start(
                [(ctypes.c_char * message.bytes).from_address(message.data), self._mpi.BYTE], peer
            )
            for start, messages in ((self._members.Irecv, receives), (self._members.Isend, sends))
            for peer in range(self.size)
            if (message := messages[peer]).bytes
        ]
        sleep_from = time.monotonic() + _SPIN_SECONDS
        while not self._mpi.Request.Testall(requests):
            if time.monotonic() < sleep_from:
                os.sched_yield()
            elif self.failure():
                return False
            else:
                time.sleep(_SLEEP_SECONDS)
        return True

    def close(self) -> None:
        if self.failure():  # MPI may still write to our buffers, so they must stay.
            mpi_world.skip_finalize()
        elif self._members != self._mpi.COMM_NULL:
            super().close()
            self._members.Free()
