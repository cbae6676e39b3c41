"""Gets the optimizer's state ready for each call of a compiled step that may shard it."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from tf_crossdev._util import _tf
from tf_crossdev.comm.communicator import Communicator
from tf_crossdev.compiler.update import sharded_slots
from tf_crossdev.compiler.update.primitive import UpdatedState
from tf_crossdev.strategy.consistency import VariableCheck, named

_LABEL, _WHEN = "the optimizer's sharded state", "Before this step"


class StaleProgramError(Exception):
    """The step has not run. All workers must compile it again, for whole slots."""


class StepState:
    def __init__(self, comm: Communicator, updated: UpdatedState, used: Sequence[Any]) -> None:
        """`used` are the distributed variables that the step reads or writes."""
        self._comm, variables = comm, [*used, *updated.variables]
        slots = {slot: named(x) for x in variables if (slot := sharded_slots.slot_of(x))}
        self._sharded = {slot: slots.pop(slot) for slot in updated.sharded_slots}
        self._whole = list(slots)
        self._states = list(dict.fromkeys(slot.state for slot in self._sharded))
        # The gather of new rows would blend weights, or learning rates, that differ by worker.
        mirrored = (x for x in used if isinstance(x, _tf.MirroredVariable))
        scalars = [x for x in mirrored if x.shape.num_elements() == 1]
        self._compared = list(map(named, [*updated.sharded_weights, *scalars]))

    def call(self, function: Callable[[Any], Any], arguments: Any) -> Any:
        """Calls the step. May raise `StaleProgramError`."""
        for slot in self._whole:
            slot.fill()
            slot.is_sharded &= slot.state.group.comm is not self._comm  # Or it is `alone()`.
        if not self._sharded:
            return function(arguments)
        with contextlib.ExitStack() as after_the_step:
            with contextlib.ExitStack() as locks:
                for state in self._states:
                    locks.enter_context(state.lock)
                self._shard()
                for state in self._states:
                    after_the_step.callback(setattr, state, "is_in_step", False)
                    state.is_in_step = True
            return function(arguments)

    def _shard(self) -> None:
        """Its first collective also keeps all shards as they are while any worker reads them."""
        check = VariableCheck(self._comm, self._compared)
        flags = [x.is_captured for x in self._states] + [not x.is_hollow for x in self._sharded]
        sums = self._comm.count([*check.numbers, *flags], _LABEL)
        check.raise_if_different(sums[:2], _WHEN)
        counts = iter(sums[2:])
        for state in self._states:
            state.stays_whole |= bool(next(counts))
        if any(state.stays_whole for state in self._states):
            raise StaleProgramError
        for state in self._states:
            state.start_serving()
        # Whoever has used a slot may have assigned to it, so all compare its whole value.
        for slot in (x for x, count in zip(self._sharded, counts, strict=True) if count):
            slot.fill()
            slot.is_sharded = False
            check = VariableCheck(self._comm, [self._sharded[slot]])
            check.raise_if_different(self._comm.count(check.numbers, _LABEL), _WHEN)
            slot.hollow()
