"""Looks after a host's worker processes until they have all ended."""

import contextlib
import math
import os
import re
import selectors
import signal
import subprocess
import time
from collections.abc import Sequence
from typing import NamedTuple

from tf_crossdev.launcher.output import Output, WholeLines
from tf_crossdev.launcher.workers import Worker

# After a failure the others get time to say what they saw, then to clean up, and are then killed.
_STOPPING = ((2.0, signal.SIGTERM), (10.0, signal.SIGKILL))
# In the last words of a worker that has only lost another. It may exit before that one.
VICTIM = re.compile(r"WorkerLostError|WorkerTimeoutError|has given up| needs it for ")


class Failure(NamedTuple):
    rank: int | None
    status: int  # The negative of a signal's number, if that ended it.


class _Source(NamedTuple):
    rank: int | None
    is_error: bool
    lines: WholeLines


class Job:
    """When one worker fails, the others are stopped."""

    def __init__(self, output: Output, *, lends_stdin: bool = False) -> None:
        """With `lends_stdin`, the chief reads this process's standard input."""
        self.failures: list[Failure] = []  # In the order seen.
        self._output, self._lends_stdin = output, lends_stdin
        self._running: dict[int | None, subprocess.Popen[bytes]] = {}
        self._is_stopping = False
        self._schedule: list[tuple[float, int]] = []
        self._pipes = selectors.DefaultSelector()

    def run(
        self, command: Sequence[str], workers: Sequence[Worker], timeout: float = math.inf
    ) -> list[int | None]:
        """Returns the ranks that were out of time. However it ends, no worker is left."""
        try:
            for worker in workers:
                self._start(worker, command)
            self._wait(time.monotonic() + timeout)
            return list(self._running)
        finally:
            self.signal(signal.SIGKILL)
            for process in self._running.values():
                process.wait()
            for key in self._pipes.get_map().values():
                key.fileobj.close()  # type: ignore[union-attr]
            self._pipes.close()
            self._output.end_lines()

    def signal(self, number: int) -> None:
        for process in list(self._running.values()):
            _signal_group(process, number)

    def _start(self, worker: Worker, command: Sequence[str]) -> None:
        stdin = None if self._lends_stdin and not worker.rank else subprocess.DEVNULL
        process = worker.start(command, stdin=stdin, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        self._running[worker.rank] = process
        for pipe in (process.stdout, process.stderr):
            assert pipe is not None
            source = _Source(worker.rank, pipe is process.stderr, WholeLines())
            self._pipes.register(pipe, selectors.EVENT_READ, source)

    def _wait(self, deadline: float) -> None:
        while self._running and time.monotonic() < deadline:
            self._copy_output(0.05)
            for rank, process in list(self._running.items()):
                if (status := process.poll()) is not None:
                    del self._running[rank]
                    if status != 0:
                        _signal_group(process, signal.SIGKILL)  # Its data loaders.
                        self._note(Failure(rank, status))
            if self._output.is_broken:
                self._stop_soon()
            while self._schedule and self._schedule[0][0] <= time.monotonic():
                self._is_stopping = True
                self.signal(self._schedule.pop(0)[1])
        deadline = time.monotonic() + 1  # A worker's child may keep a pipe open and busy.
        while self._copy_output(0) and time.monotonic() < deadline:
            pass
        for key in self._pipes.get_map().values():
            self._show(key.data, key.data.lines.rest())

    def _note(self, failure: Failure) -> None:
        if not (self._is_stopping and -failure.status in (signal.SIGTERM, signal.SIGKILL)):
            self._stop_soon()
            self.failures.append(failure)

    def _stop_soon(self) -> None:
        if not (self._schedule or self._is_stopping):
            self._schedule = [(time.monotonic() + delay, number) for delay, number in _STOPPING]

    def _copy_output(self, timeout: float) -> bool:
        arrived = {key.fd: os.read(key.fd, 1 << 16) for key, _ in self._pipes.select(timeout)}
        for key in list(self._pipes.get_map().values()):
            source, data = key.data, arrived.get(key.fd)
            if data == b"":
                self._pipes.unregister(key.fileobj).fileobj.close()  # type: ignore[union-attr]
                self._show(source, source.lines.rest())
            else:
                self._show(source, source.lines.take(data or b"", time.monotonic()))
        return bool(arrived)

    def _show(self, source: _Source, data: bytes) -> None:
        if data:
            self._output.write(source.rank, data, is_error=source.is_error)


def _signal_group(process: "subprocess.Popen[bytes]", number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, number)
