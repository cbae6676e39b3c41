"""A generation is one set of workers, from meeting to parting.

All that depends on who is there hangs on it: ranks, hosts, shared memory and the connections
between hosts. Nothing of one generation admits a worker to another.
"""

import contextlib
import os
import secrets
import socket
import time
from collections.abc import Sequence
from typing import Any

from tf_crossdev.cluster import Address, Cluster
from tf_crossdev.errors import ClusterConfigError
from tf_crossdev.membership import lines
from tf_crossdev.membership.channel import Channel
from tf_crossdev.membership.listening import INTERFACE_VARIABLE
from tf_crossdev.membership.waiting import StartWait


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
        place = secrets.token_hex(8)
        with socket.socket(socket.AF_UNIX) as beacon:
            with contextlib.suppress(OSError):  # Only Linux has them.
                beacon.bind(lines.local_name(place))
                beacon.listen(1024)
            places = self.share("beacon", place)[: self.rank]
            leader = next((r for r, theirs in enumerate(places) if self._reach(theirs)), self.rank)
            leaders = self.share("leader", leader)
            beacon.setblocking(False)
            with contextlib.suppress(OSError):
                while leader == self.rank:
                    self._keep(beacon.accept()[0])
        return leaders

    def _reach(self, place: str) -> bool:
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(lines.local_name(place)) == 0 and self._keep(probe.dup())

    def _keep(self, connection: socket.socket) -> bool:
        if lines.is_other_user(connection):
            connection.close()
            return False
        self._neighbourly.append(connection)
        return True

    def shared_memory(self, size: int) -> int:
        """A descriptor of the host's anonymous file. All workers call it."""
        with contextlib.ExitStack() as on_error:
            if is_leader := self.rank == self.own_host[0]:
                memory = os.memfd_create("tf_crossdev")
                on_error.callback(os.close, memory)
                os.fchmod(memory, 0o600)
                os.ftruncate(memory, size)
                for neighbour in self._neighbourly:
                    with contextlib.suppress(ConnectionError):  # The channel will name it.
                        socket.send_fds(neighbour, [b"memory"], [memory])
            self.share("memory", None)
            on_error.pop_all()
        if not is_leader:
            (memory,) = socket.recv_fds(self._neighbourly[0], 16, 1)[1]
            os.set_inheritable(memory, False)
        return memory

    def links(self, members: Sequence[int]) -> list[int]:
        """Descriptors of TCP connections to the other members, who have proved who they are.

        All workers call it. This worker's own place holds -1, and all do if it is no member.
        """
        key, found = self.channel.cluster.identity + self.channel.token, dict[int, int]()

        def take(line: lines.Line, rank: Any) -> None:
            if rank in found:  # It did not get our answer, and has called again.
                os.close(found[rank])
            found[rank] = os.dup(line.socket.fileno())
            line.send("welcome")

        place = members.index(self.rank) if self.rank in members else 0
        try:
            with contextlib.closing(lines.Door(key, take)) as door:
                ports = self.share("port", self._open(door) if self.rank in members else None)
                for rank in members[:place]:
                    found[rank] = self._call(rank, Address(self.ips[rank], ports[rank]), key)
                self.share("linked", None)
        except BaseException:
            for descriptor in found.values():
                os.close(descriptor)
            raise
        return [found.get(rank, -1) for rank in members]

    def _open(self, door: lines.Door) -> int:
        ip = self.ips[self.rank]
        family = socket.AF_INET6 if ":" in ip else socket.AF_INET
        try:
            door.open(socket.create_server((ip, 0), family=family, backlog=self.size + 16))
        except OSError as error:
            raise ClusterConfigError(
                f"{self.names[self.rank]} cannot listen on {ip} ({error.strerror}). Choose its "
                f"network with {INTERFACE_VARIABLE}."
            ) from None
        return int(door.listeners[0].getsockname()[1])

    def _call(self, rank: int, address: Address, key: str) -> int:
        wait = StartWait(self.names, self.rank, self.channel.timeout)
        wait.missing = [rank]
        while True:
            try:
                with contextlib.closing(lines.call(address, key, self.rank)[0]) as line:
                    return os.dup(line.socket.fileno())
            except lines.BROKEN as error:
                wait.hint = (
                    f"It has come, but connecting to it at {address} failed: {error}. Open the "
                    f"ports between the hosts, or choose another network with {INTERFACE_VARIABLE}."
                )
            self.channel.refresh()
            self.channel.require_all_there()
            wait.check()
            time.sleep(self.channel.period)

    def settle(self) -> None:
        """Ends the meeting, once all workers have what they need of it."""
        for connection in self._neighbourly:
            connection.close()
        self.share("connected", None)
