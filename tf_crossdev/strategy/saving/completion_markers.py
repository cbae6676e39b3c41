"""Completion markers, which tell a worker that another has already made the same save.

Between two collectives, the workers' k-th saves to one path count as the same save. Its marker is
an extended attribute of the saved file. On a store without those it is an empty file beside it,
which stays for as long as another worker could still need it.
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
from tf_crossdev._util.files import Target, filesystem, staging
from tf_crossdev.comm.communicator import Communicator


def short_hash(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:12]


class CompletionMarker(NamedTuple):
    target: Target
    main_file: str
    attribute: str  # The name of the extended attribute.
    series: str  # Is equal for the saves that replace each other between two collectives.
    number: int  # Of the save within its series.

    def __str__(self) -> str:
        return f"{self.series}.{self.number}.{short_hash(self.target.name)}"

    def exists(self) -> bool:
        """Returns whether this save is complete, or a later one that has replaced it."""
        found = list(self.target.tags(self.series).values())
        with contextlib.suppress(OSError, AttributeError):
            found.append(os.getxattr(self.main_file, self.attribute).decode("ascii", "replace"))
        numbers = (x.split(".")[1] for x in found if x.startswith(f"{self.series}."))
        is_replaced = any(x.isdecimal() and int(x) > self.number for x in numbers)
        return (is_replaced or str(self) in found) and filesystem.exists(self.main_file)


class SaveCounter:
    """Numbers one worker's saves as the other workers of its group do, and writes the markers."""

    def __init__(self, comm: Communicator | None, job_id: int) -> None:
        self.job_id, self.timeout, self.users = job_id, 600.0, 0
        self.unshared_paths: set[str] = set()  # Without digits. No other worker has saved there.
        self.counts_extra = False  # Whether it counts more collectives than other workers.
        self._comm, self._lock = comm and weakref.proxy(comm), threading.Lock()
        self._collectives, self._saves = -1, collections.Counter[str]()
        self._marker_files: dict[str, str] = {}  # By series.

    @property
    def rank(self) -> int:
        return self._comm.rank if self._comm is not None else 0

    def next_marker(self, target: Target, main_file: str, kind: str) -> CompletionMarker | None:
        """Counts a save. Returns None if there is no other worker that could make it too."""
        if self._comm is None or not self.users:
            return None
        with self._lock:
            if (collectives := self._comm.moment) != self._collectives:
                self._collectives = collectives
                self._saves.clear()
                self.remove_marker_files()
            series = short_hash(self.job_id, self.counts_extra, collectives, main_file, kind)
            self._saves[series] += 1
            attribute = f"user.tf_crossdev.{short_hash(kind)}"
            return CompletionMarker(target, main_file, attribute, series, self._saves[series])

    def write_marker(self, marker: CompletionMarker) -> None:
        with contextlib.suppress(OSError, AttributeError):  # Python has `setxattr` only on Linux.
            if not filesystem.is_remote(marker.main_file):
                return os.setxattr(marker.main_file, marker.attribute, str(marker).encode())
        path = os.path.join(marker.target.folder, staging.temporary_name(str(marker)))
        filesystem.write_text(path, "")
        with self._lock:
            if earlier := self._marker_files.get(marker.series):
                filesystem.remove(earlier)
            self._marker_files[marker.series] = path

    def remove_marker_files(self) -> None:
        while self._marker_files:
            with contextlib.suppress(Exception):  # A later save in that folder removes it.
                filesystem.remove(self._marker_files.popitem()[1])


_counters: weakref.WeakKeyDictionary[Communicator, SaveCounter] = weakref.WeakKeyDictionary()
# That of the latest group. After the group's end, its job id still keeps two commits apart.
counter = SaveCounter(None, secrets.randbits(62))


@contextlib.contextmanager
def coordinating_saves(
    comm: Communicator, label: str, timeout: float, *, compresses: bool = False
) -> Iterator[None]:
    """Coordinates this process's saves with those of the group. Entering it is a collective."""
    global counter
    if comm.is_lone or not _tf.executing_eagerly_outside_functions():
        yield
        return
    (job_id,) = comm.transact(lambda: comm.count([0 if comm.rank else secrets.randbits(62)], label))
    job_id = getattr(comm, "job_id", job_id)  # A worker that joins later must have the same.
    own = counter = _counters.setdefault(comm, SaveCounter(comm, job_id))
    own.timeout = timeout
    # A worker that is alone on its host counts the network's extra collectives for compression.
    own.counts_extra |= compresses and comm.host is None and not comm.is_elastic
    own.users += 1
    try:
        yield
    finally:
        own.users -= 1
        if not own.users:
            own.remove_marker_files()
