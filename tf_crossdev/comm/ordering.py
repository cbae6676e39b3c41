"""Keeps a Communicator's collectives in program order, which TensorFlow by itself does not."""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf


class ProgramOrder:
    """Hands every collective the same resource handle.

    A `tf.function` runs the ops that touch one resource in the order they were traced, through
    nested functions and control flow. A session's graph does not, so there each collective gets
    a control dependency on the one before.
    """

    def __init__(self) -> None:
        self._unchained: weakref.WeakSet[tf.Graph] = weakref.WeakSet()

    @functools.cached_property
    def _handle(self) -> tf.Tensor:
        with tf.init_scope(), tf.device(None):
            return _new_handle(_tf.anonymous_name())

    def run(self, start: Callable[[tf.Tensor], Any]) -> Any:
        """Calls `start(handle)`, which returns a structure of tensors."""
        if tf.executing_eagerly():
            return start(self._handle)  # Eager ops follow their resource to its device.
        graph = tf.compat.v1.get_default_graph()
        handle = self._handle_in(graph)
        with tf.device("/device:CPU:0"):
            if graph.building_function:
                return start(handle)
            previous = graph.get_collection_ref((self, "previous"))
            with tf.control_dependencies(previous):
                results = start(handle)
            previous[:] = tf.nest.flatten(results)
            return results

    def enclose(self, start: Callable[[], list[tf.Tensor]]) -> list[tf.Tensor]:
        """Orders ops that cannot take the handle, by putting them between two that do."""

        def touch(handle: tf.Tensor) -> tf.Operation:
            return tf.raw_ops.AssignVariableOp(resource=handle, value=0)

        def enclosed(handle: tf.Tensor) -> list[tf.Tensor]:
            with tf.control_dependencies([touch(handle)]):
                results = start()
            with tf.control_dependencies(results):
                touch(handle)
            return results

        return list(self.run(enclosed))

    def _handle_in(self, graph: tf.Graph) -> tf.Tensor:
        if _tf.executing_eagerly_outside_functions():
            handle = self._handle
        else:
            with tf.init_scope():
                made = tf.compat.v1.get_collection_ref((self, "handle"))
                made[:] = made or [_new_handle("tf_crossdev_order")]
            handle = made[0]
        if not graph.building_function:
            return handle
        for enclosing in _tf.graphs_being_built():
            if enclosing.building_function:
                self._chain_when_built(enclosing, _captured_by(enclosing, handle))
        return _captured_by(graph, handle)

    def _chain_when_built(self, graph: tf.Graph, handle: tf.Tensor) -> None:
        """Adds control edges, which TensorFlow leaves out of the function for a tape's gradient."""

        def chain() -> None:
            self._unchained.discard(graph)
            users = sorted(handle.consumers(), key=lambda op: op._id)
            for earlier, later in itertools.pairwise(users):
                if earlier is not later and earlier not in later.control_inputs:
                    later._add_control_input(earlier)

        if graph not in self._unchained:
            self._unchained.add(graph)
            graph._add_scope_exit_callback(chain)


def _captured_by(function: tf.Graph, handle: tf.Tensor) -> tf.Tensor:
    """Returns the one placeholder that stands for `handle` in a function, whoever captures it."""
    captures, outer = function.function_captures, function.outer_graph
    nested = function.is_control_flow_graph and outer.building_function
    if nested and id(handle) not in captures.by_val_internal:
        # The gradient of a cond or a loop can capture only what the function around it has. The
        # gradient of a function must not, or it would get the handle under another name.
        source = _captured_by(outer, handle)
        placeholder = function.capture(source)
        captures.pop(id(source))
        captures.add_or_replace(id(handle), source, placeholder)
    return captures.by_val_internal[id(handle)] if nested else function.capture(handle)


def _new_handle(name: str) -> tf.Tensor:
    with tf.device("/device:CPU:0"):
        return tf.raw_ops.VarHandleOp(dtype=tf.int32, shape=[], shared_name=name)
