"""Runs a model's train, test or predict step on all replicas, as its plan says."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.tensors import rows
from tf_crossdev.comm import any_tensor
from tf_crossdev.compiler.graphs import effects
from tf_crossdev.data.errors import describe_unequal_rows
from tf_crossdev.data.feeds import Feed, first_batch_with_rows, gather_batches, global_batch_of
from tf_crossdev.keras import compat
from tf_crossdev.keras.adapters import optimizers, variables
from tf_crossdev.keras.loop import survey
from tf_crossdev.keras.loop.stepping import take_step
from tf_crossdev.keras.step.plan import Plan
from tf_crossdev.keras.step.state import Step
from tf_crossdev.strategy import consistency
from tf_crossdev.strategy.multi_step import Repeated


class _Call(NamedTuple):
    trace: Any
    tensors: list[tf.Tensor]


class _Cast(NamedTuple):
    """Who computes what."""

    plan: Plan
    idle: tuple[bool, ...]  # By local replica.
    is_cut: bool  # The batch that is given holds only this worker's rows.


class Runner:
    """For one model, one of its steps and one group of workers."""

    def __init__(self, model: Any, method: str) -> None:
        self._model, self._method = model, method
        self._strategy = model.distribute_strategy
        self._comm = self._strategy.extended.comm
        self._devices = len(self._strategy.extended.worker_devices)
        self._lone = self._comm.size * self._devices == 1
        self._undivided = survey.undivided(model, method)
        self._plans: dict[Any, Plan] = {}  # By the kind of batch.
        self._functions: dict[Any, Any] = {}
        self._traces: dict[Any, Any] = {}
        self._loops: dict[Any, Repeated] = {}
        self._sizes: dict[tuple[int, int], tf.Tensor] = {}
        self._first_total: int | None = None
        # What the last feed was like, and what it needed.
        self._latest: tuple[Any, Any, tf.Tensor] | None = None
        self.used: list[Any] = []  # The variables in the traces, but for generators' states.

    def __call__(self, feeds: Sequence[Feed]) -> Any:
        """The results of the last. Steps that have one trace are made in one call."""
        trains = self._method == "train_step"
        with self._strategy.extended.running_step(trains=trains), self._comm.own_errors():
            if self._model.run_eagerly or tf.config.functions_run_eagerly():
                return [self._on_worker(*self._prepare(feed, eager=True)) for feed in feeds][-1]
            if self._model.steps_per_execution == 1 or self._method == "predict_step":
                return _tf.call_flat(*self._call_for(feeds[0]))
            for trace, calls in itertools.groupby(map(self._call_for, feeds), lambda c: c.trace):
                if trace not in self._loops:
                    self._loops[trace] = Repeated(trace)
                results = self._loops[trace]([call.tensors for call in calls])
            return results

    def _call_for(self, feed: Feed) -> _Call:
        leaves = tf.nest.flatten(feed.batches)
        likeness = feed[1:], rows.signature(leaves)  # All but the batches' values.
        if self._latest is None or self._latest[0] != likeness:
            cast, given, sizes = self._prepare(feed, eager=False)
            leaves = tf.nest.flatten(given)
            key = id(cast.plan), cast.idle, cast.is_cut, rows.paths_of(given)
            if (key, shapes := rows.signature(leaves)) not in self._traces:
                self._traces[key, shapes] = self._trace(key, cast, given, sizes)
                sizes = self._sizes_for(feed, eager=False)  # The trace may have built the losses.
            is_as_it_came = given is feed.batches
            self._latest = likeness if is_as_it_came else None, self._traces[key, shapes], sizes
        _, trace, sizes = self._latest
        parts = [x for x in tf.nest.flatten(leaves, expand_composites=True) if x is not None]
        return _Call(trace, [*parts, sizes])

    def _prepare(self, feed: Feed, eager: bool) -> tuple[_Cast, list[Any], Any]:
        """With the replicas' batches or the global one, and its sizes."""
        plan, idle, given = self._plan_for(feed, eager), (False,) * self._devices, feed.batches
        if not (feed.is_global or feed.all_have_rows):
            idle = tuple(not rows.count_rows(batch) for batch in given)
            loan = first_batch_with_rows(self._comm, given)
            given = [loan if is_idle else own for is_idle, own in zip(idle, given, strict=True)]
        if plan.whole_batch and not (feed.is_global or self._lone):
            given, idle = [gather_batches(self._comm, given, idle)], (False,) * self._devices
        if plan.whole_batch and feed.is_sliced:
            given = [global_batch_of(self._comm, feed)]
        return (
            _Cast(plan, idle, feed.is_sliced and not plan.whole_batch),
            given,
            self._sizes_for(feed, eager),
        )

    def _plan_for(self, feed: Feed, eager: bool) -> Plan:
        types = [(type(x), getattr(x, "dtype", None)) for x in tf.nest.flatten(feed.batches)]
        kind = eager, feed.is_global, rows.paths_of(feed.batches), *types
        if self._lone:
            return self._undivided
        is_divided = kind not in self._plans or not self._plans[kind].whole_batch
        if is_divided and feed.is_global and not rows.rows_agree(feed.batches[0]):
            why = describe_unequal_rows(feed.batches[0]).numpy().decode()
            self._plans[kind] = survey.undivided(self._model, self._method, why)
        if not (feed.all_have_rows or (feed.total and not feed.is_global)):
            return self._undivided  # No replica runs the user's code on no rows.
        if kind not in self._plans:
            self._plans[kind] = survey.decide(self._model, self._method, feed, eager)
        return self._plans[kind]

    def _sizes_for(self, feed: Feed, eager: bool) -> tf.Tensor:
        """Keras weighs an output's loss by the batch's size only where its trace knows that."""
        self._first_total = self._first_total or feed.total
        is_known, iterator = feed.total == self._first_total, feed.iterator()
        spec = iterator and iterator.source.spec
        if spec is not None and compat.output_loss_trackers(self._model):  # Of several outputs.
            is_by_spec = self._model.steps_per_execution > 1 or not compat.traces_for_first_batch()
            is_known = rows.has_fixed_rows(spec) if is_by_spec else is_known
        key = feed.total, feed.total if eager or is_known else 1
        if key not in self._sizes:
            self._sizes[key] = tf.constant(key, tf.float64)
        return self._sizes[key]

    def _trace(self, key: Any, cast: _Cast, given: Any, sizes: Any) -> Any:
        plan, structure = cast.plan, tf.nest.map_structure(lambda _: None, given)

        def step(leaves: list[Any], sizes: tf.Tensor) -> Any:
            return self._on_worker(cast, tf.nest.pack_sequence_as(structure, leaves), sizes)

        if key not in self._functions:
            self._functions[key] = tf.function(
                step,
                reduce_retracing=plan.open_rows or self._lone,
                autograph=False,
                jit_compile=self._lone and bool(self._model.jit_compile),
            )
        specs = rows.map_tensors(tf.type_spec_from_value, tf.nest.flatten(given))
        specs = rows.spec_with_unknown_rows(specs) if plan.open_rows else specs
        return self._functions[key].get_concrete_function(specs, sizes)

    def _on_worker(self, cast: _Cast, given: list[Any], sizes: Any) -> Any:
        plan, settings, seeds = cast.plan, compat.thread_settings(), set()

        def on_replica() -> Any:
            replica = tf.distribute.get_replica_context()
            compat.use_thread_settings(settings)
            replica.is_idle = cast.idle[replica.local_id]
            batch = given[0 if plan.same_widths else replica.local_id]
            if cast.is_cut:
                batch = rows.share_of(batch, replica.local_id, self._devices)
            elif plan.same_widths and not plan.whole_batch:
                position = self._comm.rank * self._devices + replica.local_id
                batch = rows.share_of(batch, position, self._comm.size * self._devices)
            step = Step(replica, self._model, plan, batch, sizes)
            results = take_step(step, self._method, batch)
            seeds.update(step.seeds)
            return results

        results = _tf.distribute_utils.select_replica(0, self._strategy.run(on_replica))
        graph = tf.compat.v1.get_default_graph()
        used = {id(v): v for v in [*self.used, *effects.variables_in(graph).values()]}
        self.used = [variable for key, variable in used.items() if key not in seeds]
        return self._as_on_chief(results) if plan.whole_batch and not self._lone else results

    def _as_on_chief(self, results: Any) -> Any:
        """Unseeded random numbers must not drive the copies apart."""
        if tf.executing_eagerly():
            owners = [self._model, *optimizers.held_by(self._model)]
            changed = [variable for _, variable in variables.mirrored(owners)]
        else:
            writes = effects.writes(tf.compat.v1.get_default_graph())
            changed = list({id(variable): variable for _, variable in writes}.values())
        consistency.broadcast_from_chief(self._comm, changed, "weights")
        leaves = keras.tree.flatten(results)
        own = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, tf.Tensor)}
        chiefs = dict(
            zip(own, any_tensor.broadcast(self._comm, [*own.values()], "results"), strict=True)
        )
        return keras.tree.pack_sequence_as(
            results, [chiefs.get(i, x) for i, x in enumerate(leaves)]
        )
