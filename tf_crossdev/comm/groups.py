"""Chooses a cluster's engine, and shares one group of workers among all its users."""

import atexit
import contextlib
import numbers
import threading
from collections import Counter
from collections.abc import Iterator

from tf_crossdev.cluster import Cluster
from tf_crossdev.comm.base import Communicator
from tf_crossdev.comm.local import LocalCommunicator
from tf_crossdev.comm.shm import ShmCommunicator
from tf_crossdev.errors import CrossDevError

ENGINES = ("auto", "shm")

_lock = threading.Lock()
_groups: dict[Cluster, Communicator] = {}
_users: Counter[Communicator] = Counter()


class Membership:
    """One user's hold on a group. The last `close()` in the process leaves the group."""

    def __init__(self, cluster: Cluster, engine: str, timeout: float) -> None:
        if engine not in ENGINES:
            raise ValueError(f"engine must be one of {ENGINES}, not {engine!r}.")
        if not isinstance(timeout, numbers.Real) or not timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}.")
        self._cluster, self._closed = cluster, False
        with _lock:
            group = _groups.get(cluster)
            if group is None or group.failure():
                group = _groups[cluster] = _connect(cluster, float(timeout))
            group.set_timeout(float(timeout))
            _users[group] += 1
        self._group = group

    @property
    def comm(self) -> Communicator:
        return self._group

    def require_open(self) -> None:
        if self._closed:
            raise CrossDevError("This object is closed; make a new one to reduce again.")

    @contextlib.contextmanager
    def closed_on_error(self) -> Iterator[None]:
        """For the rest of a constructor, which gives its caller nothing to close if it fails."""
        try:
            yield
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        with _lock:
            if self._closed:
                return
            self._closed = True
            _users[self._group] -= 1
            if not _users[self._group]:
                del _users[self._group]
                if _groups.get(self._cluster) is self._group:
                    del _groups[self._cluster]
                self._group.close()


def _connect(cluster: Cluster, timeout: float) -> Communicator:
    if cluster.size == 1:
        return LocalCommunicator()
    names = [cluster.name(rank) for rank in range(cluster.size)]
    return ShmCommunicator(cluster.identity, cluster.rank, names, timeout)


@atexit.register
def _leave_all() -> None:
    """Lets the peers tell an exit from a crash."""
    for group in list(_users):
        group.close()
