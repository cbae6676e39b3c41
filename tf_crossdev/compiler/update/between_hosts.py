"""The update between hosts, of gradients that have been summed before.

Each host repeats it, unless a weight's slots are sharded. Then each worker updates its own rows,
and all gather the new weight.
"""

from collections.abc import Callable, Sequence

import tensorflow as tf

from tf_crossdev.comm.communicator import Communicator
from tf_crossdev.compiler import owned_rows
from tf_crossdev.compiler.collectives import Collectives, Parts
from tf_crossdev.compiler.graph import Node, Value
from tf_crossdev.compiler.layouts import Choice
from tf_crossdev.compiler.primitives import Call, Primitive
from tf_crossdev.compiler.update import fused, programs
from tf_crossdev.compiler.update.fused import Task
from tf_crossdev.compiler.update.sharded_slots import Slot

_BYTES_A_ROUND = 16 << 20  # Of new weights, which a worker holds beside the old ones.


def can_shard(task: Task, handles: Sequence[Value], comm: Communicator | None) -> bool:
    """Takes the handles of the task's shards. To read one with merged axes would gather it."""
    if not task.shards:
        return False
    first, users = task.shards[0], {x.type for handle in handles for x in handle.users}
    allowed = {"ReadVariableOp"} if first.has_own_rows else set()
    return first.state.group.comm is comm and not first.state.stays_whole and users <= allowed


class _ReadShard(Primitive):
    def __init__(self, slot: Slot) -> None:
        self._slot = slot

    def choose(self, node: Node) -> Choice:
        return Choice([], [owned_rows.split_of(self._slot.rows)])

    def emit(self, calls: Sequence[Call], group: Collectives) -> list[list[Parts]]:
        own = self._slot.own_rows
        shape = [own.stop - own.start, *self._slot.row_shape]
        return [[[tf.ensure_shape(self._slot.shard.value(), shape)]]]


def read_shard_instead(handle: Value, slot: Slot) -> None:
    """Replaces the reads of a slot. They keep their place in the order of its uses."""
    for node in handle.users:
        node.type, node.primitive, node.inputs = _ReadShard.__name__, _ReadShard(slot), []
    handle.users = []


def in_rounds(tasks: Sequence[Task]) -> list[list[Task]]:
    """Groups the sharded tasks whose weights are gathered together."""
    rounds: list[list[Task]] = []
    filled = _BYTES_A_ROUND
    for task in (x for x in tasks if x.shards):
        if (filled := filled + task.shards[0].bytes) > _BYTES_A_ROUND:
            rounds, filled = [*rounds, []], task.shards[0].bytes
        rounds[-1].append(task)
    return rounds


def run(tasks: Sequence[Task], group: Collectives) -> None:
    def apply(some: Sequence[Task], is_alone: Callable[[Task], bool]) -> None:
        if together := [task for task in some if not is_alone(task)]:
            fused.run(group.comm.host, together)
        if alone := list(filter(is_alone, some)):
            fused.run(None, alone)

    # A host's workers would exchange the rows of a weight that they do not share.
    apply(tasks, lambda task: bool(task.shards) and not task.shares_weight)
    written: list[tf.Tensor] = []
    for own in in_rounds(tasks):
        with tf.control_dependencies(written):
            parts = [[_own_rows(task.state[0].values[0].value(), task.shards[0])] for task in own]
        pairs = zip(own, group.all_gather(parts), strict=True)
        copies = [
            Task(x.state[:1], programs.COPY, x.scalars, dense=[y], shares_weight=x.shares_weight)
            for x, y in pairs
        ]
        apply(copies, lambda task: not task.shares_weight)
        written = [own[-1].state[0].values[0].value()]


def _own_rows(weight: tf.Tensor, slot: Slot) -> tf.Tensor:
    return slot.as_rows(weight)[slot.own_rows]
