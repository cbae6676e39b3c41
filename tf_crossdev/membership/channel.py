"""The control channel, through which workers meet and exchange heartbeats. It carries no tensor."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from multiprocessing import AuthenticationError
from typing import Any, NamedTuple

from tf_crossdev.cluster import Address, Cluster
from tf_crossdev.errors import (
    ClusterConfigError,
    CrossDevError,
    WorkerLostError,
    WorkerTimeoutError,
    error_named,
)
from tf_crossdev.membership import lines, listening
from tf_crossdev.membership.board import VERSION, Board
from tf_crossdev.membership.waiting import StartWait


class _Past(NamedTuple):
    number: int = 0
    token: str = ""


_latest: dict[str, _Past] = {}  # The generation that this process was last in, by the job.


class Channel:
    """One worker's end, for one generation of workers. It is for one thread at a time."""

    def __init__(self, cluster: Cluster, timeout: float, *, local: bool = False) -> None:
        """Returns when all workers have come. Those of a `local` one meet without a TCP port."""
        self.cluster, self.timeout = cluster, timeout
        self.names = [cluster.name(rank) for rank in range(cluster.size)]
        self.period = 0.1 * max(1, cluster.size / 64)  # Between two heartbeats.
        self.gone: set[int] = set()  # Their connections have closed.
        self.silent: set[int] = set()  # Their connections are open, but nothing comes.
        self._silence = max(1.0, 10 * self.period)
        self._notices: dict[str, dict[int, Any]] = {}
        self._own: dict[str, Any] = {}
        self._news: dict[str, Any] = {}
        self._version = 0
        self._asked_at: float | None = None
        self._board: Board | None = None
        self._line: lines.Line | None = None
        with self.closed_on_error():
            self._meet(local)

    def _meet(self, local: bool) -> None:
        cluster, past = self.cluster, _latest.get(self.cluster.identity, _Past())
        if cluster.rank == 0:
            self._board = Board(cluster, self.period, self._silence)
            self.token = self._board.token
            numbers = self._receive_all(self._board, local, past.number)
            own_ends = sorted(self._board.reached_at)
        else:
            self._line, self.token = self._call_worker_0(local, past.token)
            _latest[cluster.identity] = past._replace(token=self.token)
            numbers = self.share("came", past.number)
            own_ends = [] if local else [self._line.socket.getsockname()[0]]
        self.number: int = max(numbers) + 1
        _latest[cluster.identity] = _Past(self.number, self.token)

        # A worker is reached over the network by which it has reached worker 0. If that was the
        # loopback, it is on worker 0's host.
        outward = next((ip for ip in own_ends if not listening.is_loopback(ip)), None)
        ips = self.share("address", None if local else listening.interface_address() or outward)
        self.ips: list[str] = [ip or ips[0] or "127.0.0.1" for ip in ips]
        if len(cluster.addresses) < cluster.size and not local:
            self.names = [f"worker {rank} ({ip})" for rank, ip in enumerate(self.ips)]

    def _receive_all(self, board: Board, local: bool, number: int) -> list[int]:
        if local:
            listening.listen_locally(board.door, self.cluster)
            return self.share("came", number)

        def listen(wait: StartWait) -> None:
            if wait.hint or not board.door.listeners:
                wait.hint = listening.listen(board.door, self.cluster)

        try:
            return self.share("came", number, meanwhile=listen)
        except WorkerTimeoutError as error:
            raise (error if board.door.listeners else ClusterConfigError(str(error))) from None

    def _call_worker_0(self, local: bool, left: str) -> tuple[lines.Line, str]:
        cluster, first = self.cluster, self.cluster.addresses[0]
        wait = StartWait(self.names, cluster.rank, self.timeout)
        ports = itertools.cycle(range(first.port, first.port + 1 + cluster.spare_ports))
        hello = {"version": VERSION, "rank": cluster.rank, "left": left}
        while True:
            where = (
                lines.local_name(cluster.identity) if local else Address(first.host, next(ports))
            )
            try:
                line, answer = lines.call(where, cluster.identity, hello)
                if "token" in answer:
                    return line, answer["token"]
                line.close()
                if "error" in answer:
                    raise ClusterConfigError(answer["error"])
            except AuthenticationError:
                wait.hint = "What answers at its address belongs to another job."
            except lines.BROKEN as error:
                wait.hint = "" if local else f"Connecting to it failed: {error}."
            wait.check()
            time.sleep(self.period / (10 if local else 2 + 2 * cluster.spare_ports))

    def post(self, topic: str, value: Any) -> None:
        """It goes out with the next `refresh`."""
        if topic not in self._own or self._own[topic] != value:
            self._own[topic] = self._news[topic] = value

    def posted(self, topic: str) -> dict[int, Any]:
        return self._notices.get(topic, {})

    def refresh(self, awaits: str = "") -> None:
        """One heartbeat: sends our news and takes in the others'. It waits only briefly."""
        request = {"version": self._version, "news": self._news, "awaits": awaits}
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
            except lines.BROKEN:
                self.gone.add(0)

    def _take_in(self, answer: dict[str, Any]) -> None:
        self._version = answer["version"]
        for topic, rank, value in answer["notices"]:
            self._notices.setdefault(topic, {})[rank] = value
        self.gone, self.silent = set(answer["gone"]), set(answer["silent"])

    def share(
        self, topic: str, value: Any, meanwhile: Callable[[StartWait], None] = lambda _: None
    ) -> list[Any]:
        """Waits until all workers have said something on the topic, and returns that by rank."""
        self.post(topic, value)
        wait = StartWait(self.names, self.cluster.rank, self.timeout)
        while True:
            meanwhile(wait)
            self.refresh(topic)
            wait.missing = [r for r in range(self.cluster.size) if r not in self.posted(topic)]
            if not wait.missing:
                return [self.posted(topic)[rank] for rank in range(self.cluster.size)]
            self.require_all_there()
            wait.check()

    def require_all_there(self) -> None:
        for rank, (kind, message) in self.posted("error").items():
            raise error_named(kind, WorkerLostError)(f"{self.names[rank]} has given up: {message}")
        for rank in sorted(self.gone):
            raise WorkerLostError(f"{self.names[rank]} left before all workers had started.")

    @contextlib.contextmanager
    def closed_on_error(self) -> Iterator[None]:
        """Also tells the workers that wait in `share` why this one will not come."""
        with contextlib.ExitStack() as on_error:
            on_error.callback(self.close)
            try:
                yield
            except CrossDevError as error:
                if not self.posted("error"):
                    self.post("error", [type(error).__name__, str(error)])
                    for _ in range(2):  # The first may only take in an earlier answer.
                        self.refresh()
                self.close(linger=20 * self.period)
                raise
            on_error.pop_all()

    def close(self, linger: float = 0) -> None:
        """Worker 0 gives the others so many seconds to read the board and hang up."""
        if self._board is not None:
            self._board.await_departures(linger)
        for end in (self._board, self._line):
            if end is not None:
                end.close()
        self._board = self._line = None
