"""A generation is one set of workers, from meeting to parting.

All that depends on who is there hangs on it: ranks, hosts, shared memory and the connections
between hosts. Nothing of one generation admits a worker to another.
"""

import contextlib
import os
import secrets
import socket
import sys
import time
from collections.abc import Callable, Sequence
from multiprocessing import AuthenticationError
from typing import Any

from tf_crossdev.cluster import Address, Cluster
from tf_crossdev.cluster.control import connections, messages, schemas
from tf_crossdev.cluster.control.acceptor import Acceptor
from tf_crossdev.cluster.control.channel import Channel
from tf_crossdev.cluster.control.listening import INTERFACE_VARIABLE
from tf_crossdev.cluster.control.startup_wait import StartWait
from tf_crossdev.errors import ClusterConfigError, CrossDevError


class Generation:
    def __init__(self, cluster: Cluster, timeout: float, *, local: bool = False) -> None:
        """Returns when all workers have come, and know who shares a host with whom."""
        self.channel = channel = Channel(cluster, timeout, local=local)
        self.number, self.rank, self.size = channel.number, cluster.rank, cluster.size
        self.names, self.ips, self.share = channel.names, channel.ips, channel.share
        # Between a host's first worker, its leader, and each of the others.
        self._neighbourly: list[socket.socket] = []
        with channel.closed_on_error():
            leaders = self._find_leaders()
        self.hosts = [
            [rank for rank, theirs in enumerate(leaders) if theirs == leader]
            for leader in sorted(set(leaders))
        ]
        self.own_host = next(host for host in self.hosts if self.rank in host)

    def _find_leaders(self) -> list[int]:
        """Workers can share memory just if they can reach each other's abstract sockets."""
        place, key = secrets.token_hex(16), self.channel.key_for("host")

        def take(line: connections.Line, _: Any) -> None:
            self._neighbourly.append(line.socket.dup())
            line.send("welcome")

        with contextlib.closing(Acceptor(take, self.size)) as beacon:
            if sys.platform == "linux":  # Only it has abstract sockets.
                name = connections.local_name(place)
                beacon.open(socket.create_server(name, family=socket.AF_UNIX), key)
            places = self.share("beacon", place, messages.token)[: self.rank]
            leader = next((r for r, x in enumerate(places) if self._reach(r, x, key)), self.rank)
            return self.share("leader", leader, schemas.integer(0, self.size - 1))

    def _reach(self, rank: int, place: str, key: str) -> bool:
        """Connects to that worker if it is on this host."""
        wait = StartWait(self.names, self.rank, self.channel.timeout)
        wait.missing = [rank]
        while sys.platform == "linux":
            try:
                with contextlib.closing(
                    connections.call(connections.local_name(place), key, None)[0]
                ) as line:
                    self._neighbourly.append(line.socket.dup())
                    return True
            except (ConnectionRefusedError, PermissionError, AuthenticationError, CrossDevError):
                break
            except connections.BROKEN:  # It is there, but busy.
                self._pause(wait)
        return False

    def shared_memory(self, size: int, create: Callable[[], int]) -> int:
        """A descriptor of the file that the host's leader creates. All workers call it."""
        with contextlib.ExitStack() as on_error:
            if is_leader := self.rank == self.own_host[0]:
                memory = create()
                on_error.callback(os.close, memory)
                for neighbour in self._neighbourly:
                    with contextlib.suppress(ConnectionError):  # The channel will name it.
                        socket.send_fds(neighbour, [b"memory"], [memory])
            self.share("memory", None)
            on_error.pop_all()
        return memory if is_leader else self._received_memory(size)

    def _received_memory(self, size: int) -> int:
        for connection in self._neighbourly[:1]:
            connection.setblocking(False)  # The leader has said that it has sent it.
            with contextlib.suppress(OSError):
                for memory in socket.recv_fds(connection, 16, 1)[1]:
                    if os.fstat(memory).st_size >= size:
                        os.set_inheritable(memory, False)
                        return memory
                    os.close(memory)
        raise CrossDevError(
            f"{self.names[self.own_host[0]]} has not passed {size} bytes of shared memory to "
            f"{self.names[self.rank]}. Install the same version of tf_crossdev for both."
        )

    def links(self, members: Sequence[int]) -> list[int]:
        """Descriptors of TCP connections to the other members, who have proved who they are.

        All workers call it. This worker's own place holds -1, and all do if it is no member.
        """
        key, found = self.channel.key_for("links"), dict[int, int]()
        is_member = self.rank in members
        place = members.index(self.rank) if is_member else 0
        callers = members[place + 1 :] if is_member else ()

        def take(line: connections.Line, rank: Any) -> None:
            if type(rank) is int and rank in callers:
                if rank in found:  # It did not get our answer, and has called again.
                    os.close(found.pop(rank))
                found[rank] = os.dup(line.socket.fileno())
                line.send("welcome")

        try:
            with contextlib.closing(Acceptor(take, len(callers))) as acceptor:
                port = self._open(acceptor, key) if callers else 1  # Nobody will call that.
                ports = self.share("port", port, schemas.port)
                for rank in members[:place]:
                    found[rank] = self._call(rank, Address(self.ips[rank], ports[rank]), key)
                self.share("linked", None)
            for rank in set(callers) - found.keys():
                raise CrossDevError(
                    f"{self.names[rank]} says that it has connected to {self.names[self.rank]}, "
                    "but has not. Install the same version of tf_crossdev on every host."
                )
        except BaseException:
            for descriptor in found.values():
                os.close(descriptor)
            raise
        return [found.get(rank, -1) for rank in members]

    def _open(self, acceptor: Acceptor, key: str) -> int:
        ip = self.ips[self.rank]
        family = socket.AF_INET6 if ":" in ip else socket.AF_INET
        try:
            acceptor.open(socket.create_server((ip, 0), family=family), key)
        except OSError as error:
            raise ClusterConfigError(
                f"{self.names[self.rank]} cannot listen on {ip} ({error.strerror}). Choose its "
                f"network with {INTERFACE_VARIABLE}."
            ) from None
        return int(acceptor.listeners[0].getsockname()[1])

    def _call(self, rank: int, address: Address, key: str) -> int:
        wait = StartWait(self.names, self.rank, self.channel.timeout)
        wait.missing = [rank]
        while True:
            try:
                with contextlib.closing(connections.call(address, key, self.rank)[0]) as line:
                    return os.dup(line.socket.fileno())
            except connections.BROKEN as error:
                wait.hint = (
                    f"It has come, but connecting to it at {address} failed: {error}. Open the "
                    f"ports between the hosts, or choose another network with {INTERFACE_VARIABLE}."
                )
            self._pause(wait)

    def _pause(self, wait: StartWait) -> None:
        self.channel.refresh()
        self.channel.require_all_there()
        wait.check()
        time.sleep(self.channel.period)

    def settle(self) -> None:
        """Ends the meeting, once all workers have what they need of it."""
        for connection in self._neighbourly:
            connection.close()
        self.share("connected", None)
