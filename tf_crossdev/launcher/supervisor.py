"""Runs a command as workers: forwards signals, restarts them, and names the worker at fault."""

import contextlib
import functools
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tf_crossdev.launcher.door import Door
from tf_crossdev.launcher.output import JobOutput
from tf_crossdev.launcher.processes import WorkerProcesses
from tf_crossdev.launcher.resizing import Restarts
from tf_crossdev.launcher.unchanged import seeds
from tf_crossdev.launcher.workers import WorkerSpec

_FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_SHOWN_LINES = 12


class JobResult(NamedTuple):
    status: int  # The exit status of the worker at fault, or 0.
    was_stopped: bool  # The launcher got a signal, or its output was closed.
    hosts: tuple[str, ...] = ()  # Those on which an elastic job may be going on.


def supervise_with_restarts(
    command: Sequence[str],
    new_workers: Callable[[Sequence[str]], Sequence[WorkerSpec]],
    max_restarts: int,
    master_port: int | None = None,
) -> int:
    """Starts all workers again after each failure, and returns the last exit status.

    `new_workers` gets the hosts on which the job may be going on. With a `master_port`, further
    hosts can join.
    """
    restarts, hosts = Restarts(max_restarts), list[str]()
    while True:
        options: Any = {"forward_stdin": True, "restarts": restarts, "master_port": master_port}
        result = supervise(command, new_workers(hosts), **options)
        if result.status == 0 or result.was_stopped or not restarts.take():
            return result.status
        hosts = list(result.hosts)


def supervise(
    command: Sequence[str],
    workers: Sequence[WorkerSpec],
    *,
    prefix_stdout: bool = True,
    forward_stdin: bool = False,
    restarts: Restarts | None = None,
    master_port: int | None = None,
) -> JobResult:
    """Runs the workers once. If they fail, it prints why."""
    output = JobOutput(prefix_stdout=prefix_stdout)
    processes = WorkerProcesses(output, forward_stdin=forward_stdin, restarts=restarts)
    with _forwarding_signals(processes) as received, contextlib.ExitStack() as ending:
        if master_port is not None:
            welcome = functools.partial(_welcome, processes, workers[-1])
            ending.callback(Door(workers[-1].host, master_port, welcome).close)
        processes.run(command, workers)
    if output.is_broken:  # As under `| head`. Python would complain when it flushes at its exit.
        for stream in (sys.stdout, sys.stderr):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return JobResult(128 + signal.SIGPIPE, True)
    if not processes.failed:
        return JobResult(0, bool(received))
    rank = min(processes.failed, key=lambda rank: rank in processes.secondary)
    status, who = processes.failed[rank], "mpiexec" if rank is None else f"worker {rank}"
    if received or status == 128 + signal.SIGTERM:  # `fit` exits so after saving a backup.
        lines = [f"the job was stopped by {signal.Signals([*received, signal.SIGTERM][0]).name}."]
    elif status < 0:
        lines = [f"{who} was ended by signal {-status} ({signal.strsignal(-status)})."]
    elif last_lines := _last_lines(output.stderr_tails.get(rank, b"")):
        lines = [f"{who} failed first, with status {status}:", *last_lines]
    else:
        lines = [f"{who} exited with status {status}."]
    print("tf-crossdev: " + "\n  ".join(lines), file=sys.stderr)
    hosts = () if processes.reports.has_ended else tuple(processes.reports.hosts)
    return JobResult(status if status > 0 else 128 - status, bool(received), hosts)


def _welcome(processes: WorkerProcesses, like: WorkerSpec) -> dict[str, Any] | None:
    """Returns None unless the job has formed, and goes on."""
    reports = processes.reports
    if (
        processes.failed
        or processes.is_stopping
        or not reports.latest
        or reports.latest["obstacle"]
    ):
        return None
    config, seed = like.environment["TF_CONFIG"], int(like.environment[seeds.VARIABLE])
    return {"nonce": like.nonce, "seed": seed, "config": config, "ticket": reports.ticket()}


@contextlib.contextmanager
def _forwarding_signals(processes: WorkerProcesses) -> Iterator[list[int]]:
    """Yields a list that collects the signals. Ctrl-C after an earlier signal kills the workers."""
    received: list[int] = []

    def handle(number: int, _: Any) -> None:
        processes.signal(signal.SIGKILL if number == signal.SIGINT and received else number)
        received.append(number)

    with contextlib.ExitStack() as restore:
        for number in _FORWARDED:
            if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup; it stays ignored.
                restore.callback(signal.signal, number, signal.signal(number, handle))
        yield received


def _last_lines(stderr: bytes) -> list[str]:
    text = stderr.decode(errors="replace").rpartition("Traceback (most recent call last):")[2]
    return text.strip("\n").splitlines()[-_SHOWN_LINES:]
