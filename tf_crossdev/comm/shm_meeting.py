"""Brings a host's workers together and hands them their shared memory.

The first worker listens on an abstract Unix socket and sends an anonymous file to each that
connects. Neither has a name in a file system, so a crash leaves nothing behind. Anyone in the
network namespace can reach such a socket, so both ends check the other's user id.
"""

import contextlib
import errno
import json
import os
import select
import socket
import struct
import time
from collections.abc import Callable, Sequence
from typing import Any

from tf_crossdev.cluster.waiting import StartWait, running_twice
from tf_crossdev.errors import (
    ClusterConfigError,
    CrossDevError,
    WorkerLostError,
    WorkerTimeoutError,
    error_named,
)

_VERSION = 1  # Of this exchange and of the shared memory's layout.


def socket_name(place: str) -> str:
    return f"\0tf_crossdev-{os.geteuid()}-{place}"


def meet(
    place: str,
    rank: int,
    names: Sequence[str],
    timeout: float,
    memory_bytes: int,
    attach: Callable[[int], None],
) -> int:
    """Returns when all workers have attached, with the number of cores they have between them.

    `attach` takes over the memory's file descriptor.
    """
    wait = _Wait(names, rank, timeout)
    with contextlib.ExitStack() as sockets:
        if rank == 0:
            return _Host(socket_name(place), wait, sockets).run(memory_bytes, attach)
        return _visit(socket_name(place), wait, sockets, attach)


class _Wait(StartWait):
    def readable(self, sockets: Sequence[socket.socket]) -> list[socket.socket]:
        poll = select.poll()
        for one in sockets:
            poll.register(one, select.POLLIN)
        while not (ready := dict(poll.poll(50))):
            self.check()
        return [one for one in sockets if one.fileno() in ready]


def _new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def _is_our_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return bool(struct.unpack("iII", credentials)[1] == os.geteuid())


def _send(connection: socket.socket, files: Sequence[int] = (), **message: Any) -> None:
    with contextlib.suppress(ConnectionError):  # A lost peer shows when we next read from it.
        socket.send_fds(connection, [json.dumps(message).encode()], files)


def _receive(connection: socket.socket) -> tuple[dict[str, Any], list[int]]:
    """The message is empty when the peer has gone."""
    try:
        data, files, _, _ = socket.recv_fds(connection, 1 << 16, 1)
    except ConnectionError:
        return {}, []
    for file in files:
        os.set_inheritable(file, False)
    return json.loads(data or b"{}"), files


class _Host:
    def __init__(self, name: str, wait: _Wait, sockets: contextlib.ExitStack) -> None:
        self._wait, self._sockets = wait, sockets
        self._guests: dict[socket.socket, int | None] = {}  # Their ranks, once they have said.
        self._cores = set(os.sched_getaffinity(0))
        wait.missing = list(range(1, len(wait.names)))
        self._listener = sockets.enter_context(_new_socket())
        try:
            self._listener.bind(name)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            raise ClusterConfigError(running_twice(wait.names[0])) from None
        self._listener.listen(len(wait.names))

    def run(self, memory_bytes: int, attach: Callable[[int], None]) -> int:
        memory = os.memfd_create("tf_crossdev")
        os.fchmod(memory, 0o600)
        os.ftruncate(memory, memory_bytes)
        attach(memory)
        try:
            while self._wait.missing:
                self._wait.check()
                for ready in self._wait.readable([self._listener, *self._guests]):
                    if ready is self._listener:
                        self._admit()
                    else:
                        self._hear(ready, memory)
        except (WorkerLostError, WorkerTimeoutError) as error:
            self._listener.close()
            self._tell_all(error=str(error), kind=type(error).__name__)
            raise
        # Closed first, or a quick guest could come back to it for the job's next group.
        self._listener.close()
        self._tell_all(cores=len(self._cores))
        return len(self._cores)

    def _admit(self) -> None:
        guest, _ = self._listener.accept()
        if _is_our_user(guest):
            self._guests[self._sockets.enter_context(guest)] = None
        else:
            guest.close()

    def _hear(self, guest: socket.socket, memory: int) -> None:
        message, _ = _receive(guest)
        rank, names = self._guests[guest], self._wait.names
        if rank is None:
            rank = message.get("rank", -1)
            if message.get("version") != _VERSION or rank not in range(1, len(names)):
                self._turn_away(guest, f"{names[0]} runs another version of tf_crossdev.")
            elif rank in self._guests.values():
                self._turn_away(guest, running_twice(names[rank]))
            else:
                self._guests[guest] = rank
                _send(guest, [memory], missing=self._wait.missing)
        elif "timeout" in message:  # The guest has left, but is not the one at fault.
            raise WorkerTimeoutError(message["timeout"])
        elif message:
            self._cores.update(message["cores"])
            self._wait.missing.remove(rank)
            self._tell_all(missing=self._wait.missing)
        else:
            raise WorkerLostError(f"{names[rank]} left before all workers had started.")

    def _turn_away(self, guest: socket.socket, reason: str) -> None:
        _send(guest, error=reason)
        del self._guests[guest]
        guest.close()

    def _tell_all(self, **message: Any) -> None:
        for guest, rank in self._guests.items():
            if rank is not None:
                _send(guest, **message)


def _visit(
    name: str, wait: _Wait, sockets: contextlib.ExitStack, attach: Callable[[int], None]
) -> int:
    host = sockets.enter_context(_new_socket())
    while host.connect_ex(name) != 0:
        wait.check()
        time.sleep(0.01)
    if not _is_our_user(host):
        raise CrossDevError(f"Another user's process poses as {wait.names[0]}; use other ports.")
    _send(host, version=_VERSION, rank=wait.rank)
    while True:
        try:
            wait.readable([host])
        except WorkerTimeoutError as error:
            _send(host, timeout=str(error))
            raise
        message, files = _receive(host)
        if not message:
            raise WorkerLostError(f"{wait.names[0]} left before all workers had started.")
        if "error" in message:
            raise error_named(message.get("kind", ""), ClusterConfigError)(message["error"])
        if "cores" in message:
            return int(message["cores"])
        wait.missing = [rank for rank in message["missing"] if rank != wait.rank] or [0]
        if files:
            attach(files[0])
            _send(host, cores=sorted(os.sched_getaffinity(0)))
