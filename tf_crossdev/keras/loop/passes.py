"""Counts a loop's passes through its data, and can go through them again without training."""

import contextlib
import contextvars
import dataclasses
import functools
import itertools
import weakref
from collections.abc import Iterator
from typing import Any

from tf_crossdev.data.feeds import Feed, Feeds
from tf_crossdev.data.shuffles import Counts, Shuffles
from tf_crossdev.errors import CrossDevError
from tf_crossdev.keras import compat
from tf_crossdev.keras.loop import fingerprints
from tf_crossdev.keras.loop.py_datasets import EpochHooks

_UNCOUNTABLE = (
    "A backup could not go on exactly: training and validation share a shuffle whose state cannot "
    "be read, as when over 512 MiB of data in memory come before it. Shuffle them separately."
)


@dataclasses.dataclass
class Loop:
    """One call of `fit`, `evaluate` or `predict`."""

    model: Any
    ending: contextlib.ExitStack
    inputs: list["Passes"] = dataclasses.field(default_factory=list)  # Training, then validation.
    validation: Any = None  # What a backup has recorded of it. Keras makes that input late.


_loop: contextvars.ContextVar[Loop] = contextvars.ContextVar("loop")


def current_loop() -> Loop | None:
    return _loop.get(None)


@contextlib.contextmanager
def loop_running(model: Any) -> Iterator[None]:
    with contextlib.ExitStack() as ending:
        ending.callback(_loop.reset, _loop.set(Loop(model, ending)))
        yield


class Passes:
    """What Keras iterates over, once for each pass through the data."""

    def __init__(self, epochs: Any, source: Any, is_by_index: bool) -> None:
        """With `is_by_index`, reading a batch leaves no trace in the source."""
        self._epochs: Any = weakref.proxy(epochs)
        self._source, self.is_by_index = source, is_by_index
        self._group, steps = epochs.steps_per_execution, epochs.num_batches
        self._period = steps and -(-steps // self._group) * self._group
        self.served: list[int] = []  # By pass.
        self.recorded: list[int] | None = None  # The same of an earlier run, while we follow it.
        self._latest: _Pass | None = None
        self.is_backed_up = False
        self.hooks: EpochHooks | None = None
        self._is_in_a_loop = False
        self._opened: Counts = []  # What the shuffles had drawn before the latest pass.
        self._resumed: Any = None  # A record of those, until a pass is opened.
        if (loop := current_loop()) is not None:
            loop.inputs.append(self)
            if len(loop.inputs) == 2 and loop.inputs[0].is_backed_up:
                self.back_up(loop)
                self._begin_validation(loop.inputs[0], loop.validation)

    @property
    def _adapter(self) -> Any:
        return getattr(self._epochs.data_adapter, "adapter", self._epochs.data_adapter)

    def back_up(self, loop: Loop) -> None:
        """Has it keep what `record` needs, from now on."""
        self.is_backed_up = True
        if (dataset := getattr(self._adapter, "py_dataset", None)) is not None:
            self.hooks = EpochHooks(self._epochs.data_adapter, dataset)
            loop.ending.enter_context(self.hooks.watched())

    def _begin_validation(self, training: "Passes", record: Any) -> None:
        if record:
            self._follow_order(record)
        own, theirs = self.shuffles(), training.shuffles()
        counts = own.counts() if own else []
        are_shared = own.shared_with(theirs) if own and theirs else [False] * len(counts)
        if any(x is None and is_shared for x, is_shared in zip(counts, are_shared, strict=True)):
            raise CrossDevError(_UNCOUNTABLE)
        if record:
            self.served = list(record["served"])
            for count in self.served:
                self._pass_over(count)
            if self.hooks and "hooks" in record:
                with compat.loading_paused(self._epochs):
                    self.hooks.replay(record["hooks"], sets_global=training.is_by_index)
            if training.hooks:  # To make this input, Keras has read from it.
                training.hooks.undo_draws()
            if own and "counts" in record:  # Training has already set those that it shares.
                own.set_counts(counts)
                pairs = zip(record["counts"], are_shared, strict=False)
                apart = [None if is_shared else count for count, is_shared in pairs]
                own.set_counts(apart, gaps=[()] * len(apart))

    def __iter__(self) -> Iterator[Feed]:
        if self._latest is not None and self._latest.feeds is None:
            self._pass_over(self.served[-1])
        self.served.append(0)
        self._latest = _Pass(self, len(self.served) - 1)
        if self.recorded is None or self._is_read_again():
            self._latest.feeds = self.open(0)
        return self._latest

    def _is_read_again(self) -> bool:
        """A pass over a `PyDataset` that spans epochs must be read between their hooks."""
        is_last = len(self.served) == len(self.recorded or ())
        return bool(is_last and self.hooks and self._epochs.steps_per_epoch)

    def open(self, skip: int) -> Feeds:
        """Opens the latest pass."""
        if shuffles := self.shuffles():
            if record := self._resumed:
                is_continued = len(self.served) == len(record["served"])
                shuffles.set_counts(record["opened" if is_continued else "counts"], record["gaps"])
            self._opened, self._resumed = shuffles.begin_pass(), None
        if not self._is_in_a_loop and (loop := current_loop()):
            self._is_in_a_loop = True
            loop.ending.push(functools.partial(self._end_loop, shuffles, self._opened))
        return self._source.feeds(self._group, self._period, skip)

    def _end_loop(self, shuffles: Shuffles | None, start: Counts, error: Any, *_: Any) -> None:
        self._is_in_a_loop = False
        if self._latest is not None and self._latest.feeds is not None:
            self._latest.feeds.finish_reading()
        if shuffles and error is None and self._latest is not None:
            if shuffles.are_repeated:
                self._latest.feeds = None  # It reads ahead no further.
                self._latest = None
                shuffles.end_pass(self._opened, self.served[-1])
            shuffles.leave_gap(start)

    def shuffles(self) -> Shuffles | None:
        """Returns None where nothing needs their counts, which cost a copy of the dataset."""
        aligned = getattr(self._source, "aligned", None)
        is_needed = aligned is not None and (self.is_backed_up or aligned.shuffles.are_repeated)
        return aligned.shuffles if aligned and is_needed else None

    def fingerprint(self, model: Any, folder: str) -> fingerprints.Fingerprint:
        aligned, steps = getattr(self._source, "aligned", None), self._epochs.steps_per_epoch
        return fingerprints.of_fit(model, self._adapter, aligned, steps, folder)

    def record(self) -> dict[str, Any]:
        order = self._source.order() if hasattr(self._source, "order") else None
        record = {"served": list(self.served), "order": order}
        if shuffles := self.shuffles():
            gaps = shuffles.gaps_since(self._opened)
            record |= {"counts": shuffles.counts(), "opened": self._opened, "gaps": gaps}
        return record | ({"hooks": self.hooks.record()} if self.hooks else {})

    def go_to(self, record: dict[str, Any], epochs: int, steps: int) -> None:
        """As if Keras had gone through so many epochs, and `steps` more but for their last call."""
        self._follow_order(record, record.get("gaps"))
        hooks = self.hooks if "hooks" in record else None
        is_seeded = hooks is not None and hooks.follow(record["hooks"])
        self.recorded = record["served"]
        with compat.loading_paused(self._epochs):
            for _ in range(epochs):
                with self._epochs.catch_stop_iteration():
                    for *_, batches in self._epochs:
                        if not list(itertools.islice(batches, self._group)):
                            raise StopIteration
        self.recorded = None
        if hooks and is_seeded and not steps:
            hooks.set_states(record["hooks"]["now"])
        if "counts" in record and (shuffles := self.shuffles()):
            self._resumed = record
            shuffles.set_counts(record["counts"])  # In case no epoch is left.

        def skipping(calls: Iterator[Any]) -> Iterator[Any]:
            self.recorded = []  # A Keras may number a call by its first step, or by its last.
            for *_, batches in itertools.islice(calls, max(0, (steps - 1) // self._group)):
                list(itertools.islice(batches, self._group))
            self.recorded = None
            yield from calls

        compat.change_next_epoch(self._epochs, skipping)

    def _follow_order(self, record: dict[str, Any], gaps: Any = None) -> None:
        if record["order"] and hasattr(self._source, "follow"):
            counted = {"counts": record["counts"], "gaps": gaps} if "counts" in record else {}
            self._source.follow(record["order"] | counted)

    def _pass_over(self, count: int) -> None:
        if not self.is_by_index:
            self._source.pass_over(count)


class _Pass(Iterator[Any]):
    def __init__(self, passes: Passes, index: int) -> None:
        self._passes, self._index = weakref.proxy(passes), index
        self.feeds: Feeds | None = None

    def __next__(self) -> Feed | None:
        passes, i, feed = self._passes, self._index, None
        recorded = passes.recorded
        if recorded and i < len(recorded) and passes.served[i] == recorded[i]:
            raise StopIteration
        if recorded is None and self.feeds is None:
            self.feeds = passes.open(passes.served[i])
        if self.feeds is not None:
            feed = next(self.feeds)
        passes.served[i] += 1
        return feed
