"""Runs a host's worker processes until all have ended, and stops the rest when one fails."""

import contextlib
import json
import math
import os
import secrets
import selectors
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from tf_crossdev.cluster import blame
from tf_crossdev.cluster.elastic import tickets
from tf_crossdev.launcher.output import JobOutput, LineBuffer
from tf_crossdev.launcher.reports import Reports
from tf_crossdev.launcher.resizing import Resizer, Restarts
from tf_crossdev.launcher.unchanged import held_output
from tf_crossdev.launcher.workers import WorkerSpec

# Seconds after a failure. The others get time to report what they saw, and then to clean up.
_STOP_SIGNALS = ((2.0, signal.SIGTERM), (10.0, signal.SIGKILL))


class WorkerProcesses:
    def __init__(
        self, output: JobOutput, *, forward_stdin: bool = False, restarts: Restarts | None = None
    ) -> None:
        """With `forward_stdin`, worker 0 reads this process's standard input.

        With `restarts`, the workers of an elastic job are replaced, and `resize` can find it.
        """
        self.reports = Reports(is_listed=restarts is not None)
        self._restarts, self.is_stopping = restarts or Restarts(), False
        self.lost: dict[int | None, int] = {}  # Like `failed`, for those that the job has outlived.
        # Exit statuses by rank, in the order seen. A negative one is the number of a signal.
        self.failed: dict[int | None, int] = {}
        self.secondary: set[int | None] = set()  # The ranks that blame another worker.
        self._output, self._forward_stdin = output, forward_stdin
        self._running: dict[int | None, subprocess.Popen[bytes]] = {}
        self._pipes = selectors.DefaultSelector()

    def run(
        self, command: Sequence[str], workers: Sequence[WorkerSpec], timeout: float = math.inf
    ) -> list[int | None]:
        """Returns the ranks that ran out of time. However it ends, no worker is left."""
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self.reports.close)
            cleanup.callback(self._output.end_lines)
            cleanup.enter_context(self._pipes)
            self._resizer = resizer = Resizer(self.reports, workers, self._restarts)
            for worker in workers:
                self._start(worker, command, cleanup)
            self._wait(time.monotonic() + timeout, lambda x: self._start(x, command, cleanup))
            self.failed = resizer.failures(bool(self.failed)) | self.failed
            self.lost = {x: status for x, status in resizer.lost.items() if x not in self.failed}
            return list(self._running)

    def signal(self, number: int) -> None:
        self.is_stopping = True
        for process in [x for x in self._running.values() if x.returncode is None]:
            _signal_group(process, number)

    def _start(
        self, worker: WorkerSpec, command: Sequence[str], cleanup: contextlib.ExitStack
    ) -> None:
        held = [cleanup.enter_context(held_output.new_file()).fileno()] if worker.rank else []
        worker.environment.pop(held_output.FILE_VARIABLE, None)
        for descriptor in held:
            worker.environment[held_output.FILE_VARIABLE] = str(descriptor)
            cleanup.callback(self._show_held_output, worker.rank, descriptor)
        # Only a worker that fails creates this file, so a launcher that is killed leaves none.
        path = Path(tempfile.gettempdir(), f"tf-crossdev-blame-{secrets.token_hex(16)}")
        worker.environment[blame.FILE_VARIABLE] = str(path)
        worker.environment[tickets.LAUNCHER_VARIABLE] = f"{self.reports.name} {worker.rank}"
        cleanup.callback(self._read_blame, worker.rank, path)
        stdin = None if self._forward_stdin and not worker.rank else subprocess.DEVNULL
        process = worker.start(
            command, stdin=stdin, stdout=subprocess.PIPE, stderr=subprocess.PIPE, pass_fds=held
        )
        self._running[worker.rank] = cleanup.enter_context(process)
        cleanup.callback(self.signal, signal.SIGKILL)  # Leaving `process` waits for it.
        for pipe in filter(None, (process.stdout, process.stderr)):
            source = worker.rank, pipe is process.stderr, LineBuffer()
            self._pipes.register(pipe, selectors.EVENT_READ, source)

    def _show_held_output(self, rank: int | None, descriptor: int) -> None:
        """A worker that has died could not show it itself."""
        if rank in self.failed and rank not in self.secondary:
            self._output.write(rank, held_output.take_end(descriptor), is_stderr=True)

    def _read_blame(self, rank: int | None, path: Path) -> None:
        with contextlib.suppress(FileNotFoundError, ValueError):  # It may be half written.
            if blame.is_secondary(rank, json.loads(path.read_text())):
                self.secondary.add(rank)
        path.unlink(missing_ok=True)

    def _wait(self, deadline: float, start: Callable[[WorkerSpec], None]) -> None:
        failed_at, unsent, is_stopping = math.inf, list(_STOP_SIGNALS), False
        while self._running and time.monotonic() < deadline:
            self._copy_output(0.05)
            for rank, process in list(self._running.items()):
                if status := process.poll():
                    _signal_group(process, signal.SIGKILL)  # Its data loaders may still run.
                if status is None:
                    continue
                del self._running[rank]
                is_ours = is_stopping and -status in (signal.SIGTERM, signal.SIGKILL)
                if not (is_ours or self._resizer.outlives(rank, status)) and status:
                    self.failed[rank] = status
            if not (self.failed or self.is_stopping):
                self._resizer.tend({rank: x.pid for rank, x in self._running.items()}, start)
                self.failed = self._resizer.not_outlived()
            if self.failed or self._output.is_broken:
                failed_at = min(failed_at, time.monotonic())
            if unsent and time.monotonic() >= failed_at + unsent[0][0]:
                is_stopping = True
                self.signal(unsent.pop(0)[1])
        deadline = time.monotonic() + 1  # A worker's child may keep a pipe open and busy.
        while self._copy_output(0) and time.monotonic() < deadline:
            pass
        for rank, is_stderr, lines in (key.data for key in self._pipes.get_map().values()):
            self._output.write(rank, lines.flush(), is_stderr=is_stderr)

    def _copy_output(self, timeout: float) -> bool:
        """Copies what the workers have written to the output. Returns whether there was any."""
        arrived = {key.fd: os.read(key.fd, 1 << 16) for key, _ in self._pipes.select(timeout)}
        for key in list(self._pipes.get_map().values()):
            (rank, is_stderr, lines), data = key.data, arrived.get(key.fd)
            if data == b"":
                self._pipes.unregister(key.fd)
            ready = lines.flush() if data == b"" else lines.add(data or b"", time.monotonic())
            self._output.write(rank, ready, is_stderr=is_stderr)
        return bool(arrived)


def _signal_group(process: "subprocess.Popen[bytes]", number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, number)
