"""Calls a compiled step with as little work around it as TensorFlow allows."""

from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.threads import intra_op_threads
from tf_crossdev.compiler.collectives import Collectives
from tf_crossdev.cross_device.devices import is_gpu

_ON_ONE_THREAD = "SINGLE_THREADED_EXECUTOR"
_NEED_THREADS = ("If", "While", "Case", "PartitionedCall", "PyFunc", "PyFuncStateless")


def _executor_for(trace: Any, group: Collectives) -> str:
    """On one CPU, further threads only take turns, and evict each other's data from the cache.

    Between hosts they are needed for overlap.
    """
    is_one_cpu = len(group.devices) == intra_op_threads() == 1 and not is_gpu(group.devices[0])
    is_one_host = group.comm.is_one_host or group.comm.size == 1
    suits = (
        is_one_cpu and is_one_host and not any(map(_needs_threads, trace.graph.get_operations()))
    )
    return _ON_ONE_THREAD if suits else ""


def _needs_threads(op: tf.Operation) -> bool:
    """Without them, control flow hangs in TensorFlow 2.16, and Python would run in our scopes."""
    return op.type.endswith(_NEED_THREADS) and "_XlaMustCompile" not in op.node_def.attr


class StepCall:
    def __init__(self, trace: Any, group: Collectives) -> None:
        self.trace, self._execute = trace, _tf.eager_caller(trace, _executor_for(trace, group))
        results = self._structure = trace.structured_outputs
        is_flat = type(results) is dict and all(isinstance(x, tf.Tensor) for x in results.values())
        self._keys = sorted(results) if is_flat else None

    def __call__(self, tensors: list[tf.Tensor]) -> Any:
        return self.structured(self._execute(tensors))

    def structured(self, results: list[tf.Tensor]) -> Any:
        if self._keys is None:
            return _tf.with_tensors(self._structure, results)
        return self._structure | dict(zip(self._keys, results, strict=True))
