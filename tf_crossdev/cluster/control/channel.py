"""The control channel, through which workers meet and exchange heartbeats. It carries no tensor."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from multiprocessing import AuthenticationError
from typing import Any

from tf_crossdev._util import log
from tf_crossdev.cluster import Address, Cluster, job_keys
from tf_crossdev.cluster.control import connections, handshake, listening, messages, schemas
from tf_crossdev.cluster.control.coordinator import Coordinator
from tf_crossdev.cluster.control.startup_wait import StartupWait
from tf_crossdev.cluster.spec import derive_key
from tf_crossdev.errors import (
    ClusterConfigError,
    CrossDevError,
    WorkerLostError,
    WorkerTimeoutError,
)

# How long an earlier job, which had another key, may take to free worker 0's address.
_SECONDS_WITH_ANOTHER_KEY = 5.0
_GENERATION = schemas.integer(0, 2**62)

# By job: the number and the token of the generation that this process was last in.
_latest: dict[str, tuple[int, str]] = {}


class Channel:
    """One worker's end of the channel, for one generation of workers and one thread at a time."""

    def __init__(self, cluster: Cluster, timeout: float, *, local: bool = False) -> None:
        """Returns when all workers have connected. With `local`, they use no TCP port."""
        self.cluster, self.rank, self.timeout = cluster, cluster.rank, timeout
        self.names = [cluster.name(rank) for rank in range(cluster.size)]
        self.heartbeat_period = 0.1 * max(1, cluster.size / 64)  # Between two heartbeats.
        self.gone: set[int] = set()  # Their connections have closed.
        self.silent: set[int] = set()  # Their connections are open, but nothing comes.
        self._silence = max(1.0, 10 * self.heartbeat_period)
        self._posts: dict[str, dict[int, Any]] = {}
        self._own: dict[str, Any] = {}
        self._updates: dict[str, Any] = {}
        self._version = 0
        self._asked_at: float | None = None
        self._coordinator: Coordinator | None = None
        self._connection: connections.Connection | None = None
        self._is_answer = messages.answer(cluster.size)
        self._key = job_keys.job_key(cluster, local=local)
        with self.closed_on_error():
            self._meet(local)

    def _meet(self, local: bool) -> None:
        cluster = self.cluster
        last_number, last_token = _latest.get(cluster.identity, (0, ""))
        if cluster.rank == 0:
            self._coordinator = Coordinator(cluster, self.heartbeat_period, self._silence)
            self.token = self._coordinator.token
            numbers = self._accept_workers(self._coordinator, local, last_number)
            own_ips = sorted(self._coordinator.reached_at)
        else:
            self._connection, self.token = self._call_worker_0(local, last_token)
            _latest[cluster.identity] = last_number, self.token
            numbers = self.share("generation", last_number, _GENERATION)
            own_ips = [] if local else [self._connection.socket.getsockname()[0]]
        self.generation: int = max(numbers) + 1
        _latest[cluster.identity] = self.generation, self.token

        # A worker is reached over the network by which it has reached worker 0. If that was the
        # loopback, it is on worker 0's host.
        outward = next((ip for ip in own_ips if not listening.is_loopback(ip)), None)
        own_ip = None if local else listening.interface_address() or outward
        ips = self.share("address", own_ip, schemas.optional(schemas.ip_address))
        self.ips: list[str] = [ip or ips[0] or "127.0.0.1" for ip in ips]
        if len(cluster.addresses) < cluster.size and not local:
            self.names = [f"worker {rank} ({ip})" for rank, ip in enumerate(self.ips)]

    def key_for(self, purpose: str) -> str:
        """Returns a key that this generation's workers share without sending it."""
        return derive_key(self._key, purpose, self.token)

    def _accept_workers(self, coordinator: Coordinator, local: bool, number: int) -> list[int]:
        acceptor, unreachable, refusal = coordinator.acceptor, "", ""
        if local:
            listening.listen_locally(acceptor, self.cluster, self._key)

        def listen(wait: StartupWait) -> None:
            nonlocal unreachable, refusal
            if unreachable or not acceptor.listeners:
                unreachable = listening.listen(acceptor, self.cluster, self._key)
            if acceptor.refused and not refusal:  # It may be a stranger, so we go on waiting.
                refusal = (
                    f"A process on {acceptor.refused} was refused, since it has another key. It "
                    f"may be a worker of this job. {job_keys.key_sharing_advice(self.cluster)}"
                )
                log.warning(refusal)
            wait.hint = f"{unreachable} {refusal}".strip()

        try:
            return self.share("generation", number, _GENERATION, meanwhile=listen)
        except WorkerTimeoutError as error:
            raise (error if acceptor.listeners else ClusterConfigError(str(error))) from None

    def _call_worker_0(self, local: bool, left: str) -> tuple[connections.Connection, str]:
        cluster, first = self.cluster, self.cluster.addresses[0]
        wait = StartupWait(self.names, cluster.rank, self.timeout)
        places: list[tuple[Address | str, str]] = [
            (Address(first.host, port), key)
            for port, key in listening.ports_with_keys(cluster, first.port, self._key)
        ]
        if local:
            places = [(connections.local_name(cluster.identity), self._key)]
        hello = {"version": messages.VERSION, "rank": cluster.rank, "left": left}
        refusal, not_refused_at = "", time.monotonic()
        attempts = itertools.cycle(places)
        while True:
            hint, is_refused = "", False
            try:
                if welcomed := _ask_to_join(*next(attempts), hello):
                    return welcomed
            except AuthenticationError as error:
                hint = "What answers at its address belongs to another job or cluster."
                is_refused = handshake.is_of_job(error.args[1], cluster.description)
            except connections.BROKEN as error:
                hint = "" if local else f"Connecting to it failed: {error}."
            if is_refused and not refusal:
                refusal = (
                    f"{self.names[0]} has another key than {self.names[cluster.rank]}, or what "
                    f"answers there belongs to another job. {job_keys.key_sharing_advice(cluster)}"
                )
                log.warning(refusal)
            # A refusal proves nothing. It is final only if worker 0 has no other place to go to.
            if not is_refused or len(places) > 1:
                not_refused_at = time.monotonic()
            elif time.monotonic() - not_refused_at > _SECONDS_WITH_ANOTHER_KEY:
                raise ClusterConfigError(refusal)
            wait.hint = refusal or hint
            wait.check()
            time.sleep(self.heartbeat_period / (10 if local else 2 * len(places)))

    def post(self, topic: str, value: Any) -> None:
        """Publishes this worker's value on a topic, with the next `heartbeat`."""
        if topic not in self._own or self._own[topic] != value:
            self._own[topic] = self._updates[topic] = value

    def posted(self, topic: str) -> dict[int, Any]:
        return self._posts.get(topic, {})

    def heartbeat(self, awaits: str = "") -> None:
        """Sends our updates and receives those of the other workers. It waits only briefly."""
        request = {"version": self._version, "updates": self._updates, "awaits": awaits}
        if self._coordinator is not None:
            self._updates = {}
            self._apply(self._coordinator.exchange(0, request))
        elif self._connection is not None and 0 not in self.gone:
            try:
                if self._asked_at is None:
                    self._connection.send(request)
                    self._updates, self._asked_at = {}, time.monotonic()
                try:
                    answer = self._connection.receive(
                        messages.MAX_ANSWER_BYTES, self.heartbeat_period
                    )
                except connections.StillWaiting:
                    if time.monotonic() - self._asked_at > self._silence:
                        self.silent = {0}
                else:
                    self._apply(schemas.require(answer, self._is_answer, "an answer"))
                    self._asked_at = None
            except connections.BROKEN as error:
                if isinstance(error, ValueError):
                    log.warning(f"dropped {self.names[0]}: {error}.")
                self.gone.add(0)
                self._connection.hang_up()

    def _apply(self, answer: dict[str, Any]) -> None:
        self._version = answer["version"]
        for topic, rank, value in answer["posts"]:
            self._posts.setdefault(topic, {})[rank] = value
        self.gone, self.silent = set(answer["gone"]), set(answer["silent"])

    def share(
        self,
        topic: str,
        value: Any,
        schema: schemas.Schema = schemas.anything,
        *,
        meanwhile: Callable[[StartupWait], None] = lambda _: None,
    ) -> list[Any]:
        """Waits for every worker's value on the topic, checks them, and returns them by rank."""
        self.post(topic, value)
        wait = StartupWait(self.names, self.rank, self.timeout)
        while True:
            meanwhile(wait)
            self.heartbeat(topic)
            wait.missing = [r for r in range(self.cluster.size) if r not in self.posted(topic)]
            if not wait.missing:
                break
            self.raise_if_any_is_lost()
            wait.check()
        values = [self.posted(topic)[rank] for rank in range(self.cluster.size)]
        for name, theirs in zip(self.names, values, strict=True):
            if not schema(theirs):
                raise CrossDevError(
                    f"{name} has sent {theirs!r:.200} for {topic!r}, which is malformed. "
                    "Install the same version of tf_crossdev on every host."
                )
        return values

    def raise_if_any_is_lost(self) -> None:
        for rank, report in self.posted("error").items():
            raise messages.error_from(report, rank, self.names[rank])
        for rank in sorted(self.gone):
            message = f"{self.names[rank]} left before all workers had started."
            raise WorkerLostError(message, ranks=[rank])

    @contextlib.contextmanager
    def closed_on_error(self) -> Iterator[None]:
        """Closes the channel on an error, and reports ours to the workers that wait in `share`."""
        with contextlib.ExitStack() as on_error:
            on_error.callback(self.close)
            try:
                yield
            except CrossDevError as error:
                if not self.posted("error"):
                    self.post("error", messages.report_of(error))
                    for _ in range(2):  # The first may only receive an earlier answer.
                        self.heartbeat()
                self.close(linger=20 * self.heartbeat_period)
                raise
            on_error.pop_all()

    def close(self, linger: float = 0) -> None:
        """Closes it. Worker 0 first waits up to `linger` seconds for the others to hang up."""
        if self._coordinator is not None:
            self._coordinator.close(linger)
        if self._connection is not None:
            self._connection.close()
        self._coordinator = self._connection = None


def _ask_to_join(
    where: Address | str, key: str, hello: dict[str, Any]
) -> tuple[connections.Connection, str] | None:
    """Returns the connection and the generation's token, or None if worker 0 is not ready."""
    connection, answer = connections.call(where, key, hello)
    if messages.welcome(answer) and "token" in answer:
        return connection, answer["token"]
    connection.close()
    if "error" in schemas.require(answer, messages.welcome, "its answer"):
        raise ClusterConfigError(answer["error"])
    return None
