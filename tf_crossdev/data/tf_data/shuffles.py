"""Keeps the orders of a pipeline's shuffles independent of timing, and of a restart.

A shuffle draws a new order for each pass, so its seeds and its count of draws decide the next. If
validation shares a shuffle with training, its draws are a *gap* in those that training sees.
"""

import collections
import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev.comm import any_tensor
from tf_crossdev.comm.communicator import Communicator
from tf_crossdev.data.tf_data.seed_counter import SeedCounter
from tf_crossdev.data.tf_data.stages import CannotRebuildError, Stage, cached_on, ends_with_prefetch

DrawCounts = list[int | None]  # By shuffle. None if it cannot be read, or never changes.

_ONE_FOR_ONE = ("map", "options", "assert_cardinality", "zip", "prefetch")
_ALL = 1 << 62
_STATEFUL = re.compile("PyFunc|Variable|Random")


class _UnpredictableError(Exception):
    """How far a stage reads its input does not follow from its arguments."""


class Shuffles:
    """The shuffles of one pipeline, but for those before a cache, whose order is then fixed."""

    def __init__(self, top: Stage, comm: Communicator) -> None:
        self._top, self._comm = top, comm
        self.stages = [stage for stage in top.walk(stop_at="cache") if stage.kind == "shuffle"]
        self._repeats = [stage for stage in top.walk(stop_at="cache") if stage.kind == "repeat"]
        repeated = {stage for repeat in self._repeats for stage in repeat.walk()}
        # If so, the number of draws depends on how far a pass is read.
        self.are_repeated = any(stage in repeated and stage.reshuffles for stage in self.stages)
        self._lengths: dict[Stage, tuple[int, int]] = {}  # As counted, and up to which limit.

    def counts(self) -> DrawCounts:
        return [counter.count if counter else None for counter in self._counters()]

    def set_counts(self, counts: DrawCounts, gaps: Sequence[Any] | None = None) -> None:
        for i, counter, count in self._known(counts):
            counter.count = count
            counter.gaps = counter.gaps if gaps is None else dict(gaps[i])

    def gaps_since(self, counts: DrawCounts) -> list[list[tuple[int, int]]]:
        return [
            [gap for gap in counter.gaps.items() if gap[0] >= (count or 0)] if counter else []
            for counter, count in zip(self._counters(), counts, strict=True)
        ]

    def shared_with(self, other: "Shuffles") -> list[bool]:
        theirs = [stage.seed_owner for stage in other.stages if stage.reshuffles]
        return [any(stage.seed_owner is x for x in theirs) for stage in self.stages]

    def begin_pass(self) -> DrawCounts:
        _skip_gaps(self._counters())
        return self.counts()

    def end_pass(self, start: DrawCounts, batches: int) -> None:
        """Undoes what depended on timing: how far the pass had read ahead. All workers call it.

        The counts become those of a plain process whose buffers were full, or else worker 0's.
        """
        if not (batches and self.are_repeated):
            return
        draws, reached = collections.Counter[Stage](), self.counts()
        try:  # TensorFlow prefetches one batch by itself.
            self._add_draws(self._top, batches + (not ends_with_prefetch(self._top.dataset)), draws)
        except _UnpredictableError:
            self.set_counts(
                any_tensor.share(self._comm, reached, "agreeing on a dataset's shuffles")[0]
            )
            return
        for i, counter, count in self._known(start):
            for _ in range(draws[self.stages[i]]):
                count = counter.after_gaps(count) + 1
            counter.count = count

    def leave_gap(self, start: DrawCounts) -> None:
        """Records the draws since `start` as a gap, for a longer pass over the same shuffles."""
        for _, counter, count in self._known(start):
            if (end := counter.count) > count:
                counter.gaps[count] = end

    def skip_gaps_when_repeating(self, gaps: Sequence[Any]) -> None:
        """Marks the repeats, so that a resumed pass draws the orders that it drew before."""
        with_gaps = {stage for stage, own in zip(self.stages, gaps, strict=True) if own}
        for repeat in self._repeats:
            counters = [counter_of(stage) for stage in repeat.walk() if stage in with_gaps]
            if any(counters):
                repeat.after_each_pass = functools.partial(_skip_gaps, counters)

    def _known(self, counts: DrawCounts) -> Iterator[tuple[int, SeedCounter, int]]:
        """Yields the index, the counter and the given count of each shuffle that has both."""
        for i, (counter, count) in enumerate(zip(self._counters(), counts, strict=False)):
            if counter and count is not None:
                yield i, counter, count

    def _counters(self) -> list[SeedCounter | None]:
        return [counter_of(stage) for stage in self.stages]

    def _add_draws(self, stage: Stage, count: int, draws: collections.Counter[Stage]) -> None:
        """Adds the draws of an iterator that is asked for `count` elements."""
        if not any(one in self.stages for one in stage.walk()):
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
                    self._add_draws(stage.inputs[0], length + 1, draws)
                count += 1
            case kind if kind not in _ONE_FOR_ONE and _draws_depend_on_count(stage):
                raise _UnpredictableError
        for one in stage.inputs:
            self._add_draws(one, count, draws)

    def _length(self, stage: Stage, limit: int) -> int:
        """Returns its number of elements, or any number from `limit` on if it has that many."""
        known = int(stage.dataset.cardinality())
        if known != tf.data.UNKNOWN_CARDINALITY:
            return limit if known < 0 else known
        if stage.kind in ("map", "options", "prefetch", "shuffle"):
            return self._length(stage.inputs[0], limit)
        if any(map(_keeps_state, stage.walk())):
            raise _UnpredictableError  # Counting its elements would change that state.
        length, counted_to = self._lengths.get(stage, (0, 0))
        if length == counted_to < limit:
            count = _tf.unconverted(lambda total, _: total + 1)
            length = int(stage.dataset.take(limit).reduce(tf.constant(0, tf.int64), count))
            self._lengths[stage] = length, limit
        return length


def _draws_depend_on_count(stage: Stage) -> bool:
    return len(stage.inputs) > 1 or any(one.kind == "repeat" for one in stage.walk())


def _keeps_state(stage: Stage) -> bool:
    ops = [op for function in stage.functions for op in function.op_types]
    return stage.kind in ("from_generator", "cache") or any(map(_STATEFUL.search, ops))


def counter_of(stage: Stage) -> SeedCounter | None:
    """Returns None for a shuffle with one order, or whose generator is out of reach."""

    def make() -> SeedCounter | None:
        try:
            return SeedCounter(stage.shuffle_of(tf.data.Dataset.range(1), 1))
        except CannotRebuildError:
            return None

    return cached_on(stage.seed_owner, "counter", make) if stage.reshuffles else None


def _skip_gaps(counters: Iterable[SeedCounter | None]) -> None:
    for counter in filter(None, counters):
        counter.skip_gaps()
