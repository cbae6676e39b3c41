"""The control channel: a notice board, kept by worker 0 on its configured port.

Through it workers meet and exchange heartbeats; no tensor travels here. Python's
`multiprocessing.connection` frames the messages, which are JSON, and has both ends prove that they
know the job's identity.
"""

import contextlib
import json
import multiprocessing.connection as connections
import os
import socket
import threading
import time
import weakref
from collections.abc import Iterator
from multiprocessing import AuthenticationError
from typing import Any

from tf_crossdev.cluster.model import Cluster
from tf_crossdev.cluster.waiting import StartWait, running_twice
from tf_crossdev.errors import (
    ClusterConfigError,
    CrossDevError,
    WorkerLostError,
    error_named,
)

_VERSION = 1
_MAX_MESSAGE_BYTES = 1 << 30
_HANDSHAKE_SECONDS = 5.0
_BROKEN = (OSError, EOFError, AuthenticationError, AssertionError, ValueError)

_sockets: weakref.WeakSet[Any] = weakref.WeakSet()


def _close_in_child() -> None:
    """A forked data loader must not keep a dead worker's connections open."""
    for inherited in list(_sockets):
        inherited.close()


os.register_at_fork(after_in_child=_close_in_child)


class _Line:
    """A TCP connection between two processes of one job."""

    def __init__(self, connected: socket.socket) -> None:
        connected.settimeout(None)
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connected
        self.pipe = connections.Connection(os.dup(connected.fileno()))
        _sockets.update([self.socket, self.pipe])

    def prove(self, cluster: Cluster, *, accepting: bool) -> None:
        steps = [connections.deliver_challenge, connections.answer_challenge]
        impatient = threading.Timer(_HANDSHAKE_SECONDS, self.hang_up)
        impatient.start()
        try:
            for step in steps if accepting else reversed(steps):
                step(self.pipe, cluster.identity.encode())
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


class _Board:
    """On worker 0. It answers each worker's news with all that is new to that worker."""

    def __init__(self, cluster: Cluster, silence: float) -> None:
        self._cluster, self._silence = cluster, silence
        self._lock = threading.Lock()
        self._notices: dict[tuple[str, int], tuple[int, Any]] = {}  # With their versions.
        self._version = 0
        self._heard: dict[int, float] = {}
        self._gone: set[int] = set()
        self._lines: set[_Line] = set()
        address = cluster.addresses[0]
        try:
            family, *_, where = socket.getaddrinfo(
                address.host, address.port, type=socket.SOCK_STREAM
            )[0]
            self.listener = socket.create_server(where, family=family, backlog=cluster.size + 16)
        except OSError as error:
            raise ClusterConfigError(
                f"worker 0 cannot listen on {address} ({error.strerror}). The address must be one "
                "of its host's, and no other process may use the port."
            ) from None
        _sockets.add(self.listener)
        threading.Thread(target=self._accept, daemon=True).start()

    def exchange(self, rank: int, request: dict[str, Any]) -> dict[str, Any]:
        with self._lock:
            now = self._heard[rank] = time.monotonic()
            for topic, value in request["news"].items():
                self._version += 1
                self._notices[topic, rank] = self._version, value
            quiet = {r for r, heard in self._heard.items() if now - heard > self._silence}
            return {
                "version": self._version,
                "notices": [
                    [*key, value]
                    for key, (version, value) in self._notices.items()
                    if version > request["version"]
                ],
                "gone": sorted(self._gone),
                "silent": sorted(quiet - self._gone - {0}),
            }

    def await_departures(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._lines and time.monotonic() < deadline:
            time.sleep(0.01)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                connected, _ = self.listener.accept()
                threading.Thread(target=self._serve, args=(_Line(connected),), daemon=True).start()

    def _serve(self, line: _Line) -> None:
        rank = None
        with contextlib.closing(line), contextlib.suppress(*_BROKEN):
            try:
                line.prove(self._cluster, accepting=True)
                rank = self._admit(line, line.receive())
                while rank is not None:
                    line.send(self.exchange(rank, line.receive()))
            finally:
                with self._lock:
                    self._lines.discard(line)
                    self._gone.update([] if rank is None else [rank])

    def _admit(self, line: _Line, hello: dict[str, Any]) -> int | None:
        rank = hello["rank"]
        with self._lock:
            if hello["version"] != _VERSION:
                line.send({"error": "worker 0 runs another version of tf_crossdev."})
            elif rank in self._gone:  # It has come for the job's next group; ours is ending.
                line.send({"later": True})
            elif rank in self._heard:
                line.send({"error": running_twice(self._cluster.name(rank))})
            else:
                self._heard[rank] = time.monotonic()
                self._lines.add(line)
                line.send({})
                return int(rank)
        return None

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()
        with self._lock:
            for line in self._lines:
                line.hang_up()


class Channel:
    """One worker's end. It is for one thread at a time."""

    def __init__(self, cluster: Cluster, timeout: float) -> None:
        """Returns when all workers have come."""
        self.cluster = cluster
        self.names = [cluster.name(rank) for rank in range(cluster.size)]
        self.period = 0.1 * max(1, cluster.size / 64)  # Between two heartbeats.
        self.gone: set[int] = set()  # Their connections have closed.
        self.silent: set[int] = set()  # Their connections are open, but nothing comes.
        self._timeout, self._silence = timeout, max(1.0, 10 * self.period)
        self._notices: dict[str, dict[int, Any]] = {}
        self._own: dict[str, Any] = {}
        self._news: dict[str, Any] = {}
        self._version = 0
        self._asked_at: float | None = None
        self._board = self._line = None
        if cluster.rank == 0:
            self._board = _Board(cluster, self._silence)
            local = self._board.listener
        else:
            self._line = self._call_worker_0()
            local = self._line.socket
        # Where the others can reach this worker.
        self.own_host: str = cluster.own_ip() or local.getsockname()[0]
        try:
            with self.sharing_errors():
                self.hosts: list[str] = self.share("host", self.own_host)
        except BaseException:
            self.close()
            raise
        if len(cluster.addresses) < cluster.size:
            self.names = [f"worker {rank} ({host})" for rank, host in enumerate(self.hosts)]

    def _call_worker_0(self) -> _Line:
        wait, address = (
            StartWait(self.names, self.cluster.rank, self._timeout),
            self.cluster.addresses[0],
        )
        while True:
            line = None
            try:
                line = _Line(socket.create_connection((address.host, address.port), 1.0))
                line.prove(self.cluster, accepting=False)
                line.send({"version": _VERSION, "rank": self.cluster.rank})
                if not (answer := line.receive()):
                    return line
                if "error" in answer:
                    line.close()
                    raise ClusterConfigError(answer["error"])
            except AuthenticationError:
                wait.hint = "What answers at its address belongs to another job."
            except _BROKEN as error:
                wait.hint = f"Connecting to it failed: {error}."
            if line is not None:
                line.close()
            wait.check()
            time.sleep(0.05)

    def post(self, topic: str, value: Any) -> None:
        """It goes out with the next `refresh`."""
        if topic not in self._own or self._own[topic] != value:
            self._own[topic] = self._news[topic] = value

    def posted(self, topic: str) -> dict[int, Any]:
        return self._notices.get(topic, {})

    def refresh(self) -> None:
        """One heartbeat: sends our news and takes in the others'. It waits only briefly."""
        request = {"version": self._version, "news": self._news}
        if self._board is not None:
            self._news = {}
            self._take_in(self._board.exchange(0, request))
        elif self._line is not None and 0 not in self.gone:
            try:
                if self._asked_at is None:
                    self._line.send(request)
                    self._news, self._asked_at = {}, time.monotonic()
                if self._line.pipe.poll(self.period):
                    self._take_in(self._line.receive())
                    self._asked_at = None
                elif time.monotonic() - self._asked_at > self._silence:
                    self.silent = {0}
            except _BROKEN:
                self.gone.add(0)

    def _take_in(self, answer: dict[str, Any]) -> None:
        self._version = answer["version"]
        for topic, rank, value in answer["notices"]:
            self._notices.setdefault(topic, {})[rank] = value
        self.gone, self.silent = set(answer["gone"]), set(answer["silent"])

    def share(self, topic: str, value: Any) -> list[Any]:
        """Waits until all workers have said something on the topic, and returns that by rank."""
        self.post(topic, value)
        wait = StartWait(self.names, self.cluster.rank, self._timeout)
        while True:
            self.refresh()
            wait.missing = [r for r in range(self.cluster.size) if r not in self.posted(topic)]
            if not wait.missing:
                return [self.posted(topic)[rank] for rank in range(self.cluster.size)]
            for rank, (kind, message) in self.posted("error").items():
                raise error_named(kind, WorkerLostError)(
                    f"{self.names[rank]} has given up: {message}"
                )
            for rank in sorted(self.gone & {0, *wait.missing}):
                raise WorkerLostError(f"{self.names[rank]} left before all workers had started.")
            wait.check()
            time.sleep(self.period / 20)

    @contextlib.contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """Tells the workers that wait in `share` why this one will not come."""
        try:
            yield
        except CrossDevError as error:
            if not self.posted("error"):
                self.post("error", [type(error).__name__, str(error)])
                self.refresh()
            self.linger()
            raise

    def linger(self) -> None:
        """Worker 0 gives the others a moment to read the board and hang up."""
        if self._board is not None:
            self._board.await_departures(20 * self.period)

    def close(self) -> None:
        for end in (self._board, self._line):
            if end is not None:
                end.close()
        self._board = self._line = None
