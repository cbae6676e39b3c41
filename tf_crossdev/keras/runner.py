"""Runs a model's train, test or predict step on all replicas."""

import contextlib
import dataclasses
import random
import re
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tf_crossdev import _tf
from tf_crossdev.keras import gathering, internals, layers, optimizers
from tf_crossdev.keras.patching import wrap
from tf_crossdev.keras.step import Plan, Step
from tf_crossdev.strategy.batches import Feed
from tf_crossdev.strategy.replica import Replica
from tf_crossdev.transforms import rows

# With oneDNN, these give a wrong shape or end the process when a batch has no rows.
_NEEDS_ROWS = re.compile(r"Conv[23]D|DepthwiseConv|Pool")


def overrides(model: Any, method: str) -> bool:
    return getattr(getattr(model, method), "__func__", None) is not getattr(keras.Model, method)


class _PlanChangedError(Exception):
    pass


class Runner:
    """For one model, one of its steps and one group of workers."""

    def __init__(self, model: Any, method: str) -> None:
        self._model, self._method = model, method
        self._strategy = model.distribute_strategy
        self._lone = self._strategy.num_replicas_in_sync == 1
        own_step = overrides(model, method)
        self._plan = Plan(
            own_step=own_step,
            hand_written=own_step or overrides(model, "compute_loss"),
            whole_batch=self._lone,
            compiled=bool(model.jit_compile) and not model.run_eagerly and not self._lone,
        )
        for layer in () if self._lone else model._flatten_layers():
            if getattr(layer, "stateful", False) is True:
                self._plan.use_whole_batch(f"the layer {layer.name!r} keeps a state for each row")
        if self._plan.compiled and own_step:
            self._plan.stop_compiling(f"the model has its own {method}")
        self._tracing = False
        self._function: Any = None
        self._latest: tuple[Any, Any] | None = None  # The last batch's signature, and its trace.
        self._for_idle: dict[Any, Any] = {}  # By trace, what to run if a replica has no rows.
        self._keras_state: dict[str, Any] = {}

    def __call__(self, feed: Feed) -> Any:
        while True:
            before = dataclasses.replace(self._plan)
            try:
                with self._strategy.extended.comm.own_errors():
                    return self._call(feed)
            except Exception:
                failed_to_trace, self._tracing = self._tracing, False
                if not failed_to_trace:
                    raise
                if self._plan == before:
                    if before.static_rows or before.whole_batch:
                        raise
                    self._plan.static_rows = True
                self._function = self._latest = None

    def _call(self, feed: Feed) -> Any:
        arguments = feed.batches, feed.global_rows
        some_are_idle = not (self._plan.whole_batch or feed.all_have_rows)
        if self._model.run_eagerly or tf.config.functions_run_eagerly():
            return self._on_worker(self._undivided() if some_are_idle else self._plan, *arguments)
        if self._function is None:
            self._function = self._new_function(*arguments)
        signature = tf.nest.map_structure(_signature, arguments)
        if self._latest is None or self._latest[0] != signature:
            self._latest = signature, self._function.get_concrete_function(*arguments)
        trace = self._latest[1]
        return _tf.call_trace(self._fit_for_idle(trace) if some_are_idle else trace, *arguments)

    def _undivided(self) -> Plan:
        return dataclasses.replace(self._plan, whole_batch=True)

    def _fit_for_idle(self, trace: Any) -> Any:
        if trace not in self._for_idle:
            specs, _ = trace.structured_input_signature
            self._for_idle[trace] = (
                self._as_function(self._undivided()).get_concrete_function(*specs)
                if _needs_rows(trace.graph)
                else trace
            )
        return self._for_idle[trace]

    def _as_function(self, plan: Plan) -> Any:
        return tf.function(
            lambda batches, global_rows: self._on_worker(plan, batches, global_rows),
            reduce_retracing=True,
            autograph=False,
            jit_compile=self._lone and bool(self._model.jit_compile),
        )

    def _new_function(self, batches: list[Any], global_rows: tf.Tensor) -> Any:
        plan = self._plan
        function = self._as_function(plan)
        if not (plan.static_rows or plan.whole_batch):
            specs = rows.any_rows_spec(rows.map_tensors(tf.type_spec_from_value, batches))
            total = global_rows if plan.static_total else tf.TensorSpec([None, 0], tf.bool)
            function.get_concrete_function(specs, total)
        return function

    def _on_worker(self, plan: Plan, batches: list[Any], global_rows: tf.Tensor) -> Any:
        self._tracing = not tf.executing_eagerly()
        before = dataclasses.replace(plan)
        self._keras_state = _shareable_keras_state()
        with self._forward_compiled() if plan.compiled else contextlib.nullcontext():
            results = self._strategy.run(lambda: self._on_replica(plan, batches, global_rows))
        if plan != before and not tf.executing_eagerly():
            raise _PlanChangedError
        self._tracing = False
        return _tf.distribute_utils.select_replica(0, results)

    @contextlib.contextmanager
    def _forward_compiled(self) -> Iterator[None]:
        internals.override(self._model, "call", wrap(self._model.call, layers.compiled_call))
        try:
            yield
        finally:
            del vars(self._model)["call"]

    def _on_replica(self, plan: Plan, batches: list[Any], global_rows: tf.Tensor) -> Any:
        replica = tf.distribute.get_replica_context()
        vars(internals.global_state.GLOBAL_STATE_TRACKER).update(self._keras_state)
        batch = batches[replica.local_id]
        if not (plan.static_rows or plan.whole_batch or tf.executing_eagerly()):
            batch = rows.map_tensors(_forget_rows, batch)
        step = Step(replica, self._model, plan, batch, global_rows)
        method = getattr(self._model, self._method)
        # A tf.function's trace could not be used again: it would hold on to this step's tensors.
        method = getattr(method, "python_function", method)
        if self._lone:
            with replica.in_unison():
                return method(batch)
        if plan.whole_batch:
            return self._on_whole_batch(replica, method, batch, step.static_total)
        results = method(batch)
        if self._method == "predict_step":
            results = gathering.global_batch(replica, results, "predictions")
        leaves = [
            tf.convert_to_tensor(leaf) if isinstance(leaf, keras.Variable | tf.Variable) else leaf
            for leaf in keras.tree.flatten(results)
        ]
        return keras.tree.pack_sequence_as(results, step.finish(leaves))

    def _on_whole_batch(
        self, replica: Replica, method: Callable[..., Any], batch: Any, total: int | None
    ) -> Any:
        def with_static_rows(x: Any) -> Any:
            return tf.ensure_shape(x, [total, *x.shape[1:]]) if isinstance(x, tf.Tensor) else x

        batch = gathering.global_batch(replica, batch, "the whole batch")
        with replica.in_unison():
            results = method(rows.map_tensors(with_static_rows, batch))
            # Unseeded random numbers must not drive the copies apart.
            owners = [self._model, *optimizers.held_by(self._model)]
            variables = [variable for owner in owners for variable in owner.variables]
            values = [tf.convert_to_tensor(variable) for variable in variables]
            for variable, value in zip(
                variables, replica.from_first(values, "weights"), strict=True
            ):
                variable.assign(value)
        leaves = keras.tree.flatten(results)
        firsts = iter(
            replica.from_first([x for x in leaves if isinstance(x, tf.Tensor)], "results")
        )
        leaves = [next(firsts) if isinstance(x, tf.Tensor) else x for x in leaves]
        return keras.tree.pack_sequence_as(results, leaves)


def _needs_rows(graph: tf.Graph) -> bool:
    definition = graph.as_graph_def()
    bodies = [definition.node, *(function.node_def for function in definition.library.function)]
    return any(_NEEDS_ROWS.search(node.op) for body in bodies for node in body)


def _signature(leaf: Any) -> Any:
    if isinstance(leaf, tf.Tensor):
        return leaf.dtype, leaf.shape
    return None if leaf is None else tf.type_spec_from_value(leaf)


def _forget_rows(tensor: Any) -> Any:
    """Keeps `tf.shape(x)[0]` from becoming a constant, which would pass for a common value."""
    if not isinstance(tensor, tf.Tensor) or not tensor.shape.rank or tensor.shape[0] is None:
        return tensor
    return tf.compat.v1.placeholder_with_default(tensor, rows.any_rows(tensor.shape))


def _shareable_keras_state() -> dict[str, Any]:
    """Keras keeps its settings by thread, and each of several replicas runs in a new thread."""
    state = vars(internals.global_state.GLOBAL_STATE_TRACKER)
    return {
        name: state[name] for name in ("dtype_policy", "global_seed_generator") if name in state
    }


def prepare_global_seed() -> None:
    """Keras makes this variable on first use. In a step, it would belong to the strategy."""
    if not tf.distribute.has_strategy():
        state = random.getstate()
        internals.global_seed_generator()
        random.setstate(state)  # Later layers get the seeds that they would get in one process.
