"""Measures where each worker's time goes, names one that holds the others up, and balances them.

The figures travel in an all-reduce that a loop makes anyway: it adds the numbers of `offer()` to
its own, and hands their sums to `accept()`.
"""

import statistics
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tf_crossdev._util import log
from tf_crossdev.comm.communicator import Communicator
from tf_crossdev.data.config import InputClock
from tf_crossdev.data.row_shares import RowShares
from tf_crossdev.strategy.timeline import Timeline

KINDS = ("seconds_in_input", "seconds_computing", "seconds_communicating", "seconds_waiting")

_WINDOW_SECONDS = 0.2
_SECONDS_TO_REMEMBER = 30.0
_SLOW_PART, _LEAST_SECONDS_LOST = 0.2, 0.5
_LEAST_GAIN = 0.04  # Other shares mean other shapes, for which kernels must be made again.
_MOST_SECONDS_TO_SETTLE = 10.0
_SLOW = (
    "worker {} keeps the others waiting for {:.0%} of the time. See what else runs on its host, "
    "and what its input and its callbacks do; strategy.stats() has each worker's seconds.{}"
)


class _Reading(NamedTuple):
    generation: int
    now: float
    blocked: float


def balanced(weights: Sequence[float], busy: Sequence[float]) -> tuple[list[float], float]:
    """Returns the parts of a batch that would keep all equally busy, and the speed that gains."""
    speeds = np.divide(weights, np.maximum(busy, 1e-9))
    gain = max(busy) * speeds.sum() / sum(weights) - 1
    speeds = np.maximum(speeds, speeds.mean() / 20)
    return (speeds / speeds.sum()).tolist(), float(gain)


class Pace:
    def __init__(
        self, comm: Communicator, clock: InputClock, shares: RowShares, timeline: Timeline | None
    ) -> None:
        self._comm, self._clock, self._shares, self._timeline = comm, clock, shares, timeline
        self._start = time.perf_counter()
        self._window = self._offered = _Reading(comm.generation, self._start, 0.0)
        self._is_void = True  # Whether the window holds what does not come with every step.
        self._due_in: int | None = None  # The generation whose next all-reduce has the figures.
        self._wall, self._busy = 0.0, np.zeros(0)  # Since the shares last changed.
        self._changes, self._has_warned = 0, False
        self.workers: list[dict[str, float]] = []  # The latest figures of all, by rank.

    def stats(self) -> dict[str, Any]:
        found = self._comm.stats() | {"seconds_in_input": self._clock.seconds}
        others = sum(found[kind] for kind in KINDS if kind in found)
        found["seconds_computing"] = max(0.0, time.perf_counter() - self._start - others)
        workers = self.workers if len(self.workers) == self._comm.size else []
        own = {kind: found[kind] for kind in KINDS}
        size = self._comm.size
        shares = self._shares.weights_in(self._comm.generation) or [1 / size] * size
        return found | {"workers": [own] if size == 1 else workers, "shares": list(shares)}

    def discard_window(self) -> None:
        self._is_void = True

    def offer(self, *, is_forced: bool = False) -> list[int]:
        comm, now = self._comm, time.perf_counter()
        if comm.is_lone:
            return []
        if not (is_forced or self._due_in == comm.generation):
            self._offered = _Reading(comm.generation, now, 0.0)
            return [self._is_void or now - self._window.now > _WINDOW_SECONDS]
        self._offered = reading = _Reading(comm.generation, now, comm.progress().blocked)
        stats, wall = self.stats(), now - self._window.now
        seconds = [
            *(stats[kind] for kind in KINDS),
            wall,
            wall - (reading.blocked - self._window.blocked),
        ]
        is_void = self._is_void or reading.generation != self._window.generation
        table = np.zeros([comm.size, len(seconds)], np.int64)
        table[comm.rank] = np.multiply(seconds, 1e6)
        return [is_void, *table.ravel().tolist()]

    def accept(self, sums: Sequence[int], *, may_warn: bool = False) -> None:
        if len(sums) <= 1:
            self._due_in = self._offered.generation if any(sums) else None
            return
        table = np.reshape(sums[1:], [-1, len(KINDS) + 2]) / 1e6
        self.workers = [dict(zip(KINDS, row, strict=False)) for row in table.tolist()]
        if self._offered.generation != self._window.generation:
            self._wall, self._changes = 0.0, 0
        self._window, self._due_in, self._is_void = self._offered, None, False
        if not sums[0]:
            kept = 0 if not self._wall else 0.5 if self._wall > _SECONDS_TO_REMEMBER else 1
            self._busy = table[:, -1] + (kept * self._busy if kept else 0)
            self._wall = table[0, -2] + kept * self._wall
            if not (self._shares.balances and self._balance()) and may_warn:
                self._warn_of_the_slowest()
        if self._timeline is not None:
            self._timeline.collect()

    def _balance(self) -> bool:
        """Returns whether it has changed the shares. Each change waits longer than the last."""
        settling = min(_WINDOW_SECONDS * 1.5**self._changes, _MOST_SECONDS_TO_SETTLE)
        generation, count = self._window.generation, len(self._busy)
        weights = self._shares.weights_in(generation) or [1 / count] * count
        better, gain = balanced(weights, self._busy.tolist())
        if self._wall < settling or gain < _LEAST_GAIN:
            return gain >= _LEAST_GAIN
        # After the first change, much of a small difference is noise.
        is_damped = self._changes and gain < 5 * _LEAST_GAIN
        self._shares.weigh(
            generation, np.mean([weights, better], 0).tolist() if is_damped else better
        )
        self._wall, self._changes, self._is_void = 0.0, self._changes + 1, True
        return True

    def _warn_of_the_slowest(self) -> None:
        *others, slowest = np.argsort(self._busy).tolist()
        lost = self._busy[slowest] - statistics.median(self._busy[others or [slowest]])
        if lost > max(_SLOW_PART * self._wall, _LEAST_SECONDS_LOST) and not self._has_warned:
            self._has_warned = True
            advice = (
                ""
                if self._shares.balances
                else " With --balance, or balance=True, it would get fewer rows."
            )
            log.job_warning(_SLOW.format(slowest, lost / self._wall, advice), self._comm.rank)
