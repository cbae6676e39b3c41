"""Where worker 0 listens, and by which address the others can reach a worker."""

import errno
import ipaddress
import os
import socket

import psutil

from tf_crossdev.cluster import Address, Cluster
from tf_crossdev.cluster.control.acceptor import Acceptor
from tf_crossdev.cluster.control.startup_wait import running_twice
from tf_crossdev.cluster.spec import derive_key
from tf_crossdev.errors import ClusterConfigError

LISTEN_VARIABLE = "TF_CROSSDEV_LISTEN"
INTERFACE_VARIABLE = "TF_CROSSDEV_INTERFACE"
_ADVICE = f"Set {LISTEN_VARIABLE} on worker 0 to the address to listen on, such as 0.0.0.0."


def is_loopback(ip: str) -> bool:
    return ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback


def interface_address() -> str | None:
    """Returns the address of the network interface that the user has chosen, if any."""
    if not (wanted := os.environ.get(INTERFACE_VARIABLE, "").strip().strip("[]")):
        return None
    known = {
        name: [
            x.address
            for family in (socket.AF_INET, socket.AF_INET6)
            for x in addresses
            if x.family == family and "%" not in x.address
        ]
        for name, addresses in psutil.net_if_addrs().items()
    }
    for name, addresses in known.items():
        if addresses and wanted in (name, *addresses):
            return str(addresses[0] if wanted == name else wanted)
    choices = ", ".join(
        f"{name} ({addresses[0]})" for name, addresses in known.items() if addresses
    )
    raise ClusterConfigError(
        f"{INTERFACE_VARIABLE} is {wanted!r:.100}, but the interfaces of {socket.gethostname()} "
        f"that have an address are: {choices}."
    )


def ports_with_keys(cluster: Cluster, first: int, key: str) -> list[tuple[int, str]]:
    """Returns the ports that worker 0 tries, in order.

    Each has its own key, or a stranger on one could pass callers on to worker 0 on the next.
    """
    ports = range(first, min(first + cluster.spare_ports, 65535) + 1)
    return [(port, derive_key(key, "port", port - first)) for port in ports]


def listen_locally(acceptor: Acceptor, cluster: Cluster, key: str) -> None:
    try:
        acceptor.open_local(cluster.identity, key)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        raise ClusterConfigError(running_twice(cluster.name(0))) from None


def listen(acceptor: Acceptor, cluster: Cluster, key: str) -> str:
    """Listens on all that worker 0's name resolves to. Returns why that may be unreachable.

    A name may resolve only later, or to more addresses, so call it again until it returns "".
    """
    wanted = _wanted(cluster)
    try:
        found = socket.getaddrinfo(wanted.host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        return f"Its own name {wanted.host} does not resolve ({error}). {_ADVICE}"
    families = {str(where[0]): family for family, *_, where in found}
    for ip, family in families.items():
        if ip not in _open_addresses(acceptor):
            _open(acceptor, cluster, Address(ip, wanted.port), family, key)
    if not acceptor.listeners:
        ips = ", ".join(families)
        return f"It cannot listen on {wanted}, since {ips} is not an address of its host. {_ADVICE}"
    if all(map(is_loopback, ips_open := _open_addresses(acceptor))):
        return (
            f"It listens only on the loopback address {ips_open[0]}, to which {wanted.host} "
            f"resolves there, and which other hosts cannot reach. {_ADVICE}"
        )
    return ""


def _open_addresses(acceptor: Acceptor) -> list[str]:
    return [listener.getsockname()[0] for listener in acceptor.listeners]


def _wanted(cluster: Cluster) -> Address:
    configured, text = cluster.addresses[0], os.environ.get(LISTEN_VARIABLE, "").strip()
    if not text or cluster.is_regrouped:
        return configured
    if text.count(":") != 1 and "]:" not in text:  # It has no port.
        text = str(Address(text.strip("[]"), configured.port))
    return Address.parse(text, LISTEN_VARIABLE)


def _open(
    acceptor: Acceptor, cluster: Cluster, address: Address, family: socket.AddressFamily, key: str
) -> None:
    for port, port_key in ports_with_keys(cluster, address.port, key):
        try:
            listener = socket.create_server(
                (address.host, port), family=family, dualstack_ipv6=address.host == "::"
            )
            return acceptor.open(listener, port_key)
        except OSError as error:
            if error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                return
            why = os.strerror(error.errno or 0)
    raise ClusterConfigError(
        f"worker 0 cannot listen on {address} ({why}). No other process may use the port."
    )
