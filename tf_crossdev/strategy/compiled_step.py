"""Runs a step that was written for one process on all replicas, through the compiler."""

import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.tensors import rows
from tf_crossdev.comm import any_tensor
from tf_crossdev.comm.engines.local import LocalCommunicator
from tf_crossdev.compiler.collectives import Collectives
from tf_crossdev.compiler.program import Program, TracedStep
from tf_crossdev.compiler.report import Explanation
from tf_crossdev.data import feeds
from tf_crossdev.data.feeds import Feed, GlobalBatch
from tf_crossdev.strategy import consistency, step_variables
from tf_crossdev.strategy.multi_step import MultiStep
from tf_crossdev.strategy.sharded_state import StaleProgramError
from tf_crossdev.strategy.step_program import StepProgram, place_in
from tf_crossdev.strategy.step_traces import StepTraces, as_one_process
from tf_crossdev.strategy.step_writes import assign_all, copy_of
from tf_crossdev.strategy.variables import copies_of

LABELS = {"train": "a training step", "test": "an evaluation step", "predict": "a prediction step"}
_FEW_ROWS = "the batch has fewer rows than there are replicas"
_NO_ROWS = "none of its arguments is a batch"
_EAGER = "running it eagerly leaves no graph to divide"
_LEAST_PLANNED_WORKERS = 8  # A portable program suits any number up to a power of this.


class CompiledStep:
    """For one function of a batch and one group of workers, through all its generations."""

    _latest: tuple[Any, Any, tf.Tensor] | None  # What the last batch was like, and what it needed.
    _compiled: dict[Any, StepProgram]
    _explanations: dict[StepProgram, Explanation]
    _undividable: set[tf.Graph]

    def __init__(
        self,
        strategy: Any,
        function: Callable[[Any], Any],
        label: str,
        in_xla: bool,
        *,
        reduce_retracing: bool = True,
    ) -> None:
        """`label` names the step in messages."""
        self._strategy, self._function = strategy, function
        self._options = {"jit_compile": in_xla, "reduce_retracing": reduce_retracing}
        self._extended = extended = strategy.extended
        ops = extended.ops
        self._group = Collectives(
            extended.comm,
            extended.worker_devices,
            label,
            lambda values: ops.add_on(extended.worker_devices[0], values),
            lambda slices: ops.add_rows(extended.worker_devices[0], slices, label),
            ops.compressor,
        )
        self._shares, self._era = extended.shares, None
        self.explanation: Explanation | None = None  # Of the latest step.
        self.variables: dict[int, Any] = {}  # The distributed ones that its traces use, by id.
        self._has_warned = False
        self.restore_random_state([])

    # What a subclass may know about its function

    def specs_for(self, feed: Feed, traced: TracedStep | None) -> Any:
        """Returns the spec with which one process would trace, or None for the batch's own.

        It is asked again with the first trace, which may tell whether the difference matters.
        """
        return None

    def padding_for(self, feed: Feed) -> list[Any]:
        """Returns the value that pads each leaf of a per-worker batch, or None."""
        iterator = feed.iterator and feed.iterator()
        return (iterator and iterator.source.padding) or [None] * len(
            tf.nest.flatten(feed.batches[0])
        )

    def batch_of(self, feed: Feed) -> GlobalBatch:
        padding = None if feed.is_global else self.padding_for(feed)
        return feeds.global_batch(self._group.comm, feed, self._shares, padding)

    def before_compiling(self, traced: TracedStep) -> None:
        """All workers call it together, before they compare their traces."""

    # Running

    def run(self, steps: Sequence[Feed], *, in_one_call: bool = False) -> Any:
        """Returns the results of the last step."""
        start, comm = time.perf_counter(), self._group.comm
        if comm.is_elastic:
            for feed in steps:
                results = comm.transact(functools.partial(self._run_one, feed), self._catch_up)
        elif in_one_call:
            results = self._run_together(steps)
        else:
            for feed in steps:
                results = self._run_one(feed)
        if self._extended.timeline is not None:
            self._extended.timeline.note(self._group.label, start)
        return results

    def _run_together(self, steps: Sequence[Feed]) -> Any:
        calls = ((feed, *self._call_for(feed)) for feed in steps)
        for compiled, equal in itertools.groupby(calls, lambda x: x[1]):
            some, _, arguments = zip(*equal, strict=True)
            if compiled.writes.early:  # Each step needs its own copy of those.
                results = [self._run_one(feed) for feed in some][-1]
                continue
            if compiled not in self._loops:
                self._loops[compiled] = MultiStep(compiled.function.trace)
            try:
                results = compiled.call(self._loops[compiled], arguments)
            except StaleProgramError:
                self._forget_programs()
                results = self._run_together(some)
        return results

    def _run_one(self, feed: Feed) -> Any:
        compiled, tensors = self._call_for(feed)
        if self._group.comm.is_elastic:  # Whoever may have to catch up must have come this far.
            self._running = compiled
            self._group.comm.count([0], self._group.label)
        try:
            return compiled.call(compiled.function, tensors)
        except StaleProgramError:
            self._forget_programs()
        return self._run_one(feed)

    def _catch_up(self, root: int, results: Any) -> Any:
        return self._running.catch_up(root, results)

    def run_eagerly(self, feed: Feed, variables: Callable[[], Sequence[Any]]) -> Any:
        """Every worker computes the whole batch, and then takes worker 0's results and variables.

        Those may differ, for unseeded random numbers.
        """
        group, comm = self._group, self._group.comm
        batch = comm.transact(lambda: self.batch_of(feed).whole(comm))
        with (
            self._extended.failed_steps.running(trains=True),
            as_one_process(self._strategy),
            tf.device(group.devices[0]),
            step_variables.counted_once(self._strategy),
        ):
            results = self._function(tf.nest.pack_sequence_as(feed.batches[0], batch.leaves))
        self._note(Explanation(0, 0, 0, reason=_EAGER))
        if group.is_single:
            return results
        leaves = tf.nest.flatten(results)
        own = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, tf.Tensor)}

        def from_chief() -> list[Any]:
            consistency.broadcast_from_chief(comm, variables(), group.label)
            return any_tensor.from_worker(comm, [*own.values()], group.label) if own else []

        chiefs = dict(zip(own, comm.transact(from_chief), strict=True))
        return tf.nest.pack_sequence_as(results, [chiefs.get(i, x) for i, x in enumerate(leaves)])

    def _call_for(self, feed: Feed) -> tuple[StepProgram, list[tf.Tensor]]:
        """Returns a compiled function and its arguments. Most batches are like the one before."""
        if (era := (self._group.comm.generation, self._extended.keeps_totals)) != self._era:
            self._enter(era)
        batch = self.batch_of(feed)
        structure = feed.iterator or rows.paths_of(feed.batches[0])
        likeness: Any = structure, batch[1:], rows.signature(batch.leaves)
        if self._latest is None or self._latest[0] != likeness:
            compiled = self._cached_for(feed, batch)
            if compiled is None:  # The workers have found that they cannot divide it.
                batch = batch.whole(self._group.comm)
                compiled, likeness = self._cached_for(feed, batch), None
            assert compiled is not None
            self._latest = likeness, compiled, place_in(batch, self._group)
            self.explanation = self._explanations[compiled]
        is_dense = all(batch.has_rows)
        tensors = batch.leaves if is_dense else _tf.tensors_in(batch.leaves)
        return self._latest[1], [*tensors, self._latest[2]]

    def _enter(self, era: Any) -> None:
        """Keeps the traces, and the portable programs, on which the workers must agree again."""
        kept = {key: x for key, x in self._compiled.items() if x.is_portable}
        explanations = {x: self._explanations[x] for x in kept.values()}
        self._forget_programs()
        self._era, self._compiled, self._explanations = era, kept, explanations
        self._undividable, planned = set(), 0
        if self._group.is_one_host and self._group.comm.portable() is not None:
            planned = _LEAST_PLANNED_WORKERS
            while planned < self._group.comm.size:
                planned *= _LEAST_PLANNED_WORKERS
        self._group.planned = planned * len(self._group.devices)

    def _cached_for(self, feed: Feed, batch: GlobalBatch) -> StepProgram | None:
        """Finding a trace for a batch's shapes would cost as much as a small step."""
        shapes = rows.paths_of(feed.batches[0]), rows.signature(batch.leaves), batch.bounds[-1]
        spec = tuple(tf.nest.flatten(self.specs_for(feed, None)))
        key = shapes, spec, batch.has_rows, batch.is_sliced, batch.is_divisible
        if key not in self._by_shapes:
            compiled = self._compiled_for(feed, batch)  # It may replace the dict.
            self._by_shapes[key] = compiled
        return self._by_shapes[key]

    # Compiling

    def _traced_for(self, feed: Feed, batch: GlobalBatch) -> TracedStep:
        specs = rows.map_tensors(tf.type_spec_from_value, batch.leaves)
        for i in itertools.compress(range(len(specs)), batch.has_rows):
            specs[i] = tf.TensorSpec([batch.bounds[-1], *specs[i].shape[1:]], specs[i].dtype)
        if (general := self.specs_for(feed, None)) is None:
            earlier = self.random_state()
            traced = self._traces.for_specs(feed.batches[0], specs)
            if (general := self.specs_for(feed, traced)) is None:
                return traced
            self.restore_random_state(earlier)
        pairs = zip(tf.nest.flatten(general), specs, strict=True)
        specs = [own and (x if x.is_compatible_with(own) else own) for x, own in pairs]
        return self._traces.for_specs(feed.batches[0], specs)

    def _compiled_for(self, feed: Feed, batch: GlobalBatch) -> StepProgram | None:
        traced, group = self._traced_for(feed, batch), self._group
        divides = batch.is_divisible and not group.is_single
        if traced.trace.graph in self._undividable and batch.is_sliced:
            return None
        # Without a dense input, a program knows the size of the batch only as a constant.
        total = None if any(batch.has_rows) else batch.bounds[-1]
        key = traced.trace.graph, batch.has_rows, batch.is_sliced, divides, total, group.planned
        if key in self._agreed:
            return self._compiled[key]
        self._extended.pace.discard_window()
        self.before_compiling(traced)
        kept = self._compiled.pop(key, None)
        if group.comm.is_elastic and not self._have_all(kept):
            kept = None
        program = self._imported(traced) if kept is None else kept.program
        is_same = program.agree(group.comm)
        if group.comm.is_elastic:  # In a transaction, new variables get no value of the chief's.
            used = step_variables.used_by(traced.trace) if self._extended.keeps_totals else []
            consistency.copy_from_chief(group.comm, used, group.label)
        if kept is not None and is_same == (not program.reason):
            kept.move()
            self._compiled[key] = kept
        else:
            if kept is not None:
                (program := self._imported(traced)).agree(LocalCommunicator())
            pairs = zip(batch.leaves, batch.has_rows, strict=True)
            examples = [(x.shape, flag) for leaf, flag in pairs for x in _tf.tensors_in(leaf)]
            program.plan(batch.bounds[-1] if divides else None, examples, is_same)
            if program.reason and batch.is_sliced:
                self._undividable.add(traced.trace.graph)
                return None
            reason = "" if divides else _FEW_ROWS if batch.bounds[-1] else _NO_ROWS
            self._compiled[key] = self._emitted(traced, program, batch, program.reason or reason)
        self._agreed.add(key)
        return self._compiled[key]

    def _have_all(self, kept: StepProgram | None) -> bool:
        """Whether every worker has a program for the same first batch, on which plans depend."""
        own = kept and kept.planned_for
        return all(x == own for x in any_tensor.share(self._group.comm, own, self._group.label))

    def _imported(self, traced: TracedStep) -> Program:
        distributed = step_variables.used_by(traced.trace)
        return Program(
            traced,
            self._group,
            prologue=lambda: step_variables.sum_copies(distributed, self._group),
            is_checked=lambda handle: _tf.owner_of(handle) is not None,
        )

    def _emitted(
        self, traced: TracedStep, program: Program, batch: GlobalBatch, reason: str
    ) -> StepProgram:
        structured = functools.partial(self._traces.results_of, traced)
        compiled = StepProgram(
            self._strategy, self._group, traced, program, batch.is_sliced, structured
        )
        shapes = (x.shape[batch.is_sliced :] for x in _tf.tensors_in(batch.leaves))
        compiled.planned_for = f"{batch.bounds[-1]} {list(shapes)}"
        self.variables.update((id(x), x) for x in compiled.variables)
        explanation = dataclasses.replace(program.explanation, reason=reason)
        if reason:
            explanation = dataclasses.replace(explanation, divided=0, gathers=())
        self._explanations[compiled] = self._note(explanation)
        return compiled

    def _note(self, explanation: Explanation) -> Explanation:
        self.explanation = Explanation(1, 0, 0) if self._group.is_single else explanation
        notice = None if explanation.reason == _FEW_ROWS else self.explanation.notice()
        if notice and not self._has_warned:
            self._has_warned = True
            self._extended.warn_once(notice)
        return self.explanation

    # Backups and newcomers

    def random_state(self, *, is_always: bool = False) -> list[Any]:
        return self._traces.random_state(is_always=is_always)

    def restore_random_state(self, state: list[Any]) -> None:
        """Forgets all traces. The next step makes those of `state` again."""
        self._traces = StepTraces(self._strategy, self._function, self._options, state)
        self._undividable = set()
        self._forget_programs()

    def follow(self, state: list[Any]) -> None:
        """Takes another worker's `random_state()`, and keeps the traces that it has too."""
        self._traces.follow(state)

    def warm_up(self, feed: Feed) -> None:
        """Traces and compiles for a batch of that shape, and makes a step that it then undoes."""
        compiled, tensors = self._call_for(feed)
        variables = compiled.writes.variables
        values = [copy_of(copies_of(x)[0]) for x in variables]
        try:
            compiled.call(compiled.function, tensors)
        except tf.errors.InvalidArgumentError:  # The batch is made up.
            pass
        finally:
            assign_all(variables, values)

    def first_variables(self) -> list[Any]:
        """Returns the variables that its first trace uses, also those that no strategy has made."""
        if self.explanation is None or self.explanation.reason == _EAGER:
            return []
        trace = self._traces.first()
        return [*step_variables.used_by(trace), *step_variables.plain_ones(trace)]

    def _forget_programs(self) -> None:
        self._compiled = {}
        self._agreed: set[Any] = set()  # The keys of those that this generation has compared.
        self._explanations = {}
        self._by_shapes: dict[Any, StepProgram | None] = {}
        self._loops: dict[StepProgram, MultiStep] = {}
        self._latest = None
