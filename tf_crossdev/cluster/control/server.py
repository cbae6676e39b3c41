"""The notice board that worker 0 keeps. It answers a worker's news with all that is new to it."""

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
from tf_crossdev.cluster.control.connections import Line
from tf_crossdev.cluster.control.startup_wait import running_twice


class Board:
    def __init__(self, cluster: Cluster, period: float, silence: float) -> None:
        self._cluster, self._period, self._silence = cluster, period, silence
        self.token = secrets.token_hex(16)  # Tells this generation from the job's others.
        self.reached_at: set[str] = set()  # Our addresses that workers have called.
        self._changed = threading.Condition()
        # With their versions, and in the order of those.
        self._notices: dict[tuple[str, int], tuple[int, Any]] = {}
        self._voices: Counter[str] = Counter()
        self._topics: defaultdict[int, set[str]] = defaultdict(set)
        self._version = 0
        self._heard: dict[int, float] = {}
        self._gone: set[int] = set()
        self._lines: set[Line] = set()
        self.acceptor = Acceptor(self._serve, cluster.size, cluster.description)

    def exchange(self, rank: int, request: dict[str, Any]) -> dict[str, Any]:
        """It waits a moment for all workers to speak on the topic that the request awaits."""

        def is_complete(topic: str) -> bool:
            return self._voices[topic] == self._cluster.size

        with self._changed:
            self._topics[rank] |= request["news"].keys()
            if len(self._topics[rank]) > messages.MAX_TOPICS:
                raise ValueError(f"it has more than {messages.MAX_TOPICS} topics")
            now = self._heard[rank] = time.monotonic()
            for topic, value in request["news"].items():
                self._version += 1
                is_first = self._notices.pop((topic, rank), None) is None
                self._notices[topic, rank] = self._version, value
                self._voices[topic] += is_first
                if is_first and is_complete(topic):
                    self._changed.notify_all()
            if awaited := request["awaits"]:
                self._changed.wait_for(lambda: is_complete(awaited), self._period / 2)
            news = itertools.takewhile(
                lambda notice: notice[1][0] > request["version"], reversed(self._notices.items())
            )
            quiet = {r for r, heard in self._heard.items() if now - heard > self._silence}
            return {
                "version": self._version,
                "notices": [[*key, value] for key, (_, value) in news],
                "gone": sorted(self._gone),
                "silent": sorted(quiet - self._gone - {0}),
            }

    def await_departures(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._lines, min(seconds, threading.TIMEOUT_MAX))

    def _serve(self, line: Line, hello: Any) -> None:
        if refusal := self._admit(line, hello):
            return line.send(refusal)
        rank = hello["rank"]
        try:
            line.send({"token": self.token})
            while True:
                request = line.receive(messages.MAX_REQUEST_BYTES)
                schemas.require(request, messages.request, "a request")
                line.send(self.exchange(rank, request))
        except ValueError as error:
            log.warning(f"dropped {self._cluster.name(rank)}: {error}.")
        finally:
            with self._changed:
                self._lines.discard(line)
                self._gone.add(rank)
                if not self._lines:
                    self._changed.notify_all()

    def _admit(self, line: Line, hello: Any) -> dict[str, Any]:
        if not isinstance(hello, dict) or hello.get("version") != messages.VERSION:
            return {"error": "worker 0 runs another version of tf_crossdev."}
        if not messages.hello(self._cluster.size)(hello):
            last = self._cluster.size - 1
            return {"error": f"worker 0 admits only well-formed calls from ranks 1 to {last}."}
        rank = hello["rank"]
        with self._changed:
            if rank in self._gone or hello["left"] == self.token:
                return {"later": True}  # It has come for the next generation; ours is ending.
            if rank in self._heard:
                return {"error": running_twice(self._cluster.name(rank))}
            self._heard[rank] = time.monotonic()
            self._lines.add(line)
            if isinstance(own_end := line.socket.getsockname(), tuple):
                self.reached_at.add(own_end[0].removeprefix("::ffff:"))
            return {}

    def close(self) -> None:
        self.acceptor.close()
        with self._changed:
            for line in self._lines:
                line.hang_up()
