"""Runs a step that was written for one process on all replicas, through the compiler."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.tensors import rows
from tf_crossdev._util.tensors.rows import Share
from tf_crossdev.comm import any_tensor
from tf_crossdev.compiler.collectives import Collectives
from tf_crossdev.compiler.program import Program, TracedStep
from tf_crossdev.compiler.report import Explanation
from tf_crossdev.data import feeds
from tf_crossdev.data.feeds import Feed, GlobalBatch
from tf_crossdev.strategy import consistency, step_variables
from tf_crossdev.strategy.multi_step import MultiStep
from tf_crossdev.strategy.sharded_state import StaleProgramError, StepState
from tf_crossdev.strategy.step_calls import StepCall
from tf_crossdev.strategy.step_traces import StepTraces, as_one_process

LABELS = {"train": "a training step", "test": "an evaluation step", "predict": "a prediction step"}
_FEW_ROWS = "the batch has fewer rows than there are replicas"
_NO_ROWS = "none of its arguments is a batch"
_EAGER = "running it eagerly leaves no graph to divide"


class _Compiled(NamedTuple):
    function: StepCall  # Takes the flat tensors of a `GlobalBatch`, and then its bounds.
    explanation: Explanation
    state: StepState


class CompiledStep:
    """For one function of a batch and one group of workers."""

    _latest: tuple[Any, Any, tf.Tensor] | None  # What the last batch was like, and what it needed.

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
        return feeds.global_batch(self._group.comm, feed, len(self._group.devices), padding)

    def before_compiling(self, traced: TracedStep) -> None:
        """All workers call it together, before they compare their traces."""

    # Running

    def run(self, steps: Sequence[Feed], *, in_one_call: bool = False) -> Any:
        """Returns the results of the last step."""
        if not in_one_call:
            return [self._run_one(feed) for feed in steps][-1]
        calls = ((feed, *self._call_for(feed)) for feed in steps)
        for (function, _, state), equal in itertools.groupby(calls, lambda x: x[1]):
            some, _, arguments = zip(*equal, strict=True)
            if function not in self._loops:
                self._loops[function] = MultiStep(function.trace)
            try:
                results = state.call(self._loops[function], arguments)
            except StaleProgramError:
                self._forget_programs()
                results = self.run(some, in_one_call=True)
        return results

    def _run_one(self, feed: Feed) -> Any:
        compiled, tensors = self._call_for(feed)
        try:
            return compiled.state.call(compiled.function, tensors)
        except StaleProgramError:
            self._forget_programs()
        return self._run_one(feed)

    def run_eagerly(self, feed: Feed, variables: Callable[[], Sequence[Any]]) -> Any:
        """Every worker computes the whole batch, and then takes worker 0's results and variables.

        Those may differ, for unseeded random numbers.
        """
        group, batch = self._group, self.batch_of(feed).whole(self._group.comm)
        with (
            as_one_process(self._strategy),
            tf.device(group.devices[0]),
            step_variables.counted_once(self._strategy),
        ):
            results = self._function(tf.nest.pack_sequence_as(feed.batches[0], batch.leaves))
        self._note(Explanation(0, 0, 0, reason=_EAGER))
        if group.replicas == 1:
            return results
        consistency.broadcast_from_chief(group.comm, variables(), group.label)
        leaves = tf.nest.flatten(results)
        own = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, tf.Tensor)}
        received = any_tensor.from_worker(group.comm, [*own.values()], group.label) if own else []
        chiefs = dict(zip(own, received, strict=True))
        return tf.nest.pack_sequence_as(results, [chiefs.get(i, x) for i, x in enumerate(leaves)])

    def _call_for(self, feed: Feed) -> tuple[_Compiled, list[tf.Tensor]]:
        """Returns a compiled function and its arguments. Most batches are like the one before."""
        batch = self.batch_of(feed)
        structure = feed.iterator or rows.paths_of(feed.batches[0])
        likeness: Any = structure, batch[1:], rows.signature(batch.leaves)
        if self._latest is None or self._latest[0] != likeness:
            compiled = self._cached_for(feed, batch)
            if compiled is None:  # The workers have found that they cannot divide it.
                batch = batch.whole(self._group.comm)
                compiled, likeness = self._cached_for(feed, batch), None
            assert compiled is not None
            self._latest = likeness, compiled, tf.constant(batch.bounds, tf.int64)
            self.explanation = compiled.explanation
        is_dense = all(batch.has_rows)
        tensors = batch.leaves if is_dense else _tf.tensors_in(batch.leaves)
        return self._latest[1], [*tensors, self._latest[2]]

    def _cached_for(self, feed: Feed, batch: GlobalBatch) -> _Compiled | None:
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

    def _compiled_for(self, feed: Feed, batch: GlobalBatch) -> _Compiled | None:
        traced, group = self._traced_for(feed, batch), self._group
        divides = batch.is_divisible and group.replicas > 1
        if traced.trace.graph in self._undividable and batch.is_sliced:
            return None
        # Without a dense input, a program knows the size of the batch only as a constant.
        total = None if any(batch.has_rows) else batch.bounds[-1]
        key = traced.trace.graph, batch.has_rows, batch.is_sliced, divides, total
        if key not in self._compiled:
            self.before_compiling(traced)
            distributed = step_variables.used_by(traced.trace)
            pairs = zip(batch.leaves, batch.has_rows, strict=True)
            examples = [(x.shape, flag) for leaf, flag in pairs for x in _tf.tensors_in(leaf)]
            program = Program(
                traced,
                group,
                batch.bounds[-1] if divides else None,
                examples,
                prologue=lambda: step_variables.sum_copies(distributed, group),
                is_checked=lambda handle: _tf.owner_of(handle) is not None,
            )
            if program.reason and batch.is_sliced:
                self._undividable.add(traced.trace.graph)
                return None
            function = self._emit(traced, program, batch, distributed)
            written = [x for x in map(_tf.owner_of, program.written) if x is not None]
            self.variables.update((id(x), x) for x in [*written, *distributed])
            state = StepState(group.comm, program, distributed)
            reason = program.reason or (
                "" if divides else _FEW_ROWS if batch.bounds[-1] else _NO_ROWS
            )
            explanation = dataclasses.replace(program.explanation, reason=reason)
            if reason:
                explanation = dataclasses.replace(explanation, divided=0, gathers=())
            self._compiled[key] = _Compiled(function, self._note(explanation), state)
        return self._compiled[key]

    def _note(self, explanation: Explanation) -> Explanation:
        self.explanation = explanation if self._group.replicas > 1 else Explanation(1, 0, 0)
        notice = None if explanation.reason == _FEW_ROWS else self.explanation.notice()
        if notice and not self._has_warned:
            self._has_warned = True
            self._extended.warn_once(notice)
        return self.explanation

    def _emit(
        self, traced: TracedStep, program: Program, batch: GlobalBatch, distributed: Any
    ) -> StepCall:
        group, first = self._group, self._group.position(0)

        def step(*tensors: tf.Tensor) -> Any:
            bounds = tf.unstack(tensors[-1])
            own = list(itertools.pairwise(bounds[first : first + len(group.devices) + 1]))
            start = own[0][0] if batch.is_sliced else 0

            def parts_of(tensor: tf.Tensor, is_split: bool) -> list[tf.Tensor]:
                if not is_split or (batch.is_sliced and len(own) == 1):
                    return [tensor]
                return [tensor[begin - start : end - start] for begin, end in own]

            with as_one_process(self._strategy):
                arguments = list(map(parts_of, tensors, program.is_split))
                results = program.emit(arguments, [Share(a, b - a, bounds[-1]) for a, b in own])
            step_variables.spread(distributed, program.written, group)
            return self._traces.results_of(traced, results)

        specs = [
            tf.TensorSpec(rows.with_unknown_rows(x.shape) if is_split else x.shape, x.dtype)
            for x, is_split in zip(traced.trace.inputs, program.is_split, strict=False)
        ]
        specs.append(tf.TensorSpec([group.replicas + 1], tf.int64))
        return StepCall(tf.function(step, autograph=False).get_concrete_function(*specs), group)

    # Backups

    def random_state(self) -> list[Any]:
        return self._traces.random_state()

    def restore_random_state(self, state: list[Any]) -> None:
        """Forgets all traces. The next step makes those of `state` again."""
        self._traces = StepTraces(self._strategy, self._function, self._options, state)
        self._undividable: set[tf.Graph] = set()
        self._forget_programs()

    def _forget_programs(self) -> None:
        self._compiled: dict[Any, _Compiled] = {}
        self._by_shapes: dict[Any, _Compiled | None] = {}
        self._loops: dict[Any, MultiStep] = {}
        self._latest = None
