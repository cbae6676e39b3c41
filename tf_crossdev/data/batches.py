"""Decides which rows each replica gets in a step of a loop of the user's own."""

from typing import Any, NamedTuple

import tensorflow as tf

from tf_crossdev._util import _tf, log
from tf_crossdev._util.tensors import rows
from tf_crossdev._util.tensors.packing import Count
from tf_crossdev.comm import any_tensor
from tf_crossdev.data import failures
from tf_crossdev.data.setting import Setting
from tf_crossdev.data.variation import Variation

# Tracing costs about as much as it saves in this many reads.
_READS_BEFORE_TRACING = 32

_DIFFERENT_BATCHES = (
    "the workers read different batches, so worker 0 sends its own to all. Seeding the random "
    "stages of the input alike on all workers (keras.utils.set_random_seed) saves the sending."
)
_EMPTY = (
    "a replica of this worker gets an empty share: a batch with no rows. TensorFlow's "
    "convolutions, pooling and CTC loss fail on that, or end the process. If yours do, batch with "
    "drop_remainder=True, and give every worker equally many batches."
)
_ROWS_ADVICE = ". Keep what has no row for each example outside of the dataset."


class Shares(NamedTuple):
    exists: Any  # False at the end of the data, on all workers alike.
    batches: list[Any]  # By local replica. Some may be empty.
    total: Count  # The rows of all replicas of all workers together.
    all_have_rows: Any  # Over the replicas of all workers.
    whole: Any = None  # The global batch, unless the data differs by worker.
    rows_agree: Any = True  # Otherwise the global batch cannot be cut, and `batches` mean nothing.
    failure: Any = None  # The text of an error in any worker's part, or an empty one.
    raw: Any = None  # What the parts are made from.


def describe_rows(batch: Any) -> Any:
    """Why a batch whose tensors disagree on their rows cannot be divided, as a tensor."""
    counts = [
        tf.strings.join([f"{name} has ", tf.as_string(count)])
        for name, count in rows.rows_by_name(batch).items()
    ]
    start = "the tensors of a batch have different numbers of rows, so it cannot be divided: "
    return start + tf.strings.join(counts, ", ")


class Notice:
    """A warning that is given once, from eager code or from inside a `tf.function`."""

    def __init__(self, message: str) -> None:
        self.message, self._given = message, False

    def give(self) -> tf.Tensor:
        return tf.numpy_function(self._log, [], tf.bool)

    def _log(self) -> bool:
        if not self._given:
            self._given = True
            log.warning(self.message)
        return True


class Reader:
    def __init__(self, spec: Any, setting: Setting, variation: Variation | None = None) -> None:
        self.spec, self.setting = spec, setting
        self.variation = variation or Variation(setting.comm, setting.takes_chiefs)
        self.comm, self.devices = setting.comm, setting.devices
        self._eager_reads = 0
        self._traced: Any = None
        self.different_batches, self._empty_share = Notice(_DIFFERENT_BATCHES), Notice(_EMPTY)

    def read(self, iterator: tf.data.Iterator) -> Shares:
        if not tf.executing_eagerly():
            return self._read(iterator)
        self._eager_reads += 1
        if self._eager_reads <= _READS_BEFORE_TRACING or tf.config.functions_run_eagerly():
            return self._read(iterator)
        if self._traced is None:
            self._traced = tf.function(self._read, autograph=False).get_concrete_function(iterator)
        with self.comm.own_errors():
            return Shares(*_tf.call_trace(self._traced, iterator))

    def chiefs(self, batch: Any) -> Any:
        """In place of a global batch that differs by worker."""
        if self.comm.rank == 0:
            self.different_batches.give()
        return any_tensor.batch_from_one(self.comm, batch, "the chief's batch", self.comm.rank == 0)

    def per_replica(self, shares: Shares) -> Any:
        """Also reports what the user's code would trip over."""
        counts = [rows.count_rows(batch) for batch in shares.batches]
        batches = shares.batches
        if self.setting.replicas > 1:
            self.setting.latest.note(shares.total)
        if tf.executing_eagerly():
            if shares.failure is not None:
                failures.raise_if_any(shares.failure)
            if not shares.rows_agree:
                raise ValueError(describe_rows(shares.whole).numpy().decode() + _ROWS_ADVICE)
            if not all(counts):
                self._empty_share.give()
        else:
            is_empty = tf.logical_and(shares.exists, tf.reduce_min(counts) == 0)
            checks = []
            if shares.failure is not None:
                checks.append(self._require_no_failure(shares))
            with tf.control_dependencies(checks):
                checks.append(tf.cond(is_empty, self._empty_share.give, lambda: True))
            if shares.rows_agree is not True:
                why = [describe_rows(shares.whole) + _ROWS_ADVICE]
                checks.append(tf.Assert(tf.logical_or(shares.rows_agree, ~shares.exists), why))
            batches = after(checks, batches)
        if len(batches) == 1:
            return batches[0]
        return tf.nest.map_structure(lambda *parts: _tf.PerReplica(parts), *batches)

    def _require_no_failure(self, shares: Shares) -> Any:
        return tf.Assert(shares.failure == "", [shares.failure])

    def elements(self, head: tf.data.Dataset, skip: int) -> tf.data.Dataset:
        """What there is to read, after `skip` steps."""
        return head.skip(skip) if skip else head

    def _read(self, iterator: tf.data.Iterator) -> Shares:
        raise NotImplementedError  # By a reader that only Keras's loops use.

    def nothing(self) -> Any:
        """Returns what stands in for an element after the last."""
        return rows.no_rows(self.spec)

    def _next(self, iterator: tf.data.Iterator) -> tuple[Any, Any]:
        """Whether there was an element, and it or an empty one."""
        if tf.executing_eagerly():
            try:
                return True, self.setting.clock.timed(iterator.get_next)
            except tf.errors.OutOfRangeError:
                return False, self.nothing()
        optional = self.setting.clock.timed(iterator.get_next_as_optional)
        exists = optional.has_value()
        return exists, tf.cond(exists, optional.get_value, self.nothing)

    def _compare(self, exists: Any, digest: tf.Tensor, more: Any = ()) -> tuple[Any, Any, Any]:
        """Returns whether the chief has a batch, whether all have the same, and everyone's `more`.

        Raises `MismatchError` for a difference that the pipeline does not explain.
        """
        compared = tf.concat([tf.cast([exists], tf.int64), digest], 0)
        own = tf.concat([compared, tf.cast(more, tf.int64)], 0)
        (table,), _ = self.comm.all_gather([own[None]], label="next batch")
        agree = tf.reduce_all(table[:, : tf.size(compared)] == compared)

        def judge() -> Any:
            return tf.cond(
                tf.reduce_all(table[:, 0] == own[0]),
                lambda: self.variation.require_harmless(failures.DIFFERENT_BATCHES),
                lambda: self.variation.require_harmless(failures.DIFFERENT_LENGTHS),
            )

        tf.cond(agree, lambda: True, judge)
        return table[0, 0] > 0, agree, table[:, tf.size(compared) :]


def after(checks: list[Any], structure: Any) -> Any:
    with tf.control_dependencies(checks):
        return tf.nest.map_structure(
            lambda x: x if x is None else tf.identity(x), structure, expand_composites=True
        )


class GlobalReader(Reader):
    """Every worker reads the global batch and keeps its replicas' rows.

    The workers compare them. If a random stage makes them differ, all take the chief's.
    """

    def _read(self, iterator: tf.data.Iterator) -> Shares:
        exists, batch = self._next(iterator)
        if self.comm.size > 1:
            own = batch
            exists, agree, _ = self._compare(exists, tf.reshape(rows.digest(own), [-1]))
            batch = tf.cond(agree | ~exists, lambda: own, lambda: self.chiefs(own))
        total, here = rows.count_rows(batch), len(self.devices)
        replicas = self.comm.size * here
        shares = [rows.share_of(batch, self.comm.rank * here + i, replicas) for i in range(here)]
        agree = replicas == 1 or rows.rows_agree(batch)
        return Shares(exists, shares, total, total >= replicas, batch, agree)


class PerWorkerReader(Reader):
    """Each replica takes one of its worker's batches, or an empty one when they have run out."""

    def elements(self, head: tf.data.Dataset, skip: int) -> tf.data.Dataset:
        return super().elements(head, skip * len(self.devices))

    def _read(self, iterator: tf.data.Iterator) -> Shares:
        taken = [self._next(iterator) for _ in self.devices]
        counts = []
        for exists, batch in taken:
            own = tf.cast(rows.count_rows(batch), tf.int64)
            counts.append(tf.cast(exists, tf.int64) * tf.stack([1, own, tf.sign(own)]))
        (totals,) = self.comm.all_reduce([tf.add_n(counts)], label="next batch of each worker")
        existing, total, with_rows = tf.unstack(totals)
        all_have_rows = with_rows >= self.comm.size * len(taken)
        return Shares(existing > 0, [batch for _, batch in taken], total, all_have_rows)
