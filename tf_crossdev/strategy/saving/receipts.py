"""Lets a worker tell, without asking anyone, that another has already made the same save.

Between two collectives, the workers' k-th saves to one place are the same save. Its writer leaves
a receipt that says so: an extended attribute of the saved file or, on a store without those, an
empty file beside it for as long as another worker could still need it.
"""

import collections
import contextlib
import hashlib
import os
import secrets
import threading
import weakref
from collections.abc import Iterator
from typing import NamedTuple

from tf_crossdev._util import _tf
from tf_crossdev._util.files import Target, drafts, filesystem
from tf_crossdev.comm.communicator import Communicator


def digest(*words: object) -> str:
    return hashlib.sha256(repr(words).encode()).hexdigest()[:12]


class Ticket(NamedTuple):
    """Names one save. Tickets of one `series` differ only in their number and their path."""

    series: str
    number: int
    path: str

    def __str__(self) -> str:
        return f"{self.series}.{self.number}.{self.path}"

    def is_covered_by(self, receipt: str) -> bool:
        """Returns whether the receipt is of this save, or of a later one that has replaced it."""
        series, _, rest = receipt.partition(".")
        number = rest.partition(".")[0]
        is_later = series == self.series and number.isdecimal() and int(number) > self.number
        return is_later or receipt == str(self)


class Job:
    """What one worker remembers of its saves within one group of workers."""

    def __init__(self, comm: Communicator | None, token: int) -> None:
        self.token, self.timeout, self.users = token, 600.0, 0
        self.rank = comm.rank if comm else 0
        self.own_paths: set[str] = set()  # Where it has saved with no other, without the digits.
        self.counts_apart = False  # Its count of collectives differs from other workers'.
        self._comm, self._lock = comm and weakref.proxy(comm), threading.Lock()
        self._collectives, self._saves = -1, collections.Counter[str]()
        self._receipt_files: dict[str, str] = {}  # By series.

    def next_ticket(self, place: object, path: str) -> Ticket | None:
        """Counts a save. Returns None if there is no other worker that could make it too."""
        if self._comm is None or not self.users:
            return None
        with self._lock:
            if (collectives := self._comm.progress().rounds) != self._collectives:
                self._collectives = collectives
                self._saves.clear()
                self.remove_receipt_files()
            series = digest(self.token, self.counts_apart, collectives, place)
            self._saves[series] += 1
            return Ticket(series, self._saves[series], digest(path))

    def leave_receipt(self, ticket: Ticket, target: Target, anchor: str, kind: str) -> None:
        with contextlib.suppress(OSError, AttributeError):  # Python has them only on Linux.
            if not filesystem.is_remote(anchor):
                return os.setxattr(anchor, _attribute(kind), str(ticket).encode())
        path = os.path.join(target.folder, drafts.new_name(str(ticket)))
        filesystem.write_text(path, "")
        with self._lock:
            if earlier := self._receipt_files.get(ticket.series):
                filesystem.remove(earlier)
            self._receipt_files[ticket.series] = path

    def remove_receipt_files(self) -> None:
        while self._receipt_files:
            with contextlib.suppress(Exception):  # A later save in that folder tidies up.
                filesystem.remove(self._receipt_files.popitem()[1])


def has_receipt(ticket: Ticket, target: Target, anchor: str, kind: str) -> bool:
    receipts = list(target.tagged(ticket.series).values())
    with contextlib.suppress(OSError, AttributeError):
        receipts.append(os.getxattr(anchor, _attribute(kind)).decode("ascii", "replace"))
    return any(map(ticket.is_covered_by, receipts)) and filesystem.exists(anchor)


def _attribute(kind: str) -> str:
    return f"user.tf_crossdev.{digest(kind)}"


_jobs: weakref.WeakKeyDictionary[Communicator, Job] = weakref.WeakKeyDictionary()
_latest = Job(None, secrets.randbits(62))


def current_job() -> Job:
    """Returns the latest one. After its end, its token still keeps its workers' commits apart."""
    return _latest


@contextlib.contextmanager
def joined(
    comm: Communicator, label: str, timeout: float, *, compresses: bool = False
) -> Iterator[None]:
    """Makes this process's saves those of a worker of the group. Entering it is a collective."""
    global _latest
    if comm.size == 1 or not _tf.executing_eagerly_outside_functions():
        yield
        return
    (token,) = comm.count([0 if comm.rank else secrets.randbits(62)], label)
    job = _latest = _jobs.setdefault(comm, Job(comm, token))
    job.timeout = timeout
    # A worker that is alone on its host counts the network's extra collectives for compression.
    job.counts_apart |= compresses and comm.host is None
    job.users += 1
    try:
        yield
    finally:
        job.users -= 1
        if not job.users:
            job.remove_receipt_files()
