"""What a launcher knows of an elastic job, from its workers' reports; and the way to resize it."""

import contextlib
import re
import sys
import threading
from typing import Any

import psutil

from tf_crossdev.cluster.control import connections, messages, schemas
from tf_crossdev.cluster.control.acceptor import Acceptor
from tf_crossdev.cluster.elastic import membership, tickets
from tf_crossdev.cluster.spec import MAX_ELASTIC_WORKERS, MAX_WORKERS_PER_HOST
from tf_crossdev.errors import CrossDevError

_HELLO = schemas.one_of(
    schemas.record(worker=schemas.integer()),
    schemas.record(resize=schemas.integer(0, MAX_WORKERS_PER_HOST)),
)


class Reports:
    """Workers are known by the launcher's numbers for them, which never change."""

    def __init__(self, name: str) -> None:
        """A `name` that is the launcher's process id lets `tf-crossdev resize` find it."""
        self.name = name
        self.latest: dict[str, Any] = {}  # Of the latest generation. Empty unless it is elastic.
        self.wanted: int | None = None  # The number of workers that a resize has asked for.
        self._by_worker: dict[int | None, dict[str, Any]] = {}
        self._lock, self._acceptor = threading.Lock(), Acceptor(self._serve, MAX_WORKERS_PER_HOST)
        if sys.platform == "linux":
            self._acceptor.open_local(f"job-{name}", tickets.LAUNCHER_KEY)

    def close(self) -> None:
        self._acceptor.close()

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
        if not latest.get("can_grow") or latest["obstacle"] or latest["state"] == membership.LEFT:
            return None
        return {"token": latest["token"], "roster": latest["roster"]}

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
        connection.send("noted")

    def _resize(self, count: int) -> dict[str, str]:
        latest = self.latest
        if not latest:
            return {"error": "it has no min_workers, or has not made its strategy yet."}
        if latest["obstacle"]:
            return {"error": f"it uses {latest['obstacle']}."[:900]}
        here = sum(self.rank_of(worker) is not None for worker in list(self._by_worker))
        total = len(latest["roster"]) - here + count
        if not latest["min_workers"] <= total <= MAX_ELASTIC_WORKERS:
            limits = f"{latest['min_workers']} (its min_workers) to {MAX_ELASTIC_WORKERS}"
            return {"error": f"it would have {total} workers, and needs {limits}."}
        self.wanted = count
        return {"before": str(here)}


def running_jobs() -> dict[int, str]:
    """Returns the commands of this user's launchers on this host, by their process ids."""
    pattern = re.escape(tickets.socket_of("").lstrip("\0")) + "([0-9]+)"
    names = (re.search(pattern + "$", x.laddr or "") for x in psutil.net_connections("unix"))
    jobs = {}
    for pid in sorted({int(name[1]) for name in names if name}):
        with contextlib.suppress(psutil.Error):
            words = psutil.Process(pid).cmdline()
            jobs[pid] = " ".join(words[words.index("run") :] if "run" in words else words)
    return jobs


def resize(job: int, count: int) -> int:
    """Asks a launcher for that many workers on this host. Returns how many it had."""
    try:
        connection, answer = connections.call(
            tickets.socket_of(job), tickets.LAUNCHER_KEY, {"resize": count}
        )
    except connections.BROKEN as error:
        raise CrossDevError(f"job {job} does not answer ({error}).") from None
    connection.close()
    if "error" in answer:
        raise CrossDevError(f"job {job} cannot be resized: {answer['error']}")
    return int(answer["before"])
