"""Batches for a loop that runs in Python and looks after the replicas itself, as Keras's do.

Before a batch is used, the workers must learn something of each other's. That can ride on a round
that the loop makes anyway: it takes `offer()` along, and hands the sums to `accept()`.
"""

import abc
import collections
import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_crossdev._util.tensors import checksums, rows
from tf_crossdev.comm import any_tensor
from tf_crossdev.comm.communicator import Communicator
from tf_crossdev.data import failures
from tf_crossdev.data.batches import Reader
from tf_crossdev.data.parts import PartReader
from tf_crossdev.data.read_ahead import ReadAhead


class Feed(NamedTuple):
    # One global batch; or, where the data differs by worker, a batch for each local replica.
    batches: list[Any]
    is_global: bool
    total: int  # The rows of all replicas of all workers together.
    all_have_rows: bool
    source: "weakref.ref[Feeds]"
    is_cut: bool = False  # Of the global batch, it holds only this worker's rows.


class _Taken(NamedTuple):
    elements: list[Any]
    numbers: Sequence[int]
    error: tf.errors.OpError | None = None


class Feeds(Iterator[Feed]):
    _NUMBERS: int  # That `_take` gives.

    def __init__(
        self,
        reader: Reader,
        batches: Iterator[Any],
        group: int,
        period: int | None,
        served: int = 0,
    ) -> None:
        """Reads `group` steps' batches at a time, and never ahead of a multiple of `period`."""
        self.reader, self.comm = reader, reader.comm
        self._next = functools.partial(reader.setting.clock.timed, lambda: next(batches, None))
        self._batches, self._group, self._period = batches, group, period
        self._replicas = reader.setting.replicas
        self._offered: list[_Taken] = []
        self._ready: collections.deque[tuple[_Taken, Sequence[int]]] = collections.deque()
        self._served = served

    def __next__(self) -> Feed:
        """What is wrong with a batch comes out only now, for the loop might have ended before."""
        if not self._ready:
            self.accept(self.comm.count(self._read(), "next batch"))
        taken, (errors, *sums) = self._ready[0]
        if errors and self.comm.size == 1 and taken.error:
            raise taken.error
        if errors:
            own = failures.describe(self.comm.rank, taken.error) if taken.error else ""
            failures.raise_if_any(failures.first_of(self.comm, tf.constant(own)))
        if (feed := self._feed(taken.elements, taken.numbers, sums)) is None:
            raise StopIteration
        self._ready.popleft()
        self._served += 1
        return feed

    def finish_reading(self) -> None:
        """Waits for Python code that reads ahead, which may draw from the script's generators."""
        if isinstance(self._batches, ReadAhead):
            self._batches.wait()

    def offer(self) -> list[int]:
        """Equally many numbers on all workers. None if there is nothing to prepare."""
        at_an_end = self._period and self._served % self._period == 0
        return [] if self._ready or at_an_end else self._read()

    def accept(self, sums: Sequence[int]) -> None:
        each = len(sums) // self._group
        self._ready += [(x, sums[i * each : (i + 1) * each]) for i, x in enumerate(self._offered)]
        self._offered = []

    def _read(self) -> list[int]:
        self._offered = [self._try_to_take() for _ in range(self._group)]
        return [n for taken in self._offered for n in (taken.error is not None, *taken.numbers)]

    def _try_to_take(self) -> _Taken:
        try:
            return _Taken(*self._take())
        except tf.errors.OpError as error:
            return _Taken([], [0] * self._NUMBERS, error)

    @abc.abstractmethod
    def _take(self) -> tuple[list[Any], list[int]]: ...

    @abc.abstractmethod
    def _feed(self, taken: list[Any], own: Sequence[int], sums: Sequence[int]) -> Feed | None: ...

    def _numbers(self, digest: int | None) -> list[int]:
        """Returns what `_compare` needs of a global batch. None stands for the end of the data."""
        has = digest is not None
        # 48 bits, so that the sum over all workers fits.
        return [has, has and self.comm.rank == 0, (digest or 0) >> 16]

    def _compare(self, own: Sequence[int], sums: Sequence[int]) -> tuple[bool, bool]:
        """Returns whether the chief has a batch, and whether all have the same.

        Raises `MismatchError` for a difference that the pipeline does not explain.
        """
        count, chief_has, digest_sum, *_ = sums
        if 0 < count < self.comm.size:
            self.reader.variation.require_harmless(failures.DIFFERENT_LENGTHS)
            return bool(chief_has), False
        if not (agree := digest_sum == self.comm.size * own[2]):
            self.reader.variation.require_harmless(failures.DIFFERENT_BATCHES)
        return bool(chief_has), agree

    def _whole(self, batch: Any) -> Feed:
        total = int(rows.count_rows(batch))
        return Feed([batch], True, total, total >= self._replicas, weakref.ref(self))


class GlobalFeeds(Feeds):
    _NUMBERS = 3

    def _take(self) -> tuple[list[Any], list[int]]:
        if (batch := self._next()) is None:
            return [], self._numbers(None)
        return [batch], self._numbers(checksums.of_batch(batch) if self.comm.size > 1 else 0)

    def _feed(self, taken: list[Any], own: Sequence[int], sums: Sequence[int]) -> Feed | None:
        exists, agree = self._compare(own, sums)
        if not exists:
            return None
        batch = taken[0] if taken else self.reader.nothing()
        return self._whole(batch if agree else self.reader.chiefs(batch))


class PartFeeds(Feeds):
    _NUMBERS = 4
    reader: PartReader

    def _take(self) -> tuple[list[Any], list[int]]:
        if (part := self._next()) is None:
            return [], [*self._numbers(None), 0]
        facts = self.reader.facts_of(part)
        return [part, facts], [*self._numbers(facts.digest), facts.has_failed]

    def _feed(self, taken: list[Any], own: Sequence[int], sums: Sequence[int]) -> Feed | None:
        exists, agree = self._compare(own, sums)
        if not exists:
            return None
        reader = self.reader
        part, facts = taken or [nothing := reader.nothing(), nothing.numbers]
        if not agree:
            batch, failure = reader.from_chief(part)
            failures.raise_if_any(failure)
            return self._whole(batch)
        if sums[3]:
            failures.raise_if_any(reader.failure(part))
        if facts.is_cut:
            return Feed([part.batch], True, facts.total, True, weakref.ref(self), is_cut=True)
        return self._whole(
            reader.from_maker(part.batch, facts.is_whole) if reader.by_turns else part.batch
        )


class PerWorkerFeeds(Feeds):
    _NUMBERS = 3

    def _take(self) -> tuple[list[Any], list[int]]:
        taken = [self._next() for _ in self.reader.devices]
        counts = [int(rows.count_rows(batch)) for batch in taken if batch is not None]
        batches = [rows.no_rows(self.reader.spec) if x is None else x for x in taken]
        return batches, [len(counts), sum(counts), sum(map(bool, counts))]

    def _feed(self, taken: list[Any], own: Sequence[int], sums: Sequence[int]) -> Feed | None:
        existing, total, with_rows = sums
        feed = Feed(taken, False, total, with_rows == self._replicas, weakref.ref(self))
        return feed if existing else None


def uncut(comm: Communicator, feed: Feed) -> Any:
    """Its global batch."""
    return joined(comm, feed.batches, [False]) if feed.is_cut else feed.batches[0]


def lend_rows(comm: Communicator, batches: list[Any]) -> Any:
    """The batch of the first replica that has rows, for all."""
    best = next((batch for batch in batches if rows.count_rows(batch)), batches[0])
    offer = tf.cast([rows.count_rows(best)], tf.bool)
    (offers,), _ = comm.all_gather([offer], label="which worker has rows")
    root = int(offers.numpy().argmax())
    return any_tensor.batch_from_one(comm, best, "rows on loan", comm.rank == root)


def joined(comm: Communicator, batches: list[Any], idle: Sequence[bool]) -> Any:
    """The global batch. An idle replica's entry in `batches` only gives the shapes."""
    pairs = zip(batches, idle, strict=True)
    own = [rows.tensors_of(rows.slice_rows(x, 0, 0) if skip else x) for x, skip in pairs]
    here = [rows.concat_rows(parts) for parts in zip(*own, strict=True)]
    return rows.replace_tensors(batches[0], any_tensor.gather(comm, here, "the whole batch"))
