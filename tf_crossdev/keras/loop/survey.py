"""Decides the plan of a step, by rehearsing it on a few rows of the first batch."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.tensors import rows
from tf_crossdev.comm import any_tensor
from tf_crossdev.compiler.graphs import chance, comparing, constants, effects
from tf_crossdev.compiler.graphs.lookups import Lookup, lookups_in
from tf_crossdev.data.feeds import Feed, first_batch_with_rows, global_batch_of
from tf_crossdev.keras import compat
from tf_crossdev.keras.adapters import gathering, optimizers
from tf_crossdev.keras.loop.stepping import overrides, take_step
from tf_crossdev.keras.step.plan import Compiled, Plan
from tf_crossdev.keras.step.rehearsal import Rehearsal
from tf_crossdev.strategy import consistency
from tf_crossdev.strategy.tracing_replica import Understudy

# What Python code raises when it computes with a size that is None, or is not the one it expects.
_SIZE_ERRORS = (TypeError, ValueError, AssertionError)

_MIXES = (
    " To divide the work, take other replicas' rows with the replica context's all_gather, or "
    "move the mixing into a keras.Loss or a keras.Metric, which get the whole batch."
)
_UNMATCHED = (
    "{} cannot get the random numbers of one process, so each replica draws its own. Draw through "
    "keras.random with a SeedGenerator, outside of loops, and with one axis for the rows."
)
_UNCHECKED = (
    "with run_eagerly=True, nothing checks whether your layers and losses mix the examples of a "
    "batch. If they do, the result is not that of one process: run without it, or use all_gather."
)


def undivided(model: Any, method: str, why: str = "", advice: str = "") -> Plan:
    if why:
        model.distribute_strategy.extended.warn_once(
            f"{why}. To get the result of one process, every replica computes the whole batch, "
            f"so more workers are no faster.{advice}"
        )
    own_step = overrides(model, method)
    hand_written = own_step or overrides(model, "compute_loss")
    after = any(overrides(model, name) for name in ("compute_metrics", "get_metrics_result"))
    postpones = method == "train_step" and not (own_step or after)
    return Plan(own_step, hand_written, True, False, postpones, whole_batch=True)


def decide(model: Any, method: str, feed: Feed, eager: bool) -> Plan:
    """All workers come to the same plan."""
    extended, layers = model.distribute_strategy.extended, compat.layers_of(model)
    for layer in layers:
        if getattr(layer, "stateful", False) is True:
            return undivided(model, method, f"the layer {layer.name!r} keeps a state for each row")
    plan = dataclasses.replace(
        undivided(model, method), whole_batch=False, same_widths=feed.is_global
    )
    batch = (
        global_batch_of(extended.comm, feed)
        if feed.is_global
        else first_batch_with_rows(extended.comm, feed.batches)
    )
    if eager:  # Its Python code may do anything, so it runs once for each step and no more.
        consistency.require_same_constants(extended.comm, list(constants.tables_of(layers)))
        if any(isinstance(x, tf.SparseTensor) for x in rows.tensors_of(batch)):
            return undivided(
                model, method, "with run_eagerly=True, sparse input hides its gradients"
            )
        if not all(map(gathering.is_built_in, layers)):
            extended.warn_once(_UNCHECKED)
        return plan
    replicas = extended.comm.size * len(extended.worker_devices)
    share = -(-feed.total // replicas) if plan.same_widths else int(rows.count_rows(batch))
    return _Survey(model, method, plan, batch, share).plan()


class _Survey:
    def __init__(self, model: Any, method: str, plan: Plan, batch: Any, share: int) -> None:
        self._model, self._method, self._batch = model, method, batch
        self._strategy, self._share = model.distribute_strategy, share
        self._plan = dataclasses.replace(plan, open_rows=True)
        spec = rows.spec_with_unknown_rows(rows.map_tensors(tf.type_spec_from_value, batch))
        traced = self._try_to_rehearse(spec)
        # The code may need to know its rows. If that is not why it has failed, this raises.
        if traced is None or effects.picks_a_row(traced[0].graph):
            self._plan = plan
            traced = self._rehearse(rows.slice_rows(batch, 0, share) if plan.same_widths else batch)
        self._trace, self._step = traced
        self._draws = self._ways_of_draws()

    def _rehearse(self, batch: Any) -> tuple[Any, Rehearsal]:
        steps = []

        def function(batch: Any, sizes: tf.Tensor, position: tf.Tensor) -> None:
            replica = Understudy(self._strategy, position)
            with self._strategy.scope(), replica, tf.device(replica.devices[0]):
                steps.append(Rehearsal(replica, self._model, self._plan, batch, sizes))
                take_step(steps[-1], self._method, batch)

        numbers = tf.TensorSpec([2], tf.float64), tf.TensorSpec([], tf.int32)
        trace = tf.function(function, autograph=False).get_concrete_function(batch, *numbers)
        return trace, next(step for step in steps if step.graph is trace.graph)

    def _try_to_rehearse(self, batch: Any) -> tuple[Any, Rehearsal] | None:
        try:
            return self._rehearse(batch)
        except _SIZE_ERRORS:
            return None

    def plan(self) -> Plan:
        extended, step = self._strategy.extended, self._step
        lookups = dict(self._lookups())
        if not step.replica.knows_of_replicas:
            values = tf.nest.flatten([claim.value for claim in step.claims], True)
            own = list(constants.constants_behind(step.graph, values))
            if warning := consistency.require_same_constants(extended.comm, own):
                extended.warn_once(warning)
        # Processors may round differently, so the workers go by the first who has found something.
        found = any_tensor.share(
            extended.comm, next(self._findings(lookups), None), "a step's plan"
        )
        why, advice, is_certain = next(filter(None, found), ("", "", False))
        if is_certain:
            return undivided(self._model, self._method, why, advice)
        if why:
            extended.warn_once(f"{why}, so the result may not be that of one process.{advice}")
        kinds = {_tf.key_of(variable): kind for variable, kind in lookups.values()}
        pairs = zip(step.draws, self._draws, strict=False)
        unknown = (one.result.op.name for one, way in pairs if way.reach is chance.Reach.UNKNOWN)
        if name := next(unknown, None) or chance.bare_op_in(step.graph):
            extended.warn_once(_UNMATCHED.format(f"the op {name!r}"))
        compiled = self._compiled()
        return dataclasses.replace(self._plan, compiled=compiled, lookups=kinds, draws=self._draws)

    def _ways_of_draws(self) -> tuple[chance.Way, ...]:
        """None if the step cannot be tried on other numbers of rows."""
        draws, sizes = self._step.draws, []
        for count in chance.SIZES if draws else ():
            part = rows.first_rows(self._batch, count, count)
            if (traced := self._traced_for(part)) is None or len(traced[1].draws) != len(draws):
                return ()
            arguments, meetings = _arguments(part, count, 0), traced[1].replica.meetings
            sizes.append(chance.sizes_of(traced[1].draws, traced[0], arguments, meetings))
        found = zip(draws, *sizes, strict=True)
        return tuple(chance.way_of(draw, a, b, self._step.graph) for draw, a, b in found)

    def _compiled(self) -> Compiled:
        plan, step = self._plan, self._step
        if not self._model.jit_compile:
            return Compiled.NOTHING
        if plan.postpones and not step.meets_early:
            return Compiled.PASSES
        why = "XLA cannot compile a reduction between workers, and "
        if plan.own_step:
            why += f"the model has its own {self._method}"
        elif step.meets_in_model:
            why += "the forward pass has one"
        elif self._method == "train_step" and effects.has_loops(step.graph):
            why += "one comes between the forward and the backward pass of a loop"
        else:
            return Compiled.MODEL
        self._strategy.extended.warn_once(f"jit_compile=True is ignored, because {why}.")
        return Compiled.NOTHING

    def _lookups(self) -> Iterator[tuple[int, tuple[Any, Lookup]]]:
        for variable, kind in lookups_in(self._step.graph, self._step.provenance):
            if id(variable) in self._step.gradients:
                yield id(variable), (variable, kind)

    def _findings(self, lookups: dict[int, tuple[Any, Lookup]]) -> Iterator[tuple[str, str, bool]]:
        """Why the step cannot be divided, what to do, and if the whole batch surely helps."""
        step, settings = self._step, self._strategy.extended.settings
        for op, variable in effects.writes(step.graph):
            combines = variable.aggregation != tf.VariableAggregation.NONE
            is_ours = id(variable) in step.averaged | step.seeds
            if not (combines or is_ours or step.provenance.acts_alike(op)):
                yield (
                    f"the step sets {variable.name!r} from the rows of the batch, or by chance",
                    ' Or create the weight with aggregation="mean" if an average will do.',
                    True,
                )
        for draw, way in zip(step.draws, self._draws, strict=False):
            if chance.picks_among_rows(draw, way):
                why = f"the op {draw.result.op.name!r} picks other examples of the batch by chance"
                yield why, " Mix the examples in the input pipeline instead.", True
        yield from ((fault, "", True) for fault in step.faults)
        adds_rows = all(map(optimizers.is_linear, optimizers.held_by(self._model)))
        for variable, kind in () if adds_rows or settings.merge_rows is True else lookups.values():
            if kind is Lookup.MIXED:
                why = f"the optimizer tells apart the rows of several lookups in {variable.name!r}"
                yield why, " With merge_rows=True it does not.", True
        if step.replica.knows_of_replicas:
            return
        broken = comparing.broken_claims(self._batch, self._share, self._run_on)
        if broken and broken[0].kind is not comparing.Kind.SUM:
            yield f"{broken[0].what} depends on other examples of the batch", _MIXES, True
        elif broken:
            # A sum may have been divided by a number of replicas that the trace does not show.
            is_sum = settings.own_loss == "sum"
            why = f"{broken[0].what} is not a {'sum' if is_sum else 'mean'} over the examples"
            other = "mean" if is_sum else "sum"
            yield why, f' If it is a {other}, pass own_loss="{other}".{_MIXES}', not is_sum

    def _traced_for(self, part: Any) -> tuple[Any, Rehearsal] | None:
        return (self._trace, self._step) if self._plan.open_rows else self._try_to_rehearse(part)

    def _run_on(self, part: Any, total: int, position: int) -> comparing.Run | None:
        traced, arguments = self._traced_for(part), _arguments(part, total, position)
        return traced and comparing.Run(
            traced[0], arguments, traced[1].replica.meetings, traced[1].claims
        )


def _arguments(part: Any, total: int, position: int) -> tuple[Any, tf.Tensor, tf.Tensor]:
    return part, tf.cast([total, total], tf.float64), tf.constant(position)
