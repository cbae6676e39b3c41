"""Keeps the orders of a pipeline's shuffles independent of timing, and of a restart."""

import collections
import contextlib
import functools
import re
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev.comm import any_tensor
from tf_crossdev.comm.communicator import Communicator
from tf_crossdev.data.seed_counter import SeedCounter
from tf_crossdev.data.stages import CannotMoveError, Stage, ends_with_prefetch

Counts = list[int | None]  # By shuffle. None where it cannot be read, or never changes.

_ONE_FOR_ONE = ("map", "options", "assert_cardinality", "zip", "prefetch")
_ALL = 1 << 62
_STATEFUL = re.compile("PyFunc|Variable|Random")


class _UnknownError(Exception):
    """How far a stage reads its input does not follow from its arguments."""


class Shuffles:
    """Those of one pipeline. Another may share some, as validation data can."""

    def __init__(self, top: Stage, stages: Sequence[Stage], comm: Communicator) -> None:
        self._top, self._stages, self._comm = top, stages, comm
        repeats = [stage for stage in top.walk(stop_at="cache") if stage.kind == "repeat"]
        self._repeated = [x for x in stages if any(x in one.walk() for one in repeats)]
        self._lengths: dict[Stage, tuple[int, int]] = {}  # As counted, and up to which limit.

    @property
    def are_repeated(self) -> bool:
        """Whether the number of draws depends on how far a pass is read."""
        return any(stage.reshuffles for stage in self._repeated)

    def counts(self) -> Counts:
        return [counter.count if counter else None for counter in self._counters()]

    def set_counts(self, counts: Counts, gaps: Sequence[Any] | None = None) -> None:
        for i, (counter, count) in enumerate(zip(self._counters(), counts, strict=False)):
            if counter and count is not None:
                counter.count = count
                counter.gaps = counter.gaps if gaps is None else dict(gaps[i])

    def gaps_since(self, counts: Counts) -> list[list[tuple[int, int]]]:
        return [
            [gap for gap in counter.gaps.items() if gap[0] >= (count or 0)] if counter else []
            for counter, count in zip(self._counters(), counts, strict=True)
        ]

    def shared_with(self, other: "Shuffles") -> list[bool]:
        theirs = [stage.seed_owner for stage in other._stages if stage.reshuffles]
        return [any(stage.seed_owner is x for x in theirs) for stage in self._stages]

    def begin_pass(self) -> Counts:
        _skip_gaps(filter(None, self._counters()))
        return self.counts()

    def end_pass(self, start: Counts, batches: int) -> None:
        """Undoes what depended on timing: how far the pass had read ahead. All workers call it.

        The counts become those of a plain process whose buffers were full, or else the chief's.
        """
        if not (batches and self.are_repeated):
            return
        draws, reached = collections.Counter[Stage](), self.counts()
        try:  # TensorFlow prefetches one batch by itself.
            self._read(self._top, batches + (not ends_with_prefetch(self._top.dataset)), draws)
        except _UnknownError:
            self.set_counts(any_tensor.share(self._comm, reached, "the state of a shuffle")[0])
            return
        for stage, counter, count in zip(self._stages, self._counters(), start, strict=True):
            if counter and count is not None:
                for _ in range(draws[stage]):
                    count = counter.after_gaps(count) + 1
                counter.count = count

    def leave_gap(self, start: Counts) -> None:
        """Notes the draws since `start`, which a longer pass over the same shuffle has not got."""
        for counter, count in zip(self._counters(), start, strict=True):
            if counter and count is not None and (end := counter.count) > count:
                counter.gaps[count] = end

    def _counters(self) -> list[SeedCounter | None]:
        return [counter_of(stage) for stage in self._stages]

    def _read(self, stage: Stage, count: int, draws: collections.Counter[Stage]) -> None:
        """Adds the draws of an iterator that is asked for `count` elements."""
        if not any(one in self._stages for one in stage.walk()):
            return
        size, times = stage.size, 1
        match stage.kind:
            case "prefetch":
                count += max(1, size)
            case "batch" | "padded_batch":
                count *= size
            case "take":
                count = count if size < 0 else min(count, size)
            case "skip" if size >= 0:
                count += size
            case "shuffle":
                draws[stage] += 1
                count = count + size - 1 if size > 0 else _ALL
            case "repeat":
                length = self._length(stage.inputs[0], count)
                times, count = divmod(count - 1, max(1, length))
                if 0 <= size <= times:
                    times, count = size - 1, length
                for _ in range(times):
                    self._read(stage.inputs[0], length + 1, draws)
                count += 1
            case kind if kind not in _ONE_FOR_ONE and _draws_depend_on_count(stage):
                raise _UnknownError
        for one in stage.inputs:
            self._read(one, count, draws)

    def _length(self, stage: Stage, most: int) -> int:
        """Returns its number of elements, or any from `most` on if it has that many."""
        known = int(stage.dataset.cardinality())
        if known != tf.data.UNKNOWN_CARDINALITY:
            return most if known < 0 else known
        if stage.kind in ("map", "options", "prefetch", "shuffle"):
            return self._length(stage.inputs[0], most)
        if any(map(_keeps_state, stage.walk())):
            raise _UnknownError  # Counting would leave a trace.
        length, limit = self._lengths.get(stage, (0, 0))
        if length == limit < most:
            count = _tf.unconverted(lambda total, _: total + 1)
            length = int(stage.dataset.take(most).reduce(tf.constant(0, tf.int64), count))
            self._lengths[stage] = length, most
        return length


def _draws_depend_on_count(stage: Stage) -> bool:
    return len(stage.inputs) > 1 or any(one.kind == "repeat" for one in stage.walk())


def _keeps_state(stage: Stage) -> bool:
    ops = [kind for function in stage.functions for kind in function.kinds]
    return stage.kind in ("from_generator", "cache") or any(map(_STATEFUL.search, ops))


def counter_of(stage: Stage) -> SeedCounter | None:
    """Returns None for a shuffle with one order, or whose generator is out of reach."""
    kept = vars(stage.seed_owner)
    if "_crossdev_counter" not in kept:
        kept["_crossdev_counter"] = None
        with contextlib.suppress(CannotMoveError):
            if stage.reshuffles:
                kept["_crossdev_counter"] = SeedCounter(stage.probe())
    return kept["_crossdev_counter"]


def skip_gaps_when_repeating(top: Stage, stages: Sequence[Stage], gaps: Sequence[Any]) -> bool:
    """Has a resumed pass draw the orders that it had. Returns whether a stage was changed."""
    wanted = {stage for stage, own in zip(stages, gaps, strict=True) if own}
    repeats = [stage for stage in top.walk(stop_at="cache") if stage.kind == "repeat"]
    for repeat in repeats:
        stages = [stage for stage in repeat.walk() if stage in wanted]
        if counters := list(filter(None, map(counter_of, stages))):
            repeat.between = functools.partial(_skip_gaps, counters)
    return any(repeat.between for repeat in repeats)


def _skip_gaps(counters: Iterable[SeedCounter]) -> None:
    for counter in counters:
        counter.skip_gaps()
