"""Chooses a cluster's engines and connects its workers."""

import contextlib
import importlib
import math
from typing import NamedTuple

from tf_crossdev import _native
from tf_crossdev._util import log
from tf_crossdev.cluster import ENGINE_VARIABLE, Cluster, mpi_world
from tf_crossdev.cluster.control import schemas
from tf_crossdev.cluster.control.rendezvous import Rendezvous
from tf_crossdev.comm.communicator import Communicator
from tf_crossdev.comm.engines.hierarchical import HierarchicalCommunicator
from tf_crossdev.comm.engines.local import LocalCommunicator
from tf_crossdev.comm.engines.shm import ShmCommunicator
from tf_crossdev.errors import ClusterConfigError, CrossDevError

_ENGINES = schemas.record(
    request=schemas.tuple_of(schemas.text, schemas.boolean),
    lacks=schemas.dict_of(schemas.optional(schemas.text)),
)


class EngineRequest(NamedTuple):
    engine: str
    hierarchical: bool


def can_meet_locally(cluster: Cluster, request: EngineRequest) -> bool:
    """Returns whether the workers should need only shared memory, and so no port."""
    if request.engine == "shm":
        _native.load("shm")
    may_share = request.hierarchical or request.engine in ("auto", "shm")
    return may_share and cluster.seems_one_host() and not _native.why_unavailable("shm")


def _choose(
    rendezvous: Rendezvous, request: EngineRequest, has_own_gpus: bool
) -> tuple[bool, str | None]:
    """Returns whether each host's workers share memory, and the engine for the rest, if any."""
    names, hosts = rendezvous.names, rendezvous.hosts
    lacks = {"shm": _native.why_unavailable("shm")}
    if len(hosts) > 1 or lacks["shm"] or not request.hierarchical or request.engine != "auto":
        lacks["gloo"] = _native.why_unavailable("gloo")
    lacks["mpi"] = lacks["shm"] or mpi_world.why_unavailable()
    everyone = rendezvous.share("engines", {"request": list(request), "lacks": lacks}, _ENGINES)
    requests = [one["request"] for one in everyone]
    if differing := [rank for rank, theirs in enumerate(requests) if theirs != requests[0]]:
        show = "{}: engine={!r}, hierarchical={}".format
        versions = "; ".join(show(names[rank], *requests[rank]) for rank in (0, differing[0]))
        raise ClusterConfigError(f"The workers ask for different engines. {versions}.")

    def lacking(engine: str) -> str | None:
        reasons = ((r, one["lacks"].get(engine)) for r, one in enumerate(everyone))
        return next((f"{names[r]}: {why}" for r, why in reasons if why), None)

    needs_shm = request.engine == "shm"
    by_nccl = has_own_gpus and request.engine == "collective"
    uses_shm = request.hierarchical or (request.engine == "auto" and len(hosts) == 1)
    uses_shm = (needs_shm or (uses_shm and not by_nccl)) and (
        len(hosts) < len(names) or len(names) == 1
    )
    why_not_shm = lacking("shm") if uses_shm else None
    uses_shm &= not why_not_shm
    if uses_shm and len(hosts) == 1:
        return True, None
    if needs_shm:
        raise ClusterConfigError(
            f'engine="shm" needs all workers on one host, but {names[hosts[1][0]]} cannot '
            f'share memory with {names[0]}. Use engine="auto".'
        )
    engine = request.engine
    if engine == "auto":
        by_mpiexec = rendezvous.cluster.launcher == "mpiexec"
        engine = "mpi" if by_mpiexec and not lacking("mpi") else "gloo"
        if why := lacking(engine):
            raise CrossDevError(
                f"No engine that keeps strangers out is available on {why}\nOn a network that you "
                f'trust, pass engine="collective" or set {ENGINE_VARIABLE}=collective. It opens '
                "TensorFlow's gRPC server on every interface, which runs any graph that it is sent."
            )
    elif why := lacking(engine):
        raise CrossDevError(f'engine="{engine}" is not available on {why}')
    if why_not_shm:
        message = f"the workers of a host cannot use the fast shm engine. {why_not_shm}"
        log.job_warning(message, rendezvous.rank)
    return uses_shm, engine


def connect(
    rendezvous: Rendezvous, request: EngineRequest, has_own_gpus: bool
) -> tuple[Communicator, Communicator | None]:
    """Returns the Communicator of all workers, and this worker's part of it between hosts."""
    uses_shm, engine = _choose(rendezvous, request, has_own_gpus)
    hosts, network = rendezvous.hosts, None
    with contextlib.ExitStack() as on_error:
        if engine is not None:  # First, because the collective engine renames the devices.
            members = [host[0] for host in hosts] if uses_shm else range(rendezvous.cluster.size)
            module = importlib.import_module(f"tf_crossdev.comm.engines.{engine}")
            if (network := module.connect(rendezvous, members)) is not None:
                on_error.callback(network.close)
        comm: Communicator | None = network
        if uses_shm:
            comm = on_error.enter_context(contextlib.closing(ShmCommunicator(rendezvous)))
            if (
                comm.size == 1 and engine is not None
            ):  # It was needed only to take part in the rendezvous.
                comm.close()
                comm = LocalCommunicator()
            if engine is not None:
                comm.set_timeout(math.inf)  # It could blame a leader that itself waits.
                name = f"shm+{engine}"
                comm = HierarchicalCommunicator(name, rendezvous.rank, hosts, comm, network)
        rendezvous.finish()
        on_error.pop_all()
    assert comm is not None
    comm.crosses_hosts = len(hosts) > 1
    return comm, network
