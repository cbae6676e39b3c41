"""Runs several steps in one `tf.while_loop`, for `steps_per_execution`."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf


class MultiStep:
    def __init__(self, trace: Any) -> None:
        self._structure = trace.structured_outputs
        inputs = trace.inputs[: len(trace.inputs) - len(trace.captured_inputs)]
        outputs = _tf.tensors_in(self._structure)

        def body(i: tf.Tensor, packed: tf.Tensor, *_: tf.Tensor) -> list[tf.Tensor]:
            arguments = tf.raw_ops.OptionalGetValue(
                optional=packed[i],
                output_types=[x.dtype for x in inputs],
                output_shapes=[x.shape for x in inputs],
            )
            return [i + 1, packed, *_tf.tensors_in(_tf.call_flat(trace, arguments))]

        def loop(packed: tf.Tensor) -> list[tf.Tensor]:
            results = tf.while_loop(
                lambda i, *_: i < tf.size(packed),
                body,
                [0, packed, *(tf.zeros([], x.dtype) for x in outputs)],
                [tf.TensorShape([]), packed.shape, *(tf.TensorShape(None) for _ in outputs)],
                parallel_iterations=1,
            )
            return list(results[2:])

        spec = tf.TensorSpec([None], tf.variant)
        self._loop = tf.function(loop, autograph=False).get_concrete_function(spec)
        self._execute = _tf.eager_caller(self._loop, "")

    def __call__(self, arguments: Sequence[Sequence[tf.Tensor]]) -> Any:
        """The last result. A set is packed as it is, so shapes may differ and none is copied."""
        packed = tf.stack([tf.raw_ops.OptionalFromValue(components=flat) for flat in arguments])
        return _tf.with_tensors(self._structure, self._execute([packed]))
