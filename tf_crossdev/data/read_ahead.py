"""Reads Python's generators ahead in a way that does not depend on timing.

With `prefetch`, how far a generator has got when a loop stops or an epoch ends is chance. Workers
whose generators are equal, and seeded alike, would then go on with different batches.
"""

import concurrent.futures
from collections.abc import Iterator
from typing import Any

_SECONDS_TO_WAIT = 10.0


class ReadAhead(Iterator[Any]):
    """Is one element ahead, in another thread, but never past a multiple of `period`."""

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
