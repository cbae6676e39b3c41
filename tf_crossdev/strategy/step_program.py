"""One worker's function for a planned step, and what must surround each call of it."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev._util.tensors import rows
from tf_crossdev._util.tensors.rows import Share
from tf_crossdev.comm import any_tensor
from tf_crossdev.comm.engines.portable import NotPortableError
from tf_crossdev.compiler.collectives import Collectives
from tf_crossdev.compiler.program import Program, TracedStep
from tf_crossdev.data.feeds import GlobalBatch
from tf_crossdev.strategy import step_variables
from tf_crossdev.strategy.sharded_state import StepState
from tf_crossdev.strategy.step_calls import StepCall
from tf_crossdev.strategy.step_traces import as_one_process
from tf_crossdev.strategy.step_writes import StepWrites, assign_all
from tf_crossdev.strategy.variables import copies_of


def place_in(batch: GlobalBatch, group: Collectives) -> tf.Tensor:
    """Returns a step's last argument: this worker's bounds, the batch size, rank and size."""
    first, comm = group.position(0), group.comm
    own = batch.bounds[first : first + len(group.devices) + 1]
    return tf.constant([*own, batch.bounds[-1], comm.rank, comm.size], tf.int64)


class StepProgram:
    planned_for = ""  # The shapes of the first batch.

    def __init__(
        self,
        strategy: Any,
        group: Collectives,
        traced: TracedStep,
        program: Program,
        is_sliced: bool,
        structured: Callable[[list[tf.Tensor]], Any],
    ) -> None:
        """`structured` gives flat results the structure that the step returns."""
        self._strategy, self._group, self.program = strategy, group, program
        self._traced, self._is_sliced, self._structured = traced, is_sliced, structured
        self._distributed = step_variables.used_by(traced.trace)
        self.writes = StepWrites(program, traced)
        written = [x for x in self.writes.variables if isinstance(x, _tf.DistributedVariable)]
        self.variables = list({id(x): x for x in [*written, *self._distributed]}.values())
        self._state = StepState(group.comm, program.updated, self.variables)
        if program.stateful_kernel:
            group.comm.rule_out(f"the op {program.stateful_kernel}, whose state nobody can set")
        elif not self.writes.is_atomic:
            group.comm.rule_out("a step that changes a table, or anything else but variables")
        self._regions: list[Any] | None = None  # Only if it suits later generations too.
        if not self._emit_portably():
            self._emit(group)

    @property
    def is_portable(self) -> bool:
        return self._regions is not None

    def _emit_portably(self) -> bool:
        portable: Any = self._group.comm.portable() if self._group.planned else None
        if portable is not None:
            portable.placed = []
            with contextlib.suppress(NotPortableError):
                self._emit(dataclasses.replace(self._group, comm=portable), is_portable=True)
                self._regions = portable.placed[:]
        return self.is_portable

    def move(self) -> None:
        """Gives a portable program the shared memory of a new generation. All workers call it."""
        for region in self._regions or ():
            self._group.comm.host.place(region)

    def _emit(self, group: Collectives, is_portable: bool = False) -> None:
        program, is_sliced = self.program, self._is_sliced

        def step(*tensors: tf.Tensor) -> Any:
            *bounds, total, rank, size = tf.unstack(tensors[-1])
            here = dataclasses.replace(group, place=(rank, size)) if is_portable else group
            own = list(itertools.pairwise(bounds))
            start = own[0][0] if is_sliced else 0

            def parts_of(tensor: tf.Tensor, is_split: bool) -> list[tf.Tensor]:
                if not is_split or (is_sliced and len(own) == 1):
                    return [tensor]
                return [tensor[begin - start : end - start] for begin, end in own]

            with as_one_process(self._strategy):
                arguments = list(map(parts_of, tensors, program.is_split))
                results = program.emit(here, arguments, [Share(a, b - a, total) for a, b in own])
            self.writes.after_emitting(program)
            step_variables.spread(self._distributed, program.written, here)
            return self._structured(results)

        specs = [
            tf.TensorSpec(rows.with_unknown_rows(x.shape) if is_split else x.shape, x.dtype)
            for x, is_split in zip(self._traced.trace.inputs, program.is_split, strict=False)
        ]
        specs.append(tf.TensorSpec([len(group.devices) + 4], tf.int64))
        trace = tf.function(step, autograph=False).get_concrete_function(*specs)
        self.function = StepCall(trace, self._group)

    def call(self, function: Callable[[Any], Any], arguments: Any) -> Any:
        """Calls `self.function`, or a loop around that. May raise `StaleProgramError`."""
        if not self.writes.is_atomic:
            with self._strategy.extended.failed_steps.running(trains=True):
                return self._state.call(function, arguments)
        if self.writes.early:
            with self.writes.undone_on_failure():
                return self._state.call(function, arguments)
        return self._state.call(function, arguments)

    def catch_up(self, root: int, results: Any) -> Any:
        """Gives all workers the results and the variables of one that has finished the step."""
        comm, variables = self._group.comm, self.writes.variables
        outputs = [tf.zeros([0], x.dtype) for x in self.function.trace.outputs]
        given = _tf.tensors_in(results) if comm.rank == root else outputs
        own = [*given, *(copies_of(x)[0].value() for x in variables)]
        received = any_tensor.from_worker(comm, own, "the results of a step", root) if own else []
        assign_all(variables, received[len(outputs) :])
        return self.function.structured(received[: len(outputs)])
