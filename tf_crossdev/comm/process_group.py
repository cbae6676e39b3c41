"""Shares one group of workers among all its users in this process."""

import atexit
import contextlib
import os
import threading
from collections import Counter
from collections.abc import Iterator, Sequence

from tf_crossdev._util import _tf
from tf_crossdev.cluster import ENGINE_VARIABLE, Cluster
from tf_crossdev.cluster.spec import ENGINES
from tf_crossdev.comm.communicator import Communicator
from tf_crossdev.comm.engine_choice import Group, Wishes, connect
from tf_crossdev.comm.engines.collective import SessionCommunicator
from tf_crossdev.comm.gpus import Offer
from tf_crossdev.errors import CrossDevError

_NO_GPUS = Offer()
_lock = threading.Lock()
_groups: dict[Cluster, Group] = {}
_users: Counter[Group] = Counter()


class Membership:
    """One user's hold on a group. The last `close()` in the process leaves the group."""

    _cluster: Cluster
    _group: Group
    _closed: bool

    def __init__(
        self,
        cluster: Cluster,
        engine: str = "auto",
        timeout: float = 600.0,
        *,
        hierarchical: bool = True,
        offer: Offer = _NO_GPUS,
    ) -> None:
        if engine == "auto":
            engine = os.environ.get(ENGINE_VARIABLE, "").strip().lower() or "auto"
        if engine not in ENGINES:
            raise ValueError(f"engine must be one of {ENGINES}, not {engine!r}.")
        if not isinstance(timeout, int | float) or not timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}.")
        if not isinstance(hierarchical, bool):
            raise ValueError(f"hierarchical must be True or False, not {hierarchical!r}.")
        self._cluster, self._closed = cluster, False
        wishes, seconds = Wishes(engine, hierarchical), float(timeout)
        in_session = not _tf.executing_eagerly_outside_functions()
        if cluster.size == 1:
            self._group = connect(cluster, wishes, offer, seconds)
        elif in_session and engine == "collective":
            self._group = Group(SessionCommunicator(cluster, seconds), wishes)
        else:
            self._group = _join(cluster, wishes, offer, seconds)

    @property
    def comm(self) -> Communicator:
        return self._group.comm

    @property
    def cpus(self) -> int:
        return self._group.cpus

    @property
    def gpus(self) -> Sequence[str]:
        return self._group.gpus

    @property
    def is_chief(self) -> bool:
        return self.comm.rank == 0 and not self._cluster.is_evaluator

    def require_open(self) -> None:
        if self._closed:
            raise CrossDevError(
                "This object is closed; make a new one to reduce again. A model can still be "
                "used inside its strategy's alone()."
            )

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
            if not self._closed and self._group in _users:
                _users[self._group] -= 1
                if not _users[self._group]:
                    _leave(self._cluster, self._group)
            self._closed = True


def _join(cluster: Cluster, wishes: Wishes, offer: Offer, timeout: float) -> Group:
    with _lock:
        group = _groups.get(cluster)
        if group is not None and group.comm.failure():
            _leave(cluster, group)
            group = None
        if group is None:
            group = _groups[cluster] = connect(cluster, wishes, offer, timeout)
        elif wishes.engine not in ("auto", group.wishes.engine, *group.comm.engine.split("+")):
            raise CrossDevError(
                f"This process already works with this cluster over {group.comm.engine!r}, so it "
                f"cannot use engine={wishes.engine!r} as well. Close what it made earlier."
            )
        group.set_timeout(timeout)
        _users[group] += 1
        return group


def _leave(cluster: Cluster, group: Group) -> None:
    del _users[group], _groups[cluster]
    group.close()


@atexit.register
def leave_all() -> None:
    """Lets the peers tell an exit from a crash."""
    for cluster, group in list(_groups.items()):
        _leave(cluster, group)
