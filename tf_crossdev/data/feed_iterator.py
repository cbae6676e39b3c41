"""Iterates over a source in Python, for loops that run the replicas themselves, as Keras's do.

The summaries of the next batches can share an all-reduce that the loop makes anyway: it adds the
numbers of `offer()` to its own, and hands their sums to `accept()`.
"""

import collections
import concurrent.futures
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from tf_crossdev.data.feeds import Feed
from tf_crossdev.data.sources import BatchSummary, Candidate, Source

_SUMMARY_LENGTH = len(BatchSummary._fields)
_SECONDS_TO_WAIT = 10.0


class FeedIterator(Iterator[Feed]):
    def __init__(
        self, source: Source, elements: Any, group: int, period: int | None, served: int = 0
    ) -> None:
        """It reads `group` steps at a time, and never ahead of a multiple of `period` steps."""
        self.source, self._elements = source, elements
        self._group, self._period, self._served = group, period, served
        self._offered: list[Candidate] = []
        self._ready: collections.deque[tuple[Candidate, BatchSummary]] = collections.deque()

    def __next__(self) -> Feed:
        """A batch's error is raised only here, because the loop may end before it needs that."""
        if not self._ready:
            comm = self.source.comm
            self.accept(comm.transact(lambda: comm.count(self._read(), self.source.label)))
        exists, feed = self.source.resolve(*self._ready[0])
        if not exists:
            raise StopIteration
        self._ready.popleft()
        self._served += 1
        return feed._replace(iterator=weakref.ref(self))

    def offer(self) -> list[int]:
        """Reads the next batches, if they are due, and returns the numbers to be summed."""
        is_between_epochs = self._period and self._served % self._period == 0
        return [] if self._ready or is_between_epochs else self._read()

    def accept(self, sums: Sequence[int]) -> None:
        for i, candidate in enumerate(self._offered):
            summary = BatchSummary(*sums[i * _SUMMARY_LENGTH : (i + 1) * _SUMMARY_LENGTH])
            self._ready.append((candidate, summary))
        self._offered = []

    def offer_again(self) -> None:
        """Forgets the sums of the batches that it has read ahead, since a newcomer has none."""
        self._offered[:0] = [candidate for candidate, _ in self._ready]
        self._ready.clear()

    def finish_reading(self) -> None:
        """Waits for Python code that reads ahead, which may draw the script's random numbers."""
        if isinstance(self._elements, ReadAhead):
            self._elements.wait()

    def _read(self) -> list[int]:
        """Returns the summaries. Batches that were offered in vain are not read again."""
        source = self.source
        while len(self._offered) < self._group:
            self._offered.append(source.take(self._elements))
        return [number for candidate in self._offered for number in source.summary_of(candidate)]


class ReadAhead(Iterator[Any]):
    """Reads one element ahead in another thread, but never past a multiple of `period`.

    With `prefetch`, timing decides how far a generator has got when a loop stops or an epoch ends.
    Workers with equal generators and equal seeds would then go on with different batches.
    """

    def __init__(self, elements: Iterator[Any], period: int | None, served: int) -> None:
        self._elements, self._period, self._served = elements, period, served
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "tf_crossdev input")
        self._coming: concurrent.futures.Future[Any] | None = None

    def __next__(self) -> Any:
        coming, self._coming = self._coming, None
        element = coming.result() if coming else next(self._elements, None)
        if element is None:
            raise StopIteration
        self._served += 1
        if not self._period or self._served % self._period:
            self._coming = self._thread.submit(next, self._elements, None)
        return element

    def wait(self) -> None:
        """Returns when no element is being read, or when the generator seems to be stuck."""
        concurrent.futures.wait(filter(None, [self._coming]), _SECONDS_TO_WAIT)
