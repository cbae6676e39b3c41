"""Keeps a Communicator's rounds in program order, which TensorFlow by itself does not."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_crossdev import _tf


class Order:
    """Hands every round the same resource handle.

    A `tf.function` runs the ops that touch one resource in the order they were traced, through
    nested functions and control flow. A session's graph does not, so there each round gets a
    control dependency on the one before.
    """

    def __init__(self) -> None:
        with _tf.eager_mode():
            self._handle = _new_handle(_tf.anonymous_name())

    def run(self, start_round: Callable[[tf.Tensor], Any]) -> Any:
        """Calls `start_round(handle)`, which returns a structure of tensors."""
        if tf.executing_eagerly():
            return start_round(self._handle)  # Eager ops follow their resource to its device.
        graph = tf.compat.v1.get_default_graph()
        handle = self._handle_in(graph)
        with tf.device("/device:CPU:0"):
            if graph.building_function:
                return start_round(handle)
            previous = graph.get_collection_ref((self, "previous"))
            with tf.control_dependencies(previous):
                results = start_round(handle)
            previous[:] = tf.nest.flatten(results)
            return results

    def _handle_in(self, graph: tf.Graph) -> tf.Tensor:
        if graph.building_function:
            # From the outside in: the gradient of a cond or a loop can capture only what the
            # functions around it already have.
            return graph.capture(self._handle_in(graph.outer_graph))
        if _tf.executing_eagerly_outside_functions():
            return self._handle
        made = graph.get_collection_ref((self, "handle"))
        if not made:
            with tf.init_scope():
                made.append(_new_handle("tf_crossdev_order"))
        return made[0]


def _new_handle(name: str) -> tf.Tensor:
    with tf.device("/device:CPU:0"):
        return tf.raw_ops.VarHandleOp(dtype=tf.int32, shape=[], shared_name=name)
