"""One source of batches for each case of input: global, divided, and per worker.

A step has three phases. Each worker `take`s a candidate from its input, an all-reduce sums their
summaries, and `resolve` makes a `Feed` of it, or raises the same error on all workers. The code is
written once for Python's integers, in eager loops, and for int64 tensors, in a `tf.function`.
"""

import abc
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tf_crossdev._util import log
from tf_crossdev._util.tensors import checksums, rows
from tf_crossdev._util.tensors.packing import Count
from tf_crossdev.comm import any_tensor
from tf_crossdev.data import errors
from tf_crossdev.data.config import InputConfig
from tf_crossdev.data.feeds import Feed
from tf_crossdev.data.tf_data.mismatches import MismatchPolicy


class BatchSummary(NamedTuple):
    """What a worker tells the others about its next batch, or the sums of that over all workers."""

    continues: Count = 0  # The loop ends when this sums to 0.
    exists: Count = 0
    checksum: Count = 0
    part_failed: Count = 0
    read_failed: Count = 0
    rows: Count = 0
    replicas_with_rows: Count = 0
    workers: Count = 1


class Candidate(NamedTuple):
    """What a worker has read for a step, before it has heard from the others."""

    element: Any
    summary: BatchSummary
    error: tf.errors.OpError | None = None


def branch(condition: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """Calls one of the functions: through `tf.cond` for a tensor, and otherwise at once."""
    if isinstance(condition, tf.Tensor):
        return tf.cond(condition, if_true, if_false)
    return if_true() if condition else if_false()


class Source(abc.ABC):
    label = "the next input batch"
    elements_per_step = 1
    padding: list[Any] | None = None  # For each leaf, if `padded_batch` has made the batches.

    def __init__(self, spec: Any, setting: InputConfig) -> None:
        self.spec, self.setting, self.comm = spec, setting, setting.comm
        self._warned: set[str] = set()

    def elements(self, dataset: tf.data.Dataset, skip: int) -> tf.data.Dataset:
        """Returns the elements that `take` reads, after the first `skip` steps."""
        return dataset.skip(skip * self.elements_per_step) if skip else dataset

    def take(self, elements: Any) -> Candidate:
        """Reads from an iterator. It holds an error back, for the others wait to hear of it."""
        try:
            return self._take(elements)
        except tf.errors.OpError as error:
            return Candidate(None, BatchSummary(read_failed=1), error)

    def summary_of(self, candidate: Candidate) -> BatchSummary:
        """Returns what this worker says of it now. The chief may have changed since it was read."""
        return candidate.summary

    def summed(self, candidate: Candidate) -> BatchSummary:
        """Is the eager all-reduce for one candidate."""
        return BatchSummary(*self.comm.count(self.summary_of(candidate), self.label))

    def resolve(self, candidate: Candidate, sums: BatchSummary) -> tuple[Any, Feed]:
        """Returns whether there is a step, and its input, which is otherwise meaningless."""
        comm, own = self.comm, candidate.summary
        if comm.is_elastic and tf.executing_eagerly() and _needs_collectives(own, sums):
            return comm.transact(lambda: self._checked(candidate, self.summed(candidate)))
        return self._checked(candidate, sums)

    def _checked(self, candidate: Candidate, sums: BatchSummary) -> tuple[Any, Feed]:
        if isinstance(sums.read_failed, int) and sums.read_failed:  # A graph cannot catch errors.
            if self.comm.size == 1 and candidate.error:
                raise candidate.error
            own = errors.describe(self.comm.rank, candidate.error) if candidate.error else ""
            errors.raise_if_any(errors.first_of(self.comm, own))
        return sums.continues > 0, self._resolve(candidate.element, candidate.summary, sums)

    def warn_once(self, message: str) -> Any:
        """Gives a warning of this worker's own, at once or when the graph runs. Returns True."""

        def warn() -> bool:
            if message not in self._warned:
                self._warned.add(message)
                log.warning(message)
            return True

        return warn() if tf.executing_eagerly() else tf.numpy_function(warn, [], tf.bool)

    @abc.abstractmethod
    def _take(self, elements: Any) -> Candidate: ...

    @abc.abstractmethod
    def _resolve(self, element: Any, own: BatchSummary, sums: BatchSummary) -> Feed: ...

    def _empty(self) -> Any:
        return rows.empty_batch(self.spec)

    def _next(self, elements: Any) -> tuple[Count, Any]:
        """Returns 1 and the next element, or 0 and an empty one at the end of the data."""
        if tf.executing_eagerly():
            element = self.setting.clock.timed(next, elements, None)
            return (0, self._empty()) if element is None else (1, element)
        optional = self.setting.clock.timed(elements.get_next_as_optional)
        exists = optional.has_value()
        return _as_count(exists), tf.cond(exists, optional.get_value, self._empty)


class PerWorkerSource(Source):
    """Each replica takes one of its worker's batches, or an empty one when they have run out."""

    label = "each worker's next input batch"

    def __init__(self, spec: Any, setting: InputConfig, padding: list[Any] | None) -> None:
        super().__init__(spec, setting)
        self.comm.rule_out("per-worker data")
        self.elements_per_step, self.padding = len(setting.devices), padding

    def _batches(self, elements: Any) -> list[tuple[Count, Any]]:
        return [self._next(elements) for _ in self.setting.devices]

    def _take(self, elements: Any) -> Candidate:
        taken = self._batches(elements)
        counts = [exists * rows.count_rows(batch) for exists, batch in taken]
        summary = BatchSummary(
            continues=sum(exists for exists, _ in taken),
            rows=sum(counts),
            replicas_with_rows=sum(_as_count(count > 0) for count in counts),
        )
        return Candidate([batch for _, batch in taken], summary)

    def _resolve(self, element: Any, own: BatchSummary, sums: BatchSummary) -> Feed:
        return Feed(element, False, sums.rows, sums.replicas_with_rows == self.setting.replicas)


class WorkerBatchSource(PerWorkerSource):
    """Each worker takes one of its batches, and shares that out among its replicas."""

    def __init__(self, spec: Any, setting: InputConfig, padding: list[Any] | None) -> None:
        super().__init__(spec, setting, padding)
        self.elements_per_step = 1

    def _batches(self, elements: Any) -> list[tuple[Count, Any]]:
        (exists, batch), count = self._next(elements), len(self.setting.devices)
        return [(exists, rows.share_of(batch, i, count)) for i in range(count)]


class GlobalSource(Source):
    """Every worker reads the whole global batch, and the workers compare its checksum.

    If the batches differ and the policy allows that, all workers use worker 0's.
    """

    sending_warning = (
        "the workers read different batches, so worker 0 sends its own to all. To save the "
        "sending, give the input's random stages the same seed on all workers "
        "(keras.utils.set_random_seed)."
    )

    def __init__(
        self, spec: Any, setting: InputConfig, policy: MismatchPolicy | None = None
    ) -> None:
        super().__init__(spec, setting)
        self._policy = policy or MismatchPolicy(self.comm, setting.accepts_chiefs_batches)

    @property
    def _is_chief(self) -> bool:
        return self.comm.rank == 0

    def summary_of(self, candidate: Candidate) -> BatchSummary:
        """Worker 0's data decides when the loop ends."""
        own = candidate.summary
        return BatchSummary(own.exists if self._is_chief else 0, *own[1:])

    def _take(self, elements: Any) -> Candidate:
        exists, batch = self._next(elements)
        checksum = 0 if self.comm.is_lone else checksums.of_contents(batch)
        return Candidate(batch, self._summary(exists, checksum))

    def _resolve(self, element: Any, own: BatchSummary, sums: BatchSummary) -> Feed:
        def from_chief() -> Any:
            if self._is_chief:
                self.warn_once(self.sending_warning)
            return self._broadcast(element, self._is_chief)

        batch = branch(self._must_use_chiefs_batch(own, sums), from_chief, lambda: element)
        total = rows.count_rows(batch)
        return Feed([batch], True, total, total >= self.setting.replicas)

    def _summary(self, exists: Count, checksum: Count, part_failed: Count = 0) -> BatchSummary:
        return BatchSummary(0, exists, exists * checksum, part_failed)

    def _must_use_chiefs_batch(self, own: BatchSummary, sums: BatchSummary) -> Any:
        """Raises `MismatchError` for a difference that the policy does not allow."""
        if self.comm.is_lone:
            return False
        lengths_differ = sums.exists % sums.workers != 0
        differ = lengths_differ | (sums.checksum != sums.workers * own.checksum)

        def require_harmless() -> Any:
            return branch(
                lengths_differ,
                lambda: self._policy.require_harmless(errors.DIFFERENT_LENGTHS),
                lambda: self._policy.require_harmless(errors.DIFFERENT_BATCHES),
            )

        branch(differ, require_harmless, lambda: True)
        return differ & (sums.continues > 0)

    def _broadcast(self, batch: Any, is_sender: Any) -> Any:
        return any_tensor.batch_from_one(self.comm, batch, "sending an input batch", is_sender)


class Part(NamedTuple):
    """What one worker has loaded of a global batch: its own rows, all rows, or none."""

    batch: Any
    raw: Any = None  # What the global batch is loaded from, such as file names or row numbers.
    checksum: Count = 0  # Of `raw`.
    total: Count = 0  # The rows of the global batch. Only a sliced part needs it.
    is_sliced: Count = 0  # It holds this worker's rows. Then every replica has some.
    is_whole: Count = 0
    has_failed: Count = 0
    can_slice: Count = 0  # It is sliced, or would be with fewer replicas.
    begin: Count = 0  # Of the rows that a sliced part holds.
    end: Count = 0


class DividedSource(GlobalSource):
    """Each worker loads a `Part` of the global batch, and the workers compare what it comes from.

    A part is the worker's own rows, or with `is_round_robin` every Nth batch, which it then sends.
    """

    is_round_robin = False

    def _take(self, elements: Any) -> Candidate:
        exists, part = self._next(elements)
        return Candidate(part, self._summary(exists, part.checksum, part.has_failed))

    def _resolve(self, element: Part, own: BatchSummary, sums: BatchSummary) -> Feed:
        uses_chiefs, continues = self._must_use_chiefs_batch(own, sums), sums.continues > 0
        part = branch(uses_chiefs, lambda: self._left_to_chief(element), lambda: element)
        may_have_failed = uses_chiefs | (continues & (sums.part_failed > 0))
        loaded = branch(may_have_failed, lambda: self._checked_batch(part), lambda: part.batch)
        is_sent = continues if self.is_round_robin else uses_chiefs
        batch = branch(is_sent, lambda: self._broadcast(loaded, part.is_whole), lambda: loaded)
        is_sliced = part.is_sliced > 0
        total = branch(is_sliced, lambda: part.total, lambda: rows.count_rows(batch))
        feed = Feed([batch], True, total, total >= self.setting.replicas, is_sliced)
        if self.setting.shares.can_change and tf.executing_eagerly() and part.can_slice:
            return feed._replace(refit=functools.partial(self._refitted, part))
        return feed

    def _refitted(self, part: Part) -> tuple[Any, bool]:
        """Loads other rows of the batch, if the shares have changed since it was loaded."""
        *wanted, is_sliced = self.setting.shares.own_rows(part.total)
        begin, end = wanted if is_sliced else (0, part.total)
        if (begin, end) == ((part.begin, part.end) if part.is_sliced else (0, part.total)):
            return part.batch, is_sliced
        self.setting.shares.publish()
        return self.setting.clock.timed(self._load_rows, part.raw, begin, end), is_sliced

    def _left_to_chief(self, part: Part) -> Part:
        """Returns the whole batch on worker 0, and on the others a part that counts for nothing."""
        if self._is_chief:
            self.warn_once(self.sending_warning)
            return self._load_whole(part.raw)
        zero = 0 * part.total  # In a graph it must be a tensor of that type.
        return part._replace(is_sliced=zero, is_whole=zero, has_failed=zero, can_slice=zero)

    def _load_whole(self, raw: Any) -> Part:
        raise NotImplementedError  # Parts that have no checksum cannot differ, and never need it.

    def _load_rows(self, raw: Any, begin: int, end: int) -> Any:
        raise NotImplementedError  # Only for parts that can be sliced.

    def _checked_batch(self, part: Part) -> Any:
        """Returns its batch. A source whose parts can have failed raises any worker's error."""
        return part.batch

    def _empty(self) -> Any:
        return Part(super()._empty())


def _needs_collectives(own: BatchSummary, sums: BatchSummary) -> bool:
    """Whether a worker has failed to read the batch, or has read another."""
    differ = sums.exists % sums.workers or sums.checksum != sums.workers * own.checksum
    return bool(differ or sums.read_failed or sums.part_failed)


def _as_count(condition: Any) -> Count:
    return tf.cast(condition, tf.int64) if isinstance(condition, tf.Tensor) else int(condition)
