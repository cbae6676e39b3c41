"""Runs the deferred stages of a `tf.data` pipeline on this worker's part of each raw batch."""

import re
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf, log
from tf_crossdev._util.tensors import checksums, rows
from tf_crossdev.data import errors
from tf_crossdev.data.config import InputConfig
from tf_crossdev.data.sources import DividedSource, Part, branch
from tf_crossdev.data.tf_data.alignment import base_names
from tf_crossdev.data.tf_data.deferring import DeferredPipeline
from tf_crossdev.data.tf_data.mismatches import MismatchPolicy
from tf_crossdev.data.tf_data.stage_functions import mapped
from tf_crossdev.data.tf_data.stages import Dataset

_MAX_NAMES = 256
_NAME = re.compile(r"[^\x00-\x1f\ufffd]{1,1024}")


class DividedPipeline(DividedSource):
    """Its dataset yields packed `Part`s: for speed, all the numbers of one are one tensor."""

    def __init__(
        self,
        spec: Any,
        setting: InputConfig,
        policy: MismatchPolicy,
        split: DeferredPipeline,
        by_base_name: bool,
    ) -> None:
        """With `by_base_name`, the folders of files do not count in the checksums."""
        super().__init__(spec, setting, policy)
        assert split.build is not None
        self._build, self._by_base_name = split.build, by_base_name
        self._raw_spec, self.is_round_robin = split.head.element_spec, bool(split.needs_all_rows)
        self._parts = self._parts_of(split.head.enumerate())

    def elements(self, dataset: Dataset, skip: int) -> Dataset:
        return self._parts_of(dataset.enumerate().skip(skip)) if skip else self._parts

    def _parts_of(self, numbered: Dataset) -> Dataset:
        options = tf.data.Options()
        options.deterministic = True
        ahead = self.comm.size + 1 if self.is_round_robin else 2  # Past the others' turns.
        return numbered.flat_map(_tf.unconverted(self._part)).prefetch(ahead).with_options(options)

    def _part(self, index: tf.Tensor, raw: Any) -> Dataset:
        compared = rows.map_tensors(base_names, raw) if self._by_base_name else raw
        part = Part(None, raw, checksums.of_contents(compared))
        if self.is_round_robin:
            part = part._replace(is_whole=tf.equal(index % self.comm.size, self.comm.rank))
        else:
            total = tf.cast(rows.count_rows(raw), tf.int64)
            begin, end, has_enough = self.setting.shares.own_rows(total)
            can_slice = rows.rows_agree(raw)
            is_sliced = tf.logical_and(has_enough, can_slice)
            part = Part(*part[:3], total, is_sliced, ~is_sliced, 0, can_slice, begin, end)
        return self._try_to_load(self._rows_to_load(part), part)

    def _rows_to_load(self, part: Part) -> Any:
        if self.is_round_robin:
            return part.raw
        is_sliced, begin, end = tf.cast(part.is_sliced, tf.bool), part.begin, part.end
        return tf.cond(is_sliced, lambda: rows.slice_rows(part.raw, begin, end), lambda: part.raw)

    def _try_to_load(self, raw_rows: Any, part: Part) -> Dataset:
        """Returns a dataset of one part. An error becomes a flag, for the others wait to hear."""
        wanted = tf.cast(part.is_sliced, tf.int64) + tf.cast(part.is_whole, tf.int64)

        def packed(batch: Any, has_failed: Any = 0) -> tuple[Any, Any, tf.Tensor]:
            _, raw, *numbers = part._replace(has_failed=has_failed)
            return batch, raw, tf.stack([tf.cast(x, tf.int64) for x in numbers])

        loaded = mapped(self._build(raw_rows).take(wanted), packed).ignore_errors()
        empty = rows.empty_batch(loaded.element_spec[0])
        return loaded.concatenate(Dataset.from_tensors(packed(empty, wanted))).take(1)

    def _next(self, elements: Any) -> tuple[Any, Part]:
        exists, packed = super()._next(elements)
        return exists, _unpacked(*packed)

    def _empty(self) -> Any:
        *specs, numbers = self._parts.element_spec
        return *rows.empty_batch(specs), tf.zeros(numbers.shape, tf.int64)

    def _load_whole(self, raw: Any) -> Part:
        return _unpacked(*self._load_whole_packed(raw))

    def _load_rows(self, raw: Any, begin: int, end: int) -> Any:
        own = rows.slice_rows(raw, begin, end)
        if (part := self._load_whole(own)).has_failed:
            errors.raise_if_any(tf.constant(self._find_error(own)))
        return part.batch

    @tf.function(reduce_retracing=True, autograph=False)
    def _load_whole_packed(self, raw: Any) -> Any:
        return self._try_to_load(raw, Part(None, raw, is_whole=1)).get_single_element()

    def _checked_batch(self, part: Part) -> Any:
        own = branch(part.has_failed > 0, lambda: self._description(part), lambda: "")
        failure = errors.first_of(self.comm, own)
        if tf.executing_eagerly():
            errors.raise_if_any(failure)
            return part.batch

        def load_again() -> Any:
            raw = rows.after([tf.numpy_function(_log_error, [failure], tf.bool)], part.raw)
            return self._build(raw).reduce(True, _tf.unconverted(lambda state, _: state))

        # An assertion has one class of error. To raise any other, all workers load the batch.
        suits_assertion = tf.strings.regex_full_match(failure, "(?s)((InvalidArg|OutOfRange).*)?")
        failure = rows.after([tf.cond(suits_assertion, lambda: True, load_again)], failure)
        return rows.after([tf.Assert(failure == "", [failure])], part.batch)

    def _description(self, part: Part) -> tf.Tensor:
        raw = self._rows_to_load(part)

        def describe(*tensors: Any) -> str:
            return self._find_error(rows.replace_tensors(raw, tensors))

        return tf.ensure_shape(tf.py_function(describe, rows.tensors_of(raw), tf.string), [])

    def _find_error(self, raw: Any) -> str:
        """Loads the rows again, and bisects them, to describe the error and name its example."""
        error = self._error_in(raw)
        if error is None:
            error = tf.errors.UnknownError(None, None, "it failed once, and not when tried again")
        # A function of whole batches may have been traced for just that many rows.
        can_bisect = not (self.is_round_robin and rows.has_fixed_rows(self._raw_spec))
        while can_bisect and (count := rows.count_rows(raw)) > 1:
            halves = rows.slice_rows(raw, 0, count // 2), rows.slice_rows(raw, count // 2, count)
            found = next(((x, e) for x in halves if (e := self._error_in(x))), None)
            if found is None:
                break
            raw, error = found
        return errors.describe(self.comm.rank, error, " or ".join([*_names_in(raw)][:_MAX_NAMES]))

    def _error_in(self, raw: Any) -> tf.errors.OpError | None:
        options = tf.data.Options()
        options.threading.private_threadpool_size = 1  # This may be the only thread of the pool.
        try:
            list(self._build(raw).with_options(options))
        except tf.errors.OpError as error:
            return error
        return None


def _unpacked(batch: Any, raw: Any, numbers: tf.Tensor) -> Part:
    values = numbers.numpy().tolist() if tf.executing_eagerly() else tf.unstack(numbers)
    return Part(batch, raw, *values)


def _log_error(text: bytes) -> bool:
    log.error(text.decode(errors="replace"))
    return True


def _names_in(raw: Any) -> Iterator[str]:
    """Yields the strings that could be names of files."""
    for tensor in tf.nest.flatten(rows.tensors_of(raw), expand_composites=True):
        for value in tf.reshape(tensor, [-1]).numpy() if tensor.dtype == tf.string else ():
            if _NAME.fullmatch(text := value.decode(errors="replace")):
                yield repr(text)
