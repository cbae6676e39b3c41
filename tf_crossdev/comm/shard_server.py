"""Lets one worker read the others' shards by itself, while their programs do something else.

Each worker has a thread that answers, over a Gloo group of two that the reader opens. It goes on
until all workers have released the shards or exited. Each tells worker 0 so by ending its half of
a connection, its hold, and worker 0 closes them all when the last has ended.
"""

import contextlib
import multiprocessing.connection
import os
import socket
import struct
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_crossdev._util import log
from tf_crossdev.cluster import Address
from tf_crossdev.cluster.control import connections
from tf_crossdev.cluster.control.acceptor import Acceptor
from tf_crossdev.cluster.control.rendezvous import Rendezvous
from tf_crossdev.cluster.control.startup_wait import WARN_EVERY_SECONDS
from tf_crossdev.comm.communicator import Communicator
from tf_crossdev.comm.engines.gloo import GlooCommunicator
from tf_crossdev.errors import CrossDevError, WorkerLostError, WorkerTimeoutError

_LABEL = "reading the optimizer's state"
_READER, _OWNER = range(2)  # Their ranks in a link.
_REQUEST = struct.Struct("!I")  # A shard's index. One byte answers it, and then the shard.
_PERIOD = 0.05  # Seconds.
# A hold ends a minute after its host has vanished.
_PROBES = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}


class _Link:
    def __init__(self, connected: socket.socket, role: int, peer: int, names: list[str]) -> None:
        self.socket, self.peer = connected, peer
        sockets = [-1 if rank == role else connected.fileno() for rank in (_READER, _OWNER)]
        self.comm = GlooCommunicator(role, names, sockets)
        self._last, self._since = (0, False), time.monotonic()

    def seconds_stuck(self) -> float:
        progress = self.comm.progress()
        if not progress.busy or (progress.steps, progress.busy) != self._last:
            self._last, self._since = (progress.steps, progress.busy), time.monotonic()
        return time.monotonic() - self._since

    def close(self) -> None:
        self.comm.close()
        self.socket.close()


class ShardServer:
    def __init__(
        self, channel: Rendezvous, comm: Communicator, key: str, shards: Sequence[tf.Variable]
    ) -> None:
        """All workers make it together."""
        self._channel, self._key, self._shards = channel, key, shards
        self._rank, self._names, self._process = channel.rank, channel.names, os.getpid()
        self._holds: dict[socket.socket, int] = {}  # With the rank at the other end.
        self._readers: dict[socket.socket, _Link] = {}
        self._owners: dict[int, _Link] = {}
        self._reading, self._is_over = threading.Lock(), threading.Event()
        self._is_released = self._has_failed = False
        self._acceptor = Acceptor(self._admit, comm.size, is_brief=True)
        with contextlib.ExitStack() as on_error:
            on_error.callback(self._acceptor.close)
            port = channel.listen(self._acceptor, key)
            self._ports = comm.count([port * (x == comm.rank) for x in range(comm.size)], _LABEL)
            if self._rank:
                self._hold(self._call(0, "hold"), 0)
            comm.count([0], _LABEL)  # Now worker 0 has all holds.
            on_error.pop_all()
        for work in (self._serve, self._watch):
            threading.Thread(target=work, name="tf_crossdev", daemon=True).start()

    def read(self, rank: int, index: int, shape: Sequence[int]) -> tf.Tensor:
        """Returns the value of that worker's `shards[index]`, eagerly."""
        shard = self._shards[index]
        if rank == self._rank:
            return shard.value()
        with self._reading:
            try:
                comm = self._ask(rank, index).comm
                return comm.broadcast([tf.zeros(shape, shard.dtype)], root=_OWNER, label=_LABEL)[0]
            except BaseException as error:
                if rank in self._owners:
                    self._owners.pop(rank).close()
                if not isinstance(error, CrossDevError | OSError | EOFError):
                    raise
                self._has_failed = True
                if getattr(error, "ranks", ()) == (rank,):
                    raise
                raise self._lost(rank, error) from None

    def _ask(self, rank: int, index: int) -> _Link:
        """Returns when the owner is about to send. Ctrl-C can end this wait, unlike Gloo's."""
        if rank not in self._owners:
            names = [self._names[self._rank], self._names[rank]]
            self._owners[rank] = _Link(self._call(rank, "read"), _READER, rank, names)
        link = self._owners[rank]
        link.socket.sendall(_REQUEST.pack(index))
        for _ in self._attempts(rank):
            if multiprocessing.connection.wait([link.socket], _PERIOD):
                break
        if not link.socket.recv(1):
            raise EOFError("it has closed the connection")
        return link

    def release(self) -> None:
        """Says that this worker is going to read no more. It does not wait."""
        self._is_released = True
        if self._rank and os.getpid() == self._process:
            for hold in list(self._holds):
                with contextlib.suppress(OSError):
                    hold.shutdown(socket.SHUT_WR)

    def close(self, *, waits: bool) -> None:
        """Follows `release`. If it `waits`, it returns when all workers have released theirs."""
        waits &= os.getpid() == self._process and not self._has_failed
        if waits and not self._is_over.wait(WARN_EVERY_SECONDS):
            others = ", ".join(self._names[rank] for rank in list(self._holds.values())[:8])
            log.warning(
                f"{self._names[self._rank]} has finished, but holds a part of the optimizer's "
                f"state, which others may still save. It stays until {others} has finished too."
            )
            self._is_over.wait()
        self._is_over.set()

    def _lost(self, rank: int, cause: Exception) -> CrossDevError:
        return WorkerLostError(
            f"{self._names[rank]} holds a part of the optimizer's state, and is gone ({cause}). "
            "Go on from the last save or backup. The model's own weights can still be read.",
            ranks=[rank],
        )

    def _late(self, rank: int, seconds: float) -> CrossDevError:
        return WorkerTimeoutError(
            f"{self._names[self._rank]} has waited {seconds:.1f} s in {_LABEL} for "
            f"{self._names[rank]}, which does not answer: it is stopped, or cut off from us.",
            ranks=[rank],
        )

    def _attempts(self, rank: int) -> Iterator[None]:
        """Yields for each attempt to reach a worker, with warnings, and raises at the timeout."""
        start, timeout = time.monotonic(), self._channel.timeout
        warn_at = min(WARN_EVERY_SECONDS, timeout / 2)
        while (seconds := time.monotonic() - start) < timeout:
            if seconds >= warn_at:
                warn_at += WARN_EVERY_SECONDS
                log.warning(str(self._late(rank, seconds)))
            yield
        raise self._late(rank, seconds)

    def _call(self, rank: int, purpose: str) -> socket.socket:
        address = Address(self._channel.ips[rank], self._ports[rank])
        attempts = self._attempts(rank)
        while True:
            next(attempts)
            try:
                return connections.call(address, self._key, [purpose, self._rank])[0].socket
            except TimeoutError:
                pass
            except connections.BROKEN as error:
                raise self._lost(rank, error) from None

    def _admit(self, connection: connections.Connection, hello: Any) -> None:
        ranks = range(len(self._names))
        if hello not in [[purpose, rank] for purpose in ("hold", "read") for rank in ranks]:
            return
        kept, rank = connection.socket.dup(), int(hello[1])
        connections.close_after_fork(kept)
        if hello[0] == "hold":
            self._hold(kept, rank)
        connection.send("welcome")
        if hello[0] == "read":
            with contextlib.suppress(CrossDevError):  # The caller has hung up again.
                names = [self._names[rank], self._names[self._rank]]
                self._readers[kept] = _Link(kept, _OWNER, rank, names)

    def _hold(self, connected: socket.socket, rank: int) -> None:
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _PROBES.items():
            connected.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        self._holds[connected] = rank

    def _serve(self) -> None:
        with contextlib.ExitStack() as at_end:
            at_end.callback(self._end)
            while not self._is_over.is_set() and (
                self._holds or not (self._rank or self._is_released)
            ):
                sockets: list[Any] = [*list(self._holds), *list(self._readers)]
                ready: Any = multiprocessing.connection.wait(sockets, _PERIOD)
                for one in ready:
                    if self._holds.pop(one, None) is not None:
                        at_end.callback(one.close)
                    elif not self._answer(self._readers[one]):
                        self._readers.pop(one).close()

    def _answer(self, link: _Link) -> bool:
        """Returns whether the reader is still there."""
        with contextlib.suppress(OSError, CrossDevError, IndexError, struct.error):
            value = self._shards[_REQUEST.unpack(link.socket.recv(_REQUEST.size))[0]].value()
            link.socket.sendall(b"\1")
            link.comm.broadcast([value], root=_OWNER, label=_LABEL)
            return True
        return False

    def _watch(self) -> None:
        while not self._is_over.wait(_PERIOD):
            for link in [*list(self._readers.values()), *list(self._owners.values())]:
                if (seconds := link.seconds_stuck()) > self._channel.timeout:
                    link.comm.abort(self._late(link.peer, seconds))

    def _end(self) -> None:
        self._acceptor.close()
        for hold in self._holds:
            hold.close()
        for link in self._readers.values():
            link.close()
        with self._reading:
            while self._owners:
                self._owners.popitem()[1].close()
        self._is_over.set()
