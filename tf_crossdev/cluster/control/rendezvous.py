"""The rendezvous: workers learn who shares a host, and exchange their engines' addresses.

A generation is one set of workers. Its keys, shared memory and connections admit nobody to another.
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
from tf_crossdev.cluster.control.startup_wait import StartupWait
from tf_crossdev.errors import ClusterConfigError, CrossDevError


class Rendezvous(Channel):
    """A control channel that also hands out shared memory and connections between hosts."""

    def __init__(self, cluster: Cluster, timeout: float, *, local: bool = False) -> None:
        """Returns when all workers have connected, and know who shares a host with whom."""
        super().__init__(cluster, timeout, local=local)
        # Between a host's first worker, its leader, and each of the others.
        self._host_sockets: list[socket.socket] = []
        with self.closed_on_error():
            leaders = self._find_leaders()
        self.hosts = [
            [rank for rank, theirs in enumerate(leaders) if theirs == leader]
            for leader in sorted(set(leaders))
        ]
        self.own_host = next(host for host in self.hosts if self.rank in host)

    def _find_leaders(self) -> list[int]:
        """Returns each worker's leader. Workers on one host reach each other's local sockets."""
        name, key, size = secrets.token_hex(16), self.key_for("host"), self.cluster.size

        def take(connection: connections.Connection, _: Any) -> None:
            self._host_sockets.append(connection.socket.dup())
            connection.send("welcome")

        with contextlib.closing(Acceptor(take, size)) as acceptor:
            if sys.platform == "linux":  # Only it has abstract sockets.
                acceptor.open_local(name, key)
            lower = self.share("socket", name, messages.token)[: self.rank]
            here = (rank for rank, x in enumerate(lower) if self._call_locally(rank, x, key))
            return self.share("leader", next(here, self.rank), schemas.integer(0, size - 1))

    def _call_locally(self, rank: int, name: str, key: str) -> bool:
        """Connects to that worker if it is on this host, and returns whether it is."""
        wait = StartupWait(self.names, self.rank, self.timeout, rank)
        while sys.platform == "linux":
            try:
                connection, _ = connections.call(connections.local_name(name), key, None)
                self._host_sockets.append(connection.socket)
                return True
            except (ConnectionRefusedError, PermissionError, AuthenticationError, CrossDevError):
                break
            except connections.BROKEN:  # It is there, but busy.
                self._pause(wait)
        return False

    def shared_memory(self, size: int, create: Callable[[], int]) -> int:
        """Returns a descriptor of the file that the host's leader creates. All workers call it."""
        with contextlib.ExitStack() as on_error:
            if is_leader := self.rank == self.own_host[0]:
                memory = create()
                on_error.callback(os.close, memory)
                for host_socket in self._host_sockets:
                    with contextlib.suppress(ConnectionError):  # The channel will name it.
                        socket.send_fds(host_socket, [b"memory"], [memory])
            self.share("memory", None)
            on_error.pop_all()
        return memory if is_leader else self._received_memory(size)

    def _received_memory(self, size: int) -> int:
        for connection in self._host_sockets[:1]:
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
        """Returns descriptors of authenticated TCP connections to the other members.

        All workers call it. This worker's own entry is -1, and all are if it is no member.
        """
        key, found = self.key_for("links"), dict[int, int]()
        peers = members if self.rank in members else ()
        callers = [rank for rank in peers if rank > self.rank]

        def take(connection: connections.Connection, rank: Any) -> None:
            if type(rank) is int and rank in callers:
                if rank in found:  # It did not get our answer, and has called again.
                    os.close(found.pop(rank))
                found[rank] = os.dup(connection.socket.fileno())
                connection.send("welcome")

        try:
            with contextlib.closing(Acceptor(take, len(callers))) as acceptor:
                port = self.listen(acceptor, key) if callers else 1  # Nobody will call that.
                ports = self.share("port", port, schemas.port)
                for rank in (rank for rank in peers if rank < self.rank):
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

    def listen(self, acceptor: Acceptor, key: str) -> int:
        """Opens a port at this worker's address, and returns it."""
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
        wait = StartupWait(self.names, self.rank, self.timeout, rank)
        while True:
            try:
                return connections.call(address, key, self.rank)[0].socket.detach()
            except connections.BROKEN as error:
                wait.hint = (
                    f"It has started, but connecting to it at {address} failed: {error}. Open the "
                    f"ports between the hosts, or choose another network with {INTERFACE_VARIABLE}."
                )
            self._pause(wait)

    def _pause(self, wait: StartupWait) -> None:
        self.heartbeat()
        self.raise_if_any_is_lost()
        wait.check()
        time.sleep(self.heartbeat_period)

    def finish(self) -> None:
        """Ends the rendezvous, and waits until all workers have connected their engines."""
        for connection in self._host_sockets:
            connection.close()
        self.share("connected", None)
