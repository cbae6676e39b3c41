"""The engine between hosts for jobs that `mpiexec` started: MPI, through mpi4py."""

import os
import time
from collections.abc import Sequence
from typing import Any

from absl import logging

from tf_crossdev import _native
from tf_crossdev.cluster import mpi_world
from tf_crossdev.comm.native import NativeCommunicator
from tf_crossdev.comm.party import Party
from tf_crossdev.errors import ClusterConfigError

_EAGER_SECONDS = 0.02  # MPI moves data only while it is asked, so it is asked without a pause.
_NAP_SECONDS = 0.001


def connect(party: Party) -> "MpiCommunicator | None":
    """All workers call it, but only the party's members get a Communicator."""
    mpi = mpi_world.start()
    if mpi.COMM_WORLD.size != party.cluster.size:
        raise ClusterConfigError(
            f"The cluster has {party.cluster.size} workers, but MPI knows {mpi.COMM_WORLD.size}. "
            "Start them all with one mpiexec, of the MPI that mpi4py uses."
        )
    members = mpi.COMM_WORLD.Split(mpi.UNDEFINED if party.rank is None else 0, party.cluster.rank)
    return None if party.rank is None else MpiCommunicator(mpi, members, party.names)


class MpiCommunicator(NativeCommunicator):
    engine = "mpi"

    def __init__(self, mpi: Any, members: Any, names: Sequence[str]) -> None:
        super().__init__("shm", members.rank, names)
        self._mpi, self._members = mpi, members
        self._relay = _native.Relay(self._exchange)
        self._open(self._native.crossdev_open_relay, self._relay)

    def _exchange(self, sends: Any, receives: Any) -> bool:
        try:
            requests = [
                start(self._mpi.buffer.fromaddress(message.data, message.bytes), peer)
                for start, messages in (
                    (self._members.Irecv, receives),
                    (self._members.Isend, sends),
                )
                for peer in range(self.size)
                if (message := messages[peer]).bytes
            ]
            nap_from = time.monotonic() + _EAGER_SECONDS
            while not self._mpi.Request.Testall(requests):
                if time.monotonic() < nap_from:
                    os.sched_yield()
                elif self.failure():
                    return False
                else:
                    time.sleep(_NAP_SECONDS)
        except self._mpi.Exception as error:
            logging.error("tf_crossdev: MPI failed: %s", error)
            return False
        return True

    def close(self) -> None:
        if self.failure():  # MPI may still write to our buffers, so they must stay.
            mpi_world.skip_finalize()
        elif self._members != self._mpi.COMM_NULL:
            super().close()
            self._members.Free()
