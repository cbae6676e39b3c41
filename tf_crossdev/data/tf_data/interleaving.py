"""Keeps `interleave`'s default `cycle_length` independent of CPU pinning.

TensorFlow derives it from the number of CPUs that the process may use, and it decides the order of
the examples.
"""

import concurrent.futures
import os
import sys
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tf_crossdev.cluster.cores import usable_cpus
from tf_crossdev.comm import any_tensor
from tf_crossdev.comm.communicator import Communicator
from tf_crossdev.data.tf_data.stage_functions import StageFunction
from tf_crossdev.data.tf_data.stages import Stage

_THREADS_FOR_EACH_INPUT = 3  # By TensorFlow's estimate, if it is to tune the parallel calls.
_MAX_CPUS = 8192


def default_cycle_length(cores: int, parallel_calls: int | None) -> int:
    if parallel_calls == tf.data.AUTOTUNE:
        return -(-cores // _THREADS_FOR_EACH_INPUT)
    return min(cores, parallel_calls or cores)


def unpinned_cores() -> int:
    """Returns the cores of the host or container. A short-lived thread asks for all of them."""

    def count() -> int:
        if sys.platform == "linux":
            os.sched_setaffinity(0, range(_MAX_CPUS))
        return len(usable_cpus())

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(count).result()


def set_cycle_lengths(top: Stage, comm: Communicator, saved: Any) -> int:
    """Marks the stages, and returns the number of cores used. `saved` is an earlier `order()`."""
    by_rank = any_tensor.share(
        comm, (len(usable_cpus()), unpinned_cores()), "a dataset's cycle lengths"
    )
    pinned, cores = by_rank[0]
    if saved:  # A run that did not save the number used the cores of a worker.
        cores = saved.get("cores", pinned)

    def is_wrong(calls: int | None) -> bool:
        wanted = default_cycle_length(cores, calls)
        return any(default_cycle_length(own, calls) != wanted for own, _ in by_rank)

    for stage in top.walk():
        if stage.lacks_cycle_length and is_wrong(stage.parallel_calls):
            stage.cores = cores
            stage.cycle_length = default_cycle_length(cores, stage.parallel_calls)
        for function in stage.functions:
            nested = list(_default_interleaves(function))
            if any(is_wrong(_value(calls)) for _, calls in nested):
                stage.cores = cores
                for length, calls in nested:
                    _assign(length, default_cycle_length(cores, _value(calls)))
                    if (_value(calls) or 0) > cores:
                        _assign(calls, cores)
                function.apply_edits(f"_on_{cores}_cores")
    return int(cores)


def _default_interleaves(function: StageFunction) -> Iterator[tuple[Any, Any]]:
    """Yields the constants for the length and the parallel calls of each such interleave."""
    for node, inputs in function.constant_inputs("InterleaveDataset|ParallelInterleaveDatasetV4"):
        is_parallel = node.op.startswith("Parallel")
        length, calls = (inputs[-5], inputs[-1]) if is_parallel else (inputs[-2], None)
        if _value(length) == tf.data.AUTOTUNE:
            yield length, calls


def _value(constant: Any) -> int | None:
    return None if constant is None else int(tf.make_ndarray(constant.attr["value"].tensor))


def _assign(constant: Any, number: int) -> None:
    constant.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(number, tf.int64))
