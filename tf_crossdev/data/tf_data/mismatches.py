"""Decides whether it is an error that the workers read different batches from one pipeline.

If a random stage explains it, any worker's batches are as good as another's, and all use worker
0's. Otherwise the workers have different data, and doing that would drop most of it.
"""

import re
from typing import Any

import numpy as np
import tensorflow as tf

from tf_crossdev._util.tensors import checksums, rows
from tf_crossdev.comm import any_tensor
from tf_crossdev.comm.communicator import Communicator
from tf_crossdev.data import errors
from tf_crossdev.data.config import InputConfig
from tf_crossdev.data.tf_data import input_files
from tf_crossdev.data.tf_data.stage_functions import StageFunction, mapped
from tf_crossdev.data.tf_data.stages import Dataset, Stage, cached_on, followed_by
from tf_crossdev.errors import MismatchError

_RANDOM_STAGES = re.compile("shuffle|random|data_service")
_VARYING_OPS = re.compile("Shuffle|Variable|Timestamp|PyFunc")
_SELECTING_STAGES = ("filter", "flat_map", "interleave", "take_while")
_MAX_SIZE_OF_STATISTICS = 1 << 14  # Elements.


class GeneratorProbe:
    """Records what a generator yields first, before a random stage can hide a difference."""

    def __init__(self) -> None:
        self._first, self._starts, self._ends = 0, 0, 0

    def __call__(self, dataset: Dataset) -> Dataset:
        def watch(numbered: Any) -> Any:
            index, element = numbered

            def start() -> tf.Tensor:
                checksum = checksums.of_contents(rows.tensors_of(element))
                return tf.numpy_function(self._start, [checksum], tf.bool)

            return rows.after([tf.cond(index == 0, start, lambda: True)], element)

        return followed_by(mapped(dataset.enumerate(), watch), self._end)

    def _start(self, checksum: np.int64) -> bool:
        self._first = self._first or int(checksum) or 1
        self._starts += 1
        return True

    def _end(self) -> None:
        self._ends += 1

    def findings(self) -> tuple[int, int]:
        """Returns the first element's checksum, or 0; and whether an unfinished pass was left."""
        return self._first, self._starts > 1 and self._starts > self._ends + 1


class MismatchPolicy:
    def __init__(
        self, comm: Communicator, is_random: bool, selects_alike: bool = True, probed: Any = ()
    ) -> None:
        """`probed` are the stages that have been given a `GeneratorProbe`."""
        self._comm, self._is_random = comm, is_random
        self._selects_alike, self._probed = selects_alike, probed

    def require_harmless(self, difference: str) -> Any:
        """Raises `MismatchError` unless a random stage or timing explains the difference."""
        is_explained: Any = self._is_random
        if self._probed:
            own = tf.numpy_function(self._findings, [], tf.int64)
            own = tf.ensure_shape(own, [1, len(self._probed), 2])
            (table,), _ = self._comm.all_gather([own], label="comparing the input's generators")
            firsts, restarts = tf.unstack(table, 2, axis=2)
            differ = (firsts != firsts[0]) & (firsts != 0) & (firsts[0] != 0)
            self._require(~tf.reduce_any(differ), errors.DIFFERENT_GENERATORS)
            # How far an unfinished generator was read ahead depends on timing, as in one process.
            is_explained = tf.logical_or(self._is_random, tf.reduce_any(restarts > 0))
        return self._require(tf.logical_and(is_explained, self._selects_alike), difference)

    def leave_reading_to_chief(self) -> None:
        """Accepts that the other workers read nothing but their generators' first element."""
        self._require(self._selects_alike, errors.DIFFERENT_BATCHES)
        self._is_random = True
        for stage in self._probed if self._comm.rank else ():
            if stage.probe and stage.kind == "from_generator":
                list(stage.probe(stage.dataset).take(1))

    def _require(self, condition: Any, difference: str) -> Any:
        message = f"{difference}. {errors.REMEDIES}"

        def refuse() -> bool:
            if tf.executing_eagerly():
                raise MismatchError(message)
            # A graph can raise that error only through a collective on which the workers disagree.
            mismatched = tf.zeros([1, self._comm.rank], tf.int64)
            self._comm.all_gather([mismatched], label=f"the input. {message}")
            return False

        return tf.cond(tf.convert_to_tensor(condition), lambda: True, refuse)

    def _findings(self) -> np.ndarray:
        found = [stage.probe.findings() if stage.probe else (0, 0) for stage in self._probed]
        return np.array([found], np.int64)


def policy_for(top: Stage, setting: InputConfig, probes: bool) -> MismatchPolicy:
    """With `probes`, it marks each generator with one, for the pipeline to be rebuilt with."""
    comm, stages = setting.comm, top.walk()
    if comm.is_lone or setting.accepts_chiefs_batches:
        return MismatchPolicy(comm, is_random=True)
    generators = _generators_among(stages) if probes else []
    own = any(map(_is_random, stages)), _selection_checksum(stages), len(generators)
    by_rank = any_tensor.share(comm, own, "comparing a dataset's random stages")
    are_random, selections, counts = zip(*by_rank, strict=True)
    generators = generators if len(set(counts)) == 1 else []
    for stage in generators:
        stage.probe = cached_on(stage.dataset, "probe", GeneratorProbe)
    return MismatchPolicy(comm, any(are_random), len(set(selections)) == 1, generators)


def _generators_among(stages: list[Stage]) -> list[Stage]:
    """A cache in memory cannot get a new input, so it is probed in place of its generator."""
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


def _varies(function: StageFunction) -> bool:
    ops = function.op_types
    if "GeneratorDataset" in ops:
        ops = {op for op in ops if "PyFunc" not in op}
    return function.is_random or any(map(_VARYING_OPS.search, ops))


def _selection_checksum(stages: list[Stage]) -> int:
    """Returns a checksum of what selects a worker's examples and is not compared elsewhere.

    It leaves out a map's small constants that are not integers: the statistics of a layer that was
    adapted to shuffled data differ harmlessly.
    """
    numbers = [checksums.of_batch([x for stage in stages for x in stage.composite_sources()])]
    for stage in stages:
        for function in () if stage.has_generator else stage.functions:
            if _varies(function):
                continue
            if stage.kind in _SELECTING_STAGES:
                numbers.append(function.checksum())
            numbers += [
                checksums.of_tensor(x)
                for x in function.fixed_tensors()
                if x.dtype.is_integer or x.shape.num_elements() > _MAX_SIZE_OF_STATISTICS
            ]
    return sum(numbers)


def hold_other_examples(dataset: Dataset, setting: InputConfig) -> bool:
    """Returns whether the workers' sources differ by more than their order and files' names."""
    total = 0
    for tensor in (x for stage in Stage(dataset).walk() for x in stage.source_tensors()):
        names = tf.reshape(tensor, [-1]).numpy() if tensor.dtype == tf.string else []
        if any(map(input_files.identity, names[:1])):
            total += sum(map(input_files.sampled_checksum, names))
        else:
            total += int(checksums.of_rows(tensor if tensor.ndim else tensor[None]).sum())
    return len(set(any_tensor.share(setting.comm, total, "comparing a dataset's examples"))) > 1
