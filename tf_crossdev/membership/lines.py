"""Connections whose two ends have proved that they belong to one job.

Python's `multiprocessing.connection` makes the proof, and frames the messages, which are JSON.
"""

import contextlib
import json
import multiprocessing.connection as connections
import os
import socket
import struct
import threading
import weakref
from collections.abc import Callable
from multiprocessing import AuthenticationError
from typing import Any

from tf_crossdev.cluster import Address
from tf_crossdev.errors import CrossDevError

BROKEN = (OSError, EOFError, AuthenticationError, AssertionError, ValueError)
_MAX_MESSAGE_BYTES = 1 << 30
_HANDSHAKE_SECONDS = 5.0

_sockets: weakref.WeakSet[Any] = weakref.WeakSet()


def _close_in_child() -> None:
    """A forked data loader must not keep a dead worker's connections open."""
    for inherited in list(_sockets):
        inherited.close()


os.register_at_fork(after_in_child=_close_in_child)


def local_name(place: str) -> str:
    """Of an abstract Unix socket, which leaves nothing behind in a file system."""
    return f"\0tf_crossdev-{os.geteuid()}-{place}"


def is_other_user(connection: socket.socket) -> bool:
    """Anyone in the network namespace can reach an abstract socket, so both ends ask this."""
    if connection.family != socket.AF_UNIX:
        return False
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return bool(struct.unpack("iII", credentials)[1] != os.geteuid())


class Line:
    def __init__(self, connected: socket.socket) -> None:
        connected.settimeout(None)
        if connected.family != socket.AF_UNIX:
            connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connected
        self.pipe = connections.Connection(os.dup(connected.fileno()))
        _sockets.update([self.socket, self.pipe])

    def prove(self, key: str, *, accepting: bool) -> None:
        steps = [connections.deliver_challenge, connections.answer_challenge]
        impatient = threading.Timer(_HANDSHAKE_SECONDS, self.hang_up)
        impatient.start()
        try:
            for step in steps if accepting else reversed(steps):
                step(self.pipe, key.encode())
        finally:
            impatient.cancel()

    def send(self, message: Any) -> None:
        self.pipe.send_bytes(json.dumps(message).encode())

    def receive(self) -> Any:
        return json.loads(self.pipe.recv_bytes(_MAX_MESSAGE_BYTES))

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.pipe.close()
        self.socket.close()


def call(where: Address | str, key: str, hello: Any) -> tuple[Line, Any]:
    """With the answer to `hello`. A text is a `local_name`. Raises one of `BROKEN`."""
    with contextlib.ExitStack() as on_error:
        if isinstance(where, Address):
            connected = socket.create_connection((where.host, where.port), 1.0)
            on_error.enter_context(connected)
        else:
            connected = on_error.enter_context(socket.socket(socket.AF_UNIX))
            connected.connect(where)
        if is_other_user(connected):
            raise CrossDevError("Another user's process poses as worker 0; use other ports.")
        line = on_error.enter_context(contextlib.closing(Line(connected)))
        line.prove(key, accepting=False)
        line.send(hello)
        answer = line.receive()
        on_error.pop_all()
    return line, answer


class Door:
    """Lets in who proves the key. Each caller has a thread, so a stray one delays nobody."""

    def __init__(self, key: str, serve: Callable[[Line, Any], None]) -> None:
        """`serve` gets a line with its `hello`. The line is closed when that returns."""
        self._key, self._serve = key, serve
        self.listeners: list[socket.socket] = []
        self._porters: list[threading.Thread] = []

    def open(self, listener: socket.socket) -> None:
        self.listeners.append(listener)
        _sockets.add(listener)
        self._porters.append(threading.Thread(target=self._accept, args=(listener,), daemon=True))
        self._porters[-1].start()

    def _accept(self, listener: socket.socket) -> None:
        while listener in self.listeners:
            with contextlib.suppress(OSError):  # The caller has gone again, or we have closed.
                connected, _ = listener.accept()
                threading.Thread(target=self._greet, args=(connected,), daemon=True).start()

    def _greet(self, connected: socket.socket) -> None:
        with connected, contextlib.suppress(*BROKEN), contextlib.closing(Line(connected)) as line:
            if not is_other_user(connected):
                line.prove(self._key, accepting=True)
                self._serve(line, line.receive())

    def close(self) -> None:
        listeners, self.listeners = self.listeners, []
        for listener in listeners:
            with contextlib.suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)
            listener.close()
        while self._porters:  # An address is taken for as long as a thread waits at it.
            self._porters.pop().join(1)
