"""The engine between hosts that needs no launcher: Gloo, from a native kernel."""

import ctypes
import os
from collections.abc import Sequence

from tf_crossdev.cluster.control.rendezvous import Rendezvous
from tf_crossdev.comm.engines.native import NativeCommunicator


def connect(rendezvous: Rendezvous, members: Sequence[int]) -> "GlooCommunicator | None":
    """All workers call it, but only the members get a Communicator."""
    links = rendezvous.links(members)
    try:
        return GlooCommunicator(rendezvous, members, links) if rendezvous.rank in members else None
    finally:
        for link in set(links) - {-1}:
            os.close(link)


class GlooCommunicator(NativeCommunicator):
    engine = "gloo"

    def __init__(self, rendezvous: Rendezvous, members: Sequence[int], links: list[int]) -> None:
        names = [rendezvous.names[rank] for rank in members]
        super().__init__("gloo", members.index(rendezvous.rank), names)
        self._open(self._native.crossdev_open_gloo, (ctypes.c_int * self.size)(*links))
