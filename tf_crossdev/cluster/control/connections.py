"""Connections whose two ends have proved that they belong to one job.

A message is its length, an HMAC and JSON. The HMAC covers the message's number under a key of this
connection and direction, so whoever passes a handshake on cannot speak in it.
"""

import contextlib
import hmac
import json
import multiprocessing.connection
import os
import socket
import struct
import time
import weakref
from multiprocessing import AuthenticationError
from typing import Any

from tf_crossdev.cluster import Address
from tf_crossdev.cluster.control import handshake
from tf_crossdev.errors import CrossDevError

BROKEN = (OSError, EOFError, AuthenticationError, ValueError)
HANDSHAKE_SECONDS = 5.0
MAX_HELLO_BYTES = 1 << 10
_ANSWER_SECONDS = 60.0  # Long, since a worker that hangs up after its hello counts as gone.
_HEADER = struct.Struct("!I32s")

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def close_after_fork(opened: socket.socket) -> None:
    """Keeps a forked data loader from holding a dead worker's socket open."""
    _sockets.add(opened)


def _close_in_child() -> None:
    for inherited in list(_sockets):
        inherited.close()


os.register_at_fork(after_in_child=_close_in_child)


def local_name(place: str) -> str:
    """Returns the name of an abstract Unix socket, which leaves no file behind."""
    return f"\0tf_crossdev-{os.geteuid()}-{place}"


def is_other_user(connection: socket.socket) -> bool:
    """Returns whether the peer is another user. All in its namespace can reach a local socket."""
    if connection.family != socket.AF_UNIX:
        return False
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return bool(struct.unpack("iII", credentials)[1] != os.geteuid())


class StillWaiting(TimeoutError):
    """Our own deadline has passed. Unlike after the system's timeout, the connection is usable."""


class _Reader:
    """Reads exact numbers of bytes and never ahead, since an engine may take the socket over."""

    def __init__(self, connected: socket.socket) -> None:
        self._socket, self.data = connected, bytearray()

    def fill(self, count: int, deadline: float | None) -> None:
        """Reads until `data` is that long. After `StillWaiting` it can go on."""
        while len(self.data) < count:
            if deadline is not None:
                seconds = max(0.0, deadline - time.monotonic())
                if not multiprocessing.connection.wait([self._socket], seconds):
                    raise StillWaiting("it does not answer")
            if not (arrived := self._socket.recv(min(count - len(self.data), 1 << 16))):
                raise EOFError("it has closed the connection")
            self.data += arrived

    def take(self, count: int, deadline: float | None) -> bytes:
        self.fill(count, deadline)
        data, self.data = self.data, bytearray()
        return bytes(data)


class Connection:
    def __init__(self, connected: socket.socket, session: handshake.SessionKeys) -> None:
        connected.settimeout(None)
        if connected.family != socket.AF_UNIX:
            connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket, self._session, self._reader = connected, session, _Reader(connected)
        self._sent = self._received = 0

    def send(self, message: Any) -> None:
        self.send_bytes(json.dumps(message).encode())

    def send_bytes(self, text: bytes) -> None:
        signature = _signature(self._session.sending_key, self._sent, text)
        self._sent += 1
        self.socket.sendall(_HEADER.pack(len(text), signature) + text)

    def receive(self, max_bytes: int, seconds: float | None = None) -> Any:
        """Returns the next message. After `StillWaiting`, a further call goes on with it."""
        deadline = None if seconds is None else time.monotonic() + seconds
        self._reader.fill(_HEADER.size, deadline)
        length, signature = _HEADER.unpack_from(self._reader.data)
        if length > max_bytes:
            raise ValueError(f"it has sent {length} bytes, and the limit is {max_bytes}")
        text = self._reader.take(_HEADER.size + length, deadline)[_HEADER.size :]
        expected = _signature(self._session.receiving_key, self._received, text)
        if not hmac.compare_digest(signature, expected):
            raise ValueError("a message was changed on its way")
        self._received += 1
        try:
            return json.loads(text)
        except RecursionError:
            raise ValueError("a message is nested too deeply") from None

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.socket.close()


def _signature(key: bytes, number: int, text: bytes) -> bytes:
    return hmac.digest(key, number.to_bytes(8, "big") + text, "sha256")


def call(where: Address | str, key: str, hello: Any) -> tuple[Connection, Any]:
    """Connects to an address or a `local_name`. Returns the connection and `hello`'s answer.

    Raises one of `BROKEN`. If the keys differ, that is an AuthenticationError whose second
    argument is the server's greeting.
    """
    with contextlib.ExitStack() as on_error:
        if isinstance(where, Address):
            connected = socket.create_connection((where.host, where.port), 1.0)
            on_error.enter_context(connected)
        else:
            connected = on_error.enter_context(socket.socket(socket.AF_UNIX))
            connected.settimeout(1.0)
            connected.connect(where)
        close_after_fork(connected)
        if is_other_user(connected):
            raise CrossDevError("Another user's process poses as a worker; use other ports.")
        reader, deadline = _Reader(connected), time.monotonic() + HANDSHAKE_SECONDS
        greeting = reader.take(handshake.GREETING_BYTES, deadline)
        response, session = handshake.respond(key, greeting)
        connected.sendall(response)
        if not session.accepts(reader.take(handshake.PROOF_BYTES, deadline)):
            raise AuthenticationError("it has another key", greeting)
        connection = Connection(connected, session)
        connection.send(hello)
        answer = connection.receive(MAX_HELLO_BYTES, _ANSWER_SECONDS)
        on_error.pop_all()
    return connection, answer
