"""Writes what all workers do into one file in Chrome's trace format, on the chief's clock."""

import contextlib
import fcntl
import json
import os
import time
from typing import Any

from tf_crossdev.cluster.elastic import tickets
from tf_crossdev.cluster.spec import TIMELINE_VARIABLE
from tf_crossdev.comm import any_tensor, shared_errors
from tf_crossdev.comm.communicator import Communicator
from tf_crossdev.errors import CrossDevError

_MOST_EVENTS = 1_000_000  # Of one worker.
_ROUNDS_FOR_THE_CLOCK = 8
_START, _END = b'{"displayTimeUnit": "ms", "traceEvents": [\n', b"\n]}\n"
_begun: set[str] = set()  # The files to which this process has an earlier strategy's events.


class Timeline:
    @classmethod
    def if_asked_for(cls, comm: Communicator) -> "Timeline | None":
        path = tickets.setting(TIMELINE_VARIABLE)
        return cls(comm, os.path.abspath(path)) if path else None

    def __init__(self, comm: Communicator, path: str) -> None:
        """All workers make it together."""
        self._comm, self._path = comm, path
        number = tickets.own_number()
        self._number = comm.rank if number is None else number
        self._offset = time.time() - time.perf_counter()  # Of the job's clock.
        self._generation: int | None = None  # In which that was last measured.
        self._spans: list[tuple[float, float, str, str]] = []
        self._room, self._is_named = _MOST_EVENTS, False
        comm.transact(lambda: shared_errors.raise_on_all(comm, self._begin(), "the timeline"))
        self.collect()

    def _begin(self) -> Exception | None:
        if self._comm.rank or self._path in _begun or tickets.ticket():
            return None
        try:
            with open(self._path, "wb") as file:
                file.write(_START + _END)
        except OSError as error:
            return CrossDevError(
                f"The timeline cannot be written to {self._path!r}: {error.strerror}."
            )
        _begun.add(self._path)
        return None

    def note(self, name: str, start: float) -> None:
        """Records a span that ends now. `start` is a `time.perf_counter()`."""
        if len(self._spans) < self._room:
            self._spans.append((start, time.perf_counter(), name, "loop"))

    def collect(self) -> None:
        """Has the chief write all workers' new events. All call it together."""
        self._comm.transact(self._set_clock)
        by_rank = any_tensor.share(self._comm, self._take_events(), "the timeline")
        if self._comm.rank == 0:
            self._append([event for events in by_rank for event in events], "a+b")

    def close(self) -> None:
        """Adds this worker's last events, if the file is within its reach."""
        self._append(self._take_events(), "r+b")

    def _set_clock(self) -> None:
        """Takes the reading of the chief's clock that has come in the shortest time."""
        comm, readings = self._comm, []
        for _ in range(_ROUNDS_FOR_THE_CLOCK if self._generation != comm.generation else 0):
            start = time.perf_counter()
            own = 0 if comm.rank else int((start + self._offset) * 1e6)
            (chiefs,) = comm.count([own], "the timeline's clock")
            readings.append((time.perf_counter() - start, chiefs / 1e6 - start))
        if readings:
            self._generation, (error, offset) = comm.generation, min(readings)
            if not comm.is_one_host and abs(offset - self._offset) > error + 1e-3:
                self._offset = offset  # Otherwise the hosts' clocks agree better than it can tell.

    def _take_events(self) -> list[Any]:
        spans = [*self._spans, *((*x, "collective") for x in self._comm.take_spans())][: self._room]
        self._spans, self._room = [], self._room - len(spans)
        where = {"pid": self._number, "tid": 0}
        events: list[Any] = [
            {"name": name.partition(";")[0], "cat": kind, "ph": "X", **where}
            | {"ts": round((start + self._offset) * 1e6), "dur": round((end - start) * 1e6)}
            for start, end, name, kind in spans
        ]
        if not self._is_named:
            self._is_named, title = True, {"name": f"worker {self._number}"}
            events.append({"name": "process_name", "ph": "M", "args": title, **where})
        return events

    def _append(self, events: list[Any], mode: str) -> None:
        """Leaves the file whole JSON. A timeline that cannot be written does not end the job."""
        if not events:
            return
        text = ",\n".join(map(json.dumps, events)).encode()
        with contextlib.suppress(OSError), open(self._path, mode) as file:
            fcntl.lockf(file, fcntl.LOCK_EX)
            size = max(0, file.seek(0, os.SEEK_END) - len(_END))
            file.seek(file.truncate(size))
            file.write((b",\n" if size > len(_START) else b"" if size else _START) + text + _END)
