"""Looks after a host's worker processes until they have all ended."""

import contextlib
import os
import re
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tf_crossdev.launching.output import LabelledStream, WholeLines
from tf_crossdev.launching.workers import Worker

# After a failure the others get time to say what they saw, then to clean up, and are then killed.
_STOPPING = ((2.0, signal.SIGTERM), (10.0, signal.SIGKILL))
_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_KEPT_BYTES = 16384  # Of each worker's standard error.
_SHOWN_LINES = 12
_VICTIM = re.compile(r"WorkerLostError|WorkerTimeoutError|has given up| needs it for ")


class Outcome(NamedTuple):
    status: int  # Of the worker at fault, or 0.
    was_signalled: bool  # The launcher was told to stop.


class _Source(NamedTuple):
    rank: int | None
    is_error: bool
    lines: WholeLines


def supervise(
    command: Sequence[str], workers: Sequence[Worker], *, label_stdout: bool = True
) -> Outcome:
    job = _Job(label_stdout)
    with job.passing_on_signals():
        try:
            for worker in workers:
                job.start(worker, command)
            job.wait()
        finally:
            job.signal(signal.SIGKILL)
    return job.report()


class _Job:
    def __init__(self, label_stdout: bool) -> None:
        self._label_stdout = label_stdout
        self._running: dict[int | None, subprocess.Popen[bytes]] = {}
        self._errors: dict[int | None, bytes] = {}
        self._failures: list[tuple[int | None, int]] = []  # Rank and status, in the order seen.
        self._is_stopping = False
        self._schedule: list[tuple[float, int]] = []
        self._signals_received = 0
        self._pipes = selectors.DefaultSelector()
        self._out = LabelledStream(sys.stdout.buffer)
        shared = os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno())
        self._err = self._out if shared else LabelledStream(sys.stderr.buffer)

    def start(self, worker: Worker, command: Sequence[str]) -> None:
        process = worker.start(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE
        )
        self._running[worker.rank] = process
        for pipe in (process.stdout, process.stderr):
            assert pipe is not None
            source = _Source(worker.rank, pipe is process.stderr, WholeLines())
            self._pipes.register(pipe, selectors.EVENT_READ, source)

    @contextlib.contextmanager
    def passing_on_signals(self) -> Iterator[None]:
        def handle(number: int, _: Any) -> None:
            self._signals_received += 1
            impatient = number == signal.SIGINT and self._signals_received > 1
            self.signal(signal.SIGKILL if impatient else number)

        # What is ignored, as under nohup, stays ignored.
        heeded = [n for n in _PASSED_ON if signal.getsignal(n) != signal.SIG_IGN]
        before = {number: signal.signal(number, handle) for number in heeded}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def signal(self, number: int) -> None:
        for process in list(self._running.values()):
            _signal_group(process, number)

    def wait(self) -> None:
        while self._running:
            self._copy_output(0.05)
            for rank, process in list(self._running.items()):
                if (status := process.poll()) is not None:
                    del self._running[rank]
                    if status != 0:
                        _signal_group(process, signal.SIGKILL)  # Its data loaders.
                        self._note_failure(rank, status)
            while self._schedule and self._schedule[0][0] <= time.monotonic():
                self._is_stopping = True
                self.signal(self._schedule.pop(0)[1])
        deadline = time.monotonic() + 1  # A worker's child may keep a pipe open and busy.
        while self._copy_output(0) and time.monotonic() < deadline:
            pass
        for key in self._pipes.get_map().values():
            self._show(key.data, key.data.lines.rest())

    def _note_failure(self, rank: int | None, status: int) -> None:
        if self._is_stopping and -status in (signal.SIGTERM, signal.SIGKILL):
            return  # Our own doing.
        if not self._failures:
            self._schedule = [(time.monotonic() + delay, number) for delay, number in _STOPPING]
        self._failures.append((rank, status))

    def _copy_output(self, timeout: float) -> bool:
        arrived = {key.fd: os.read(key.fd, 1 << 16) for key, _ in self._pipes.select(timeout)}
        for key in list(self._pipes.get_map().values()):
            source, data = key.data, arrived.get(key.fd)
            if data == b"":
                self._pipes.unregister(key.fileobj)
                self._show(source, source.lines.rest())
            else:
                self._show(source, source.lines.take(data or b"", time.monotonic()))
        return bool(arrived)

    def _show(self, source: _Source, data: bytes) -> None:
        rank = source.rank
        if not data:
            return
        if source.is_error:
            self._err.write(rank, data)
            self._errors[rank] = (self._errors.get(rank, b"") + data)[-_KEPT_BYTES:]
        else:
            self._out.write(rank if self._label_stdout else None, data)

    def report(self) -> Outcome:
        self._out.end_line()
        self._err.end_line()
        if not self._failures:
            return Outcome(0, self._signals_received > 0)
        # A victim may exit before the worker that it has lost.
        rank, status = min(self._failures, key=lambda failure: self._is_victim(*failure))
        who = "mpiexec" if rank is None else f"worker {rank}"
        if status < 0:
            lines = [f"{who} was ended by signal {-status} ({signal.strsignal(-status)})."]
        elif (words := self._last_words(rank)) and not self._signals_received:
            lines = [f"{who} failed first, with status {status}:", *words]
        else:
            lines = [f"{who} exited with status {status}."]
        print("tf-crossdev: " + "\n  ".join(lines), file=sys.stderr)
        return Outcome(status if status > 0 else 128 - status, self._signals_received > 0)

    def _last_words(self, rank: int | None) -> list[str]:
        text = self._errors.get(rank, b"").decode(errors="replace")
        return (
            text.rpartition("Traceback (most recent call last):")[2]
            .strip("\n")
            .splitlines()[-_SHOWN_LINES:]
        )

    def _is_victim(self, rank: int | None, status: int) -> bool:
        return status > 0 and any(map(_VICTIM.search, self._last_words(rank)))


def _signal_group(process: "subprocess.Popen[bytes]", number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, number)
