"""Runs a job for a command line: passes signals on, and says at the end who was at fault."""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tf_crossdev.launcher.job import VICTIM, Failure, Job
from tf_crossdev.launcher.output import Output
from tf_crossdev.launcher.workers import Worker

_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_SHOWN_LINES = 12


class Outcome(NamedTuple):
    status: int  # Of the worker at fault, or 0.
    was_signalled: bool  # The launcher was told to stop.


def supervise(
    command: Sequence[str],
    workers: Sequence[Worker],
    *,
    label_stdout: bool = True,
    lends_stdin: bool = False,
) -> Outcome:
    output = Output.to_terminal(label_stdout=label_stdout)
    job = Job(output, lends_stdin=lends_stdin)
    with _passing_on_signals(job) as received:
        job.run(command, workers)
    if output.is_broken:  # As under `| head`. Python would complain when it flushes at its exit.
        for stream in (sys.stdout, sys.stderr):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return Outcome(128 + signal.SIGPIPE, True)
    if not job.failures:
        return Outcome(0, bool(received))

    def is_victim(failure: Failure) -> bool:
        return failure.status > 0 and any(map(VICTIM.search, _last_words(output, failure.rank)))

    rank, status = min(job.failures, key=is_victim)
    who = "mpiexec" if rank is None else f"worker {rank}"
    if received or status == 128 + signal.SIGTERM:  # With the latter, it has saved and stopped.
        lines = [f"the job was stopped by {signal.Signals([*received, signal.SIGTERM][0]).name}."]
    elif status < 0:
        lines = [f"{who} was ended by signal {-status} ({signal.strsignal(-status)})."]
    elif words := _last_words(output, rank):
        lines = [f"{who} failed first, with status {status}:", *words]
    else:
        lines = [f"{who} exited with status {status}."]
    print("tf-crossdev: " + "\n  ".join(lines), file=sys.stderr)
    return Outcome(status if status > 0 else 128 - status, bool(received))


@contextlib.contextmanager
def _passing_on_signals(job: Job) -> Iterator[list[int]]:
    received: list[int] = []

    def handle(number: int, _: Any) -> None:
        job.signal(signal.SIGKILL if number == signal.SIGINT and received else number)
        received.append(number)

    # What is ignored, as under nohup, stays ignored.
    heeded = [n for n in _PASSED_ON if signal.getsignal(n) != signal.SIG_IGN]
    before = {number: signal.signal(number, handle) for number in heeded}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _last_words(output: Output, rank: int | None) -> list[str]:
    text = output.last_errors(rank).rpartition("Traceback (most recent call last):")[2]
    return text.strip("\n").splitlines()[-_SHOWN_LINES:]
