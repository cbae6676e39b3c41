"""Reserves free TCP ports, which the system picks."""

import socket
import sys
import weakref


class ReservedPort:
    """A port that the system gives to nobody else for as long as this object lives.

    Nothing listens on it. A server that sets SO_REUSEADDR, as ours and gRPC's do, can do so in any
    process. Only Linux allows that; elsewhere the port is just one that was free.
    """

    def __init__(self) -> None:
        holder = socket.socket()
        release = weakref.finalize(self, holder.close)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", 0))
        self.number: int = holder.getsockname()[1]
        if sys.platform != "linux":
            release()


def free_ports(count: int) -> list[int]:
    """Returns different ports that are free just now. Another process may be given them next."""
    return [port.number for port in [ReservedPort() for _ in range(count)]]
