"""Chooses a cluster's engines and connects its workers."""

import contextlib
import importlib
import math
import secrets
import socket
from collections.abc import Callable, Iterator
from typing import NamedTuple

from absl import logging

from tf_crossdev import _native
from tf_crossdev.cluster import Cluster, mpi_world
from tf_crossdev.cluster.control import Channel
from tf_crossdev.comm import shm_meeting
from tf_crossdev.comm.base import Communicator
from tf_crossdev.comm.hierarchical import HierarchicalCommunicator
from tf_crossdev.comm.local import LocalCommunicator
from tf_crossdev.comm.party import Party
from tf_crossdev.comm.shm import ShmCommunicator
from tf_crossdev.comm.watchdog import Watchdog
from tf_crossdev.errors import ClusterConfigError, CrossDevError


class Wishes(NamedTuple):
    engine: str
    hierarchical: bool
    on_gpus: bool


class Group:
    """A Communicator, and the watchdog that it needs between hosts."""

    def __init__(
        self, comm: Communicator, wishes: Wishes, watchdog: Watchdog | None = None
    ) -> None:
        self.comm, self.wishes, self._watchdog = comm, wishes, watchdog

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


def connect(cluster: Cluster, wishes: Wishes, timeout: float) -> Group:
    if cluster.size == 1:
        return Group(LocalCommunicator(), wishes)
    may_share = wishes.engine == "shm" or (
        not wishes.on_gpus and (wishes.hierarchical or wishes.engine == "auto")
    )
    if wishes.engine == "shm":
        _native.load("shm")
    if may_share and cluster.seems_one_host() and not _native.why_unavailable("shm"):
        names = [cluster.name(rank) for rank in range(cluster.size)]
        return Group(ShmCommunicator(cluster.identity, cluster.rank, names, timeout), wishes)
    channel = Channel(cluster, timeout)
    try:
        with channel.sharing_errors():
            return _connect_through(channel, wishes, timeout)
    except BaseException:
        channel.close()
        raise


def _connect_through(channel: Channel, wishes: Wishes, timeout: float) -> Group:
    cluster, rank = channel.cluster, channel.cluster.rank
    lacks = {name: _native.why_unavailable(name) for name in ("shm", "gloo")}
    lacks["mpi"] = lacks["shm"] or mpi_world.why_unavailable()
    with _beacon() as beacon:
        own = {"wishes": list(wishes), "lacks": lacks, "beacon": beacon}
        everyone = channel.share("abilities", own)
        leader = next((r for r in range(rank) if _is_on_this_host(everyone[r]["beacon"])), rank)
        leaders = channel.share("leader", leader)
    hosts = [
        [r for r, theirs in enumerate(leaders) if theirs == one] for one in sorted(set(leaders))
    ]
    neighbours = next(host for host in hosts if rank in host)

    if differing := [r for r, one in enumerate(everyone) if one["wishes"] != everyone[0]["wishes"]]:
        versions = [
            f"{channel.names[r]}: {Wishes(*everyone[r]['wishes'])}" for r in (0, differing[0])
        ]
        raise ClusterConfigError(f"The workers ask for different engines. {'; '.join(versions)}.")

    def lacking(engine: str) -> str | None:
        reasons = ((r, one["lacks"].get(engine)) for r, one in enumerate(everyone))
        return next((f"{channel.names[r]}: {why}" for r, why in reasons if why), None)

    say = _advise if rank == 0 else lambda _: None
    shares = (wishes.hierarchical or wishes.engine == "shm") and len(hosts) < cluster.size
    shares &= wishes.engine == "shm" or not wishes.on_gpus
    if shares and (why := lacking("shm")):
        say(f"the workers of a host cannot use the fast shm engine. {why}")
        shares = False

    def within_host() -> Communicator:
        if len(neighbours) == 1:
            return LocalCommunicator()
        names = [channel.names[r] for r in neighbours]
        place = f"{cluster.identity}-{everyone[neighbours[0]]['beacon']}"
        return ShmCommunicator(place, neighbours.index(rank), names, timeout)

    if shares and len(hosts) == 1:
        comm = within_host()  # Once that is there, every worker is done with the channel.
        channel.close()
        return Group(comm, wishes)
    if wishes.engine == "shm":
        raise ClusterConfigError(
            f'engine="shm" needs all workers on one host, but {channel.names[hosts[1][0]]} cannot '
            f'share memory with {channel.names[0]}. Use engine="auto".'
        )
    engine = _choose(wishes, lacking, say if len(hosts) > 1 else lambda _: None)
    party = Party(channel, [host[0] for host in hosts] if shares else range(cluster.size))
    # First, because the collective engine renames the devices.
    network = importlib.import_module(f"tf_crossdev.comm.{engine}").connect(party)
    with contextlib.ExitStack() as on_error:
        comm = network
        if network is not None:
            on_error.callback(network.close)
        if shares:
            local = within_host()
            on_error.callback(local.close)
            local.set_timeout(math.inf)  # It could blame a leader that itself waits.
            comm = HierarchicalCommunicator(f"shm+{engine}", rank, hosts, local, network)
        channel.share("connected", None)
        on_error.pop_all()
    comm.local_rank, comm.local_size = neighbours.index(rank), len(neighbours)
    return Group(comm, wishes, Watchdog(channel, comm, network, timeout))


def _choose(
    wishes: Wishes, lacking: Callable[[str], str | None], say: Callable[[str], None]
) -> str:
    if wishes.engine != "auto":
        if why := lacking(wishes.engine):
            raise CrossDevError(f'engine="{wishes.engine}" is not available on {why}')
        return wishes.engine
    if wishes.on_gpus:
        return "collective"
    if not lacking("mpi"):
        return "mpi"
    if why := lacking("gloo"):
        say(f"between hosts, the collective engine serves instead of the faster gloo. {why}")
        return "collective"
    return "gloo"


def _advise(message: str) -> None:
    if message not in _said:
        _said.append(message)
        logging.warning("tf_crossdev: %s", message)


_said: list[str] = []


@contextlib.contextmanager
def _beacon() -> Iterator[str]:
    """The name of a socket that just the workers who could share memory with us can reach."""
    name = secrets.token_hex(8)
    with socket.socket(socket.AF_UNIX) as listener:
        with contextlib.suppress(OSError):  # Only Linux has abstract sockets.
            listener.bind(shm_meeting.socket_name(name))
            listener.listen(1024)
        yield name


def _is_on_this_host(beacon: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(shm_meeting.socket_name(beacon)) == 0
