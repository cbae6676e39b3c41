"""Worker 0's end of the control channel: relays each worker's messages to all."""

import itertools
import secrets
import threading
import time
from collections import Counter, defaultdict
from typing import Any

from tf_crossdev._util import log
from tf_crossdev.cluster import Cluster
from tf_crossdev.cluster.control import messages, schemas
from tf_crossdev.cluster.control.acceptor import Acceptor
from tf_crossdev.cluster.control.connections import Connection
from tf_crossdev.cluster.control.startup_wait import running_twice


class Coordinator:
    def __init__(self, cluster: Cluster, period: float, silence: float) -> None:
        self._cluster, self._period, self._silence = cluster, period, silence
        self.token = secrets.token_hex(16)  # Tells this generation from the job's others.
        self.reached_at: set[str] = set()  # This host's addresses that workers have called.
        self._changed = threading.Condition()
        # By topic and rank, each with its version, and sorted by version.
        self._posts: dict[tuple[str, int], tuple[int, Any]] = {}
        self._posters: Counter[str] = Counter()  # How many workers have posted on a topic.
        self._topics: defaultdict[int, set[str]] = defaultdict(set)
        self._version = 0
        self._last_heard: dict[int, float] = {}
        self._gone: set[int] = set()
        self._connections: set[Connection] = set()
        self.acceptor = Acceptor(self._serve, cluster.size, cluster.description)

    def exchange(self, rank: int, request: dict[str, Any]) -> dict[str, Any]:
        """Stores a request's updates and answers it, after a short wait for its awaited topic."""

        def is_complete(topic: str) -> bool:
            return self._posters[topic] == self._cluster.size

        with self._changed:
            self._topics[rank] |= request["updates"].keys()
            if len(self._topics[rank]) > messages.MAX_TOPICS:
                raise ValueError(f"it has more than {messages.MAX_TOPICS} topics")
            now = self._last_heard[rank] = time.monotonic()
            for topic, value in request["updates"].items():
                self._version += 1
                is_first = self._posts.pop((topic, rank), None) is None
                self._posts[topic, rank] = self._version, value
                self._posters[topic] += is_first
                if is_first and is_complete(topic):
                    self._changed.notify_all()
            if awaited := request["awaits"]:
                self._changed.wait_for(lambda: is_complete(awaited), self._period / 2)
            updates = itertools.takewhile(
                lambda post: post[1][0] > request["version"], reversed(self._posts.items())
            )
            quiet = {r for r, heard in self._last_heard.items() if now - heard > self._silence}
            return {
                "version": self._version,
                "posts": [[*key, value] for key, (_, value) in updates],
                "gone": sorted(self._gone),
                "silent": sorted(quiet - self._gone - {0}),
            }

    def _serve(self, connection: Connection, hello: Any) -> None:
        if refusal := self._admit(connection, hello):
            return connection.send(refusal)
        rank = hello["rank"]
        try:
            connection.send({"token": self.token})
            while True:
                request = connection.receive(messages.MAX_REQUEST_BYTES)
                schemas.require(request, messages.request, "a request")
                connection.send(self.exchange(rank, request))
        except ValueError as error:
            log.warning(f"dropped {self._cluster.name(rank)}: {error}.")
        finally:
            with self._changed:
                self._connections.discard(connection)
                self._gone.add(rank)
                if not self._connections:
                    self._changed.notify_all()

    def _admit(self, connection: Connection, hello: Any) -> dict[str, Any]:
        if not isinstance(hello, dict) or hello.get("version") != messages.VERSION:
            return {"error": "worker 0 runs another version of tf_crossdev."}
        if not messages.hello(self._cluster.size)(hello):
            last = self._cluster.size - 1
            return {"error": f"worker 0 admits only well-formed calls from ranks 1 to {last}."}
        rank = hello["rank"]
        with self._changed:
            if rank in self._gone or hello["left"] == self.token:
                return {"later": True}  # It has come for the next generation; ours is ending.
            if rank in self._last_heard:
                return {"error": running_twice(self._cluster.name(rank))}
            self._last_heard[rank] = time.monotonic()
            self._connections.add(connection)
            if isinstance(own_end := connection.socket.getsockname(), tuple):
                self.reached_at.add(own_end[0].removeprefix("::ffff:"))
            return {}

    def close(self, linger: float) -> None:
        with self._changed:
            seconds = min(linger, threading.TIMEOUT_MAX)
            self._changed.wait_for(lambda: not self._connections, seconds)
        self.acceptor.close()
        with self._changed:
            for connection in self._connections:
                connection.hang_up()
