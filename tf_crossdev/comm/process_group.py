"""The state of a group of workers, which all its users in this process share."""

import atexit
import contextlib
import dataclasses
import functools
import itertools
import multiprocessing.util
import os
import secrets
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf, log
from tf_crossdev.cluster import ENGINE_VARIABLE, Cluster, blame, cores
from tf_crossdev.cluster.control.rendezvous import Rendezvous
from tf_crossdev.cluster.control.watchdog import Watchdog
from tf_crossdev.cluster.elastic import tickets
from tf_crossdev.cluster.spec import ENGINES, MAX_ELASTIC_WORKERS
from tf_crossdev.comm import engine_choice, gpus, thread_counts
from tf_crossdev.comm.communicator import Communicator
from tf_crossdev.comm.elastic import ElasticCommunicator, cannot_go_on
from tf_crossdev.comm.engine_choice import EngineRequest
from tf_crossdev.comm.engines.collective import SessionCommunicator
from tf_crossdev.comm.engines.local import LocalCommunicator
from tf_crossdev.comm.shard_server import ShardServer
from tf_crossdev.errors import ClusterConfigError, CrossDevError

_NO_GPUS = gpus.UsableGpus()
_FIXED_ENGINES = ("collective", "mpi")  # They cannot connect again with other workers.
_lock = threading.Lock()
_shared: dict[Cluster, "ProcessGroup"] = {}
_regrouped: dict[Cluster, Cluster] = {}  # The workers that a cluster has come to have.
_servers = weakref.WeakKeyDictionary[ShardServer, "ProcessGroup"]()


class ProcessGroup:
    """One generation of a job's workers, as one of them sees it. Making it waits for them all.

    Users reach it through a `GroupHandle`, so that the next generation can take its place.
    """

    def __init__(
        self,
        cluster: Cluster,
        request: EngineRequest,
        offer: gpus.UsableGpus,
        timeout: float,
        *,
        may_grow: bool = False,
    ) -> None:
        """A lone worker that `may_grow` has shared memory too, so that its steps stay valid."""
        self.origin = cluster  # The cluster as the script knows it.
        self.cluster, self.request, self.timeout = cluster, request, timeout
        self.elastic: Any = None  # The `ElasticCommunicator` that stands for `comm`, if any.
        self.ip: str | None = None  # By which other hosts reach this worker.
        self.rank, self.size = cluster.rank, cluster.size
        self.is_chief = cluster.rank == 0 and not cluster.is_evaluator
        self.users: set[GroupHandle] = set()  # The last one to close leaves the group.
        self.generation = 1
        self.own_host = [self.rank]  # The ranks of this host's workers.
        self.cpus = len(cores.usable_cpus())  # How many this worker has to itself.
        self.gpus: Sequence[str] = ()  # This worker's, if the workers have divided any.
        self.has_own_gpus = True  # Whether no two workers use the same one.
        self.has_lost_workers = False  # Known once it is closed. Late ones count too.
        self._watchdog: Watchdog | None = None
        self._server_numbers = itertools.count()
        self.comm: Communicator = LocalCommunicator()
        self._on_close = contextlib.ExitStack()
        if may_grow and cluster.size == 1:
            lone = Cluster(job=secrets.token_hex(16), one_host=True, secret=cluster.secret)
            self._connect(lone, EngineRequest("shm", True), offer)
        elif _needs_rendezvous(cluster, request):
            self._connect(cluster, request, offer)
        elif cluster.size > 1:
            self.comm = SessionCommunicator(cluster, timeout)

    def _connect(self, cluster: Cluster, request: EngineRequest, offer: gpus.UsableGpus) -> None:
        local = engine_choice.can_meet_locally(cluster, request)
        self._channel = channel = Rendezvous(cluster, self.timeout, local=local)
        self.ip = None if local else channel.ips[self.rank]
        self.generation, self.own_host = channel.generation, channel.own_host
        with channel.closed_on_error():
            self.cpus = thread_counts.divide(channel)
            self.gpus, self.has_own_gpus = gpus.take_share(channel, offer)
            self.comm, network = engine_choice.connect(channel, request, self.has_own_gpus)
        if self.comm.engine == "shm":  # The shared memory itself tells who is late or dead.
            channel.close(linger=self.timeout)
            self.comm.set_timeout(self.timeout)
            self._on_close.callback(self.comm.host.stack_reporter().close)
        else:
            self._watchdog = Watchdog(channel, self.comm, network)

    @property
    def local_rank(self) -> int:
        return self.own_host.index(self.rank)

    def set_timeout(self, seconds: float) -> None:
        self.timeout = seconds
        if self._watchdog is None:
            self.comm.set_timeout(seconds)
        else:
            self._channel.timeout = seconds

    def serve(self, shards: Sequence[tf.Variable]) -> ShardServer:
        """Lets the other workers read these variables at any time. All workers call it together."""
        key = self._channel.key_for(f"shards {next(self._server_numbers)}")
        server = ShardServer(self._channel, self.comm, key, shards)
        _servers[server] = self
        _leave_also_without_atexit(os.getpid())
        return server

    def successor(self, cluster: Cluster) -> "ProcessGroup":
        """Meets the next generation, and hands this one's users over to it."""
        self._disconnect(waits=False)
        offer = gpus.UsableGpus(self.gpus, is_chosen=True)
        group = ProcessGroup(cluster, self.request, offer, self.timeout, may_grow=True)
        group.origin, group.elastic, group.users = self.origin, self.elastic, self.users
        for user in self.users:
            user.current = group
        _shared[self.origin], _regrouped[self.origin] = group, cluster
        return group

    @property
    def has_ended(self) -> bool:
        return bool(self.elastic.has_left if self.elastic else self.comm.failure())

    def close(self) -> None:
        """Leaves the group, whoever still uses it."""
        blame.record(failure := self.comm.failure())
        self.has_lost_workers |= bool(failure and failure.ranks)
        self.users.clear()
        if _shared.get(self.origin) is self:
            del _shared[self.origin]
        is_needed = not (self.elastic and (self.elastic.members.is_dismissed or failure))
        if self.elastic is not None:
            self.elastic.leave()
        self._disconnect(waits=is_needed)

    def _disconnect(self, *, waits: bool) -> None:
        self._on_close.close()
        if self._watchdog is not None:
            self._watchdog.leave(waits=waits)
        self._watchdog = None
        self.comm.close()


class GroupHandle:
    """One user's reference to the `current` group. Keep this, and not the group or its fields."""

    def __init__(
        self,
        cluster: Cluster,
        engine: str = "auto",
        timeout: float = 600.0,
        *,
        hierarchical: bool = True,
        offer: gpus.UsableGpus = _NO_GPUS,
        min_workers: int | None = None,
    ) -> None:
        if engine == "auto":
            engine = os.environ.get(ENGINE_VARIABLE, "").strip().lower() or "auto"
        if engine not in ENGINES:
            raise ValueError(f"engine must be one of {ENGINES}, not {engine!r}.")
        if not isinstance(timeout, int | float) or not timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}.")
        if not isinstance(hierarchical, bool):
            raise ValueError(f"hierarchical must be True or False, not {hierarchical!r}.")
        request, self._is_closed = EngineRequest(engine, hierarchical), False
        is_shared = _needs_rendezvous(cluster, request) or min_workers is not None
        with _lock if is_shared else contextlib.nullcontext():
            if is_shared:
                self.current = _shared_group(cluster, request, offer, float(timeout), min_workers)
            else:
                self.current = ProcessGroup(cluster, request, offer, float(timeout))
            self.current.users.add(self)

    @property
    def comm(self) -> Communicator:
        """With `min_workers`, this one object stands for that of every generation."""
        return self.current.elastic or self.current.comm

    def require_open(self) -> None:
        if self._is_closed:
            raise CrossDevError(
                "This object is closed; make a new one to reduce again. A model can still be "
                "used inside its strategy's alone()."
            )

    @contextlib.contextmanager
    def closed_on_error(self) -> Iterator[None]:
        """Encloses the rest of a constructor, whose caller has nothing to close if it fails."""
        try:
            yield
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        with _lock:
            self._is_closed = True
            if self.current.users == {self}:
                self.current.close()
            self.current.users.discard(self)


def _needs_rendezvous(cluster: Cluster, request: EngineRequest) -> bool:
    """A lone worker needs none, and neither does a session's graph for servers that run already."""
    in_session = not _tf.executing_eagerly_outside_functions()
    return cluster.size > 1 and not (in_session and request.engine == "collective")


def _shared_group(
    cluster: Cluster,
    request: EngineRequest,
    offer: gpus.UsableGpus,
    timeout: float,
    min_workers: int | None,
) -> ProcessGroup:
    """Returns this process's group for the cluster, or a new one if that has failed."""
    if cluster in _shared and _shared[cluster].has_ended:
        _shared[cluster].close()
    if cluster not in _shared:
        _shared[cluster] = _new_group(cluster, request, offer, timeout, min_workers)
    elif min_workers is not None and _shared[cluster].elastic is None:
        log.job_warning(cannot_go_on("a group that was made without it"), cluster.rank)
    group = _shared[cluster]
    if request.engine not in ("auto", group.request.engine, *group.comm.engine.split("+")):
        raise CrossDevError(
            f"This process already works with this cluster over {group.comm.engine!r}, so it "
            f"cannot use engine={request.engine!r} as well. Close what it made earlier."
        )
    group.set_timeout(timeout)
    return group


def _new_group(
    origin: Cluster,
    request: EngineRequest,
    offer: gpus.UsableGpus,
    timeout: float,
    min_workers: int | None,
) -> ProcessGroup:
    cluster = _regrouped.get(origin, origin)
    if ticket := tickets.ticket():
        if min_workers is None:
            raise ClusterConfigError("Only a strategy with min_workers can join a running job.")
        cluster = dataclasses.replace(origin, addresses=(), rank=0, size=1)
    elif min_workers is not None and not min_workers <= cluster.size <= MAX_ELASTIC_WORKERS:
        raise ClusterConfigError(
            f"With min_workers={min_workers}, a job must start with {min_workers} to "
            f"{MAX_ELASTIC_WORKERS} workers, not {cluster.size}."
        )
    is_fixed = request.engine in _FIXED_ENGINES
    group = ProcessGroup(cluster, request, offer, timeout, may_grow=bool(min_workers) > is_fixed)
    group.origin = origin
    if ticket:  # Until it has joined, the script sees the job as it saw it on the first workers.
        group.rank, group.size, group.is_chief = origin.rank, ticket.first_size, False
        group.own_host = [*range(-ticket.local_rank, 0), origin.rank]
    engine = request.engine if is_fixed else group.comm.engine.rpartition("+")[2]
    if min_workers is not None and engine in _FIXED_ENGINES:
        log.job_warning(cannot_go_on(f"the {engine} engine"), group.rank)
    elif min_workers is not None:
        _leave_also_without_atexit(os.getpid())  # Or an error would look like a death.
        with contextlib.ExitStack() as on_error:
            on_error.callback(group.close)
            group.elastic = ElasticCommunicator(group, min_workers, ticket)
            on_error.pop_all()
    return group


@functools.cache
def _leave_also_without_atexit(process: int) -> None:
    """A process that `multiprocessing` has started ends without running the atexit handlers."""
    multiprocessing.util.Finalize(None, leave_all, exitpriority=0)


@atexit.register
def leave_all() -> None:
    """Closes all groups, so that the other workers can tell an exit from a crash.

    Then it waits until nobody can ask for this worker's shards any more.
    """
    for group in list(_shared.values()):
        group.close()
    servers = list(_servers.items())
    for server, _ in servers:
        server.release()
    for server, group in servers:
        server.close(waits=not group.has_lost_workers)
