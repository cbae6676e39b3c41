"""Makes a compiled step atomic: a failed one leaves its variables as they were.

Most steps write only after their last collective, and need nothing for that. Where a collective
depends on a write, as in a GAN's step, the variables concerned are copied beforehand.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_crossdev._util import _tf
from tf_crossdev.compiler.program import Program, TracedStep
from tf_crossdev.compiler.update import shared_variables
from tf_crossdev.data.config import plain_variable
from tf_crossdev.strategy import step_variables
from tf_crossdev.strategy.variables import copies_of


def copy_of(variable: Any) -> tf.Tensor:
    """Returns its value. Holding on to a large one's buffer would make each update move it."""
    value = variable.value()
    return tf.raw_ops.DeepCopy(x=value) if shared_variables.is_large(variable) else value


class StepWrites:
    def __init__(self, program: Program, traced: TracedStep) -> None:
        plain = [*step_variables.plain_ones(traced.trace), *traced.random_state.variables()]
        self._plain = {id(x.handle): x for x in plain}
        found = list(map(self._variable_of, program.written))
        self.variables = [x for x in found if x is not None]  # In the same order on all workers.
        # A lookup table, for one, cannot be copied, and the shards of a lost worker are gone.
        self.is_atomic = program.is_atomic and len(self.variables) == len(found)
        self.early: list[Any] = []  # The copies of variables that a failed step may have changed.

    def _variable_of(self, handle: tf.Tensor) -> Any:
        owner = _tf.owner_of(handle)
        return self._plain.get(id(handle)) if owner is None else owner

    def after_emitting(self, program: Program) -> None:
        """Adds an op that tells whether the step has got past its last collective."""
        early = map(self._variable_of, program.written_early) if self.is_atomic else ()
        self.early = [copy for variable in early for copy in copies_of(variable)]
        if self.early:
            self._finished = plain_variable(tf.int64)
            with tf.control_dependencies(program.last_collective):
                self._finished.assign_add(1, read_value=False)
            watched = [self._finished, *self.early]
            self._copy = tf.function(lambda: list(map(copy_of, watched)), autograph=False)

    @contextlib.contextmanager
    def undone_on_failure(self) -> Iterator[None]:
        finished, *values = self._copy()
        try:
            yield
        except BaseException:
            if self._finished == finished:  # Ctrl-C may also come just after a whole step.
                assign_all(self.early, values)
            raise


def assign_all(variables: Sequence[Any], values: Sequence[tf.Tensor]) -> None:
    for variable, value in zip(variables, values, strict=True):
        for copy in copies_of(variable):
            copy.assign(value, read_value=False)
