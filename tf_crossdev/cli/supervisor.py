"""Looks after a host's worker processes until they have all ended."""

import contextlib
import os
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

from tf_crossdev.cli.output import LabelledStream
from tf_crossdev.cluster.launching import Worker

# After a failure the others get time to say what they saw, then to clean up, and are then killed.
_STOPPING = ((2.0, signal.SIGTERM), (10.0, signal.SIGKILL))
_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def supervise(command: Sequence[str], workers: Sequence[Worker]) -> int:
    """Returns the exit status of the first worker that failed, or 0."""
    job = _Job()
    with job.passing_on_signals():
        try:
            for worker in workers:
                job.start(worker, command)
            job.wait()
        finally:
            job.signal(signal.SIGKILL)
    return job.report()


class _Job:
    def __init__(self) -> None:
        self._running: dict[int, subprocess.Popen[bytes]] = {}
        self._failures: list[tuple[int, int]] = []  # Rank and status, in the order seen.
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
        for pipe, stream in ((process.stdout, self._out), (process.stderr, self._err)):
            assert pipe is not None
            self._pipes.register(pipe, selectors.EVENT_READ, (worker.rank, stream))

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
                self.signal(self._schedule.pop(0)[1])
        deadline = time.monotonic() + 1  # A worker's child may keep a pipe open and busy.
        while self._copy_output(0) and time.monotonic() < deadline:
            pass

    def _note_failure(self, rank: int, status: int) -> None:
        if not self._failures:
            self._schedule = [(time.monotonic() + delay, number) for delay, number in _STOPPING]
        self._failures.append((rank, status))

    def _copy_output(self, timeout: float) -> bool:
        ready = self._pipes.select(timeout)
        for key, _ in ready:
            rank, stream = key.data
            if data := os.read(key.fd, 1 << 16):
                stream.write(rank, data)
            else:
                self._pipes.unregister(key.fileobj)
        return bool(ready)

    def report(self) -> int:
        self._out.end_line()
        self._err.end_line()
        if not self._failures:
            return 0
        rank, status = self._failures[0]
        how = f"exited with status {status}"
        if status < 0:
            how = f"was ended by signal {-status} ({signal.strsignal(-status)})"
        print(f"tf-crossdev: worker {rank} {how}.", file=sys.stderr)
        return status if status > 0 else 128 - status


def _signal_group(process: "subprocess.Popen[bytes]", number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, number)
