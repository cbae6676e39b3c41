"""Decides what it means if the workers read different batches from one pipeline.

Where a random stage explains it, any worker's batches are as good as another's, and all take the
chief's. Otherwise the workers have different data, most of which that would drop.
"""

import re
from typing import Any

import numpy as np
import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.tensors import checksums, rows
from tf_crossdev.comm import any_tensor
from tf_crossdev.comm.communicator import Communicator
from tf_crossdev.data import contents, failures
from tf_crossdev.data.functions import Function, mapped
from tf_crossdev.data.setting import Setting
from tf_crossdev.data.stages import Dataset, Stage
from tf_crossdev.errors import MismatchError

_RANDOM_STAGES = re.compile("shuffle|random|data_service")
_VARYING_OPS = re.compile("Shuffle|Variable|Timestamp|PyFunc")
_SELECTING = ("filter", "flat_map", "interleave", "take_while")
_LARGER_THAN_STATISTICS = 1 << 14  # Elements.


class Tap:
    """Notes what a generator yields first, before any random stage can hide that."""

    def __init__(self) -> None:
        self._first, self._starts, self._ends = 0, 0, 0

    def __call__(self, dataset: Dataset) -> Dataset:
        def watch(numbered: Any) -> Any:
            index, element = numbered

            def note() -> tf.Tensor:
                return tf.numpy_function(self._start, [rows.digest(element)], tf.bool)

            with tf.control_dependencies([tf.cond(index == 0, note, lambda: True)]):
                return rows.map_tensors(tf.identity, element)

        def end(_: Any) -> Dataset:
            return dataset.take(tf.ensure_shape(tf.numpy_function(self._end, [], tf.int64), []))

        ending = Dataset.from_tensors(0).flat_map(_tf.unconverted(end))
        return mapped(dataset.enumerate(), watch).concatenate(ending)

    def _start(self, digest: np.ndarray) -> bool:
        self._first = self._first or checksums.of_array(digest)
        self._starts += 1
        return True

    def _end(self) -> np.int64:
        self._ends += 1
        return np.int64(0)

    def numbers(self) -> tuple[int, int]:
        """Returns its first element's digest, or 0; and whether it was dropped and begun again."""
        return self._first, self._starts > 1 and self._starts > self._ends + 1


class Variation:
    """Judges a difference between the workers' batches."""

    def __init__(
        self, comm: Communicator, is_random: bool, selects_alike: bool = True, tapped: Any = ()
    ) -> None:
        """`tapped` are the stages that have been given a `Tap`."""
        self._comm, self._is_random = comm, is_random
        self._selects_alike, self._tapped = selects_alike, tapped

    def require_harmless(self, what: str) -> Any:
        """Raises `MismatchError` unless chance or timing explains the difference."""
        is_explained: Any = self._is_random
        if self._tapped:
            own = tf.numpy_function(self._numbers, [], tf.int64)
            own = tf.ensure_shape(own, [1, len(self._tapped), 2])
            (table,), _ = self._comm.all_gather([own], label="how generators begin")
            firsts, restarts = tf.unstack(table, 2, axis=2)
            differ = (firsts != firsts[0]) & (firsts != 0) & (firsts[0] != 0)
            self._require(~tf.reduce_any(differ), failures.DIFFERENT_GENERATORS)
            # How far a dropped generator was read ahead depends on timing, as in one process.
            is_explained = tf.logical_or(self._is_random, tf.reduce_any(restarts > 0))
        return self._require(tf.logical_and(is_explained, self._selects_alike), what)

    def leave_to_chief(self) -> None:
        """Has it accept that the other workers read nothing but their generators' first element."""
        self._require(self._selects_alike, failures.DIFFERENT_BATCHES)
        self._is_random = True
        for stage in self._tapped if self._comm.rank else ():
            if stage.tap and stage.kind == "from_generator":
                list(stage.tap(stage.dataset).take(1))

    def _require(self, condition: Any, what: str) -> Any:
        message = f"{what}. {failures.WAYS_OUT}"

        def refuse() -> bool:
            if tf.executing_eagerly():
                raise MismatchError(message)
            # A round that fails is the only way for a graph to raise that.
            self._comm.all_gather([tf.zeros([1, self._comm.rank], tf.int64)], label=message)
            return False

        return tf.cond(tf.convert_to_tensor(condition), lambda: True, refuse)

    def _numbers(self) -> np.ndarray:
        return np.array([[x.tap.numbers() if x.tap else (0, 0) for x in self._tapped]], np.int64)


def variation_of(top: Stage, setting: Setting, taps: bool) -> Variation:
    """With `taps`, it puts one on each generator, for the pipeline to be rebuilt with."""
    comm, stages = setting.comm, top.walk()
    if comm.size == 1 or setting.takes_chiefs:
        return Variation(comm, True)
    generators = _to_tap(stages) if taps else []
    own = any(map(_is_random, stages)), _selection(stages), len(generators)
    randoms, selections, counts = zip(*any_tensor.share(comm, own, "random stages"), strict=True)
    generators = generators if len(set(counts)) == 1 else []
    for stage in generators:
        stage.tap = stage.kept("tap", Tap)
    return Variation(comm, any(randoms), len(set(selections)) == 1, generators)


def _to_tap(stages: list[Stage]) -> list[Stage]:
    """Returns the generators. A cache in memory cannot get a new input, so it stands in for its."""
    caches = [stage for stage in stages if stage.is_memory_cache]
    hidden = {one for cache in caches for one in cache.walk()[1:]}

    def is_plain_generator(stage: Stage) -> bool:
        before = stage.walk()
        return any(x.kind == "from_generator" for x in before) and not any(map(_is_random, before))

    found = [x for x in stages if x.kind == "from_generator" or x.is_memory_cache]
    return [stage for stage in found if stage not in hidden and is_plain_generator(stage)]


def _is_random(stage: Stage) -> bool:
    if stage.kind == "from_generator":
        return False
    is_known = bool(_RANDOM_STAGES.search(stage.kind)) or stage.is_unordered
    return is_known or stage.is_opaque or any(map(_varies, stage.functions))


def _varies(function: Function) -> bool:
    kinds = function.kinds
    if "GeneratorDataset" in kinds:
        kinds = {kind for kind in kinds if "PyFunc" not in kind}
    return function.draws or any(map(_VARYING_OPS.search, kinds))


def _selection(stages: list[Stage]) -> int:
    """Digests what picks a worker's examples and is not compared elsewhere.

    Of a map, small constants that are no integers are left out: those of a layer that was adapted
    to shuffled data differ harmlessly.
    """
    numbers = [checksums.of_batch([x for stage in stages for x in stage.composite_sources()])]
    for stage in stages:
        for function in () if stage.has_generator else stage.functions:
            if _varies(function):
                continue
            if stage.kind in _SELECTING:
                numbers.append(function.digest())
            numbers += [
                checksums.of_tensor(x)
                for x in function.fixed_tensors()
                if x.dtype.is_integer or x.shape.num_elements() > _LARGER_THAN_STATISTICS
            ]
    return sum(numbers)


def holds_other_examples(top: Stage, comm: Communicator) -> bool:
    """Whether the workers' sources differ by more than their order and their files' names."""
    total = 0
    for stage in top.walk():
        for tensor in stage.source_tensors():
            if tensor.dtype == tf.string:
                names = tf.reshape(tensor, [-1]).numpy()
                if any(map(contents.identity, names[:1])):
                    total += sum(map(contents.sample_of, names))
                    continue
            total += int(checksums.of_rows(tensor if tensor.ndim else tensor[None]).sum())
    return len(set(any_tensor.share(comm, total, "the examples in any order"))) > 1
