"""Accepts connections, and serves those that authenticate with the job's key.

One thread takes all of a listener's callers through the handshake, so a stranger costs no thread,
and a descriptor only until it is needed for the next caller.
"""

import contextlib
import dataclasses
import resource
import selectors
import socket
import threading
import time
from collections.abc import Callable
from multiprocessing import AuthenticationError
from typing import Any

from tf_crossdev.cluster.control import connections, handshake
from tf_crossdev.cluster.control.connections import HANDSHAKE_SECONDS, MAX_HELLO_BYTES, Connection

_MAX_PENDING = 512  # Callers that have not finished the handshake, for each listener.


class Acceptor:
    def __init__(
        self,
        serve: Callable[[Connection, Any], None],
        peers: int,
        job: str = "",
        *,
        is_brief: bool = False,
    ) -> None:
        """`serve(connection, hello)` gets each caller, whose connection is then closed.

        `peers` is how many callers to expect, and `job` is the public id in every greeting. Unless
        `serve` is brief, it runs in a new thread, which Python 3.12 cannot start at its exit.
        """
        self.job, self._serve, self._is_brief = job, serve, is_brief
        self.listeners: list[socket.socket] = []
        self.refused: str | None = None  # The host of the latest caller with another key.
        self._threads_left = threading.Semaphore(2 * peers + 8)  # A peer may have to call again.
        self._loops: list[_HandshakeLoop] = []

    def open(self, listener: socket.socket, key: str) -> None:
        connections.close_after_fork(listener)
        listener.listen(socket.SOMAXCONN)
        self.listeners.append(listener)
        self._loops.append(_HandshakeLoop(self, listener, key))

    def open_local(self, name: str, key: str) -> None:
        self.open(socket.create_server(connections.local_name(name), family=socket.AF_UNIX), key)

    def admit(self, connected: socket.socket, session: handshake.SessionKeys) -> None:
        if not self._threads_left.acquire(blocking=False):
            connected.close()
        elif self._is_brief:
            self._greet(connected, session)
        else:
            threading.Thread(target=self._greet, args=(connected, session), daemon=True).start()

    def _greet(self, connected: socket.socket, session: handshake.SessionKeys) -> None:
        try:
            with connected, contextlib.suppress(*connections.BROKEN):
                connection = Connection(connected, session)
                connected.sendall(session.own_proof)
                hello = connection.receive(MAX_HELLO_BYTES, HANDSHAKE_SECONDS)
                self._serve(connection, hello)
        finally:
            self._threads_left.release()

    def close(self) -> None:
        while self._loops:
            self._loops.pop().stop()
        while self.listeners:
            self.listeners.pop().close()


@dataclasses.dataclass(eq=False)
class _Caller:
    socket: socket.socket
    host: str
    greeting: bytes
    deadline: float
    response: bytes = b""


class _HandshakeLoop:
    def __init__(self, acceptor: Acceptor, listener: socket.socket, key: str) -> None:
        self._acceptor, self._listener, self._key = acceptor, listener, key
        self._by_host: dict[str, list[_Caller]] = {}  # The oldest first.
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._free_slots = min(descriptors // 8, _MAX_PENDING) if descriptors > 0 else _MAX_PENDING
        self._stopping, self._stop = socket.socketpair()
        self._selector = selectors.DefaultSelector()
        listener.setblocking(False)
        for source in (listener, self._stopping):
            self._selector.register(source, selectors.EVENT_READ)
        self._thread = threading.Thread(target=self._run, name="tf_crossdev", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        with self._stopping, self._stop, self._selector:
            if self._thread.is_alive():  # It is not after a fork.
                self._stop.send(b"\0")
                self._thread.join()
            for callers in self._by_host.values():
                for caller in callers:
                    caller.socket.close()

    def _run(self) -> None:
        while True:
            ready = [key for key, _ in self._selector.select(1.0 if self._by_host else None)]
            if any(key.fileobj is self._stopping for key in ready):
                return
            for key in ready:
                if key.data:
                    self._read(key.data)
            now = time.monotonic()
            for callers in list(self._by_host.values()):
                while callers and callers[0].deadline < now:
                    self._forget(callers[0]).close()
            if any(key.fileobj is self._listener for key in ready):
                self._accept()

    def _accept(self) -> None:
        try:
            connected, address = self._listener.accept()
        except (BlockingIOError, ConnectionError):  # The caller has gone again.
            return
        except OSError:  # The process is out of descriptors.
            return self._evict_one() if self._by_host else time.sleep(0.05)
        connections.close_after_fork(connected)
        host = address[0] if isinstance(address, tuple) else "this host"
        greeting = handshake.new_greeting(self._acceptor.job)
        try:
            if connections.is_other_user(connected):
                return connected.close()
            connected.setblocking(False)
            connected.sendall(greeting)
        except OSError:
            return connected.close()
        if self._free_slots <= 0:
            self._evict_one()
        caller = _Caller(connected, host, greeting, time.monotonic() + HANDSHAKE_SECONDS)
        self._by_host.setdefault(host, []).append(caller)
        self._selector.register(connected, selectors.EVENT_READ, caller)
        self._free_slots -= 1

    def _evict_one(self) -> None:
        """Drops the oldest caller of the busiest host, so that a flood displaces only itself."""
        self._forget(max(self._by_host.values(), key=len)[0]).close()

    def _read(self, caller: _Caller) -> None:
        try:
            arrived = caller.socket.recv(handshake.RESPONSE_BYTES - len(caller.response))
            caller.response += arrived
            if arrived and len(caller.response) < handshake.RESPONSE_BYTES:
                return
            session = handshake.verify(self._key, caller.greeting, caller.response)
        except BlockingIOError:
            return
        except AuthenticationError:
            self._acceptor.refused = caller.host
            with self._forget(caller), contextlib.suppress(OSError):
                caller.socket.send(handshake.REFUSAL)
        except connections.BROKEN:
            self._forget(caller).close()
        else:
            self._acceptor.admit(self._forget(caller), session)

    def _forget(self, caller: _Caller) -> socket.socket:
        self._selector.unregister(caller.socket)
        self._by_host[caller.host].remove(caller)
        if not self._by_host[caller.host]:
            del self._by_host[caller.host]
        self._free_slots += 1
        return caller.socket
