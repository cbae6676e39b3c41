"""What a launcher knows of an elastic job, from its workers' reports; and the way to resize it."""

import contextlib
import os
import re
import secrets
import sys
import threading
from typing import Any

import psutil

from tf_crossdev.cluster.control import connections, messages, schemas
from tf_crossdev.cluster.control.acceptor import Acceptor
from tf_crossdev.cluster.elastic import membership, tickets
from tf_crossdev.cluster.spec import MAX_ELASTIC_WORKERS, MAX_WORKERS_PER_HOST, MIN_WORKERS_VARIABLE
from tf_crossdev.errors import CrossDevError

_HELLO = schemas.one_of(
    schemas.record(worker=schemas.integer()),
    schemas.record(resize=schemas.integer(0, MAX_WORKERS_PER_HOST)),
)


class Reports:
    """Workers are known by the launcher's numbers for them, which never change."""

    def __init__(self, *, is_listed: bool) -> None:
        """`tf-crossdev resize` finds a job that `is_listed`."""
        # Containers that share a network may have the same process ids.
        self.name = f"{os.getpid() if is_listed else ''}-{secrets.token_hex(8)}"
        self.hosts: dict[str, None] = {}  # All on which it has been seen, the latest first.
        self.latest: dict[str, Any] = {}  # Of the latest generation. Empty unless it is elastic.
        self.wanted: int | None = None  # The number of workers that a resize has asked for.
        self._by_worker: dict[int | None, dict[str, Any]] = {}
        self._lock, self._acceptor = threading.Lock(), Acceptor(self._serve, MAX_WORKERS_PER_HOST)
        if sys.platform == "linux":
            self._acceptor.open_local(f"job-{self.name}", tickets.LAUNCHER_KEY)

    def close(self) -> None:
        self._acceptor.close()

    @property
    def has_ended(self) -> bool:
        return self.latest.get("state") == membership.LEFT

    def state_of(self, worker: int | None) -> str:
        return str(self._by_worker.get(worker, {}).get("state", ""))

    def rank_of(self, worker: int | None) -> int | None:
        """Returns its rank in the latest generation, or None if it has none."""
        ids = [member[0] for member in self.latest.get("roster", ())]
        own = self._by_worker.get(worker, {}).get("id")
        return ids.index(own) if own in ids else None

    def own_host(self) -> str | None:
        """Returns the address at which other hosts reach this one's workers."""
        reports = list(self._by_worker.values())
        return next((m[1] for x in reports for m in x["roster"] if m[0] == x["id"]), None)

    def ticket(self) -> dict[str, Any] | None:
        """Returns what a newcomer needs, unless the job has no `fit` that it could join."""
        latest = self.latest
        if not latest.get("can_grow") or latest["obstacle"] or self.has_ended:
            return None
        return tickets.ticket_from(latest)

    def _serve(self, connection: connections.Connection, hello: Any) -> None:
        if "resize" in schemas.require(hello, _HELLO, "a call"):
            return connection.send(self._resize(hello["resize"]))
        connection.send("go on")
        report = connection.receive(messages.MAX_REQUEST_BYTES, connections.HANDSHAKE_SECONDS)
        with self._lock:
            self._by_worker[hello["worker"]] = schemas.require(report, tickets.REPORT, "a report")
            # A new strategy of the script has another token.
            number = self.latest["number"] if self.latest.get("token") == report["token"] else 0
            is_member = report["state"] in (membership.WORKING, membership.LEFT)
            if report["number"] > number or (is_member and report["number"] == number):
                self.latest = report
            self.hosts = {host: None for _, host, *_ in report["roster"] if host} | self.hosts
        connection.send("noted")

    def _resize(self, count: int) -> dict[str, Any]:
        latest = self.latest
        if self.has_ended:
            return {"error": "its workers have left their group."}
        if not latest:
            why = "" if MIN_WORKERS_VARIABLE in os.environ else ", or it has no min_workers"
            return {"error": f"it is still starting{why}."}
        if latest["obstacle"]:
            return {"error": f"it uses {latest['obstacle']}."[:900]}
        here = sum(self.rank_of(worker) is not None for worker in list(self._by_worker))
        total = len(latest["roster"]) - here + count
        if not latest["min_workers"] <= total <= MAX_ELASTIC_WORKERS:
            limits = f"{latest['min_workers']} (its min_workers) to {MAX_ELASTIC_WORKERS}"
            return {"error": f"on all hosts it would have {total} workers, and needs {limits}."}
        self.wanted = count
        return {"before": here, "is_in_fit": latest["can_grow"]}


def running_jobs() -> dict[int, str]:
    """Returns the commands of this user's launchers on this host, by their process ids."""
    jobs = {}
    for pid in sorted(_sockets()):
        with contextlib.suppress(psutil.Error):
            words = psutil.Process(pid).cmdline()
            jobs[pid] = " ".join(words[words.index("run") :] if "run" in words else words)
    return jobs


def _sockets() -> dict[int, str]:
    pattern = re.escape(tickets.socket_of("").lstrip("\0")) + "(([0-9]+)-[0-9a-f]+)$"
    names = (re.search(pattern, x.laddr or "") for x in psutil.net_connections("unix"))
    return {int(name[2]): tickets.socket_of(name[1]) for name in names if name}


def resize(job: int, count: int) -> tuple[int, bool]:
    """Asks a launcher for that many workers on this host.

    Returns how many it had, and whether the job has begun a `fit`.
    """
    try:
        where = _sockets().get(job, tickets.socket_of(""))
        connection, answer = connections.call(where, tickets.LAUNCHER_KEY, {"resize": count})
    except connections.BROKEN as error:
        raise CrossDevError(f"job {job} does not answer ({error}).") from None
    connection.close()
    if "error" in answer:
        raise CrossDevError(f"job {job} cannot be resized: {answer['error']}")
    return answer["before"], answer["is_in_fit"]
