"""The port after the master port, at which the launcher of a further host finds a running job."""

import contextlib
import os
from collections.abc import Callable
from typing import Any

from tf_crossdev._util import log
from tf_crossdev.cluster import job_keys
from tf_crossdev.cluster.control import connections, listening, messages, schemas
from tf_crossdev.cluster.control.acceptor import Acceptor
from tf_crossdev.cluster.elastic import tickets
from tf_crossdev.cluster.spec import JOB_VARIABLE, Address, Cluster, derive_key
from tf_crossdev.errors import ClusterConfigError
from tf_crossdev.launcher.unchanged import seeds

_WELCOME = schemas.record(
    nonce=messages.token,
    seed=seeds.SCHEMA,
    config=schemas.text,  # The TF_CONFIG that a newcomer shows its script.
    ticket=schemas.optional(tickets.TICKET),  # None until the job has begun a `fit`.
)


def _cluster(host: str, master_port: int) -> Cluster:
    return Cluster((Address(host, master_port % 65535 + 1),), is_regrouped=True)


def _key() -> str:
    return job_keys.job_key(Cluster(job="door", secret=os.environ.get(JOB_VARIABLE, "").strip()))


def workers_secret(nonce: str) -> str:
    """Returns the secret of one start's workers. A launcher with the user's key can make it."""
    return derive_key(_key(), "workers", nonce)


class Door:
    def __init__(self, host: str, master_port: int, welcome: Callable[[], Any]) -> None:
        """`welcome` returns the answer, or None if the job is ending."""

        def serve(connection: connections.Connection, _: Any) -> None:
            connection.send("welcome")
            connection.send(welcome())

        self._acceptor, why = Acceptor(serve, 8), ""
        try:
            why = listening.listen(self._acceptor, _cluster(host, master_port), _key())
        except ClusterConfigError:
            why = f"Port {master_port % 65535 + 1} is taken."
        if not self._acceptor.listeners:
            log.warning(f"no further host can join through this one. {why}")

    def close(self) -> None:
        self._acceptor.close()


def knock(host: str, master_port: int) -> tuple[dict[str, Any], str] | None:
    """Returns a running job's welcome, and this host's address as that sees it."""
    cluster = _cluster(host, master_port)
    ((_, key),) = listening.ports_with_keys(cluster, cluster.addresses[0].port, _key())
    with contextlib.suppress(*connections.BROKEN):
        connection, _ = connections.call(cluster.addresses[0], key, None)
        with contextlib.closing(connection):
            answer = connection.receive(messages.MAX_REQUEST_BYTES, connections.HANDSHAKE_SECONDS)
            return schemas.require(answer, _WELCOME, "a welcome"), connection.socket.getsockname()[
                0
            ]
    return None
