"""Decides which exits an elastic job outlives, and which workers to start or to end."""

import contextlib
import dataclasses
import itertools
import os
import signal
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import psutil

from tf_crossdev.cluster import cores
from tf_crossdev.cluster.elastic import membership, tickets
from tf_crossdev.launcher import workers
from tf_crossdev.launcher.reports import Reports
from tf_crossdev.launcher.workers import WorkerSpec

_SECONDS_TO_LEAVE = 10.0  # For a worker that the job has gone on without.


@dataclasses.dataclass
class Restarts:
    """The budget that restarts and replacements share."""

    most: int = 0
    used: int = 0

    def take(self, what: str = "") -> bool:
        if self.used >= self.most:
            return False
        self.used += 1
        print(f"tf-crossdev: restart {self.used} of {self.most}{what}.", file=sys.stderr)
        return True


class Resizer:
    def __init__(self, reports: Reports, first: Sequence[WorkerSpec], restarts: Restarts) -> None:
        self._reports, self._like, self._restarts = reports, first[-1], restarts
        numbers = [worker.rank or 0 for worker in first]
        self._numbers = itertools.count(max(numbers) + 1)
        self._newcomers = {x.rank for x in first if tickets.TICKET_VARIABLE in x.environment}
        self.lost: dict[Any, int] = {}  # The exit statuses of those that the job may do without.
        self._replaced: set[Any] = set()  # Or those that need not be.
        self._ending: dict[Any, float] = {}  # When to kill those that have been told to go.
        self._exits: dict[Any, float] = {}  # When each of the lost has ended.
        self._has_finished = False  # Whether a member has run the script to its end.
        self._to_start, self._pinned = 0, len(first)

    def _is_member(self, worker: Any) -> bool:
        is_new = self._reports.state_of(worker) in ("", membership.JOINING)
        return (
            not (is_new and worker in self._newcomers) and self._reports.rank_of(worker) is not None
        )

    def outlives(self, worker: Any, status: int) -> bool:
        """Notes an exit. Returns whether the job may go on, although the status is not 0."""
        reports, state = self._reports, self._reports.state_of(worker)
        self._has_finished |= not status and state == membership.LEFT
        is_elastic = reports.latest and not reports.latest["obstacle"]
        if not status or not (worker in self._newcomers or is_elastic):
            return False
        if state == membership.LEFT and reports.rank_of(worker) is not None:
            return False  # An error of the script's, or too few workers.
        self.lost[worker], self._exits[worker] = status, time.monotonic()
        if state == tickets.RETIRED or (
            worker in self._newcomers and state in ("", membership.JOINING)
        ):
            self._replaced.add(worker)  # Another newcomer would fail in the same way.
        return True

    def not_outlived(self) -> dict[Any, int]:
        """Returns the workers that have given up on the others, if those have not gone on."""
        return {
            worker: status
            for worker, status in self.lost.items()
            if self._reports.state_of(worker) == membership.OUT
            and self._is_member(worker)
            and time.monotonic() > self._exits[worker] + _SECONDS_TO_LEAVE
        }

    def failures(self, has_failed: bool) -> dict[Any, int]:
        """Returns, at the job's end, the losses that it has not outlived after all."""
        states = {x: self._reports.state_of(x) for x in self.lost}
        lost = {x: status for x, status in self.lost.items() if states[x] != tickets.RETIRED}
        unnoticed = {x: status for x, status in lost.items() if self._is_member(x)}
        if has_failed:
            return unnoticed
        if not self._has_finished:
            return unnoticed or {x: status for x, status in lost.items() if x not in self._ending}
        # Nobody has run what the script leaves to a chief that died after the last collective.
        return {x: status for x, status in unnoticed.items() if self._reports.rank_of(x) == 0}

    def tend(self, running: Mapping[Any, int], start: Callable[[WorkerSpec], None]) -> None:
        """Takes the process ids of the running workers."""
        reports, now = self._reports, time.monotonic()
        members = [
            x for x in running if self._is_member(x) and reports.state_of(x) != membership.OUT
        ]
        for worker in running.keys() - {*members}:
            if self._has_finished and not members:
                self._ending[worker] = now
            elif reports.state_of(worker) not in ("", membership.JOINING, membership.LEFT):
                self._ending.setdefault(worker, now + _SECONDS_TO_LEAVE)
            if now >= self._ending.get(worker, now + 1):
                os.kill(running[worker], signal.SIGKILL)
        ticket = None if self._has_finished else reports.ticket()
        for worker in [x for x in self.lost if x not in self._replaced]:
            if ticket and not self._is_member(worker):
                self._replaced.add(worker)
                self._to_start += self._restarts.take(f", in place of worker {worker}")
        staying = [x for x in running if x not in self._ending]
        if reports.wanted is not None:
            count, reports.wanted = reports.wanted, None
            self._to_start = max(0, count - len(staying))
            self._replaced.update(self.lost)
            for worker in staying[count:]:  # The youngest. One that has not joined just ends.
                self._ending[worker] = float("inf") if worker in members else now
                self._replaced.add(worker)
                print(f"tf-crossdev: retiring [{worker}].", file=sys.stderr)
                os.kill(running[worker], signal.SIGTERM)
        if self._to_start and ticket:
            count, ip = len(staying) + self._to_start, reports.own_host() or self._like.host
            for place in range(len(staying), count):
                number = next(x for x in self._numbers if x >= len(ticket["roster"]))
                self._newcomers.add(number)
                start(
                    workers.newcomer(number, self._like, ticket | {"local_rank": place}, ip, count)
                )
            self._to_start = 0
        elif reports.latest and 0 < len(running) != self._pinned:
            self._pinned = len(running)
            _pin(list(running.values()))


def _pin(pids: Sequence[int]) -> None:
    """Shares the cores out anew. A worker keeps its number of threads."""
    for pid, cpus in zip(pids, cores.shares(len(pids)), strict=True):
        with contextlib.suppress(psutil.Error):
            for thread in psutil.Process(pid).threads():
                with contextlib.suppress(OSError):  # It has ended.
                    os.sched_setaffinity(thread.id, cpus)
