"""Calls a compiled step with as little work around it as TensorFlow allows."""

import contextlib
from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.threads import intra_op_threads
from tf_crossdev.compiler.collectives import Collectives
from tf_crossdev.cross_device.devices import is_gpu

_IN_THIS_THREAD = "SINGLE_THREADED_EXECUTOR"


def executor_for(group: Collectives, calls_python: bool) -> str:
    """On one CPU, further threads only take turns, and evict each other's data from the cache.

    Between hosts they are needed for overlap, and Python code expects to be outside of our scopes.
    """
    is_one_cpu = (
        len(group.devices) == 1 and not is_gpu(group.devices[0]) and intra_op_threads() == 1
    )
    is_one_host = group.comm.host is group.comm or group.comm.size == 1
    return _IN_THIS_THREAD if is_one_cpu and is_one_host and not calls_python else ""


def tracing_for(executor: str) -> Any:
    """Returns a context in which loops and conditionals are made as that executor needs them."""
    return (
        tf.experimental.function_executor_type(executor) if executor else contextlib.nullcontext()
    )


class StepCall:
    def __init__(self, trace: Any, executor: str) -> None:
        self.trace, self._execute = trace, _tf.eager_caller(trace, executor)
        results = self._structure = trace.structured_outputs
        is_flat = type(results) is dict and all(isinstance(x, tf.Tensor) for x in results.values())
        self._keys = sorted(results) if is_flat else None

    def __call__(self, tensors: list[tf.Tensor]) -> Any:
        if not tf.executing_eagerly():
            return _tf.call_flat(self.trace, tensors)
        results = self._execute(tensors)
        if self._keys is None:
            return _tf.with_tensors(self._structure, results)
        return self._structure | dict(zip(self._keys, results, strict=True))
