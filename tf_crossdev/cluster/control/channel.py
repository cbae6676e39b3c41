"""The control channel, through which workers meet and exchange heartbeats. It carries no tensor."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from multiprocessing import AuthenticationError
from typing import Any, NamedTuple

from tf_crossdev._util import log
from tf_crossdev.cluster import Address, Cluster, job_keys
from tf_crossdev.cluster.control import connections, handshake, listening, messages, schemas
from tf_crossdev.cluster.control.server import Board
from tf_crossdev.cluster.control.startup_wait import StartWait
from tf_crossdev.cluster.spec import derive
from tf_crossdev.errors import (
    ClusterConfigError,
    CrossDevError,
    WorkerLostError,
    WorkerTimeoutError,
    error_named,
)

# So long may an earlier job, which had another key, take to leave worker 0's address.
_SECONDS_WITH_ANOTHER_KEY = 5.0
_GENERATION = schemas.integer(0, 2**62)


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
        self._line: connections.Line | None = None
        self._is_answer = messages.answer(cluster.size)
        self._key = job_keys.job_key(cluster, local=local)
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
            numbers = self.share("came", past.number, _GENERATION)
            own_ends = [] if local else [self._line.socket.getsockname()[0]]
        self.number: int = max(numbers) + 1
        _latest[cluster.identity] = _Past(self.number, self.token)

        # A worker is reached over the network by which it has reached worker 0. If that was the
        # loopback, it is on worker 0's host.
        outward = next((ip for ip in own_ends if not listening.is_loopback(ip)), None)
        own_ip = None if local else listening.interface_address() or outward
        ips = self.share("address", own_ip, schemas.optional(schemas.ip_address))
        self.ips: list[str] = [ip or ips[0] or "127.0.0.1" for ip in ips]
        if len(cluster.addresses) < cluster.size and not local:
            self.names = [f"worker {rank} ({ip})" for rank, ip in enumerate(self.ips)]

    def key_for(self, purpose: str) -> str:
        """Returns a key that this generation's workers share without sending it."""
        return derive(self._key, purpose, self.token)

    def _receive_all(self, board: Board, local: bool, number: int) -> list[int]:
        acceptor, unreachable, refusal = board.acceptor, "", ""
        if local:
            listening.listen_locally(acceptor, self.cluster, self._key)

        def listen(wait: StartWait) -> None:
            nonlocal unreachable, refusal
            if unreachable or not acceptor.listeners:
                unreachable = listening.listen(acceptor, self.cluster, self._key)
            if acceptor.refused and not refusal:  # It may be a stranger, so we go on waiting.
                refusal = (
                    f"A process on {acceptor.refused} was refused, since it has another key. It "
                    f"may be a worker of this job. {job_keys.how_to_share(self.cluster)}"
                )
                log.warning(refusal)
            wait.hint = f"{unreachable} {refusal}".strip()

        try:
            return self.share("came", number, _GENERATION, meanwhile=listen)
        except WorkerTimeoutError as error:
            raise (error if acceptor.listeners else ClusterConfigError(str(error))) from None

    def _call_worker_0(self, local: bool, left: str) -> tuple[connections.Line, str]:
        cluster, first = self.cluster, self.cluster.addresses[0]
        wait = StartWait(self.names, cluster.rank, self.timeout)
        places: list[tuple[Address | str, str]] = [
            (Address(first.host, port), key)
            for port, key in listening.ports_with_keys(cluster, first.port, self._key)
        ]
        if local:
            places = [(connections.local_name(cluster.identity), self._key)]
        hello = {"version": messages.VERSION, "rank": cluster.rank, "left": left}
        refusal, not_refused_at = "", time.monotonic()
        turns = itertools.cycle(places)
        while True:
            hint, is_refused = "", False
            try:
                if welcomed := _ask_to_join(*next(turns), hello):
                    return welcomed
            except AuthenticationError as error:
                hint = "What answers at its address belongs to another job or cluster."
                is_refused = handshake.is_of_job(error.args[1], cluster.description)
            except connections.BROKEN as error:
                hint = "" if local else f"Connecting to it failed: {error}."
            if is_refused and not refusal:
                refusal = (
                    f"{self.names[0]} has another key than {self.names[cluster.rank]}, or what "
                    f"answers there belongs to another job. {job_keys.how_to_share(cluster)}"
                )
                log.warning(refusal)
            # A refusal proves nothing. It is final only if worker 0 has no other place to go to.
            if not is_refused or len(places) > 1:
                not_refused_at = time.monotonic()
            elif time.monotonic() - not_refused_at > _SECONDS_WITH_ANOTHER_KEY:
                raise ClusterConfigError(refusal)
            wait.hint = refusal or hint
            wait.check()
            time.sleep(self.period / (10 if local else 2 * len(places)))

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
                try:
                    answer = self._line.receive(messages.MAX_ANSWER_BYTES, self.period)
                except connections.NotYet:
                    if time.monotonic() - self._asked_at > self._silence:
                        self.silent = {0}
                else:
                    self._take_in(schemas.require(answer, self._is_answer, "an answer"))
                    self._asked_at = None
            except connections.BROKEN as error:
                if isinstance(error, ValueError):
                    log.warning(f"dropped {self.names[0]}: {error}.")
                self.gone.add(0)
                self._line.hang_up()

    def _take_in(self, answer: dict[str, Any]) -> None:
        self._version = answer["version"]
        for topic, rank, value in answer["notices"]:
            self._notices.setdefault(topic, {})[rank] = value
        self.gone, self.silent = set(answer["gone"]), set(answer["silent"])

    def share(
        self,
        topic: str,
        value: Any,
        schema: schemas.Schema = schemas.anything,
        *,
        meanwhile: Callable[[StartWait], None] = lambda _: None,
    ) -> list[Any]:
        """Waits for every worker's value on the topic, checks them, and returns them by rank."""
        self.post(topic, value)
        wait = StartWait(self.names, self.cluster.rank, self.timeout)
        while True:
            meanwhile(wait)
            self.refresh(topic)
            wait.missing = [r for r in range(self.cluster.size) if r not in self.posted(topic)]
            if not wait.missing:
                break
            self.require_all_there()
            wait.check()
        values = [self.posted(topic)[rank] for rank in range(self.cluster.size)]
        for name, theirs in zip(self.names, values, strict=True):
            if not schema(theirs):
                raise CrossDevError(
                    f"{name} has sent {theirs!r:.200} for {topic!r}, which is malformed. "
                    "Install the same version of tf_crossdev on every host."
                )
        return values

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


def _ask_to_join(
    where: Address | str, key: str, hello: dict[str, Any]
) -> tuple[connections.Line, str] | None:
    """Returns the line and the generation's token, or None if worker 0 is not ready for us."""
    line, answer = connections.call(where, key, hello)
    if messages.welcome(answer) and "token" in answer:
        return line, answer["token"]
    line.close()
    if "error" in schemas.require(answer, messages.welcome, "its answer"):
        raise ClusterConfigError(answer["error"])
    return None
