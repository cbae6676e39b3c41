"""TensorFlow's count of threads, and a way out of this thread's graph, tape and strategy scope."""

import concurrent.futures
import os
from collections.abc import Callable
from typing import TypeVar

import tensorflow as tf

_T = TypeVar("_T")


def outside_of_scopes(function: Callable[[], _T]) -> _T:
    """Calls `function` in a new thread, which is in no graph, tape or strategy's scope."""
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


def intra_op_threads() -> int:
    """Returns how many threads TensorFlow gives one op."""
    chosen = tf.config.threading.get_intra_op_parallelism_threads()
    chosen = chosen or int(os.environ.get("TF_NUM_INTRAOP_THREADS") or 0)
    return chosen or len(os.sched_getaffinity(0))
