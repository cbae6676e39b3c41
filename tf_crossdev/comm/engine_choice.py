"""Chooses a cluster's engines and connects its workers."""

import contextlib
import functools
import importlib
import math
from collections.abc import Sequence
from typing import NamedTuple

from tf_crossdev import _native
from tf_crossdev._util import log
from tf_crossdev.cluster import ENGINE_VARIABLE, Cluster, cores, mpi_world
from tf_crossdev.cluster.control import schemas
from tf_crossdev.cluster.control.rendezvous import Generation
from tf_crossdev.cluster.control.watchdog import Watchdog
from tf_crossdev.comm import cpus, gpus
from tf_crossdev.comm.communicator import Communicator
from tf_crossdev.comm.engines.hierarchical import HierarchicalCommunicator
from tf_crossdev.comm.engines.local import LocalCommunicator
from tf_crossdev.comm.engines.shm import ShmCommunicator
from tf_crossdev.errors import ClusterConfigError, CrossDevError

_OFFER = schemas.tuple_of(schemas.list_of(schemas.text), schemas.boolean)
_ABILITIES = schemas.record(
    wishes=schemas.tuple_of(schemas.text, schemas.boolean),
    lacks=schemas.dict_of(schemas.optional(schemas.text)),
)


class Wishes(NamedTuple):
    engine: str
    hierarchical: bool


class Group:
    """A Communicator, and the watchdog that it needs between hosts."""

    generation = 1
    gpus: Sequence[str] = ()  # This worker's, if the workers have divided any.

    def __init__(
        self, comm: Communicator, wishes: Wishes, watchdog: Watchdog | None = None
    ) -> None:
        self.comm, self.wishes, self._watchdog = comm, wishes, watchdog
        self.cpus = len(cores.usable())  # How many this worker has to itself.

    def set_timeout(self, seconds: float) -> None:
        if self._watchdog is None:
            self.comm.set_timeout(seconds)
        else:
            self._watchdog.timeout = seconds

    def close(self) -> None:
        if self._watchdog is not None:
            self._watchdog.leave()
            self._watchdog = None
        self.comm.close()


def connect(cluster: Cluster, wishes: Wishes, offer: gpus.Offer, timeout: float) -> Group:
    if cluster.size == 1:
        return Group(LocalCommunicator(), wishes)
    if wishes.engine == "shm":
        _native.load("shm")
    may_share = wishes.hierarchical or wishes.engine in ("auto", "shm")
    local = may_share and cluster.seems_one_host() and not _native.why_unavailable("shm")
    generation = Generation(cluster, timeout, local=local)
    with generation.channel.closed_on_error():
        own_cpus = cpus.divide(generation)
        own_gpus, by_nccl = _divide_gpus(generation, offer)
        route = _choose(generation, wishes, by_nccl, cluster.launcher == "mpiexec")
        group = _join(generation, wishes, route, timeout)
    group.comm.has_own_gpus, group.cpus = by_nccl, own_cpus
    group.generation, group.gpus = generation.number, own_gpus
    return group


def _divide_gpus(generation: Generation, offer: gpus.Offer) -> tuple[list[str], bool]:
    """This worker's, and whether all workers have their own."""
    everyones = generation.share("gpus", [list(offer.gpus), offer.is_chosen], _OFFER)
    offers = [gpus.Offer(*theirs) for theirs in everyones]
    shares = [gpus.divide([offers[rank] for rank in host]) for host in generation.hosts]
    here = shares[generation.hosts.index(generation.own_host)]
    own = here[generation.own_host.index(generation.rank)]
    is_shared = not gpus.have_one_owner(here)
    if own and not offer.is_chosen and (why := gpus.open_only(own, with_others=is_shared)):
        _advise(why)
    return own, all(map(gpus.have_one_owner, shares))


class _Route(NamedTuple):
    shares_memory: bool  # Within each host.
    network: str | None  # The engine for the rest, if there is a rest.


def _choose(generation: Generation, wishes: Wishes, by_nccl: bool, by_mpiexec: bool) -> _Route:
    names, hosts = generation.names, generation.hosts
    lacks = {"shm": _native.why_unavailable("shm")}
    if len(hosts) > 1 or lacks["shm"] or not wishes.hierarchical or wishes.engine != "auto":
        lacks["gloo"] = _native.why_unavailable("gloo")
    lacks["mpi"] = lacks["shm"] or mpi_world.why_unavailable()
    everyone = generation.share("abilities", {"wishes": list(wishes), "lacks": lacks}, _ABILITIES)
    if differing := [r for r, one in enumerate(everyone) if one["wishes"] != everyone[0]["wishes"]]:
        versions = [f"{names[r]}: {Wishes(*everyone[r]['wishes'])}" for r in (0, differing[0])]
        raise ClusterConfigError(f"The workers ask for different engines. {'; '.join(versions)}.")

    def lacking(engine: str) -> str | None:
        reasons = ((r, one["lacks"].get(engine)) for r, one in enumerate(everyone))
        return next((f"{names[r]}: {why}" for r, why in reasons if why), None)

    insists = wishes.engine == "shm"
    by_nccl &= wishes.engine == "collective"
    shares = wishes.hierarchical or (wishes.engine == "auto" and len(hosts) == 1)
    shares = (insists or (shares and not by_nccl)) and len(hosts) < generation.size
    why_not_shm = lacking("shm") if shares else None
    shares &= not why_not_shm
    if shares and len(hosts) == 1:
        return _Route(True, None)
    if insists:
        raise ClusterConfigError(
            f'engine="shm" needs all workers on one host, but {names[hosts[1][0]]} cannot '
            f'share memory with {names[0]}. Use engine="auto".'
        )
    engine = wishes.engine
    if engine == "auto":
        engine = "mpi" if by_mpiexec and not lacking("mpi") else "gloo"
        if why := lacking(engine):
            raise CrossDevError(
                f"No engine that keeps strangers out is available on {why}\nOn a network that you "
                f'trust, pass engine="collective" or set {ENGINE_VARIABLE}=collective. It opens '
                "TensorFlow's gRPC server on every interface, which runs any graph that it is sent."
            )
    elif why := lacking(engine):
        raise CrossDevError(f'engine="{engine}" is not available on {why}')
    if why_not_shm and generation.rank == 0:
        _advise(f"the workers of a host cannot use the fast shm engine. {why_not_shm}")
    return _Route(shares, engine)


def _join(generation: Generation, wishes: Wishes, route: _Route, timeout: float) -> Group:
    hosts, rank, network = generation.hosts, generation.rank, None
    with contextlib.ExitStack() as on_error:
        if route.network is not None:  # First, because the collective engine renames the devices.
            members = [host[0] for host in hosts] if route.shares_memory else range(generation.size)
            engine = importlib.import_module(f"tf_crossdev.comm.engines.{route.network}")
            if (network := engine.connect(generation, members)) is not None:
                on_error.callback(network.close)
        comm = network
        if route.shares_memory:
            comm = on_error.enter_context(contextlib.closing(_within_host(generation)))
            if route.network is not None:
                comm.set_timeout(math.inf)  # It could blame a leader that itself waits.
                comm = HierarchicalCommunicator(f"shm+{route.network}", rank, hosts, comm, network)
        generation.settle()
        on_error.pop_all()
    assert comm is not None
    comm.local_rank, comm.local_size = generation.own_host.index(rank), len(generation.own_host)
    comm.leader, comm.crosses_hosts = generation.own_host[0], len(hosts) > 1
    if route.network is not None:
        return Group(comm, wishes, Watchdog(generation.channel, comm, network, timeout))
    generation.channel.close(linger=timeout)  # The shared memory itself tells who is late or dead.
    comm.set_timeout(timeout)
    return Group(comm, wishes)


def _within_host(generation: Generation) -> Communicator:
    comm = ShmCommunicator(generation)
    if comm.size > 1:
        return comm
    comm.close()
    return LocalCommunicator()


@functools.cache
def _advise(message: str) -> None:
    log.warning(message)
