"""Runs the work that a split has put off, on this worker's part of each batch."""

import functools
import re
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf, log
from tf_crossdev._util.tensors import rows
from tf_crossdev.data import failures
from tf_crossdev.data.aligning import base_names
from tf_crossdev.data.batches import Shares
from tf_crossdev.data.functions import mapped
from tf_crossdev.data.parts import Facts, Part, PartReader
from tf_crossdev.data.setting import Setting
from tf_crossdev.data.splitting import Split
from tf_crossdev.data.stages import Dataset
from tf_crossdev.data.variation import Variation

_MOST_NAMES = 256
_NAME = re.compile(r"[^\x00-\x1f\ufffd]{1,1024}")


class PipelineReader(PartReader):
    def __init__(
        self, spec: Any, setting: Setting, split: Split, variation: Variation, folders_differ: bool
    ) -> None:
        super().__init__(spec, setting, variation)
        assert split.build is not None
        self._build, self._folders_differ = split.build, folders_differ
        self.by_turns = split.needs_all_rows is not None
        self._parts = self._parts_of(split.head.enumerate())

    def elements(self, head: Dataset, skip: int) -> Dataset:
        return self._parts_of(head.enumerate().skip(skip)) if skip else self._parts

    def _parts_of(self, numbered: Dataset) -> Dataset:
        options = tf.data.Options()
        options.deterministic = True
        ahead = self.comm.size + 1 if self.by_turns else 2  # By turns, past the others' batches.
        return numbered.flat_map(_tf.unconverted(self._part)).prefetch(ahead).with_options(options)

    def _part(self, index: tf.Tensor, raw: Any) -> Dataset:
        named = rows.map_tensors(base_names, raw) if self._folders_differ else raw
        digest = tf.bitcast(tf.fingerprint(rows.digest(named)[None]), tf.int64)[0]
        if self.by_turns:
            is_own = tf.equal(index % self.comm.size, self.comm.rank)
            return self._attempt(raw, raw, Facts(digest, 0, False, is_own, False))
        total = tf.cast(rows.count_rows(raw), tf.int64)
        is_cut = tf.logical_and(total >= self.setting.replicas, rows.rows_agree(raw))
        own = tf.cond(
            is_cut, lambda: rows.slice_rows(raw, *self.setting.own_rows(total)), lambda: raw
        )
        return self._attempt(own, raw, Facts(digest, total, is_cut, ~is_cut, False))

    def _attempt(self, own: Any, raw: Any, facts: Facts) -> Dataset:
        """One part. An error must not end this worker's step, for the others wait to hear of it."""
        is_due = tf.logical_or(facts.is_cut, facts.is_whole)

        def part(batch: Any, has_failed: Any = False) -> Part:
            numbers = [tf.cast(x, tf.int64) for x in facts._replace(has_failed=has_failed)]
            return Part(tf.stack(numbers), batch, raw)

        made = mapped(self._build(own).take(tf.cast(is_due, tf.int64)), part).ignore_errors()
        nothing = rows.no_rows(made.element_spec.batch)
        return made.concatenate(Dataset.from_tensors(part(nothing, is_due))).take(1)

    def whole_from(self, part: Part) -> Part:
        return Part(*self._whole_from(part.raw))

    @functools.cached_property
    def _whole_from(self) -> Any:
        def make(raw: Any) -> Any:
            return self._attempt(raw, raw, Facts(0, 0, False, True, False)).get_single_element()

        return tf.function(make, reduce_retracing=True, autograph=False)

    def explain(self, part: Part) -> Any:
        spec = self._parts.element_spec

        def text(*flat: Any) -> str:
            return self._explain(_tf.data_structure.from_tensor_list(spec, list(flat)))

        if tf.executing_eagerly():
            return self._explain(part)
        flat = _tf.data_structure.to_tensor_list(spec, part)
        return tf.ensure_shape(tf.py_function(text, flat, tf.string), [])

    def _explain(self, part: Part) -> str:
        """Does the work again, in halves, to find the error and its example."""
        facts, raw = self.facts_of(part), part.raw
        if facts.is_cut:
            raw = rows.slice_rows(raw, *self.setting.own_rows(facts.total))
        error = self._error_in(raw)
        if error is None:
            error = tf.errors.UnknownError(None, None, "it failed once, and not when tried again")
        # What takes a whole batch may have been traced for just that many rows.
        can_halve = not (self.by_turns and rows.has_fixed_rows(self._parts.element_spec.raw))
        while can_halve and (count := int(rows.count_rows(raw))) > 1:
            halves = rows.slice_rows(raw, 0, count // 2), rows.slice_rows(raw, count // 2, count)
            found = next(((x, e) for x in halves if (e := self._error_in(x))), None)
            if found is None:
                break
            raw, error = found
        return failures.describe(
            self.comm.rank, error, " or ".join([*_names_in(raw)][:_MOST_NAMES])
        )

    def _error_in(self, raw: Any) -> tf.errors.OpError | None:
        options = tf.data.Options()
        options.threading.private_threadpool_size = 1  # This may be the only thread of the pool.
        try:
            list(self._build(raw).with_options(options))
        except tf.errors.OpError as error:
            return error
        return None

    def nothing(self) -> Part:
        return rows.no_rows(self._parts.element_spec)._replace(
            numbers=tf.zeros([len(Facts._fields)], tf.int64)
        )

    def _read(self, iterator: tf.data.Iterator) -> Shares:
        exists, part = self._next(iterator)
        own = Facts(*tf.unstack(part.numbers))
        exists, agree, failed = self._compare(exists, own.digest[None], own.has_failed[None])

        def as_made() -> tuple[Any, tf.Tensor]:
            is_bad = exists & tf.reduce_any(failed > 0)
            failure = tf.cond(is_bad, lambda: self.failure(part), lambda: tf.constant(""))
            if not self.by_turns:
                return part.batch, failure
            sent = tf.cond(
                exists, lambda: self.from_maker(part.batch, own.is_whole), lambda: part.batch
            )
            return sent, failure

        batch, failure = tf.cond(agree | ~exists, as_made, lambda: self.from_chief(part))
        is_cut = tf.logical_and(agree, tf.cast(own.is_cut, tf.bool))
        total = tf.where(is_cut, own.total, tf.cast(rows.count_rows(batch), tf.int64))
        here = tf.cond(
            is_cut, lambda: batch, lambda: rows.slice_rows(batch, *self.setting.own_rows(total))
        )
        shares = [rows.share_of(here, i, len(self.devices)) for i in range(len(self.devices))]
        all_have_rows = total >= self.setting.replicas
        rows_agree = rows.rows_agree(batch)
        return Shares(exists, shares, total, all_have_rows, batch, rows_agree, failure, part.raw)

    def _require_no_failure(self, shares: Shares) -> Any:
        """An assertion has one class of error. For any other, all workers make the batch again."""

        def fail_alike() -> Any:
            logged = tf.numpy_function(_log_error, [shares.failure], tf.bool)
            with tf.control_dependencies([logged]):
                batches = self._build(rows.map_tensors(tf.identity, shares.raw))
                return batches.reduce(True, _tf.unconverted(lambda state, _: state))

        fits = tf.strings.regex_full_match(shares.failure, "(?s)((InvalidArg|OutOfRange).*)?")
        with tf.control_dependencies([tf.cond(fits, lambda: True, fail_alike)]):
            return super()._require_no_failure(shares._replace(failure=tf.identity(shares.failure)))


def _log_error(text: bytes) -> bool:
    log.error(text.decode(errors="replace"))
    return True


def _names_in(raw: Any) -> Iterator[str]:
    for tensor in tf.nest.flatten(rows.tensors_of(raw), expand_composites=True):
        for value in tf.reshape(tensor, [-1]).numpy() if tensor.dtype == tf.string else ():
            if _NAME.fullmatch(text := value.decode(errors="replace")):
                yield repr(text)
