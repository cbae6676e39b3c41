"""Counts a Keras loop's passes over its data, and replays them to resume from a backup."""

import contextlib
import contextvars
import dataclasses
import functools
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from tf_crossdev.data.feed_iterator import FeedIterator
from tf_crossdev.data.feeds import Feed
from tf_crossdev.data.tf_data.shuffles import DrawCounts, Shuffles
from tf_crossdev.errors import CrossDevError
from tf_crossdev.keras import compat
from tf_crossdev.keras.loop.backup import fingerprints
from tf_crossdev.keras.loop.common_order import CommonOrder
from tf_crossdev.keras.loop.py_datasets import EpochHooks

_UNREADABLE_SHUFFLE = (
    "A backup could not resume exactly: training and validation share a shuffle whose state cannot "
    "be read, as when over 512 MiB of data in memory come before it. Shuffle them separately."
)


@dataclasses.dataclass
class Loop:
    """One call of `fit`, `evaluate` or `predict`."""

    model: Any
    exit_stack: contextlib.ExitStack  # Is closed when the call ends.
    per_worker: Sequence[bool]  # For the data, and then for that of validation.
    inputs: list["Passes"] = dataclasses.field(default_factory=list)  # Training, then validation.
    validation: Any = None  # A backup's record of that input, which Keras makes only later.
    is_behind: bool = False  # Whether this worker has joined after the others made that input.

    def is_per_worker(self, index: int) -> bool:
        return self.per_worker[min(index, len(self.per_worker) - 1)]


_loop: contextvars.ContextVar[Loop | None] = contextvars.ContextVar("loop", default=None)
current_loop = _loop.get


@contextlib.contextmanager
def loop_running(model: Any, per_worker: Sequence[bool]) -> Iterator[None]:
    with contextlib.ExitStack() as ending:
        ending.callback(_loop.reset, _loop.set(Loop(model, ending, per_worker)))
        yield


class Passes:
    """What Keras iterates over, once for each pass over the data."""

    def __init__(
        self, epochs: Any, adapter: Any, data: Any, *, is_by_index: bool, is_own: bool = False
    ) -> None:
        """`data` has the method `feeds`. With `is_by_index`, reading changes nothing in it.

        If it `is_own`, it differs by worker, so the chief's record of its state suits no other.
        """
        self._is_own = is_own
        self._epochs: Any = weakref.proxy(epochs)
        self._adapter, self._data, self.is_by_index = adapter, data, is_by_index
        self._group, steps = epochs.steps_per_execution, epochs.num_batches
        self._period = steps and -(-steps // self._group) * self._group
        self.served: list[int] = []  # The steps of each pass so far.
        self.replayed: list[int] | None = None  # Those of an earlier run, while it is replayed.
        self._latest: _Pass | None = None
        self.is_backed_up = self._is_in_a_loop = False
        self.hooks: EpochHooks | None = None
        self.order: CommonOrder | None = None
        self._counts_at_open: DrawCounts = []  # Before the latest pass.
        self._resumed: Any = None  # The backup's record, until a pass is opened.
        if (loop := current_loop()) is not None:
            loop.inputs.append(self)
            if len(loop.inputs) == 2 and loop.inputs[0].is_backed_up:
                self.start_recording(loop)
                self._begin_validation(loop.inputs[0], loop.validation)

    def __iter__(self) -> Iterator[Feed]:
        if self._latest is not None and self._latest.feeds is None:
            self._replay_pass(self.served[-1])
        self.served.append(0)
        self._latest = _Pass(self, len(self.served) - 1)
        # A pass over a `PyDataset` that spans epochs must be read again between their hooks.
        spans_hooks = self.hooks and self._epochs.steps_per_epoch
        if self.replayed is None or (spans_hooks and len(self.served) == len(self.replayed)):
            self._latest.feeds = self.open(0)
        return self._latest

    def open(self, skip: int) -> FeedIterator:
        """Starts to read the latest pass, after its first `skip` steps."""
        if self.order is not None:
            self.order.begin_pass(len(self.served))
        if shuffles := self.shuffles():
            if record := self._resumed:
                is_continued = len(self.served) == len(record["served"])
                shuffles.set_counts(record["opened" if is_continued else "counts"], record["gaps"])
            self._counts_at_open, self._resumed = shuffles.begin_pass(), None
        if not self._is_in_a_loop and (loop := current_loop()):
            self._is_in_a_loop = True
            loop.exit_stack.push(functools.partial(self._end_loop, shuffles, self._counts_at_open))
        return self._data.feeds(self._group, self._period, skip)

    def _end_loop(self, shuffles: Shuffles | None, start: DrawCounts, error: Any, *_: Any) -> None:
        self._is_in_a_loop = False
        if self._latest is not None and self._latest.feeds is not None:
            self._latest.feeds.finish_reading()
        if shuffles and error is None and self._latest is not None:
            if shuffles.are_repeated:
                self._latest.feeds = None  # So that it reads no further ahead.
                self._latest = None
                shuffles.end_pass(self._counts_at_open, self.served[-1])
            shuffles.leave_gap(start)

    @property
    def _aligned(self) -> Any:
        return getattr(self._data, "aligned", None)  # Only a `tf.data` pipeline can be.

    @property
    def source(self) -> Any:
        return getattr(self._data, "source", self._data)

    def shuffles(self) -> Shuffles | None:
        """Returns None where nothing needs their counts, which cost a copy of the dataset."""
        shuffles = self._aligned and self._aligned.shuffles
        return shuffles if shuffles and (self.is_backed_up or shuffles.are_repeated) else None

    def start_recording(self, loop: Loop) -> None:
        """Starts to keep what `record` needs."""
        self.is_backed_up = True
        if (dataset := getattr(self._adapter, "py_dataset", None)) is not None and not self._is_own:
            self.hooks = EpochHooks(self._epochs.data_adapter, dataset)
            loop.exit_stack.enter_context(self.hooks.watched())

    def fingerprint(self, model: Any, folder: str) -> fingerprints.Fingerprint:
        steps = self._epochs.steps_per_epoch
        adapter = None if self._is_own else self._adapter  # It may be random, as it may differ.
        return fingerprints.of_fit(model, adapter, self._aligned, steps, folder)

    def record(self) -> dict[str, Any]:
        """Returns the position in the data, as a backup stores it."""
        record = {"served": list(self.served), "order": self._aligned and self._aligned.order()}
        if shuffles := self.shuffles():
            gaps = shuffles.gaps_since(self._counts_at_open)
            record |= {"counts": shuffles.counts(), "opened": self._counts_at_open, "gaps": gaps}
        return record | ({"hooks": self.hooks.record()} if self.hooks else {})

    def resume_at(self, record: dict[str, Any], epochs: int, steps: int) -> None:
        """Takes Keras's iterator through so many epochs and steps, but for the last step's call."""
        self._restore_order(record, record.get("gaps"))
        hooks = self.hooks if "hooks" in record else None
        is_seeded = hooks is not None and hooks.follow(record["hooks"])
        self.replayed = record["served"]
        with compat.loading_paused(self._epochs):
            for _ in range(epochs):
                with self._epochs.catch_stop_iteration():
                    for *_, batches in self._epochs:
                        if not list(itertools.islice(batches, self._group)):
                            raise StopIteration
        self.replayed = None
        if hooks and is_seeded and not steps:
            hooks.set_states(record["hooks"]["now"])
        if "counts" in record and (shuffles := self.shuffles()):
            self._resumed = record
            shuffles.set_counts(record["counts"])  # In case no epoch is left.

        def skipping(calls: Iterator[Any]) -> Iterator[Any]:
            self.replayed = []  # A Keras may number a call by its first step, or by its last.
            for *_, batches in itertools.islice(calls, max(0, (steps - 1) // self._group)):
                list(itertools.islice(batches, self._group))
            self.replayed = None
            yield from calls

        compat.change_next_epoch(self._epochs, skipping)

    def _begin_validation(self, training: "Passes", record: Any) -> None:
        """Brings the validation data to the position of `record`, if there is one."""
        if record:
            self._restore_order(record)
        own, theirs = self.shuffles(), training.shuffles()
        counts = own.counts() if own else []
        are_shared = own.shared_with(theirs) if own and theirs else [False] * len(counts)
        if any(x is None and is_shared for x, is_shared in zip(counts, are_shared, strict=True)):
            raise CrossDevError(_UNREADABLE_SHUFFLE)
        if not record:
            return
        self.served = list(record["served"])
        for steps in self.served:
            self._replay_pass(steps)
        if self.hooks and "hooks" in record:
            with compat.loading_paused(self._epochs):
                self.hooks.replay(record["hooks"], sets_global=training.is_by_index)
        if training.hooks:  # Keras has read from the validation data to make this input.
            training.hooks.undo_draws()
        if own and "counts" in record:  # Training has already set those that it shares.
            own.set_counts(counts)
            pairs = zip(record["counts"], are_shared, strict=False)
            unshared = [None if is_shared else count for count, is_shared in pairs]
            own.set_counts(unshared, gaps=[()] * len(unshared))

    def _restore_order(self, record: dict[str, Any], gaps: Any = None) -> None:
        if record["order"] and self._aligned:
            counted = {"counts": record["counts"], "gaps": gaps} if "counts" in record else {}
            self._data.restore_order(record["order"] | counted)

    def _replay_pass(self, steps: int) -> None:
        if not self.is_by_index:
            self._data.replay_pass(steps)


class _Pass(Iterator[Any]):
    """One pass over the data. While it is only replayed, it reads nothing and yields None."""

    def __init__(self, passes: Passes, index: int) -> None:
        self._passes, self._index = weakref.proxy(passes), index
        self.feeds: FeedIterator | None = None

    def __next__(self) -> Feed | None:
        passes, i = self._passes, self._index
        replayed = passes.replayed
        if replayed and i < len(replayed) and passes.served[i] == replayed[i]:
            raise StopIteration
        if replayed is None and self.feeds is None:
            self.feeds = passes.open(passes.served[i])
        feed = None if self.feeds is None else next(self.feeds)
        passes.served[i] += 1
        return feed
