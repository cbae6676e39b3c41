"""Gets the optimizer's state ready for each call of a compiled step that may shard it."""

from collections.abc import Sequence
from typing import Any

from tf_crossdev._util import _tf
from tf_crossdev.comm.communicator import Communicator
from tf_crossdev.compiler.program import Program
from tf_crossdev.compiler.update import sharded_slots
from tf_crossdev.strategy.consistency import NamedVariable, VariableCheck

_LABEL, _WHEN = "the optimizer's sharded state", "Before this step"


class StepState:
    def __init__(self, comm: Communicator, program: Program, captured: Sequence[Any]) -> None:
        """`captured` are the trace's distributed variables. Its update writes to further ones."""
        self._comm, sharded = comm, program.sharded
        owners = (x for x in map(_tf.owner_of, program.written) if x is not None)
        variables = {id(x): x for x in [*captured, *owners]}.values()
        slots = {slot: _named(x) for x in variables if (slot := sharded_slots.slot_of(x))}
        self._sharded = {slot: slots.pop(slot) for slot in sharded.slots}
        self._whole = list(slots)
        self._states = list(dict.fromkeys(slot.state for slot in self._sharded))
        # The gather of new rows would blend weights, or learning rates, that differ by worker.
        mirrored = (x for x in variables if isinstance(x, _tf.MirroredVariable))
        scalars = [x for x in mirrored if x.shape.num_elements() == 1]
        self._compared = list(map(_named, [*sharded.weights, *scalars]))

    def before_call(self) -> None:
        """Its first collective also keeps all shards as they are while any worker reads them."""
        for slot in self._whole:
            slot.fill()
        if not self._sharded:
            return
        check = VariableCheck(self._comm, self._compared)
        flags = [x.is_captured for x in self._states] + [not x.is_hollow for x in self._sharded]
        sums = self._comm.count([*check.numbers, *flags], _LABEL)
        check.raise_if_different(sums[:2], _WHEN)
        counts = iter(sums[2:])
        for state in self._states:
            state.stays_whole |= bool(next(counts))
            state.start_serving()
        # Whoever has used a slot may have assigned to it, so all compare its whole value.
        for slot in (x for x, count in zip(self._sharded, counts, strict=True) if count):
            slot.fill()
            slot.is_sharded = False
            check = VariableCheck(self._comm, [self._sharded[slot]])
            check.raise_if_different(self._comm.count(check.numbers, _LABEL), _WHEN)
            slot.hollow()

    def after_call(self) -> bool:
        """Returns whether the step may be called again, or must be compiled for whole slots."""
        captured = [slot for slot in self._sharded if slot.state.stays_whole]
        for slot in captured:
            slot.fill()
            slot.is_sharded = False
        return not captured


def _named(variable: Any) -> NamedVariable:
    return NamedVariable(variable.name.removesuffix(":0"), variable)
