"""Names the worker at fault when a collective between hosts does not finish.

An engine only ever waits, or reports a broken connection. So each worker has a thread that posts
its status on the control channel, and aborts its collective when the others' statuses explain why
that is stuck.

The shm engine has the same messages, in `_native/shm/transport.cc`.
"""

import contextlib
import os
import signal
import threading
import time
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from tf_crossdev._util import log
from tf_crossdev.cluster import stacks
from tf_crossdev.cluster.control import messages
from tf_crossdev.cluster.control.channel import Channel
from tf_crossdev.cluster.control.startup_wait import WARN_EVERY_SECONDS
from tf_crossdev.errors import CrossDevError, Fault, WorkerLostError, WorkerTimeoutError

_STALL_SECONDS = 0.3  # Without a step for this long, a worker counts as stalled.
_LEAVING_SECONDS = 10.0
_MOST_STACKS = 2  # In one error.


class Progress(NamedTuple):
    collectives: int = 0  # The collectives that have finished.
    bytes_sent: int = 0
    waited: Sequence[float] = ()  # Seconds, by the rank waited for; our own if that is unknown.
    steps: int = 0  # Grows whenever data moves.
    busy: bool = False  # Inside a collective.
    place: str = "its start"  # Describes the current or last collective.
    blocked: float = 0.0  # Seconds for which collectives have held up their callers.


class Watched(Protocol):
    """What the watchdog needs of a Communicator."""

    def progress(self) -> Progress: ...

    def failure(self) -> CrossDevError | None: ...

    def abort(self, error: CrossDevError) -> None: ...


class Watchdog:
    def __init__(self, channel: Channel, comm: Watched, network: Watched | None) -> None:
        """`network` is the part of `comm` that reaches other hosts, if this worker has it."""
        self._channel, self._comm, self._network = channel, comm, network
        self._me, self._names = channel.rank, channel.names
        self._last, self._since, self._warnings = (-1, False), time.monotonic(), 0
        self._leaving = threading.Event()
        self._interrupts = _Interrupts()
        self._process, self._watched = os.getpid(), threading.get_ident()
        self._leaving_seconds = _LEAVING_SECONDS
        self._thread = threading.Thread(target=self._watch, name="tf_crossdev", daemon=True)
        self._thread.start()

    def leave(self, *, waits: bool = True) -> None:
        """If it `waits`, it returns when the others no longer need our connections."""
        if os.getpid() == self._process:
            self._leaving_seconds *= waits
            self._leaving.set()
            self._thread.join()
            self._interrupts.close()
            self._channel.close()

    def _watch(self) -> None:
        try:
            self._check_until_leaving()
        except Exception:
            # Without this thread, a collective could wait for ever. The others see this worker go.
            message = (
                f"The watchdog of {self._names[self._me]} has failed, so it could no longer "
                f"name a worker at fault. Please report this:\n{traceback.format_exc()}"
            )
            self._comm.abort(CrossDevError(message))
            self._channel.close()

    def _check_until_leaving(self) -> None:
        while not self._leaving.wait(self._channel.heartbeat_period):
            self._check()
        deadline = time.monotonic() + self._leaving_seconds
        while time.monotonic() < deadline and not self._check():
            time.sleep(self._channel.heartbeat_period / 10)

    def _check(self) -> bool:
        """Exchanges statuses and acts on them. Returns whether all have seen this worker stop."""
        progress, now = self._comm.progress(), time.monotonic()
        if (progress.steps, progress.busy) != self._last:
            self._last, self._since, self._warnings = (progress.steps, progress.busy), now, 0
        seconds = now - self._since

        self._channel.post("status", self._status(progress, seconds, self._others()))
        self._channel.heartbeat()
        others = self._others()
        interrupted = self._interrupts.happened()
        if not (failure := self._comm.failure()):
            failure = self._diagnose(progress, seconds, others)
            if interrupted and progress.busy:
                failure = interruption(self._names[self._me], progress.place)
        if failure:
            self._comm.abort(failure)  # Within the host and between hosts, whichever failed first.
        unreachable = self._channel.gone | self._channel.silent
        return 0 in unreachable or all(
            rank in unreachable or int(status.get("seen", "0"), 16) >> self._me & 1
            for rank, status in others.items()
        )

    def _others(self) -> dict[int, dict[str, Any]]:
        posted = self._channel.posted("status")
        return {rank: posted.get(rank, {}) for rank in range(len(self._names)) if rank != self._me}

    def _status(self, progress: Progress, seconds: float, others: dict[int, Any]) -> dict[str, Any]:
        """Returns this worker's status. It is constant during training, so little is sent."""
        failure = self._comm.failure()
        done = None if self._network is None else self._network.progress().collectives

        def may_leave(theirs: dict[str, Any]) -> bool:
            needed = done is not None and (theirs.get("collectives") or 0) > done
            return theirs.get("state") in ("left", "failed") and (bool(failure) or not needed)

        # A bit for each rank: worker 0 passes every status on to every worker.
        seen = sum(1 << rank for rank in others if may_leave(others[rank]))
        status: dict[str, Any] = {"seen": f"{seen:x}"}
        if failure:
            return status | {"state": "failed", "error": messages.report_of(failure)}
        if self._leaving.is_set():
            return status | {"state": "left", "place": progress.place, "collectives": done}
        if seconds < _STALL_SECONDS:
            return status | {"state": "moving"}
        if progress.busy:
            return status | {"state": "waiting", "place": progress.place}
        is_late = seconds > self._channel.timeout / 2
        is_late &= any(theirs.get("state") == "waiting" for theirs in others.values())
        stack = stacks.of_thread(self._watched) if is_late else ""
        return status | {"state": "away", "place": progress.place, "stack": stack}

    def _diagnose(
        self, progress: Progress, seconds: float, others: dict[int, Any]
    ) -> CrossDevError | None:
        stuck = progress.busy and seconds >= _STALL_SECONDS
        needs = f"{self._names[self._me]} needs it for {progress.place}."
        network = None if self._network is None else self._network.progress()
        for rank, status in others.items():
            if status.get("state") == "left":
                done = status["collectives"]
                if network and network.busy and done is not None and done <= network.collectives:
                    return WorkerLostError(
                        f"{self._names[rank]} has exited, or closed its strategy, after "
                        f"{status['place']}; {needs}\nEvery worker must run the same reductions; "
                        "see its output for an error.",
                        ranks=[rank],
                    )
            elif stuck and rank in self._channel.gone and status.get("state") != "failed":
                return WorkerLostError(
                    f"{self._names[rank]} died in or after "
                    f"{status.get('place', 'a recent collective')}; {needs}\nIt was killed or "
                    "crashed: see its output, and the system's log for a lack of memory.",
                    ranks=[rank],
                )
        for rank, status in others.items():  # Last, since another worker may be the cause.
            if status.get("state") == "failed":
                return messages.error_from(status["error"], rank, self._names[rank])
        return self._find_late(progress, seconds, others) if stuck else None

    def _find_late(
        self, progress: Progress, seconds: float, others: dict[int, Any]
    ) -> CrossDevError | None:
        timeout, silent = self._channel.timeout, self._channel.silent
        warn_at = min(WARN_EVERY_SECONDS, timeout / 2) + self._warnings * WARN_EVERY_SECONDS
        if seconds < min(warn_at, timeout):
            return None
        late = dict.fromkeys(
            sorted(silent), "which does not answer: it is stopped, or cut off from us"
        )
        for rank, status in others.items():
            if status.get("state") == "away" and 0 not in silent:  # Statuses come through worker 0.
                stack = status["stack"] if seconds >= timeout and len(late) < _MOST_STACKS else ""
                late.setdefault(rank, f"alive and last seen at {status['place']}{stack}")
        if not late and any(status.get("state") == "moving" for status in others.values()):
            return None
        causes = "\n  ".join(f"{self._names[rank]}, {how}" for rank, how in late.items())
        causes = causes or "the network: every worker is in a collective, but no data arrives"
        report = f"{self._names[self._me]} has waited {seconds:.1f} s in {progress.place} for:"
        report += f"\n  {causes}"
        if seconds >= timeout:
            advice = "See what holds it up; if it is only slow, pass a larger `timeout`."
            return WorkerTimeoutError(f"{report}\n{advice}", ranks=sorted(late))
        log.warning(report)
        self._warnings += 1
        return None


def interruption(name: str, place: str) -> CrossDevError:
    return Fault.INTERRUPTED.error(f"{name} was interrupted in {place}.")


class _Interrupts:
    """Sees Ctrl-C while the main thread is inside TensorFlow and cannot."""

    def __init__(self) -> None:
        self._read, self._write = os.pipe()
        os.set_blocking(self._read, False)
        os.set_blocking(self._write, False)
        self._swap(-1, self._write)

    @staticmethod
    def _swap(expected: int, new: int) -> bool:
        """Replaces Python's wakeup descriptor, unless other code, such as asyncio, has set it."""
        if threading.current_thread() is not threading.main_thread():
            return False
        if (before := signal.set_wakeup_fd(new, warn_on_full_buffer=False)) != expected:
            signal.set_wakeup_fd(before)
        return True

    def happened(self) -> bool:
        with contextlib.suppress(BlockingIOError):
            heeded = signal.getsignal(signal.SIGINT) is signal.default_int_handler
            return signal.SIGINT in os.read(self._read, 4096) and heeded
        return False

    def close(self) -> None:
        if self._swap(self._write, -1):  # Otherwise Python may still write to it.
            os.close(self._read)
            os.close(self._write)
