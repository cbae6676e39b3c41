"""The connections over which the members of a job tell each other their statuses.

Each member calls every other, and writes only to the connections that it has made. Those never hold
unread data, so when it dies its system closes them in order. That alone proves a death: a reset or
a refusal may come from a firewall.
"""

import contextlib
import dataclasses
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from tf_crossdev.cluster.control import connections, messages, schemas
from tf_crossdev.cluster.control.acceptor import Acceptor
from tf_crossdev.cluster.control.listening import INTERFACE_VARIABLE
from tf_crossdev.cluster.spec import MAX_ELASTIC_WORKERS, Address
from tf_crossdev.errors import ClusterConfigError

_SECONDS_TO_CALL = 60.0
_SECONDS_FOR_LAST_WORDS = 1.0

MEMBER = schemas.tuple_of(
    messages.token, schemas.optional(schemas.ip_address), schemas.integer(0, 65535), schemas.port
)


class Member(NamedTuple):
    id: str
    host: str | None  # None if only its own host can reach it.
    port: int
    label: int  # The port in its name, by which users know it.

    @property
    def where(self) -> Address | str:
        return Address(self.host, self.port) if self.host else connections.local_name(self.id)

    @property
    def address(self) -> Address:
        return Address(self.host or "localhost", self.label)

    def name(self, rank: int) -> str:
        return f"worker {rank} ({self.address.host})"


@dataclasses.dataclass(eq=False)
class Peer:
    member: Member
    status: dict[str, Any] = dataclasses.field(default_factory=dict)  # Its latest.
    heard_at: float = 0.0
    has_died: bool = False
    is_called: bool = False
    is_cut: bool = False  # Nothing reaches it any more. It may be alive.
    is_dropped: bool = False  # It gets one more status.
    writer: threading.Thread | None = None


class Links:
    def __init__(
        self,
        key: str,
        host: str | None,
        label: int,
        schema: schemas.Schema,
        on_news: Callable[[Peer], None],
    ) -> None:
        """Listens on `host`, or else locally. `on_news` is called while `changed` is held."""
        self.changed = threading.Condition()
        self.peers: dict[str, Peer] = {}
        self.status: dict[str, Any] = {"ping": 0}
        self._key, self._schema, self._on_news = key, schema, on_news
        self._version, self._process = 0, os.getpid()
        self._incoming: set[connections.Connection] = set()
        self._acceptor, own, port = (
            Acceptor(self._read, MAX_ELASTIC_WORKERS),
            secrets.token_hex(16),
            0,
        )
        if host is None:
            self._acceptor.open_local(own, key)
        else:
            port = self._listen(host)
        self.me = Member(own, host, port, label)

    def _listen(self, host: str) -> int:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            self._acceptor.open(socket.create_server((host, 0), family=family), self._key)
        except OSError as error:
            raise ClusterConfigError(
                f"This worker cannot listen on {host} ({error.strerror}). Choose its network with "
                f"{INTERFACE_VARIABLE}."
            ) from None
        return int(self._acceptor.listeners[0].getsockname()[1])

    def publish(self, **changes: Any) -> None:
        """Sends the status to all peers, also if nothing has changed."""
        with self.changed:
            self.status, self._version = self.status | changes, self._version + 1
            self.changed.notify_all()

    def link(self, member: Member) -> Peer:
        """Returns the peer, and calls it if it is new."""
        with self.changed:
            if member.id not in self.peers:
                peer = self.peers[member.id] = Peer(member)
                peer.writer = threading.Thread(target=self._write, args=(peer,), daemon=True)
                peer.writer.start()
            return self.peers[member.id]

    def drop(self, peer: Peer) -> None:
        with self.changed:
            peer.is_dropped = True
            self.changed.notify_all()

    def _call(self, peer: Peer) -> connections.Connection:
        deadline = time.monotonic() + _SECONDS_TO_CALL
        while True:
            try:
                return connections.call(peer.member.where, self._key, self.me)[0]
            except (TimeoutError, BlockingIOError):  # It may be busy.
                if peer.is_dropped or time.monotonic() > deadline:
                    raise
            time.sleep(0.1)

    def _write(self, peer: Peer) -> None:
        def news() -> Any:
            return self._version, peer.status.get("ping", 0), peer.is_dropped or peer.has_died

        with contextlib.suppress(*connections.BROKEN), contextlib.closing(self._call(peer)) as link:
            sent: Any = [None] * 3
            while not sent[-1]:
                with self.changed:
                    if not peer.is_called:
                        peer.is_called = True
                        self.changed.notify_all()
                    while news() == sent:
                        self.changed.wait()
                    sent, status = news(), self.status
                link.send(status | {"pong": sent[1]})
        with self.changed:
            peer.is_cut = True
            self.changed.notify_all()

    def _read(self, connection: connections.Connection, hello: Any) -> None:
        peer = self.link(Member(*schemas.require(hello, MEMBER, "a member")))
        self._incoming.add(connection)
        try:
            connection.send("welcome")
            while True:
                status = connection.receive(messages.MAX_REQUEST_BYTES)
                schemas.require(status, self._schema, "a status")
                with self.changed:
                    peer.status, peer.heard_at = status, time.monotonic()
                    self._on_news(peer)
                    self.changed.notify_all()
        except EOFError:
            with self.changed:
                peer.has_died = bool(peer.status)  # Otherwise it may have given up, to call again.
                self.changed.notify_all()
        finally:
            self._incoming.discard(connection)

    def close(self) -> None:
        """Sends the last status, and hangs up."""
        if os.getpid() != self._process:
            return
        self._acceptor.close()
        deadline, peers = time.monotonic() + _SECONDS_FOR_LAST_WORDS, list(self.peers.values())
        for peer in peers:
            self.drop(peer)
        for peer in peers:
            if peer.writer is not None and peer.is_called:
                peer.writer.join(max(0.0, deadline - time.monotonic()))
        for connection in list(self._incoming):
            connection.hang_up()
