"""Counts a loop's passes through its data, and can go through them again without training."""

import contextlib
import contextvars
import dataclasses
import itertools
import weakref
from collections.abc import Iterator
from typing import Any

from tf_crossdev.input.feeds import Feed, Feeds
from tf_crossdev.keras import compat


@dataclasses.dataclass
class Loop:
    """One call of `fit`, `evaluate` or `predict`."""

    ending: contextlib.ExitStack
    inputs: list["Passes"] = dataclasses.field(default_factory=list)  # Training, then validation.
    validation: Any = None  # What a backup has recorded of it. Keras makes that input late.


_loop: contextvars.ContextVar[Loop] = contextvars.ContextVar("loop")


def current_loop() -> Loop | None:
    return _loop.get(None)


@contextlib.contextmanager
def loop_running() -> Iterator[None]:
    with contextlib.ExitStack() as ending:
        ending.callback(_loop.reset, _loop.set(Loop(ending)))
        yield


class Passes:
    """What Keras iterates over, once for each pass through the data."""

    def __init__(self, epochs: Any, source: Any, is_by_index: bool) -> None:
        """With `is_by_index`, reading a batch leaves no trace in the source."""
        self._epochs: Any = weakref.proxy(epochs)
        self._source, self._is_by_index = source, is_by_index
        self._group, steps = epochs.steps_per_execution, epochs.num_batches
        self._period = steps and -(-steps // self._group) * self._group
        self.served: list[int] = []  # By pass.
        self.recorded: list[int] | None = None  # The same of an earlier run, while we follow it.
        self._latest: _Pass | None = None
        if (loop := current_loop()) is not None:
            loop.inputs.append(self)
            if len(loop.inputs) == 2 and loop.validation:
                self._follow_order(loop.validation)
                self.served = list(loop.validation["served"])
                for count in self.served:
                    self._pass_over(count)

    def __iter__(self) -> Iterator[Feed]:
        if self._latest is not None and self._latest.feeds is None:
            self._pass_over(self.served[-1])
        self.served.append(0)
        self._latest = _Pass(self, len(self.served) - 1)
        if self.recorded is None:
            self._latest.feeds = self.open(0)
        return self._latest

    def open(self, skip: int) -> Feeds:
        return self._source.feeds(self._group, self._period, skip)

    def record(self) -> dict[str, Any]:
        order = self._source.order() if hasattr(self._source, "order") else None
        return {"served": list(self.served), "order": order}

    def go_to(self, record: dict[str, Any], epochs: int, steps: int) -> None:
        """As if Keras had gone through so many epochs, and `steps` more but for their last call."""
        self._follow_order(record)
        self.recorded = record["served"]
        with compat.loading_paused(self._epochs):
            for _ in range(epochs):
                with self._epochs.catch_stop_iteration():
                    for *_, batches in self._epochs:
                        if not list(itertools.islice(batches, self._group)):
                            raise StopIteration
        self.recorded = None

        def skipping(calls: Iterator[Any]) -> Iterator[Any]:
            self.recorded = []  # A Keras may number a call by its first step, or by its last.
            for *_, batches in itertools.islice(calls, max(0, (steps - 1) // self._group)):
                list(itertools.islice(batches, self._group))
            self.recorded = None
            yield from calls

        compat.change_next_epoch(self._epochs, skipping)

    def _follow_order(self, record: dict[str, Any]) -> None:
        if record["order"] and hasattr(self._source, "follow"):
            self._source.follow(record["order"])

    def _pass_over(self, count: int) -> None:
        if not self._is_by_index:
            self._source.pass_over(count)


class _Pass(Iterator[Any]):
    def __init__(self, passes: Passes, index: int) -> None:
        self._passes, self._index = weakref.proxy(passes), index
        self.feeds: Feeds | None = None

    def __next__(self) -> Feed | None:
        passes, i, feed = self._passes, self._index, None
        if passes.recorded is None:
            if self.feeds is None:
                self.feeds = passes.open(passes.served[i])
            feed = next(self.feeds)
        elif i < len(passes.recorded) and passes.served[i] == passes.recorded[i]:
            raise StopIteration
        passes.served[i] += 1
        return feed
