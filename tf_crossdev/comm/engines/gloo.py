"""The engine between hosts that needs no launcher: Gloo, from a native kernel."""

import ctypes
import os
import socket
import struct
from collections.abc import Sequence

from tf_crossdev.cluster.control import schemas
from tf_crossdev.cluster.control.rendezvous import Rendezvous
from tf_crossdev.comm.engines.native import NativeCommunicator

_CACHED_BYTES = 256 << 10  # A message of this size stays in the cache while TCP copies it.
_BYTES_A_MICROSECOND = 5_000  # At 10 Gbit/s, what takes 4 times as long as a round trip.
_LEAST_ROUND_TRIP = struct.Struct("148xI")  # Linux's tcp_info, up to tcpi_min_rtt.
_UNKNOWN = 2**32 - 1


def connect(rendezvous: Rendezvous, members: Sequence[int]) -> "GlooCommunicator | None":
    """All workers call it, but only the members get a Communicator."""
    links = rendezvous.links(members)
    try:
        own = max(map(_round_trip, set(links) - {-1}), default=0)
        longest = max(rendezvous.share("round trip", own, schemas.integer(0, _UNKNOWN)))
        if rendezvous.rank not in members:
            return None
        names = [rendezvous.names[rank] for rank in members]
        comm = GlooCommunicator(members.index(rendezvous.rank), names, links)
        comm.set_chunk_bytes(chunk_bytes_for(longest, len(members)))
        return comm
    finally:
        for link in set(links) - {-1}:
            os.close(link)


def chunk_bytes_for(round_trip: int, members: int) -> int:
    """Each chunk waits for a round trip, given in microseconds. Its size changes no result."""
    return max(_CACHED_BYTES * (members - 1), _BYTES_A_MICROSECOND * round_trip)


def _round_trip(link: int) -> int:
    with socket.socket(fileno=os.dup(link)) as connection:
        info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LEAST_ROUND_TRIP.size)
    return int(_LEAST_ROUND_TRIP.unpack(info.ljust(_LEAST_ROUND_TRIP.size, b"\0"))[0]) or _UNKNOWN


class GlooCommunicator(NativeCommunicator):
    engine = "gloo"

    def __init__(self, rank: int, names: Sequence[str], links: list[int]) -> None:
        """`links` are connected sockets by rank, and -1 for this worker. They stay the caller's."""
        super().__init__("gloo", rank, names)
        self._open(self._native.crossdev_open_gloo, (ctypes.c_int * self.size)(*links))
